"""How an attempt ends: for a handler, a publisher, a sink or a relay, whoever has to end it.

`decide` turns what happened into a retry, a dead letter or a completion. A new reason for dying is
a member of `Reason` in `status.py`. A check gives it by raising `Refused`, and a rule here by
choosing it. Work that dies with no attempt, as when it expires, does so by a move of its record.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import NOTHING
from handoff_mq.records.execution import Execution
from handoff_mq.records.freshness import why_no_refresh
from handoff_mq.records.history import CRASH_LOOP_DETAIL, is_crash_loop
from handoff_mq.records.status import ERASED, OPEN, DeliveryStatus, Kind, Reason
from handoff_mq.waits.rules.awaited import Awaited

R = TypeVar("R", Delivery, Execution, Delivery | Execution)

_CHAIN_CANCELLED = "its parent was cancelled with its chain"
_MOST_EXCUSED_ATTEMPTS = 100
_OUTAGE_PAUSE_MS = 1000
_MOST_POSTPONEMENTS = 100
_TOO_OFTEN = f"it has been put off {_MOST_POSTPONEMENTS} times, and again by "
_LEAST_QUESTION_PAUSE_MS = 50


class How(Enum):
    """The ways in which an attempt can end."""

    RETURNED = auto()
    """For a sink's reconcile function: the provider says that the delivery arrived."""
    REFUSED = auto()
    """One of our checks failed, and gives the reason."""
    REJECTED = auto()
    STALE = auto()
    FAILED = auto()
    FUTILE = auto()
    """It failed in a way that another attempt would only repeat."""
    NOT_DELIVERED = auto()
    """It failed, and the outside system certainly did not act."""
    POSTPONED = auto()
    """The outside system did not act, and has said when to come back."""
    TIMED_OUT = auto()
    STOPPED = auto()
    """Its worker is shutting down, or has given the work up."""
    OUTAGE = auto()
    """Our store failed it, or a key is missing. That is no fault of the application's code."""
    LAPSED = auto()
    """Its lease ran out, so its process has died or frozen."""
    SUSPENDED = auto()
    """Every branch of the handler is waiting."""
    CANCELLED = auto()
    """It has been told to stop and has cleaned up, or its parent was cancelled with its chain."""
    UNDONE = auto()
    """All its undos have run."""


class Outcome(NamedTuple):
    """What happened to an attempt, with no say in what follows."""

    how: How
    detail: str = ""
    reason: Reason | None = None
    was_called: bool = True
    """False if it ended before the handler was reached, which then counts as no attempt."""
    recorded: Mapping[str, Any] = NOTHING
    """The fields that a completion sets, such as the result."""
    lingers_ms: int = 0
    """For how long a sink's call may still go on, in a thread that cannot be stopped."""
    waits: Sequence[Awaited] = ()
    """What a handler that suspends is waiting for."""
    delay_ms: int = 0
    """How long a `RetryAfter` or a missing key asks for."""
    margin_ms: int = 0
    """The margin that `require_fresh` asked for, if it found the handoff stale."""
    is_tidy: bool = False
    """The handler has left nothing that a cancel would have to clean up, or to report."""
    failed_step: str = ""


class Policy(NamedTuple):
    """What the application declared for the consumer or sink. A publisher or relay has none."""

    max_attempts: int = 1
    backoff_ms: int = 0
    timeout_ms: int | None = None
    has_refresh: bool = False
    is_idempotent: bool = False
    margin_ms: int = 0


def decide(record: R, outcome: Outcome, policy: Policy, now: int) -> R:
    """The claimed record, as the outcome leaves it."""
    if isinstance(record, Execution):
        # The canceller was told that it had won, whatever has happened since.
        if record.cancel and (record.cancel.reason == ERASED or not record.ending):
            return _after_cancel(record, record.cancel.reason, outcome, policy, now)
        if outcome.how is How.RETURNED:
            return record.completed(now, **outcome.recorded)
        if record.kind is Kind.PUBLISHER:
            return _after_publisher(record, outcome, now)
        after = _after_handler(record, outcome, policy, now)
        is_tidy = outcome.is_tidy and after.status in OPEN
        return after.changed(is_tidy=is_tidy, failed_step=outcome.failed_step or after.failed_step)
    if outcome.how is How.CANCELLED:
        return record.cancelled(now, _CHAIN_CANCELLED)
    if not record.sink:  # a relay records its own publishes, and leaves only its lapses to others
        return record.exported().returned(now, "its relay died or froze")
    is_question = record.status is DeliveryStatus.UNKNOWN
    sent = (_after_question if is_question else _after_call)(record, outcome, policy, now)
    if sent.status is DeliveryStatus.UNKNOWN:  # the provider's "no" would be premature
        return sent.changed(due_at=sent.due_at + outcome.lingers_ms)
    return sent


def _after_cancel(
    running: Execution, why: str, outcome: Outcome, policy: Policy, now: int
) -> Execution:
    """Until its clean-up has run, it is tried again like any other."""
    if why == ERASED:
        running = running.changed(undos=0, ending=None)
    elif running.entries and not outcome.is_tidy and outcome.how is not How.CANCELLED:
        if outcome.how is How.SUSPENDED:
            return running.handed_back(now, "it was cancelled as it suspended")
        return _after_handler(running, outcome, policy, now).changed(is_tidy=False)
    attempts = running.ended_attempts + outcome.was_called
    return running.cancelled(now, why).changed(ended_attempts=attempts)


