"""Puts the background jobs together: a worker, a relay, or both in one."""

import asyncio
import concurrent.futures
import contextvars
import logging
from functools import partial

from handoff_mq.admin.monitor import CHECK_SECONDS, Monitor
from handoff_mq.brokers.port import EVERYONE, Address
from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.retries import ENDLESS, NONE, supervise
from handoff_mq.concurrency.tasks import cancel, poll_pauses, race
from handoff_mq.concurrency.threads import offload
from handoff_mq.engine import Engine
from handoff_mq.errors import HandoffError
from handoff_mq.limits.ticket_caller import TicketCaller
from handoff_mq.ordering.sequencer import Sequencer
from handoff_mq.processes.relay import Job, Relay
from handoff_mq.processes.worker import Worker, make_schedulers
from handoff_mq.records.queues import Queue
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.remote.neighbours import Neighbours
from handoff_mq.remote.transit import make_transit
from handoff_mq.store.chores import Chores, Duty
from handoff_mq.store.expiry import Expirer
from handoff_mq.store.repository import Survey
from handoff_mq.store.watcher import Watcher
from handoff_mq.waits.waking import Waker
from handoff_mq.worker.heartbeat import HEARTBEAT_SECONDS
from handoff_mq.worker.notices import Notifier

log = logging.getLogger("handoff_mq")

_IN_FLIGHT_SECONDS = 0.1  # a message that has left its queue may still be on the wire
_SKEW_MS = 2  # a row is stamped by its writer's reading of the store's clock, which may be ahead


class Supervisor:
    """Lives on the event loop that it was made on, for one `start` and one `stop`."""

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
        signer, on_call = engine.payloads.signer, self._heartbeat.poke
        self._neighbours = Neighbours(
            self._repository, settings.service, signer, self._transport, on_call
        )
        self._monitor = Monitor(
            engine.repository, engine.counters, self._watcher, engine.registry.pagers
        )
        registry = engine.registry
        self._schedulers = make_schedulers(engine)
        self._notifier = None
        if registry.on_dead:
            self._notifier = Notifier(registry.on_dead, self._repository, engine.outbox)
        self._chores = Chores(self._repository, self._watcher, self._duties())
        self._receiving = self._received = 0
        self._taking: list[asyncio.Task[None]] = []
        self._others: list[asyncio.Task[None]] = []
        self._watching: concurrent.futures.Future[None] | None = None

    def _duties(self) -> list[Duty]:
        """The table of the chores that this process does."""
        engine, repository = self._engine, self._repository
        return [
            Waker(repository, engine.payloads, engine.settings.lease_ms).duty,
            Sequencer(repository, bool(engine.settings.transit)).duty,
            *(self._relay.duties if self._relay else ()),
            *([self._notifier.duty] if self._notifier else ()),
            TicketCaller(repository, engine.registry.limits).duty,
        ]

    def start(self) -> None:
        watcher = self._watcher
        expirer = Expirer(self._repository, watcher)
        others: list[Job] = [watcher.run, watcher.listen, expirer.run, self._monitor.run]
        others += self._chores.jobs
        if self.worker.runners:
            others.append(self.worker.cancellations.run)
            others.append(partial(self._engine.leases.stand_by, self.worker.reconsider))
        if self._relay:
            others += self._relay.jobs
        if self._transit:
            self._heartbeat.tell_others = self._neighbours.tell
            others.append(self._neighbours.run)
        if self._notifier:
            others.append(self._notifier.keep_declared)
        taking = [*self.worker.jobs, *(scheduler.run for scheduler in self._schedulers)]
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
        """The relay goes on through the grace period, for what the last handlers send."""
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
        """Returns the queues as they stood when it found nothing to do."""
        looks: list[Survey] = []

        async def drained() -> None:
            pauses = poll_pauses(0.05)
            for scheduler in self._schedulers:
                await scheduler.catch_up()
            if self._notifier:
                await self._notifier.declare()
            while not (left := await self._survey_if_drained()):
                await asyncio.sleep(next(pauses))
            looks.append(left)
            if self._relay:
                await self._relay.sweep()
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
        """Our store knows nothing of what other services have sent until it arrives."""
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
            return await self._neighbours.receive(body)
        self._receiving += 1
        try:
            if address.group == "channel":
                await self.worker.receive(address.name, body)
            elif self._relay:
                await self._relay.receive(body)
        finally:
            self._receiving -= 1
            self._received += 1
