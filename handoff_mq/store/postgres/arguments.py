"""Changes as the parallel arrays that the write function takes."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from handoff_mq.records.rows import ABSENT, Change

_PARTS_PER_SLICE = 256
_BYTES_AT = (7, 12)
"""The write function's arguments that hold bodies and parts."""
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def write_arguments(changes: Sequence[Change], lock_wait: str | None) -> list[Any]:
    """The arguments of the write function, which can apply any change."""
    puts, erasures = [], []
    parts: list[tuple[int, str, str, bytes | None]] = []
    for number, change in enumerate(changes):
        puts += [(number, *row, expect) for row, expect in change.puts]
        parts += [(number, *key, data) for key, data in change.parts.items()]
        parts += [(number, *key, None) for key in change.drops]
        if change.erase:
            erasures.append((number, change.erase))
    columns = *_columns(puts, 9), *_columns(parts, 4), *_columns(erasures, 2)
    return [*(c if at in _BYTES_AT else array(c) for at, c in enumerate(columns)), lock_wait]


def array(values: Sequence[str | int | None]) -> str:
    """An array as PostgreSQL spells it. asyncpg would ask of each element whether it is a list."""
    return f"{{{_to_json(values)[1:-1]}}}"


def plain_arguments(changes: Sequence[Change]) -> list[Any] | None:
    """The arguments of `write_plain`, or None if a change does not fit that statement.

    A change fits if its first row, the lead, is its only guard, and it otherwise only adds rows and
    parts.
    """
    if [change for change in changes if change.drops or change.erase or not change.puts]:
        return None
    if [put for change in changes for put in change.puts[1:] if put.expect != ABSENT]:
        return None
    # Two batches that lock their rows in the same order cannot deadlock.
    leads = sorted([(c.puts[0].row.id, c.puts[0].expect, *c.puts[0].row[1:]) for c in changes])
    added = [(c.puts[0].row.id, *put.row) for c in changes for put in c.puts[1:]]
    parts = [(c.puts[0].row.id, *key, c.parts[key]) for c in changes for key in c.parts]
    return [*_with_bytes(leads, 8), *_with_bytes(added, 8), *_with_bytes(parts, 4)]


def _with_bytes(rows: Sequence[Sequence[Any]], width: int) -> list[Any]:
    """An array for each column but the last. Its bytes are joined, with their starts and sizes."""
    if not rows:
        return ["{}"] * (width + 1) + [b""]
    *columns, values = zip(*rows, strict=True)
    sizes = list(map(len, values))
    starts = list(accumulate(sizes[:-1], initial=1))
    return [*map(array, [*columns, starts, sizes]), b"".join(values)]


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)] or [[] for _ in range(width)]


def runs(changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
    """Runs of changes that share no handoff, since one statement cannot write a row twice."""
    owners = {(put.row.id, at) for at, change in enumerate(changes) for put in change.puts}
    if len(dict(owners)) == len(owners):  # as nearly always
        yield changes
        return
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
