"""Signals and cancels for a handoff that another service runs.

The sender stores such a request first, and forwards it until the receiver has answered. The
receiver's store decides whether it wins, and the answer comes back as a verdict in a receipt.
"""

import logging
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.error_text import encrypt_text
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.envelope import NOTHING, Envelope
from handoff_mq.records.history import noted
from handoff_mq.records.names import new_token
from handoff_mq.records.records import Records, has_ended, is_cancelled, put
from handoff_mq.records.rows import Change
from handoff_mq.records.status import DeliveryStatus, Refused
from handoff_mq.records.stored import SIGNAL_COPY
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.rules.acceptance import accept_cancelled, difference, report
from handoff_mq.remote.rules.receipt import MISSING, Receipt, Requests, SignalRef, Verdicts
from handoff_mq.store.repository import Repository
from handoff_mq.waits import cancels
from handoff_mq.waits.rules.cancelling import may_run_elsewhere
from handoff_mq.waits.rules.mailbox import Mailbox, Signal, signal_key
from handoff_mq.waits.signals import Signals, Standing, read_standing

log = logging.getLogger("handoff_mq")

_MOST_SIGNALS = 50
_SOON_MS, _LONGEST_UNSENT_MS = 100, 60_000


@dataclass(eq=False)
class Forwarder:
    """The sender's side: makes the envelopes that carry requests, and stores their verdicts."""

    _repository: Repository
    _payloads: Payloads
    _copies: Copies

    def __post_init__(self) -> None:
        self._access = Direct(self._repository, ENDLESS)
        self._signals = Signals(self._access, self._payloads)

    async def prepare(self, handoff_id: str, since: int) -> tuple[Envelope | None, int | None]:
        """The envelope to publish now, if any, and when to look again, if ever."""
        [(records, mailbox)] = await read_standing(self._access, [handoff_id])
        now, delivery = self._repository.clock.now(), records.delivery
        is_here = records.consumer and not records.consumer.remote
        if is_here or not (mailbox.unanswered or mailbox.cancel):
            return None, None
        if not (delivery and may_run_elsewhere(records)):
            if delivery and (has_ended(delivery) or not delivery.envelope.sender):
                return None, now + _LONGEST_UNSENT_MS if records.dead_letter else None
            return None, _when_it_may_be_sent(records, since, now)
        if delivery.status is DeliveryStatus.CANCELLED:
            await self._copies.withdraw_state(delivery.envelope)
        cancel = list(mailbox.cancel)
        if cancel and delivery.envelope.key_id:  # or else its receiver may have no keys
            cancel[0] = encrypt_text(self._payloads.cipher, handoff_id, cancel[0])
        requests = Requests(await self._copy_signals(delivery.envelope, mailbox), cancel)
        if not any(requests):
            return None, None
        envelope = delivery.envelope._replace(requests=requests.to_map())
        return self._payloads.signer.sign(envelope), mirror.next_question(records, since, now)

    async def _copy_signals(self, envelope: Envelope, mailbox: Mailbox) -> list[SignalRef]:
        refs, values = [], {}
        for name in islice(mailbox.unanswered, _MOST_SIGNALS):
            try:
                signal = await self._signals.read(envelope.id, name, trusting=False)
                if signal is None or signal.data is None:
                    continue
                data = self._signals.value(envelope.id, signal, is_encrypted=envelope.key_id)
            except Refused as damage:
                log.error("a signal for %s cannot be forwarded: %s", envelope.id, damage)
                continue
            digest = self._payloads.cipher.keyed(sha256(data).digest())
            size = len(data)
            refs.append(SignalRef(name, signal.token, digest, size, signal.is_json, signal.answers))
            values[digest] = data
        if values:
            await self._copies.put_bytes(envelope, SIGNAL_COPY, values)
        return refs

    async def settle(self, receipt: Receipt) -> None:
        while True:
            [standing] = await read_standing(self._access, [receipt.id])
            write = _settled(receipt, standing, self._repository.clock.now())
            if write is None or await self._access.amend(write):
                return


