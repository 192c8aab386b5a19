"""Puts the background jobs together: a worker, a relay, or both in one."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from handoff_mq.consumer.beacon import Beacon
from handoff_mq.consumer.dispatcher import Dispatcher
from handoff_mq.consumer.handler import HandlerStation
from handoff_mq.consumer.inbox import Inbox
from handoff_mq.consumer.intake import Intake
from handoff_mq.consumer.sinks import SinkStation
from handoff_mq.consumer.specs import Registry
from handoff_mq.model.rows import Queue, parse_queue
from handoff_mq.model.status import DeliveryStatus
from handoff_mq.outbox.writer import Outbox
from handoff_mq.relay import shipper
from handoff_mq.relay.expiry import Expirer
from handoff_mq.relay.losses import LossFinder
from handoff_mq.relay.pruning import keep_pruning
from handoff_mq.relay.shipper import Shipper, relayed
from handoff_mq.runtime.patience import ENDLESS, supervise
from handoff_mq.runtime.presence import Offer
from handoff_mq.runtime.rescue import Rescuer
from handoff_mq.runtime.tasks import cancel, poll_pauses, race
from handoff_mq.runtime.watcher import Watcher
from handoff_mq.transports import make_transport
from handoff_mq.transports.port import DEAD, Address

Job = Callable[[], Awaitable[None]]


class Service:
    """Lives on the event loop that it was made on, for one `start` and one `stop`."""

    def __init__(
        self, outbox: Outbox, registry: Registry, *, consumers: bool = True, relay: bool = True
    ) -> None:
        engine = self._engine = outbox.engine
        self._relay = relay
        self._inbox = Inbox(engine)
        self._transport = make_transport(engine.settings, self._receive)
        self._watcher = Watcher(engine.ledger())
        specs = registry.consumers.values() if consumers else ()
        self._handlers = {spec.route.name: HandlerStation(outbox, spec, registry) for spec in specs}
        sinks = [SinkStation(engine, spec, registry) for spec in registry.sinks.values()]
        self._dispatcher = Dispatcher(engine, self._watcher, [*self._handlers.values(), *sinks])
        self._beacon = Beacon(engine, self._offers)
        self._dispatcher.on_change = self._beacon.poke
        self._intakes = {
            name: Intake(engine, self._transport, name, self._dispatcher.target, self._beacon.poke)
            for name in self._handlers
        }
        self._taking: list[asyncio.Task[None]] = []
        self._others: list[asyncio.Task[None]] = []

    def start(self) -> None:
        engine, watcher, dispatcher = self._engine, self._watcher, self._dispatcher
        rescuer = Rescuer(engine, watcher.view(dispatcher.holds), dispatcher.lapsed)
        taking: list[Job] = [dispatcher.run, rescuer.run, self._beacon.run]
        taking += [intake.run for intake in self._intakes.values()]
        others: list[Job] = [watcher.run, watcher.listen, Expirer(engine, watcher).run]
        if self._relay:
            sending = watcher.view(partial(relayed, DeliveryStatus.SENDING))
            others += [
                Shipper(engine, watcher, self._transport).run,
                Rescuer(engine, sending, shipper.lapsed).run,
                LossFinder(engine, watcher, self._transport).run,
                lambda: self._transport.consume(DEAD, lambda: None),
                lambda: keep_pruning(engine),
            ]
        self._taking = [asyncio.create_task(supervise(job)) for job in taking]
        self._others = [asyncio.create_task(supervise(job)) for job in others]

    async def stop(self, grace_seconds: float) -> None:
        """The relay goes on through the grace period, for what the last handlers send."""
        try:
            await cancel(self._taking)
            await self._beacon.withdraw()
            await self._dispatcher.finish(grace_seconds)
        except asyncio.CancelledError:
            await self._dispatcher.finish(0)
            raise
        finally:
            await cancel([*self._taking, *self._others])
            await self._transport.close()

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
            await self._engine.ledger().ask(lambda store: store.now(), ENDLESS)
            pauses = poll_pauses()
            while self._beacon.reported.keys() != self._handlers.keys():
                await asyncio.sleep(next(pauses))

        await race(ready(), self.until_failure())

    async def until_drained(self) -> None:
        async def drained() -> None:
            pauses = poll_pauses(0.05)
            while True:
                was_idle = self._dispatcher.is_idle
                heads = await self._watcher.poll()
                expiring = heads.next_expiry is not None and heads.next_expiry <= heads.now
                if (
                    was_idle
                    and self._dispatcher.is_idle
                    and not expiring
                    and not any(
                        self._is_ours(parse_queue(name), at <= heads.now)
                        for name, at in heads.due.items()
                    )
                ):
                    return
                await asyncio.sleep(next(pauses))

        await race(supervise(drained), self.until_failure())

    def _is_ours(self, queue: Queue, is_due: bool) -> bool:
        """Whether the queue has work that is due here, or on its way here or through here."""
        if self._dispatcher.target(queue) or relayed(DeliveryStatus.PENDING, queue):
            return is_due
        if relayed(DeliveryStatus.SENT, queue):
            return queue.channel in self._handlers
        return self._dispatcher.holds(queue) or relayed(DeliveryStatus.SENDING, queue)

    async def _receive(self, address: Address, body: bytes) -> None:
        count = await self._inbox.receive(address, body)
        if intake := self._intakes.get(address.name):
            intake.accepted(count)

    def _offers(self) -> dict[str, Offer]:
        return {
            name: Offer(
                handler.route.state.oldest_version,
                handler.route.state.version,
                self._dispatcher.free_slots(name),
                handler.concurrency,
            )
            for name, handler in self._handlers.items()
            if self._intakes[name].is_consuming
        }
