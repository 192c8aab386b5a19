"""What a handler or publisher can do with the execution that it is running."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.spawning import follow_tasks
from handoff_mq.concurrency.threads import INLINE, Caller
from handoff_mq.context.attempt import current_attempt
from handoff_mq.context.base_context import BaseContext
from handoff_mq.errors import ConfigError
from handoff_mq.function_types import async_step, sync_step
from handoff_mq.outbox.outgoing import AskOptions, Options
from handoff_mq.outbox.route import Answering
from handoff_mq.outbox.transactions import probes
from handoff_mq.records.durations import Duration
from handoff_mq.records.names import Key
from handoff_mq.waits.waits import WaitCall

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
R = TypeVar("R")


class Context(BaseContext):
    """The context of an `async def`.

    A handler that waits (`ask`, `ask_all`, `sleep`, `wait`) is suspended, and later called again
    from the top. Its steps and waits then return their records, and all other code runs again.
    """

    __slots__ = ()

    @async_step
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        /,
        *args: Any,
        repeat: bool = True,
        uses: object = None,
        max_attempts: int = 1,
        undo: Callable[[Any], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run `fn(*args, **kwargs)` and record its value; later attempts get the record instead.

        A step that is cut off runs again. With `repeat=False` it does not, and the execution
        becomes the dead letter `step_unknown`. A plain `def` runs in a thread.
        With `uses`, it first waits for that limit, and a long wait suspends the handler.
        With `max_attempts`, it is tried so many times before the handler sees an error.
        `undo(value)` runs if the handoff is cancelled, rejected, expired, discarded or out of
        attempts.
        """
        call = self._step(name, fn, args, kwargs, repeat, uses, max_attempts, undo)
        return await self._attempt.steps.run(call)

    async def patched(self, name: Key) -> bool:
        """True, unless this handoff had passed this point under code that did not ask.

        Put changed code under it, and keep the old code for the handoffs that get False.
        """
        return await self._patched(name)()

    async def ask(
        self,
        name: str,
        channel: Answering[T, R],
        state: T,
        *,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> R:
        """Send `state` to a channel or sink once, and wait for its result.

        Raises `HandoffFailed` if the child is dead or cancelled. `TimeoutError` cancels the child.
        """
        checked = Options.parse(options, "ask", AskOptions)
        call = self._ask(name, channel, [state], checked, timeout)
        results: list[R] = await self._attempt.waits.run(call)
        return results[0]

    @overload
    async def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[R]: ...

    @overload
    async def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[R | Exception]: ...

    async def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool = False,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[Any]:
        """`ask` for each state at once, with the results in order.

        The first failure raises, and the other children carry on. With `return_exceptions`, each
        failure or `TimeoutError` takes its child's place in the list.
        """
        checked = Options.parse(options, "ask_all", AskOptions)
        call = self._ask(name, channel, states, checked, timeout, return_exceptions)
        return list(await self._attempt.waits.run(call))

    async def sleep(self, name: str, until: Duration | datetime) -> None:
        """Wait for a duration or until a moment, which is fixed when it is first reached."""
        await self._attempt.waits.run(self._sleep(name, until))

    @overload
    async def wait(
        self, name: str, type: None = None, *, timeout: Duration | None = None, prompt: Any = None
    ) -> Any: ...

    @overload
    async def wait(
        self, name: str, type: "TypeForm[T]", *, timeout: Duration | None = None, prompt: Any = None
    ) -> T: ...

    async def wait(
        self, name: str, type: Any = None, *, timeout: Duration | None = None, prompt: Any = None
    ) -> Any:
        """Wait for the value that `handoff.signal` gives this name, or raise `TimeoutError`.

        Only a value that fits `type` ends the wait. `prompt` is shown to whoever should answer.
        """
        return await self._attempt.waits.run(self._wait(name, type, timeout, prompt))

    async def checkpoint(self, state: Any, every: Duration | None = None) -> None:
        """Save `state`, so that later attempts start from it.

        With `every`, skip the save if the last one was less than that long ago.
        """
        await self._checkpoint(state, every)()

    async def complete(self, result: Any = None, *, tx: object) -> None:
        """Complete inside your own transaction, with your writes and the staged sends.

        Raises `LeaseLost` if another worker has taken over; let that roll the transaction back.
        In a publisher, `result` is the value to hand off.
        """
        await self._complete(result, tx, INLINE)


class SyncContext(BaseContext):
    """The context of a `def`: the methods of `Context`, blocking."""

    __slots__ = ()
    _is_blocking = True

    @sync_step
    def step(
        self,
        name: str,
        fn: Callable[..., Any],
        /,
        *args: Any,
        repeat: bool = True,
        uses: object = None,
        max_attempts: int = 1,
        undo: Callable[[Any], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """See `Context.step`."""
        call = self._step(name, fn, args, kwargs, repeat, uses, max_attempts, undo)
        call.made.connections += probes.djangos()

        def run_here() -> Any:
            value = call.function()
            return bridge.on_own_loop(lambda: value) if inspect.iscoroutine(value) else value

        def start(caller: Caller) -> Awaitable[Any]:
            here = call._replace(invoke=lambda _: caller.call(run_here), caller=caller)
            return self._attempt.steps.run(here)

        return bridge.blocking(start)

    def patched(self, name: Key) -> bool:
        """See `Context.patched`."""
        ask = self._patched(name)
        return bridge.blocking(lambda _: ask())

    def ask(
        self,
        name: str,
        channel: Answering[T, R],
        state: T,
        *,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> R:
        """See `Context.ask`."""
        checked = Options.parse(options, "ask", AskOptions)
        call = self._ask(name, channel, [state], checked, timeout)
        results: list[R] = self._block_on(call)
        return results[0]

    @overload
    def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[R]: ...

    @overload
    def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[R | Exception]: ...

    def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool = False,
        timeout: Duration | None = None,
        **options: Unpack[AskOptions],
    ) -> list[Any]:
        """See `Context.ask_all`."""
        checked = Options.parse(options, "ask_all", AskOptions)
        call = self._ask(name, channel, states, checked, timeout, return_exceptions)
        return list(self._block_on(call))

    def sleep(self, name: str, until: Duration | datetime) -> None:
        """See `Context.sleep`."""
        self._block_on(self._sleep(name, until))

    @overload
    def wait(
        self, name: str, type: None = None, *, timeout: Duration | None = None, prompt: Any = None
    ) -> Any: ...

    @overload
    def wait(
        self, name: str, type: "TypeForm[T]", *, timeout: Duration | None = None, prompt: Any = None
    ) -> T: ...

    def wait(
        self, name: str, type: Any = None, *, timeout: Duration | None = None, prompt: Any = None
    ) -> Any:
        """See `Context.wait`."""
        return self._block_on(self._wait(name, type, timeout, prompt))

    def _block_on(self, call: WaitCall) -> Any:
        return bridge.blocking(lambda _: self._attempt.waits.run(call))

    def checkpoint(self, state: Any, every: Duration | None = None) -> None:
        """See `Context.checkpoint`."""
        save = self._checkpoint(state, every)
        bridge.blocking(lambda _: save())

    def complete(self, result: Any = None, *, tx: object) -> None:
        """See `Context.complete`."""
        bridge.blocking(lambda caller: self._complete(result, tx, caller))


C = TypeVar("C", Context, SyncContext)


@overload
def current() -> Context | SyncContext: ...


@overload
def current(kind: type[C]) -> C: ...


def current(kind: type[BaseContext] | None = None) -> BaseContext:
    """The context of the publisher or handler that this code runs under.

    It is a `Context` where `await` can work and a `SyncContext` elsewhere, unless you name one.
    """
    attempt = current_attempt.get()
    if attempt is None:
        raise ConfigError("current() was called outside any publisher or handler")
    if kind is None:
        kind = SyncContext if bridge.running_loop() in (None, attempt.blocked_loop) else Context
    if kind is Context and bridge.running_loop():
        follow_tasks()  # a publisher runs on the application's loop, which we touch only if need be
        attempt.steps.origin()  # so that the tasks which this one starts are known as its own
    return kind(attempt)
