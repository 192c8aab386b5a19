"""Puts the parts of a relay together. `processes/jobs.py` lists the jobs that run them."""

from handoff_mq.brokers.port import DEAD, Address, Transport
from handoff_mq.engine import Engine
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.relay.returns import Returns
from handoff_mq.relay.shipper import Shipper
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.exports import Exporter, Sweeper
from handoff_mq.remote.receipt_receiver import ReceiptReceiver
from handoff_mq.remote.receipt_sender import ReceiptSender
from handoff_mq.remote.transit.port import Transit
from handoff_mq.store.watcher import Watcher


def make_quarantine(engine: Engine) -> Quarantine:
    return Quarantine(engine.repository(), engine.payloads, engine.settings.max_message_bytes)


class Relay:
    """The parts that need a store and a broker, and none of the application's code."""

    def __init__(
        self, engine: Engine, watcher: Watcher, transport: Transport, transit: Transit | None
    ) -> None:
        repository, settings, payloads = engine.repository(), engine.settings, engine.payloads
        copies, quarantine = Copies(repository, payloads, transit), make_quarantine(engine)
        receipts = ReceiptReceiver(repository, payloads, quarantine, copies)
        exporter = Exporter(repository, settings, payloads.signer, copies, self._poke)
        self._returns = Returns(repository, settings, transport, quarantine, receipts)
        self.shipper = Shipper(repository, settings, watcher, transport, exporter, engine.tracer)
        self.receipt_sender = ReceiptSender(repository, settings, payloads, transport, copies)
        self.sweeper = Sweeper(repository, settings.service, transit) if transit else None
        self.addresses = [DEAD, Address.service(settings.service)] if transit else [DEAD]
        """The broker's queues that it consumes."""

    async def receive(self, body: bytes) -> None:
        await self._returns.receive(body)
        self._poke()

    def _poke(self) -> None:
        if self.sweeper:
            self.sweeper.poke()
