"""What comes back to a sender: the broker's dead letters, and other services' receipts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from handoff_mq.brokers.port import Address, Transport
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.errors import BrokerUnavailable
from handoff_mq.inbox.rules import take_back
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.status import Refused
from handoff_mq.remote import receipt_sender
from handoff_mq.remote.receipt_receiver import ReceiptReceiver
from handoff_mq.remote.rules.acceptance import is_foreign
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.settings import Settings
from handoff_mq.store.repository import Repository


def _read(item: Any) -> Envelope | Receipt:
    is_receipt = type(item) is dict and "status" in item
    return Receipt.from_wire(item) if is_receipt else Envelope.from_wire(item)


@dataclass(eq=False)
class Returns:
    """Puts a dead-lettered delivery back in the outbox, or ends it if its deadline has passed."""

    _repository: Repository
    _settings: Settings
    _transport: Transport
    _quarantine: Quarantine
    _receipts: ReceiptReceiver

    async def receive(self, body: bytes) -> None:
        items = await self._quarantine.readable("", body, _read)
        if envelopes := [item for item in items if isinstance(item, Envelope)]:
            await self._take_back(envelopes)
        await self._receipts.receive(item for item in items if isinstance(item, Receipt))

    async def _take_back(self, envelopes: Sequence[Envelope]) -> None:
        found = await self._repository.read_all([envelope.id for envelope in envelopes], ENDLESS)
        now = await self._repository.now(ENDLESS)
        moves, others = [], defaultdict(list)
        for envelope, records in zip(envelopes, found, strict=True):
            if is_foreign(envelope, records, self._settings.service):
                others[Address.service(envelope.sender)].append(envelope.encode())
                continue
            try:
                self._quarantine.require_genuine(envelope, records)
            except Refused as refusal:
                await self._quarantine.keep_envelope(envelope, refusal)
                continue
            if records.delivery and (after := take_back(envelope, records, now)):
                moves.append((records.delivery, after))
        # A write fails only if the delivery was accepted, expired or published again meanwhile.
        await self._repository.move_all(moves, ENDLESS)
        if not await receipt_sender.publish(self._transport, others, self._settings):
            raise BrokerUnavailable("cannot pass a dead letter on to the service that sent it")
