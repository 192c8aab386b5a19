"""An execution's journal: its steps and saved sends, one numbered part each."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor
from handoff_mq.model.execution import Execution
from handoff_mq.model.signing import Signer
from handoff_mq.model.status import Reason, Refused
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.runtime.vault import Load

_ENTRIES_PER_READ = 200
_UNSIGNED = bytes(32)


class Entry(NamedTuple):
    position: int
    step: str | None
    """None for the sends that were saved with a checkpoint."""
    at: int
    repeat: bool = True
    value: bytes | None = None
    """None while a step has started and is not recorded."""
    version: int = 0
    """The channel's, if the value is of the channel's own class and so follows its migrations."""
    sends: Sequence[Outgoing] = ()

    @property
    def is_open(self) -> bool:
        return self.step is not None and self.value is None

    def key(self, execution: Execution) -> tuple[str, str]:
        return _key(execution, self.position)

    def part(self, execution: Execution, signer: Signer) -> dict[tuple[str, str], bytes]:
        key, body = (
            self.key(execution),
            cbor2.dumps([*self[:-1], [s.to_list() for s in self.sends]]),
        )
        digest = hashlib.sha256(body).digest()
        signature = signer.signature("step", [*key, digest]) or _UNSIGNED
        return {key: digest + signature + body}


def _key(execution: Execution, position: int) -> tuple[str, str]:
    return execution.envelope.id, f"{execution.kind}-journal:{position}"


def entry_keys(execution: Execution) -> list[tuple[str, str]]:
    """Every key that an entry may have."""
    return [_key(execution, position + 1) for position in range(execution.position)]


def _decode(key: tuple[str, str], part: bytes, signer: Signer) -> Entry:
    digest, signature, body = part[:32], part[32:64], part[64:]
    if hashlib.sha256(body).digest() != digest:
        raise Refused(Reason.CHECKSUM_MISMATCH, "a recorded step does not match its SHA-256")
    signer.require(b"" if signature == _UNSIGNED else signature, "step", [*key, digest])
    *fields, sends = cbor.loads(body)
    return Entry._make((*fields, [Outgoing.from_list(send) for send in sends]))


async def read_journal(load: Load, execution: Execution, signer: Signer) -> list[Entry]:
    """Raises `Refused` rather than let a lost or damaged step run again unnoticed."""
    entries, damage = await salvage_journal(load, execution, signer)
    if damage:
        raise damage
    return entries


async def salvage_journal(
    load: Load, execution: Execution, signer: Signer
) -> tuple[list[Entry], Refused | None]:
    """The entries that can be read, and what is wrong if that is not all of them."""
    keys = entry_keys(execution)
    entries, damage = [], None
    for at in range(0, len(keys) if execution.entries else 0, _ENTRIES_PER_READ):
        some = keys[at : at + _ENTRIES_PER_READ]
        for key, part in zip(some, await load(some, 1 << 20), strict=True):
            try:
                entries += [_decode(key, part, signer)] if part is not None else []
            except Refused as refusal:
                damage = refusal
    if damage is None and len(entries) != execution.entries:
        damage = Refused(Reason.CHECKPOINT_MISSING, "a recorded step is not in the store")
    return entries, damage
