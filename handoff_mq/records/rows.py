"""What a store sees: rows in queues, parts, and guarded changes to both."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from types import MappingProxyType
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One record, chore or cell, as a store holds it. The store never reads its body."""

    id: str
    kind: str
    queue: str
    due_at: int
    """When it may be taken, when its lease ends, or when it entered a resting state."""
    expires_at: int | None
    token: int
    body: bytes


def rows_of(found: Iterable[Iterable[Any]]) -> list[Row]:
    """From what a driver returns, with no Python call for each row."""
    return list(map(tuple.__new__, repeat(Row), found))


ABSENT = 0
"""The token of a row that does not exist."""
SAME_BODY = b""
"""In a put that replaces a row: the stored body stays, so a change of status alone sends none."""


class Put(NamedTuple):
    """Write `row`, provided that the stored row's token is `expect`."""

    row: Row
    expect: int


PartKey = tuple[str, str]
"""A handoff's id, and the name of one of its parts."""

Parts = Mapping[PartKey, bytes]
"""Named bytes: states, chunks and journal entries."""

NO_PARTS: Parts = MappingProxyType({})


class Change(NamedTuple):
    """Applied whole if every put's expectation holds, and otherwise not at all."""

    puts: Sequence[Put]
    parts: Parts = NO_PARTS
    drops: Sequence[PartKey] = ()
    erase: str | None = None
    """An id whose rows and parts are all deleted, once the puts have been checked."""

    @property
    def size(self) -> int:
        return sum(map(len, self.parts.values())) if self.parts else 0

    def plus(self, *others: "Change") -> "Change":
        puts, parts, drops, erase = [*self.puts], {**self.parts}, [*self.drops], self.erase
        for other in others:
            puts += other.puts
            parts.update(other.parts)
            drops += other.drops
            erase = erase or other.erase
        return Change(tuple(puts), parts, tuple(drops), erase)


NO_CHANGE = Change(())
