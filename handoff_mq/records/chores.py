"""A chore is a row that says what to do later.

It is written together with the change that calls for it, so no crash comes between the two. It is
only ever inserted, so its writers never contend. It is done at least once, and doing it again must
do no harm. `store/chores.py` has the loop that does them.
"""

import cbor2
import msgspec

from handoff_mq.records.names import new_id, new_token
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import ABSENT, Put, Row
from handoff_mq.records.status import Kind


class Chore(msgspec.Struct, frozen=True, array_like=True):
    """The body of one. A subclass's fields are stored as an array, in their order."""

    def inserted(self, queue: Queue, due_at: int) -> Put:
        body = cbor2.dumps(msgspec.structs.astuple(self))
        return Put(Row(new_id(), queue.kind, queue.name, due_at, None, new_token(), body), ABSENT)


def queue(name: str, channel: str = "") -> Queue:
    return Queue.of(Kind.CHORE, name, channel)
