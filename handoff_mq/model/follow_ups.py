"""The outbox of receipts: notes that a relay should report on a handoff, or ask about one."""

from typing import Any, NamedTuple

import cbor2

from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.names import new_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import ABSENT, Put, Row
from handoff_mq.model.status import Kind

REPORTS = Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, "", stored.REPORT_LANE)
QUESTIONS = Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, "", stored.QUESTION_LANE)
FORWARDS = Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, "", stored.FORWARD_LANE)
"""For the signals and cancels of handoffs that run in another service."""
FIRST_QUESTION_MS = 2000


class FollowUp(NamedTuple):
    """It names the handoff only, so that what is sent is always the latest."""

    handoff: str
    since: int
    to: str = ""
    """The service to report to, if it is not every sender of the handoff."""
    receipt: dict[str, Any] | None = None
    """The answer to an envelope that left no record to report on."""

    def put(self, queue: Queue, delay: int = 0) -> Put:
        due_at, body = self.since + delay, cbor2.dumps(_LAYOUT.write(self))
        return Put(
            Row(new_id(), Kind.FOLLOW_UP, queue.name, due_at, None, new_token(), body), ABSENT
        )

    @staticmethod
    def from_row(row: Row) -> "FollowUp":
        return _LAYOUT.read(cbor.loads(row.body))


_LAYOUT = ArrayLayout(FollowUp, stored.FOLLOW_UP)
