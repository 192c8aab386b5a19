"""The chores between services: to report on a handoff, ask about one, or forward a signal."""

from typing import Any

from handoff_mq.records import chores, stored
from handoff_mq.records.chores import Chore
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import Put

REPORTS = chores.queue(stored.REPORT_CHORE)
QUESTIONS = chores.queue(stored.QUESTION_CHORE)
FORWARDS = chores.queue(stored.FORWARD_CHORE)
"""For the signals and cancels of handoffs that run in another service."""
FIRST_QUESTION_MS = 2000


class FollowUp(Chore, frozen=True):
    """A chore to send another service something about a handoff.

    What to send is read when the chore is done, so that it is always the latest.
    """

    handoff: str
    since: int
    to: str = ""
    """The service to report to, if it is not every sender of the handoff."""
    receipt: dict[str, Any] | None = None
    """The answer to an envelope that left no record to report on."""

    def put(self, queue: Queue, delay: int = 0) -> Put:
        return self.inserted(queue, self.since + delay)
