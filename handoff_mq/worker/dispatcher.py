"""Claims as much work as the worker has room for, for all consumers and sinks at once.

Work is claimed in three ways. The `Dispatcher` takes whatever is at the head of a queue. The
`Picker` reads records first, and claims those that may start. `Arrivals` lets the write that
accepts a handoff also claim it, which saves a write and a round trip.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, filterfalse
from operator import attrgetter

from handoff_mq.concurrency.clock import GLANCE, POLL, ticks
from handoff_mq.concurrency.retries import ENDLESS, NONE
from handoff_mq.concurrency.tasks import WIND_DOWN_SECONDS, uninterrupted
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record, change, moved
from handoff_mq.records.rows import Change
from handoff_mq.store.repository import Claim, Repository
from handoff_mq.worker.admission import Admission, Admitted
from handoff_mq.worker.dealer import Dealer
from handoff_mq.worker.executor import Executor, Loading
from handoff_mq.worker.memory import SMALL_BYTES
from handoff_mq.worker.work import Work

_IS_DEALT = attrgetter("is_dealt")
_PAGE = 100
_MOST_PASSED_OVER = 1000
"""How many states that have no room a look reads past, in search of smaller ones."""


class Dispatcher:
    """Finds a worker's work. `Admission` says what may start, and the `Executor` runs it."""

    def __init__(
        self, repository: Repository, admission: Admission, executor: Executor, lease_ms: int
    ) -> None:
        self.admission = admission
        self.executor = executor
        self._repository = repository
        self._lease_ms = lease_ms
        self._view, self._slots, self._memory = admission.view, admission.slots, admission.memory
        self._picker = Picker(repository, admission, lease_ms, executor.start)
        self.dealer = Dealer(repository, admission)
        self._claiming = False
        self._is_running = False
        self._arrivals: set[Arrivals] = set()
        self._arriving = {channel: asyncio.Lock() for channel in admission.runners}
        self._had_room_at = 0.0

    @property
    def is_idle(self) -> bool:
        return self.executor.is_idle and not (self._claiming or self._arrivals)

    @property
    def running(self) -> list[Work]:
        """The work that is in the worker now, even with its slot lent. Safe from any thread."""
        return [slot.work for slot in self.executor.occupied]

    def awaits_delivery(self, channel: str) -> bool:
        """Whether a handler here waits for a handoff that has yet to reach this channel's inbox."""
        awaited = (wait.awaited for slot in self.executor.occupied for wait in slot.waits)
        return any(isinstance(one, Delivery) and one.envelope.channel == channel for one in awaited)

    def has_tenants(self, channel: str) -> bool:
        return channel in self.dealer.channels or bool(self.admission.runners[channel].per_tenant)

    async def run(self) -> None:
        self._is_running = True
        try:
            while True:
                due = seen = self._view.due()
                has_dealt = False
                if any(map(_IS_DEALT, due)):
                    self._claiming = True
                    has_dealt = await uninterrupted(self.dealer.deal(due))
                    self._claiming = False
                    due = list(filterfalse(_IS_DEALT, self._view.due()))
                if self._memory.line:
                    self._memory.keep_in_line(due)
                to_pick = list(filter(self.admission.must_pick, due))
                if to_pick or self._slots.awaited:
                    self._claiming = True
                    await uninterrupted(self._picker.pick(to_pick))
                    self._claiming = False
                if limits := self.admission.plan(due):
                    self._claiming = True
                    self._slots.promise(True)
                    await uninterrupted(self._claim(limits))
                elif not has_dealt:
                    await self._wait_for_change(seen)
        finally:
            self._is_running = self._claiming = False
            self._slots.promise(False)

    async def _wait_for_change(self, due: list[Queue]) -> None:
        """Waits for news of the queues.

        If due work has a free slot, a rule that time can lift is holding it back, so we also look
        again shortly.
        """
        if not any(self._slots.free(queue.channel) for queue in due):
            return await self._view.changed(since=due)
        timer = self._slots.loop.call_later(POLL, self._view.poke)
        try:
            await self._view.changed(since=due)
        finally:
            timer.cancel()

    async def make_room(self, channel: str, count: int) -> None:
        """Gives quick handlers a moment to free so many slots, for a message that has arrived.

        Its work then starts with the write that stores it. Otherwise it would have to be claimed,
        and so would all that comes after it, for as long as the worker is busy. Messages wait in
        line, but only for as long as those ahead keep finding room.
        """
        runner, slots, arrived_at = self.admission.runners.get(channel), self._slots, ticks()
        if runner is None or not 0 < count <= runner.concurrency or self.has_tenants(channel):
            return
        async with self._arriving[channel]:
            give_up = max(arrived_at, self._had_room_at) + 1000 * GLANCE
            while slots.free(channel) < count:
                if self._view.due() or ticks() > give_up:
                    return
                await slots.until_one_is_freed((give_up - ticks()) / 1000)
            self._had_room_at = ticks()

    @contextmanager
    def arrivals(self, now: int) -> Iterator["Arrivals"]:
        """Lets one write to the inbox claim slots, and frees those that it has not used."""
        is_open = self._is_running and not self._claiming
        arrivals = Arrivals(self.admission if is_open else None, self.executor, now, self._lease_ms)
        self._arrivals.add(arrivals)
        try:
            yield arrivals
        finally:
            self._arrivals.remove(arrivals)
            for _, slot in arrivals.admitted:
                self._slots.vacate(slot)

    async def _claim(self, limits: dict[Queue, int]) -> None:
        claims, heads = [], self._view.heads.copy()
        for queue, limit in limits.items():
            self._view.take(queue)
            claims.append(Claim(queue, self.admission.target(queue) or queue, limit))
        try:
            records = await self._repository.claim(claims, self._lease_ms)
        finally:
            self._claiming = False
        unstarted = {}
        for queue, limit in limits.items():
            claimed = [record for record in records if record.envelope.channel == queue.channel]
            if len(claimed) == limit:
                self._view.offer(queue, self._repository.clock.now())  # there may be more
            admitted = self.admission.admit_in_order(queue, claimed, [])
            self.executor.start(admitted)
            if len(admitted) < len(claimed):
                started = {record.envelope.id for record, _ in admitted}
                unstarted[queue] = [r for r in claimed if r.envelope.id not in started]
        self._slots.promise(False)
        for queue, left in unstarted.items():
            await self._put_back(left, queue, heads.get(queue, 0))

    async def _put_back(self, claimed: list[Record], queue: Queue, head_due_at: int) -> None:
        """Undo the claim of records that may not start after all, so that any worker may take them.

        The claim has overwritten their due times, so they return in the order of their sending.
        """
        now = self._repository.clock.now()
        changes = [
            change(r, moved(r, queue, min(max(r.envelope.sent_at, head_due_at), now)))
            for r in claimed
        ]
        await self._repository.write_all(changes, ENDLESS)
        self._view.offer(queue, now)

    async def finish(self, grace_seconds: float) -> None:
        """Call once `run` has stopped. Waits for the running work, then hands the rest back."""
        give_up = ticks() + WIND_DOWN_SECONDS * 1000
        while any(arrivals.admitted for arrivals in self._arrivals) and ticks() < give_up:
            await asyncio.sleep(0.01)
        await self.executor.finish(grace_seconds)


