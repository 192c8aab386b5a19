"""Decides how a join, which is a wait for children, stands given their records."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from handoff_mq.records.queues import Phase
from handoff_mq.records.records import Record, Records, has_ended, has_succeeded
from handoff_mq.records.status import Reason
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited

Failures = Mapping[int, Sequence[str]]
"""For each child that gave no result, by its index: the reason and the detail."""

_LATE = (timeouts.TIMED_OUT, "")


class Join(NamedTuple):
    """A wait for children, at one moment."""

    awaited: Awaited
    """With what the look has found out."""
    failures: Failures | None = None
    """None while the wait goes on."""
    stragglers: Sequence[str] = ()
    """The children that the timeout must cancel."""
    first_open: Record | None = None
    ended_at: int = 0
    children: Sequence[Records] = ()
    """All of them, if the look has read them all."""


def judge(awaited: Awaited, children: Sequence[Records], now: int) -> Join:
    """Returns whether the wait is over, which children have failed, and which must be cancelled."""
    awaited = timeouts.restarted(awaited, children)
    failures: dict[int, Sequence[str]] = {}
    open_ones: dict[int, str] = {}
    for index, child in enumerate(children):
        if (record := child.decisive) is None:
            failures[index] = Reason.CHECKPOINT_MISSING.value, "the asked handoff is not stored"
        elif not has_ended(record):
            open_ones[index] = record.envelope.id
        elif timeouts.ended_late(awaited, record):
            failures[index] = _LATE
        elif not has_succeeded(record):
            failures[index] = failure_of(record)
    awaited = awaited._replace(ended=min(open_ones, default=awaited.children))
    in_time = [index for index, failure in failures.items() if failure is not _LATE]
    times = [child.decisive.due_at if child.decisive else 0 for child in children]
    if awaited.fails_fast and in_time:
        first = min(in_time, key=times.__getitem__)
        return Join(awaited, {first: failures[first]}, ended_at=times[first])
    if open_ones and not awaited.is_due(now):
        return Join(awaited, first_open=children[awaited.ended].decisive)
    failures |= dict.fromkeys(open_ones, _LATE)
    ended_at = awaited.until if _LATE in failures.values() else max(times, default=0)
    return Join(awaited, failures, list(open_ones.values()), ended_at=ended_at or 0)


def may_run_again(parent: Records) -> bool:
    """Whether the parent may yet read its children's results, or make its sends."""
    execution = parent.consumer or parent.publisher
    return execution is not None and execution.queue.phase != Phase.DONE


def failure_of(record: Record) -> tuple[str, str]:
    """The reason and the detail of `HandoffFailed`, for a record that has ended badly."""
    return str(record.reason or record.status), record.detail.partition("\n")[0]
