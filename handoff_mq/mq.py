"""`HandoffMQ`: one store, one broker, and the channels and sinks declared on them."""

import asyncio
import builtins
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, get_args, overload

from handoff_mq.channel import Channel
from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import GRACE
from handoff_mq.concurrency.tasks import cancel, race
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError
from handoff_mq.function_types import Takes
from handoff_mq.handoff import Handoff, stored_form
from handoff_mq.limits.limit import Limit
from handoff_mq.limits.rules.usage import Quota, parse_rate
from handoff_mq.outbox.route import Route
from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.records.durations import Duration, to_ms
from handoff_mq.records.names import Key, check_name, shown
from handoff_mq.settings import Settings, redact, whole_number
from handoff_mq.sink import Sink
from handoff_mq.state.allowlist import Custom
from handoff_mq.state.catalog import Catalog
from handoff_mq.state.forms import SCALARS
from handoff_mq.store.repository import Survey
from handoff_mq.worker.functions import as_resource, call
from handoff_mq.worker.notices import declare_on_dead
from handoff_mq.worker.specs import SinkSpec, parse_policy, register_once

if TYPE_CHECKING:
    from types import ModuleType, UnionType

    import typing_extensions

    from handoff_mq.admin.api import Admin

    S = typing_extensions.TypeVar("S", default=Any)

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

OrderKey = Key | tuple[Key | None, ...] | None
WhenBusy = Literal["queue", "replace"]

log = logging.getLogger("handoff_mq")


class _ChannelOptions(TypedDict, total=False):
    """The options of `HandoffMQ.channel` that are the same in all its overloads."""

    ttl: Duration | None
    margin: Duration
    refreshable: bool
    version: int
    min_consumers: int
    when_busy: WhenBusy


