"""Gives a handler that has waited in memory its place under `per_tenant` again.

It goes to the end of those that its tenant's line lists as running, so nothing new starts before
it. It may go on when fewer than the cap are at work ahead of it.
"""

import asyncio

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.ordering import lines
from handoff_mq.ordering.rules import tenants
from handoff_mq.ordering.rules.lines import tenant_line
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import is_in_turn
from handoff_mq.store.leases import Lease

_OVERBOOK_MS = 30_000
"""After so long the next in line goes on anyway. Those ahead may need a lock that it holds."""


async def take_back(lease: Lease[Execution], cap: int) -> None:
    repository, envelope = lease.repository(), lease.record.envelope
    line_id, pauses = tenant_line(envelope), poll_pauses()
    while True:
        line = (await lines.read(repository, [line_id], HANDLER))[line_id]
        ahead = [one for one in line.running if one != envelope.id]
        line.running = [*ahead, envelope.id]
        if await repository.write(line.change(tenants.rotation(envelope.channel), line.due_at)):
            break
    next_since = ticks()
    while len(ahead) >= cap and lease.is_open and not lease.record.is_winding_up:
        line = (await lines.read(repository, [line_id], HANDLER))[line_id]
        place = line.running.index(envelope.id) if envelope.id in line.running else 0
        found = await repository.read_all(line.running[:place], HANDLER) if place else []
        ahead = [r.consumer.envelope.id for r in found if r.consumer and is_in_turn(r.consumer)]
        if len(ahead) > cap:
            next_since = ticks()
        if len(ahead) < cap or ticks() - next_since > _OVERBOOK_MS:
            return
        await asyncio.sleep(next(pauses))
