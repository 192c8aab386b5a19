"""Counts the bytes of the states that a worker holds, and says which work there is room for."""

import gc
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from handoff_mq.concurrency.clock import ticks
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record

if TYPE_CHECKING:
    from handoff_mq.worker.slots import Slot

SMALL_BYTES = 64 << 10
"""A state up to this size is not counted, so only slots limit it."""

_STANDSTILL_MS = 5000
_MOST_GARBAGE_BYTES = 64 << 20


class _Share(NamedTuple):
    """Bytes that one handoff holds or waits for, and since when."""

    handoff_id: str
    size: int
    since: float


class Memory:
    """Keeps a worker within `max_worker_bytes`. Work that has no room stays in the store."""

    def __init__(self, limit: int, max_state_bytes: int) -> None:
        self.line: dict[Queue, _Share] = {}
        """Each queue's first work that has no room, with the longest wait first."""
        self.freed_at = 0.0
        self._limit = limit
        self._limit_for_children = limit + limit // 4
        self._max_state_bytes = max_state_bytes
        self._holders: dict[Slot, _Share] = {}
        self._held = self._garbage = 0
        self._chain: list[Slot] = []
        """The holders that were let in beyond both limits, in order."""

    def size_of(self, record: Record) -> int:
        """The bytes that count. A state past `max_state_bytes` is refused without being loaded."""
        size = (record.latest if type(record) is Execution else record.envelope.checkpoint).size
        return size if SMALL_BYTES < size <= self._max_state_bytes else 0

    def add(self, holder: "Slot", record: Record) -> None:
        if size := self.size_of(record):
            self._holders[holder] = _Share(record.envelope.id, size, ticks())
            self._held += size
            if self._held > self._limit_for_children:
                self._chain.append(holder)
            self.line = {q: s for q, s in self.line.items() if s.handoff_id != record.envelope.id}

    def discard(self, holder: "Slot") -> None:
        if holder in self._holders:
            self._held -= self._holders.pop(holder).size
            self.freed_at = ticks()
            if holder in self._chain:
                self._chain.remove(holder)

    def collect_after_failure(self, size: int) -> None:
        """Runs the garbage collector once failed attempts have left enough states behind.

        An error's traceback can keep the state in a reference cycle. Python collects cycles by the
        number of objects made, so a few large states could stay for long.
        """
        self._garbage += size
        if self._garbage >= _MOST_GARBAGE_BYTES:
            self._garbage = 0
            gc.collect()

    def join_line(self, queue: Queue, record: Record) -> None:
        """Notes that `record` is the first in its queue to find no room, unless that is known."""
        if queue not in self.line or self.line[queue].handoff_id != record.envelope.id:
            self.line.pop(queue, None)
            self.line[queue] = _Share(record.envelope.id, self.size_of(record), ticks())

    def keep_in_line(self, due: Collection[Queue]) -> None:
        """Forget the queues whose work has expired, or has gone to other workers."""
        self.line = {queue: share for queue, share in self.line.items() if queue in due}

    def has_room(self, record: Record, *, is_awaited: bool = False) -> bool:
        """Whether the record's state may be loaded now.

        A parent that waits for a result frees its bytes only after its children have run, so a
        child may go past the limit. We cannot see what a parent awaits through other workers, so
        anything further down a chain counts as its child.
        """
        if not (size := self.size_of(record)):
            return True
        fits = not self._held or self._held + size <= self._limit
        if fits and self._leaves_room_for_first(record, size):
            return True
        parents = [holder for holder in self._holders if holder.is_lent]
        is_child = any(is_awaited or record.envelope.hops > parent.hops for parent in parents)
        if is_child and (self._held + size <= self._limit_for_children or self._extends(record)):
            return True
        return bool(parents) and self._is_at_a_standstill()

    def _leaves_room_for_first(self, record: Record, size: int) -> bool:
        """Work may overtake the first in line only with bytes that the first will not need."""
        first = next(iter(self.line.values()), None)
        if first is None or first.handoff_id == record.envelope.id:
            return True
        overtaking = sum(held.size for held in self._holders.values() if held.since > first.since)
        return overtaking + size + first.size <= self._limit

    def _extends(self, record: Record) -> bool:
        """Whether the record descends from the last work that was let in beyond both limits.

        One such chain at a time is enough for any tree to finish, branch by branch.
        """
        if not self._chain:
            return True
        last = self._chain[-1]
        return last.is_lent and (record.envelope.hops > last.hops or last.awaits(record))

    def _is_at_a_standstill(self) -> bool:
        """Whether every holder has waited so long that it may need work that we cannot link to it.

        More likely their children are just slow, so each state beyond the limits doubles the time.
        """
        if not all(holder.is_lent for holder in self._holders):
            return False
        waited_ms = ticks() - max(holder.lent_at for holder in self._holders)
        return waited_ms >= _STANDSTILL_MS << len(self._chain)
