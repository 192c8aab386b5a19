"""What a wait shows to whoever should answer it: its prompt, and the type that it expects."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import cbor2

from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.records import cbor, stored
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.rows import PartKey, Parts
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.wire import ArrayLayout
from handoff_mq.waits.rules.awaited import Awaited


class Prompt(NamedTuple):
    """What one wait shows. It is stored as a part, which the wait names by its checksum."""

    value: bytes | None = None
    type_name: str = ""
    json_schema: str = ""
    type_path: Any = ""
    """By which a signaller that has the same classes finds the type."""

    def encode(self) -> bytes:
        return cbor2.dumps(_LAYOUT.write(self))


_LAYOUT = ArrayLayout(Prompt, stored.PROMPT)


def reference(payloads: Payloads, encoded: bytes) -> Sequence[Any]:
    return [payloads.cipher.keyed(hashlib.sha256(encoded).digest()), len(encoded)]


def parts(payloads: Payloads, handoff_id: str, ref: Sequence[Any], encoded: bytes) -> Parts:
    key = _key(handoff_id, ref)
    return {key: payloads.seal(key, encoded)}


async def fetch(load: Load, payloads: Payloads, envelope: Envelope, awaited: Awaited) -> bytes:
    """Returns the encoded prompt. Raises `Refused` if it is missing or damaged."""
    key = _key(envelope.id, awaited.prompt)
    [part] = await load([key], int(awaited.prompt[1]))
    if part is None:
        raise Refused(Reason.CHECKPOINT_MISSING, f"the prompt of {awaited.name!r} is not stored")
    return bytes(payloads.unseal(key, part, trusting=True, is_encrypted=envelope.key_id))


async def read(load: Load, payloads: Payloads, envelope: Envelope, awaited: Awaited) -> Prompt:
    """Returns the wait's prompt, or an empty one. Raises `Refused` if it is damaged."""
    if not awaited.prompt:
        return Prompt()
    return _LAYOUT.read(cbor.loads(await fetch(load, payloads, envelope, awaited)))


def _key(handoff_id: str, ref: Sequence[Any]) -> PartKey:
    return handoff_id, stored.PROMPT_PART + ref[0].hex()
