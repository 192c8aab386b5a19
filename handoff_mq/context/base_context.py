"""The part of a context that is the same in an `async def` and in a `def`.

Each call's arguments are checked here, in the caller's own thread, which alone knows where in the
handler it is.
"""

import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any, TypeVar, Unpack
from uuid import UUID

from handoff_mq.concurrency.threads import Caller
from handoff_mq.context import sending
from handoff_mq.context.attempt import Attempt, current_attempt
from handoff_mq.context.permits import Pass
from handoff_mq.errors import ConfigError, Stale
from handoff_mq.outbox.outgoing import Options, SendOptions
from handoff_mq.outbox.route import Addressee, Route, route_of
from handoff_mq.records import durations
from handoff_mq.records.durations import Duration
from handoff_mq.records.envelope import HeaderValue
from handoff_mq.records.freshness import staleness
from handoff_mq.records.names import Key, check_key
from handoff_mq.settings import whole_number
from handoff_mq.steps import patches, scopes, undoing
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.fingerprint import Call
from handoff_mq.steps.open_steps import OpenStep, StepCall
from handoff_mq.waits.asking import Children
from handoff_mq.waits.lending import current_slot
from handoff_mq.waits.listening import Listening, Sleep
from handoff_mq.waits.waits import Subject, WaitCall

T = TypeVar("T")

