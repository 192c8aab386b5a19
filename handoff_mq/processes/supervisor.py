"""Starts, watches and stops the jobs of a worker, a relay, or both in one.

`processes/jobs.py` lists those jobs.
"""

import asyncio
import concurrent.futures
import contextvars
import logging
from functools import partial

from handoff_mq.admin.monitor import CHECK_SECONDS
from handoff_mq.brokers.port import EVERYONE, Address
from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import GLANCE
from handoff_mq.concurrency.retries import ENDLESS, NONE, supervise
from handoff_mq.concurrency.tasks import cancel, poll_pauses, race
from handoff_mq.concurrency.threads import offload
from handoff_mq.engine import Engine
from handoff_mq.errors import HandoffError
from handoff_mq.processes.jobs import Jobs
from handoff_mq.processes.relay import Relay
from handoff_mq.processes.worker import Worker
from handoff_mq.records.queues import Queue
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.remote.transit import make_transit
from handoff_mq.store.repository import Survey
from handoff_mq.store.watcher import Watcher
from handoff_mq.worker.heartbeat import HEARTBEAT_SECONDS

log = logging.getLogger("handoff_mq")

_IN_FLIGHT_SECONDS = 0.1  # a message that has left its queue may still be on the wire
_SKEW_MS = 2  # a row is dated by its writer's reading of the store's clock, which may be ahead


