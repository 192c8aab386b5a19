"""What one `HandoffMQ` shares among its threads and event loops.

Connections belong to an event loop, so each loop gets a ledger, which closes when the loop does.
"""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from handoff_mq.model.signing import Signer
from handoff_mq.runtime import bridge
from handoff_mq.runtime.clock import Clock
from handoff_mq.runtime.leases import LeaseKeeper
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.settings import Settings
from handoff_mq.stores import make_store
from handoff_mq.stores.port import Store
from handoff_mq.telemetry.signals import Signals

log = logging.getLogger("handoff_mq")

_Lifetime = AsyncGenerator[None, None]


class Engine:
    def __init__(
        self, settings: Settings, stores: Callable[[Settings], Store] = make_store
    ) -> None:
        self.settings = settings
        self.clock = Clock()
        self.signer = Signer(settings.signing_keys)
        self._stores = stores
        self._inspected = False
        self._ledgers: dict[asyncio.AbstractEventLoop, tuple[Ledger, _Lifetime]] = {}
        self._start_afresh()
        _engines.add(self)

    def _start_afresh(self) -> None:
        if self._ledgers:
            bridge.abandon((self._ledgers, self.leases))
        self._ledgers = {}
        self.signals = Signals()
        self.leases: LeaseKeeper = LeaseKeeper(self.ledger, self.settings.lease_ms)

    def ledger(self) -> Ledger:
        """The running loop's ledger. It connects on first use."""
        loop = asyncio.get_running_loop()
        if found := self._ledgers.get(loop):
            return found[0]
        for closed in [other for other in list(self._ledgers) if other.is_closed()]:
            self._ledgers.pop(closed, None)
        store = self._stores(self.settings)

        async def open_store() -> None:
            await store.open()
            if not self._inspected:
                for finding in await store.inspect():
                    log.warning("%s; %s", *finding)
                self._inspected = True

        ledger = Ledger(store, self.clock, self.signals, open_store)
        lifetime = _close_with_loop(ledger)
        with suppress(StopIteration):  # which is how it says that it has reached its `yield`
            lifetime.asend(None).send(None)
        self._ledgers[loop] = ledger, lifetime
        return ledger

    def shares_store_with(self, other: "Engine") -> bool:
        ours, theirs = self.settings, other.settings
        return (ours.store, ours.namespace) == (theirs.store, theirs.namespace)

    async def close(self) -> None:
        await self._close_here()
        if bridge.started_loop() in self._ledgers:
            await asyncio.wrap_future(bridge.submit(self._close_here()))

    async def _close_here(self) -> None:
        if found := self._ledgers.pop(asyncio.get_running_loop(), None):
            await found[1].aclose()


async def _close_with_loop(ledger: Ledger) -> _Lifetime:
    """A loop has no hook for its end, but it does close the generators that it has started."""
    try:
        yield
    finally:
        await ledger.close()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
