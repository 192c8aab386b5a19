"""`Sandbox`: an application's own `mq`, diverted to a temporary store for the length of a block."""

import asyncio
import dataclasses
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, Self, TypeVar, get_args

from handoff_mq.concurrency import bridge
from handoff_mq.destination import Destination
from handoff_mq.errors import ConfigError, TransactionError
from handoff_mq.limits import pauses
from handoff_mq.limits.ticket_caller import room_times
from handoff_mq.mq import HandoffMQ, drain, engine_of
from handoff_mq.outbox.route import route_of
from handoff_mq.payloads.fetching import Loaded
from handoff_mq.payloads.packed import Role
from handoff_mq.processes.worker import make_inbox, make_schedulers
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import LAST_MOMENT, Duration, to_ms
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.names import Key, check_key, new_id, shown
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.status import Kind
from handoff_mq.settings import EMBEDDED, Settings
from handoff_mq.store import make_store
from handoff_mq.store.repository import Survey
from handoff_mq.testing.doubles import Controls, EchoingTransport, FreshProcess, shifted_store
from handoff_mq.testing.observer import SandboxObserver
from handoff_mq.waits.rules.cancelling import is_placeholder

T = TypeVar("T")
Moment = Literal["before", "during", "after"]

_MOST_WAITS = 1000
_REMOVAL_SECONDS = 10


