"""The chore of looking at a handoff's waits, or at its children."""

from enum import StrEnum

from handoff_mq.records import chores, stored
from handoff_mq.records.chores import Chore
from handoff_mq.records.rows import Put

NUDGES = chores.queue(stored.NUDGE_CHORE)


class Why(StrEnum):
    """What has happened. The values are stored."""

    NEWS = "news"
    """It has a signal, or a child of it has completed."""
    FAILURE = "failure"
    """A child of it has ended without completing."""
    SUSPENDED = "suspended"
    """It has just suspended, and may have missed news that came while it was still running."""
    IDLE = "idle"
    """It waits in memory, and holds up an order key's line."""
    CANCELLED = "cancelled"
    """The children that it asked must follow it."""
    CHAIN = "chain"
    """All its children must be cancelled, and theirs."""


class Nudge(Chore, frozen=True):
    """Says to look at one handoff.

    A child that ends only inserts one, so that siblings never contend for their parent's row.
    """

    handoff: str
    since: int
    why: Why
    child: str = ""
    """The child that has ended, if that is the news."""

    def put(self) -> Put:
        return self.inserted(NUDGES, self.since)
