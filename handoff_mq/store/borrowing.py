"""The repository of event loops that may end without warning.

Celery, Flask and Django code often makes a loop for one call, and then closes or drops it. Such a
loop gives us no chance to close a connection or to finish a task, so we keep neither on it.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import Clock
from handoff_mq.concurrency.retries import BRIEF, RetryBudget
from handoff_mq.records.records import Records
from handoff_mq.records.rows import Change, PartKey, Row
from handoff_mq.store.lookout import Watch
from handoff_mq.store.port import Store
from handoff_mq.store.repository import CurrentRepository, Repository
from handoff_mq.store.wakeups import Wakeups
from handoff_mq.telemetry.metrics import Metrics

T = TypeVar("T")


class BorrowedRepository(Repository):
    """Serves any loop, by passing each call to the store on to the background loop's repository."""

    def __init__(
        self, store: Store, clock: Clock, metrics: Metrics, lender: CurrentRepository
    ) -> None:
        """`lender` is called on the background loop."""
        super().__init__(store, clock, metrics, on_open=lambda _: asyncio.sleep(0))
        self.wakeups = _BorrowedWakeups(store, clock, lender)
        self._lender = lender

    def _borrow(self, call: Callable[[Repository], Awaitable[T]]) -> Awaitable[T]:
        def start() -> Awaitable[T]:
            lender = self._lender()
            self.pulse = lender.pulse
            return call(lender)

        return bridge.across(bridge.background_loop(), start)

    async def ask(
        self, question: Callable[[Store], Awaitable[T]], budget: RetryBudget = BRIEF
    ) -> T:
        return await self._borrow(lambda repository: repository.ask(question, budget))

    async def now(self, budget: RetryBudget = BRIEF) -> int:
        if self.clock.needs_reading:
            return await self._borrow(lambda repository: repository.now(budget))
        return self.clock.now()

    async def write(self, change: Change, budget: RetryBudget = BRIEF) -> bool:
        return await self._borrow(lambda repository: repository.write(change, budget))

    async def write_together(self, changes: Sequence[Change]) -> list[bool]:
        return await self._borrow(lambda repository: repository.write_together(changes))

    async def write_all(self, changes: Sequence[Change], budget: RetryBudget) -> list[bool]:
        return await self._borrow(lambda repository: repository.write_all(changes, budget))

    async def read_all(self, ids: Sequence[str], budget: RetryBudget = BRIEF) -> list[Records]:
        return await self._borrow(lambda repository: repository.read_all(ids, budget))

    async def until_changed(self, watch: Watch, seconds: float) -> None:
        await self._borrow(lambda repository: repository.until_changed(watch, seconds))

    async def load(
        self, keys: Sequence[PartKey], size: int, budget: RetryBudget = BRIEF
    ) -> list[bytes | None]:
        return await self._borrow(lambda repository: repository.load(keys, size, budget))


class _BorrowedWakeups(Wakeups):
    """Has the background loop announce what is written in a caller's transaction."""

    def __init__(self, store: Store, clock: Clock, lender: CurrentRepository) -> None:
        super().__init__(store, clock)
        self._lender = lender

    def written(self, rows: Sequence[Row], *, committed: bool = True) -> None:
        bridge.background_loop().call_soon_threadsafe(
            lambda: self._lender().wakeups.written(rows, committed=committed),
            context=contextvars.Context(),
        )