class Supervisor:
    """Runs one process's jobs on the loop that it was made on, for one `start` and one `stop`."""

    def __init__(self, engine: Engine, *, consumers: bool = True, relay: bool = True) -> None:
        settings = engine.settings
        self._engine = engine
        self._transit = make_transit(settings)
        self._transport = engine.make_transport(settings, self._receive)
        self._repository = engine.begin_service()
        self._watcher = Watcher(self._repository)
        parts = engine, self._watcher, self._transport, self._transit
        self._relay = Relay(*parts) if relay else None
        self.worker = Worker(*parts, consumers=consumers)
        self._heartbeat = self.worker.heartbeat
        self._jobs = Jobs(engine, self._watcher, self._transport, self.worker, self._relay)
        self._monitor, self._chores = self._jobs.monitor, self._jobs.chores
        if self._transit:
            self._heartbeat.tell_others = self._jobs.neighbours.tell
        self._receiving = self._received = 0
        self._taking: list[asyncio.Task[None]] = []
        self._others: list[asyncio.Task[None]] = []
        self._watching: concurrent.futures.Future[None] | None = None

    def start(self) -> None:
        taking, others = list(self._jobs.taking()), list(self._jobs.others())
        self._taking = [asyncio.create_task(supervise(job)) for job in taking]
        self._others = [asyncio.create_task(supervise(job)) for job in others]
        self._watching = contextvars.Context().run(bridge.submit, self._watch())

    async def _watch(self) -> None:
        """Runs on the background loop, and does what a blocked worker's loop leaves undone."""

        async def check_alerts() -> None:
            await self._heartbeat.stand_in()
            # The application's `on_alert` functions must stay off the background loop.
            await offload(lambda: bridge.on_own_loop(self._monitor.check))

        while_stuck = self.worker.watchdog.while_stuck
        await race(
            supervise(self.worker.watchdog.run),
            supervise(partial(while_stuck, self._heartbeat.stand_in, HEARTBEAT_SECONDS)),
            supervise(partial(while_stuck, check_alerts, CHECK_SECONDS)),
        )

    async def stop(self, grace_seconds: float) -> None:
        """Stops taking work, lets running work finish, and then stops the other jobs.

        The relay goes on through the grace period, for what the last handlers send.
        """
        self.worker.lingerers.close()
        try:
            await cancel(self._taking)
            await self._heartbeat.withdraw()
            await self.worker.dispatcher.finish(grace_seconds)
        except asyncio.CancelledError:
            await self.worker.dispatcher.finish(0)
            raise
        finally:
            if self._watching:
                self._watching.cancel()
            await cancel([*self._taking, *self._others])
            await self._engine.limiter.flush()
            await self._engine.counters.write(self._repository)
            await self._transport.close()
            if self._transit:
                await self._transit.close()
            await self._engine.end_service()

    def abandon(self, seconds: float) -> bool:
        """Hand back the running work without the worker's loop, as the process is about to end.

        Blocks another thread for at most `seconds`. Returns whether that was enough.
        """
        withdrawn = bridge.submit(self._heartbeat.withdraw(from_own_loop=False))
        handed_back = bridge.submit(self.worker.watchdog.hand_back_all())
        concurrent.futures.wait([withdrawn, handed_back], seconds)
        if handed_back.done() and (error := handed_back.exception()):
            log.error("cannot hand the running work back", exc_info=error)
            return False
        return handed_back.done()

    async def until_failure(self) -> None:
        """Never returns. Raises the mistake in the settings that has stopped a job."""
        jobs = [*self._taking, *self._others]
        done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_EXCEPTION)
        for job in done:
            job.result()

    def raise_failure(self) -> None:
        for job in (*self._taking, *self._others):
            if job.done() and not job.cancelled():
                job.result()

    async def until_ready(self) -> None:
        """Until the store is open, and every consumer is consuming and has said so."""

        async def ready() -> None:
            await self._repository.reach(ENDLESS)
            pauses = poll_pauses()
            while not self.worker.is_ready:
                await asyncio.sleep(next(pauses))

        await race(ready(), self.until_failure())

    async def problem(self) -> str | None:
        """Why it cannot take work right now."""
        try:
            await self._repository.reach(NONE)
            if self._relay:
                await self._transport.ready()
        except HandoffError as error:
            return str(error)
        return self.worker.problem()

    async def until_drained(self) -> Survey:
        """Waits until nothing is left to do, and returns the queues as they stood then."""
        looks: list[Survey] = []
        self.worker.lingerers.close()

        async def drained() -> None:
            pauses = poll_pauses(GLANCE)
            for scheduler in self._jobs.schedulers:
                await scheduler.catch_up()
            if self._jobs.notifier:
                await self._jobs.notifier.declare()
            while not (left := await self._survey_if_drained()):
                await asyncio.sleep(next(pauses))
            looks.append(left)
            if self._relay and self._relay.sweeper:
                await self._relay.sweeper.sweep()
            await self._monitor.check()

        await race(supervise(drained), self.until_failure())
        for lack in self.worker.missing_keys().values():
            raise lack
        return looks[-1]

    async def _survey_if_drained(self) -> Survey | None:
        def is_idle() -> bool:
            return self.worker.dispatcher.is_idle and not (self._receiving or self._chores.is_busy)

        arrived, was_idle = self._received, is_idle()
        if self._transit and await self._broker_has_more():
            return None
        now, heads, next_expiry = survey = await self._watcher.poll()
        is_still = was_idle and is_idle() and arrived == self._received
        is_expiring = next_expiry is not None and next_expiry <= now
        has_work = any(self._is_ours(queue, at <= now + _SKEW_MS) for queue, at in heads.items())
        if not is_still or is_expiring or has_work:
            return None
        return None if await self._chores.have_work(heads, now + _SKEW_MS) else survey

    async def _broker_has_more(self) -> bool:
        """Whether the broker holds messages from other services, which our store cannot show."""
        addresses = [*map(Address.channel, self.worker.intakes)]
        addresses += self._relay.addresses if self._relay else ()
        if any(await asyncio.gather(*map(self._transport.depth, addresses))):
            return True
        await asyncio.sleep(_IN_FLIGHT_SECONDS)
        return False

    def _is_ours(self, queue: Queue, is_due: bool) -> bool:
        """Whether the queue has work that is due here, or on its way here or through here."""
        is_paused = self.worker.admission.is_paused(queue.channel)
        if self.worker.admission.wants(queue):
            return is_due and not is_paused
        if queue.is_relayed(DeliveryStatus.PENDING):
            return is_due
        if queue.is_relayed(DeliveryStatus.SENT):
            return queue.channel in self.worker.intakes and not is_paused
        return self.worker.holds(queue) or queue.is_relayed(DeliveryStatus.SENDING)

    async def _receive(self, address: Address, body: bytes) -> None:
        if address == EVERYONE:
            return await self._jobs.neighbours.receive(body)
        self._receiving += 1
        try:
            if address.group == "channel":
                await self.worker.receive(address.name, body)
            elif self._relay:
                await self._relay.receive(body)
        finally:
            self._receiving -= 1
            self._received += 1
