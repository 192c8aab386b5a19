"""A pool holds the chunks that the handoffs of one chain or order key share.

Four rules let writers and pruning work at once, with no lock and no count:

1. Every listing that uses a pool is written together with a link to it in that pool.
2. A writer refers to a stored chunk only while another listing of that chunk is certain to stay.
   A sender that cannot be certain first writes one of its own, a pin.
3. A chunk's name ends in its writer's random tag, so a name that was given up is never used again.
4. A pool that has anything in it has at least one sweep, the row by which pruning finds it.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from handoff_mq.model import stored
from handoff_mq.model.chores import Chore
from handoff_mq.model.names import derive_id, new_id
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import Change, PartKey
from handoff_mq.model.status import Kind, Refused
from handoff_mq.storage.listings import MAGIC, Listing

SWEEPS = Queue.of(Kind.FOLLOW_UP, stored.MAILBOX_STATUS, "", stored.SWEEP_LANE)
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
