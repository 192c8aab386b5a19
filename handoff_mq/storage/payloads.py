"""The one way for an application's bytes into the store and out of it.

Out: encode, check the size, cut into compressed chunks, sign. In: check the signature and the
size, load, check the checksum, decode. States, checkpoints, results and journal entries all pass
here, and the heavy work is kept off the event loop.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import cbor2

from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import SerializationError, TooLarge
from handoff_mq.model import cbor
from handoff_mq.model.envelope import Envelope, PayloadRef
from handoff_mq.model.rows import PartKey
from handoff_mq.model.signing import Signer
from handoff_mq.model.status import Reason, Refused
from handoff_mq.state.schema import Encoded, ReadBackError, Schema, StructureError
from handoff_mq.storage import chunks
from handoff_mq.storage.packed import Packed, Role, head_name
from handoff_mq.telemetry.metrics import Count, Metrics

Load = Callable[[Sequence[PartKey], int], Awaitable[list[bytes | None]]]
"""Reads parts, by our own connections or in a caller's transaction, given about their size."""

Preloaded = dict[str, bytes]
"""Small payloads that were read ahead of their use, by handoff."""

INLINE_BYTES = 128 << 10
"""Anything larger is encoded, cut and decoded on a thread."""
_CHUNKS_PER_READ = 256
_READS_AT_ONCE = 3
_UNSIGNED = bytes(32)


class Loaded(NamedTuple):
    """A payload's verified bytes, and the names of the chunks that held them."""

    data: bytes
    chunks: Sequence[str]


