"""What happened to a record besides the expected, and how long it waits before a retry."""

from collections.abc import Sequence
from typing import NamedTuple

from handoff_mq.model.names import jitter, printable

MAX_EVENTS = 20
MAX_DETAIL = 4000
MAX_BACKOFF_MS = 3_600_000
BEHIND_OTHERS = "behind an earlier handoff of its order key"


class Event(NamedTuple):
    """One line of a record's history."""

    at: int
    what: str
    detail: str = ""


def noted(history: Sequence[Event], at: int, what: str, detail: str = "") -> tuple[Event, ...]:
    return (*history[1 - MAX_EVENTS :], Event(at, what, printable(detail, MAX_DETAIL)))


def backoff(first_ms: int, failures: int) -> int:
    """Doubles with each failure, up to an hour or the first wait, whichever is longer."""
    return jitter(min(first_ms << min(failures - 1, 32), max(first_ms, MAX_BACKOFF_MS)))
