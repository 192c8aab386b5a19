"""What one `HandoffMQ` shares among its threads and event loops.

Connections belong to an event loop. A loop that `asyncio.run` will wind down gets a repository,
which closes when the loop does. Any other loop has one only while a worker runs on it, and
otherwise borrows the background loop's.
"""

import asyncio
import atexit
import logging
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from handoff_mq.brokers import make_transport
from handoff_mq.brokers.port import Receive, Transport
from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import Clock
from handoff_mq.concurrency.threads import at_fork
from handoff_mq.errors import ConfigError
from handoff_mq.limits.limiter import Limiter
from handoff_mq.outbox.writer import Outbox
from handoff_mq.payloads import keyring
from handoff_mq.payloads.error_text import EncryptingStore
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.settings import EMBEDDED, Settings, redact
from handoff_mq.state.catalog import Catalog
from handoff_mq.steps.observer import Observer
from handoff_mq.store import make_store
from handoff_mq.store.borrowing import BorrowedRepository
from handoff_mq.store.counters import Counters
from handoff_mq.store.leases import LeaseKeeper
from handoff_mq.store.lifeline import Detour, Lifeline
from handoff_mq.store.patience import Pulse
from handoff_mq.store.port import OlderFormat, Store
from handoff_mq.store.repository import Repository
from handoff_mq.store.sqlite.database import leave_files_whole
from handoff_mq.telemetry.tracing import Tracer
from handoff_mq.worker.specs import Registry

log = logging.getLogger("handoff_mq")

_Lifetime = AsyncGenerator[None, None]


