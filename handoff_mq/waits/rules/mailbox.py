"""A handoff's mailbox: the cell that guards its signals, whatever its records are doing.

A signal's value is a part of the handoff, and so is the mark that a timeout came first. Each is
written only together with the mailbox, so of any two that race, one fails and reads again. The row
has the handoff's own id, and is therefore read and erased with its records.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from handoff_mq.records import cbor, stored
from handoff_mq.records.cells import Cell
from handoff_mq.records.envelope import NOTHING
from handoff_mq.records.names import derive_id
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import ABSENT, PartKey, Put, Row
from handoff_mq.records.status import Kind, Reason, Refused

MAILBOXES = Queue.of(Kind.CELL, stored.MAILBOX_CELL)


class Mailbox(NamedTuple):
    """A handoff has none until it is signalled, times out, or is cancelled with its chain."""

    token: int = ABSENT
    unanswered: Mapping[str, int] = NOTHING
    """The names and tokens of the signals that another service may have to decide on."""
    cancel: Sequence[Any] = ()
    """The reason and `chain` of a cancel that another service has yet to answer."""
    has_cancel_won: bool = False
    """That service's answer."""
    stops_chain: bool = False

    @classmethod
    def from_row(cls, row: Row) -> "Mailbox":
        """Raises `Refused` if it is damaged."""
        if type(body := cbor.loads(row.body)) is not dict:
            raise Refused(Reason.UNDECODABLE, "the handoff's mailbox is damaged")
        known = {name: body[key] for key, name in stored.MAILBOX.items() if key in body}
        return cls(row.token, **known)

    def put(self, handoff_id: str, now: int, **changes: Any) -> Put:
        """Replaces the mailbox as it was read."""
        new = self._replace(**changes)
        body = {key: value for key, name in stored.MAILBOX.items() if (value := getattr(new, name))}
        return Cell(MAILBOXES, handoff_id).put(body, now, self.token)


class Signal(NamedTuple):
    """What is stored under one signal's name: a value, or the mark of a timeout."""

    name: str
    token: int
    """Random, so that a signaller whose reply was lost can recognise its own."""
    at: int
    data: bytes | None
    """None if the timeout won."""
    is_json: bool = False
    """An operator typed it, and the waiting type says what it stands for."""
    answers: str = ""
    """The stamp of the only wait that it may answer, if its giver was shown one."""


def signal_key(handoff_id: str, name: str) -> PartKey:
    return handoff_id, stored.SIGNAL_PART + derive_id("", name)


def stop_key(handoff_id: str) -> PartKey:
    """The empty part that keeps the handoff's children from starting, whenever they are sent."""
    return handoff_id, stored.STOP_PART
