"""Gives a function its records in the order in which they were written, old ones and new alike.

1. A record goes to its caller only when the function has done all that it can with the one before.
   So a race has one winner, and the same in every replay.
2. Nothing new starts until the replay has caught up, that is, has reached or passed over every
   record. So the loser of a race is cancelled again before it starts.
3. A record is passed over when nothing can reach it any more: every branch waits in the queue, or
   for a branch that does. If some branch stays busy with other things, time decides.

Each step's function has a replay of its own, for the steps inside it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from handoff_mq.concurrency.branches import first_busy
from handoff_mq.concurrency.clock import GLANCE, ticks
from handoff_mq.concurrency.lineage import Branch, Trunk
from handoff_mq.concurrency.settling import settle
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.steps.call_queue import CallQueue, Origin, QueuedCall
from handoff_mq.steps.journal import Entry

PATIENCE_MS = 5000
"""How long a busy branch has to reach a record, beyond twice what it took the first time."""
_THREAD_MS = 5
"""How long a thread has to act on a record, since we cannot see when it has."""
_ONE_BY_ONE = 16
"""How many of the waits that are over at once are recorded one by one, after the others."""
_NEW = float(1 << 53)
"""The rank of a call that has no record. Any other call's rank is its record's position."""


class Replay:
    """One run of one function, from its first record to its end."""

    def __init__(
        self, trunk: Trunk, entries: Iterable[Entry], fire: Callable[["Replay", Entry], bool]
    ) -> None:
        """`fire` fires a recorded timeout when it is next, and says whether it has found it."""
        self.trunk = trunk
        self.queue = CallQueue()
        """The calls that are waiting for their records, or to start."""
        self.endings = CallQueue()
        """The waits and timeouts that are over and not yet recorded, ranked by when they ended."""
        self.unreached = {entry.position: entry for entry in entries}
        self.callers: dict[str, Origin] = {}
        """Where each of its open calls was made, by name."""
        self.called: set[str] = set()
        self.loose: set[str] = set()
        """The names of the calls that keep no order."""
        self.has_caught_up = not self.unreached
        self.reached_position = 0
        self._expected = self.unreached.copy()
        """The records that are neither reached nor passed over, the oldest first."""
        self._fire = fire
        self._asking: set[QueuedCall] = set()
        """The calls that are in `has_records_ahead`. No record is passed over meanwhile."""
        self._patience_ms = PATIENCE_MS
        self._moved_at = ticks()
        self._served: Branch | None = None

    def reach(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if self.unreached.pop(entry.position, None):
                self._expected.pop(entry.position, None)
                self._moved_at = ticks()
                self.reached_position = max(self.reached_position, entry.position)

    async def take(self, queued: QueuedCall) -> None:
        """Waits until a call in `queue` may have its record, and takes it out of the queue."""
        try:
            await self._until_due(queued)
            self._moved_at, self._served = ticks(), queued.origin.branch
        finally:
            self.queue.leave(queued)

    async def take_after(self, writing: Awaitable[None], entry: Entry, origin: Origin) -> None:
        """Waits until a new record has been written, and is the next to be given out."""
        with self._queued(entry.position, origin) as queued:
            await writing
            await self.take(queued)

    async def catch_up(self, origin: Origin, *, last: bool = False) -> None:
        """Waits until each old record has been reached or passed over.

        With `last`, it also waits until all the records of this attempt have been given out.
        """
        if last or not self.has_caught_up:
            with self._queued(_NEW + last, origin) as queued:
                await self._until_due(queued)
                self.has_caught_up = True

    async def will_reach(self, entry: Entry, origin: Origin) -> bool:
        """Gives the other branches the time to reach a record that has been passed over."""
        self._expected = dict(sorted({**self._expected, entry.position: entry}.items()))
        self._patience_ms, self.has_caught_up = PATIENCE_MS, False
        await self.catch_up(origin)
        return entry.position not in self.unreached

    async def has_records_ahead(self, origin: Origin) -> bool:
        """Whether some record can be reached only once the caller has gone on."""
        with self._queued(_NEW, origin) as queued:
            self._asking.add(queued)
            try:
                await self._until_due(queued)
            finally:
                self._asking.discard(queued)
        return bool(self._expected)

    async def until_first_to_end(
        self, queued: QueuedCall, are_all_awaited: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Waits until a call is the first of `endings`.

        It lets the function's tasks run first, so that all the waits that were started together are
        in that queue. A wait keeps its turn until it has returned, so that one which the function
        then begins, and finds over, can come before the next. But each write has all the open waits
        in it. So a crowd of them goes together and shares a write, if `are_all_awaited` says that
        there is no signal which a new wait could find.
        """
        while not queued.has_gone_along:
            if not self.endings.is_first(queued):
                await queued.rest()
                continue
            await self._settle(queued)
            crowd = len(self.endings.calls) - _ONE_BY_ONE
            may_go = crowd > 0 and are_all_awaited and await are_all_awaited()
            if self.endings.is_first(queued):
                if may_go:
                    self.endings.let_first_go(crowd)
                return

    def is_still(self, origin: Origin) -> bool:
        """Whether no branch can go on before one of those that wait here does."""
        waiting = {one.origin.task for one in self.queue.calls.copy() if one.is_waiting}
        return bool(origin.tasks and not first_busy(origin.tasks(), waiting | {origin.task}))

    @contextmanager
    def _queued(self, rank: float, origin: Origin) -> Iterator[QueuedCall]:
        queued = self.queue.join(rank, origin)
        try:
            yield queued
        finally:
            self.queue.leave(queued)

    async def _until_due(self, queued: QueuedCall) -> None:
        """Waits until the call is the first, and no earlier record can still be reached."""
        queued.is_waiting, pauses = True, poll_pauses(GLANCE)
        while True:
            if not self.queue.is_first(queued):
                await queued.rest()
                continue
            if queued.order[0] == _NEW and self.has_caught_up:
                return
            await self._settle(queued)
            if not self.queue.is_first(queued):
                continue
            is_still: bool | None = None
            while due := self._expected_before(queued):
                if due.timeout and self._fire(self, due):
                    self.reach([due])
                    break
                is_still = self.is_still(queued.origin) if is_still is None else is_still
                if not ((is_still and not due.is_from_a_thread) or self._is_overdue(due)):
                    await queued.rest(next(pauses))
                    break
                if self._asking:
                    for asking in list(self._asking):
                        self.queue.move(asking, -1)
                    break
                self._expected.pop(due.position, None)
            else:
                return

    def _expected_before(self, queued: QueuedCall) -> Entry | None:
        due = next(iter(self._expected.values()), None)
        return due if due and due.position < queued.order[0] else None

    def _is_overdue(self, due: Entry) -> bool:
        """Whether a busy branch has had long enough to reach this record.

        Once one record has been given up on, the next does not cost the whole wait again.
        """
        patience_ms = PATIENCE_MS if due.is_decision else self._patience_ms
        if is_overdue := ticks() > self._moved_at + patience_ms + 2 * due.lead_ms:
            self._patience_ms = 0
        return is_overdue

    async def _settle(self, queued: QueuedCall) -> None:
        """Lets the function do all that it can with the record that it was given last."""
        trunk, origin = self.trunk, queued.origin
        if origin.task is None or origin.tasks is None:
            is_another = self._served not in (None, origin.branch)
            if is_another and (left := self._moved_at + _THREAD_MS - ticks()) > 0:
                await asyncio.sleep(left / 1000)
        if trunk.branches or trunk.timeouts or origin.branch is not trunk:
            await settle(trunk)