class HandoffMQ:
    """Make one at module level. It connects on first use, and survives threads and forks.

    A setting that is not passed comes from `HANDOFF_MQ_<NAME>`, then from its default.
    A state may hold any class that its annotations name. List other classes in `types`. Listing a
    module or package there allows all of its classes, without checking their fields.
    """

    def __init__(
        self,
        store: str | None = None,
        broker: str | None = None,
        *,
        namespace: str | None = None,
        lease: Duration | None = None,
        types: "Iterable[Any] | ModuleType" = (),
        max_state_bytes: int | None = None,
        max_worker_bytes: int | None = None,
        max_message_bytes: int | None = None,
        pack: int | None = None,
        retention: Duration | None = None,
        max_hops: int | None = None,
        service: str | None = None,
        transit: str | None = None,
        signing_keys: Sequence[str | bytes] | None = None,
        encryption_keys: Sequence[str | bytes] | None = None,
        allow_data_loss: bool | None = None,
    ) -> None:
        settings = Settings.resolve(**locals())  # It picks out the arguments that are settings.
        if isinstance(types, type):
            raise ConfigError("types takes a list of classes, not one class")
        self._engine = Engine(settings, Catalog(types))
        self._registry = self._engine.registry
        # A step that sends returns a handle, which must be as easy to record as any other value.
        self._engine.catalog.customs[Handoff] = stored_form(self._engine)

    def __repr__(self) -> str:
        settings = self._engine.settings
        servers = f"{redact(settings.store)} {redact(settings.broker)}"
        return f"<HandoffMQ {settings.namespace} {servers}>"

    @overload
    def channel(
        self,
        name: str,
        type: builtins.type[T],
        *,
        result: builtins.type[R],
        partial: Literal[False] = False,
        order_by: Callable[[T], OrderKey] | Literal[False] | None = None,
        **options: Unpack[_ChannelOptions],
    ) -> Channel[T, R]: ...

    @overload
    def channel(
        self,
        name: str,
        type: builtins.type[T],
        *,
        result: object = None,
        partial: Literal[False] = False,
        order_by: Callable[[T], OrderKey] | Literal[False] | None = None,
        **options: Unpack[_ChannelOptions],
    ) -> Channel[T, Any]: ...

    @overload
    def channel(
        self,
        name: str,
        type: object = None,
        *,
        result: object = None,
        partial: bool = False,
        order_by: Callable[[Any], OrderKey] | Literal[False] | None = None,
        **options: Unpack[_ChannelOptions],
    ) -> Channel[Any, Any]: ...

    def channel(
        self,
        name: str,
        type: object = None,
        *,
        result: object = None,
        ttl: Duration | None = None,
        margin: Duration = 0,
        refreshable: bool = False,
        version: int = 1,
        min_consumers: int = 0,
        partial: bool = False,
        order_by: Callable[[Any], OrderKey] | Literal[False] | None = None,
        when_busy: WhenBusy = "queue",
    ) -> Channel[Any, Any]:
        """Declare a route for states of `type`, whose handler returns a `result`.

        With `partial`, both may be a dict of only some of their type's keys, as a graph returns.
        Handoffs with equal `order_by(state)` run one at a time, in the order of sending. With
        `when_busy="replace"`, a new one cancels those that are unfinished. `order_by=False` stops
        the ordering of a channel that has had it.
        """
        check_name(name, "channel")
        margin_ms = to_ms(margin, "margin")
        least = whole_number(min_consumers, "min_consumers", least=0)
        rest = {"margin_ms": margin_ms, "refreshable": refreshable, "min_consumers": least}
        order = _order_options(order_by, when_busy)
        route = self._declare(name, type, result, ttl, version, partial=partial, **rest, **order)
        return Channel(self._engine, route)

    def sink(
        self,
        name: str,
        type: "typing_extensions.TypeForm[S] | UnionType | None" = None,
        idempotent: bool = False,
        *,
        ttl: Duration | None = None,
        version: int = 1,
        concurrency: int = 10,
        max_attempts: int = 5,
        backoff: Duration = 1,
        timeout: Duration | None = None,
        on_dead: Channel[Any, Any] | Sink[Any] | None = None,
    ) -> "Callable[[Takes[S, Any]], Sink[S]]":
        """Turn `fn(value, delivery)`, which calls an outside system, into a `Sink`.

        A call whose outcome is open is repeated only if the sink is `idempotent`.
        `on_dead` is sent a notice of each of its dead letters.
        """
        slots = whole_number(concurrency, "concurrency", least=1)
        policy = parse_policy(max_attempts, backoff, timeout)._replace(is_idempotent=idempotent)

        def register(fn: Callable[..., Any]) -> "Sink[S]":
            self._registry.require_not_running(name)
            route = self._declare(check_name(name, "sink"), type, None, ttl, version, is_sink=True)
            spec = SinkSpec(route, fn, slots, policy)
            register_once(self._registry.sinks, name, spec, fn, "a sink")
            declare_on_dead(self._registry, name, on_dead)
            return Sink(self._engine, route)

        return register

    def _declare(
        self,
        name: str,
        state: object,
        result: object,
        ttl: Duration | None,
        version: int,
        *,
        partial: bool = False,
        **rest: Any,
    ) -> Route:
        if name in self._registry.routes:
            raise ConfigError(
                f"{name!r} is already declared; keep the first channel or sink and reuse it"
            )
        engine, catalog = self._engine, self._engine.catalog
        route = self._registry.routes[name] = Route(
            name,
            catalog.schema(state, whole_number(version, "version", least=1), partial=partial),
            catalog.schema(result, partial=partial),
            catalog.step_schema,
            catalog.signal_type,
            lambda: engine.settings,
            None if ttl is None else to_ms(ttl, "ttl", positive=True),
            has_result=result is not None,
            **rest,
        )
        route.state.serve(name)
        return route

    def limit(
        self,
        name: str,
        *,
        rate: str | None = None,
        tokens: str | None = None,
        concurrency: int | None = None,
    ) -> Limit:
        """Declare a limit that all workers share, for `ctx.step(..., uses=limit)`.

        `rate` counts steps and `tokens` what they use, each as text such as `"500/min"`.
        """
        quota = Quota(
            None if rate is None else parse_rate(rate, "rate"),
            None if tokens is None else parse_rate(tokens, "tokens"),
            0 if concurrency is None else whole_number(concurrency, "concurrency", least=1),
        )
        if self._registry.limits.setdefault(check_name(name, "limit"), quota) != quota:
            raise ConfigError(f"the limit {name!r} is already declared, with other numbers")
        engine = self._engine
        return Limit(name, quota, lambda: engine.limiter)

    def resource(self, fn: F) -> F:
        """Register a context manager, opened for each handler that has a parameter of its name."""
        factory = as_resource(fn)
        register_once(self._registry.resources, fn.__name__, factory, factory, "a resource")
        return fn

    def middleware(self, fn: F) -> F:
        """Register a context manager that surrounds every attempt of a handler and call of a sink.

        It is given the handler's `ctx` or the sink's `delivery`. The first one is the outermost.
        """
        try:
            inspect.signature(fn).bind(None)
        except TypeError:
            raise ConfigError("a middleware is a function of one argument, the context") from None
        self._registry.middleware.append(as_resource(fn))
        return fn

    def on_alert(self, fn: F) -> F:
        """Register `fn(alert)`, which one running worker calls when an alert starts, and hourly."""
        name = f"{fn.__module__}.{getattr(fn, '__qualname__', type(fn).__name__)}"
        while name in self._registry.pagers:
            name += "'"
        pager = functools.partial(call, fn)
        register_once(self._registry.pagers, name, pager, fn, "an alert callback")
        return fn

    def register_type(
        self, cls: type[T], *, encode: Callable[[T], Any], decode: Callable[[Any], T]
    ) -> None:
        """Let states hold instances of `cls`. `encode` returns anything that a state may hold."""
        if not isinstance(cls, type) or cls in SCALARS or cls in (list, dict, tuple):
            raise ConfigError(f"register_type takes a class of your own, not {cls!r}")
        self._engine.catalog.customs[cls] = Custom(encode, decode)

    @cached_property
    def admin(self) -> "Admin":
        """What the `handoff-mq` command does, from Python."""
        from handoff_mq.admin.api import Admin

        return Admin(self._engine)

    def console(
        self,
        *,
        token: str | None = None,
        read_only_token: str | None = None,
        hosts: Sequence[str] = (),
    ) -> Any:
        """The web console, as an ASGI app to mount.

        Without a token it answers only this machine. `hosts` are its names other than loopback's.
        """
        from handoff_mq.console import make_app

        return make_app(self.admin, self._engine, token, read_only_token, hosts)

    async def run(self, *, grace: Duration = 0) -> None:
        """Run the consumers, the sinks and a relay until cancelled.

        Running handlers then get `grace` to finish, and are handed back if they do not.
        """
        async with self._serving(grace) as supervisor:
            await supervisor.until_failure()

    async def drain(self) -> None:
        """Like `run`, until nothing is due or in flight. Does not wait for delays or backoffs."""
        await drain(self)

    @asynccontextmanager
    async def running(self, *, grace: Duration = 15) -> AsyncIterator["HandoffMQ"]:
        """Like `run`, in the background for the length of the block."""
        async with self._serving(grace) as supervisor:
            # An outage at the start is waited out in the background, like any other.
            await race(supervisor.until_ready(), asyncio.sleep(GRACE))
            alarm = asyncio.create_task(_log_failure(supervisor))
            try:
                yield self
            finally:
                await cancel([alarm])
            supervisor.raise_failure()

    async def close(self) -> None:
        """Close the connections. They open again on the next use."""
        await self._engine.close()

    def run_sync(self, *, grace: Duration = 0) -> None:
        bridge.on_own_loop(lambda: self.run(grace=grace))

    def drain_sync(self) -> None:
        bridge.on_own_loop(self.drain)

    def close_sync(self) -> None:
        bridge.blocking(lambda _: self.close())

    @asynccontextmanager
    async def _serving(self, grace: Duration) -> AsyncIterator[Supervisor]:
        grace_seconds = to_ms(grace, "grace") / 1000
        supervisor = Supervisor(self._engine)
        supervisor.start()
        self._registry.running += 1
        try:
            yield supervisor
        finally:
            self._registry.running -= 1
            await supervisor.stop(grace_seconds)


def _order_options(order_by: object, when_busy: object) -> dict[str, Any]:
    if when_busy not in get_args(WhenBusy):
        raise ConfigError(f"when_busy must be 'queue' or 'replace', not {shown(when_busy)}")
    if (order_by is None or order_by is False) and when_busy == "replace":
        raise ConfigError("when_busy='replace' needs order_by, which says what is replaced")
    if order_by is False:
        return {"ends_order": True}
    if order_by is not None and (not callable(order_by) or inspect.iscoroutinefunction(order_by)):
        raise ConfigError(
            "order_by must be a plain function of the state, such as lambda m: m.chat"
        )
    return {"order_by": order_by, "replaces": when_busy == "replace"}


def engine_of(mq: HandoffMQ) -> Engine:
    """The engine of an `mq`, for the command, the demo and `Sandbox`. It is not public."""
    return mq._engine


async def drain(mq: HandoffMQ) -> Survey:
    """Drain an `mq`, and return the last survey of its queues, which `Sandbox` needs."""
    async with mq._serving(0) as supervisor:
        return await supervisor.until_drained()


async def _log_failure(supervisor: Supervisor) -> None:
    try:
        await supervisor.until_failure()
    except ConfigError as error:
        log.error("part of the background work has stopped: %s", error)