def _after_handler(running: Execution, outcome: Outcome, policy: Policy, now: int) -> Execution:
    if outcome.how is How.STALE or outcome.reason is Reason.EXPIRED:
        running = running.changed(margin_ms=max(outcome.margin_ms, policy.margin_ms))
    detail, die = outcome.detail, running.dead if outcome.was_called else running.refused
    match outcome.how:
        case How.REFUSED | How.REJECTED:
            return die(now, outcome.reason or Reason.REJECTED, detail)
        case How.STALE:
            if (why := why_no_refresh(running, has_refresh=policy.has_refresh)) is not None:
                return die(now, Reason.EXPIRED, detail + why)
            return running.interrupted(now, "stale", detail, needs_refresh=True)
        case How.UNDONE:
            return running.undone(now)
        case How.SUSPENDED:
            return running.suspended(now, outcome.waits)
        case How.CANCELLED:
            uncounted = running.handed_back(now, "").changed(history=running.history)
            return uncounted.cancelled(now, _CHAIN_CANCELLED)
        case How.POSTPONED if running.postponements >= _MOST_POSTPONEMENTS:
            return running.dead(now, Reason.HANDLER_FAILED, _TOO_OFTEN + detail)
        case How.POSTPONED:
            counted = running.changed(postponements=running.postponements + 1, lapses=0)
            return counted.handed_back(now, detail.partition("\n")[0], outcome.delay_ms)
        case How.STOPPED:
            return running.handed_back(now, detail or "its worker stopped")
        case How.OUTAGE:
            return running.handed_back(now, detail, outcome.delay_ms or _OUTAGE_PAUSE_MS)
        case How.LAPSED:
            lapsed = running.changed(lapses=running.lapses + _may_have_crashed(running))
            if is_crash_loop(lapsed.lapses):
                return lapsed.dead(now, Reason.CRASH_LOOP, CRASH_LOOP_DETAIL)
            return lapsed.interrupted(now, "lease_lost", "its worker died or froze")
        case How.TIMED_OUT:
            detail = f"TimeoutError: it ran past its timeout of {policy.timeout_ms} ms"
    max_attempts = 1 if outcome.how is How.FUTILE else policy.max_attempts
    return running.failed(now, detail, max_attempts, policy.backoff_ms)


def _may_have_crashed(running: Execution) -> bool:
    """Not if it only waited. But code outside its steps may have run, so that excuse runs out."""
    return not running.is_idle or running.attempts > _MOST_EXCUSED_ATTEMPTS


def _after_publisher(running: Execution, outcome: Outcome, now: int) -> Execution:
    """Nothing retries a publisher but its caller, so its failures are not counted."""
    if outcome.reason:
        return running.dead(now, outcome.reason, outcome.detail)
    if outcome.how is How.LAPSED:
        return running.interrupted(now, "lease_lost", "its process died or froze")
    return running.interrupted(now, "failed", outcome.detail)


def _after_call(sending: Delivery, outcome: Outcome, policy: Policy, now: int) -> Delivery:
    """A call that may have had its effect is repeated only if the sink is idempotent."""
    detail, is_open = outcome.detail, sending.calling and not policy.is_idempotent
    match outcome.how:
        case How.RETURNED:
            return sending.delivered(now)
        case How.REFUSED | How.REJECTED:
            return sending.dead(now, outcome.reason or Reason.REJECTED, detail)
        case How.OUTAGE:
            return sending.postponed(now, outcome.delay_ms)
        case How.POSTPONED if sending.postponements >= _MOST_POSTPONEMENTS:
            return sending.dead(now, Reason.HANDLER_FAILED, _TOO_OFTEN + detail)
        case How.POSTPONED:
            counted = sending.changed(postponements=sending.postponements + 1)
            return counted.returned(now, detail.partition("\n")[0], outcome.delay_ms)
        case How.STOPPED | How.LAPSED:
            has_lapsed = outcome.how is How.LAPSED
            why = "its worker died or froze" if has_lapsed else "its worker stopped"
            cut_off = sending.changed(lapses=sending.lapses + has_lapsed)
            if is_open:
                return cut_off.unknown(now, f"{why} during the call", policy.backoff_ms)
            if has_lapsed and is_crash_loop(cut_off.lapses):
                return cut_off.returned(now, why).dead(now, Reason.CRASH_LOOP, CRASH_LOOP_DETAIL)
            return cut_off.returned(now, why)
        case How.TIMED_OUT:
            detail = "TimeoutError: the call ran past its timeout"
    if is_open and outcome.how is not How.NOT_DELIVERED:
        return sending.unknown(now, detail, policy.backoff_ms)
    return sending.call_failed(now, detail, policy.max_attempts, policy.backoff_ms)


def _after_question(unknown: Delivery, outcome: Outcome, policy: Policy, now: int) -> Delivery:
    """The sink's reconcile function has asked the provider about a call."""
    if outcome.how is How.RETURNED:
        return unknown.delivered(now, "the provider confirmed it")
    if outcome.how is How.NOT_DELIVERED:
        detail = f"the provider never got it: {unknown.detail}"
        return unknown.call_failed(now, detail, policy.max_attempts, policy.backoff_ms)
    return unknown.still_unknown(now, max(policy.backoff_ms, _LEAST_QUESTION_PAUSE_MS))
