"""The receiver's side of a signal or a cancel from another service: it decides, and answers."""

from dataclasses import dataclass

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.model.envelope import NOTHING, Envelope
from handoff_mq.model.follow_ups import REPORTS, FollowUp
from handoff_mq.model.mailbox import Signal
from handoff_mq.model.records import Records, is_cancelled
from handoff_mq.model.requests import Requests, SignalRef, Verdicts
from handoff_mq.model.rows import Change
from handoff_mq.model.stored import SIGNAL_COPY
from handoff_mq.outbox.access import Direct
from handoff_mq.remote.acceptance import accept_cancelled, difference
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.receipt import MISSING, Receipt
from handoff_mq.steering import cancels
from handoff_mq.steering.signals import Signals
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository


@dataclass(eq=False)
class RequestTaker:
    """A request that comes twice gets the same answer, so a lost answer does no harm."""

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
        now = await self._access.now()
        return Change([FollowUp(envelope.id, now, envelope.sender, receipt.to_map()).put(REPORTS)])

    async def _signal(self, envelope: Envelope, ref: SignalRef) -> bool | None:
        """None if its copy is lost, so that it is forwarded again."""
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
