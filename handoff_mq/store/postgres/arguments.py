"""Changes as the parallel arrays that the write function takes."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, count, islice
from operator import itemgetter
from typing import Any

import msgspec

from handoff_mq.records.rows import ABSENT, Change
from handoff_mq.store.sources import named_queries

_PARTS_PER_SLICE = 256
_BYTES_AT = (7, 12)
"""The write function's arguments that hold bodies and parts."""
_to_json = msgspec.json.Encoder(enc_hook=str.__str__).encode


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
    return f"{{{_to_json(values).decode()[1:-1]}}}"


def plain_write(changes: Sequence[Change], namespace: str) -> list[Any] | None:
    """One statement and its arguments, or None if a change needs the write function.

    A change fits if its first row, the lead, is its only guard, and it otherwise only adds rows and
    parts.
    """
    if not changes:  # it asks whether the store would take a write
        return [_plain_statement(namespace, ("inserted",)), b"", *[array([])] * 8]
    inserted: list[Sequence[Any]] = []
    updated: list[Sequence[Any]] = []
    added: list[Sequence[Any]] = []
    parts: list[Sequence[Any]] = []
    for puts, its_parts, drops, erase in changes:
        if drops or erase or not puts:
            return None
        lead, expect = puts[0]
        if expect == ABSENT:
            inserted.append(lead)
        else:
            updated.append((expect, *lead))
        for row, expect in puts[1:]:
            if expect != ABSENT:
                return None
            added.append((lead.id, *row))
        for key, data in its_parts.items():
            parts.append((lead.id, *key, data))
    # Two batches that lock their rows in the same order cannot deadlock.
    inserted.sort(key=itemgetter(0))
    updated.sort(key=itemgetter(1))
    clauses = {"inserted": inserted, "updated": updated, "added": added, "parts": parts}
    needed = tuple(name for name in clauses if clauses[name])
    arguments = [one for name in needed for one in _with_bytes(clauses[name])]
    return [_plain_statement(namespace, needed), *arguments]


@cache
def _plain_statement(namespace: str, needed: tuple[str, ...]) -> str:
    """PostgreSQL sets up each clause at every run, which costs more than a few rows do."""
    sql, numbers = named_queries("postgres", namespace), count(1)
    leads = [name for name in needed if name in ("inserted", "updated")]
    clauses = [sql[f"plain_{name}"] for name in needed]
    clauses.insert(len(leads), f"held AS (TABLE {' UNION ALL TABLE '.join(leads)})")
    statement = "WITH\n{}\n{}".format(",\n".join(clauses), sql["plain_result"])
    return re.sub(r"\$(?=::)", lambda _: f"${next(numbers)}", statement)


def _with_bytes(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """The last column's bytes joined, an array for each other column, and the starts and sizes."""
    *columns, values = zip(*rows, strict=True)
    sizes = list(map(len, values))
    starts = list(accumulate(sizes[:-1], initial=1))
    return [b"".join(values), *map(array, [*columns, starts, sizes])]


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
