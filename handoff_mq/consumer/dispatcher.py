"""Claims as much work as there are free slots, for all consumers and sinks at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from handoff_mq.consumer.shift import Shift, Stop
from handoff_mq.consumer.station import Station
from handoff_mq.model.crashes import runs_alone
from handoff_mq.model.records import Record
from handoff_mq.model.rows import Queue
from handoff_mq.runtime.clock import ticks
from handoff_mq.runtime.engine import Engine
from handoff_mq.runtime.patience import complain
from handoff_mq.runtime.tasks import WIND_DOWN_SECONDS, cancel, uninterrupted
from handoff_mq.runtime.watcher import Watcher
from handoff_mq.stores.port import Take
from handoff_mq.telemetry.signals import Timing

_MOST_PER_CLAIM = 256


class Dispatcher:
    def __init__(self, engine: Engine, watcher: Watcher, stations: Sequence[Station]) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called when a station fills up, or has a free slot again."""
        self._engine = engine
        self._stations = {station.name: station for station in stations}
        self._view = watcher.view(lambda queue: self.target(queue) is not None)
        self._busy: Counter[str] = Counter()
        self._shifts: dict[asyncio.Task[None], Shift] = {}
        self._alone = False
        self._claiming = False

    @property
    def is_idle(self) -> bool:
        return not self._shifts and not self._claiming

    def free_slots(self, name: str) -> int:
        return 0 if self._alone else self._stations[name].concurrency - self._busy[name]

    def target(self, queue: Queue) -> Queue | None:
        station = self._stations.get(queue.channel)
        return station.claims(queue) if station else None

    def holds(self, queue: Queue) -> bool:
        return queue.channel in self._stations and self._stations[queue.channel].holds(queue)

    def lapsed(self, record: Record, now: int) -> Record:
        after: Record = self._stations[record.envelope.channel].lapsed(record, now)
        return after

    async def run(self) -> None:
        while True:
            due = self._view.due()
            if limits := self._plan(due):
                await uninterrupted(self._claim(limits))
            else:
                await self._view.changed(since=due)

    def _plan(self, due: list[Queue]) -> dict[Queue, int]:
        """How many rows to take from each queue."""
        if suspects := [queue for queue in due if runs_alone(queue)]:
            # It may be what keeps killing workers. Let the others finish, then run only that.
            return {} if self._shifts else {suspects[0]: 1}
        limits: dict[Queue, int] = {}
        served = set()
        for queue in due:
            if queue.channel not in served and (free := self.free_slots(queue.channel)):
                limits[queue] = min(free, _MOST_PER_CLAIM)
                served.add(queue.channel)
        return limits

    async def _claim(self, limits: dict[Queue, int]) -> None:
        ledger = self._engine.ledger()
        takes = []
        for queue, limit in limits.items():
            self._view.take(queue)
            takes.append(Take(queue.name, (self.target(queue) or queue).name, limit))
        self._claiming = True
        try:
            records = await ledger.claim(takes, self._engine.settings.lease_ms)
        finally:
            self._claiming = False
        claimed = Counter(record.envelope.channel for record in records)
        for queue, limit in limits.items():
            if claimed[queue.channel] == limit:
                self._view.offer(queue, ledger.clock.now())  # there may be more
        self._alone = bool(records) and any(map(runs_alone, limits))
        for record in records:
            self._start(self._stations[record.envelope.channel], record)

    def _start(self, station: Station, record: Record) -> None:
        shift = Shift()
        self._shifts[asyncio.create_task(self._work(station, record, shift))] = shift
        self._busy[station.name] += 1
        if not self.free_slots(station.name):
            self.on_change()

    async def _work(self, station: Station, record: Record, shift: Shift) -> None:
        try:
            began = ticks()
            with self._engine.tracer.process(record.envelope):
                await station.work(record, shift)
            self._engine.signals.time(Timing.PROCESSING, station.name, ticks() - began)
            await shift.wait_out()  # a thread past its timeout still fills its slot
        except Exception as error:
            complain(error)  # the lease will run out, and the record be taken again
        finally:
            if not self.free_slots(station.name):
                self.on_change()
            self._busy[station.name] -= 1
            self._alone = False
            del self._shifts[asyncio.current_task()]  # type: ignore[arg-type]
            self._view.poke()

    async def finish(self, grace_seconds: float) -> None:
        """Call once `run` has stopped. Waits for the running work, then hands the rest back."""
        try:
            if self._shifts and grace_seconds:
                await asyncio.wait(list(self._shifts), timeout=grace_seconds)
        finally:
            shifts = dict(self._shifts)
            for shift in shifts.values():
                shift.stop(Stop.SHUTDOWN)
                shift.is_abandoned = True
            if shifts:
                await asyncio.wait(shifts, timeout=WIND_DOWN_SECONDS + 2)
            await cancel(shifts)
            for shift in shifts.values():
                if shift.task:
                    shift.task.cancel()
