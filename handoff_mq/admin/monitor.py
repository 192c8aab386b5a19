"""Watches from inside a worker or relay: samples the backlog, feeds the gauges, and pages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from handoff_mq.admin.alerts import Alert
from handoff_mq.admin.overview import MOST_COUNTED, is_backlog, overview
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.records.cells import Cell, board
from handoff_mq.records.names import derive_id
from handoff_mq.records.records import removal
from handoff_mq.records.rows import ABSENT, Change
from handoff_mq.steps.failures import locate
from handoff_mq.store.counters import Counters
from handoff_mq.store.repository import CurrentRepository
from handoff_mq.store.watcher import Watcher
from handoff_mq.telemetry.metrics import Level, set_gauges
from handoff_mq.telemetry.providers import has_metrics

log = logging.getLogger("handoff_mq")

Pager = Callable[[Alert], Awaitable[object]]

CHECK_SECONDS = 10
_PAGING_MS = 60_000
"""How long an alert belongs to the process that is paging it. The call gets half of that."""
_REMIND_MS = 3_600_000


@dataclass(eq=False)
class Monitor:
    """Looks at every channel now and then, and at once when this process counts trouble.

    `check` may be called on any loop, so that alerts go out while the worker's is blocked.
    """

    _repository: CurrentRepository
    _counters: Counters
    _watcher: Watcher
    _pagers: Mapping[str, Pager]

    def __post_init__(self) -> None:
        self._backlog = self._watcher.view(is_backlog)

    async def run(self) -> None:
        loop, trouble = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            call_soon(loop, trouble.set)

        self._counters.on_trouble.add(wake)
        try:
            while True:
                await self.check()
                await wait_for(trouble, CHECK_SECONDS)
                await self._sample_backlog()
        finally:
            self._counters.on_trouble.discard(wake)

    async def _sample_backlog(self) -> None:
        if queues := self._backlog.due():
            repository = self._repository()
            counts = await repository.count(queues, repository.clock.now(), MOST_COUNTED)
            repository.metrics.level(Level.BACKLOG, "", sum(counts))

    async def check(self) -> None:
        if self._pagers or has_metrics():
            await self._counters.write(self._repository())
            found = await overview(self._repository(), finished=False)
            set_gauges(self, {channel.name: channel.signals for channel in found.channels})
            for name, pager in self._pagers.items():
                await self._page(name, pager, found.alerts)

    async def _page(self, name: str, pager: Pager, alerts: list[Alert]) -> None:
        """Call one `on_alert` function for each alert that is new, or is due a reminder.

        Every process sees the same alerts, so only the one that writes an alert's cell calls it.
        """
        repository, queue = self._repository(), board(f"paged-{derive_id('', name)[:8]}")
        paged = {row.id: row for row in await repository.newest(queue, 5000)}
        for alert in alerts:
            cell = Cell(queue, derive_id("", name, alert.name, alert.channel))
            old, now = paged.pop(cell.id, None), repository.clock.now()
            if old and old.due_at > now:
                continue
            paging = cell.put(None, now + _PAGING_MS, old.token if old else ABSENT)
            if await repository.write(Change([paging])):
                quiet_for = _REMIND_MS if await _call(name, pager, alert) else 0
                await repository.write(Change([cell.put(None, now + quiet_for, paging.row.token)]))
        for row in paged.values():  # these have cleared
            await repository.write(removal(row))


async def _call(name: str, pager: Pager, alert: Alert) -> bool:
    try:
        async with asyncio.timeout(_PAGING_MS / 2000):
            await pager(alert)
    except Exception as error:
        log.error("%s failed on %s, and will be called again: %s", name, alert.name, locate(error))
        return False
    return True
