"""Whether work is too late, and whether a refresh can save it. The shim and replay both ask."""

from handoff_mq.records.durations import describe
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record

MAX_REFRESHES = 3


def staleness(envelope: Envelope, now: int, margin_ms: int = 0) -> str | None:
    """Why it is too late to act, or None while it is not."""
    if (deadline := envelope.deadline) is None or now + margin_ms < deadline:
        return None
    if now >= deadline:
        return f"the deadline passed {describe(now - deadline)} ago"
    return f"{describe(deadline - now)} left, less than the margin of {describe(margin_ms)}"


def why_no_refresh(record: Record, *, has_refresh: bool) -> str | None:
    """None if a stale state can be refreshed. Otherwise, what to add to its dead letter's detail.

    `has_refresh` says whether the worker has a refresh function for the channel.
    """
    if not record.envelope.refreshable:
        return ""
    if not has_refresh:
        return ", and this worker has no @channel.refresh"
    if not isinstance(record, Execution):
        return None
    if record.refreshes >= MAX_REFRESHES:
        return f", after {MAX_REFRESHES} refreshes"
    return ", and work is already recorded against this state" if record.has_progress else None
