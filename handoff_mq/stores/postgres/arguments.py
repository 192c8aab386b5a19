"""Changes as the parallel arrays that the write function takes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from handoff_mq.model.rows import Change

_PARTS_PER_SLICE = 256


def write_arguments(changes: Sequence[Change], lock_wait: str | None) -> list[Any]:
    puts, erasures = [], []
    parts: list[tuple[int, str, str, bytes | None]] = []
    for number, change in enumerate(changes):
        puts += [(number, *row, expect) for row, expect in change.puts]
        parts += [(number, *key, data) for key, data in change.parts.items()]
        parts += [(number, *key, None) for key in change.drops]
        if change.erase:
            erasures.append((number, change.erase))
    return [*_columns(puts, 9), *_columns(parts, 4), *_columns(erasures, 2), lock_wait]


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)] or [[] for _ in range(width)]


def rounds(changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
    """Runs of changes that share no handoff, since one statement cannot write a row twice."""
    start, seen = 0, set[str]()
    for index, change in enumerate(changes):
        ids = {put.row.id for put in change.puts}
        if not seen.isdisjoint(ids):
            yield changes[start:index]
            start, seen = index, set()
        seen |= ids
    yield changes[start:]


def slices(change: Change) -> Iterator[Change]:
    """A change's parts, a few at a time and with no guard."""
    parts = iter(change.parts.items())
    while some := dict(islice(parts, _PARTS_PER_SLICE)):
        yield Change([], some)
