"""Claimed records: kept alive from the background loop, and written only under their token."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from handoff_mq.errors import LeaseLost
from handoff_mq.model.delivery import Delivery
from handoff_mq.model.execution import Execution
from handoff_mq.model.rows import Change
from handoff_mq.runtime import bridge
from handoff_mq.runtime.clock import ticks
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.runtime.patience import HANDLER, NONE, complain
from handoff_mq.stores.port import Held

R = TypeVar("R", Delivery, Execution)

Advance = Callable[[Ledger, R, int], Awaitable[tuple[R, Change]]]
"""From the record and the new end of its lease, makes the next record and its write."""


class Lease(Generic[R]):
    """Usable from any thread or loop. Its writes take turns on the background loop."""

    def __init__(self, keeper: "LeaseKeeper", record: R, on_lost: Callable[[], None]) -> None:
        self.record: R = record
        self.renewed_at = ticks()
        self.lost = False
        self.expects_change = False
        """Our own write may be changing the token, so a failed renewal proves nothing."""
        self._keeper = keeper
        self._on_lost = on_lost
        self._closed = False
        self._writing: set[concurrent.futures.Future[None]] = set()
        self._turn: asyncio.Lock | None = None

    def require_open(self) -> None:
        if self.lost:
            raise LeaseLost(f"another worker has taken over {self.record.envelope.id}")
        if self._closed:
            raise LeaseLost(f"this attempt at {self.record.envelope.id} has ended")

    async def advance(self, build: Advance[R]) -> None:
        """Record progress. Once begun, the write outlives a cancelled caller."""
        with self._keeper.mutex:
            self.require_open()
            future = bridge.submit(self._advance(build))
            self._writing.add(future)
        future.add_done_callback(self._writing.discard)
        await asyncio.shield(asyncio.wrap_future(future))

    async def _advance(self, build: Advance[R]) -> None:
        self._turn = self._turn or asyncio.Lock()
        async with self._turn:
            ledger = self._keeper.ledger()
            lease_end = await ledger.now(HANDLER) + self._keeper.lease_ms
            record, change = await build(ledger, self.record, lease_end)
            self.expects_change = True
            try:
                if not await ledger.write(change, HANDLER):
                    self.lose()
                    self.require_open()
                self.record = record
            finally:
                self.expects_change = False

    def close(self) -> None:
        """No more progress may be recorded."""
        with self._keeper.mutex:
            self._closed = True

    async def settled(self) -> R:
        """The record, once the writes under way have ended."""
        if self._writing:
            writes = [asyncio.wrap_future(future) for future in self._writing.copy()]
            # Whoever asked for a write has been told how it went.
            await asyncio.shield(asyncio.gather(*writes, return_exceptions=True))
        return self.record

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            self._on_lost()

    def release(self) -> None:
        self.close()
        self._keeper.forget(self)
        for future in self._writing.copy():
            future.cancel()


class LeaseKeeper:
    def __init__(self, ledger: Callable[[], Ledger], lease_ms: int) -> None:
        self.ledger = ledger
        self.lease_ms = lease_ms
        self.mutex = threading.Lock()
        self._leases: set[Lease[Any]] = set()
        self._keeping: concurrent.futures.Future[None] | None = None

    def hold(self, record: R, on_lost: Callable[[], None] = lambda: None) -> Lease[R]:
        """`on_lost` is called on the background loop."""
        lease = Lease(self, record, on_lost)
        with self.mutex:
            self._leases.add(lease)
            if self._keeping is None:
                self._keeping = contextvars.Context().run(bridge.submit, self._keep())
        return lease

    def forget(self, lease: Lease[Any]) -> None:
        with self.mutex:
            self._leases.discard(lease)

    def holds(self, record: R) -> bool:
        with self.mutex:
            return any(lease.record.token == record.token for lease in self._leases)

    async def catch_up(self) -> None:
        """Renew what is overdue, so that this process never takes over its own work."""
        if self._due():
            await asyncio.wrap_future(bridge.submit(self._renew()))

    def _due(self) -> list[Lease[Any]]:
        before = ticks() - self.lease_ms / 5
        with self.mutex:
            return [lease for lease in self._leases if lease.renewed_at < before and not lease.lost]

    async def _keep(self) -> None:
        pause = self.lease_ms / 5000
        while True:
            await asyncio.sleep(pause)
            with self.mutex:
                if not self._leases:
                    self._keeping = None
                    return
            try:
                await self._renew()
                pause = self.lease_ms / 5000
            except Exception as error:
                complain(error)
                pause = min(self.lease_ms / 20_000, 0.5)

    async def _renew(self) -> None:
        leases = self._due()
        if not leases:
            return
        held = [Held(one.record.envelope.id, one.record.kind, one.record.token) for one in leases]
        asked_at = ticks()
        holds = await self.ledger().ask(lambda store: store.renew(held, self.lease_ms), NONE)
        for lease, asked, still_held in zip(leases, held, holds, strict=True):
            if still_held:
                lease.renewed_at = asked_at
            elif not lease.expects_change and lease.record.token == asked.token:
                lease.lose()
