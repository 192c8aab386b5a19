"""The part of a context that is the same in an `async def` and in a `def`."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar
from uuid import UUID

from handoff_mq.concurrency.threads import Caller
from handoff_mq.context import sending
from handoff_mq.context.attempt import Attempt, current_attempt
from handoff_mq.context.keyless import origin_of
from handoff_mq.context.permits import Pass
from handoff_mq.context.wait_calls import own_route
from handoff_mq.errors import ConfigError
from handoff_mq.outbox.outgoing import Headers, Options
from handoff_mq.outbox.route import Addressee
from handoff_mq.records import durations
from handoff_mq.records.durations import Duration
from handoff_mq.records.envelope import HeaderValue
from handoff_mq.records.names import Key, check_key
from handoff_mq.settings import whole_number
from handoff_mq.steps import scopes, undoing
from handoff_mq.steps.fingerprint import Call
from handoff_mq.steps.open_steps import OpenStep, StepCall
from handoff_mq.steps.uuids import Uuids

T = TypeVar("T")

_NO_SCOPE_IN_A_POOL = (
    "a pool's thread is outside the handler's ctx.scope, so two scopes would share this UUID; "
    "ask for it before you submit the job, or open the scope inside the job"
)


class BaseContext:
    """What the async and the blocking context have in common."""

    __slots__ = ("_attempt",)
    _is_blocking = False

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
        scope, steps = scopes.current(self._attempt), self._attempt.steps
        named = scope.name(name, "UUID's name")
        if steps.has_scopes and not (scope.prefix or current_attempt.get() is self._attempt):
            steps.progress.futile.append(mistake := ConfigError(_NO_SCOPE_IN_A_POOL))
            raise mistake
        if (progress := steps.progress).uuids is None:
            progress.uuids = Uuids(origin_of(progress.lease.record), progress.records.all())
        return progress.uuids.named(named, steps.current())

    def scope(self, name: Key) -> AbstractContextManager[None]:
        """Inside `with`, puts `name/` before the names of steps, waits, agent runs and UUIDs."""
        self._attempt.steps.has_scopes |= current_attempt.get() is self._attempt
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
        sending.stage(self._attempt, route, state, checked, options, sys._getframe(1))

    def _step(
        self,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        repeat: bool,
        uses: object,
        max_attempts: int,
        undo: object,
    ) -> StepCall:
        """Runs in the caller's own thread, which alone knows where in the handler it is."""
        if not callable(fn):
            raise ConfigError("a step takes a function and its arguments, not the result of a call")
        attempt, scope = self._attempt, scopes.current(self._attempt)
        name, steps = scope.name(name), attempt.steps
        return StepCall(
            name=name,
            repeat=bool(repeat),
            function=partial(fn, *args, **kwargs),
            invoke=OpenStep.call_function,
            origin=steps.origin(is_blocking=self._is_blocking),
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
        origin = self._attempt.steps.origin(is_blocking=self._is_blocking)
        return partial(self._attempt.patches.has, check_key(name, "patch's name"), origin)

    async def _complete(self, result: Any, tx: object, caller: Caller) -> None:
        self._attempt.lease.require_open()
        if result is None and self._attempt.lease.record.kind == "publisher":
            raise ConfigError("in a publisher, complete() takes the value to hand off")
        await self._attempt.complete(result, await self._attempt.outbox.join(tx, caller))
