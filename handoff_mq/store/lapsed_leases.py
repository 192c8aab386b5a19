"""Takes over records whose leases have run out."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import uninterrupted
from handoff_mq.records.endings import How, Outcome, Policy, decide
from handoff_mq.store.leases import LeaseKeeper
from handoff_mq.store.repository import Claim
from handoff_mq.store.watcher import View

_BATCH = 200


@dataclass(eq=False)
class Rescuer:
    """Ends the attempts of processes that have died or frozen, so that the work can go on."""

    _leases: LeaseKeeper
    _view: View
    """Has the queues of claimed rows to look after."""
    _policy_of: Callable[[str], Policy] = lambda channel: Policy()

    def __post_init__(self) -> None:
        self._repository = self._leases.repository()
        self._steady_since = -math.inf

    async def run(self) -> None:
        while True:
            queues = await self._view.take_due()
            await self._wait_until_steady()
            await self._leases.catch_up()
            await uninterrupted(self._rescue([Claim(queue, queue, _BATCH) for queue in queues]))

    async def _wait_until_steady(self) -> None:
        """No worker could renew a lease during an outage, so give them time to do it now."""
        while self._repository.troubled_at > self._steady_since:
            await self._repository.reach(ENDLESS, writable=True)
            self._steady_since = ticks()
            await asyncio.sleep(min(self._leases.lease_ms / 1000, 3))

    async def _rescue(self, claims: list[Claim]) -> None:
        records = await self._repository.claim(claims, self._leases.lease_ms)
        lapsed, now = Outcome(How.LAPSED), self._repository.clock.now()
        moves = [(r, decide(r, lapsed, self._policy_of(r.envelope.channel), now)) for r in records]
        await self._repository.move_all(moves, ENDLESS)
