"""Has a channel's tenants take turns. It calls only as much work as this worker has places for.

A tenant's execution that falls due is put in that tenant's line. A turn takes it from there to the
`called` queue, from which it is claimed like any other.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from handoff_mq.concurrency.retries import HANDLER, NONE, LockTimeout, RetryBudget
from handoff_mq.ordering import lines
from handoff_mq.ordering.rules import tenants as turns
from handoff_mq.ordering.rules.lines import Departure, tenant_line
from handoff_mq.records import stored
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import change, is_in_turn, put
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.records.status import Place
from handoff_mq.store import chores
from handoff_mq.store.repository import Repository
from handoff_mq.worker.admission import Admission

_BATCH = 500
_MOST_PER_TURN = 256
_UNLESS_LOCKED = RetryBudget(outage=HANDLER.outage, lock=0.1)


@dataclass(eq=False)
class Dealer:
    """Part of the dispatcher's round. Each line's row guards its writes, against other workers."""

    _repository: Repository
    _admission: Admission

    def __post_init__(self) -> None:
        self.channels: set[str] = set()
        """Those that have had tenants."""
        self._view = self._admission.view
        self._had_last_turn: set[str] = set()
        self._called_at: dict[Queue, int] = {}

    async def deal(self, due: Sequence[Queue]) -> bool:
        """Returns whether there was anything to do."""
        arrived = [q for q in due if q.is_dealt and q.stage != stored.TENANT_CELL]
        for queue in arrived:
            self.channels.add(queue.channel)
            see_to = self._refill if queue.stage == stored.VACANCY_CHORE else self._line_up
            if not await see_to(queue.channel, rows := await self._first(queue, _BATCH)):
                self._view.offer(queue, rows[0].due_at)
        due = self._view.due()
        rotations = [q for q in due if q.stage == stored.TENANT_CELL and self._has_turn(q, due)]
        for queue in rotations:
            self.channels.add(queue.channel)
            await self._call(queue, min(self._admission.places(queue.channel), _MOST_PER_TURN))
        return bool(arrived or rotations)

    def _has_turn(self, rotation: Queue, due: Sequence[Queue]) -> bool:
        """Handoffs with no tenant get every other turn."""
        channel = rotation.channel
        others = [q for q in due if q.channel == channel and not (q.is_dealt or q.holds_suspects)]
        if not self._admission.places(channel) or any(queue.place for queue in others):
            return False
        if others and channel in self._had_last_turn:
            self._had_last_turn.remove(channel)
            return False
        self._had_last_turn.add(channel)
        return True

    async def _first(self, queue: Queue, most: int) -> list[Row]:
        self._view.take(queue)
        rows = await self._repository.oldest(queue, most, self._repository.clock.now(), NONE)
        if rows and len(rows) == most:
            self._view.offer(queue, rows[-1].due_at)
        return rows

    async def _line_up(self, channel: str, rows: Sequence[Row]) -> bool:
        arrived = defaultdict(list)
        for record in await self._repository.decode(rows):
            arrived[tenant_line(record.envelope)].append(record)
        found = await lines.read(self._repository, arrived, NONE)
        now, changes = self._repository.clock.now(), []
        for line_id, records in arrived.items():
            line, puts = found[line_id], list[Put]()
            due_at = line.due_at if line.length else now - turns.LONGEST_LEAD_MS
            for record in records:
                line.append(record.envelope.id)
                puts += change(record, record.placed(Place.QUEUED, record.due_at)).puts
            changes.append(line.change(turns.rotation(channel), due_at, puts))
        return await self._write(changes)

    async def _refill(self, channel: str, vacancies: Sequence[Row]) -> bool:
        """The write also fails any worker that saw the work still running, and would wait on."""
        departures = await chores.read(self._repository, Departure, vacancies)
        ids = {departure.line for departure in departures.values()}
        found = await lines.read(self._repository, ids, NONE)
        rotation, now = turns.rotation(channel), self._repository.clock.now()
        stored_lines = [line for line in found.values() if line.token]
        if is_done := await self._write(
            [line.change(rotation, min(line.due_at, now)) for line in stored_lines]
        ):
            await chores.finish(self._repository, departures)
        return is_done

    async def _call(self, rotation: Queue, places: int) -> None:
        repository, cap = self._repository, self._admission.runners[rotation.channel].per_tenant
        tenants = await lines.decode(repository, await self._first(rotation, places))
        running = await self._executions([i for line in tenants for i in line.running])
        for line in tenants:
            line.running = [i for i in line.running if i in running and is_in_turn(running[i])]
        shares = dict(zip(tenants, turns.shares(tenants, places, cap), strict=True))
        stale = await lines.fill(repository, shares)
        found = await self._executions([i for line, n in shares.items() for i in line.front[:n]])
        now, changes = repository.clock.now(), []
        leads = turns.leads(shares, now - self._called_at.get(rotation, 0))
        self._called_at[rotation] = now
        for line in shares.keys() - stale:
            called, line.front = line.front[: shares[line]], line.front[shares[line] :]
            puts = []
            for old in filter(None, map(found.get, dict.fromkeys(called))):
                if old.place is Place.QUEUED:  # and has not expired or been cancelled in line
                    new = old.placed(Place.CALLED, old.due_at).changed(is_counted=bool(cap))
                    puts.append(put(old, new))
                    line.running += [old.envelope.id] * bool(cap)
            due_at = turns.next_turn(line, cap, now, leads[line])
            changes.append(line.change(rotation, due_at, puts))
        if not await self._write(changes) or stale:
            self._view.offer(rotation, now)

    async def _executions(self, ids: list[str]) -> dict[str, Execution]:
        found = await self._repository.read_all(ids, NONE) if ids else []
        return {r.consumer.envelope.id: r.consumer for r in found if r.consumer}

    async def _write(self, changes: Sequence[Change]) -> bool:
        try:
            return all(await self._repository.write_all(changes, _UNLESS_LOCKED))
        except LockTimeout:  # an open transaction is cancelling one of them
            return False
