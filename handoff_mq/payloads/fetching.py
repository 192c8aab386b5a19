"""Puts a stored payload together again from its parts, and checks it."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO
from itertools import chain
from typing import NamedTuple

from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import MissingKey
from handoff_mq.payloads import chunks
from handoff_mq.payloads.chunks import NO_LISTING, Listing, name_of
from handoff_mq.payloads.pools import Load
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Reason, Refused

_CHUNKS_PER_READ = 256
_CHUNKS_AT_ONCE = 3 * _CHUNKS_PER_READ
_PARTS_READ_AHEAD = 2000
"""In one round trip."""


class Loaded(NamedTuple):
    """A payload's verified bytes, and the chunks that held them."""

    data: bytes
    listing: Listing = NO_LISTING


class ReadAhead(dict[PartKey, bytes]):
    """Parts that were read together, to save the round trips of reading them one after another."""

    async def add(self, load: Load, keys: Iterable[PartKey]) -> None:
        wanted = list({key for key in keys if key not in self})
        for at in range(0, len(wanted), _PARTS_READ_AHEAD):
            some = wanted[at : at + _PARTS_READ_AHEAD]
            found = zip(some, await load(some, len(some) << 10), strict=True)
            self.update({key: part for key, part in found if part is not None})

    async def add_payloads(self, load: Load, heads: Mapping[PartKey, PayloadRef]) -> None:
        await self.add(load, heads)
        large = ((key, ref) for key, ref in heads.items() if ref.size >= chunks.CHUNKED_FROM)
        listed = (Listing.remains(self.get(key), ref.size).keys(key[0]) for key, ref in large)
        await self.add(load, chain.from_iterable(listed))

    def before(self, load: Load) -> Load:
        """Returns a `Load` that asks `load` only if some part has not been read ahead."""

        async def load_here(keys: Sequence[PartKey], size: int) -> list[bytes | None]:
            found = list(map(self.get, keys))
            return await load(keys, size) if None in found else found

        return load_here


class Fetcher(NamedTuple):
    """Reads payloads. A failed check raises `Refused`, and the lack of a key `MissingKey`."""

    load: Load
    cipher: Cipher
    is_encrypted: bool = False
    """Whether the payload must be encrypted, so that a plain part is refused."""
    expanded: dict[PartKey, bytes] | None = None
    """Lets payloads that share their chunks read each only once."""

    async def fetch(self, key: PartKey, ref: PayloadRef) -> Loaded:
        [head] = await self.load([key], min(ref.size, chunks.CHUNKED_FROM))
        if head is None:
            raise Refused(Reason.CHECKPOINT_MISSING, "the state is not in the store")
        if ref.size < chunks.CHUNKED_FROM:
            return self.whole(key, ref, head)
        listing, buffer = Listing.read(head, ref.size), BytesIO()

        def append(some: Sequence[PartKey], found: dict[PartKey, bytes | None]) -> None:
            pieces = {} if self.expanded is None else self.expanded
            pieces.update(zip(found, self._expand(found), strict=True))
            for one in some:
                if buffer.write(pieces[one]) and buffer.tell() > ref.size:
                    raise Refused(Reason.CHECKSUM_MISMATCH, "the chunks hold more than the state")

        keys = listing.keys(key[0])
        for at in range(0, len(keys), _CHUNKS_AT_ONCE):
            some = keys[at : at + _CHUNKS_AT_ONCE]
            found = await self._load_chunks(set(some).difference(self.expanded or ()))
            await offload(partial(append, some, found))
        data = await offload(lambda: chunks.verify(ref, buffer.getvalue(), self.cipher))
        return Loaded(data, listing)

    def whole(self, key: PartKey, ref: PayloadRef, part: bytes) -> Loaded:
        data = self.cipher.decrypt(key, part, self.is_encrypted)
        return Loaded(chunks.verify(ref, data, self.cipher))

    async def remains(self, key: PartKey, ref: PayloadRef) -> bytes:
        """Whatever is left of a damaged payload, unchecked, for a person to look at."""
        [head] = await self.load([key], 0)
        if head is None or ref.size < chunks.CHUNKED_FROM:
            return head or b""
        pieces: list[bytes] = []
        for one in Listing.remains(head, ref.size).keys(key[0]):
            [chunk] = await self.load([one], 0)
            try:
                pieces += self._expand({one: chunk})
            except (Refused, MissingKey):
                pieces.append(chunk or b"")
        return b"".join(pieces)

    async def damaged(self, pool: str, entries: Collection[bytes]) -> set[bytes]:
        """Those of a pool's chunks that are lost, or not what their names say."""

        def is_sound(entry: bytes, chunk: bytes | None) -> bool:
            try:
                [piece] = self._expand({(pool, name_of(entry)): chunk})
            except Refused:
                return False
            return entry.startswith(chunks.digest_of(piece, self.cipher))

        def check(some: list[bytes], found: dict[PartKey, bytes | None]) -> list[bytes]:
            return [entry for entry in some if not is_sound(entry, found[pool, name_of(entry)])]

        damaged, listed = set(), list(entries)
        for at in range(0, len(listed), _CHUNKS_AT_ONCE):
            some = listed[at : at + _CHUNKS_AT_ONCE]
            found = await self._load_chunks([(pool, name_of(entry)) for entry in some])
            damaged.update(await offload(partial(check, some, found)))
        return damaged

    async def _load_chunks(self, wanted: Collection[PartKey]) -> dict[PartKey, bytes | None]:
        keys = list(wanted)
        reads = [keys[at : at + _CHUNKS_PER_READ] for at in range(0, len(keys), _CHUNKS_PER_READ)]
        loaded = await asyncio.gather(*(self.load(read, len(read) << 13) for read in reads))
        return dict(zip(keys, (chunk for some in loaded for chunk in some), strict=True))

    def _expand(self, found: dict[PartKey, bytes | None]) -> Iterator[bytes]:
        return chunks.expand(
            chunk and self.cipher.decrypt(key, chunk, self.is_encrypted)
            for key, chunk in found.items()
        )
