"""What one writer knows of a pool, and where it therefore puts the chunks of a new payload."""

import os
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from typing import NamedTuple

from handoff_mq.storage.chunks import DIGEST_BYTES, Piece
from handoff_mq.storage.listings import TAG_BYTES, Listing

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
    """It keeps everything private until it has been opened. Any thread may use it."""

    def __init__(self, pool: str, may_share: Callable[[], Awaitable[bool]]) -> None:
        self.pool = pool
        self.is_open = False
        self._may_share = may_share
        self._entries: dict[bytes, bytes] = {}
        """By digest, the pool's chunks that are certain to stay."""
        self._sound: set[bytes] = set()
        self._seen: set[bytes] = set()
        """The digests of all that it has met, in the pool or not."""
        self._tag = os.urandom(TAG_BYTES - 1) + b"\1"

    async def open(self) -> bool:
        self.is_open = self.is_open or await self._may_share()
        return self.is_open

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
        """Whether enough of them are known. From now on, all are."""
        has_met = _is_enough(pieces, self._seen) or _is_enough(pieces, self._entries)
        self._seen.update([piece.digest for piece in pieces])
        return has_met

    def adding(self, pieces: Sequence[Piece]) -> Placing:
        """All go to the pool."""
        return self._placing(pieces, self._tag) if self.is_open else privately(pieces)

    def adding_if_met(self, pieces: Sequence[Piece]) -> Placing:
        """A state that is like no other gains nothing from a pool, and keeps out of it."""
        return self.adding(pieces) if self.has_met(pieces) else privately(pieces)

    def borrowing(self, pieces: Sequence[Piece]) -> Placing:
        """For a payload that nothing will build on: its new chunks stay its handoff's own."""
        is_worth_it = self.is_open and _is_enough(pieces, self._entries)
        return self._placing(pieces, b"") if is_worth_it else privately(pieces)

    def extending(self, pieces: Sequence[Piece]) -> Placing:
        """For a result that a parent will build on. It never opens a pool."""
        return self.adding(pieces) if _is_enough(pieces, self._entries) else privately(pieces)

    def _placing(self, pieces: Sequence[Piece], tag: bytes) -> Placing:
        entries = [self._entries.get(piece.digest) or piece.digest + tag for piece in pieces]
        return Placing(Listing(entries, self.pool), self._sound.intersection(entries))


def _is_enough(pieces: Sequence[Piece], known: Container[bytes]) -> bool:
    size = sum(len(piece.data) for piece in pieces)
    return sum(len(p.data) for p in pieces if p.digest in known) >= size * _WORTH_SHARING