class Sandbox:
    """`with Sandbox(mq) as sandbox`. Handlers and sinks are the real ones, and really run."""

    namespace: str
    """The one in use while the sandbox is open, for another process to join in."""

    def __init__(
        self, mq: HandoffMQ, *, store: str | None = None, alerts: bool = False, replay: bool = False
    ) -> None:
        """`store`: a URL to use in place of a temporary file, in a namespace that is removed after.

        `alerts`: also call the `on_alert` functions, which may page someone.
        `replay`: call each handler once more from its records before it completes.
        """
        self._store = store
        self._alerts = alerts
        self._mq = mq
        self._engine = engine_of(mq)
        self._controls = Controls()
        self._observer = SandboxObserver(replays=replay)
        self._exits = ExitStack()
        self._is_open = False
        self._sent_ids: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as self._exits:
            self._divert()
            self._exits = self._exits.pop_all()
        return self

    def _divert(self) -> None:
        settings = self._settings = self._own_settings()
        self.namespace = settings.namespace
        stores = partial(shifted_store, self._controls)
        transports = partial(EchoingTransport, self._controls)
        self._exits.enter_context(
            self._engine.diverted(settings, stores, transports, self._observer)
        )
        self._exits.callback(self._close)
        self._engine.outbox.sent_ids = self._sent_ids
        declarations = self._engine.catalog.declarations
        self._exits.callback(setattr, declarations, "audit", declarations.audit)
        declarations.audit = self._exits.enter_context(
            closing(FreshProcess(declarations.packages))
        ).audit
        if not self._alerts:
            registry = self._engine.registry
            self._exits.callback(setattr, registry, "pagers", registry.pagers)
            registry.pagers = {}
        bridge.blocking(lambda _: self._open())

    def _own_settings(self) -> Settings:
        local = dataclasses.replace(
            self._engine.settings, broker=EMBEDDED, transit="", allow_data_loss=True
        )
        if self._store is None:
            folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="handoff-mq-"))
            return dataclasses.replace(local, store=f"sqlite:///{folder}/sandbox.db")
        chosen = Settings.resolve(store=self._store, namespace=f"sandbox_{new_id()[:12]}")
        return dataclasses.replace(local, store=chosen.store, namespace=chosen.namespace)

    async def _open(self) -> None:
        await self._mq.admin.migrate()
        self._is_open = True
        for scheduler in make_schedulers(self._engine):
            await scheduler.position()

    def _close(self) -> None:
        self._mq.close_sync()
        if self._is_open and self._store is not None:
            bridge.blocking(lambda _: self._remove_namespace())

    async def _remove_namespace(self) -> None:
        store = make_store(self._settings)
        try:
            await asyncio.wait_for(store.destroy(), _REMOVAL_SECONDS)
        except TimeoutError:
            cause = "a transaction that has used it is probably still open"
            raise TransactionError(
                f"the namespace {self.namespace} was not removed: {cause}"
            ) from None
        finally:
            await store.close()

    @property
    def path(self) -> str:
        """The SQLite file, for a connection to pass as `tx`."""
        if self._settings.store_kind != "sqlite":
            raise ConfigError("this sandbox has no file; connect to the store that you gave it")
        return str(self._settings.sqlite_path)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        error = sys.exception() if error_type else None
        try:
            self._exits.close()
        except TransactionError as trouble:
            if error is None:
                raise
            error.add_note(f"Also, {trouble}")  # the test's own failure has left it open
        if error_type is not KeyboardInterrupt:  # Any other error may be the assertion's effect.
            self._observer.raise_failed_assertion()
        if (crashes := self._observer.crashes) and error_type is None:
            raise AssertionError(f"the crash at the step {crashes[0][0]!r} never happened")

    async def drain(self, *, through_waits: bool = False) -> None:
        """Run all that is due. `through_waits` also moves the clock past each delay and timeout.

        An assertion that fails in a handler or sink is raised here.
        """
        for _ in range(_MOST_WAITS):
            left = await drain(self._mq)
            self._observer.raise_failed_assertion()
            if self._controls.echoes:
                while self._controls.echoes:
                    echo = self._controls.echoes.pop()
                    await make_inbox(self._engine).receive(echo.to.name, echo.body)
            elif not (through_waits and await self._skip_a_wait(left)):
                return
        raise AssertionError(f"work is still coming after {_MOST_WAITS} rounds")

    def drain_sync(self, *, through_waits: bool = False) -> None:
        bridge.on_own_loop(lambda: self.drain(through_waits=through_waits))

    async def _skip_a_wait(self, left: Survey) -> bool:
        """Move the clock to the next moment at which work falls due. False if there is none.

        It uses the drain's last survey. In a later one, a wait that has ended since would no longer
        be in the future, and we would stop with its work undone.
        """
        repository, heads = self._engine.repository(), left.heads
        registry, paused = self._engine.registry, pauses.among(heads)
        times = [
            at
            for queue, at in heads.items()
            if queue.kind in RECORD_KINDS and not (queue.place or queue.channel in paused)
            if queue.status == "pending" or queue.is_inbox
            if queue.channel in registry.consumers or queue.channel in registry.sinks
            if at > left.now
        ]
        times += await room_times(repository, heads, registry.limits)
        if times:
            self.advance(max(min(times) - await repository.now(), 0) / 1000)
            self._engine.prunes = False  # the test has yet to read the results
        return bool(times)

    def advance(self, duration: Duration) -> None:
        """Move the store's clock, which decides every deadline, delay, sleep and timeout."""
        ms = to_ms(duration, "duration")
        self._controls.shift_ms += ms
        self._engine.clock.shift(ms)
        self._engine.prunes = True

    def duplicate_deliveries(self) -> None:
        """From now on each envelope arrives twice at once, and again after its handoff has run."""
        self._controls.duplicates = True

    def crash_at(self, step: str, when: Moment = "during") -> None:
        """Lose the process, once, the next time that this step runs.

        `before` its function, `during` (the function has run, and is not recorded), or `after`.
        """
        if when not in get_args(Moment):
            raise ConfigError(f"when must be 'before', 'during' or 'after', not {shown(when)}")
        self._observer.crashes.append((step, when))

    def sent(self, to: Destination[T, Any]) -> list[T]:
        """The states that have been sent to a channel or sink, in order, as it will get them."""
        return [self._state(to, envelope) for envelope in self._envelopes(to)]

    def assert_sent(self, to: Destination[T, Any], state: T, *, key: Key | None = None) -> None:
        """That exactly one handoff has this state and, if one is given, this key."""
        found = [(envelope.key, self._state(to, envelope)) for envelope in self._envelopes(to)]
        count = sum(s == state and (key is None or k == check_key(key)) for k, s in found)
        if count != 1:
            raise AssertionError(f"{state!r} was sent to {to.name} {count} times; it got {found!r}")

    def _envelopes(self, to: Destination[Any, Any]) -> list[Envelope]:
        async def read() -> list[Delivery]:
            repository, found = self._engine.repository(), []
            for queue in (await repository.survey()).heads:
                if (queue.kind, queue.channel) == (Kind.DELIVERY, to.name):
                    async for rows in repository.pages(queue, 500, LAST_MOMENT):
                        found += await repository.decode(rows)
            ids = dict.fromkeys([*self._sent_ids, *(record.envelope.id for record in found)])
            # By id, since a delivery that moves to another queue meanwhile escapes the scans.
            return [r.delivery for r in await repository.read_all(list(ids)) if r.delivery]

        sends = [
            d
            for d in bridge.blocking(lambda _: read())
            if not (d.is_quarantined or is_placeholder(d))
        ]
        envelopes = [send.envelope for send in sends if send.envelope.channel == to.name]
        return sorted(envelopes, key=lambda envelope: envelope.sent_at)

    def _state(self, to: Destination[T, Any], envelope: Envelope) -> T:
        async def load() -> Loaded:
            load = self._engine.repository().load
            return await self._engine.payloads.fetch(load, envelope, Role.SENT, envelope.checkpoint)

        data = bridge.blocking(lambda _: load()).data
        state: T = route_of(to).state.decode(data, envelope.checkpoint.version)
        return state
