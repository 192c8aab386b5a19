"""What happened to a handoff when: its events in order, and the spans that its time went to."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from handoff_mq.admin import waiting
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
    """How it ended, if it is an attempt."""


def spans(execution: Execution, running_since: int | None, now: int) -> list[Span]:
    """Divide an execution's life into spans.

    The history keeps only the last 20 events, so the first spans of a long life are missing.
    `running_since` comes from a worker's heartbeat, since the store learns of an attempt's start
    only with its first write.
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


def time_spent(found: dict[str, Any]) -> dict[str, float]:
    """The seconds of each kind of span."""
    totals: dict[str, float] = {}
    for span in found["spans"]:
        seconds = (span["ended"] - span["began"]).total_seconds()
        totals[span["kind"]] = totals.get(span["kind"], 0) + seconds
    return totals


def timeline(found: dict[str, Any]) -> list[tuple[datetime, str, str, str]]:
    """A report's events in order, as when, which record, what and detail."""
    events = [(s["at"], "signal", s["outcome"], s["name"]) for s in found["signals"] if s["at"]]
    for name in ("publisher", "delivery", "execution"):
        record = found[name] or {}
        events += [(e["at"], name, e["what"], e["detail"]) for e in record.get("history", ())]
        for step in record.get("steps", ()):
            events.append((step["at"], name, *_step_event(step)))
        for wait in record.get("waits_begun", ()):
            events.append(
                (wait["at"], name, "wait began", waiting.what_for(wait["kind"], wait["name"]))
            )
        for saved in record.get("checkpoints", ()):
            what, size = f"checkpoint {saved['number']}", f"{saved['size']:,} bytes"
            events.append((saved["at"], name, what, size))
        if record.get("created_at"):
            what = "accepted" if name == "execution" else "called"
            events.append((record["created_at"], name, what, ""))
        if record.get("started_at"):
            events.append((record["started_at"], name, "latest attempt began", ""))
        if record.get("status") in ("completed", "delivered"):
            events.append((record["at"], name, record["status"], ""))
        if name == "delivery" and record:
            events.insert(0, (found["sent_at"], name, "sent", ""))
    return sorted(events, key=lambda event: event[0])


def _step_event(step: dict[str, Any]) -> tuple[str, str]:
    what = "wait" if "wait" in step else "step"
    went_on = f"; the handler went on to {step['stands']}" if step["stands"] else ""
    if step["error"]:
        return f"{what} raised", f"{step['name']}: {step['error']}{went_on}"
    if step["cut_off"]:
        return f"{what} cancelled", step["name"] + went_on
    if "wait" in step:
        return "wait ended", step["name"]
    return "step" if step["recorded"] else "step started", step["name"]
