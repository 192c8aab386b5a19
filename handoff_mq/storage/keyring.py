"""The store's note of its keys, which has each retired data key encrypted with a later one.

So a key can be left out of `encryption_keys` once a later one has been first, and no state is
rewritten. A key is never encrypted with an earlier one, which may be the one that has leaked.

The note also says that the store is encrypted. Only a process that has the current key may write
an application's data there, so that none writes it in plain, or with a key that the others lack.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence

import cbor2

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import MissingKey
from handoff_mq.model import cbor, stored
from handoff_mq.model.encryption import Cipher
from handoff_mq.model.names import derive_id, new_token
from handoff_mq.model.queues import Queue
from handoff_mq.model.rows import ABSENT, Change, PartKey, Put, Row
from handoff_mq.model.status import Kind, Refused
from handoff_mq.storage.port import Store

log = logging.getLogger("handoff_mq")

BOARD = Queue.of(Kind.PROCESS, stored.KEYS_BOARD)
_ID = derive_id("", stored.KEYS_BOARD)
_KEPT_MS = 100 * 365 * 86_400_000

LOOK_AGAIN_MS = 5000
"""How long a running process may take to see that the store's keys have changed."""

Read = Callable[[Sequence[str]], Awaitable[list[Row]]]
_Ring = dict[bytes, dict[bytes, bytes]]
"""Each key that has been first, in that order, with the keys that it has encrypted."""
_OFF = b""
"""Is in the ring while encryption is switched off."""


async def register(store: Store, cipher: Cipher) -> None:
    """As a process opens the store: learn the retired keys, and wrap them with our first."""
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
        if not (is_new or lacking or was_off) or await _save(store, ring, rows):
            cipher.admitted_until = ticks() + LOOK_AGAIN_MS
            return


async def switch_off(store: Store) -> bool:
    """Lets any process write, until one that has keys opens the store. False if any could."""
    while True:
        rows = await store.read([_ID])
        if not rows or _OFF in (ring := cbor.loads(rows[0].body)):
            return False
        if await _save(store, ring | {_OFF: {}}, rows):
            return True


async def require(read: Read, cipher: Cipher, key_id: bytes = b"") -> None:
    """Raises `MissingKey`, unless this process may write to the store and can read `key_id`."""
    if ticks() > cipher.admitted_until or (key_id and key_id not in cipher.data_keys):
        if cipher.admitted_until > -math.inf:  # one caller looks, and the others go on
            cipher.admitted_until = ticks() + LOOK_AGAIN_MS
        lacking = _lacking_key(_learn(cipher, await read([_ID])), cipher)
        cipher.admitted_until = -math.inf if lacking else ticks() + LOOK_AGAIN_MS
        if key_id:
            cipher.require(key_id)
        if lacking:
            raise MissingKey(lacking, has_keys=bool(cipher.key_id), is_for_store=True)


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


async def _save(store: Store, ring: _Ring, old: Sequence[Row]) -> bool:
    until = await store.now() + _KEPT_MS
    row = Row(_ID, Kind.PROCESS, BOARD.name, until, None, new_token(), cbor2.dumps(ring))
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
