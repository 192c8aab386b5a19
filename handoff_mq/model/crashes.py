"""Stops work that keeps killing its worker. The first lapses may be a neighbour's doing."""

from handoff_mq.model.rows import Queue

_LAPSES_BEFORE_ALONE = 2
_CRASHES_ALONE = 3
_ALONE = "-alone"

CRASH_LOOP_DETAIL = f"its worker died {_CRASHES_ALONE} times while running nothing else"


def is_crash_loop(lapses: int) -> bool:
    return lapses >= _LAPSES_BEFORE_ALONE + _CRASHES_ALONE


def lane(version: int, lapses: int) -> str:
    return f"v{version}{_ALONE if lapses >= _LAPSES_BEFORE_ALONE else ''}"


def lane_version(queue: Queue) -> int:
    """The schema version that a worker must know to take from the queue."""
    return int(queue.lane.removeprefix("v").removesuffix(_ALONE))


def runs_alone(queue: Queue) -> bool:
    return queue.lane.endswith(_ALONE)
