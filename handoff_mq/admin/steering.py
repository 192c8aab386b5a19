"""An operator's signal or cancel, which names its handoff by id and needs none of its classes."""

import asyncio
import json
from typing import Any, NamedTuple

from handoff_mq.admin import family, letters, waiting
from handoff_mq.admin.repairs import CHANGED, Repair, already
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.errors import HandoffFailed, TooLarge
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records import stored
from handoff_mq.records.durations import to_datetime
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record, Records, has_ended, is_cancelled
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Refused
from handoff_mq.settings import Settings
from handoff_mq.state.signal_types import violation
from handoff_mq.steps.journal import salvage_journal
from handoff_mq.store import presence
from handoff_mq.store.repository import Repository
from handoff_mq.waits import prompts
from handoff_mq.waits.approvals import Question, read_answer
from handoff_mq.waits.rules.awaited import WaitKind
from handoff_mq.waits.rules.mailbox import Signal, signal_key
from handoff_mq.waits.signals import Signals, open_wait, read_standing
from handoff_mq.waits.steering import Steering

_NO_SUCH_HANDOFF = "there is no such handoff: it was never sent to this store, or it was pruned"
_UNCHECKED = "signalled, but no worker has checked the value yet; a misfit leaves the wait open"
_EARLY = "signalled early, so its value is checked only when the handler reaches the wait"
_CHECK_SECONDS = 3
"""For how long a signal waits for a live worker to take it or set it aside."""


class Answer(NamedTuple):
    """Names one stored signal without revealing its name or value, so that a URL can hold it."""

    id: str
    name_hash: str
    token: int

    @property
    def part(self) -> PartKey:
        return self.id, stored.SIGNAL_PART + self.name_hash


