"""What a handler or publisher can do with the execution that it is running."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload
from uuid import UUID

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.spawning import follow_tasks
from handoff_mq.concurrency.threads import INLINE, Caller
from handoff_mq.errors import ConfigError
from handoff_mq.execution import scopes, undoing, wait_calls
from handoff_mq.execution.attempt import Attempt, current_attempt
from handoff_mq.execution.fingerprint import Call
from handoff_mq.execution.keyless import origin_of
from handoff_mq.execution.open_steps import OpenStep, StepCall
from handoff_mq.execution.permits import Pass
from handoff_mq.execution.uuids import Uuids
from handoff_mq.execution.wait_calls import own_route
from handoff_mq.execution.waits import WaitCall
from handoff_mq.model import durations
from handoff_mq.model.durations import Duration
from handoff_mq.model.envelope import HeaderValue
from handoff_mq.model.names import Key, check_key
from handoff_mq.outbox.outgoing import Headers, Options
from handoff_mq.outbox.route import Addressee, Answering
from handoff_mq.outbox.transactions import probes
from handoff_mq.settings import whole_number
from handoff_mq.signatures import async_step, sync_step

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
R = TypeVar("R")

_NOT_GIVEN: Any = object()


class _Base:
    """What the async and the blocking context have in common."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def id(self) -> str:
        """The handoff's id, which is the same in every attempt."""
        return self._attempt.lease.record.envelope.id

    @property
    def channel(self) -> str:
        """The channel's name."""
        return self._attempt.route.name

    @property
    def key(self) -> str:
        """The key that the handoff was sent under, as text."""
        return self._attempt.lease.record.envelope.key

    @property
    def tenant(self) -> str | None:
        """The handoff's tenant, as text."""
        return self._attempt.lease.record.envelope.tenant or None

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return self._attempt.lease.record.attempts

    @property
    def deadline(self) -> datetime | None:
        """By the store's clock."""
        deadline = self._attempt.lease.record.envelope.deadline
        return None if deadline is None else durations.to_datetime(deadline)

    @property
    def headers(self) -> Mapping[str, HeaderValue]:
        """The headers that the sender gave."""
        return MappingProxyType(self._attempt.lease.record.envelope.headers)

    def now(self) -> datetime:
        """A time that is the same at this point in every replay, by the store's clock.

        It is that of the last record which this code has received, or else that of the send.
        """
        return durations.to_datetime(self._attempt.steps.now())

    def uuid(self, name: Key) -> UUID:
        """The same UUID for this name in every replay, such as a provider's idempotency key."""
        named = scopes.current(self._attempt).name(name, "UUID's name")
        steps = self._attempt.steps
        if (progress := steps.progress).uuids is None:
            progress.uuids = Uuids(origin_of(progress.lease.record), progress.records.all())
        return progress.uuids.named(named, steps.current())

    def scope(self, name: Key) -> AbstractContextManager[None]:
        """Inside `with`, puts `name/` before the names of steps, waits, agent runs and UUIDs."""
        return scopes.entered(self._attempt, check_key(name, "scope's name"))

    def require_fresh(self, margin: Duration = 0) -> None:
        """Raise `Stale` unless more than `margin` is left before the deadline."""
        self._attempt.require_fresh(durations.to_ms(margin, "margin"))

    def emit(self, value: Any) -> None:
        """Add progress or a token to `handoff.events`. It does not wait, and works in any thread.

        A replay adds nothing that it says unchanged. What it says otherwise is first retracted.
        """
        self._attempt.emit(value)

    def send_on_complete(
        self,
        channel_or_sink: Addressee[T],
        state: T,
        *,
        key: Key | None = None,
        ttl: Duration | None = None,
        deadline: datetime | None = None,
        delay: Duration | None = None,
        headers: Headers | None = None,
        keep_first: bool = False,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> None:
        """Encode `state` now, and send it if and when this execution completes."""
        route = own_route(self._attempt, channel_or_sink, "send_on_complete")
        options = Options.parse(
            ttl, deadline, delay, headers, keep_first, new_chain, tenant, subject
        )
        checked = None if key is None else check_key(key)
        self._attempt.stage(route, state, checked, options, sys._getframe(1))

    def _step(
        self,
        name: Any,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        repeat: bool,
        uses: object,
        max_attempts: int,
        undo: object,
    ) -> StepCall:
        """Runs in the caller's own thread, which alone knows where in the handler it is.

        A keyword `name` or `fn` belongs to the step's function, unless ours was left out.
        """
        name = kwargs.pop("name", name) if name is _NOT_GIVEN else name
        fn = kwargs.pop("fn", fn) if fn is _NOT_GIVEN else fn
        if name is _NOT_GIVEN or fn is _NOT_GIVEN:
            raise TypeError("step() takes a name, a function, and that function's arguments")
        if not callable(fn):
            raise ConfigError("a step takes a function and its arguments, not the result of a call")
        attempt, scope = self._attempt, scopes.current(self._attempt)
        name, steps = scope.name(name), attempt.steps
        return StepCall(
            name=name,
            repeat=bool(repeat),
            function=partial(fn, *args, **kwargs),
            invoke=OpenStep.call_function,
            origin=steps.origin(is_blocking=isinstance(self, SyncContext)),
            made=Call.of(steps.digester, fn, args, kwargs),
            schema=attempt.route.step_schema(fn, (*args, *kwargs.values())),
            gate=None if uses is None else Pass.of(attempt, uses),
            max_attempts=whole_number(max_attempts, "max_attempts", least=1),
            undo=None if undo is None else undoing.declared(steps, name, fn, undo),
            is_loose=scope.is_loose,
        )

    def _checkpoint(self, state: Any, every: Duration | None) -> Callable[[], Awaitable[None]]:
        every_ms = None if every is None else durations.to_ms(every, "every")
        return partial(self._attempt.checkpoint, state, every_ms, self._attempt.steps.origin())

    def _patched(self, name: Key) -> Callable[[], Awaitable[bool]]:
        origin = self._attempt.steps.origin(is_blocking=isinstance(self, SyncContext))
        return partial(self._attempt.patches.has, check_key(name, "patch's name"), origin)

    async def _complete(self, result: Any, tx: object, caller: Caller) -> None:
        self._attempt.lease.require_open()
        if result is None and self._attempt.lease.record.kind == "publisher":
            raise ConfigError("in a publisher, complete() takes the value to hand off")
        await self._attempt.complete(result, await self._attempt.outbox.join(tx, caller))


class Context(_Base):
    """The context of an `async def`.

    A handler that waits (`ask`, `ask_all`, `sleep`, `wait`) is suspended, and later called again
    from the top. Its steps and waits then return their records, and all other code runs again.
    """

    __slots__ = ()

    @async_step
    async def step(
        self,
        name: Any = _NOT_GIVEN,
        fn: Any = _NOT_GIVEN,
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> R:
        """Send `state` to a channel or sink once, and wait for its result.

        Raises `HandoffFailed` if the child is dead or cancelled. `TimeoutError` cancels the child.
        """
        results = await self.ask_all(
            name,
            channel,
            [state],
            timeout=timeout,
            ttl=ttl,
            headers=headers,
            new_chain=new_chain,
            tenant=tenant,
            subject=subject,
        )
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> list[R | Exception]: ...

    async def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool = False,
        timeout: Duration | None = None,
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> list[Any]:
        """`ask` for each state at once, with the results in order.

        The first failure raises, and the other children carry on. With `return_exceptions`, each
        failure or `TimeoutError` takes its child's place in the list.
        """
        options = Options.parse(ttl, None, None, headers, False, new_chain, tenant, subject)
        call = wait_calls.ask(
            self._attempt, name, channel, states, options, timeout, return_exceptions
        )
        return list(await self._attempt.waits.run(call))

    async def sleep(self, name: str, until: Duration | datetime) -> None:
        """Wait for a duration or until a moment, which is fixed when it is first reached."""
        await self._attempt.waits.run(wait_calls.sleep(self._attempt, name, until))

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

        A value that does not fit `type` is set aside. `prompt` is shown to whoever should answer.
        """
        return await self._attempt.waits.run(
            wait_calls.wait(self._attempt, name, type, timeout, prompt)
        )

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


class SyncContext(_Base):
    """The context of a `def`: the methods of `Context`, blocking."""

    __slots__ = ()

    @sync_step
    def step(
        self,
        name: Any = _NOT_GIVEN,
        fn: Any = _NOT_GIVEN,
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> R:
        """See `Context.ask`."""
        results = self.ask_all(
            name,
            channel,
            [state],
            timeout=timeout,
            ttl=ttl,
            headers=headers,
            new_chain=new_chain,
            tenant=tenant,
            subject=subject,
        )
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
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
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> list[R | Exception]: ...

    def ask_all(
        self,
        name: str,
        channel: Answering[T, R],
        states: Iterable[T],
        *,
        return_exceptions: bool = False,
        timeout: Duration | None = None,
        ttl: Duration | None = None,
        headers: Headers | None = None,
        new_chain: bool = False,
        tenant: Key | None = None,
        subject: Key | None = None,
    ) -> list[Any]:
        """See `Context.ask_all`."""
        options = Options.parse(ttl, None, None, headers, False, new_chain, tenant, subject)
        call = wait_calls.ask(
            self._attempt, name, channel, states, options, timeout, return_exceptions
        )
        return list(self._block_on(call))

    def sleep(self, name: str, until: Duration | datetime) -> None:
        """See `Context.sleep`."""
        self._block_on(wait_calls.sleep(self._attempt, name, until))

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
        return self._block_on(wait_calls.wait(self._attempt, name, type, timeout, prompt))

    def _block_on(self, call: WaitCall) -> Any:
        blocking = call._replace(origin=self._attempt.steps.origin(is_blocking=True))
        return bridge.blocking(lambda _: self._attempt.waits.run(blocking))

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


def current(kind: type[_Base] | None = None) -> _Base:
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
