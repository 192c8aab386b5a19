"""An operator's signal or cancel, which names its handoff by id and needs none of its classes."""

import json
from typing import Any

from handoff_mq.admin.repairs import Repair
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import HandoffFailed, TooLarge
from handoff_mq.model.records import Records, has_ended
from handoff_mq.model.status import Refused
from handoff_mq.model.waits import WaitKind
from handoff_mq.outbox.access import Direct
from handoff_mq.settings import Settings
from handoff_mq.state.signal_types import violation
from handoff_mq.steering import prompts
from handoff_mq.steering.approvals import Question, read_answer
from handoff_mq.steering.signals import open_wait
from handoff_mq.steering.steering import Steering
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository

_NO_SUCH_HANDOFF = "there is no such handoff: it was never sent to this store, or it was pruned"


class Operator:
    """It answers with a refusal where a handle raises."""

    def __init__(self, repository: Repository, payloads: Payloads, settings: Settings) -> None:
        self._repository = repository
        self._payloads = payloads
        self._steering = Steering(Direct(repository, BRIEF), repository, payloads, settings)

    async def signal(
        self, handoff_id: str, name: str, text: str, reason: str, *, early: bool
    ) -> Repair:
        try:
            question = await self._steering.question(handoff_id, name)
        except Refused as damage:
            raise HandoffFailed(damage.reason, damage.detail) from damage
        value = read_answer(question, text, reason)
        data, limit = json.dumps(value).encode(), self._payloads.max_state_bytes
        if len(data) > limit:
            raise TooLarge("signal", len(data), limit, "max_state_bytes")
        records = await self._repository.read(handoff_id)
        if (record := records.decisive) is None and not early:
            return Repair(handoff_id, "refused", _NO_SUCH_HANDOFF)
        if record and record.envelope.signature and not self._payloads.signer.has_keys:
            return Repair(handoff_id, "refused", "it is signed, so a signal needs signing_keys")
        # Any approval takes a reason wherever it takes False.
        checked = False if question is Question.APPROVAL and isinstance(value, str) else value
        is_open = record and not has_ended(record)
        if is_open and (why := await self._misfit(records, name, checked, early)):
            return Repair(handoff_id, "refused", why)
        verdict = await self._steering.signal(handoff_id, name, data, is_json=True)
        return Repair(handoff_id, "done" if verdict.has_won else "skipped", verdict.why_not)

    async def _misfit(self, records: Records, name: str, value: Any, early: bool) -> str | None:
        """The handler checks it again, with the validators that a JSON schema cannot hold."""
        assert records.decisive is not None
        envelope = records.decisive.envelope
        if (wait := open_wait(records, name)) is None:
            waits = records.consumer.waits if records.consumer else ()
            names = [repr(one.name) for one in waits if one.kind == WaitKind.SIGNAL]
            if early or not names or await self._steering.has_signal(envelope.id, name):
                return None
            return f"it waits for {', '.join(names)}, not {name!r}; for a later wait, add --early"
        try:
            prompt = await prompts.read(self._repository.load, self._payloads, envelope, wait)
        except Refused as damage:
            raise HandoffFailed(damage.reason, damage.detail) from damage
        problem = violation(prompt.json_schema, value)
        return f"the value is no {prompt.type_name}: {problem}" if problem else None

    async def cancel(self, handoff_id: str, reason: str, *, chain: bool) -> Repair:
        if (record := (await self._repository.read(handoff_id)).decisive) is None:
            return Repair(handoff_id, "refused", _NO_SUCH_HANDOFF)
        if await self._steering.cancel(record.envelope, reason, chain=chain):
            return Repair(handoff_id, "done")
        record = (await self._repository.read(handoff_id)).decisive or record
        stands = f"it was already {record.status}"
        if chain:
            return Repair(handoff_id, "done", f"{stands}, so only its descendants were cancelled")
        return Repair(handoff_id, "skipped", stands)
