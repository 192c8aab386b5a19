"""Erases what other people's handoffs hold of a subject.

A holder is a handoff of another subject that has staged a send for this one, or is the parent of
one of its handoffs. An erase never breaks a holder. It stops and empties the staged sends, leaves
the results that a replay needs, and reports the holder until that is pruned or erased itself.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.payloads.packed import Packed
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records import stored, subjects
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Records, has_succeeded, put
from handoff_mq.records.rows import Change, PartKey
from handoff_mq.records.status import ExecutionStatus
from handoff_mq.records.subjects import Holding
from handoff_mq.steps.journal import keys_of, salvage_journal
from handoff_mq.store.repository import Repository
from handoff_mq.waits import asking
from handoff_mq.waits.rules.joins import may_run_again


@dataclass(eq=False)
class Holders:
    """The holders of one subject. `_subject` is one of the `_forms` that its hash can take."""

    _repository: Repository
    _payloads: Payloads
    _subject: str
    _forms: list[str]
    _dry_run: bool

    def __post_init__(self) -> None:
        self.ids: set[str] = set()
        self.staged_sends = 0

    def _is_holder(self, records: Records) -> bool:
        execution = records.consumer or records.publisher
        return bool(
            execution and execution.envelope.key and execution.envelope.subject not in self._forms
        )

    async def note_parent(self, child: Records) -> Records | None:
        """Note and return a child's parent, if that belongs to another subject."""
        parent_id = (
            child.decisive and child.decisive.envelope.key and child.decisive.envelope.parent
        )
        if not (parent_id and self._is_holder(parent := await self._repository.read(parent_id))):
            return None
        self.ids.add(parent_id)
        return parent

    async def hand_over(self, child: Records) -> None:
        """List a child's parent as a holder, and move the result there. Call it before erasing."""
        if (parent := await self.note_parent(child)) and (record := child.decisive):
            envelope, load = record.envelope, Direct(self._repository, BRIEF).load
            parts = Holding(
                self._subject, envelope.parent or "", envelope.id, envelope.channel
            ).parts()
            if envelope.is_asked and has_succeeded(record) and may_run_again(parent):
                parts |= await asking.keep(load, self._payloads, record)
            await self._repository.write_all([Change((), parts)], BRIEF)

    async def visit(self) -> None:
        by_holder = defaultdict(list)
        for name in await self._repository.part_names(self._subject, stored.HOLDER_PART):
            holding = Holding.in_index(self._subject, name)
            by_holder[holding.holder].append(holding)
        for holder, held in by_holder.items():
            records = await self._repository.read(holder)
            if self._is_holder(records):
                self.ids.add(holder)
            if may_run_again(records):
                await self._stop_sends(held)
            if not self._dry_run:
                await self._clear(holder, records, held)

    async def _stop_sends(self, held: list[Holding]) -> None:
        """Write a tombstone under each staged send's id, so that not even a replay can send it."""
        found = await self._repository.read_all([one.child for one in held])
        unsent = [one for one, its in zip(held, found, strict=True) if not its.decisive]
        self.staged_sends += len(unsent)
        now = await self._repository.now()
        bare = [
            Envelope(one.child, one.channel, "", NO_STATE, now, parent=one.holder) for one in unsent
        ]
        if not self._dry_run:  # one that is sent just now is found as a handoff, in the next round
            writes = [Change([subjects.tombstone_for(envelope)]) for envelope in bare]
            await self._repository.write_all(writes, BRIEF)

    async def _clear(self, holder: str, records: Records, held: list[Holding]) -> None:
        """Drop the results that a holder no longer needs, and empty the sends in its journal.

        A journal is changed only while nothing runs it, and under its record's token.
        """
        drops: list[PartKey] = []
        if not may_run_again(records):
            drops += [asking.key(holder, one.child) for one in held]
        if not self._is_holder(records):
            drops += [key for one in held for key in one.listed()]
        writes = [Change((), drops=drops)] if drops else []
        for execution in (records.publisher, records.consumer):
            is_at_rest = execution and execution.status is not ExecutionStatus.RUNNING
            if execution and is_at_rest:
                parts = await self._emptied_entries(execution)
                writes += [Change([put(execution, execution)], parts)] if parts else []
        await self._repository.write_all(writes, BRIEF)

    async def _emptied_entries(self, execution: Execution) -> dict[PartKey, bytes]:
        """The parts of the entries that stage sends for the subject, with those sends emptied.

        An entry that is signed stays as it is, unless this process can sign it again.
        """
        payloads, parts = self._payloads, {}
        entries, _ = await salvage_journal(self._repository, execution, payloads)
        for entry in entries:
            if any(send.envelope.subject == self._subject for send in entry.sends):
                main = keys_of(execution, [entry])[0]
                [old] = await self._repository.load([main], 0)
                same = entry.parts(execution, payloads)[main]
                plain = [payloads.cipher.decrypt(main, part) for part in (old or b"", same)]
                if payloads.signer.has_keys or plain[0] == plain[1]:
                    emptied = entry._replace(sends=list(self._emptied(entry.sends)))
                    parts[main] = emptied.parts(execution, payloads)[main]
        return parts

    def _emptied(self, sends: Iterable[Outgoing]) -> Iterable[Outgoing]:
        for send in sends:
            if (old := send.envelope).subject == self._subject:
                bare = Envelope(old.id, old.channel, "", NO_STATE, old.sent_at, parent=old.parent)
                yield send._replace(envelope=bare, packed=Packed(NO_STATE, b"", {}))
            else:
                yield send
