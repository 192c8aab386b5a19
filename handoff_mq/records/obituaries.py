"""The chore of sending a notice of a dead letter whose channel has `on_dead`.

A relay makes dead letters too, and has none of the application's code. So the write holds only the
facts, and a worker turns them into a send.
"""

from handoff_mq.records import stored
from handoff_mq.records.cells import Cell
from handoff_mq.records.chores import Chore
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import from_row
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.records.status import Kind
from handoff_mq.records.subjects import member

KEPT_MS = 30 * 86_400_000
"""For an obituary that no worker takes, and for a declaration that none renews."""


class Obituary(Chore, frozen=True):
    """One death of one handoff."""

    id: str
    channel: str
    key: str
    reason: str
    detail: str
    died_at: int
    subject: str = ""


def declaration(channel: str) -> Cell:
    """By it, a worker tells other processes that the channel has `on_dead`."""
    return Cell.on(stored.ON_DEAD_CELL, channel)


def board(channel: str) -> Queue:
    return Queue.of(Kind.CHORE, stored.OBITUARY_CHORE, channel)


def channel_of_death(put: Put) -> str | None:
    """None unless the write makes a dead letter."""
    queue = Queue.named(put.row.queue)
    is_death = queue.status == "dead" and put.row.token != put.expect
    return queue.channel if is_death else None


def change_for(dead: Row) -> Change:
    record = from_row(dead)
    envelope = record.envelope
    facts = envelope.channel, envelope.key, str(record.reason), record.detail, dead.due_at
    obituary = Obituary(dead.id, *facts, envelope.subject)
    put = obituary.inserted(board(envelope.channel), dead.due_at + KEPT_MS)
    return Change([put], member(envelope.subject, put.row.id))
