"""Brings a sender's mirrors up to date from other services' receipts, and fetches the results."""

import asyncio
from collections.abc import Iterable

import cbor2

from handoff_mq.concurrency.retries import ENDLESS, StatementTimeout
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.quarantine import Quarantine
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.records import Records, from_row
from handoff_mq.records.rows import NO_PARTS, Change, PartKey, Parts
from handoff_mq.records.status import ExecutionStatus, Refused
from handoff_mq.records.stored import PROMPT_COPY
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.forwarding import Forwarder
from handoff_mq.remote.rules import mirror
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.remote.transit.port import batches
from handoff_mq.store.repository import Repository
from handoff_mq.waits import prompts


class ReceiptReceiver:
    """Applies receipts. One that comes twice, late or out of order changes nothing."""

    def __init__(
        self, repository: Repository, payloads: Payloads, quarantine: Quarantine, copies: Copies
    ) -> None:
        self._repository = repository
        self._payloads = payloads
        self._quarantine = quarantine
        self._copies = copies
        self._forwarder = Forwarder(repository, payloads, copies)
        self._memory = asyncio.Semaphore(2)

    async def receive(self, receipts: Iterable[Receipt]) -> None:
        genuine = [receipt for receipt in receipts if await self._is_genuine(receipt)]
        for receipt in genuine:
            if receipt.verdicts:
                await self._forwarder.settle(receipt)
        for batch in batches(genuine, lambda receipt: receipt.result.size if receipt.result else 0):
            async with self._memory:
                while batch:
                    batch = await self._apply(batch)

    async def _is_genuine(self, receipt: Receipt) -> bool:
        try:
            self._payloads.signer.verify(receipt)
        except Refused as refusal:
            await self._quarantine.keep("", receipt.id, cbor2.dumps(receipt.to_map()), refusal)
            return False
        return True

    async def _apply(self, receipts: list[Receipt]) -> list[Receipt]:
        """Store the receipts, and return those whose records another process changed first."""
        repository = self._repository
        found = await repository.read_all([receipt.id for receipt in receipts], ENDLESS)
        now = await repository.now(ENDLESS)
        pairs = zip(receipts, found, strict=True)
        news = [(receipt, old) for receipt, old in pairs if mirror.apply(receipt, old, now)]
        fetched = await asyncio.gather(*(self._with_result(*one) for one in news))
        writes = [
            (receipt, Change(puts, parts))
            for (receipt, records), (usable, parts) in zip(news, fetched, strict=True)
            if (puts := mirror.apply(usable, records, now))
        ]
        try:
            applied = await repository.write_all([change for _, change in writes], ENDLESS)
        except StatementTimeout as error:
            if len(receipts) > 1:  # Find out which result is too large to write in time.
                return [again for one in receipts for again in await self._apply([one])]
            if receipts[0].result is None:
                raise
            unstorable = ("serialization", str(error), "result")
            return [receipts[0]._replace(result=None, result_error=unstorable)]
        for (_, change), done in zip(writes, applied, strict=True):
            if done:
                repository.metrics.written(from_row(change.puts[0].row))
        return [receipt for (receipt, _), done in zip(writes, applied, strict=True) if not done]

    async def _with_result(self, receipt: Receipt, records: Records) -> tuple[Receipt, Parts]:
        """Fetch a receipt's result or prompts. Returns the receipt to store, and their parts."""
        result, limit = receipt.result, self._payloads.max_state_bytes
        if receipt.waits and records.delivery:
            return await self._with_prompts(receipt, records.delivery.envelope)
        if result is None or records.delivery is None:
            return receipt, NO_PARTS
        if result.size > limit:
            error = ("too_large", result.size, limit)
            return receipt._replace(result=None, result_error=error), NO_PARTS
        wanted = [(records.delivery.envelope, result)]
        [parts] = await self._copies.bring_home(Role.RESULT, wanted)
        if parts is None:  # the next question has it copied again
            return _just_before(receipt), NO_PARTS
        signed = self._payloads.signer.sign_ref(receipt.id, Role.RESULT, result)
        return receipt._replace(result=signed), parts

    async def _with_prompts(self, receipt: Receipt, envelope: Envelope) -> tuple[Receipt, Parts]:
        parts: dict[PartKey, bytes] = {}
        for sha256, size in (wait.prompt for wait in receipt.open_waits if wait.prompt):
            most = min(size, 2 * self._payloads.max_state_bytes)
            if (data := await self._copies.get_bytes(envelope, PROMPT_COPY, sha256, most)) is None:
                return _just_before(receipt), NO_PARTS
            parts |= prompts.parts(self._payloads, receipt.id, (sha256, size), data)
        return receipt, parts


def _just_before(receipt: Receipt) -> Receipt:
    """The receipt as it would have been one revision earlier, with no result and no waits.

    We store this when a copy is lost, so that the real receipt still counts as new when it is sent
    again.
    """
    earlier = receipt._replace(status=ExecutionStatus.RUNNING, revision=receipt.revision - 1)
    return earlier._replace(result=None, suspended_at=0, waits=())
