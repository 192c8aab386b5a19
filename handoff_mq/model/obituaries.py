"""What is written with a dead letter whose channel has `on_dead`.

A relay makes dead letters too, and has none of the application's code. So the write holds only the
facts, and a worker turns them into a send.
"""

from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.names import derive_id, new_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.records import from_row
from handoff_mq.model.rows import ABSENT, Change, Put, Row
from handoff_mq.model.status import Kind
from handoff_mq.model.subjects import member

KEPT_MS = 30 * 86_400_000
"""For an obituary that no worker takes, and for a declaration that none renews."""
DECLARATIONS = Queue.of(Kind.PROCESS, stored.ON_DEAD_BOARD)


class Obituary(NamedTuple):
    """One death of one handoff."""

    id: str
    channel: str
    key: str
    reason: str
    detail: str
    died_at: int
    subject: str = ""

    @staticmethod
    def from_row(row: Row) -> "Obituary":
        return _LAYOUT.read(cbor.loads(row.body))


_LAYOUT = ArrayLayout(Obituary, stored.OBITUARY)


def declaration_id(channel: str) -> str:
    """Of the note by which a worker tells other processes that the channel has `on_dead`."""
    return derive_id("", stored.ON_DEAD_BOARD, channel)


def board(channel: str) -> Queue:
    return Queue.of(Kind.PROCESS, stored.OBITUARY_BOARD + derive_id("", channel)[:16])


def channel_of_death(put: Put) -> str | None:
    """None unless the write makes a dead letter."""
    queue = Queue.named(put.row.queue)
    is_death = queue.is_known and queue.status == "dead" and put.row.token != put.expect
    return queue.channel if is_death else None


def change_for(dead: Row) -> Change:
    record, row_id = from_row(dead), new_id()
    envelope = record.envelope
    facts = envelope.channel, envelope.key, str(record.reason), record.detail, dead.due_at
    body = cbor2.dumps(_LAYOUT.write(Obituary(dead.id, *facts, envelope.subject)))
    queue, until = board(envelope.channel).name, dead.due_at + KEPT_MS
    row = Row(row_id, Kind.PROCESS, queue, until, None, new_token(), body)
    return Change([Put(row, ABSENT)], member(envelope.subject, row_id))
