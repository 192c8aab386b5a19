"""Runs the follow-ups between services: receipts, questions for them, signals and cancels."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import cbor2

from handoff_mq.brokers.port import Address, Transport
from handoff_mq.concurrency.retries import ENDLESS, log_failure
from handoff_mq.concurrency.tasks import uninterrupted
from handoff_mq.errors import BrokerUnavailable, StoreUnavailable
from handoff_mq.model.envelope import Envelope, PayloadRef
from handoff_mq.model.follow_ups import FORWARDS, QUESTIONS, REPORTS, FollowUp
from handoff_mq.model.queues import Queue
from handoff_mq.model.records import Records, erasure
from handoff_mq.model.rows import Change, Put, Row
from handoff_mq.model.status import Refused
from handoff_mq.model.stored import PROMPT_COPY
from handoff_mq.model.waits import WAIT
from handoff_mq.remote import messages, mirror
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.forwarding import Forwarder
from handoff_mq.remote.receipt import Receipt
from handoff_mq.remote.transit.port import batches
from handoff_mq.settings import Settings
from handoff_mq.steering import prompts
from handoff_mq.storage.error_text import encrypt_text
from handoff_mq.storage.packed import Role
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Claim, Repository
from handoff_mq.storage.watcher import Watcher

log = logging.getLogger("handoff_mq")

_BATCH = 256
_RETRY_MS = 500

Claimed = Sequence[tuple[FollowUp, Records]]
Run = Callable[[Claimed], Awaitable[Sequence[int | None]]]
"""For each follow-up, when it is due again; None once it is done."""


@dataclass(eq=False)
class ReceiptSender:
    """A relay's job wherever there is a real broker. Each follow-up is run at least once."""

    _repository: Repository
    _settings: Settings
    _payloads: Payloads
    _watcher: Watcher
    _transport: Transport
    _copies: Copies

    def __post_init__(self) -> None:
        self.is_busy = False
        self._runs: dict[Queue, Run] = {REPORTS: self._report, QUESTIONS: self._ask}
        self._runs[FORWARDS] = self._forward
        self._forwarder = Forwarder(self._repository, self._payloads, self._copies)
        self._view = self._watcher.view(self._runs.__contains__)

    async def run(self) -> None:
        while True:
            for queue in await self._view.take_due():
                await self._transport.ready()
                self.is_busy = True
                try:
                    await uninterrupted(self._run(queue))
                finally:
                    self.is_busy = False

    async def _run(self, queue: Queue) -> None:
        """A claim only hides follow-ups for a lease, so those of a relay that dies come back."""
        repository = self._repository
        rows = await repository.claim_rows([Claim(queue, queue, _BATCH)], self._settings.lease_ms)
        if len(rows) == _BATCH:
            self._view.offer(queue, repository.clock.now())
        follow_ups = [_follow_up(row) for row in rows]
        found = await repository.read_all([follow_up.handoff for follow_up in follow_ups], ENDLESS)
        now, ours, waiting = repository.clock.now(), [], []
        for row, follow_up, records in zip(rows, follow_ups, found, strict=True):
            if records.newer_queue:  # the follow-up goes back, for a newer relay to take
                waiting.append(_after(row, mirror.next_question(records, follow_up.since, now)))
            else:
                ours.append((row, (follow_up, records)))
        try:
            times = await self._runs[queue]([claimed for _, claimed in ours])
        except (BrokerUnavailable, StoreUnavailable) as outage:
            log_failure(outage)
            times = [repository.clock.now() + _RETRY_MS] * len(ours)
        done = [_after(row, due_at) for (row, _), due_at in zip(ours, times, strict=True)]
        await repository.write_all(done + waiting, ENDLESS)

    async def _ask(self, claimed: Claimed) -> list[int | None]:
        """A duplicate of the envelope is the question. It has no TTL, and no copy of the state."""
        now, questions = self._repository.clock.now(), defaultdict(list)
        times: list[int | None] = []
        for follow_up, records in claimed:
            if envelope := mirror.open_question(records):
                questions[Address.channel(envelope.channel)].append(envelope.encode())
            times.append(mirror.next_question(records, follow_up.since, now) if envelope else None)
        await self._publish(questions)
        return times

    async def _forward(self, claimed: Claimed) -> list[int | None]:
        prepared = [await self._forwarder.prepare(one.handoff, one.since) for one, _ in claimed]
        requests = defaultdict(list)
        for envelope in filter(None, (envelope for envelope, _ in prepared)):
            requests[Address.channel(envelope.channel)].append(envelope.encode())
        await self._publish(requests)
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
        """Copies them to the transit. A wait whose prompt is damaged says so in its place."""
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

    async def _publish(self, items: Mapping[Address, list[bytes]]) -> None:
        if not await messages.publish(self._transport, items, self._settings):
            raise BrokerUnavailable("the broker did not take a receipt, or a question for one")


def _follow_up(row: Row) -> FollowUp:
    try:
        return FollowUp.from_row(row)
    except (Refused, TypeError) as damage:
        log.error("dropping the damaged follow-up %s: %s", row.id, damage)
        return FollowUp(row.id, 0)  # which names no handoff


def _after(row: Row, due_at: int | None) -> Change:
    if due_at is None:
        return erasure(row.id, {row.kind: row.token})
    return Change([Put(row._replace(due_at=due_at), row.token)])
