"""The store's note of retired data keys, each encrypted with a key that came after it.

So a key can be left out of `encryption_keys` once a later one has been first, and no state is
rewritten. A key is never encrypted with an earlier one, which may be the one that has leaked.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence

import cbor2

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

_Ring = dict[bytes, dict[bytes, bytes]]
"""Each key that has been first, in that order, with the keys that it has encrypted."""


async def register(store: Store, cipher: Cipher) -> None:
    """As a process opens the store: learn the retired keys, and wrap them with our first."""
    while True:
        rows = await store.read([_ID])
        ring = _learn(cipher, rows)
        is_new, order = cipher.key_id not in ring, [*ring, cipher.key_id]
        earlier = cipher.data_keys if is_new else order[: order.index(cipher.key_id)]
        wrapped = ring.setdefault(cipher.key_id, {})
        lacking = cipher.data_keys.keys() & set(earlier) - {cipher.key_id, *wrapped}
        if later := order[order.index(cipher.key_id) + 1 : -1]:
            log.warning(
                "the key %s has been first since the one that is first here; what it wrote can be "
                "read only while it is among encryption_keys, so to go back, use a third key",
                later[-1].hex(),
            )
        if not (is_new or lacking):
            return
        wrapped |= {one: cipher.encrypt(_place(one), cipher.data_keys[one]) for one in lacking}
        until = await store.now() + _KEPT_MS
        row = Row(_ID, Kind.PROCESS, BOARD.name, until, None, new_token(), cbor2.dumps(ring))
        if all(await store.write([Change([Put(row, rows[0].token if rows else ABSENT)])])):
            return


async def require(
    read: Callable[[Sequence[str]], Awaitable[list[Row]]], cipher: Cipher, key_id: bytes
) -> None:
    """Raises `MissingKey`, after a look at whether the key has been wrapped since we opened."""
    if key_id and key_id not in cipher.data_keys:
        if cipher.key_id:
            _learn(cipher, await read([_ID]))
        cipher.require(key_id)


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
