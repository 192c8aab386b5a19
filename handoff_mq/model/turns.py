"""How a channel's tenants take turns. Their lines are in one queue, the longest unserved first."""

from collections.abc import Sequence

from handoff_mq.model import stored
from handoff_mq.model.lines import Line
from handoff_mq.model.queues import Queue
from handoff_mq.model.status import Kind

_CHECK_MS = 10_000
"""For a line that waits for a vacancy, since a process of the first release leaves none."""


def rotation(channel: str) -> Queue:
    return Queue.of(Kind.FOLLOW_UP, stored.FOLLOW_UP_STATUS, channel, stored.TENANT_LANE)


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


def next_turn(line: Line, cap: int | None, now: int, *, had_most: bool) -> int:
    """Of the tenants that were served together, those that got the most go last."""
    return now - (not had_most) if room(line, cap) else now + _CHECK_MS