class Engine:
    """Makes and owns the shared parts. Only the public surface and `processes/` see it whole.

    A fork or a `Sandbox` replaces the parts, so whoever holds the engine asks for them at each use.
    """

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.settings = settings
        self.catalog = catalog
        self.registry = Registry()
        self.clock = Clock()
        self.inspected = False
        """Whether this process has looked at the store's schema and keys."""
        self.creates_store = True
        """False in a command that only inspects or steers, for which no store is a mistake."""
        self.make_transport: Callable[[Settings, Receive], Transport] = make_transport
        self.observer = Observer()
        self.prunes = True
        """Whether a relay that starts now removes finished handoffs. A `Sandbox` may say no."""
        self._make_store: Callable[[Settings], Store] = make_store
        self._repositories: dict[asyncio.AbstractEventLoop, tuple[Repository, _Lifetime]] = {}
        self._start_afresh()
        _engines.add(self)

    def _start_afresh(self) -> None:
        settings = self.settings
        system = "handoff_mq" if settings.broker == EMBEDDED else "rabbitmq"
        self._repositories = {}
        self.tracer = Tracer(system)
        self.counters: Counters = Counters(self.repository, system)
        self.metrics = self.counters.metrics
        self._services: Counter[asyncio.AbstractEventLoop] = Counter()
        self._run_by_hand: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._cipher = Cipher(settings.encryption_keys)
        self._lifeline = Lifeline(self._new_store, self._find_detour)
        shared = self._shared_store = cast(Store, self._lifeline)
        self._borrowed: Repository = BorrowedRepository(
            shared, self.clock, self.metrics, self.repository
        )
        self.leases: LeaseKeeper = LeaseKeeper(
            self.repository, self.clock, settings.lease_ms, self._lifeline
        )
        self.limiter: Limiter = Limiter(self.repository, settings)
        self.payloads = Payloads(
            Signer(settings.signing_keys), self._cipher, self.metrics, settings.max_state_bytes
        )
        self.outbox: Outbox = Outbox(
            settings, self.repository, self.payloads, self.counters, self.tracer
        )

    @contextmanager
    def diverted(
        self,
        settings: Settings,
        stores: Callable[[Settings], Store],
        transports: Callable[[Settings, Receive], Transport],
        observer: Observer,
    ) -> Iterator[None]:
        """For `handoff_mq.testing`."""
        own = vars(self).copy()
        self.settings, self.clock, self.observer = settings, Clock(), observer
        self._make_store, self.make_transport = stores, transports
        self._start_afresh()
        try:
            yield
        finally:
            vars(self).update(own)

    def repository(self) -> Repository:
        """The running loop's repository. It connects on first use."""
        loop = asyncio.get_running_loop()
        if found := self._repositories.get(loop):
            return found[0]
        if loop is bridge.started_loop():
            return self._add_repository(loop, self._shared_store)
        if loop not in self._run_by_hand:
            if bridge.is_under_a_runner():
                return self._add_repository(loop, self._new_store())
            self._run_by_hand.add(loop)
        return self._borrowed

    def begin_service(self) -> Repository:
        """Give the running loop a repository of its own, however it is run, until `end_service`."""
        loop = asyncio.get_running_loop()
        if self.repository() is self._borrowed:
            self._add_repository(loop, self._new_store())
        self._services[loop] += 1
        return self.repository()

    async def end_service(self) -> None:
        loop = asyncio.get_running_loop()
        self._services[loop] -= 1
        if self._services[loop] <= 0:
            del self._services[loop]
            if loop in self._run_by_hand:
                await self._close_here()

    def _new_store(self) -> Store:
        store = self._make_store(self.settings)
        return cast(Store, EncryptingStore(store, self._cipher)) if self._cipher.key_id else store

    def _add_repository(self, loop: asyncio.AbstractEventLoop, store: Store) -> Repository:
        for closed in [other for other in list(self._repositories) if other.is_closed()]:
            self._repositories.pop(closed, None)
            self._services.pop(closed, None)

        settings = self.settings

        async def open_store(pulse: Pulse) -> None:
            if not (self.creates_store or await store.exists()):
                raise _no_store(settings)
            findings = []
            if not self.inspected:
                findings = await store.inspect()
                pulse.beat()  # A distant store answers all along, and still takes seconds to open.
            try:
                await store.open()
            except OlderFormat as older:
                from handoff_mq.store.migration import migrate

                await migrate(settings, older, pulse.beat)
                await store.open()
            pulse.beat()
            if not self.inspected:
                await keyring.register(store, self.payloads)
                pulse.beat()
            self.inspected = True
            for finding in findings:
                if finding.subject == "schema":  # A second store may be meant, as for staging.
                    log.warning("%s; %s", finding.problem, finding.fix)

        repository = Repository(store, self.clock, self.metrics, open_store, self.registry.on_dead)
        lifetime = _close_with_loop(repository, self.counters)
        with suppress(StopIteration):  # raised when the generator reaches its `yield`
            lifetime.asend(None).send(None)
        self._repositories[loop] = repository, lifetime
        return repository

    def _find_detour(self) -> Detour | None:
        for loop in self.leases.working_loops():
            is_other = loop is not bridge.started_loop()
            if loop and is_other and loop.is_running() and (found := self._repositories.get(loop)):
                return loop, found[0]
        return None

    def unreachable_at(self) -> float:
        """When the store last failed to answer on any loop, in `ticks`.

        Beside a worker, it is no outage that the background loop lacks a connection: its calls go
        through the worker's loop, and count if they fail there too.
        """
        left_out = bridge.started_loop() if self._services else None
        found = list(self._repositories.items())
        times = [
            repository.unreachable_at for loop, (repository, _) in found if loop is not left_out
        ]
        return max([self._lifeline.unreachable_at, *times])

    async def close(self) -> None:
        await self.limiter.flush()
        if self.counters.has_news and self.repository() is self._borrowed:
            await bridge.across(
                bridge.background_loop(), lambda: self.counters.write(self.repository())
            )
        # Otherwise this loop has a repository by now, which writes the counts as it closes.
        # A worker's jobs still need theirs, and the background loop's closes below.
        if asyncio.get_running_loop() not in (*self._services, bridge.started_loop()):
            await self._close_here()
        if bridge.started_loop():
            await asyncio.wrap_future(bridge.submit(self._close_in_background()))

    async def _close_in_background(self) -> None:
        await self.counters.stop()
        await self.leases.rest()
        await self._close_here()
        await self._lifeline.close()  # the lease keeper connects without a repository

    async def _close_here(self) -> None:
        if found := self._repositories.pop(asyncio.get_running_loop(), None):
            await found[1].aclose()


def _no_store(settings: Settings) -> ConfigError:
    where = settings.sqlite_path if settings.store_kind == "sqlite" else redact(settings.store)
    return ConfigError(
        f"there is no store at {where} in the namespace {settings.namespace!r}; correct the "
        "folder, --store or --namespace, or create a store there with handoff-mq migrate"
    )


async def _close_with_loop(repository: Repository, counters: Counters) -> _Lifetime:
    """A loop has no hook for its end, but it does close the generators that it has started."""
    try:
        yield
    finally:
        await counters.write(repository)
        await repository.close()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        bridge.abandon((engine._repositories, engine.leases, engine.counters, engine.limiter))
        engine._start_afresh()


def _write_last_counts() -> None:
    async def write(engine: Engine) -> None:
        await engine.counters.stop()
        await engine.counters.write(engine.repository())

    for engine in list(_engines):
        if engine.counters.has_news or engine.counters.is_writing:
            bridge.submit(write(engine)).result()


atexit.register(leave_files_whole)  # Hooks run in reverse, so this follows the last write.
atexit.register(_write_last_counts)
at_fork(after_in_child=_after_fork)