class Payloads:
    """Makes the bytes that are stored, and checks those that are read. A check raises `Refused`."""

    def __init__(self, signer: Signer, metrics: Metrics, max_state_bytes: int) -> None:
        self.signer = signer
        self.max_state_bytes = max_state_bytes
        self._inline_limit = min(INLINE_BYTES, max_state_bytes)
        self._metrics = metrics

    def pack_here(self, channel: str, schema: Schema, state: Any) -> Packed:
        """Like `pack`, in the calling thread."""
        return self._cut(self._encode(channel, schema, state, self.max_state_bytes))

    def encode_here(self, channel: str, schema: Schema, state: Any) -> Encoded:
        """Like `encode`, in the calling thread."""
        return self._encode(channel, schema, state, self.max_state_bytes)

    def pack_small(self, channel: str, schema: Schema, state: Any) -> Packed | None:
        """Like `pack`, but None for a state that is too large to encode on the event loop."""
        encoded = self._encode_small(channel, schema, state)
        return encoded and self._cut(encoded)

    async def pack(self, channel: str, schema: Schema, state: Any) -> Packed:
        small = self.pack_small(channel, schema, state)
        return small or await offload(lambda: self.pack_here(channel, schema, state))

    async def encode(self, channel: str, schema: Schema, state: Any) -> Encoded:
        small, limit = self._encode_small(channel, schema, state), self.max_state_bytes
        return small or await offload(lambda: self._encode(channel, schema, state, limit))

    def _encode_small(self, channel: str, schema: Schema, state: Any) -> Encoded | None:
        """A state's size shows only once it is walked, so a large one has to start again."""
        try:
            return self._encode(channel, schema, state, self._inline_limit)
        except TooLarge as error:
            if error.limit == self.max_state_bytes:
                raise
        return None

    async def split(self, encoded: Encoded, have: Collection[str] = ()) -> Packed:
        """The parts to store, leaving out the chunks that the handoff is known to `have`."""
        if len(encoded.data) <= INLINE_BYTES:
            return self._cut(encoded, have)
        return await offload(lambda: self._cut(encoded, have))

    def seal(self, key: PartKey, content: object) -> bytes:
        """A part that carries its own checksum and signature, as a journal entry does."""
        body = cbor2.dumps(content)
        digest = hashlib.sha256(body).digest()
        return digest + (self.signer.signature("step", [*key, digest]) or _UNSIGNED) + body

    def unseal(self, key: PartKey, part: bytes, *, trusting: bool = False) -> Any:
        """`trusting` skips the signature, for showing an operator what is there."""
        digest, signature, body = part[:32], part[32:64], part[64:]
        if hashlib.sha256(body).digest() != digest:
            raise Refused(Reason.CHECKSUM_MISMATCH, "a recorded step does not match its SHA-256")
        if not trusting:
            self.signer.require(
                b"" if signature == _UNSIGNED else signature, "step", [*key, digest]
            )
        return cbor.loads(body)

    async def load_small(
        self, load: Load, wanted: Iterable[tuple[str, Role, PayloadRef]]
    ) -> Preloaded:
        """One read for the payloads that are stored whole. Nothing is checked until it is used."""
        small = [(id_, role, ref) for id_, role, ref in wanted if ref.size < chunks.CHUNKED_FROM]
        keys = [(handoff_id, head_name(role, ref)) for handoff_id, role, ref in small]
        found = await load(keys, sum([ref.size for _, _, ref in small])) if keys else []
        return {handoff_id: data for (handoff_id, _), data in zip(keys, found, strict=True) if data}

    async def read(
        self,
        load: Load,
        envelope: Envelope,
        role: Role,
        ref: PayloadRef,
        schema: Schema,
        preloaded: bytes | None = None,
    ) -> Any:
        loaded = await self.fetch_to_use(load, envelope, role, ref, preloaded)
        return await decode(schema, loaded.data, ref.version)

    async def fetch_to_use(
        self,
        load: Load,
        envelope: Envelope,
        role: Role,
        ref: PayloadRef,
        preloaded: bytes | None = None,
    ) -> Loaded:
        """`fetch`, for bytes that will be decoded: with every check, and with damage counted."""
        if role is not Role.SENT:  # a sent state is covered by its envelope's signature
            self.signer.verify_ref(envelope.id, role, ref)
        if ref.size > (limit := self.max_state_bytes):
            detail = f"the state has {ref.size:,} bytes; max_state_bytes here is {limit:,}"
            raise Refused(Reason.OVERSIZE, detail)
        self._metrics.check_headroom(envelope.channel, "state", ref.size, limit)
        try:
            if preloaded:
                return Loaded(chunks.verify(ref, preloaded), ())
            return await self.fetch(load, envelope.id, role, ref)
        except Refused as refusal:
            self.count_damage(envelope.channel, refusal)
            raise

    async def fetch(self, load: Load, handoff_id: str, role: Role, ref: PayloadRef) -> Loaded:
        """A payload's bytes, which match its checksum."""
        size = min(ref.size, chunks.CHUNKED_FROM)
        [head] = await load([(handoff_id, head_name(role, ref))], size)
        if head is None:
            raise Refused(Reason.CHECKPOINT_MISSING, "the state is not in the store")
        if not (names := chunks.chunk_names(ref, head)):
            return Loaded(chunks.verify(ref, head), names)

        buffer = BytesIO()

        def append(batch: list[bytes | None]) -> None:
            for piece in chunks.expand(batch):
                if buffer.write(piece) and buffer.tell() > ref.size:
                    raise Refused(Reason.CHECKSUM_MISMATCH, "the chunks hold more than the state")

        keys = [(handoff_id, name) for name in names]
        reads = [keys[at : at + _CHUNKS_PER_READ] for at in range(0, len(keys), _CHUNKS_PER_READ)]
        for at in range(0, len(reads), _READS_AT_ONCE):
            loads = [load(read, len(read) << 13) for read in reads[at : at + _READS_AT_ONCE]]
            batch = [chunk for loaded in await asyncio.gather(*loads) for chunk in loaded]
            await offload(partial(append, batch))
        return Loaded(await offload(lambda: chunks.verify(ref, buffer.getvalue())), names)

    async def fetch_remains(
        self, load: Load, handoff_id: str, role: Role, ref: PayloadRef
    ) -> bytes:
        """Whatever is left of a damaged payload, unchecked, for a person to look at."""
        [head] = await load([(handoff_id, head_name(role, ref))], 0)
        if head is None or ref.size < chunks.CHUNKED_FROM:
            return head or b""
        pieces: list[bytes] = []
        for name in chunks.listed(ref, head):
            [chunk] = await load([(handoff_id, name)], 0)
            try:
                pieces += chunks.expand([chunk])
            except Refused:
                pieces.append(chunk or b"")
        return b"".join(pieces)

    async def part_names(
        self, load: Load, handoff_id: str, heads: Mapping[str, PayloadRef]
    ) -> dict[str, set[str]]:
        """For each named head, the names of all the parts that its payload consists of."""
        found = await load([(handoff_id, head) for head in heads], 1 << 16)
        return {
            head: {head, *chunks.listed(ref, data)}
            for (head, ref), data in zip(heads.items(), found, strict=True)
        }

    def count_damage(self, channel: str, refusal: Refused) -> None:
        if refusal.reason is Reason.CHECKSUM_MISMATCH:
            self._metrics.count(Count.CHECKSUM_MISMATCH, channel)
        if isinstance(refusal, chunks.Truncated):
            self._metrics.count(Count.TRUNCATED, channel)

    def _cut(self, encoded: Encoded, have: Collection[str] = ()) -> Packed:
        return Packed(encoded.checkpoint, *chunks.split(encoded.data, have))

    def _encode(self, channel: str, schema: Schema, state: Any, limit: int) -> Encoded:
        try:
            encoded = schema.encode(state, limit)
        except (SerializationError, TooLarge) as error:
            if not (isinstance(error, TooLarge) and error.limit < self.max_state_bytes):
                self._count_refusal(channel, error)
            raise
        self._metrics.count(Count.SERIALIZED, channel)
        self._metrics.check_headroom(channel, "state", len(encoded.data), self.max_state_bytes)
        return encoded

    def _count_refusal(self, channel: str, error: Exception) -> None:
        self._metrics.count(Count.SERIALIZED, channel)
        self._metrics.count(Count.SERIALIZATION_ERROR, channel)
        if isinstance(error, ReadBackError):
            self._metrics.count(Count.ROUND_TRIP_FAILURE, channel)
        if isinstance(error, StructureError):
            self._metrics.count(Count.CYCLE_OR_DEPTH, channel)


async def decode(schema: Schema, data: bytes, version: int) -> Any:
    if len(data) <= INLINE_BYTES:
        return schema.decode(data, version)
    return await offload(lambda: schema.decode(data, version))
