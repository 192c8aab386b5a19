"""A pool holds the chunks that the handoffs of one chain or order key share.

Four rules let writers and pruning work at once, with no lock and no count:

1. Every listing that uses a pool is written together with a link to it in that pool.
2. A writer refers to a stored chunk only while another listing of that chunk is certain to stay.
   A sender that cannot be certain first writes one of its own, a pin.
3. A chunk's name ends in its writer's random tag, so a name that was given up is never used again.
4. A pool that has anything in it has at least one sweep, the row by which pruning finds it.

A `Shelf` is what one writer knows of a pool.
"""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Sequence
from typing import NamedTuple

from handoff_mq.payloads.chunks import DIGEST_BYTES, MAGIC, TAG_BYTES, Listing, Piece
from handoff_mq.records import stored
from handoff_mq.records.chores import Chore
from handoff_mq.records.names import derive_id, new_id
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import Change, PartKey
from handoff_mq.records.status import Kind, Refused

SWEEPS = Queue.of(Kind.CHORE, stored.SWEEP_CHORE)
PIN_MS = 86_400_000
"""A pin goes with its send. This is for one whose sender has died or rolled back."""
_SOURCES_OF_A_KIND = 2

Load = Callable[[Sequence[PartKey], int], Awaitable[list[bytes | None]]]
"""Reads parts, by our own connections or in a caller's transaction, given about their size."""


class Sweep(Chore, frozen=True):
    """The chore of dropping a pool's unused chunks."""

    pool: str
    subject: str

    def indexed(self, row_id: str) -> dict[PartKey, bytes]:
        """The part by which erasing its subject finds the pool."""
        name = f"{stored.POOL_PART}{self.pool}:{row_id}"
        return {(self.subject, name): b""} if self.subject else {}

    def change(self, now: int) -> Change:
        put = self.inserted(SWEEPS, now)
        return Change([put], self.indexed(put.row.id))


def pool_id(subject: str, *origin: str) -> str:
    return derive_id("", "pool", subject, *origin)


def link(pool: str, head: PartKey) -> PartKey:
    """Its time only tells a sender which listings are the latest, so any clock will do."""
    return pool, f"{stored.USER_PART}{time.time_ns():020}:{head[0]}:{head[1]}"


def head_of(link_name: str) -> PartKey:
    _, _, handoff_id, name = link_name.split(":", 3)
    return handoff_id, name


def pin(listing: Listing, subject: str, now: int) -> tuple[PartKey, Change]:
    key = listing.pool, f"{stored.PIN_PART}{now}:{new_id()}"
    return key, Sweep(listing.pool, subject).change(now).plus(Change((), {key: listing.encode()}))


def has_lapsed(name: str, now: int) -> bool:
    return name.startswith(stored.PIN_PART) and int(name.split(":")[1]) + PIN_MS < now


def latest_heads(links: Iterable[str]) -> list[PartKey]:
    """Those most likely to have the chunks of a new state: sent states, and any others."""
    heads = list(dict.fromkeys(map(head_of, sorted(links, reverse=True))))
    sent = [head for head in heads if head[1].startswith(stored.SENT_PART)]
    others = [head for head in heads if not head[1].startswith(stored.SENT_PART)]
    return sent[:_SOURCES_OF_A_KIND] + others[:_SOURCES_OF_A_KIND]


def entries_in(pool: str, head: bytes | None) -> list[bytes] | None:
    """None unless it is a listing that uses the pool. Raises `Refused` if it is damaged."""
    listing = Listing.read(head) if head and head.startswith(MAGIC) else None
    return listing.pooled if listing and listing.pool == pool else None


async def listed(load: Load, pool: str, heads: Collection[PartKey]) -> set[bytes]:
    """The pool's chunks that these heads list now. A damaged one lends nothing."""
    entries: set[bytes] = set()
    for head in await load(list(heads), 1 << 16) if heads else ():
        try:
            entries.update(entries_in(pool, head) or ())
        except Refused:
            continue
    return entries


_WORTH_SHARING = 0.25
"""The share of a payload that must be known already."""


class Placing(NamedTuple):
    """Where a payload's chunks go."""

    listing: Listing
    stored: Container[bytes] = ()
    """The entries that need not be written."""


Placer = Callable[[Sequence[Piece]], Placing]


def privately(pieces: Sequence[Piece]) -> Placing:
    return Placing(Listing([piece.digest for piece in pieces]))


class Shelf:
    """The chunks that one writer has seen, by which it decides where those of a new payload go.

    Any thread may use it.
    """

    def __init__(self, pool: str) -> None:
        self.pool = pool
        self._entries: dict[bytes, bytes] = {}
        """By digest, the pool's chunks that are certain to stay."""
        self._sound: set[bytes] = set()
        self._seen: set[bytes] = set()
        """The digests of all that it has met, in the pool or not."""
        self._tag = os.urandom(TAG_BYTES - 1) + b"\1"

    def keep(self, listing: Listing) -> None:
        """For a payload of this handoff that has been verified or written."""
        if listing.pool and not self._entries:
            self.pool = listing.pool
        if listing.pool == self.pool:
            self.stock(listing.pooled)
        self._seen.update([entry[:DIGEST_BYTES] for entry in listing.entries])

    def stock(self, entries: Iterable[bytes], damaged: Container[bytes] = ()) -> None:
        """A damaged chunk is written again in its place, which mends all that use it."""
        for entry in entries:
            self._entries[entry[:DIGEST_BYTES]] = entry
            if entry not in damaged:
                self._sound.add(entry)

    def has_met(self, pieces: Sequence[Piece]) -> bool:
        """Whether it has seen enough of these chunks to make sharing pay. It remembers them all."""
        has_met = _is_enough(pieces, self._seen) or _is_enough(pieces, self._entries)
        self._seen.update([piece.digest for piece in pieces])
        return has_met

    def adding(self, pieces: Sequence[Piece]) -> Placing:
        """Puts every new chunk in the pool."""
        return self._placing(pieces, self._tag)

    def adding_if_met(self, pieces: Sequence[Piece]) -> Placing:
        """A state that is like no other gains nothing from a pool, and keeps out of it."""
        return self.adding(pieces) if self.has_met(pieces) else privately(pieces)

    def borrowing(self, pieces: Sequence[Piece]) -> Placing:
        """For a payload that nothing will build on: its new chunks stay its handoff's own."""
        is_worth_it = _is_enough(pieces, self._entries)
        return self._placing(pieces, b"") if is_worth_it else privately(pieces)

    def extending(self, pieces: Sequence[Piece]) -> Placing:
        """For a result that a parent will build on. It uses only a pool that has begun."""
        return self.adding(pieces) if _is_enough(pieces, self._entries) else privately(pieces)

    def _placing(self, pieces: Sequence[Piece], tag: bytes) -> Placing:
        entries = [self._entries.get(piece.digest) or piece.digest + tag for piece in pieces]
        return Placing(Listing(entries, self.pool), self._sound.intersection(entries))


def _is_enough(pieces: Sequence[Piece], known: Container[bytes]) -> bool:
    size = sum(len(piece.data) for piece in pieces)
    return sum(len(p.data) for p in pieces if p.digest in known) >= size * _WORTH_SHARING
