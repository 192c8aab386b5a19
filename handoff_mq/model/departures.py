"""Rows that say a handoff has stopped, so that those in line behind it are looked at.

Whatever ends a handoff only inserts one, and so never contends for the line's own row.
"""

from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.names import new_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import ABSENT, Put, Row
from handoff_mq.model.status import Kind

DEPARTURES = Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, "", stored.DEPARTURE_LANE)
"""From the lines of order keys."""


def vacancies(channel: str) -> Queue:
    """Departures from the lines of a channel's tenants."""
    return Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, channel, stored.VACANCY_LANE)


class Departure(NamedTuple):
    """It is acted on at least once, and may be acted on again with no harm."""

    line: str
    handoff: str
    is_final: bool
    """No replay can bring the handoff back, so its records need not be read."""

    def put(self, now: int, queue: Queue = DEPARTURES) -> Put:
        body = cbor2.dumps(_LAYOUT.write(self))
        return Put(Row(new_id(), Kind.FOLLOW_UP, queue.name, now, None, new_token(), body), ABSENT)

    @staticmethod
    def from_row(row: Row) -> "Departure":
        return _LAYOUT.read(cbor.loads_own(row.body))


_LAYOUT = ArrayLayout(Departure, stored.DEPARTURE)