@dataclass(eq=False)
class Picker:
    """Claims records one by one, where taking whatever is at the head of a queue will not do.

    That is so for work that a handler here waits for, which goes first; for work that has been in a
    crash, since a queue's name does not say in how many; and for a queue in which some states are
    too large for the room that is left.
    """

    _repository: Repository
    _admission: Admission
    _lease_ms: int
    _start: Callable[[list[Admitted]], None]

    def __post_init__(self) -> None:
        self._fruitless_at: dict[Queue, float] = {}

    async def pick(self, queues: list[Queue]) -> None:
        await self._pick_awaited()
        for queue in sorted(queues, key=lambda queue: not queue.holds_suspects):
            if self._is_worth_a_look(queue) and not await self._pick_from(queue):
                self._fruitless_at[queue] = ticks()

    async def _pick_awaited(self) -> None:
        admission, now = self._admission, self._repository.clock.now()
        awaited = admission.slots.awaited
        chosen: dict[str, Admitted] = {}
        for wait, record in list(awaited.items()):
            # Claimed `unknown` deliveries stay in their queue, so we cannot tell if one is free.
            is_claimable = admission.target(record.queue) not in (None, record.queue)
            if record.envelope.id in chosen or not is_claimable:
                del awaited[wait]  # the wait will report the record again when it changes
            elif (
                record.due_at <= now
                and admission.places(record.envelope.channel, is_awaited=True)
                and (slot := admission.admit(record, is_awaited=True))
            ):
                chosen[record.envelope.id] = Admitted(record, slot)
        await self._claim(list(chosen.values()))
        for wait, record in list(awaited.items()):
            if (tried := chosen.get(record.envelope.id)) and tried.record.token == record.token:
                del awaited[wait]

    def _is_worth_a_look(self, queue: Queue) -> bool:
        looked_at = self._fruitless_at.get(queue, 0)
        is_too_soon = (
            looked_at > self._admission.memory.freed_at and ticks() - looked_at < 1000 * POLL
        )
        return not is_too_soon and self._admission.may_pick(queue)

    async def _pick_from(self, queue: Queue) -> bool:
        """Claims the first records of the queue that may start. Returns whether there were any."""
        repository, admission = self._repository, self._admission
        chosen: list[Admitted] = []
        too_large: list[Record] = []
        async for rows in repository.pages(queue, _PAGE, repository.clock.now(), NONE):
            with_room = (
                r for r in await repository.decode(rows) if admission.places(queue.channel)
            )
            chosen = admission.admit_in_order(queue, with_room, too_large)
            if chosen or len(too_large) >= _MOST_PASSED_OVER or not self._is_worth_a_look(queue):
                break
        if not too_large:
            admission.memory.line.pop(queue, None)
        await self._claim(chosen)
        return bool(chosen)

    async def _claim(self, chosen: list[Admitted]) -> None:
        """Claims and starts them. One that another worker has taken meanwhile fails its guard."""
        if not chosen:
            return
        unused = {slot for _, slot in chosen}
        try:
            moves = [(record, self._claimed(record)) for record, _ in chosen]
            applied = await self._repository.write_all([change(*m) for m in moves], NONE)
            claimed = [Admitted(new, one.slot) for one, (_, new) in zip(chosen, moves, strict=True)]
            self._start(ours := list(compress(claimed, applied)))
            unused.difference_update(slot for _, slot in ours)
        finally:
            for slot in unused:
                self._admission.slots.vacate(slot)
            self._admission.view.poke()

    def _claimed(self, record: Record) -> Record:
        target = self._admission.target(record.queue)
        assert target is not None
        return moved(record, target, self._repository.clock.now() + self._lease_ms)


