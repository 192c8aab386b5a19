"""A handoff's relatives: what caused it, and what it caused."""

import asyncio
from dataclasses import replace

from handoff_mq.admin.summaries import Summary
from handoff_mq.records.records import CHILD, Record
from handoff_mq.store.repository import Repository

MOST = 200
"""How many ancestors a chain shows, and how many descendants."""
_AT_ONCE = 16


async def children(repository: Repository, handoff_id: str) -> list[Record]:
    """A handoff's children that have not been pruned, in the order of sending."""
    names = await repository.part_names(handoff_id, CHILD)
    found = await repository.read_all([name.removeprefix(CHILD) for name in names])
    records = [records.decisive for records in found if records.decisive]
    return sorted(records, key=lambda record: record.envelope.sent_at)


async def descendants(repository: Repository, handoff_id: str) -> dict[str, Record]:
    """All of a handoff's descendants, by id."""
    found: dict[str, Record] = {}
    left = [handoff_id]
    while left:
        some, left = left[:_AT_ONCE], left[_AT_ONCE:]
        for siblings in await asyncio.gather(*(children(repository, one) for one in some)):
            for child in siblings:
                if (child_id := child.envelope.id) not in found and child_id != handoff_id:
                    found[child_id] = child
                    left.append(child_id)
    return found


async def chain(repository: Repository, handoff_id: str) -> list[Summary]:
    """Its ancestors, itself and its descendants, as a tree read from the top."""
    ancestry: dict[str, Record] = {}
    wanted: str | None = handoff_id
    while wanted and wanted not in ancestry and len(ancestry) < MOST:
        if (record := (await repository.read(wanted)).decisive) is None:
            break
        ancestry[wanted], wanted = record, record.envelope.parent
    tree = {i: Summary.of(r, depth) for depth, (i, r) in enumerate(reversed(ancestry.items()))}

    async def descend(parent: Summary) -> None:
        for child in await children(repository, parent.id):
            if child.envelope.id in tree:
                continue
            if len(tree) - len(ancestry) >= MOST:
                tree[parent.id] = replace(parent, hides_children=True)
                return
            summary = tree[child.envelope.id] = Summary.of(child, parent.depth + 1)
            await descend(summary)

    if tree:
        await descend(tree[handoff_id])
    return list(tree.values())
