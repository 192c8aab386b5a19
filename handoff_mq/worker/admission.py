"""Whether work may start in this worker. Work starts in three ways, and each of them asks here.

The dispatcher claims from the head of a queue, the picker claims records that it has read, and
the inbox starts work as it arrives. A rule that holds back a whole channel belongs in `is_held`,
one that limits it in `places`, and one about a single record in `admit`. Work that must wait for
other work, by its order key or its tenant, is kept in queues that have no `target`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from handoff_mq.limits import pauses
from handoff_mq.records.history import LAPSES_OF_A_NEW_SUSPECT
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record
from handoff_mq.records.status import Place
from handoff_mq.store.leases import LeaseKeeper
from handoff_mq.store.watcher import Watcher
from handoff_mq.worker.isolation import lapses_of
from handoff_mq.worker.memory import Memory
from handoff_mq.worker.runner import Runner
from handoff_mq.worker.slots import Slot, Slots

_MOST_PER_CLAIM = 256


class Admitted(NamedTuple):
    """A record that may start, and the slot that it now holds."""

    record: Record
    slot: Slot


class Admission:
    """Weighs the worker's slots, its memory, pauses, and the crashes that work has been in."""

    def __init__(
        self,
        runners: Mapping[str, Runner],
        memory: Memory,
        leases: LeaseKeeper,
        watcher: Watcher,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a runner fills up, or has a free slot again."""
        self.runners = runners
        self.memory = memory
        self.view = watcher.view(self.wants)
        self.pauses = watcher.view(
            lambda queue: pauses.is_pause(queue) and queue.channel in runners
        )
        concurrency = {name: runner.concurrency for name, runner in runners.items()}
        self.slots = Slots(concurrency, memory, self.view.poke, on_change)
        self._isolation = self.slots.isolation
        self._leases = leases
        self._watcher = watcher

    def wants(self, queue: Queue) -> bool:
        """Whether the dispatcher has anything to do with the queue's rows once they are due."""
        if not queue.is_dealt:
            return self.target(queue) is not None
        runner = self.runners.get(queue.channel)
        return bool(runner and not runner.route.is_sink and queue.place is not Place.QUEUED)

    def target(self, queue: Queue) -> Queue | None:
        """The queue that a claim moves this one's rows to; None if they are never ours to take."""
        runner = self.runners.get(queue.channel)
        return runner.claims(queue) if runner else None

    def is_held(self, channel: str) -> bool:
        """Whether nothing of the channel may start. Work with no way to renew might run twice."""
        if self.pauses.heads and self.is_paused(channel):
            return True
        return self._leases.problem is not None or not self._watcher.has_polled

    def is_paused(self, channel: str) -> bool:
        return pauses.board(channel) in self.pauses.heads

    def free_slots(self, channel: str) -> int:
        """What senders and operators are told."""
        return 0 if self.is_held(channel) else self.slots.free(channel)

    def places(self, channel: str, *, is_awaited: bool = False) -> int:
        """How many of the channel's records may start now. `is_awaited`: by a handler here."""
        if self.is_held(channel):
            return 0
        return self.slots.free(channel) if is_awaited else self.slots.free_for_new_work(channel)

    def admit(self, record: Record, *, is_awaited: bool = False) -> Slot | None:
        """A slot for a record that has a place, unless it must wait for reasons of its own."""
        if self.pauses.heads and self.is_paused(record.envelope.channel):
            return None  # the pause came during the claim
        if record.lapses and self._is_isolated(record, is_awaited):
            return None
        size = self.memory.size_of(record)
        if size and not self.memory.has_room(record, is_awaited=is_awaited):
            return None
        return self.slots.occupy(record, size)

    def admit_in_order(
        self, queue: Queue, records: Iterable[Record], too_large: list[Record]
    ) -> list[Admitted]:
        """Those that may start. Those for which there is no memory are added to `too_large`.

        The first of these joins the line for memory, so that smaller work cannot starve it.
        """
        admitted = []
        for record in records:
            if slot := self.admit(record):
                admitted.append(Admitted(record, slot))
            elif not (self.memory.has_room(record) or self._is_isolated(record, is_awaited=False)):
                too_large.append(record)
                self.memory.join_line(queue, too_large[0])
        return admitted

    def places_on_arrival(self, queue: Queue) -> int:
        """How many arriving records may skip this queue, which they must not overtake."""
        return 0 if self.view.due() or not self.target(queue) else self.places(queue.channel)

    def plan(self, due: list[Queue]) -> dict[Queue, int]:
        """How many rows to claim unread from the head of each queue: one queue to a channel."""
        firsts = {queue.channel: queue for queue in reversed(due) if not self.must_pick(queue)}
        for queue in due:
            if queue.place and not self.must_pick(queue):  # it has had its turn already
                firsts[queue.channel] = queue
        limits = {q: self.places(q.channel) for q in due if firsts.get(q.channel) == q}
        return {queue: min(limit, _MOST_PER_CLAIM) for queue, limit in limits.items() if limit}

    def must_pick(self, queue: Queue) -> bool:
        """Whether some of its records may have to wait, so that each must be read first.

        That is so for every queue while the worker holds work that one more crash would kill,
        since nothing that has crashed before may run beside that.
        """
        return bool(self._isolation.last_run) or queue.holds_suspects or queue in self.memory.line

    def may_pick(self, queue: Queue) -> bool:
        """False if none of its records could start, so that there is no point in reading them."""
        if not self.places(queue.channel):
            return False
        if not queue.holds_suspects or ((last := self._isolation.last_run) and last.is_lent):
            return True
        return self._isolation.may_start(LAPSES_OF_A_NEW_SUSPECT, is_worker_idle=False)

    def _is_isolated(self, record: Record, is_awaited: bool) -> bool:
        if not (lapses := lapses_of(record)):
            return False
        is_idle = self.slots.are_all_free and all(q.holds_suspects for q in self.view.due())
        if self._isolation.may_start(lapses, is_worker_idle=is_idle):
            return False
        self._isolation.make_way(record, is_awaited=is_awaited)
        return True
