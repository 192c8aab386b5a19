"""An encoded state, cut into the parts that a store keeps."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from handoff_mq.payloads import pools
from handoff_mq.payloads.chunks import CHUNKED_FROM, NO_LISTING, Listing, name_of
from handoff_mq.payloads.rules.encryption import PLAIN, Cipher
from handoff_mq.records import stored
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record
from handoff_mq.records.rows import Change, PartKey


class Role(StrEnum):
    """What a checkpoint is to its handoff. Each role names its head part differently."""

    SENT = stored.SENT_PART
    SAVED = stored.SAVED_PART
    RESULT = stored.RESULT_PART


def head_name(role: Role, checkpoint: PayloadRef) -> str:
    """The part that holds the state itself, or the list of its chunks."""
    return f"{role}:{checkpoint.sha256.hex()}"


def state_of(record: Record) -> tuple[str, Role, PayloadRef]:
    """Where the state is that a handler or sink would be called with."""
    if type(record) is Execution and role_of(record) is Role.SAVED:
        return record.envelope.id, Role.SAVED, record.latest
    return record.envelope.id, Role.SENT, record.envelope.checkpoint


def role_of(execution: Execution) -> Role:
    """The role of `execution.latest`."""
    return Role.SAVED if execution.checkpoints or execution.refreshed else Role.SENT


class Packed(NamedTuple):
    """A payload as the parts to store: a head, and the chunks that the head lists, if any.

    They are encrypted only once their names are known, since the ciphertext is bound to its name.
    """

    checkpoint: PayloadRef
    head: bytes
    chunks: dict[str, bytes]
    """The compressed chunks by name, without those that are stored already."""
    cipher: Cipher = PLAIN
    digest: bytes = b""
    """The plain SHA-256, which is never stored."""
    listing: Listing = NO_LISTING
    pins: Sequence[PartKey] = ()
    """The parts that keep a sweep from dropping its shared chunks before it is written."""

    def parts(self, handoff_id: str, role: Role) -> dict[PartKey, bytes]:
        return self.parts_under((handoff_id, head_name(role, self.checkpoint)))

    def parts_under(self, head: PartKey) -> dict[PartKey, bytes]:
        cipher, pool = self.cipher, self.listing.pool
        if self.checkpoint.size < CHUNKED_FROM:
            return {head: cipher.encrypt(head, self.head) if cipher.key_id else self.head}
        parts = {head: self.head} | ({pools.link(pool, head): b""} if pool else {})
        for name, chunk in self.chunks.items():
            key = pool if name.startswith(stored.POOLED_PART) else head[0], name
            parts[key] = cipher.encrypt(key, chunk)
        return parts

    def pool_upkeep(self, subject: str, now: int) -> Change:
        """What else must be written with a payload that adds to a pool."""
        upkeep = Change((), drops=self.pins)
        if any(name_of(entry) not in self.chunks for entry in self.listing.pooled):
            return upkeep  # it builds on a chunk that is there, so the pool has its sweep
        return upkeep.plus(pools.Sweep(self.listing.pool, subject).change(now))
