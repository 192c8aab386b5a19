"""Changes a cell by a function of what it holds."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import cbor2

from handoff_mq.records import cbor
from handoff_mq.records.cells import FOR_GOOD_MS, Cell
from handoff_mq.records.rows import ABSENT, Change, Row


class Rows(Protocol):
    """A way to the store."""

    def now(self) -> Awaitable[int]: ...

    def rows(self, ids: Sequence[str]) -> Awaitable[list[Row]]: ...

    def write(self, change: Change) -> Awaitable[bool]: ...


async def update(store: Rows, cell: Cell, fn: Callable[[Any], Any], *, empty: object) -> bool:
    """Returns whether it changed. `fn` is called again whenever another writer has come first.

    A cell that holds `empty` has no row. Any other is kept for good.
    """
    nothing = cbor2.dumps(empty)
    while True:
        rows = await store.rows([cell.id])
        old, token = (rows[0].body, rows[0].token) if rows else (nothing, ABSENT)
        put = cell.put(fn(cbor.loads(old)), await store.now() + FOR_GOOD_MS, token)
        if put.row.body == old:
            return False
        if await store.write(Change([put], erase=cell.id if put.row.body == nothing else None)):
            return True
