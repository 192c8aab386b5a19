"""The head of a large payload: the list of its chunks, each its handoff's own or in a pool."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from handoff_mq.model.rows import PartKey
from handoff_mq.model.status import Reason, Refused
from handoff_mq.model.stored import CHUNK_PART, POOLED_PART
from handoff_mq.storage.chunks import DIGEST_BYTES, most_chunks

MAGIC = b"handoff_mq pool\0"
TAG_BYTES = 4
_NO_TAG = bytes(TAG_BYTES)
_ENTRY_BYTES, _POOL_BYTES, _CHECK_BYTES = DIGEST_BYTES + TAG_BYTES, 16, 4


def name_of(entry: bytes) -> str:
    return (CHUNK_PART if len(entry) == DIGEST_BYTES else POOLED_PART) + entry.hex()


class Listing(NamedTuple):
    """With no pool, it is the list that the first release reads."""

    entries: Sequence[bytes] = ()
    """Each is a chunk's digest, and then its tag if it is in the pool."""
    pool: str = ""

    @staticmethod
    def read(head: bytes, size: int | None = None) -> "Listing":
        """`size` is the payload's. Raises `Refused`."""
        pool, step = "", DIGEST_BYTES
        if head.startswith(MAGIC):
            if zlib.crc32(head[:-_CHECK_BYTES]).to_bytes(_CHECK_BYTES) != head[-_CHECK_BYTES:]:
                raise Refused(Reason.CHECKSUM_MISMATCH, "the list of chunks is damaged")
            head, step = head[len(MAGIC) : -_CHECK_BYTES], _ENTRY_BYTES
            pool, head = head[:_POOL_BYTES].hex(), head[_POOL_BYTES:]
        if size is not None and len(head) // step > most_chunks(size):
            raise Refused(Reason.CHECKSUM_MISMATCH, "the list of chunks is too long for the state")
        entries = [head[at : at + step] for at in range(0, len(head), step)]
        return Listing([e.removesuffix(_NO_TAG) for e in entries] if pool else entries, pool)

    @staticmethod
    def remains(head: bytes | None, size: int) -> "Listing":
        """Like `read`, but a list that is lost or damaged counts as empty."""
        try:
            return Listing.read(head or b"", size)
        except Refused:
            return Listing()

    def encode(self) -> bytes:
        if not self.pool:
            return b"".join(self.entries)
        entries = (entry.ljust(_ENTRY_BYTES, b"\0") for entry in self.entries)
        body = b"".join([MAGIC, bytes.fromhex(self.pool), *entries])
        return body + zlib.crc32(body).to_bytes(_CHECK_BYTES)

    def keys(self, handoff_id: str) -> list[PartKey]:
        return [
            (self.pool if len(entry) > DIGEST_BYTES else handoff_id, name_of(entry))
            for entry in self.entries
        ]

    @property
    def own_names(self) -> set[str]:
        return {name_of(entry) for entry in self.entries if len(entry) <= DIGEST_BYTES}

    @property
    def pooled(self) -> list[bytes]:
        return [entry for entry in self.entries if len(entry) > DIGEST_BYTES]


NO_LISTING = Listing()
