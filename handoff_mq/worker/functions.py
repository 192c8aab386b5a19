"""Calls an application's function, `def` or `async def`, in the middleware and its resources."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from handoff_mq.concurrency.threads import INLINE, Caller, OwnThread, close_broken_soon, offload
from handoff_mq.errors import ConfigError

Resources = Mapping[str, Callable[[], Any]]
Middleware = Sequence[Callable[[Any], Any]]
Around = Callable[[Coroutine[Any, Any, Any], Caller], Awaitable[Any]]


def is_async(fn: Callable[..., Any]) -> bool:
    call = type(fn).__call__
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(call)


def awaits(fn: Callable[..., Any]) -> bool:
    """Whether it is an `async def`, perhaps under a decorator whose wrapper is a plain `def`."""
    return is_async(inspect.unwrap(fn, stop=is_async))


async def call(fn: Callable[..., Any], *args: Any) -> Any:
    return await _awaited(fn(*args) if is_async(fn) else await offload(lambda: fn(*args)))


async def _awaited(value: Any) -> Any:
    if not inspect.isawaitable(value):
        return value
    try:
        return await value
    finally:
        close_broken_soon()


def as_resource(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that returns a context manager, from that or from a bare generator function."""
    if inspect.isasyncgenfunction(fn):
        return asynccontextmanager(fn)
    return contextmanager(fn) if inspect.isgeneratorfunction(fn) else fn


class Function:
    """An application's function, which takes the state, and perhaps a context and resources."""

    def __init__(
        self,
        fn: Callable[..., Any],
        resources: Resources,
        context_name: str,
        middleware: Middleware = (),
    ) -> None:
        self._fn = fn
        self._middleware = middleware
        self.is_async = is_async(fn)
        self.awaits = awaits(fn)
        self.name = getattr(fn, "__qualname__", repr(fn))
        parameters = list(inspect.signature(fn).parameters.values())
        if not parameters or parameters[0].kind in (
            parameters[0].KEYWORD_ONLY,
            parameters[0].VAR_KEYWORD,
        ):
            raise ConfigError(f"{self.name} must take the state as its first argument")
        rest = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._resources = {p.name: resources[p.name] for p in rest if p.name in resources}
        rest = [p for p in rest if p.name not in resources]
        self._context = next((p for p in rest if _is_context(p, context_name)), None)
        for parameter in rest:
            if parameter is not self._context and parameter.default is parameter.empty:
                raise ConfigError(
                    f"{self.name} takes {parameter.name!r}, which is neither the {context_name} "
                    "nor the name of an @mq.resource"
                )

    @property
    def has_resources(self) -> bool:
        return bool(self._resources)

    async def call(
        self,
        state: Any,
        context: object,
        before: Callable[[], Awaitable[None]] | None = None,
        returned: Callable[[], None] | None = None,
        around: Around = lambda function, _: function,
        is_suspended: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Calls the function, and closes whatever was opened for it, wherever that fails.

        `before` comes last before the function, and `returned` before any resource is closed.
        `around` wraps the function's run, with the resources open. A suspension closes those as a
        success, since the steps that have used them will not run again.
        """
        if self.is_async and not (self._resources or self._middleware):
            if before:
                await before()
            try:
                return await around(self._bind(state, context, {})(), INLINE)
            finally:
                close_broken_soon()
        # A `def` and its blocking resources share a thread, as a database connection may insist.
        thread = OwnThread()
        caller = INLINE if self.is_async else thread
        failures: list[BaseException] = []
        try:
            async with AsyncExitStack() as layers, AsyncExitStack() as stack:
                for layer in self._middleware:
                    await _enter(layers, caller, "a middleware", partial(layer, context))
                opened = {
                    name: await _enter(stack, caller, f"the resource {name}", factory)
                    for name, factory in self._resources.items()
                }
                if before:
                    await before()
                try:
                    value = await around(_run(caller, self._bind(state, context, opened)), caller)
                    if returned:
                        returned()
                    return value
                except BaseException as error:
                    failures.append(error)
                    if is_suspended():
                        await stack.aclose()
                    raise
            # One of them swallowed the exception, but the work is no more done for that.
            raise failures[0] if failures else RuntimeError("a resource failed to open")
        finally:
            try:
                await caller.call(lambda: None)  # if we were cancelled, the thread is still busy
            finally:
                thread.release()

    def _bind(self, state: Any, context: object, named: dict[str, Any]) -> Callable[[], Any]:
        if self._context is None:
            return lambda: self._fn(state, **named)
        if self._context.kind is self._context.POSITIONAL_ONLY:
            return lambda: self._fn(state, context, **named)
        named[self._context.name] = context
        return lambda: self._fn(state, **named)


async def _run(caller: Caller, fn: Callable[[], Any]) -> Any:
    return await _awaited(await caller.call(fn))


def _is_context(parameter: inspect.Parameter, usual_name: str) -> bool:
    name = parameter.name.lstrip("_")
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    classes = ("Context", "SyncContext") if usual_name == "ctx" else ("SinkDelivery",)
    is_initial = name == usual_name[0] and parameter.default is parameter.empty
    return (
        name in (usual_name, "context", "")
        or is_initial
        or annotation.rpartition(".")[2] in classes
    )


async def _enter(
    stack: AsyncExitStack, caller: Caller, what: str, factory: Callable[[], Any]
) -> Any:
    manager = await caller.call(factory)
    if inspect.isawaitable(manager) and not hasattr(manager, "__aenter__"):
        manager = await manager
    if hasattr(manager, "__aenter__"):
        return await stack.enter_async_context(manager)
    if not hasattr(manager, "__enter__"):
        raise ConfigError(f"{what} must be a generator or return a context manager")
    if caller is INLINE:
        return stack.enter_context(manager)
    return await _enter_in_thread(stack, caller, manager)


async def _enter_in_thread(stack: AsyncExitStack, thread: Caller, manager: Any) -> Any:
    """Enters a blocking context manager, and passes on the context variables that it sets."""
    entered: list[Any] = []
    outer, inner = contextvars.copy_context(), contextvars.copy_context()

    async def leave(*exception: Any) -> bool:
        return bool(await thread.call(lambda: entered and inner.run(manager.__exit__, *exception)))

    # Pushed first: if we are cancelled while the thread enters it, it must still be left.
    stack.push_async_exit(leave)
    await thread.call(lambda: entered.append(inner.run(manager.__enter__)))
    for variable, value in inner.items():
        if variable not in outer or outer[variable] is not value:
            stack.callback(variable.reset, variable.set(value))
    return entered[0]
