"""Does the chores that publish to other services: receipts, questions, signals and cancels."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import cbor2

from handoff_mq.brokers.port import Address, Message, Published, Transport
from handoff_mq.concurrency.clock import BEAT
from handoff_mq.concurrency.retries import ENDLESS, log_failure
from handoff_mq.errors import BrokerUnavailable, StoreUnavailable
from handoff_mq.payloads.error_text import encrypt_text
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.names import new_id
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Records
from handoff_mq.records.rows import Row
from handoff_mq.records.status import Refused
from handoff_mq.records.stored import PROMPT_COPY
from handoff_mq.records.wire import encode_message
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.forwarding import Forwarder
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.rules.follow_ups import FORWARDS, QUESTIONS, REPORTS, FollowUp
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.remote.transit.port import batches
from handoff_mq.settings import Settings
from handoff_mq.store.chores import Again, Duty, claim_and_do
from handoff_mq.store.repository import Repository
from handoff_mq.waits import prompts
from handoff_mq.waits.rules.awaited import WAIT

Claimed = Sequence[tuple[FollowUp, Records]]
Run = Callable[[Claimed], Awaitable[Sequence[int | None]]]
"""For each follow-up, when it is due again; None once it is done."""


async def publish(
    transport: Transport, items: Mapping[Address, list[bytes]], settings: Settings
) -> bool:
    """Publish encoded items with no TTL, several to a message. False if any may be lost."""
    batch = []
    for address, encoded in items.items():
        fitting = settings.max_message_bytes // 2 // max(map(len, encoded))
        most = max(min(settings.pack, fitting), 1)
        for at in range(0, len(encoded), most):
            batch.append(Message(address, new_id(), encode_message(encoded[at : at + most])))
    return not batch or Published.FAILED not in await transport.publish(batch)


@dataclass(eq=False)
class ReceiptSender:
    """Does the `FollowUp` chores. Only a relay that has a real broker runs it."""

    _repository: Repository
    _settings: Settings
    _payloads: Payloads
    _transport: Transport
    _copies: Copies

    def __post_init__(self) -> None:
        self._runs: dict[Queue, Run] = {REPORTS: self._report, QUESTIONS: self._ask}
        self._runs[FORWARDS] = self._forward
        self._forwarder = Forwarder(self._repository, self._payloads, self._copies)
        self.duty = Duty(
            lambda queue, is_due: is_due and queue in self._runs,
            self._do,
            ready=self._transport.ready,
        )

    async def _do(self, queues: Sequence[Queue]) -> Again:
        again, lease_ms = dict[Queue, int](), self._settings.lease_ms
        for queue in queues:
            run = partial(self._run, self._runs[queue])
            again |= await claim_and_do(self._repository, FollowUp, queue, run, claim_ms=lease_ms)
        return again

    async def _run(self, run: Run, follow_ups: Mapping[Row, FollowUp]) -> dict[Row, int | None]:
        repository = self._repository
        found = await repository.read_all([one.handoff for one in follow_ups.values()], ENDLESS)
        try:
            times = await run(list(zip(follow_ups.values(), found, strict=True)))
        except (BrokerUnavailable, StoreUnavailable) as outage:
            log_failure(outage)
            return dict.fromkeys(follow_ups, repository.clock.now() + int(1000 * BEAT))
        return dict(zip(follow_ups, times, strict=True))

    async def _ask(self, claimed: Claimed) -> list[int | None]:
        """Ask for receipts, by publishing each envelope again with no TTL and no state."""
        now = self._repository.clock.now()
        questions = [mirror.open_question(records) for _, records in claimed]
        await self._publish_envelopes(questions)
        return [
            mirror.next_question(records, follow_up.since, now) if question else None
            for (follow_up, records), question in zip(claimed, questions, strict=True)
        ]

    async def _forward(self, claimed: Claimed) -> list[int | None]:
        prepared = [await self._forwarder.prepare(one.handoff, one.since) for one, _ in claimed]
        await self._publish_envelopes([envelope for envelope, _ in prepared])
        return [due_at for _, due_at in prepared]

    async def _report(self, claimed: Claimed) -> list[None]:
        receipts: list[tuple[str, Receipt]] = []
        current: dict[tuple[str, str], Receipt] = {}
        results: dict[tuple[str, str], tuple[Envelope, PayloadRef]] = {}
        for follow_up, records in claimed:
            delivery, execution = records.delivery, records.consumer
            if follow_up.receipt:
                receipts.append((follow_up.to, Receipt.from_wire(follow_up.receipt)))
            elif delivery and execution:
                for to in [follow_up.to] if follow_up.to else delivery.senders:
                    addressed = execution.envelope._replace(sender=to)
                    receipt = await self._with_prompts(Receipt.of(execution), addressed)
                    if (cipher := self._payloads.cipher).key_id:
                        receipt = receipt.with_text(partial(encrypt_text, cipher, receipt.id))
                    current[to, follow_up.handoff] = receipt
                    if execution.result:
                        results[to, follow_up.handoff] = addressed, execution.result
        for key, damage in (await self._copy(list(results.values()))).items():
            detail = f"the handler completed, but its result cannot be read: {damage.detail}"
            current[key] = current[key]._replace(result=None, reason=damage.reason, detail=detail)
        items = defaultdict(list)
        for to, receipt in (*receipts, *((to, receipt) for (to, _), receipt in current.items())):
            signed = self._payloads.signer.sign(receipt)
            items[Address.service(to)].append(cbor2.dumps(signed.to_map()))
        await self._publish(items)
        return [None] * len(claimed)

    async def _with_prompts(self, receipt: Receipt, addressed: Envelope) -> Receipt:
        """Copy its waits' prompts to the transit. A damaged one becomes its wait's `problem`."""
        values, waits, load = {}, [], self._repository.load
        for wait in receipt.open_waits:
            try:
                if wait.prompt:
                    values[wait.prompt[0]] = await prompts.fetch(
                        load, self._payloads, addressed, wait
                    )
                waits.append(wait)
            except Refused as damage:
                waits.append(wait._replace(prompt=(), problem=damage.detail))
        if values:
            await self._copies.put_bytes(addressed, PROMPT_COPY, values)
        return receipt._replace(waits=list(map(WAIT.write, waits)))

    async def _copy(
        self, results: list[tuple[Envelope, PayloadRef]]
    ) -> dict[tuple[str, str], Refused]:
        damaged = {}
        for batch in batches(results, lambda result: result[1].size):
            outcomes = await self._copies.send_out(Role.RESULT, batch)
            for (envelope, _), damage in zip(batch, outcomes, strict=True):
                if damage:
                    damaged[envelope.sender, envelope.id] = damage
        return damaged

    async def _publish_envelopes(self, envelopes: list[Envelope | None]) -> None:
        items = defaultdict(list)
        for envelope in filter(None, envelopes):
            items[Address.channel(envelope.channel)].append(envelope.encode())
        await self._publish(items)

    async def _publish(self, items: Mapping[Address, list[bytes]]) -> None:
        if not await publish(self._transport, items, self._settings):
            raise BrokerUnavailable("the broker did not take a receipt, or a question for one")
