"""How far each schedule has got. A guarded write moves it on, so no worker has to lead."""

from collections.abc import Collection
from typing import NamedTuple

import cbor2

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.model import cbor, stored
from handoff_mq.model.arrays import ArrayLayout
from handoff_mq.model.names import derive_id, new_token
from handoff_mq.model.rows import ABSENT, Change, Put, Row
from handoff_mq.model.status import Kind
from handoff_mq.storage import notes
from handoff_mq.storage.repository import Repository

SCHEDULES = notes.board(stored.SCHEDULES_BOARD)

_KEPT_MS = 100 * 365 * 86_400_000
"""Nothing tells a schedule that was removed from one whose workers are away, so none is pruned."""


class Position(NamedTuple):
    """Every instant up to `last` has been sent or passed over."""

    channel: str
    name: str
    cron: str
    last: int
    next: int

    @property
    def id(self) -> str:
        """Another expression or zone has another row, and so has missed nothing."""
        return derive_id("", stored.SCHEDULES_BOARD, self.channel, self.name, self.cron)


_LAYOUT = ArrayLayout(Position, stored.SCHEDULE)


async def read(repository: Repository, first: Position) -> tuple[Position, int]:
    """The stored position and its token. If there is none yet, `first` is stored."""
    while not (rows := await repository.rows([first.id])):
        await move(repository, first, ABSENT)
    return _LAYOUT.read(cbor.loads(rows[0].body)), rows[0].token


async def move(repository: Repository, to: Position, expect: int) -> None:
    body, until = cbor2.dumps(_LAYOUT.write(to)), to.next + _KEPT_MS
    row = Row(to.id, Kind.PROCESS, SCHEDULES.name, until, None, new_token(), body)
    await repository.write(Change([Put(row, expect)]), BRIEF)


async def drop_replaced(repository: Repository, own: Position, crons: Collection[str]) -> None:
    """Deletes the positions that its function has under any expression but these.

    One that is changed back then begins afresh, and does not catch up on what its replacement sent.
    """
    for old in await read_all(repository):
        if (old.channel, old.name) == (own.channel, own.name) and old.cron not in crons:
            for row in await repository.rows([old.id]):
                await repository.write(Change([Put(row, row.token)], erase=row.id), BRIEF)


async def read_all(repository: Repository) -> list[Position]:
    return list(map(_LAYOUT.read, await notes.read(repository, SCHEDULES)))
