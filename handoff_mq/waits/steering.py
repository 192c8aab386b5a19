"""Carries a signal or a cancel through from its checks to its answer, for code and operators."""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.errors import ConfigError, HandoffFailed
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.payloads import keyring
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.history import MAX_DETAIL
from handoff_mq.records.names import check_key, new_token, printable
from handoff_mq.records.records import Records
from handoff_mq.records.status import Refused
from handoff_mq.settings import Settings
from handoff_mq.state.outline import outline
from handoff_mq.store.repository import Repository
from handoff_mq.waits import approvals, cancels, prompts
from handoff_mq.waits.approvals import Question
from handoff_mq.waits.prompts import Prompt
from handoff_mq.waits.rules.mailbox import Mailbox, Signal, signal_key
from handoff_mq.waits.signals import Signals, Verdict, Vet, open_wait, read_standing

log = logging.getLogger("handoff_mq")

ANSWER_SECONDS = 5
"""For how long a call waits for the word of another service that runs the handoff."""
_LONGEST_CONSENT_BYTES = 2000
"""A longer value is not decoded to see whether it is text that says yes."""


@dataclass(eq=False)
class Steering:
    """Signals and cancels handoffs.

    In a caller's transaction it only writes, and leaves the rest to workers and relays.
    """

    _access: Access
    _repository: Repository
    _payloads: Payloads
    _settings: Settings

    def __post_init__(self) -> None:
        self._is_committed = type(self._access) is Direct

    async def signal(
        self,
        handoff_id: str,
        name: str,
        data: bytes,
        *,
        is_json: bool = False,
        answers: str = "",
        vet: Vet | None = None,
    ) -> Verdict:
        signal = Signal(check_key(name, "signal name"), new_token(), 0, data, is_json, answers)
        signals = Signals(self._access, self._payloads, bool(self._settings.transit))

        async def check(records: Records) -> None:
            await self._check_text(records, signal.name, data, is_json)
            if vet:
                await vet(records)

        try:
            verdict = await signals.give(handoff_id, signal, check)
            if not (verdict.is_forwarded and self._is_committed):
                return verdict
            await self._answer(handoff_id, lambda mailbox: signal.name not in mailbox.unanswered)
            kept = await signals.read(handoff_id, signal.name)
        except Refused as damage:
            raise HandoffFailed(damage.reason, f"the signal {name!r}: {damage.detail}") from damage
        if kept and kept.token == signal.token:
            return verdict
        return Verdict(False, "at its receiver, another signal or the end of the wait came first")

    async def _check_text(self, records: Records, name: str, data: bytes, is_json: bool) -> None:
        """Refuses an answer to an approval that would be misread.

        Any text refuses an approval, even "yes", and `{}` would approve by its class's defaults.
        """
        if len(data) > _LONGEST_CONSENT_BYTES:
            return
        value = json.loads(data) if is_json else outline(data)
        is_doubtful = value == {} or approvals.may_be_consent(value)
        if is_doubtful and await self._question(records, name) is Question.APPROVAL:
            raise approvals.misread(name, value)

    async def question(self, handoff_id: str, name: str) -> Question | None:
        """What kind of wait this is, as far as can be told. Raises `Refused`."""
        [(records, _)] = await read_standing(self._access, [handoff_id])
        return await self._question(records, name)

    async def _question(self, records: Records, name: str) -> Question | None:
        schema = (await self.prompt(records, name)).json_schema
        return approvals.question_of(name, json.loads(schema or "null"))

    async def prompt(self, records: Records, name: str) -> Prompt:
        """Returns the prompt of this signal's open wait, or an empty one. Raises `Refused`."""
        if not (records.decisive and (wait := open_wait(records, name))):
            return Prompt()
        return await prompts.read(
            self._access.load, self._payloads, records.decisive.envelope, wait
        )

    def is_sending(self, handoff_id: str) -> bool:
        """Whether the caller's transaction holds a send that its own reads do not show."""
        return self._access.has_queued(handoff_id)

    async def has_signal(self, handoff_id: str, name: str) -> bool:
        [part] = await self._access.load([signal_key(handoff_id, name)], 0)
        return part is not None

    async def cancel(
        self, address: Envelope, reason: str, *, chain: bool, early: bool = True
    ) -> bool:
        if not isinstance(reason, str):
            raise ConfigError(f"a cancel's reason is text, not {type(reason).__name__}")
        if reason:
            await keyring.require(self._access.rows, self._payloads, address.key_id, signs=False)
        plan = await cancels.cancel(
            self._access, address, printable(reason, MAX_DETAIL), chain=chain, early=early
        )
        if not self._is_committed:
            return plan.has_won
        if chain or plan.has_won:
            await cancels.cancel_descendants(self._repository, address.id, BRIEF, chain=chain)
        if plan.has_won and plan.is_forwarded:
            answered = await self._answer(address.id, lambda mailbox: not mailbox.cancel)
            return answered is None or answered.has_cancel_won
        return plan.has_won

    async def _answer(self, handoff_id: str, is_in: Callable[[Mailbox], bool]) -> Mailbox | None:
        """Waits for the answer of the service that runs the handoff, and returns None without one.

        The request is stored either way, and goes on being forwarded.
        """
        give_up, pauses = ticks() + 1000 * ANSWER_SECONDS, poll_pauses(0.1)
        while ticks() < give_up:
            await asyncio.sleep(next(pauses))
            [(records, mailbox)] = await read_standing(self._access, [handoff_id])
            if is_in(mailbox):
                return mailbox
            if records.consumer and not records.consumer.remote:
                return None  # it has arrived here after all, so this store's word stands
        log.warning("the service that runs %s has not answered yet, and may overrule", handoff_id)
        return None
