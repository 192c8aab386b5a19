"""What channels and sinks have in common: they can be sent to, and they have a schema."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import Any, Generic, TypeVar, Unpack, get_args

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import BRIEF, HANDLER, NONE, LockTimeout, StatementTimeout
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import INLINE, Caller
from handoff_mq.context import sending
from handoff_mq.context.attempt import current_attempt, current_parent
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError, ReceiverNotReady, StoreBusy, StoreUnavailable
from handoff_mq.handoff import Handoff
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.outbox.outgoing import Options, SendOptions, address
from handoff_mq.outbox.route import Answering, Route
from handoff_mq.outbox.sharing import Sending
from handoff_mq.outbox.transactions import holds_locks
from handoff_mq.payloads.chunks import CHUNKED_FROM
from handoff_mq.records import subjects
from handoff_mq.records.durations import Duration, to_ms
from handoff_mq.records.names import Key, check_key, new_id, shown
from handoff_mq.schedules.rules import Cron, Missed
from handoff_mq.settings import whole_number
from handoff_mq.state.schema import Encoded
from handoff_mq.store import presence
from handoff_mq.store.patience import Patience
from handoff_mq.store.presence import Readiness
from handoff_mq.worker.specs import ScheduleSpec, register_once

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Destination(Answering[T, R], Generic[T, R]):
    """The base of `Channel` and `Sink`."""

    def __init__(self, engine: Engine, route: Route) -> None:
        self._engine = engine
        self._registry = engine.registry
        self._route = route

    @property
    def name(self) -> str:
        """The name that it was declared with."""
        return self._route.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def send(
        self,
        state: T,
        *,
        key: Key | None = None,
        tx: object = None,
        require_ready: bool | Duration = False,
        **options: Unpack[SendOptions],
    ) -> Handoff[R]:
        """Hand `state` off. It is durable when this returns or, given `tx`, when that commits.

        A known key returns the same handoff if the state, tenant and subject are the same, and
        otherwise raises `KeyConflict`, unless `keep_first`. `ttl` starts now, and includes `delay`.
        `new_chain` starts the hop count again, for a job that sends its own next run.
        A `tenant` takes turns with the channel's others, and is inherited down the chain.
        So is a `subject`, the person whose data it is, for `admin.erase`.
        """
        checked = Options.parse(options, "send")
        encoded = await self._engine.payloads.encode(self._route.name, self._route.state, state)
        if self._route.order_by:
            checked = checked.ordered(self._route, state)
        return await self._send(encoded, key, tx, checked, require_ready, INLINE)

    def send_sync(
        self,
        state: T,
        *,
        key: Key | None = None,
        tx: object = None,
        require_ready: bool | Duration = False,
        **options: Unpack[SendOptions],
    ) -> Handoff[R]:
        """`send`, blocking."""
        checked = Options.parse(options, "send_sync")
        encoded = self._engine.payloads.encode_here(self.name, self._route.state, state)
        if self._route.order_by:
            checked = checked.ordered(self._route, state)
        return bridge.blocking(
            lambda caller: self._send(encoded, key, tx, checked, require_ready, caller),
            holds_locks=holds_locks(tx),
        )

    def handoff(self, key: Key) -> Handoff[R]:
        """The handle for a key, from any process. Does no I/O."""
        return Handoff(self._engine, self._route, check_key(key))

    def schedule(
        self, cron: str, *, tz: str | tzinfo = "UTC", missed: Missed = "latest"
    ) -> Callable[[F], F]:
        """Send what `fn(at)` returns at each instant of `cron`, once however many workers run.

        Of the instants that passed while no worker ran, send the `latest`, `all`, or `skip` them.
        """
        times = Cron.parse(cron, tz)
        if missed not in get_args(Missed):
            raise ConfigError(f"missed must be 'latest', 'skip' or 'all', not {shown(missed)}")

        def register(fn: F) -> F:
            name = getattr(fn, "__name__", type(fn).__name__)
            self._registry.require_not_running(f"the schedule {name}")
            try:
                inspect.signature(fn).bind(None)
            except TypeError:
                raise ConfigError(f"{name} must take one argument, the instant") from None
            for other in self._registry.schedules.values():
                if other.route is self._route and other.name == name and other.fn != fn:
                    clash = "their keys would be the same, so give each a name of its own"
                    raise ConfigError(f"{self.name} has two schedules called {name}; {clash}")
            spec = ScheduleSpec(self._route, name, fn, times, missed)
            register_once(
                self._registry.schedules, f"{self.name}.{name} ({times})", spec, fn, "this schedule"
            )
            return fn

        return register

    def migration(self, *, from_version: int) -> Callable[[F], F]:
        """Register a function that takes a state, as plain data, one version up."""
        schema = self._route.state
        if not 1 <= whole_number(from_version, "from_version", least=1) < schema.version:
            stands = f"{self.name} is at version {schema.version}"
            raise ConfigError(f"{stands}, so nothing migrates from {from_version}")

        def register(fn: F) -> F:
            if from_version in schema.migrations:
                known = f"a migration from version {from_version}"
                raise ConfigError(f"{self.name} already has {known}")
            schema.migrations[from_version] = _plain_def(fn, "a migration")
            return fn

        return register

    def invariant(self, fn: F) -> F:
        """Register a rule that both sides check. It fails by returning False or by raising."""
        self._route.state.invariants.append(_plain_def(fn, "an invariant"))
        return fn

    async def _send(
        self,
        encoded: Encoded,
        key: Key | None,
        tx: object,
        options: Options,
        require_ready: bool | Duration,
        caller: Caller,
    ) -> Handoff[R]:
        engine, route, attempt = self._engine, self._route, current_attempt.get()
        had_key = key is not None
        if key is None and attempt:
            key = await sending.key_for_send(attempt, route.name, encoded.checkpoint.sha256)
            options = options._replace(keep_first=True)
        else:
            key = new_id() if key is None else check_key(key)
        if attempt:
            await attempt.go_on_to_send(route.name)
        handoff: Handoff[R] = Handoff(engine, route, key)
        if require_ready is not False:
            await self._wait_until_ready(0 if require_ready is True else require_ready)
        writing = partial(self._write, handoff, encoded, tx, options, caller)
        # A handler waits out any outage, and a caller's SQL connection is not ours to interrupt.
        if attempt or (tx is not None and engine.settings.store_kind != "redis"):
            return await writing()
        try:
            async with Patience(engine.repository(), encoded.checkpoint.size):
                return await writing()
        except (StoreUnavailable, LockTimeout, StatementTimeout) as error:
            failure = copy.copy(error)  # The sends of one batch share their error.
            failure.key = key
            if not had_key and tx is None:  # A caller's own key may be confidential.
                failure.args = (f"{error}. To repeat this send safely, pass key={key!r}",)
            raise failure from error.__cause__

    async def _write(
        self, handoff: Handoff[R], encoded: Encoded, tx: object, options: Options, caller: Caller
    ) -> Handoff[R]:
        engine, route, key, attempt = self._engine, self._route, handoff.key, current_attempt.get()
        outbox, parent, budget = engine.outbox, current_parent(), HANDLER if attempt else BRIEF
        access: Access = Direct(engine.repository(), budget)
        is_large = encoded.checkpoint.size >= CHUNKED_FROM
        may_share = is_large and (options.order or attempt)
        if not may_share:  # before joining, which may take a lock
            payloads = engine.payloads
            packed = await payloads.pack(encoded) if is_large else payloads.pack_here(encoded)
        if tx is not None:
            access = await outbox.join(tx, caller)
        await outbox.ordered.admit(access, route)
        if may_share:
            subject = options.stored_subject(
                engine.payloads.cipher, parent.subject if parent else ""
            )
            chain = sending.shelf_for(attempt, route, options) if attempt else None
            joined = None if tx is None else access
            to = Sending(route, handoff.id, subject, options.order, budget, chain, joined)
            packed = await outbox.sharing.pack(encoded, to)
        if parent and parent.subject:
            subjects.require_not_erased((await access.read([parent.id]))[0])
        envelope = address(route, key, packed.checkpoint, await access.now(), parent, handoff.id)
        with engine.tracer.create(route.name, handoff.id):
            outgoing = outbox.prepare(route, envelope, packed, options)
            await outbox.send(access, outgoing, encoded, route.state)
        return handoff

    async def _readiness(self) -> Readiness:
        repository = self._engine.repository()
        async with Patience(repository):
            try:
                workers = await presence.live_workers(repository, NONE)
            except StoreBusy:  # only a SQLite file that no worker has ever opened can block a read
                workers = []
            except StoreUnavailable:
                workers = await presence.live_workers(repository)
        offers = presence.offers_for(self.name, workers)
        return presence.readiness(offers, self._route.state.version)

    async def _wait_until_ready(self, longest: Duration) -> None:
        give_up, pauses = ticks() + to_ms(longest, "require_ready"), poll_pauses()
        while not (readiness := await self._readiness()):
            if ticks() >= give_up:
                raise ReceiverNotReady(self.name, readiness.state)
            await asyncio.sleep(min(next(pauses), max(give_up - ticks(), 0) / 1000))


def _plain_def(fn: F, what: str) -> F:
    if inspect.iscoroutinefunction(fn):
        raise ConfigError(f"{what} must be a plain def")
    return fn
