"""Claims as much work as the worker has room for, for all consumers and sinks at once.

Lets the write that accepts a handoff also claim it, which saves a write and a round trip.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from operator import attrgetter

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import ENDLESS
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
from handoff_mq.worker.picker import LOOK_AGAIN_MS, Picker
from handoff_mq.worker.work import Work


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
        self._places = 0
        self._loading: Loading | None = None

    def claim(self, arriving: Execution) -> Execution:
        """The execution to store: running, if it may start at once."""
        if (admission := self._admission) is None:
            return arriving
        if (queue := arriving.queue) is not self._queue:
            self._queue, self._places = queue, admission.places_on_arrival(queue)
        # A large state goes through the queue, where it takes its turn for memory.
        is_small = arriving.envelope.checkpoint.size <= SMALL_BYTES
        if not (self._places and is_small and (slot := admission.admit(arriving))):
            return arriving
        self._places -= 1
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


_IS_DEALT = attrgetter("is_dealt")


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
        """Work that has a slot free is kept waiting only by rules that time can lift."""
        if not any(self._slots.free(queue.channel) for queue in due):
            return await self._view.changed(since=due)
        timer = self._slots.loop.call_later(LOOK_AGAIN_MS / 1000, self._view.poke)
        try:
            await self._view.changed(since=due)
        finally:
            timer.cancel()

    @contextmanager
    def arrivals(self, now: int) -> Iterator[Arrivals]:
        """For the length of one write to the inbox."""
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
