"""The ways that a write reaches the store: by our own connections, or in a caller's transaction."""

from collections.abc import Sequence
from typing import Protocol

from handoff_mq.model.records import Records
from handoff_mq.model.rows import Change
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.runtime.patience import Patience


class Access(Protocol):
    async def now(self) -> int: ...

    async def write(self, change: Change) -> bool: ...

    async def read(self, ids: Sequence[str]) -> list[Records]: ...

    async def load(self, keys: Sequence[tuple[str, str]], size: int) -> list[bytes | None]: ...


class Direct:
    """Our own connections. A write is durable when it returns."""

    def __init__(self, ledger: Ledger, patience: Patience) -> None:
        self._ledger = ledger
        self._patience = patience

    async def now(self) -> int:
        return await self._ledger.now(self._patience)

    async def write(self, change: Change) -> bool:
        return await self._ledger.write(change, self._patience)

    async def read(self, ids: Sequence[str]) -> list[Records]:
        return await self._ledger.read_all(ids, self._patience)

    async def load(self, keys: Sequence[tuple[str, str]], size: int) -> list[bytes | None]:
        return await self._ledger.load(keys, size, self._patience)
