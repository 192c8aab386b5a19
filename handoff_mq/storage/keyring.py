"""The store's note of its keys, which has each retired data key encrypted with a later one.

So a key can be left out of `encryption_keys` once a later one has been first, and no state is
rewritten. A key is never encrypted with an earlier one, which may be the one that has leaked.

The note also says that the store is encrypted. Only a process that has the current key may write
an application's data there, so that none writes it in plain, or with a key that the others lack.

A second note does the same for signing keys, or else an unsigned send would be a dead letter.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence

import cbor2

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import MissingKey, MissingSigningKey
from handoff_mq.model import cbor, stored
from handoff_mq.model.encryption import Cipher
from handoff_mq.model.names import derive_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.records import RECORD_KINDS
from handoff_mq.model.rows import ABSENT, Change, PartKey, Put, Row
from handoff_mq.model.signing import Signer
from handoff_mq.model.status import Kind, Refused
from handoff_mq.storage import looks
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.port import Store

log = logging.getLogger("handoff_mq")

BOARD = Queue.of(Kind.PROCESS, stored.KEYS_BOARD)
_ID, _SIGNING_ID = derive_id("", stored.KEYS_BOARD), derive_id("", stored.SIGNING_BOARD)
_KEPT_MS = 100 * 365 * 86_400_000

Read = Callable[[Sequence[str]], Awaitable[list[Row]]]
_Ring = dict[bytes, dict[bytes, bytes]]
"""Each key that has been first, in that order, with the keys that it has encrypted."""
_OFF = b""
"""Is in the ring while encryption is switched off."""


async def register(store: Store, payloads: Payloads) -> None:
    """Notes our keys, as this process opens the store."""
    if payloads.signer.has_keys:
        await _register_signer(store, payloads.signer)
    if payloads.cipher.key_id:
        await _register_cipher(store, payloads.cipher)


async def _register_signer(store: Store, signer: Signer) -> None:
    """The note lists each key that has been first. Only a holder of its last may add one."""
    while True:
        noted = cbor.loads(rows[0].body) if (rows := await store.read([_SIGNING_ID])) else []
        first = signer.key_ids[0]
        if first in noted or (noted and noted[-1] not in signer.key_ids):
            return
        if await _save(store, stored.SIGNING_BOARD, [*noted, first], rows):
            return


async def _register_cipher(store: Store, cipher: Cipher) -> None:
    """Learns the retired keys, and wraps them with our first."""
    while True:
        rows = await store.read([_ID])
        if _lacking_key(ring := _learn(cipher, rows), cipher):
            return  # it may still read, and `require` refuses its writes
        if was_off := ring.pop(_OFF, None) is not None:
            ring.pop(cipher.key_id, None)
        is_new, order = cipher.key_id not in ring, [*ring, cipher.key_id]
        earlier = cipher.data_keys if is_new else order[: order.index(cipher.key_id)]
        wrapped = ring.setdefault(cipher.key_id, {})
        lacking = cipher.data_keys.keys() & set(earlier) - {cipher.key_id, *wrapped}
        wrapped |= {one: cipher.encrypt(_place(one), cipher.data_keys[one]) for one in lacking}
        if not (is_new or lacking or was_off) or await _save(store, stored.KEYS_BOARD, ring, rows):
            break
    if was_off or not rows:
        queues = map(Queue.named, (await store.heads("")).due)
        if any(queue.kind in RECORD_KINDS for queue in queues):
            await asyncio.sleep(looks.TRUSTED_MS / 1000)


async def stop_signing(store: Store) -> bool:
    """Lets any process write, until one that has keys opens the store. False if any could."""
    while True:
        rows = await store.read([_SIGNING_ID])
        if not (rows and cbor.loads(rows[0].body)):
            return False
        if await _save(store, stored.SIGNING_BOARD, [], rows):
            return True


async def switch_off(store: Store) -> bool:
    """Lets any process write, until one that has keys opens the store. False if any could."""
    while True:
        rows = await store.read([_ID])
        if not rows or _OFF in (ring := cbor.loads(rows[0].body)):
            return False
        if await _save(store, stored.KEYS_BOARD, ring | {_OFF: {}}, rows):
            return True


async def require(
    read: Read, payloads: Payloads, key_id: bytes = b"", *, signs: bool = True
) -> None:
    """Raises `MissingKey`, unless this process may write to the store and can read `key_id`."""
    cipher, signer, look = payloads.cipher, payloads.signer, payloads.look_at_keys
    is_unknown = key_id and key_id not in cipher.data_keys
    if look.is_due() or is_unknown or (signs and signer.lacking_key):
        began, rows = ticks(), await read([_ID, _SIGNING_ID])
        lacking = _lacking_key(_learn(cipher, [row for row in rows if row.id == _ID]), cipher)
        signed = [one for row in rows if row.id == _SIGNING_ID for one in cbor.loads(row.body)]
        signer.lacking_key = signed[-1] if signed and signed[-1] not in signer.key_ids else b""
        look.made(-math.inf if lacking else began)
        if key_id:
            cipher.require(key_id)
        if lacking:
            raise MissingKey(lacking, has_keys=bool(cipher.key_id), is_for_store=True)
        if signs and signer.lacking_key:
            raise MissingSigningKey(signer.lacking_key)


async def unknown_keys(read: Read, cipher: Cipher) -> set[bytes]:
    """Those that have written to the store, and that this process has no way to learn."""
    return _learn(cipher, await read([_ID])).keys() - cipher.data_keys.keys() - {_OFF}


def _lacking_key(ring: _Ring, cipher: Cipher) -> bytes:
    """A key is current until a later one has encrypted it. Empty if we have one, or need none."""
    current: list[bytes] = []
    for key_id, wrapped in ring.items():
        current = [*(one for one in current if one not in wrapped), key_id]
    has_one = any(one == _OFF or one in cipher.data_keys for one in current)
    return current[-1] if current and not has_one else b""


async def _save(store: Store, board: str, note: object, old: Sequence[Row]) -> bool:
    until, queue = await store.now() + _KEPT_MS, Queue.of(Kind.PROCESS, board).name
    row = Row(
        derive_id("", board), Kind.PROCESS, queue, until, None, new_token(), cbor2.dumps(note)
    )
    return all(await store.write([Change([Put(row, old[0].token if old else ABSENT)])]))


def _learn(cipher: Cipher, rows: Sequence[Row]) -> _Ring:
    ring: _Ring = cbor.loads(rows[0].body) if rows else {}
    for wrapper, wrapped in reversed(ring.items()):
        for key_id in wrapped.keys() - cipher.data_keys if wrapper in cipher.data_keys else ():
            try:
                cipher.learn(cipher.decrypt(_place(key_id), wrapped[key_id], is_required=True))
            except Refused as damage:
                log.error("the retired key %s cannot be read: %s", key_id.hex(), damage.detail)
    return ring


def _place(key_id: bytes) -> PartKey:
    return _ID, key_id.hex()
