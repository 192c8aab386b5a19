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
    """Room for one running handler or sink. It is lent for as long as any of that code waits."""

    def __init__(self, slots: "Slots", record: Record, size: int) -> None:
        self.loop = slots.loop
        self.channel = record.envelope.channel
        self.hops = record.envelope.hops
        self.work = Work(self.channel, self.loop)
        self.size = size
        """The bytes that its state counts for in `Memory`."""
        self.waits: set[Wait] = set()
        self.lent_at = 0.0
        self.is_closed = False
        self.has_stepped_aside = False
        self.idleness: Callable[[], Idleness] | None = None
        self._slots = slots

    @property
    def is_lent(self) -> bool:
        return bool(self.waits)

    def lend(self, wait: Wait) -> None:
        """Does nothing if the wait has ended meanwhile, or its task has outlived the handler."""
        if not self.is_closed and (wait in self.waits or wait.loan.set_running_or_notify_cancel()):
            self._slots.lend(self, wait)

    def take_back(self, wait: Wait, at_once: bool = False) -> None:
        if wait in self.waits:
            self._slots.take_back(self, wait, at_once)

    def awaits(self, record: Record) -> bool:
        return any(w.awaited and w.awaited.envelope.id == record.envelope.id for w in self.waits)

    def step_aside(self) -> None:
        """Hands the work back to the store, which uses no attempt."""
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

    def add(self, count: int) -> None:
        self.size += count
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
        """Calls `wake` when more may start, and `on_change` when a channel fills or has room."""
        self.loop = asyncio.get_running_loop()
        self.isolation = Isolation()
        self.memory = memory
        self.awaited: dict[Wait, Record] = {}
        """The records that handlers here wait for, and that the picker has yet to try."""
        self._concurrency = concurrency
        self._free = dict(concurrency)
        self._crowds = {channel: Crowd() for channel in concurrency}
        self._returning: dict[Slot, Wait] = {}
        """The lent slots whose last wait is over, and whose code waits for a free slot."""
        self._overbooking: dict[str, asyncio.TimerHandle] = {}
        self._is_promised = False
        self._freed: list[asyncio.Future[None]] = []
        self._wake = wake
        self._on_change = on_change

    @property
    def are_all_free(self) -> bool:
        return self._free == self._concurrency

    def free(self, channel: str) -> int:
        return max(self._free[channel], 0)

    def free_for_new_work(self, channel: str) -> int:
        """Counts the slots for work that no handler here waits for."""
        free, crowd = self._free[channel], self._crowds[channel]
        return free if free > 0 and (not crowd.size or crowd.has_room()) else 0

    async def until_one_is_freed(self, seconds: float) -> None:
        self._freed.append(freed := self.loop.create_future())
        await asyncio.wait([freed], timeout=seconds)

    def promise(self, is_promised: bool) -> None:
        """Keeps the free slots from returning work, for as long as a claim is under way."""
        self._is_promised = is_promised
        self._serve_returning()

    def occupy(self, record: Record, size: int) -> Slot:
        slot = Slot(self, record, size)
        self._take(slot.channel)
        if size:
            self.memory.add(slot, record)
        if record.lapses:
            self.isolation.add(slot, record)
        return slot

    def overrun(self, slot: Slot) -> None:
        """Notes that the slot's attempt has been recorded, though its code has yet to stop."""
        self.isolation.discard(slot)
        if (wait := self._returning.get(slot)) and wait.was_cancelled:
            self._resume(slot)
        self._serve_returning()
        self._wake()

    def vacate(self, slot: Slot) -> None:
        """Frees the slot for good. A task that outlives its handler has none to lend."""
        if slot.is_closed:
            return
        slot.is_closed, slot.idleness = True, None
        self.isolation.discard(slot)
        if slot.size:
            self.memory.discard(slot)
        if slot.waits:
            self._resume(slot)
        self._give(slot.channel)

    def lend(self, slot: Slot, wait: Wait) -> None:
        was_lent = slot.is_lent
        slot.waits.add(wait)
        if wait.awaited:
            self.awaited[wait] = wait.awaited
        if earlier := self._returning.pop(slot, None):
            self._end(slot, earlier)  # another task of the handler waits now, so the loan goes on
        if was_lent:
            return self._wake()
        slot.lent_at = ticks()
        self._crowds[slot.channel].add(1)
        self._give(slot.channel)

    def take_back(self, slot: Slot, wait: Wait, at_once: bool) -> None:
        """Only a handler's last wait takes the slot, as what the others wait for may need it."""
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

    def _take(self, channel: str) -> None:
        self._free[channel] -= 1
        if not self._free[channel]:
            self._on_change()

    def _give(self, channel: str) -> None:
        self._free[channel] += 1
        if self._free[channel] == 1:
            self._on_change()
        self._serve_returning()
        while self._freed:
            self._freed.pop().set_result(None)
        self._wake()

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
        if self._returning and not self._is_promised:
            for slot in list(self._returning):
                if self._free[slot.channel] > 0 and self.isolation.admit_back(slot):
                    self._resume(slot)

    def _resume(self, slot: Slot) -> None:
        self._returning.pop(slot, None)
        self._watch_returning(slot.channel)
        self._crowds[slot.channel].add(-1)
        self._take(slot.channel)
        for wait in list(slot.waits):
            self._end(slot, wait)
        self._wake()

    def _end(self, slot: Slot, wait: Wait) -> None:
        slot.waits.remove(wait)
        self.awaited.pop(wait, None)
        wait.loan.set_result(None)
