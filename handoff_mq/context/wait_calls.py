"""Checks the arguments of a wait. It runs in the caller's own thread, and notes where that is."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from handoff_mq.context import sending
from handoff_mq.context.attempt import Attempt
from handoff_mq.errors import ConfigError
from handoff_mq.outbox.outgoing import Options
from handoff_mq.outbox.route import Addressee, Route, route_of
from handoff_mq.records.durations import Duration, from_datetime, to_ms
from handoff_mq.steps import scopes
from handoff_mq.steps.fingerprint import Call
from handoff_mq.waits.asking import Children
from handoff_mq.waits.lending import current_slot
from handoff_mq.waits.listening import Listening, Sleep
from handoff_mq.waits.waits import Subject, WaitCall

MAX_CHILDREN = 100_000
"""Of one `ask_all`, which holds them all in memory and sends them in one write."""


def own_route(attempt: Attempt, channel_or_sink: object, method: str) -> Route:
    if not isinstance(channel_or_sink, Addressee):
        raise ConfigError(f"expected a channel or a sink, not {type(channel_or_sink).__name__}")
    if not attempt.outbox.serves(route := route_of(channel_or_sink)):
        raise ConfigError(f"{method} needs a channel or sink on this execution's store")
    return route


def ask(
    attempt: Attempt,
    name: str,
    channel: object,
    states: Iterable[Any],
    options: Options,
    timeout: Duration | None,
    return_exceptions: bool,
) -> WaitCall:
    route = own_route(attempt, channel, "ask")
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
    return _call(attempt, name, children, "ctx.ask", channel=route.name, state=listed)


def sleep(attempt: Attempt, name: str, until: Duration | datetime) -> WaitCall:
    if isinstance(until, datetime):
        subject = Sleep(attempt.progress, 0, from_datetime(until, "until"))
    else:
        subject = Sleep(attempt.progress, to_ms(until, "until"), None)
    return _call(attempt, name, subject, "ctx.sleep")


def wait(attempt: Attempt, name: str, hint: Any, timeout: Duration | None, prompt: Any) -> WaitCall:
    expected = attempt.route.signal_type(hint)
    listening = Listening(attempt.progress, expected, _timeout_ms(timeout), prompt)
    return _call(attempt, name, listening, "ctx.wait", prompt=prompt)


def _timeout_ms(timeout: Duration | None) -> int | None:
    return None if timeout is None else to_ms(timeout, "timeout")


def _call(attempt: Attempt, name: str, subject: Subject, method: str, **about: Any) -> WaitCall:
    """`about` is what a replay must pass again. A time or a timeout may differ."""
    scope = scopes.current(attempt)
    return WaitCall(
        scope.name(name),
        subject,
        Call.about(attempt.digester, method, **about),
        attempt.steps.origin(),
        current_slot.get() or attempt.slot,
        scope.is_loose,
    )
