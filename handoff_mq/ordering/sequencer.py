"""Keeps the lines of order keys: puts new sends in them, and lets each new head go on."""

import asyncio
from collections.abc import Collection, Sequence

from handoff_mq.concurrency.retries import ENDLESS, HANDLER, LockTimeout, RetryBudget
from handoff_mq.ordering import lines
from handoff_mq.ordering.lines import Known, find_heads, learn
from handoff_mq.ordering.rules.lines import DEPARTURES, Departure, order_line
from handoff_mq.ordering.rules.order import Advance, has_left, holds_lines
from handoff_mq.outbox.access import Direct
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import has_ended
from handoff_mq.records.rows import Change, Row
from handoff_mq.records.status import Place
from handoff_mq.store import chores
from handoff_mq.store.chores import Again, Duty
from handoff_mq.store.repository import Repository
from handoff_mq.waits import cancels

_BATCH = 500
_MOST_JOINERS = 2000
"""The more join at once, the more of them share a write of their line."""
_YIELD_MS = 50
"""The pause after losing a race for a line, so that the winner goes on alone for a while."""
_UNLESS_LOCKED = RetryBudget(outage=HANDLER.outage, lock=0.1)
_REPLACED = "a newer handoff of its order key has replaced it"


def _has_work(queue: Queue, is_due: bool) -> bool:
    """A joiner's due time only says where it stands, and may lie ahead of the clock."""
    if holds_lines(queue):
        return is_due
    return queue.place is Place.JOINING or queue == DEPARTURES


class Sequencer:
    """Does the departures. The same round puts new sends in line, and checks lines that are due."""

    def __init__(self, repository: Repository, has_transit: bool) -> None:
        self.duty = Duty(_has_work, self._round)
        self._has_transit = has_transit
        self._repository = repository

    async def _round(self, queues: Sequence[Queue]) -> Again:
        repository, full = self._repository, dict[Queue, int]()
        joining = await self._first_rows([q for q in queues if q.place], _MOST_JOINERS, full)
        checked = await self._first_rows(list(filter(holds_lines, queues)), _BATCH, full)
        left = await self._first_rows([q for q in queues if q == DEPARTURES], _BATCH, full)
        joiners = [(order_line(r.envelope), r) for r in await repository.decode(joining)]
        departures = await chores.read(repository, Departure, left)
        # In the order of arrival, so that rows which will run together are stored together.
        ids = [line for line, _ in joiners] + [one.line for one in departures.values()]
        spent = {row.id: one.line for row, one in departures.items()}
        async with repository.moving_lines:
            found = await lines.read(repository, ids + [row.id for row in checked], ENDLESS)
            now, is_for_this_store = await repository.now(ENDLESS), not self._has_transit
            advances = {i: Advance(line, now, is_for_this_store) for i, line in found.items()}
            for row in checked:
                advances[row.id].needs_look = True
            for line_id, record in joiners:
                advances[line_id].join(record)
            known: Known = {record.envelope.id: record for _, record in joiners}
            await self._take_leave(departures.values(), advances, known)
            unsettled = await find_heads(repository, advances.values(), known)
            settled = [advance for advance in advances.values() if advance.line.id not in unsettled]
            unsettled |= await self._write(settled, spent)
        await self._replace([a for a in advances.values() if a.line.id not in unsettled])
        await chores.finish(
            repository, [r for r in left if r.id in spent and spent[r.id] not in unsettled]
        )
        return dict.fromkeys(queues, repository.clock.now() + _YIELD_MS) if unsettled else full

    async def _first_rows(
        self, queues: Sequence[Queue], most: int, full: dict[Queue, int]
    ) -> list[Row]:
        """A queue that may have more is added to `full`."""
        repository, found = self._repository, []
        for queue in queues:
            due_by = repository.clock.now() if holds_lines(queue) else lines.ANY_TIME
            found += (rows := await repository.oldest(queue, most, due_by, ENDLESS))
            if len(rows) == most:
                full[queue] = 0
        return found

    async def _take_leave(
        self, departures: Collection[Departure], advances: dict[str, Advance], known: Known
    ) -> None:
        await learn(self._repository, [d.handoff for d in departures if not d.is_final], known)
        for one in departures:
            advances[one.line].needs_look = True
            if one.is_final or has_left(known[one.handoff], one.line):
                advances[one.line].leave(one.handoff)

    async def _write(self, advances: Sequence[Advance], spent: dict[str, str]) -> set[str]:
        """Returns the lines that may not have been written.

        `spent` has the line of each departure. A write erases one of them if it can.
        """
        changes = {a.line.id: change for a in advances if (change := a.change())}
        for departure, line_id in list(spent.items()):
            if (change := changes.get(line_id)) and not change.erase:
                changes[line_id] = Change(change.puts, change.parts, change.drops, departure)
                del spent[departure]
        try:
            applied = await self._repository.write_all(list(changes.values()), _UNLESS_LOCKED)
        except LockTimeout:  # an open transaction is cancelling one of them
            return set(changes)
        return {line_id for line_id, done in zip(changes, applied, strict=True) if not done}

    async def _replace(self, advances: Sequence[Advance]) -> None:
        """Cancels the replaced ones at each front. Their departures bring us back for the rest."""
        marked = [a.line for a in advances if a.line.replaced and a.needs_look]
        ids = [handoff_id for line in marked for handoff_id in line.front[: line.replaced]]
        known: Known = {}
        await learn(self._repository, ids, known)
        access = Direct(self._repository, ENDLESS)
        await asyncio.gather(
            *(
                cancels.cancel(access, record.envelope, _REPLACED, chain=False)
                for record in known.values()
                if record and not has_ended(record)
            )
        )
