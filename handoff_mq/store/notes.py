"""Cells that are written without being read, such as a heartbeat. The latest writer wins."""

from typing import Any, NamedTuple

from handoff_mq.concurrency.retries import BRIEF, NONE, RetryBudget
from handoff_mq.records import cbor
from handoff_mq.records.cells import Cell
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import ABSENT, Change, Put
from handoff_mq.store.repository import Repository

_MOST = 5000
_TOKEN = 1
"""It never changes, so every guard holds."""


class Note(NamedTuple):
    """What to put in a cell, and for how long."""

    cell: Cell
    content: object
    for_ms: int
    """A note for no time at all takes down the one that is there."""


async def post(repository: Repository, *notes: Note) -> None:
    now = await repository.now(NONE)

    def write(note: Note, expect: int) -> Change:
        row = note.cell.put(note.content, now + note.for_ms, expect).row._replace(token=_TOKEN)
        return Change([Put(row, expect)], erase=None if note.for_ms else row.id)

    applied = await repository.write_all([write(note, _TOKEN) for note in notes], NONE)
    new = [note for note, done in zip(notes, applied, strict=True) if note.for_ms and not done]
    await repository.write_all([write(note, ABSENT) for note in new], NONE)


async def read(repository: Repository, queue: Queue, budget: RetryBudget = BRIEF) -> list[Any]:
    rows = await repository.newest(queue, _MOST, budget)
    now = await repository.now(budget)
    return [cbor.loads(row.body) for row in rows if row.due_at > now]
