"""How the background loop reaches the store: by its own connection, or else by a worker's."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import GRACE, POLL, ticks
from handoff_mq.concurrency.retries import NONE
from handoff_mq.concurrency.tasks import cancel, wait_for
from handoff_mq.errors import StoreBusy, StoreUnavailable
from handoff_mq.store.port import Store
from handoff_mq.store.repository import Repository

log = logging.getLogger("handoff_mq")

Detour = tuple[asyncio.AbstractEventLoop, Repository]
"""A worker's loop, and the repository through which that loop reaches the store."""


_PING_SECONDS = 5


class Lifeline:
    """Stands in for the background loop's store, and passes on any of its calls.

    Leases are renewed and steps are recorded from that loop. A server that is full may refuse it
    a connection, while the loop that runs the work still has one. Calls then take a detour
    through that loop, so that running work keeps its lease.
    """

    def __init__(
        self, make_store: Callable[[], Store], find_detour: Callable[[], Detour | None]
    ) -> None:
        self.problem: str | None = None
        """Why the background loop's own connection is not known to work, while it is tended."""
        self.unreachable_at = -math.inf
        """When the store last failed a call although the connection proved to work, in `ticks`."""
        self._failed_at = -math.inf
        self._make_store = make_store
        self._find_detour = find_detour
        self._store: Store | None = None
        self._doubted = asyncio.Event()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._call(lambda s: getattr(s, name)(*args, **kwargs))

    async def close(self) -> None:
        if self._store:
            await self._store.close()

    def doubt(self) -> None:
        """Have the connection checked now."""
        self._doubted.set()

    async def tend(self, slow_seconds: float, report: Callable[[str | None], None]) -> None:
        """Until cancelled, keep the connection open, and `report` what each check finds.

        It pings every few seconds, because servers, proxies and our own pool all end a
        connection that has been idle for long.
        """
        failures = 0
        try:
            while True:
                self._doubted.clear()
                await self._check(slow_seconds, report)
                if not self.problem and failures > 1:
                    log.info("leases can be renewed again")
                failures = failures + 1 if self.problem else 0
                if failures == 2:  # A single failure may only mean that the connection was stale.
                    log.warning(
                        "the thread that renews leases has no connection, so no new work is "
                        "claimed until it has one: %s",
                        self.problem,
                    )
                await asyncio.sleep(POLL)
                if not self.problem:
                    await wait_for(self._doubted, _PING_SECONDS)
        finally:
            self.problem = None

    async def _check(self, slow_seconds: float, report: Callable[[str | None], None]) -> None:
        """Ping the store and report the result. A slow ping is also reported while it waits."""
        failed_at, self._failed_at = self._failed_at, -math.inf
        ping = asyncio.create_task(self._ping())
        try:
            if not (await asyncio.wait([ping], timeout=slow_seconds))[0]:
                self.problem = "the store does not answer"
                report(self.problem)
            self.problem = await ping
            if not self.problem:
                self.unreachable_at = max(self.unreachable_at, failed_at)
            report(self.problem)
        finally:
            await cancel([ping])

    async def _ping(self) -> str | None:
        try:
            async with asyncio.timeout(2 * GRACE):
                await self._own().now()
        except Exception as error:
            return str(error) or "the store does not answer"
        return None

    def _own(self) -> Store:
        self._store = self._store or self._make_store()
        return self._store

    async def _call(self, call: Callable[[Store], Awaitable[Any]]) -> Any:
        """Make a call on our own connection, or by a detour while that connection has a problem.

        A call that fails is not repeated here, because a write may have committed all the same. The
        repository that made the call finds out whether it did.
        """
        if self.problem and (detour := self._find_detour()):
            return await self._call_by_detour(detour, call)
        try:
            return await call(self._own())
        except StoreUnavailable as error:
            if not isinstance(error, StoreBusy):
                self._failed_at = ticks()
                self.doubt()
            raise

    async def _call_by_detour(self, detour: Detour, call: Callable[[Store], Awaitable[Any]]) -> Any:
        """Make a call on a worker's loop.

        The call is shielded from the time limit, because cancelling it would end its connection,
        which may be the last one that this process has.
        """
        loop, repository = detour
        try:
            async with asyncio.timeout(GRACE):
                return await bridge.across(loop, lambda: repository.ask(call, NONE), shield=True)
        except TimeoutError:
            repository.unreachable_at = ticks()
            raise StoreUnavailable(f"{self.problem}, and the worker's loop is not free") from None