class Arrivals:
    """The new executions of one write to the inbox that have a slot waiting for them.

    Call `claim` for each and then `preload`, with no `await` in between, and `start` once written.
    """

    def __init__(
        self, admission: Admission | None, executor: Executor, now: int, lease_ms: int
    ) -> None:
        """With no `admission`, nothing starts this way."""
        self.admitted: list[Admitted] = []
        self._admission = admission
        self._executor = executor
        self._lease_end = now + lease_ms
        self._queue: Queue | None = None
        self._room = 0
        self._loading: Loading | None = None

    def claim(self, arriving: Execution) -> Execution:
        """The execution to store: running, if it may start at once."""
        if (admission := self._admission) is None:
            return arriving
        if (queue := arriving.queue) is not self._queue:
            self._queue, self._room = queue, admission.places_on_arrival(queue)
        # A large state goes through the queue, where it waits for memory in order.
        is_small = arriving.envelope.checkpoint.size <= SMALL_BYTES
        if not (self._room and is_small and (slot := admission.admit(arriving))):
            return arriving
        self._room -= 1
        self.admitted.append(Admitted(running := arriving.progressed(self._lease_end), slot))
        return running

    def preload(self) -> None:
        """Read their states while the write waits for the disk."""
        if self.admitted:
            self._loading = self._executor.preload([record for record, _ in self.admitted])

    def start(self, written: Iterable[Change]) -> None:
        """Start those that are among the changes, and leave the others in `admitted`."""
        tokens = {put.row.token for change in written for put in change.puts}
        self._executor.start([a for a in self.admitted if a.record.token in tokens], self._loading)
        self.admitted = [a for a in self.admitted if a.record.token not in tokens]
