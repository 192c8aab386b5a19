"""Puts a relay together."""

from collections.abc import Awaitable, Callable
from functools import partial

from handoff_mq.brokers.port import DEAD, Address, Transport
from handoff_mq.engine import Engine
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.relay.lost_messages import LossFinder
from handoff_mq.relay.pruning import keep_pruning
from handoff_mq.relay.returns import Returns
from handoff_mq.relay.shipper import Shipper
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.exports import Exporter, Sweeper
from handoff_mq.remote.receipt_receiver import ReceiptReceiver
from handoff_mq.remote.receipt_sender import ReceiptSender
from handoff_mq.remote.transit.port import Transit
from handoff_mq.settings import EMBEDDED
from handoff_mq.store.chores import Duty
from handoff_mq.store.lapsed_leases import Rescuer
from handoff_mq.store.watcher import Watcher

Job = Callable[[], Awaitable[None]]


def make_quarantine(engine: Engine) -> Quarantine:
    return Quarantine(engine.repository(), engine.payloads, engine.settings.max_message_bytes)


class Relay:
    """The jobs that need a store and a broker, and none of the application's code."""

    def __init__(
        self, engine: Engine, watcher: Watcher, transport: Transport, transit: Transit | None
    ) -> None:
        repository, settings, payloads = engine.repository(), engine.settings, engine.payloads
        copies, quarantine = Copies(repository, payloads, transit), make_quarantine(engine)
        receipts = ReceiptReceiver(repository, payloads, quarantine, copies)
        exporter = Exporter(repository, settings, payloads.signer, copies, self._poke)
        sending = watcher.view(lambda queue: queue.is_relayed(DeliveryStatus.SENDING))
        self._returns = Returns(repository, settings, transport, quarantine, receipts)
        self._sweeper = transit and Sweeper(repository, settings.service, transit)
        self.duties: list[Duty] = []
        self.addresses = [DEAD]
        """The queues that it consumes."""
        self.jobs: list[Job] = [
            Shipper(repository, settings, watcher, transport, exporter, engine.tracer).run,
            Rescuer(engine.leases, sending).run,
            LossFinder(repository, watcher, transport).run,
        ]
        if engine.prunes:
            self.jobs.append(partial(keep_pruning, repository, settings.retention_ms))
        if settings.broker != EMBEDDED:
            sender = ReceiptSender(repository, settings, payloads, transport, copies)
            self.duties.append(sender.duty)
        if self._sweeper:
            self.addresses.append(Address.service(settings.service))
            self.jobs.append(self._sweeper.run)
        self.jobs += [partial(transport.consume, to, lambda: None) for to in self.addresses]

    async def receive(self, body: bytes) -> None:
        await self._returns.receive(body)
        self._poke()

    async def sweep(self) -> None:
        if self._sweeper:
            await self._sweeper.sweep()

    def _poke(self) -> None:
        if self._sweeper:
            self._sweeper.poke()
