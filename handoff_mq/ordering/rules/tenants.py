"""How a channel's tenants take turns. Their lines are in one queue, the longest unserved first."""

from collections.abc import Mapping, Sequence

from handoff_mq.ordering.rules.lines import Line
from handoff_mq.records import stored
from handoff_mq.records.queues import Queue
from handoff_mq.records.status import Kind

_CHECK_MS = 10_000
"""For a line that waits for a vacancy, since a record that is found damaged leaves none."""
LONGEST_LEAD_MS = 7
"""The furthest that a line is put ahead of the time of its turn. A new line starts with that."""


def rotation(channel: str) -> Queue:
    return Queue.of(Kind.CELL, stored.TENANT_CELL, channel)


def room(line: Line, cap: int | None) -> int:
    """How many more of the tenant's handoffs could start."""
    return line.length if cap is None else min(line.length, max(cap - len(line.running), 0))


def shares(lines: Sequence[Line], places: int, cap: int | None) -> list[int]:
    """Deals the places out one by one, round after round."""
    rooms, dealt = [room(line, cap) for line in lines], [0] * len(lines)
    while places and (wanting := [at for at, most in enumerate(rooms) if dealt[at] < most]):
        for at in wanting[:places]:
            dealt[at] += 1
        places -= len(wanting[:places])
    return dealt


def leads(dealt: Mapping[Line, int], ms_since_last_turn: int) -> dict[Line, int]:
    """How many ms each of the lines that were served together is put ahead of the last of them.

    Those that got the most go last, and the others keep their order. A store orders equal times by
    id, which would favour the same tenants in every round.
    """
    longest = min(max(ms_since_last_turn - 1, 1), LONGEST_LEAD_MS)
    standings = {line: (share, line.due_at) for line, share in dealt.items()}
    last_first = sorted(set(standings.values()), reverse=True)[:longest]
    by_standing = {standing: lead for lead, standing in enumerate(last_first)}
    return {line: by_standing.get(standing, longest) for line, standing in standings.items()}


def next_turn(line: Line, cap: int | None, now: int, lead: int) -> int:
    return now - lead if room(line, cap) else now + _CHECK_MS
