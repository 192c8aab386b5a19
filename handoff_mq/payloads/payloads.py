"""The one way for an application's bytes into the store and out of it.

Out: encode, check the size, cut into compressed chunks, sign, encrypt. In: check the signature and
the size, load, decrypt, check the checksum, decode. States, checkpoints, results and journal
entries all pass here, and the heavy work is kept off the event loop.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import cbor2

from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import SerializationError, TooLarge
from handoff_mq.payloads import chunks
from handoff_mq.payloads.chunks import CHUNKED_FROM, DIGEST_BYTES, Listing, Piece, name_of
from handoff_mq.payloads.fetching import Fetcher, Loaded
from handoff_mq.payloads.packed import Packed, Role, head_name
from handoff_mq.payloads.pools import Load, Placer, Placing, privately
from handoff_mq.payloads.rules.encryption import MAGIC, Cipher
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import cbor
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.rows import PartKey, Parts
from handoff_mq.records.status import Reason, Refused
from handoff_mq.state.schema import Encoded, ReadBackError, Schema, StructureError
from handoff_mq.store.looks import LastLook
from handoff_mq.telemetry.metrics import Count, Metrics

T = TypeVar("T")

Preloaded = dict[str, bytes]
"""Small payloads that were read ahead of their use, by handoff."""

INLINE_BYTES = 128 << 10
"""Anything larger is encoded, cut and decoded on a thread."""
_UNSIGNED = bytes(32)


class Payloads:
    """Makes the bytes that are stored, and checks those that are read. A check raises `Refused`."""

    def __init__(
        self, signer: Signer, cipher: Cipher, metrics: Metrics, max_state_bytes: int
    ) -> None:
        self.signer = signer
        self.cipher = cipher
        self.look_at_keys = LastLook()
        self.max_state_bytes = max_state_bytes
        self._inline_limit = min(INLINE_BYTES, max_state_bytes)
        self._metrics = metrics

    async def encode(self, channel: str, schema: Schema, state: Any) -> Encoded:
        small, limit = self.encode_small(channel, schema, state), self.max_state_bytes
        return small or await offload(lambda: self._encode(channel, schema, state, limit))

    def encode_here(self, channel: str, schema: Schema, state: Any) -> Encoded:
        """Like `encode`, in the calling thread."""
        return self._encode(channel, schema, state, self.max_state_bytes)

    def encode_small(self, channel: str, schema: Schema, state: Any) -> Encoded | None:
        """Like `encode`, but None for a state that is too large to encode on the event loop.

        A state's size shows only once it is walked, so a large one has to start again.
        """
        try:
            return self._encode(channel, schema, state, self._inline_limit)
        except TooLarge as error:
            if error.limit == self.max_state_bytes:
                raise
        return None

    async def pack(
        self,
        encoded: Encoded,
        place: Placer = privately,
        have: Collection[str] = (),
        pieces: Sequence[Piece] = (),
    ) -> Packed:
        """The parts to store, leaving out the chunks that the handoff is known to `have`.

        `pieces` saves cutting it again.
        """
        return await _offload_if_large(
            encoded, lambda: self.pack_here(encoded, place, have, pieces)
        )

    def pack_here(
        self,
        encoded: Encoded,
        place: Placer = privately,
        have: Collection[str] = (),
        pieces: Sequence[Piece] = (),
    ) -> Packed:
        """Like `pack`, in the calling thread."""
        (ref, data), cipher = encoded, self.cipher
        digest = ref.sha256
        if cipher.key_id:
            ref = ref._replace(sha256=cipher.keyed(digest))
        if ref.size < CHUNKED_FROM:
            return Packed(ref, data, {}, cipher, digest)
        listing, stored = place(pieces := pieces or chunks.cut(data, cipher))
        new = {
            name_of(e): p for e, p in zip(listing.entries, pieces, strict=True) if e not in stored
        }
        compressed = chunks.compress({name: new[name] for name in new if name not in have})
        return Packed(ref, listing.encode(), compressed, cipher, digest, listing)

    async def pack_copy(self, copy: Encoded) -> Packed:
        """Packs bytes whose reference was made elsewhere, and keeps that reference as it is."""
        return (await self.pack(copy))._replace(checkpoint=copy.checkpoint)

    async def cut(self, encoded: Encoded, key_id: bytes | None = None) -> list[Piece]:
        return await _offload_if_large(
            encoded, lambda: chunks.cut(encoded.data, self.cipher, key_id)
        )

    async def mend(self, load: Load, envelope: Envelope, encoded: Encoded) -> Parts:
        """A sent state's parts again. Shared chunks go where they were, so that all users heal."""
        ref = envelope.checkpoint
        if ref.size < CHUNKED_FROM:
            return (await self.pack_copy(Encoded(ref, encoded.data))).parts(envelope.id, Role.SENT)
        pieces = await self.cut(encoded, envelope.key_id)
        [head] = await load([(envelope.id, head_name(Role.SENT, ref))], 0)
        listing = Listing.remains(head, ref.size)
        is_sound = [e[:DIGEST_BYTES] for e in listing.entries] == [p.digest for p in pieces]
        place = (lambda _: Placing(listing)) if is_sound else privately
        packed = await self.pack(encoded, place, pieces=pieces)
        return packed._replace(checkpoint=ref).parts(envelope.id, Role.SENT)

    def seal(self, key: PartKey, content: object, *, encrypt: bool = True) -> bytes:
        """A part that carries its own checksum and signature, as a journal entry does."""
        body = cbor2.dumps(content)
        digest = hashlib.sha256(body).digest()
        part = digest + (self.signer.signature("step", [*key, digest]) or _UNSIGNED) + body
        return self.cipher.encrypt(key, part) if encrypt else part

    def unseal(
        self, key: PartKey, part: bytes, *, trusting: bool = False, is_encrypted: object = False
    ) -> Any:
        """Checks and decodes a sealed part. `trusting` skips the signature, to show an operator."""
        part = self.cipher.decrypt(key, part, is_encrypted)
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
        small = [(id_, role, ref) for id_, role, ref in wanted if ref.size < CHUNKED_FROM]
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
            if not preloaded:
                return await self.fetch(load, envelope, role, ref)
            if envelope.key_id or preloaded[: len(MAGIC)] == MAGIC:
                key = envelope.id, head_name(role, ref)
                return self.fetcher(load, envelope).whole(key, ref, preloaded)
            return Loaded(chunks.verify(ref, preloaded, self.cipher))
        except Refused as refusal:
            self.count_damage(envelope.channel, refusal)
            raise

    def fetcher(self, load: Load, envelope: Envelope) -> Fetcher:
        if envelope.key_id:
            self.cipher.require(envelope.key_id)
        return Fetcher(load, self.cipher, bool(envelope.key_id))

    async def fetch(self, load: Load, envelope: Envelope, role: Role, ref: PayloadRef) -> Loaded:
        """A payload's bytes, which match its checksum."""
        return await self.fetcher(load, envelope).fetch((envelope.id, head_name(role, ref)), ref)

    async def part_names(
        self, load: Load, handoff_id: str, heads: Mapping[str, PayloadRef]
    ) -> dict[str, set[str]]:
        """For each named head, the names of all the handoff's own parts that its payload has."""
        large = {head: ref for head, ref in heads.items() if ref.size >= CHUNKED_FROM}
        found = await load([(handoff_id, head) for head in large], 1 << 16) if large else []
        return {head: {head} for head in heads} | {
            head: {head, *Listing.remains(data, ref.size).own_names}
            for (head, ref), data in zip(large.items(), found, strict=True)
        }

    def count_damage(self, channel: str, refusal: Refused) -> None:
        if refusal.reason is Reason.CHECKSUM_MISMATCH:
            self._metrics.count(Count.CHECKSUM_MISMATCH, channel)
        if isinstance(refusal, chunks.Truncated):
            self._metrics.count(Count.TRUNCATED, channel)

    def _encode(self, channel: str, schema: Schema, state: Any, limit: int) -> Encoded:
        try:
            encoded = schema.encode(state, limit, channel)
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


async def _offload_if_large(encoded: Encoded, work: Callable[[], T]) -> T:
    return work() if len(encoded.data) <= INLINE_BYTES else await offload(work)


async def decode(schema: Schema, data: bytes, version: int) -> Any:
    if len(data) <= INLINE_BYTES:
        return schema.decode(data, version)
    return await offload(lambda: schema.decode(data, version))
