"""Whether work is too late, and whether a refresh can save it. The shim and replay both ask."""

import re

from handoff_mq.records.durations import describe, to_ms
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record
from handoff_mq.records.status import Reason

MAX_REFRESHES = 3

_MARGIN = re.compile(r"left, less than the margin of ([0-9.]+[a-z]+)")
"""The command has no application code, and a mirror has no journal. So they learn of the margin,
and of recorded work, from the words of the dead letter."""
_HAS_PROGRESS = ", and work is already recorded against this state"


def staleness(envelope: Envelope, now: int, margin_ms: int = 0) -> str | None:
    """Why it is too late to act, or None while it is not."""
    if (deadline := envelope.deadline) is None or now + margin_ms < deadline:
        return None
    if now >= deadline:
        return f"the deadline passed {describe(now - deadline)} ago"
    return f"{describe(deadline - now)} left, less than the margin of {describe(margin_ms)}"


def missed_margin_ms(record: Record) -> int:
    """The margin that a dead letter fell short of, if that is what it died of."""
    missed = _MARGIN.search(record.detail) if record.reason is Reason.EXPIRED else None
    return to_ms(missed[1], "margin") if missed else 0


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
    has_remote_progress = record.remote and _HAS_PROGRESS in record.detail
    return _HAS_PROGRESS if record.checkpoints or record.entries or has_remote_progress else None
