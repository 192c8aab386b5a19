"""Counts a worker's slots: which are in use, which are lent, and who gets one that comes free."""

import asyncio
from collections.abc import Callable, Mapping

from handoff_mq.concurrency.clock import ticks
from handoff_mq.records.records import Record
from handoff_mq.waits.idling import Idleness
from handoff_mq.waits.lending import Wait
from handoff_mq.worker.isolation import Isolation
from handoff_mq.worker.memory import Memory
from handoff_mq.worker.work import Stop, Work

_CROWD = 100
_STANDSTILL_MS = 2000
_OVERBOOK_SECONDS = 5


class Slot:
    """One claimed record's place in a worker. It is lent while any of its code waits."""

    def __init__(self, slots: "Slots", record: Record, size: int) -> None:
        self.loop = slots.loop
        self.channel = record.envelope.channel
        self.hops = record.envelope.hops
        self.work = Work(self.channel, self.loop)
        self.size = size
        """The bytes that its state counts for in `Memory`."""
        self.waits: set[Wait] = set()
        self.is_lent = False
        self.lent_at = 0.0
        self.is_closed = False
        self.has_stepped_aside = False
        self.idleness: Callable[[], Idleness] | None = None
        self._slots = slots

    def lend(self, wait: Wait, awaited: Record | None) -> None:
        if not self.is_closed and (wait in self.waits or wait.begin()):
            self._slots.lend(self, wait, awaited)

    def take_back(self, wait: Wait) -> None:
        if wait in self.waits:
            self._slots.take_back(self, wait)

    def take_back_now(self, wait: Wait) -> None:
        if wait in self.waits:
            self._slots.take_back(self, wait, at_once=True)

    def awaits(self, record: Record) -> bool:
        return any(w.awaited and w.awaited.envelope.id == record.envelope.id for w in self.waits)

    def step_aside(self) -> None:
        """Hand the work back, which uses no attempt."""
        self.has_stepped_aside = True
        self.work.stop(Stop.SHUTDOWN)


class Crowd:
    """The handlers of one channel that have lent their slots.

    Each parent that waits frees a slot for the next parent, so with no limit a whole backlog of
    parents would be in memory at once. A fixed limit could deadlock, as their children may be
    behind that backlog. So the limit rises whenever no parent has come or gone for a while.
    """

    def __init__(self) -> None:
        self.size = 0
        self._limit = _CROWD
        self._moved_at = 0.0

    def join(self) -> None:
        self.size += 1
        self._moved_at = ticks()

    def leave(self) -> None:
        self.size -= 1
        self._moved_at = ticks()
        if self.size < _CROWD:
            self._limit = _CROWD

    def has_room(self) -> bool:
        if self.size >= self._limit and ticks() - self._moved_at >= _STANDSTILL_MS:
            self._limit = self.size + _CROWD
        return self.size < self._limit


