"""The sender's side of a signal or a cancel for a handoff that another service runs.

It is stored here first, and forwarded until the receiver, whose store decides, has answered.
"""

import logging
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.error_text import encrypt_text
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.history import noted
from handoff_mq.records.names import new_token
from handoff_mq.records.records import Records, has_ended, put
from handoff_mq.records.rows import Change
from handoff_mq.records.status import DeliveryStatus, Refused
from handoff_mq.records.stored import SIGNAL_COPY
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.remote.rules.requests import Requests, SignalRef, Verdicts
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.cancelling import may_run_elsewhere
from handoff_mq.waits.rules.mailbox import Mailbox, signal_key
from handoff_mq.waits.signals import Signals, Standing, read_standing

log = logging.getLogger("handoff_mq")

_MOST_SIGNALS = 50
_SOON_MS, _LONGEST_UNSENT_MS = 100, 60_000


@dataclass(eq=False)
class Forwarder:
    """Makes the envelopes that carry requests, and takes in the receipts that answer them."""

    _repository: Repository
    _payloads: Payloads
    _copies: Copies

    def __post_init__(self) -> None:
        self._access = Direct(self._repository, ENDLESS)
        self._signals = Signals(self._access, self._payloads)

    async def prepare(self, handoff_id: str, since: int) -> tuple[Envelope | None, int | None]:
        """What to publish now, and when to look again; None once nothing is left to forward."""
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
    """An early signal waits until its handoff has left, as it may yet be handled here."""
    due_at = records.delivery.due_at if records.delivery else 0
    is_delayed = records.delivery and records.delivery.status is DeliveryStatus.PENDING
    pause = min(max((now - max(since, due_at)) // 10, _SOON_MS), _LONGEST_UNSENT_MS)
    return max(now, due_at if is_delayed else 0) + pause


def _settled(receipt: Receipt, standing: Standing, now: int) -> Change | None:
    """A signal that has lost gives up its place here, and the mirror's history says so."""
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
        puts.append(put(record, record._replace(history=history, token=new_token())))
    drops = [signal_key(receipt.id, name) for name, won in answers.items() if not won]
    return Change(puts, drops=drops)
