"""The chore of waking an execution when its limit has room. Its due time is its rank."""

import zlib
from collections.abc import Iterable

from handoff_mq.records import chores, stored
from handoff_mq.records.chores import Chore
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import Put
from handoff_mq.waits.rules.awaited import Awaited, WaitKind


class Ticket(Chore, frozen=True):
    """Says to wake one execution. The suspension writes it, and the waking removes it."""

    handoff: str
    tokens: int
    tenant: int = 0


def tenant_number(tenant: str) -> int:
    """Stands for a tenant at a limit, where tenants are only told apart."""
    return zlib.crc32(tenant.encode())


def queue_of(limit: str) -> Queue:
    return chores.queue(stored.TICKET_CHORE, limit)


def is_ticket_queue(queue: Queue) -> bool:
    return queue.stage == stored.TICKET_CHORE


def puts_for(envelope: Envelope, waits: Iterable[Awaited]) -> list[Put]:
    """Returns one ticket for each limit, since waking for the first step wakes the others too."""
    firsts = {wait.channel: wait for wait in reversed([*waits]) if wait.kind == WaitKind.LIMIT}
    tenant = tenant_number(envelope.tenant)
    return [
        Ticket(envelope.id, wait.tokens, tenant).inserted(queue_of(limit), wait.rank)
        for limit, wait in firsts.items()
    ]