class Operator:
    """Signals and cancels for `mq.admin`. Where a `Handoff` would raise, it returns a refusal."""

    def __init__(self, repository: Repository, payloads: Payloads, settings: Settings) -> None:
        self._repository = repository
        self._payloads = payloads
        self._signals = Signals(Direct(repository, BRIEF), payloads)
        self._steering = Steering(Direct(repository, BRIEF), repository, payloads, settings)

    async def signal(
        self, handoff_id: str, name: str, text: str, reason: str, etag: str, *, early: bool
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
        wait = open_wait(records, name)
        is_as_seen = etag in ("", wait and wait.stamp)
        is_open = record and not has_ended(record) and is_as_seen
        if is_open and (refusal := await self._misfit(records, name, checked, early)):
            return refusal
        verdict = await self._steering.signal(handoff_id, name, data, is_json=True, answers=etag)
        if not verdict.has_won:
            return await self._lost(handoff_id, name, data, etag, verdict.why_not)
        if not (record and wait and (answer := await self.standing_answer(handoff_id, name))):
            return Repair(handoff_id, "done", _EARLY)
        workers = await presence.live_workers(self._repository)
        is_served = presence.offers_for(record.envelope.channel, workers)
        give_up, pauses = ticks() + 1000 * _CHECK_SECONDS * bool(is_served), poll_pauses(0.1)
        while ticks() < give_up and not await self._checked(answer):
            await asyncio.sleep(next(pauses))
        return await self.fate(answer)

    async def _lost(self, handoff_id: str, name: str, data: bytes, etag: str, why: str) -> Repair:
        """Explain why a signal did not win, in more detail than `why` if we can.

        Of the winner's value only a yes or a no is quoted, since the console puts this in a URL.
        """
        first = await self._signals.read(handoff_id, name)
        records = await self._repository.read(handoff_id)
        wait = open_wait(records, name)
        stands = (first and first.answers) or (wait and wait.stamp)
        if etag and (stands or not first) and stands != etag:
            return Repair(handoff_id, "skipped", f"{CHANGED}; the wait that you answered is over")
        if not (first and first.data) or (wait and wait.set_aside == first.token):
            return Repair(handoff_id, "skipped", why)
        if untaken := await self._untaken(records, name):
            return Repair(handoff_id, "skipped", untaken)
        given, at = self._json(handoff_id, first), waiting.moment(to_datetime(first.at))
        if given == data:
            return already(handoff_id, "answered so", f" at {at}, and that answer stands")
        which = {b"true": "the answer yes (true)", b"false": "the answer no (false)"}
        other = which.get(given, "another answer")
        why = f"your answer was not taken: {other} came first, at {at}, and stands"
        return Repair(handoff_id, "skipped", why)

    def _json(self, handoff_id: str, signal: Signal) -> bytes:
        value = waiting.value_of(self._signals, handoff_id, signal)
        return json.dumps(value, default=repr).encode()

    async def standing_answer(self, handoff_id: str, name: str) -> Answer | None:
        signal = await self._signals.read(handoff_id, name)
        name_hash = signal_key(handoff_id, name)[1].removeprefix(stored.SIGNAL_PART)
        return signal and Answer(handoff_id, name_hash, signal.token)

    async def fate(self, answer: Answer) -> Repair:
        """What has become of a stored answer by now."""
        if checked := await self._checked(answer):
            return checked
        signal = await self._signals.read_part(answer.part)
        is_plain = signal and self._json(answer.id, signal) in (b"true", b"false")
        if is_plain:
            return Repair(answer.id, "done")
        return Repair(answer.id, "done", _UNCHECKED, "not checked yet")

    async def _checked(self, answer: Answer) -> Repair | None:
        """What a worker has made of an answer, or None while none has looked at it."""
        records = await self._repository.read(answer.id)
        signal = await self._signals.read_part(answer.part)
        if not (signal and signal.token == answer.token):
            if await self._signals.read_part((answer.id, f"{stored.SET_ASIDE_PART}{answer.token}")):
                return Repair(answer.id, "refused", "the worker set it aside, and took another")
            return Repair(answer.id, "skipped", "this answer no longer stands")
        if (wait := open_wait(records, signal.name)) is None:
            untaken = await self._untaken(records, signal.name)
            return Repair(answer.id, "skipped" if untaken else "done", untaken)
        if wait.set_aside == answer.token:
            why = f"the worker set it aside, and the wait is still open: {wait.problem}"
            return Repair(answer.id, "refused", why)
        if (record := records.decisive) and has_ended(record):
            return Repair(answer.id, "done", f"it is stored, but the handoff is {record.status}")
        return None

    async def _untaken(self, records: Records, name: str) -> str:
        """An explanation if the handoff was stopped during this wait, and otherwise nothing.

        Its execution no longer lists the wait, so we look in its journal.
        """
        execution = records.consumer
        if not execution or execution.remote or not (_is_stopped(execution) or execution.ending):
            return ""
        entries, _ = await salvage_journal(
            self._repository, execution, self._payloads, trusting=True
        )
        its = [entry for entry in entries if entry.name == name]
        if not its or any(entry.value is not None for entry in its):
            return ""
        how = "cancelled" if _is_stopped(execution) else "given up"
        return f"the handoff was {how} before a worker took the answer, which had no effect"

    async def _misfit(self, records: Records, name: str, value: Any, early: bool) -> Repair | None:
        """The refusal of a signal whose name or value does not fit what the handoff waits for.

        The worker checks the value again, with the validators that a JSON schema cannot hold.
        """
        assert records.decisive is not None
        envelope = records.decisive.envelope
        if (wait := open_wait(records, name)) is None:
            waits = records.consumer.waits if records.consumer else ()
            names = [repr(one.name) for one in waits if one.kind == WaitKind.SIGNAL]
            if early or not names or await self._steering.has_signal(envelope.id, name):
                return None
            why = f"it waits for {', '.join(names)}, not {name!r}"
            advised = f"{why}; for a later wait, add --early"
            return Repair(envelope.id, "refused", advised, console_detail=why)
        try:
            prompt = await prompts.read(self._repository.load, self._payloads, envelope, wait)
        except Refused as damage:
            raise HandoffFailed(damage.reason, damage.detail) from damage
        if problem := violation(prompt.json_schema, value):
            return Repair(envelope.id, "refused", f"the value is no {prompt.type_name}: {problem}")
        return None

    async def cancel(
        self, handoff_id: str, reason: str, etag: str | None, *, chain: bool
    ) -> Repair:
        if (before := (await self._repository.read(handoff_id)).decisive) is None:
            return Repair(handoff_id, "refused", _NO_SUCH_HANDOFF)
        if etag not in (None, letters.etag_of(before), letters.etag_of_send(before)):
            return Repair(handoff_id, "skipped", f"{CHANGED}; it is {before.status}")
        earlier = await family.descendants(self._repository, handoff_id) if chain else {}
        has_won = await self._steering.cancel(before.envelope, reason, chain=chain)
        [(records, mailbox)] = await read_standing(Direct(self._repository, BRIEF), [handoff_id])
        record, is_done = records.decisive or before, has_won and not _is_stopped(before)
        if is_done:
            said = ["cancelled"] if chain or mailbox.cancel else []
        elif _is_stopped(record) or has_ended(record):
            said = [f"it was already {'cancelled' if _is_stopped(record) else record.status}"]
        else:
            said = [f"it is {record.status}, and too far on to be stopped"]
        if chain:
            stopped, going = await self._count_descendants(handoff_id, earlier)
            is_done |= bool(stopped)
            said += [f"it cancelled {stopped:,} of its descendants"] * bool(stopped)
            said += [f"{going:,} of its descendants have not stopped"] * bool(going)
            said += ["no descendant was unfinished"] * (not (stopped or going))
        if mailbox.cancel:
            said.append("the service that runs it has not answered yet, and has the last word")
        label = "already cancelled" if not is_done and _is_stopped(record) else ""
        return Repair(handoff_id, "done" if is_done else "skipped", "; ".join(said), label)

    async def _count_descendants(
        self, handoff_id: str, earlier: dict[str, Record]
    ) -> tuple[int, int]:
        """Count those that have been stopped since `earlier`, and those that still go on."""
        now = await family.descendants(self._repository, handoff_id)
        had_stopped = {one for one, record in earlier.items() if _is_stopped(record)}
        others = [record for one, record in now.items() if one not in had_stopped]
        going = [record for record in others if not (_is_stopped(record) or has_ended(record))]
        return sum(map(_is_stopped, others)), len(going)


def _is_stopped(record: Record) -> bool:
    """Whether it is cancelled, though its clean-up or its undos may have yet to run."""
    return is_cancelled(record) if isinstance(record, Execution) else record.status == "cancelled"