MAX_CHILDREN = 100_000
"""The most in one `ask_all`, which holds them all in memory and sends them in one write."""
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
            raise steps.progress.without_retry(ConfigError(_NO_SCOPE_IN_A_POOL))
        return steps.keys.uuid(named)

    def scope(self, name: Key) -> AbstractContextManager[None]:
        """Inside `with`, puts `name/` before the names of steps, waits, agent runs and UUIDs."""
        self._attempt.steps.has_scopes |= current_attempt.get() is self._attempt
        return scopes.entered(self._attempt, check_key(name, "scope's name"))

    def require_fresh(self, margin: Duration = 0) -> None:
        """Raise `Stale` unless more than `margin` is left before the deadline."""
        lease, margin_ms = self._attempt.lease, durations.to_ms(margin, "margin")
        why = staleness(lease.record.envelope, lease.clock.now(), margin_ms)
        if why and not lease.record.is_winding_up:  # a clean-up must be reached, however late
            stale = Stale(why)
            stale.margin_ms = margin_ms
            raise stale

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
        **options: Unpack[SendOptions],
    ) -> None:
        """Encode `state` now, and send it if and when this execution completes."""
        route = self._route_of(channel_or_sink, "send_on_complete")
        checked = Options.parse(options, "send_on_complete")
        key = None if key is None else check_key(key)
        sending.stage(self._attempt, route, state, key, checked, sys._getframe(1))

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
        """Checks the arguments of `ctx.step`, and describes the call."""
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

    def _ask(
        self,
        name: str,
        channel: object,
        states: Iterable[Any],
        options: Options,
        timeout: Duration | None,
        return_exceptions: bool = False,
    ) -> WaitCall:
        attempt, route = self._attempt, self._route_of(channel, "ask")
        if isinstance(states, str | bytes | Mapping) or not isinstance(states, Iterable):
            raise ConfigError(f"ask_all takes a list of states, not one {type(states).__name__}")
        listed, timeout_ms = list(islice(states, MAX_CHILDREN + 1)), _timeout_ms(timeout)
        if len(listed) > MAX_CHILDREN:
            raise ConfigError(
                f"ask_all takes at most {MAX_CHILDREN:,} states, and {name!r} has more; "
                "ask in several calls, or give each child a batch"
            )
        children = Children(
            attempt.outbox,
            attempt.lease,
            partial(sending.pack, attempt),
            partial(sending.build_on, attempt),
            route,
            listed,
            options,
            timeout_ms,
            not return_exceptions,
        )
        return self._wait_call(name, children, "ctx.ask", channel=route.name, state=listed)

    def _sleep(self, name: str, until: Duration | datetime) -> WaitCall:
        if isinstance(until, datetime):
            sleep = Sleep(self._attempt.progress, 0, durations.from_datetime(until, "until"))
        else:
            sleep = Sleep(self._attempt.progress, durations.to_ms(until, "until"), None)
        return self._wait_call(name, sleep, "ctx.sleep")

    def _wait(self, name: str, hint: Any, timeout: Duration | None, prompt: Any) -> WaitCall:
        expected = self._attempt.route.signal_type(hint)
        listening = Listening(self._attempt.progress, expected, _timeout_ms(timeout), prompt)
        return self._wait_call(name, listening, "ctx.wait", prompt=prompt)

    def _wait_call(self, name: str, awaited: Subject, method: str, **about: Any) -> WaitCall:
        """`about` is what a replay must pass again. A time or a timeout may differ."""
        attempt, scope = self._attempt, scopes.current(self._attempt)
        return WaitCall(
            scope.name(name),
            awaited,
            Call.about(attempt.digester, method, **about),
            attempt.steps.origin(is_blocking=self._is_blocking),
            current_slot.get() or attempt.slot,
            scope.is_loose,
        )

    def _route_of(self, channel_or_sink: object, method: str) -> Route:
        if not isinstance(channel_or_sink, Addressee):
            raise ConfigError(f"expected a channel or a sink, not {type(channel_or_sink).__name__}")
        if not self._attempt.outbox.serves(route := route_of(channel_or_sink)):
            raise ConfigError(f"{method} needs a channel or sink on this execution's store")
        return route

    def _checkpoint(self, state: Any, every: Duration | None) -> Callable[[], Awaitable[None]]:
        every_ms = None if every is None else durations.to_ms(every, "every")
        return partial(self._save, state, every_ms, self._attempt.steps.origin())

    async def _save(self, state: Any, every_ms: int | None, origin: Origin) -> None:
        steps, progress = self._attempt.steps, self._attempt.progress
        progress.require_active()
        execution, payloads, route = progress.lease.record, progress.payloads, progress.route
        if execution.kind != "consumer":
            raise ConfigError("a publisher is always called with its own arguments; use step()")
        undoing.require_all_findable(steps)
        if steps.joined.pending and await steps.joined.still_open():
            steps.joined.refuse("a checkpoint could outlive a rollback, as")
        await steps.setbacks.go_on(origin.branch, "a checkpoint")
        is_replay = bool(steps.replay.unreached) and not steps.is_live
        last, now = execution.checkpoints[-1:], progress.lease.clock.now()
        is_too_soon = every_ms and (is_replay or (last and now - last[0].at < every_ms))
        if is_too_soon or execution.is_winding_up:
            return
        encoded = await payloads.encode(route.name, route.state, state)
        sends, digest = progress.staging.unsaved(), encoded.checkpoint.sha256
        if is_replay and payloads.cipher.is_hash_of(execution.latest.sha256, digest):
            return  # it is the checkpoint that this replay has started from
        if progress.emitter:
            progress.emitter.retract_unsaid()
        reached = max(steps.replay.reached_position, steps.first_position) if is_replay else None
        await progress.recorder.checkpoint(encoded, sends, reached)
        progress.staging.mark_saved(sends)

    def _patched(self, name: Key) -> Callable[[], Awaitable[bool]]:
        steps = self._attempt.steps
        origin = steps.origin(is_blocking=self._is_blocking)
        return partial(patches.is_patched, steps, check_key(name, "patch's name"), origin)

    async def _complete(self, result: Any, tx: object, caller: Caller) -> None:
        self._attempt.lease.require_open()
        if result is None and self._attempt.lease.record.kind == "publisher":
            raise ConfigError("in a publisher, complete() takes the value to hand off")
        await self._attempt.complete(result, await self._attempt.outbox.join(tx, caller))


def _timeout_ms(timeout: Duration | None) -> int | None:
    return None if timeout is None else durations.to_ms(timeout, "timeout")