def _when_it_may_be_sent(records: Records, since: int, now: int) -> int:
    """When to look again at a request whose handoff has not left this store.

    The request is held back until then, since a worker of this store may yet take the handoff.
    """
    due_at = records.delivery.due_at if records.delivery else 0
    is_delayed = records.delivery and records.delivery.status is DeliveryStatus.PENDING
    pause = min(max((now - max(since, due_at)) // 10, _SOON_MS), _LONGEST_UNSENT_MS)
    return max(now, due_at if is_delayed else 0) + pause


def _settled(receipt: Receipt, standing: Standing, now: int) -> Change | None:
    """The write that stores a receipt's verdicts, or None if they are nothing new.

    A signal that has lost is deleted here, and the mirror's history says that it came too late.
    """
    (records, old), (signals, cancel) = standing, Verdicts.from_map(receipt.verdicts)
    answers = {name: won for name, token, won, *_ in signals if old.unanswered.get(name) == token}
    new = old._replace(unanswered={n: t for n, t in old.unanswered.items() if n not in answers})
    lost = [f"the signal {name!r}" for name, won in answers.items() if not won]
    if cancel and old.cancel and cancel[0] >= old.cancel[1]:
        new = new._replace(cancel=(), has_cancel_won=cancel[1])
        lost += [] if cancel[1] or cancel[0] else ["the cancel"]
    if not answers and new.cancel == old.cancel:
        return None
    puts = [new.put(receipt.id, now)]
    if lost and (record := records.consumer):
        history = noted(record.history, now, "overruled", f"{', '.join(lost)} came too late")
        puts.append(put(record, record.changed(history=history, token=new_token())))
    drops = [signal_key(receipt.id, name) for name, won in answers.items() if not won]
    return Change(puts, drops=drops)


@dataclass(eq=False)
class RequestTaker:
    """The receiver's side: applies the requests in an envelope, and answers with their verdicts.

    A request that comes twice gets the same verdict, so a lost receipt does no harm.
    """

    _repository: Repository
    _payloads: Payloads
    _copies: Copies
    _retention_ms: int

    def __post_init__(self) -> None:
        self._access = Direct(self._repository, ENDLESS)
        self._signals = Signals(self._access, self._payloads)

    async def take(self, envelope: Envelope, records: Records) -> Change:
        """Returns the write of the answer. Raises `Refused` if the requests are malformed."""
        requests = Requests.from_map(envelope.requests)
        # Under a key that names another send here, the handoff is not the sender's to steer.
        known, cipher = records.delivery and records.delivery.envelope, self._payloads.cipher
        is_theirs = not (known and known.checkpoint.size and difference(cipher, envelope, known))
        signals, cancel = [], []
        for ref in requests.signals:
            has_won = is_theirs and await self._signal(envelope, ref)
            signals += [] if has_won is None else [[ref.name, ref.token, has_won]]
        if requests.cancel:
            reason, chain = requests.cancel
            cancel = [chain, is_theirs and await self._cancel(envelope, reason, chain=chain)]
        verdicts = Verdicts(signals, cancel).to_map()
        receipt = Receipt(envelope.id, envelope.checkpoint.sha256, MISSING, verdicts=verdicts)
        return Change([report(envelope, await self._access.now(), receipt)])

    async def _signal(self, envelope: Envelope, ref: SignalRef) -> bool | None:
        """Whether the signal won. None if its copy is lost, so that it is forwarded again."""
        if ref.size > self._payloads.max_state_bytes:
            return False
        data = await self._copies.get_bytes(envelope, SIGNAL_COPY, ref.sha256, ref.size)
        if data is None:
            verdict = await self._signals.judge(envelope.id, ref.name, ref.token)
            return verdict and verdict.has_won
        signal = Signal(ref.name, ref.token, 0, data, ref.is_json, str(ref.answers))
        return (await self._signals.give(envelope.id, signal)).has_won

    async def _cancel(self, envelope: Envelope, reason: str, *, chain: bool) -> bool:
        sent = envelope._replace(requests=NOTHING)
        records = await self._repository.read(sent.id, ENDLESS)
        if records.delivery is None:  # the cancel has overtaken its handoff
            now = await self._access.now()
            write = accept_cancelled(sent, records, now, self._retention_ms, reason)
            await self._access.amend(write)
        await cancels.cancel(self._access, sent, reason, chain=chain)
        execution = (await self._repository.read(sent.id, ENDLESS)).consumer
        return not execution or is_cancelled(execution)
