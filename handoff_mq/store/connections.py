"""A pool that makes do with the connections that it has when the server will give no more.

The drivers' own pools fail a call whose new connection is refused, even while an open one is
about to come free. They also keep spare connections while another pool of the same process, such
as the one that renews leases, has none.
"""

import asyncio
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from handoff_mq.concurrency.clock import POLL
from handoff_mq.concurrency.tasks import cancellable

C = TypeVar("C")

log = logging.getLogger("handoff_mq")

_IDLE_SECONDS, _SWEEP_SECONDS = 300, 30
_REFUSAL_SECONDS = 2
"""How long a refusal is remembered, which is longer than any job waits before it tries again."""
_CLOSE_SECONDS = 2


class Driver(NamedTuple, Generic[C]):
    """How to make, check and end one kind of connection."""

    connect: Callable[[], Awaitable[C]]
    is_usable: Callable[[C], bool]
    disconnect: Callable[[C], None]


class _Idle(NamedTuple, Generic[C]):
    """An open connection that nobody is using."""

    connection: C
    since: float


@dataclass
class _Server:
    """What the pools of this process, on all its threads, have learnt of one server."""

    full_until: float = -math.inf
    """The server refused a connection. Until this time, a pool that has one asks for no more."""
    wanted_until: float = -math.inf
    """The server refused a pool that has none. Until this time, other pools keep only one each."""
    failovers: int = 0
    """How often it was found demoted. A connection made before the last time is not used again."""


@cache
def _server(_url: str) -> _Server:
    return _Server()


class Connections(Generic[C]):
    """One event loop's connections to one server. They open on demand, up to `most`."""

    def __init__(self, url: str, driver: Driver[C], most: int) -> None:
        self._server = _server(url)
        self._driver = driver
        self._slots = asyncio.Semaphore(most)
        self._open: dict[C, int] = {}
        """Each connection, with the server's count of failovers when it was made."""
        self._idle: list[_Idle[C]] = []
        self._connecting = 0
        self._refusal: Exception | None = None
        self._changed = asyncio.Event()
        self._sweeping: asyncio.TimerHandle | None = None

    async def take(self) -> C:
        """Lend a connection, which the caller must `give_back`.

        If the server refuses a new one, this waits for an open one to come free. It raises the
        driver's error only if there is none to wait for.
        """
        await self._slots.acquire()
        try:
            earlier_refusal = self._refusal
            while True:
                while self._idle:
                    connection = self._idle.pop().connection
                    is_current = self._open.get(connection) == self._server.failovers
                    if is_current and self._driver.is_usable(connection):
                        return connection
                    self._drop(connection)
                if not self._open and self._refusal and self._refusal is not earlier_refusal:
                    raise self._refusal
                may_grow = monotonic() > self._server.full_until
                if may_grow if self._open else not self._connecting:
                    await self._grow()
                else:
                    await self._wait_for_change()
        except BaseException:
            self._slots.release()
            raise

    def give_back(self, connection: C) -> None:
        now = monotonic()
        if self._driver.is_usable(connection):
            self._idle.append(_Idle(connection, now))
        else:
            self._drop(connection)
        while now < self._server.wanted_until and self._idle and len(self._open) > 1:
            self._drop(self._idle.pop(0).connection)
        self._slots.release()
        self._changed.set()

    def demoted(self, connection: C) -> None:
        """Call before giving back a connection whose server has turned read-only.

        The address may lead to a new primary by now, so every pool of this process connects anew.
        """
        if self._open.get(connection) == self._server.failovers:
            self._server.failovers += 1

    async def use_spare(self, use: Callable[[C], Awaitable[None]]) -> None:
        """Run `use` on a connection outside the pool, for as long as the server can spare one.

        It is cancelled when a pool needs the place, and starts again once there is room. It also
        starts again, on a new connection, after a failover.
        """
        while True:
            failovers = self._server.failovers
            connection = await self._wait_for_spare()
            using = asyncio.ensure_future(use(connection))
            try:
                while (
                    monotonic() > self._server.wanted_until and failovers == self._server.failovers
                ):
                    if (await asyncio.wait([using], timeout=POLL))[0]:
                        return using.result()
            finally:
                using.cancel()
                self._driver.disconnect(connection)
                await asyncio.gather(using, return_exceptions=True)

    async def close(self) -> None:
        """Calls that are under way get a moment to finish. The pool opens again on its next use."""
        give_up = monotonic() + _CLOSE_SECONDS
        while len(self._idle) < len(self._open) + self._connecting and monotonic() < give_up:
            await self._wait_for_change()
        self._idle.clear()
        for connection in list(self._open):
            self._drop(connection)
        await asyncio.sleep(0)  # The loop closes the sockets on its next turn.

    async def _grow(self) -> None:
        self._connecting += 1
        failovers = self._server.failovers
        try:
            connection = await self._driver.connect()
        except Exception as refusal:
            self._refusal = refusal
            self._server.full_until = monotonic() + _REFUSAL_SECONDS
            if not self._open:
                self._server.wanted_until = self._server.full_until
        else:
            self._refusal = None
            self._open[connection] = failovers
            self._idle.append(_Idle(connection, monotonic()))
            if self._sweeping is None:
                self._sweep()
        finally:
            self._connecting -= 1
            self._changed.set()

    async def _wait_for_spare(self) -> C:
        while True:
            if monotonic() > self._server.full_until:
                try:
                    return await self._connect_spare()
                except Exception as refusal:
                    # If this is an outage, the pool's own calls report it.
                    log.debug("the server has no connection to spare: %r", refusal)
            await asyncio.sleep(_REFUSAL_SECONDS)

    async def _connect_spare(self) -> C:
        """Connect, and disconnect again if this task was cancelled meanwhile.

        A driver can swallow a cancellation as it connects, and `use_spare` would then run for ever.
        """
        with ExitStack() as if_cancelled:
            with cancellable():
                connection = await self._driver.connect()
                if_cancelled.callback(self._driver.disconnect, connection)
            if_cancelled.pop_all()
        return connection

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL):
                await self._changed.wait()

    def _sweep(self) -> None:
        self._sweeping = asyncio.get_running_loop().call_later(
            _SWEEP_SECONDS, self._sweep, context=contextvars.Context()
        )
        while self._idle and monotonic() - self._idle[0].since > _IDLE_SECONDS:
            self._drop(self._idle.pop(0).connection)

    def _drop(self, connection: C) -> None:
        self._open.pop(connection, None)
        self._driver.disconnect(connection)
        if self._sweeping and not self._open:
            self._sweeping.cancel()
            self._sweeping = None
