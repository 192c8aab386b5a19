"""Finds handoffs that wait for each other through their order keys, and picks one to give way.

A parent waits for the children that it has asked, and a follower for the head of its line. The last
handler of a cycle to suspend leaves a nudge, so the look that follows it finds the cycle whole.
A head that waits in memory leaves one too, which comes back for as long as it waits.
"""

from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.ordering import lines
from handoff_mq.ordering.rules.lines import Line, order_line
from handoff_mq.records.execution import Execution
from handoff_mq.records.queues import IN_ORDER
from handoff_mq.records.records import Record
from handoff_mq.records.status import ExecutionStatus
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.awaited import WaitKind, wake_time

_LARGEST_READ = 500

_Needs = Sequence[Sequence[str]]
"""For each of a handoff's waits, the ids that it is for. Empty if the handoff can go on anyway."""


class Cycle(NamedTuple):
    """The head that must leave its line, and the text that names the cycle."""

    victim: Execution
    detail: str


async def find(repository: Repository, handoff_id: str) -> Cycle | None:
    """The cycle that keeps this handoff from ever going on, if there is one."""
    records: dict[str, Record] = {}
    needs: dict[str, _Needs] = {}
    unread, seen = {handoff_id}, set[str]()
    while ids := list(islice(unread, _LARGEST_READ)):
        seen.update(ids)
        unread.difference_update(ids)
        found = list(filter(None, (await repository.read_decisive(ids, ENDLESS)).values()))
        in_line = [order_line(one.envelope) for one in found if one.place in IN_ORDER]
        heads = await lines.read(repository, in_line, ENDLESS)
        for record in found:
            if its := _needs(record, heads):
                records[record.envelope.id], needs[record.envelope.id] = record, its
                unread.update(one for wait in its for one in wait if one not in seen)
    # A handoff is stuck if each of its waits is for one that is.
    while free := [i for i, its in needs.items() if any(map(needs.keys().isdisjoint, its))]:
        for one in free:
            del needs[one]
    if handoff_id not in needs:
        return None
    path: dict[str, int] = {}
    while handoff_id not in path:
        path[handoff_id] = len(path)
        handoff_id = next(one for one in needs[handoff_id][0] if one in needs)
    return _broken([records[one] for one in list(path)[path[handoff_id] :]])


def _needs(record: Record, heads: Mapping[str, Line]) -> _Needs:
    if record.place in IN_ORDER:
        line = heads[order_line(record.envelope)]
        is_held = line.front[:1] not in ([], [record.envelope.id])
        return [line.front[:1]] if is_held and not record.envelope.replaces else []
    return awaited_by(record) if isinstance(record, Execution) else []


def awaited_by(execution: Execution) -> _Needs:
    """Empty if it is at work, or will wake by itself and may then give up its waits."""
    waits, is_suspended = execution.waits, execution.queue.is_local(ExecutionStatus.SUSPENDED)
    if not (is_suspended or execution.is_idle) or execution.is_winding_up:
        return []
    if "" in execution.awaited or wake_time(waits) is not None:
        return []
    if any(wait.kind == WaitKind.LIMIT for wait in waits):
        return []
    asks = [wait.child_ids(wait.ended) for wait in waits if wait.kind == WaitKind.ASK]
    return [*asks, *([one] for one in execution.awaited)]


def _broken(ring: list[Record]) -> Cycle | None:
    """The head that was sent last gives way, so that all who find the cycle pick the same one."""
    heads = [at for at in range(len(ring)) if ring[at - 1].place in IN_ORDER]
    at = max(heads, key=lambda at: (ring[at].envelope.sent_at, ring[at].envelope.id), default=0)
    if not (heads and isinstance(victim := ring[at], Execution) and not victim.place):
        return None
    links = [
        f"{'is in line behind' if one.place in IN_ORDER else 'waits for'} {_name(other)}"
        for one, other in pairwise([*ring[at:], *ring[:at], victim])
    ]
    detail = (
        f"a cycle among order keys: {_name(victim)} {', which '.join(links)}. It has left its "
        "line, so that the others can go on. Replay it to finish it from its records"
    )
    return Cycle(victim, detail)


def _name(record: Record) -> str:
    envelope = record.envelope
    return f"{envelope.channel} {envelope.key!r} ({envelope.id})"
