"""`Sandbox`: an application's own `mq`, diverted to a temporary store for the length of a block."""

import dataclasses
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, Self, TypeVar

from handoff_mq.concurrency import bridge
from handoff_mq.destination import Destination
from handoff_mq.errors import ConfigError
from handoff_mq.model.durations import Duration, to_ms
from handoff_mq.model.envelope import Envelope
from handoff_mq.model.names import Key, check_key, shown
from handoff_mq.model.queues import Phase
from handoff_mq.model.records import from_row
from handoff_mq.model.waits import is_never
from handoff_mq.mq import HandoffMQ, engine_of
from handoff_mq.outbox.route import route_of
from handoff_mq.processes.worker import make_inbox
from handoff_mq.settings import EMBEDDED
from handoff_mq.storage.packed import Role
from handoff_mq.storage.payloads import Loaded
from handoff_mq.storage.sqlite.tables import as_rows
from handoff_mq.testing.fresh import FreshProcess
from handoff_mq.testing.props import Controls, EchoingTransport, ShiftedStore
from handoff_mq.testing.watching import SandboxObserver

T = TypeVar("T")
Moment = Literal["before", "during", "after"]

_MOST_WAITS = 1000


class Sandbox:
    """`with Sandbox(mq) as sandbox`. Handlers and sinks are the real ones, and really run."""

    def __init__(self, mq: HandoffMQ, *, alerts: bool = False) -> None:
        """`alerts`: also call the `on_alert` functions, which may page someone."""
        self._alerts = alerts
        self._mq = mq
        self._engine = engine_of(mq)
        self._controls = Controls()
        self._observer = SandboxObserver()
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="handoff-mq-"))
        self.path = f"{folder}/sandbox.db"
        """The SQLite file, for a connection to pass as `tx`."""
        local = {"store": f"sqlite:///{self.path}", "broker": EMBEDDED, "transit": ""}
        diversion = self._engine.diverted(
            dataclasses.replace(self._engine.settings, **local),  # type: ignore[arg-type]
            partial(ShiftedStore, self._controls),
            partial(EchoingTransport, self._controls),
            self._observer,
        )
        self._exits.enter_context(diversion)
        self._exits.callback(self._mq.close_sync)
        declarations = self._engine.catalog.declarations
        self._exits.callback(setattr, declarations, "audit", declarations.audit)
        declarations.audit = self._exits.enter_context(
            closing(FreshProcess(declarations.packages))
        ).audit
        if not self._alerts:
            registry = self._engine.registry
            self._exits.callback(setattr, registry, "pagers", registry.pagers)
            registry.pagers = {}
        bridge.blocking(lambda _: self._mq.admin.migrate())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._exits.close()
        if error_type is not KeyboardInterrupt:  # any other error may well come of the assertion
            self._observer.raise_failed_assertion()
        if (crashes := self._observer.crashes) and error_type is None:
            raise AssertionError(f"the crash at the step {crashes[0][0]!r} never happened")

    async def drain(self, *, through_waits: bool = False) -> None:
        """Run all that is due. `through_waits` also moves the clock past each delay and timeout.

        An assertion that fails in a handler or sink is raised here.
        """
        for _ in range(_MOST_WAITS):
            await self._mq.drain()
            self._observer.raise_failed_assertion()
            if self._controls.echoes:
                while self._controls.echoes:
                    echo = self._controls.echoes.pop()
                    await make_inbox(self._engine).receive(echo.to.name, echo.body)
            elif not (through_waits and await self._skip_a_wait()):
                return
        raise AssertionError(f"work is still coming after {_MOST_WAITS} rounds")

    def drain_sync(self, *, through_waits: bool = False) -> None:
        bridge.on_own_loop(lambda: self.drain(through_waits=through_waits))

    async def _skip_a_wait(self) -> bool:
        now, heads, _ = await self._engine.repository().survey(Phase.LIVE)
        registry = self._engine.registry
        times = [
            at
            for queue, at in heads.items()
            if queue.status == "pending" or (queue.is_inbox and not is_never(at))
            if queue.channel in registry.consumers or queue.channel in registry.sinks
            if at > now - 50  # it may have come due since the drain ended
        ]
        if times:
            self.advance(max(min(times) - now, 0) / 1000)
        return bool(times)

    def advance(self, duration: Duration) -> None:
        """Move the store's clock, which decides every deadline, delay, sleep and timeout."""
        ms = to_ms(duration, "duration")
        self._controls.shift_ms += ms
        self._engine.clock.shift(ms)

    def duplicate_deliveries(self) -> None:
        """From now on each envelope arrives twice at once, and again after its handoff has run."""
        self._controls.duplicates = True

    def crash_at(self, step: str, when: Moment = "during") -> None:
        """Lose the process, once, the next time that this step runs.

        `before` its function, `during` (the function has run, and is not recorded), or `after`.
        """
        if when not in ("before", "during", "after"):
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
        table = f'"{self._engine.settings.namespace}_records"'
        with closing(sqlite3.connect(self.path, timeout=10)) as db:
            rows = as_rows(
                db.execute(f"SELECT * FROM {table} WHERE kind = 'delivery' ORDER BY rowid")
            )
        sends = [d for d in map(from_row, rows) if not getattr(d, "is_quarantined", False)]
        return [send.envelope for send in sends if send.envelope.channel == to.name]

    def _state(self, to: Destination[T, Any], envelope: Envelope) -> T:
        async def load() -> Loaded:
            load = self._engine.repository().load
            return await self._engine.payloads.fetch(
                load, envelope.id, Role.SENT, envelope.checkpoint
            )

        data = bridge.blocking(lambda _: load()).data
        state: T = route_of(to).state.decode(data, envelope.checkpoint.version)
        return state