class Slots:
    """Counts each channel's free slots, and lends out those of work that waits for a result.

    A slot that comes free goes first to work that is back from such a wait, and then to new work.
    """

    def __init__(
        self,
        concurrency: Mapping[str, int],
        memory: Memory,
        wake: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        """`wake` says that more may be able to start, `on_change` that a channel is full or not."""
        self.loop = asyncio.get_running_loop()
        self.isolation = Isolation()
        self.memory = memory
        self.awaited: dict[Wait, Record] = {}
        """What the waits are for, as each last read it, until the dispatcher has seen to it."""
        self._concurrency = concurrency
        self._free = dict(concurrency)
        self._crowds = {channel: Crowd() for channel in concurrency}
        self._returning: dict[Slot, Wait] = {}
        self._overbooking: dict[str, asyncio.TimerHandle] = {}
        self._is_promised = False
        self._wake = wake
        self._on_change = on_change

    @property
    def are_all_free(self) -> bool:
        return self._free == self._concurrency

    def free(self, channel: str) -> int:
        return max(self._free[channel], 0)

    def free_for_new_work(self, channel: str) -> int:
        """For work that nothing here waits for."""
        free, crowd = self._free[channel], self._crowds[channel]
        return free if free > 0 and (not crowd.size or crowd.has_room()) else 0

    def promise(self, is_promised: bool) -> None:
        """While a claim is under way the free slots are its own, and returning work must wait."""
        self._is_promised = is_promised
        if self._returning:
            self._serve_returning()

    def take(self, channel: str) -> None:
        self._free[channel] -= 1
        if not self._free[channel]:
            self._on_change()

    def give(self, channel: str) -> None:
        self._free[channel] += 1
        if self._free[channel] == 1:
            self._on_change()
        if self._returning:
            self._serve_returning()

    def occupy(self, record: Record, size: int) -> Slot:
        slot = Slot(self, record, size)
        self.take(slot.channel)
        if size:
            self.memory.add(slot, record)
        if record.lapses:
            self.isolation.add(slot, record)
        return slot

    def overrun(self, slot: Slot) -> None:
        """The record is no longer the slot's, but its code has yet to stop."""
        self.isolation.discard(slot)
        if (wait := self._returning.get(slot)) and wait.was_cancelled:
            self.take_back(slot, wait, at_once=True)
        self._serve_returning()
        self._wake()

    def vacate(self, slot: Slot) -> None:
        """A task that outlives its handler has no slot to lend or to wait for."""
        if slot.is_closed:
            return
        slot.is_closed, slot.idleness = True, None
        self.isolation.discard(slot)
        if slot.size:
            self.memory.discard(slot)
        if slot.is_lent:
            self._resume(slot)
        self.give(slot.channel)
        self._wake()

    def lend(self, slot: Slot, wait: Wait, awaited: Record | None) -> None:
        slot.waits.add(wait)
        if awaited:
            self.awaited[wait] = awaited
        if earlier := self._returning.pop(slot, None):
            self._end(slot, earlier)  # another branch of the handler waits now, so the loan goes on
        if not slot.is_lent:
            slot.is_lent, slot.lent_at = True, ticks()
            self._crowds[slot.channel].join()
            self.give(slot.channel)
        self._wake()

    def take_back(self, slot: Slot, wait: Wait, *, at_once: bool = False) -> None:
        """Only the last of a handler's waits takes the slot, which the others' children need."""
        self.awaited.pop(wait, None)
        if len(slot.waits) > 1:
            self._end(slot, wait)
        elif at_once:
            self._resume(slot)
        else:
            self._returning[slot] = wait
            self._serve_returning()
            if slot.channel not in self._overbooking:
                self._watch_returning(slot.channel)

    def _watch_returning(self, channel: str) -> None:
        """Start the timer after which work that is back from a wait goes on without a free slot.

        The work that took its slot may be waiting for a lock or a pooled connection that it holds.
        """
        if timer := self._overbooking.pop(channel, None):
            timer.cancel()
        if any(slot.channel == channel for slot in self._returning):
            timer = self.loop.call_later(_OVERBOOK_SECONDS, self._overbook, channel)
            self._overbooking[channel] = timer

    def _overbook(self, channel: str) -> None:
        for slot in list(self._returning):
            if slot.channel == channel and self.isolation.admit_back(slot):
                return self._resume(slot)
        self._watch_returning(channel)

    def _serve_returning(self) -> None:
        if not self._is_promised:
            for slot in list(self._returning):
                if self._free[slot.channel] > 0 and self.isolation.admit_back(slot):
                    self._resume(slot)

    def _resume(self, slot: Slot) -> None:
        self._returning.pop(slot, None)
        self._watch_returning(slot.channel)
        slot.is_lent = False
        self._crowds[slot.channel].leave()
        self.take(slot.channel)
        for wait in list(slot.waits):
            self._end(slot, wait)
        self._wake()

    def _end(self, slot: Slot, wait: Wait) -> None:
        slot.waits.remove(wait)
        self.awaited.pop(wait, None)
        wait.end()
