"""Makes dead letters of handoffs whose deadline passes while they wait, wherever that is."""

from handoff_mq.concurrency.retries import BRIEF, ENDLESS, RetryBudget
from handoff_mq.records.records import Records
from handoff_mq.store.repository import Repository
from handoff_mq.store.watcher import EXPIRIES, Watcher

_BATCH = 500


class Expirer:
    """Runs in every worker and relay. A guarded write lets only one of them end a record."""

    def __init__(self, repository: Repository, watcher: Watcher) -> None:
        self._repository = repository
        self._view = watcher.view(lambda queue: queue == EXPIRIES)

    async def run(self) -> None:
        repository = self._repository
        while True:
            await self._view.take_due()
            rows = await repository.overdue(_BATCH, ENDLESS)
            now = repository.clock.now()
            await repository.move_all(
                [(r, r.expired(now)) for r in await repository.decode(rows)], ENDLESS
            )
            if len(rows) == _BATCH:
                self._view.offer(EXPIRIES, now)


async def read_settled(repository: Repository, handoff_id: str, budget: RetryBudget) -> Records:
    """Settles a passed deadline itself, so that it shows even if nothing else is running."""
    while True:
        records = await repository.read(handoff_id, budget)
        record, now = records.decisive, await repository.now(budget)
        if record is None or record.expires_at is None or now < record.expires_at:
            return records
        await repository.move(record, record.expired(now), BRIEF)
