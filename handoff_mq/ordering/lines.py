"""Reads lines from the store, finds their heads, and builds a damaged line again from its records.

When a head completes, the same write lets the next in its line go on.
"""

import logging
from collections.abc import Collection, Mapping, Sequence

from handoff_mq.concurrency.retries import ENDLESS, RetryBudget
from handoff_mq.ordering.rules.lines import DEPARTURES, PAGE, Line, order_line, tenant_line
from handoff_mq.ordering.rules.order import Advance, has_left
from handoff_mq.records import stored
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import IN_ORDER, Phase, Queue
from handoff_mq.records.records import RECORD_KINDS, Record
from handoff_mq.records.rows import Change, Row
from handoff_mq.records.status import Kind, Place, Refused
from handoff_mq.store.repository import Repository

log = logging.getLogger("handoff_mq")

ANY_TIME = 2**53
_SCAN = 2000


async def read(
    repository: Repository, ids: Collection[str], budget: RetryBudget
) -> dict[str, Line]:
    """Each line once, in the order of `ids`. One that has no row is empty."""
    ids = list(dict.fromkeys(ids))
    rows = await repository.rows(ids, budget) if ids else []
    found = {line.id: line for line in await decode(repository, rows)}
    return {line_id: found.get(line_id) or Line(line_id) for line_id in ids}


async def decode(repository: Repository, rows: Sequence[Row]) -> list[Line]:
    lines = []
    for row in rows:
        try:
            lines.append(Line.from_row(row))
        except Refused as damage:
            lines.append(await _rebuilt(repository, row, damage))
    return lines


async def fill(repository: Repository, wanted: Mapping[Line, int]) -> set[Line]:
    """Loads pages until each line has so many ids at its front. Returns those that have changed."""
    stale: set[Line] = set()
    while keys := [
        (line, key) for line, count in wanted.items() if line not in stale
        for key in line.pages_for(count)
    ]:  # fmt: skip
        pages = await repository.load([key for _, key in keys], 0, ENDLESS)
        for (line, _), data in zip(keys, pages, strict=True):
            try:
                if line not in stale:
                    line.add_page(data)
            except Refused as damage:
                stale.add(line)
                for row in await repository.rows([line.id], ENDLESS):
                    if row.token == line.token:  # or else another process has taken up the page
                        await _rebuilt(repository, row, damage)
    return stale


async def _rebuilt(repository: Repository, row: Row, damage: Refused) -> Line:
    """Builds a line again from all unfinished work. Only the times of sending can order it."""
    log.error("the line %s is damaged, and is built again: %s", row.id, damage.detail)
    queue, (now, heads, _) = Queue.named(row.queue), await repository.survey("", ENDLESS)
    members: list[Record] = []
    for source in heads:
        if source.kind in RECORD_KINDS and source.phase != Phase.DONE:
            async for rows in repository.pages(source, _SCAN, ANY_TIME, ENDLESS):
                members += [r for r in await repository.decode(rows) if _is_in(r, row.id, queue)]
    line = Line(row.id, row.token)
    for record in sorted(members, key=lambda one: (one.place in IN_ORDER, one.envelope.sent_at)):
        line.append(record.envelope.id)
    await repository.write(line.change(queue, now), ENDLESS)
    return (await read(repository, [row.id], ENDLESS))[row.id]


def _is_in(record: Record, line_id: str, queue: Queue) -> bool:
    if queue.stage == stored.TENANT_CELL:
        return record.place is Place.QUEUED and tenant_line(record.envelope) == line_id
    is_ours = record.kind is not Kind.PUBLISHER and order_line(record.envelope) == line_id
    return is_ours and record.place is not Place.JOINING and not has_left(record, line_id)


Known = dict[str, Record | None]
"""The decisive record of each handoff that has been read."""


async def learn(repository: Repository, ids: Sequence[str], known: Known) -> None:
    if unread := [handoff_id for handoff_id in ids if handoff_id not in known]:
        known.update(await repository.read_decisive(unread, ENDLESS))


async def find_heads(
    repository: Repository, advances: Collection[Advance], known: Known
) -> set[str]:
    """Gives each advance its line's head. Returns the lines that changed since they were read."""
    looking, stale, count = [a for a in advances if a.needs_look], set[str](), 1
    while looking := [advance for advance in looking if not advance.find_head(known)]:
        wanted = {a.line: count for a in looking if len(a.line.front) < count}
        stale |= {line.id for line in await fill(repository, wanted)}
        looking = [advance for advance in looking if advance.line.id not in stale]
        await learn(repository, [i for a in looking for i in a.line.front[:count]], known)
        count = min(4 * count, 16 * PAGE)
    return stale


async def move_on(
    repository: Repository, changes: list[Change], completed: Mapping[int, Execution]
) -> None:
    """Has each of these completions, by its index, move its line on in place of a departure.

    That saves a write. If the line has changed by then, the completion fails, and its retry
    leaves the departure.
    """
    ids = {order_line(execution.envelope): at for at, execution in completed.items()}
    advances = {}
    for line_id, line in (await read(repository, ids, ENDLESS)).items():
        execution = completed[ids[line_id]]
        if line.front[:1] == [execution.envelope.id] and not line.replaced:
            advances[line_id] = Advance(line, execution.due_at)
            advances[line_id].leave(execution.envelope.id)
    for line_id in advances.keys() - await find_heads(repository, advances.values(), {}):
        own, its = changes[ids[line_id]], advances[line_id].change()
        assert its is not None
        puts = [put for put in own.puts if put.row.queue != DEPARTURES.name]
        parts = {**own.parts, **its.parts} if its.parts else own.parts
        changes[ids[line_id]] = Change((*puts, *its.puts), parts, its.drops, its.erase)
