"""How far each schedule has got. A guarded write moves it on, so no worker has to lead."""

from collections.abc import Collection
from typing import NamedTuple

from handoff_mq.model import cbor, stored
from handoff_mq.model.cells import FOR_GOOD_MS, Cell, board
from handoff_mq.model.rows import ABSENT, Change
from handoff_mq.storage import cells, notes
from handoff_mq.storage.repository import Repository

SCHEDULES = board(stored.SCHEDULES_BOARD)


class Position(NamedTuple):
    """Every instant up to `last` has been sent or passed over."""

    channel: str
    name: str
    cron: str
    last: int
    next: int

    @property
    def cell(self) -> Cell:
        """Another expression or zone has another, and so has missed nothing."""
        return Cell.on(stored.SCHEDULES_BOARD, self.channel, self.name, self.cron)


async def read(repository: Repository, first: Position) -> tuple[Position, int]:
    """The stored position and its token. If there is none yet, `first` is stored."""
    while not (rows := await repository.rows([first.cell.id])):
        await move(repository, first, ABSENT)
    return Position(*cbor.loads(rows[0].body)), rows[0].token


async def move(repository: Repository, to: Position, expect: int) -> None:
    """Nothing tells a removed schedule from one whose workers are away, so none is pruned."""
    await repository.write(Change([to.cell.put(to, to.next + FOR_GOOD_MS, expect)]))


async def drop_replaced(repository: Repository, own: Position, crons: Collection[str]) -> None:
    """Deletes the positions that its function has under any expression but these.

    One that is changed back then begins afresh, and does not catch up on what its replacement sent.
    """
    for old in await read_all(repository):
        if (old.channel, old.name) == (own.channel, own.name) and old.cron not in crons:
            await cells.update(repository, old.cell, lambda _: None, empty=None)


async def read_all(repository: Repository) -> list[Position]:
    return [Position(*fields) for fields in await notes.read(repository, SCHEDULES)]
