"""What has gone wrong for a record, and what follows from that: a backoff, or running apart.

A crash counts against everything that was in the worker. To find the work that causes them, the
more crashes a piece of work has been in, the less other crashed work may run beside it. Work that
has never crashed is never held up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from handoff_mq.records.names import jitter, printable

MAX_EVENTS = 20
MAX_DETAIL = 4000
MAX_BACKOFF_MS = 3_600_000
BEHIND_OTHERS = "behind an earlier handoff of its order key"

LAPSES_OF_A_NEW_SUSPECT = 2
_LAPSES_OF_A_CRASH_LOOP = 5

CRASH_LOOP_DETAIL = (
    f"its worker died {_LAPSES_OF_A_CRASH_LOOP} times while running it, "
    "the last time with nothing beside it that had crashed before"
)


def is_suspect(lapses: int) -> bool:
    """Whether work has been in so many crashes that it may be their cause."""
    return lapses >= LAPSES_OF_A_NEW_SUSPECT


def is_last_run(lapses: int) -> bool:
    """Whether one more crash would make it a dead letter."""
    return is_crash_loop(lapses + 1)


def is_crash_loop(lapses: int) -> bool:
    return lapses >= _LAPSES_OF_A_CRASH_LOOP


def may_run_together(lapses: int, other_lapses: int) -> bool:
    fewer, more = sorted((lapses, other_lapses))
    if is_last_run(more):
        return not fewer
    return not is_suspect(fewer) or more == LAPSES_OF_A_NEW_SUSPECT


class HistoryLine(NamedTuple):
    """One line of a record's history."""

    at: int
    what: str
    detail: str = ""


def noted(
    history: Sequence[HistoryLine], at: int, what: str, detail: str = ""
) -> tuple[HistoryLine, ...]:
    return (*history[1 - MAX_EVENTS :], HistoryLine(at, what, printable(detail, MAX_DETAIL)))


def backoff(first_ms: int, failures: int) -> int:
    """Doubles with each failure, up to an hour or the first wait, whichever is longer."""
    return jitter(min(first_ms << min(failures - 1, 32), max(first_ms, MAX_BACKOFF_MS)))
