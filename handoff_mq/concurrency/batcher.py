"""Lets concurrent callers share one round trip. A batch is whatever is waiting; no timers."""

import asyncio
import contextvars
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from handoff_mq.concurrency.spawning import start_own_tasks_lazily
from handoff_mq.errors import ConfigError, RowLocked, StoreUnavailable

T = TypeVar("T")
R = TypeVar("R")

MAX_ITEMS = 500
MAX_BYTES = 4 << 20


class Batcher(Generic[T, R]):
    """Gathers the items that callers submit, and passes them to `run` in batches.

    `run` returns one result for each item. An outage or a mistaken setting fails the whole batch.
    After any other error the batch is halved and tried again, so that a bad item fails alone.
    """

    def __init__(self, run: Callable[[list[T]], Awaitable[Sequence[R]]]) -> None:
        self._run = run
        self._waiting: list[tuple[T, int, asyncio.Future[R]]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._flushing = False

    def submit(self, item: T, size: int = 0) -> asyncio.Future[R]:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, size, future))
        if not self._flushing:
            self._flushing = True
            self._spawn(self._flush()).add_done_callback(self._flush_ended)
        return future

    async def _flush(self) -> None:
        while self._waiting:
            if batch := self._next_batch():
                await self._settle(batch)
                # Let the callers just answered submit again, so that they share the next batch.
                await asyncio.sleep(0)
        self._flushing = False

    def _next_batch(self) -> list[tuple[T, asyncio.Future[R]]]:
        totals = list(accumulate([size for _, size, _ in self._waiting[:MAX_ITEMS]]))
        count = max(bisect_right(totals, MAX_BYTES), 1)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return [(item, future) for item, _, future in taken if not future.cancelled()]

    def _flush_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._flushing = False
            while self._waiting:
                _, _, future = self._waiting.pop()
                _fail(future, _interrupted())

    async def _settle(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            results = await self._run([item for item, _ in batch])
        except asyncio.CancelledError:
            for _, future in batch:
                _fail(future, _interrupted())
            raise
        except Exception as error:
            shared = isinstance(error, StoreUnavailable | ConfigError)
            if len(batch) == 1 or (shared and not isinstance(error, RowLocked)):
                for _, future in batch:
                    _fail(future, error)
            else:
                # One item may be to blame. Halving finds it, without holding up the next batch.
                self._spawn(self._settle(batch[::2]))
                self._spawn(self._settle(batch[1::2]))
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Start a task in an empty context, since a batch belongs to no one of its callers."""
        start_own_tasks_lazily(asyncio.get_running_loop())
        task = contextvars.Context().run(asyncio.ensure_future, work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def cuts(sizes: Sequence[int]) -> Iterator[slice]:
    """Yields runs of items that each fit a batch. An item that is too large for one is alone."""
    totals, start = list(accumulate(sizes, initial=0)), 0
    while start < len(sizes):
        end = max(bisect_right(totals, totals[start] + MAX_BYTES) - 1, start + 1)
        yield slice(start, end)
        start = end


def _interrupted() -> StoreUnavailable:
    return StoreUnavailable("the event loop is shutting down")


def _fail(future: asyncio.Future[R], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
