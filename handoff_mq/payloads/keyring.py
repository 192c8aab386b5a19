"""The store's key ring, a cell that has each retired data key encrypted with a later one.

So a key can be left out of `encryption_keys` once a later one has been first, and no state is
rewritten. A key is never encrypted with an earlier one, which may be the one that has leaked.

The ring also says that the store is encrypted. Only a process that has the current key may write
an application's data there, so that none writes it in plain, or with a key that the others lack.

A second cell does the same for signing keys, or else an unsigned send would be a dead letter.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import MissingKey, MissingSigningKey
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import cbor, stored
from handoff_mq.records.cells import Cell
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.rows import Change, PartKey, Row
from handoff_mq.records.status import Refused
from handoff_mq.store import cells, looks
from handoff_mq.store.port import Store

log = logging.getLogger("handoff_mq")

_RING, _SIGNERS = Cell.on(stored.KEYS_CELL), Cell.on(stored.SIGNING_CELL)

Read = Callable[[Sequence[str]], Awaitable[list[Row]]]
_Ring = dict[bytes, dict[bytes, bytes]]
"""Each key that has been first, in that order, with the keys that it has encrypted."""
_OFF = b""
"""This entry is in the ring while encryption is switched off."""


class _Opening(NamedTuple):
    """A store that is being opened, and so cannot be reached through the repository."""

    store: Store

    async def now(self) -> int:
        return await self.store.now()

    async def rows(self, ids: Sequence[str]) -> list[Row]:
        return await self.store.read(ids)

    async def write(self, change: Change) -> bool:
        return all(await self.store.write([change]))


async def register(store: Store, payloads: Payloads) -> None:
    """Registers our keys, as this process opens the store."""
    if payloads.signer.has_keys:
        await cells.update(
            _Opening(store), _SIGNERS, partial(_with_signer, payloads.signer), empty=[]
        )
    if payloads.cipher.key_id:
        await _register_cipher(store, payloads.cipher)


def _with_signer(signer: Signer, listed: list[bytes]) -> list[bytes]:
    """Adds our first key to the store's signing keys, if we hold the last of those."""
    first = signer.key_ids[0]
    may_add = first not in listed and (not listed or listed[-1] in signer.key_ids)
    return [*listed, first] if may_add else listed


async def _register_cipher(store: Store, cipher: Cipher) -> None:
    """Learns the retired keys, and wraps them with our first."""
    switches_on = False

    def with_ours(ring: _Ring) -> _Ring:
        nonlocal switches_on
        switches_on = not ring or _OFF in ring
        if _lacking_key(_learn(cipher, ring), cipher):
            return ring  # it may still read, and `require` refuses its writes
        if ring.pop(_OFF, None) is not None:
            ring.pop(cipher.key_id, None)
        is_new, order = cipher.key_id not in ring, [*ring, cipher.key_id]
        earlier = cipher.data_keys if is_new else order[: order.index(cipher.key_id)]
        wrapped = ring.setdefault(cipher.key_id, {})
        lacking = cipher.data_keys.keys() & set(earlier) - {cipher.key_id, *wrapped}
        wrapped |= {one: cipher.encrypt(_part_key(one), cipher.data_keys[one]) for one in lacking}
        return ring

    await cells.update(_Opening(store), _RING, with_ours, empty={})
    if switches_on:  # a process that is running without keys must see the ring before we write
        queues = map(Queue.named, (await store.heads("")).due)
        if any(queue.kind in RECORD_KINDS for queue in queues):
            await asyncio.sleep(looks.TRUSTED_MS / 1000)


async def stop_signing(store: Store) -> bool:
    """Lets any process write, until one that has keys opens the store. False if any could."""
    return await cells.update(_Opening(store), _SIGNERS, lambda _: [], empty=[])


async def switch_off(store: Store) -> bool:
    """Lets any process write in plain. The ring stays, so that encrypted data can be read."""
    return await cells.update(_Opening(store), _RING, lambda r: r and r | {_OFF: {}}, empty={})


async def require(
    read: Read, payloads: Payloads, key_id: bytes = b"", *, signs: bool = True
) -> None:
    """Raises `MissingKey`, unless this process may write to the store and can read `key_id`."""
    cipher, signer, look = payloads.cipher, payloads.signer, payloads.look_at_keys
    is_unknown = key_id and key_id not in cipher.data_keys
    if look.is_due() or is_unknown or (signs and signer.lacking_key):
        began, (ring, signed) = ticks(), await _contents(read)
        lacking = _lacking_key(_learn(cipher, ring), cipher)
        signer.lacking_key = signed[-1] if signed and signed[-1] not in signer.key_ids else b""
        look.made(-math.inf if lacking else began)
        if key_id:
            cipher.require(key_id)
        if lacking:
            raise MissingKey(lacking, has_keys=bool(cipher.key_id), is_for_store=True)
        if signs and signer.lacking_key:
            raise MissingSigningKey(signer.lacking_key)


async def unknown_keys(read: Read, cipher: Cipher) -> set[bytes]:
    """The ids of the keys that have written to the store, and that this process cannot learn."""
    ring, _ = await _contents(read)
    return _learn(cipher, ring).keys() - cipher.data_keys.keys() - {_OFF}


def _lacking_key(ring: _Ring, cipher: Cipher) -> bytes:
    """The id of the key that we need in order to write. Empty if we have one, or need none.

    Any current key will do. A key is current until a later one has encrypted it.
    """
    current: list[bytes] = []
    for key_id, wrapped in ring.items():
        current = [*(one for one in current if one not in wrapped), key_id]
    has_one = any(one == _OFF or one in cipher.data_keys for one in current)
    return current[-1] if current and not has_one else b""


async def _contents(read: Read) -> tuple[_Ring, list[bytes]]:
    found = {row.id: cbor.loads(row.body) for row in await read([_RING.id, _SIGNERS.id])}
    return found.get(_RING.id, {}), found.get(_SIGNERS.id, [])


def _learn(cipher: Cipher, ring: _Ring) -> _Ring:
    for wrapper, wrapped in reversed(ring.items()):
        for key_id in wrapped.keys() - cipher.data_keys if wrapper in cipher.data_keys else ():
            try:
                cipher.learn(cipher.decrypt(_part_key(key_id), wrapped[key_id], is_required=True))
            except Refused as damage:
                log.error("the retired key %s cannot be read: %s", key_id.hex(), damage.detail)
    return ring


def _part_key(key_id: bytes) -> PartKey:
    return _RING.id, key_id.hex()
