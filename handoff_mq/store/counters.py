"""Keeps this process's recent counts in the store, so that `status` can speak for all processes."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.retries import NONE
from handoff_mq.concurrency.tasks import cancel, wait_for
from handoff_mq.errors import HandoffError
from handoff_mq.records import stored
from handoff_mq.records.cells import Cell, board
from handoff_mq.records.names import derive_id, new_id
from handoff_mq.store import notes
from handoff_mq.store.notes import Note
from handoff_mq.store.repository import CurrentRepository, Repository
from handoff_mq.telemetry.metrics import Counts, Metrics

log = logging.getLogger("handoff_mq")

KEPT_MS = 30 * 60_000
COUNTS, MINIMUMS = board(stored.COUNTS_CELL), board(stored.MINIMUMS_CELL)

_ROUTINE_SECONDS, _LEAST_GAP_SECONDS = 0.6, 0.2
"""Together under a second, so that an idle process soon has nothing left to write."""
_ENTRY_MS, _CELL_MS = 15_000, 60_000
"""The time that one entry covers, and the time after which a process starts another cell."""
_MINIMUM_KEPT_MS, _RENEW_MS = 7 * 86_400_000, 3_600_000
_TRIES, _WRITE_SECONDS = 30, 2


class Timed(NamedTuple):
    """What one process counted in the few seconds that begin at `at`."""

    at: int
    counts: Counts


def _pack(entry: Timed) -> list[Any]:
    parts = entry.counts.counts, entry.counts.levels
    return [entry.at, *([[*key, value] for key, value in part.items()] for part in parts)]


async def read_counts(repository: Repository) -> list[Timed]:
    def unpack(cell: Any) -> Iterator[Timed]:
        for at, counts, levels in cell:
            by_key = {(c, name, bucket): n for c, name, bucket, n, *_ in counts}
            yield Timed(at, Counts(by_key, {(c, name): value for c, name, value, *_ in levels}))

    return [timed for cell in await notes.read(repository, COUNTS) for timed in unpack(cell)]


async def read_minimums(repository: Repository) -> dict[str, int]:
    """Each channel's `min_consumers`: the higher of what its senders and its workers declare."""
    declared = await notes.read(repository, MINIMUMS)
    return dict(sorted((channel, minimum) for channel, minimum, *_ in declared))


class Counters:
    """Writes from the background loop, and from any loop that is about to close."""

    def __init__(self, repository: CurrentRepository, system: str) -> None:
        self.metrics = Metrics(system, self._news)
        self.on_trouble: set[Callable[[], None]] = set()
        """Called, from any thread, once trouble is in the store."""
        self.has_news = False
        self._repository = repository
        self._is_urgent = False
        self._wake: asyncio.Event | None = None
        self._writing: asyncio.Task[None] | None = None
        self._round: asyncio.Task[bool] | None = None
        self._writes: set[Future[None]] = set()
        """Those that have been asked for, on any loop, and have not ended."""
        self._lining_up = threading.Lock()
        self._cell: tuple[str, list[Timed]] = (new_id(), [])
        self._untimed = Counts({}, {})
        self._minimums: dict[tuple[str, str], int] = {}
        self._declared_at: dict[tuple[str, str], int] = {}

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def declare(self, channel: str, role: str, min_consumers: int) -> None:
        if self._minimums.get((channel, role)) != min_consumers:
            self._minimums[channel, role] = min_consumers
            self._news(False)

    def _news(self, is_urgent: bool) -> None:
        self.has_news = True
        self._is_urgent |= is_urgent
        bridge.background_loop().call_soon_threadsafe(self._start, context=contextvars.Context())

    def _start(self) -> None:
        if self._writing is None or self._writing.done():
            self._wake = asyncio.Event()
            self._writing = asyncio.create_task(self._keep_writing(self._wake))
        if self._is_urgent and self._wake:
            self._wake.set()

    async def _keep_writing(self, wake: asyncio.Event) -> None:
        failures = 0
        while self.has_news and failures < _TRIES:
            await wait_for(wake, _ROUTINE_SECONDS)
            self._round = asyncio.create_task(self.write(self._repository()))
            failures = 0 if await asyncio.shield(self._round) else failures + 1
            await asyncio.sleep(_LEAST_GAP_SECONDS)

    async def stop(self) -> None:
        """On the background loop. A write is let end, or it would reopen a closed store."""
        if self._writing:
            await cancel([self._writing])
        if self._round:
            await asyncio.wait([self._round])

    async def write(self, repository: Repository) -> bool:
        """Counting must never fail the work that is counted, so this only says whether it went.

        It waits for earlier writes, which may hold the caller's counts or land on top of newer
        ones. That wait is bounded, because a write whose loop has been stopped never ends.
        """
        mine: Future[None] = Future()
        with self._lining_up:
            earlier = list(self._writes)
            self._writes.add(mine)
        try:
            if earlier:
                await asyncio.wait(list(map(asyncio.wrap_future, earlier)), timeout=_WRITE_SECONDS)
                self._writes.difference_update(earlier)
            return not self.has_news or await self._try_to_write(repository)
        finally:
            self._writes.discard(mine)
            mine.set_result(None)

    async def _try_to_write(self, repository: Repository) -> bool:
        was_urgent, self._is_urgent = self._is_urgent, False
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                await self._write(repository)
        except (HandoffError, TimeoutError, RuntimeError) as error:
            log.debug("recent counts are not in the store yet: %r", error)
            return False
        for listener in list(self.on_trouble) if was_urgent else ():
            listener()
        return True

    async def _write(self, repository: Repository) -> None:
        self._untimed.add(self.metrics.take())  # first, so that the next count wakes us regardless
        now = await repository.now(NONE)
        self.has_news = False
        taken, self._untimed = self._untimed, Counts({}, {})
        taken.add(self.metrics.take())
        cell_id, entries = self._cell
        if not entries or now - entries[-1].at > _ENTRY_MS:
            entries.append(Timed(now, Counts({}, {})))
        entries[-1].counts.add(taken)
        due = [k for k in list(self._minimums) if now - self._declared_at.get(k, 0) > _RENEW_MS]
        try:
            counts = Note(Cell(COUNTS, cell_id), list(map(_pack, entries)), KEPT_MS)
            await notes.post(repository, counts, *map(self._declaration, due))
        except BaseException:
            self.has_news = True
            raise
        self._declared_at |= dict.fromkeys(due, now)
        if now - entries[0].at > _CELL_MS:
            self._cell = new_id(), []

    def _declaration(self, key: tuple[str, str]) -> Note:
        minimum = self._minimums[key]
        for_ms = _MINIMUM_KEPT_MS if minimum else 0
        return Note(Cell(MINIMUMS, derive_id("", *key)), [key[0], minimum], for_ms)
