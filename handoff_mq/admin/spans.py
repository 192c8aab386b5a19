"""Where a handoff's time went: to waiting in line, to attempts, and to waits of its own."""

from collections.abc import Iterator
from typing import NamedTuple

from handoff_mq.records.execution import Execution
from handoff_mq.records.history import MAX_EVENTS
from handoff_mq.records.records import has_ended

_ENDINGS = ("failed", "returned", "suspended", "lease_lost", "stale", "dead", "cancelled")
_AFTER = {"suspended": "suspended", "dead": "dead", "failed": "backoff"}
"""What the time after an attempt is called, by how that ended."""


class Span(NamedTuple):
    """A stretch of a handoff's life."""

    kind: str
    """`delayed`, `queued`, `running`, `backoff`, `suspended` or `dead`."""
    began: int
    ended: int
    outcome: str = ""
    """Of an attempt."""


def spans(execution: Execution, running_since: int | None, now: int) -> list[Span]:
    """The history has only the last 20 events, so those of a long life begin late.

    `running_since` is what a worker reports, as an attempt's start is stored with its first write.
    """
    attempts = list(_attempts(execution, running_since, now))
    envelope, found = execution.envelope, []
    at, kind = envelope.sent_at, "queued"
    if attempts and len(execution.history) >= MAX_EVENTS:
        at = attempts[0].began
    elif envelope.delay:
        found.append(Span("delayed", at, at := at + envelope.delay))
    deaths = {event.at for event in execution.history if event.what == "dead"}
    for attempt in attempts:
        found += [Span(kind, min(at, attempt.began), attempt.began), attempt]
        at = attempt.ended
        kind = "dead" if at in deaths else _AFTER.get(attempt.outcome, "queued")
    end = execution.due_at if has_ended(execution) else now
    is_unreported = execution.status == "running"
    return found + [Span(kind, at, end)] * (end > at and not is_unreported)


def _attempts(execution: Execution, running_since: int | None, now: int) -> Iterator[Span]:
    starts = [start for start in (*execution.starts, execution.started_at) if start]
    if running_since and running_since not in starts:
        starts.append(running_since)
    endings = [event for event in execution.history if event.what in _ENDINGS]
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        endings = [event for event in endings if event.at >= start]
        if endings and (following is None or endings[0].at <= following):
            ending = endings.pop(0)
            yield Span("running", start, ending.at, ending.what)
        elif following is None and execution.status in ("completed", "running"):
            end = execution.due_at if execution.status == "completed" else now
            yield Span("running", start, max(end, start), execution.status)
