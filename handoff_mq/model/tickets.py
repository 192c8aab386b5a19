"""A suspended execution's place among those that wait for a limit. Its due time is its rank."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.envelope import Envelope
from handoff_mq.model.names import new_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import ABSENT, Put, Row
from handoff_mq.model.status import Kind
from handoff_mq.model.waits import Awaited, WaitKind


class Ticket(NamedTuple):
    """It is written with the suspension, and removed with the waking."""

    handoff: str
    tokens: int
    tenant: int = 0

    @staticmethod
    def from_row(row: Row) -> "Ticket":
        return _LAYOUT.read(cbor.loads(row.body))


_LAYOUT = ArrayLayout(Ticket, stored.TICKET)


def tenant_number(tenant: str) -> int:
    """Stands for a tenant at a limit, where tenants are only told apart."""
    return zlib.crc32(tenant.encode())


def queue_of(limit: str) -> Queue:
    return Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, limit, stored.TICKET_LANE)


def is_ticket_queue(queue: Queue) -> bool:
    return queue.kind is Kind.FOLLOW_UP and queue.lane == stored.TICKET_LANE


def puts_for(envelope: Envelope, waits: Iterable[Awaited]) -> list[Put]:
    """One for each limit, since waking for the first step wakes the others too."""
    firsts = {wait.channel: wait for wait in reversed([*waits]) if wait.kind == WaitKind.LIMIT}
    puts = []
    for limit, wait in firsts.items():
        ticket = Ticket(envelope.id, wait.tokens, tenant_number(envelope.tenant))
        body, queue = cbor2.dumps(_LAYOUT.write(ticket)), queue_of(limit)
        row = Row(new_id(), Kind.FOLLOW_UP, queue.name, wait.rank, None, new_token(), body)
        puts.append(Put(row, ABSENT))
    return puts
