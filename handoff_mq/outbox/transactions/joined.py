"""What the SQL stores' joined transactions have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from handoff_mq.errors import HandoffFailed
from handoff_mq.outbox.access import Insert, OwnStore, merged
from handoff_mq.payloads.error_text import encrypted
from handoff_mq.records.records import RECORD_KINDS, Records, from_row, group
from handoff_mq.records.rows import Change, PartKey, Row
from handoff_mq.records.status import Refused


class Joined(ABC):
    """Reads go through the caller's connection too, to see what its transaction has written."""

    def __init__(self, own: OwnStore) -> None:
        self._repository = own.repository
        self._cipher = own.cipher

    @abstractmethod
    async def _apply(self, change: Change) -> bool: ...

    @abstractmethod
    async def rows(self, ids: Sequence[str]) -> list[Row]: ...

    @abstractmethod
    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]: ...

    @abstractmethod
    async def _newest(self, queue: str) -> list[Row]: ...

    def has_queued(self, handoff_id: str) -> bool:
        return False

    async def now(self) -> int:
        return await self._repository.now()

    async def write(self, change: Change | None, inserts: Sequence[Insert] = ()) -> bool:
        whole = merged(change and encrypted(self._cipher, change), inserts)
        whole = await self._repository.with_obituary(whole)
        for insert in inserts:
            if insert.delivery.place:
                [whole] = await self._repository.commit_order.applied([whole], self._newest)
                break
        if applied := await self._apply(whole):
            self._repository.wakeups.written([put.row for put in whole.puts], committed=False)
        return applied

    async def amend(self, change: Change) -> bool:
        return await self.write(change)

    async def read(self, ids: Sequence[str]) -> list[Records]:
        rows = [row for row in await self.rows(ids) if row.kind in RECORD_KINDS]
        try:
            found = group(map(from_row, rows))
        except Refused as damage:
            raise HandoffFailed(damage.reason, damage.detail) from damage
        return [found.get(handoff_id, Records()) for handoff_id in ids]
