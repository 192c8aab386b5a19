"""Cuts a large encoded state into content-defined chunks, and checks what is put together again.

A growing state shares most of its chunks with its last version, so only the rest is written.
The payload's head is then a **listing** of its chunks. Each is its handoff's own, or in a pool.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.stored import CHUNK_PART, POOLED_PART

CHUNKED_FROM = 32 << 10
_AVERAGE, _SMALLEST, _LARGEST = 6 << 10, 2 << 10, 64 << 10
"""The sizes that FastCDC is given. Its chunks really average `_AVERAGE + _SMALLEST` bytes."""
_LEAD = 256
"""A list's length is at its start, and changes as it grows. So the start is a chunk of its own."""
DIGEST_BYTES = 16
MAGIC = b"handoff_mq pool\0"
TAG_BYTES = 4
_NO_TAG = bytes(TAG_BYTES)
_ENTRY_BYTES, _POOL_BYTES, _CHECK_BYTES = DIGEST_BYTES + TAG_BYTES, 16, 4


class Piece(NamedTuple):
    """A chunk before it is compressed."""

    digest: bytes
    data: memoryview


def most_chunks(size: int) -> int:
    return size // _SMALLEST + 1


def digest_of(data: bytes | memoryview, cipher: Cipher, key_id: bytes | None = None) -> bytes:
    return cipher.keyed(hashlib.sha256(data).digest(), key_id)[:DIGEST_BYTES]


def cut(data: bytes, cipher: Cipher, key_id: bytes | None = None) -> list[Piece]:
    from pyfastcdc import FastCDC

    found = FastCDC(_AVERAGE, min_size=_SMALLEST, max_size=_LARGEST).cut_buf(data)
    starts = [chunk.offset for chunk in found]
    if len(starts) < most_chunks(len(data)):
        starts.insert(1, _LEAD)
    whole = memoryview(data)
    slices = (whole[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))
    return [Piece(digest_of(one, cipher, key_id), one) for one in slices]


def compress(pieces: dict[str, Piece]) -> dict[str, bytes]:
    from zstandard import ZstdCompressor

    compressor = ZstdCompressor(level=3)
    return {name: compressor.compress(piece.data) for name, piece in pieces.items()}


def expand(chunks: Iterable[bytes | None]) -> Iterator[bytes]:
    """Decompress stored chunks. Raises `Refused` for one that is missing or damaged."""
    from zstandard import ZstdDecompressor, ZstdError, frame_content_size

    decompressor = ZstdDecompressor()
    for chunk in chunks:
        if chunk is None:
            raise Refused(Reason.CHECKPOINT_MISSING, "a chunk of the state is not in the store")
        try:
            # The size that a frame declares is allocated whatever `max_output_size` says.
            if not 0 < frame_content_size(chunk) <= _LARGEST:
                raise Refused(Reason.CHECKSUM_MISMATCH, "a chunk declares an impossible size")
            yield decompressor.decompress(chunk)
        except ZstdError as error:
            raise Refused(Reason.CHECKSUM_MISMATCH, f"a chunk is damaged: {error}") from error


class Truncated(Refused):
    """Fewer bytes are stored than the state had. It is counted apart from other damage."""

    def __init__(self, found: int, expected: int) -> None:
        detail = f"the state is truncated: {found:,} of {expected:,} bytes are stored"
        super().__init__(Reason.CHECKSUM_MISMATCH, detail)


def verify(checkpoint: PayloadRef, data: bytes, cipher: Cipher) -> bytes:
    """Return `data` if it has the expected size and SHA-256, and otherwise raise `Refused`."""
    if (size := len(data)) < checkpoint.size:
        raise Truncated(size, checkpoint.size)
    digest = hashlib.sha256(data).digest()
    is_same = digest == checkpoint.sha256 or cipher.is_hash_of(checkpoint.sha256, digest)
    if size != checkpoint.size or not is_same:
        raise Refused(Reason.CHECKSUM_MISMATCH, "the stored bytes do not match their SHA-256")
    return data


def name_of(entry: bytes) -> str:
    return (CHUNK_PART if len(entry) == DIGEST_BYTES else POOLED_PART) + entry.hex()


class Listing(NamedTuple):
    """The chunks of a large payload, in order. With no pool, it is stored as bare digests."""

    entries: Sequence[bytes] = ()
    """Each is a chunk's digest, and then its tag if it is in the pool."""
    pool: str = ""

    @staticmethod
    def read(head: bytes, size: int | None = None) -> "Listing":
        """Parses a head, and raises `Refused` if it is damaged or too long for `size` bytes."""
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
