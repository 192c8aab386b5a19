"""Rows that tell whichever process is free to look at a handoff's waits, or at its children.

Whoever causes one only inserts it, so that siblings never contend for their parent's row.
"""

from enum import StrEnum
from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.names import new_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import ABSENT, Put, Row
from handoff_mq.model.status import Kind

NUDGES = Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, "", stored.NUDGE_LANE)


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


class Nudge(NamedTuple):
    """It is carried out at least once, and may be carried out again with no harm."""

    handoff: str
    since: int
    why: str

    def put(self) -> Put:
        body = cbor2.dumps(_LAYOUT.write(self))
        row = Row(new_id(), Kind.FOLLOW_UP, NUDGES.name, self.since, None, new_token(), body)
        return Put(row, ABSENT)

    @staticmethod
    def from_row(row: Row) -> "Nudge":
        return _LAYOUT.read(cbor.loads(row.body))


_LAYOUT = ArrayLayout(Nudge, stored.NUDGE)
