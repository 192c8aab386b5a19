"""What keeps handoffs from starting, besides a lack of slots: pauses, order keys and tenants."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from handoff_mq.admin.waiting import moment
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.limits import pauses
from handoff_mq.ordering.lines import ANY_TIME
from handoff_mq.ordering.rules.lines import Line, order_line, tenant_line
from handoff_mq.ordering.rules.order import blocked
from handoff_mq.records.durations import to_datetime
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record
from handoff_mq.records.rows import Row
from handoff_mq.records.status import Place, Refused
from handoff_mq.store.repository import Repository

_MOST_LINES = 10_000


@dataclass(frozen=True)
class Holds:
    """The pauses, lines and heads of lines that explain why some records are waiting."""

    paused: Mapping[str, int]
    _lines: Mapping[str, Line]
    _heads: Mapping[str, Record | None]

    @classmethod
    async def read(cls, repository: Repository, records: Iterable[Record]) -> Self:
        ids = list(set(filter(None, map(_line_of, records))))
        lines = _readable(await repository.rows(ids)) if ids else []
        firsts = [line for line in lines if line.front]
        found = await repository.read_all([line.front[0] for line in firsts]) if firsts else []
        heads = {line.id: head.decisive for line, head in zip(firsts, found, strict=True)}
        return cls(await pauses.read(repository), {line.id: line for line in lines}, heads)

    def head_of(self, record: Record) -> Record | None:
        """The handoff of the same order key that it waits for."""
        return self._heads.get(_line_of(record)) if record.place is Place.FOLLOWING else None

    def held_behind(self, record: Record) -> int:
        """How many handoffs of its order key a dead letter holds up."""
        line = self._lines.get(_line_of(record)) if record.status == "dead" else None
        return line.length - 1 if line and line.front[:1] == [record.envelope.id] else 0

    def of_order(self, record: Record) -> str:
        if (head := self.head_of(record)) is None or head.envelope.id == record.envelope.id:
            return "waiting for a worker or a relay to look at its order key"
        stands = f"a dead letter ({head.reason})" if head.status == "dead" else head.status
        named = f"{head.envelope.key!r} ({head.envelope.id})"
        paused = f"; {head.envelope.channel} is paused" * (head.envelope.channel in self.paused)
        return f"waiting behind {named}, the head of its order key, which is {stands}{paused}"

    def of_pause(self, channel: str) -> str:
        if (since := self.paused.get(channel)) is None:
            return ""
        return f"waiting, as {channel} has been paused since {moment(to_datetime(since))}"

    def of_tenant(self, record: Record, now: int) -> str:
        if record.place is not Place.QUEUED or not (line := self._lines.get(_line_of(record))):
            return ""
        tenant = f"its tenant {record.envelope.tenant!r}, which has {line.length:,} waiting"
        if line.running and line.due_at > now:
            running = f"{len(line.running):,} running, all that per_tenant allows"
            return f"waiting for {tenant} and {running}"
        return f"waiting for a turn of {tenant}"


async def count_blocked(repository: Repository, channel: str, queues: Mapping[Queue, int]) -> int:
    """How many handoffs are in line behind dead letters. Some may have ended in their places."""
    if blocked(channel) not in queues:
        return 0
    rows = await repository.oldest(blocked(channel), _MOST_LINES, ANY_TIME, BRIEF)
    return sum(line.length - 1 for line in _readable(rows))


def _line_of(record: Record) -> str:
    if record.place is Place.QUEUED:
        return tenant_line(record.envelope)
    is_in_order = record.place is Place.FOLLOWING or record.status == "dead"
    return order_line(record.envelope) if record.envelope.order and is_in_order else ""


def _readable(rows: Sequence[Row]) -> list[Line]:
    lines = []
    for row in rows:
        with suppress(Refused):  # the next worker that needs it reports it, and builds it again
            lines.append(Line.from_row(row))
    return lines
