"""The chore of looking at those who are in line behind a handoff that has stopped."""

from handoff_mq.model import chores, stored
from handoff_mq.model.chores import Chore
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import Put

DEPARTURES = chores.queue(stored.DEPARTURE_LANE)
"""From the lines of order keys."""


def vacancies(channel: str) -> Queue:
    """Departures from the lines of a channel's tenants."""
    return chores.queue(stored.VACANCY_LANE, channel)


class Departure(Chore, frozen=True):
    """Whatever ends a handoff leaves one, and so never contends for the line's own row."""

    line: str
    handoff: str
    is_final: bool
    """No replay can bring the handoff back, so its records need not be read."""

    def put(self, now: int, queue: Queue = DEPARTURES) -> Put:
        return self.inserted(queue, now)
