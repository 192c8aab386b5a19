"""Finds the new head of an order key's line, and lets it go on in the write that ends the last."""

from collections.abc import Collection, Mapping, Sequence

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.model.departures import DEPARTURES
from handoff_mq.model.execution import Execution
from handoff_mq.model.lines import PAGE, order_line
from handoff_mq.model.order import Advance
from handoff_mq.model.records import Record
from handoff_mq.model.rows import Change
from handoff_mq.storage import lines
from handoff_mq.storage.repository import Repository

Known = dict[str, Record | None]
"""The decisive record of each handoff that has been read."""


async def learn(repository: Repository, ids: Sequence[str], known: Known) -> None:
    if unread := [handoff_id for handoff_id in ids if handoff_id not in known]:
        known.update(await repository.read_decisive(unread, ENDLESS))


async def find_heads(
    repository: Repository, advances: Collection[Advance], known: Known
) -> set[str]:
    """Returns the lines that have changed since they were read."""
    looking, stale, count = [a for a in advances if a.needs_look], set[str](), 1
    while looking := [advance for advance in looking if not advance.find_head(known)]:
        wanted = {a.line: count for a in looking if len(a.line.front) < count}
        stale |= {line.id for line in await lines.fill(repository, wanted)}
        looking = [advance for advance in looking if advance.line.id not in stale]
        await learn(repository, [i for a in looking for i in a.line.front[:count]], known)
        count = min(4 * count, 16 * PAGE)
    return stale


async def move_on(
    repository: Repository, changes: list[Change], completed: Mapping[int, Execution]
) -> None:
    """Has each of these completions, by its index, move its line on in place of a departure.

    That saves a write. If the line has changed by then, the completion is written again without.
    """
    ids = {order_line(execution.envelope): at for at, execution in completed.items()}
    advances = {}
    for line_id, line in (await lines.read(repository, ids, ENDLESS)).items():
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
