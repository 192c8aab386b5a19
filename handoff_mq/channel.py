"""A typed route to one group of competing consumers, and its two decorators."""

import functools
import inspect
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, overload

from handoff_mq.concurrency import bridge
from handoff_mq.context.attempt import Rules
from handoff_mq.context.publisher import PublisherCall
from handoff_mq.destination import Destination
from handoff_mq.errors import ConfigError
from handoff_mq.function_types import Gives, Handler, HandlerDecorator, P, Publisher, T, Takes
from handoff_mq.outbox.outgoing import Options
from handoff_mq.records.durations import Duration
from handoff_mq.records.names import Key, check_key, shown
from handoff_mq.settings import whole_number
from handoff_mq.store.presence import Readiness
from handoff_mq.worker.functions import awaits
from handoff_mq.worker.notices import declare_on_dead
from handoff_mq.worker.specs import ConsumerSpec, parse_policy, register_once

R = TypeVar("R")
X = TypeVar("X")


class Channel(Destination[T, R]):
    """Get one from `HandoffMQ.channel`."""

    def publisher(
        self,
        *,
        key: Callable[..., Key],
        tenant: Callable[..., Key | None] | None = None,
        subject: Callable[..., Key | None] | None = None,
        keep_first: bool = False,
    ) -> Callable[[Publisher[T, P, X]], Callable[P, X]]:
        """Hand off what the decorated function returns, and run it only once per key.

        `key` is called with the function's arguments. A call whose key has completed returns
        the recorded value, and one whose key is running elsewhere waits for it. With other
        arguments it raises `KeyConflict`, unless `keep_first`.
        `tenant` and `subject` are called in the same way, and mean what they do for `send`.
        """
        for name, given in ("key", key), ("tenant", tenant or key), ("subject", subject or key):
            if not callable(given):
                what = "a function of the publisher's arguments"
                raise ConfigError(f"a publisher's {name} must be {what}")

        def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
            key_of, rules = _of_arguments(fn, key), Rules.of(fn)
            getters = {"tenant": tenant, "subject": subject}
            labels = {name: _of_arguments(fn, get) for name, get in getters.items() if get}

            def prepare(
                args: tuple[Any, ...],
                kwargs: dict[str, Any],
                blocked_loop: AbstractEventLoop | None,
            ) -> Callable[[Callable[[], Any]], Awaitable[Any]]:
                """Check one call. What it returns makes the call, given how to run the function."""
                engine = self._engine
                call = PublisherCall(
                    self._route, engine.outbox, engine.leases, engine.observer, rules, blocked_loop
                )
                values = {name: get(args, kwargs) for name, get in labels.items()}
                options = Options.parse({"keep_first": keep_first, **values}, "publisher")
                checked = check_key(key_of(args, kwargs))
                made = call.digest(checked, fn, args, kwargs)
                return lambda invoke: call.run(checked, options, invoke, made)

            @functools.wraps(fn)
            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                return await prepare(args, kwargs, None)(functools.partial(fn, *args, **kwargs))

            @functools.wraps(fn)
            def blocking(*args: Any, **kwargs: Any) -> Any:
                run = prepare(args, kwargs, bridge.running_loop())
                bound = functools.partial(fn, *args, **kwargs)
                return bridge.blocking(lambda caller: run(lambda: caller.call(bound)))

            return awaiting if awaits(fn) else blocking

        return decorate

    @overload
    def consumer(self, fn: Handler[T, R, P, X], /) -> Callable[P, X]: ...

    @overload
    def consumer(self, fn: Takes[T, Gives[R]], /) -> Callable[..., Any]: ...

    @overload
    def consumer(
        self,
        /,
        *,
        concurrency: int = 10,
        max_attempts: int = 5,
        backoff: Duration = 1,
        timeout: Duration | None = None,
        on_corrupt: Literal["dead", "last_good"] = "dead",
        strict_steps: bool = True,
        on_dead: Destination[Any, Any] | None = None,
        per_tenant: int | None = None,
    ) -> HandlerDecorator[T, R]: ...

    def consumer(
        self,
        fn: Any = None,
        /,
        *,
        concurrency: int = 10,
        max_attempts: int = 5,
        backoff: Duration = 1,
        timeout: Duration | None = None,
        on_corrupt: Literal["dead", "last_good"] = "dead",
        strict_steps: bool = True,
        on_dead: Destination[Any, Any] | None = None,
        per_tenant: int | None = None,
    ) -> Any:
        """Register the channel's handler. It takes the state and, if it wants one, `ctx`.

        A `def` runs in a thread. Failures are retried after `backoff`, doubling, with jitter.
        With `strict_steps=False`, a record answers any call of its name, whatever its arguments.
        `on_dead` is a channel or sink that is sent a notice of each dead letter.
        `per_tenant` is the most handoffs of one tenant that run at once, across all workers.
        """
        if on_corrupt not in ("dead", "last_good"):
            raise ConfigError(f"on_corrupt must be 'dead' or 'last_good', not {shown(on_corrupt)}")
        slots = whole_number(concurrency, "concurrency", least=1)
        policy = parse_policy(max_attempts, backoff, timeout)
        cap = None if per_tenant is None else whole_number(per_tenant, "per_tenant", least=1)

        def register(handler: Any) -> Any:
            self._registry.require_not_running(self.name)
            falls_back = on_corrupt == "last_good"
            spec = ConsumerSpec(self._route, handler, slots, policy, falls_back, strict_steps, cap)
            register_once(self._registry.consumers, self.name, spec, handler, "a consumer")
            declare_on_dead(self._registry, self.name, on_dead)
            return handler

        return register if fn is None else register(fn)

    @overload
    def refresh(self, fn: Handler[T, T, P, X]) -> Callable[P, X]: ...

    @overload
    def refresh(self, fn: Takes[T, Gives[T]]) -> Callable[..., Any]: ...

    def refresh(self, fn: Any) -> Any:
        """Register a function that takes an expired state and returns a fresh one."""
        if not self._route.refreshable:
            raise ConfigError(f"declare {self.name} with refreshable=True to give it a refresh")
        register_once(self._registry.refreshers, self.name, fn, fn, "a refresh")
        return fn

    async def readiness(self) -> Readiness:
        """Whether a worker could start on a handoff now, and if not, why."""
        return await self._readiness()

    def readiness_sync(self) -> Readiness:
        return bridge.blocking(lambda _: self._readiness())


def _of_arguments(
    fn: Callable[..., Any], key: Callable[..., Any]
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Calls `key` the same way however the arguments were passed, and with their defaults."""
    signature = inspect.signature(fn)
    try:
        wanted = inspect.signature(key).parameters
    except ValueError:  # a built-in, such as `str`
        wanted = signature.parameters
    by_name = wanted.keys() < signature.parameters.keys()

    def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if by_name:
            return key(**{name: bound.arguments[name] for name in wanted})
        return key(*bound.args, **bound.kwargs)

    return key_of
