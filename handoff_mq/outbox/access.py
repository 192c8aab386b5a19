"""The ways that a write reaches the store: by our own connections, or in a caller's transaction."""

from collections.abc import Awaitable, Sequence
from typing import NamedTuple, Protocol, Self

from handoff_mq.concurrency.retries import RetryBudget
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.records import Records
from handoff_mq.records.rows import Change, PartKey, Row
from handoff_mq.settings import Settings
from handoff_mq.store.repository import Repository


class Insert(NamedTuple):
    """A new delivery and its write. A Redis `MULTI` also needs to know the send behind them."""

    send: Outgoing
    delivery: Delivery
    change: Change

    @classmethod
    def of(cls, send: Outgoing, delivery: Delivery) -> Self:
        return cls(send, delivery, send.change(delivery))


def merged(change: Change | None, inserts: Sequence[Insert]) -> Change:
    if not inserts[0 if change else 1 :]:
        return change or inserts[0].change
    changes = [*([change] if change else []), *(insert.change for insert in inserts)]
    parts = {key: data for one in changes for key, data in one.parts.items()}
    drops = [key for one in changes for key in one.drops]
    return Change([put for one in changes for put in one.puts], parts, drops)


class OwnStore(NamedTuple):
    """What a caller's transaction is checked against before it is joined."""

    settings: Settings
    repository: Repository
    cipher: Cipher


class Access(Protocol):
    """A way to the store. `Direct` is our own, and `transactions/` has the callers'."""

    def now(self) -> Awaitable[int]: ...

    def write(self, change: Change | None, inserts: Sequence[Insert] = ()) -> Awaitable[bool]:
        """All of it, or none of it."""

    def amend(self, change: Change) -> Awaitable[bool]:
        """A signal or a cancel, which others may race for any of its rows."""

    async def read(self, ids: Sequence[str]) -> list[Records]: ...

    async def rows(self, ids: Sequence[str]) -> list[Row]: ...

    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]: ...

    def has_queued(self, handoff_id: str) -> bool:
        """Whether it holds a send of this handoff that its own reads do not show yet."""


class Direct:
    """Our own connections. A write is durable when it returns."""

    def __init__(self, repository: Repository, budget: RetryBudget) -> None:
        self._repository = repository
        self._budget = budget

    def now(self) -> Awaitable[int]:
        return self._repository.now(self._budget)

    def write(self, change: Change | None, inserts: Sequence[Insert] = ()) -> Awaitable[bool]:
        return self._repository.write(merged(change, inserts), self._budget)

    def amend(self, change: Change) -> Awaitable[bool]:
        return self._repository.write(change, self._budget)

    async def read(self, ids: Sequence[str]) -> list[Records]:
        return await self._repository.read_all(ids, self._budget)

    async def rows(self, ids: Sequence[str]) -> list[Row]:
        return await self._repository.rows(ids, self._budget)

    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]:
        return await self._repository.load(keys, size, self._budget)

    def has_queued(self, handoff_id: str) -> bool:
        return False
