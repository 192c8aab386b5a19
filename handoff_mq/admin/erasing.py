"""Erases one subject: cancels its live work, and then deletes its content.

An id leaves the subject's index only once nothing is left under it. So whatever an interruption
leaves undone, the next erase finds.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from handoff_mq.admin import letters
from handoff_mq.admin.holders import Holders
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import BRIEF, LockTimeout
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads import keyring
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records import stored, subjects
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import Key
from handoff_mq.records.records import RECORD_KINDS, Records, erasure, has_ended
from handoff_mq.records.rows import ABSENT, Change
from handoff_mq.records.status import ERASED
from handoff_mq.remote.transit import make_transit
from handoff_mq.settings import Settings
from handoff_mq.store.repository import Repository
from handoff_mq.waits import cancels, steering
from handoff_mq.waits.rules.cancelling import may_run_elsewhere
from handoff_mq.waits.rules.mailbox import Mailbox
from handoff_mq.waits.signals import Standing, read_standing

_BATCH = 100
_MOST_ROUNDS = 5
"""Each round takes up what was sent during the one before."""
_EMPTY_PARTS = (stored.CHILD_PART, stored.STOP_PART, stored.HOLDS_MARK)
_MOST_NAMED = 10


@dataclass(slots=True)
class Erasure:
    """What an erase did or, in a dry run, would do."""

    dry_run: bool
    handoffs: int = 0
    channels: dict[str, int] = field(default_factory=dict)
    """How many of them each channel or sink had."""
    cancelled: int = 0
    """How many of them were unfinished."""
    dead_letters: int = 0
    transit_copies: int = 0
    staged_sends: int = 0
    """How many sends that other handoffs had staged for the subject will now never leave."""
    held_by: list[str] = field(default_factory=list)
    """The ids of other handoffs that sent, staged or asked for its work, and may hold a copy."""
    elsewhere: list[str] = field(default_factory=list)
    """The ids of those that another service's store has too. Erase the subject there as well."""
    unfinished: list[str] = field(default_factory=list)
    """Why something of the subject may be left. Erase it again once that is mended."""
    stamp: str = ""
    """It changes with the subject's handoffs, except by those that its own work sends on."""

    def sentences(self) -> list[str]:
        """For a person to read."""
        said = [
            "Nothing is stored for this subject.",
            "If it was not erased before, check that it is spelled exactly as it was sent.",
        ]
        if self.staged_sends or self.unfinished:
            said = []
        if self.handoffs:
            verb = "Would erase" if self.dry_run else "Erased"
            each = ", ".join(f"{count:,} on {name}" for name, count in self.channels.items())
            said = [
                f"{verb} {self.handoffs:,} handoff{'s' * (self.handoffs != 1)}: {each}.",
                f"Live work among them: {self.cancelled:,}. Dead letters: {self.dead_letters:,}. "
                f"Copies in the transit: {self.transit_copies:,}.",
                "Backups, and messages that are still in a queue, are out of reach.",
            ]
        if count := self.staged_sends:
            verb = "Would stop" if self.dry_run else "Stopped"
            said.append(f"{verb} {count:,} staged send{'s' * (count != 1)}.")
        if self.elsewhere:
            count = len(self.elsewhere)
            said.append(f"Another service's store has {count:,} of them. Erase it there too.")
        return said + [f"Not complete: {why}." for why in self.unfinished]


async def erase(
    repository: Repository, settings: Settings, payloads: Payloads, subject: Key, *, dry_run: bool
) -> Erasure:
    """A subject's hash is plain, or keyed with whichever key was first when it was sent."""
    plain, report, cipher = subjects.hash_of(subject), Erasure(dry_run), payloads.cipher
    await keyring.require(repository.rows, payloads, signs=False)
    if unknown := await keyring.unknown_keys(repository.rows, cipher):
        report.unfinished += await _hidden_by(unknown, repository)
    forms, held_by = cipher.subject_forms(plain), set[str]()
    sends: dict[str, Envelope] = {}
    for form in forms:
        holders = Holders(repository, payloads, form, forms, dry_run)
        await Eraser(repository, settings, form, holders, report, sends).run()
        report.staged_sends += holders.staged_sends
        held_by |= holders.ids
    report.channels, report.held_by = dict(sorted(report.channels.items())), sorted(held_by)
    roots = sorted((one.id, one.sent_at) for one in sends.values() if one.parent not in sends)
    report.stamp = letters.digest(plain, roots or report.staged_sends)
    if held_by:
        more = f" and {len(held_by) - _MOST_NAMED:,} more" * (len(held_by) > _MOST_NAMED)
        report.unfinished.append(
            f"a copy may be in other handoffs, which sent or asked for this subject's work, until "
            f"they have ended and been pruned: {', '.join(report.held_by[:_MOST_NAMED])}{more}"
        )
    try:
        if not dry_run:
            await repository.ask(lambda store: store.purge())
    except LockTimeout as held:
        report.unfinished.append(f"{held.__cause__}; erase again once it has ended")
    return report


async def _hidden_by(keys: set[bytes], repository: Repository) -> list[str]:
    """After `stop_encrypting`, the store may still have subjects that only a former key finds."""
    for queue in (await repository.survey()).heads:
        if queue.kind in RECORD_KINDS:
            async for rows in repository.pages(queue, _BATCH, 2**63 - 1):
                for record in await repository.decode(rows):
                    if record.envelope.subject and (key_id := record.envelope.key_id) in keys:
                        return [
                            f"some handoffs' subjects can be found only with the key {key_id.hex()}"
                        ]
    return []


@dataclass(eq=False)
class Eraser:
    """Erases what is stored under one form of a subject's hash, and adds that to the report."""

    _repository: Repository
    _settings: Settings
    _subject: str
    _holders: Holders
    _report: Erasure
    _sends: dict[str, Envelope]

    def __post_init__(self) -> None:
        self._access = Direct(self._repository, BRIEF)
        self._dry_run = self._report.dry_run

    async def run(self) -> None:
        ids = await self._members()
        for _ in range(_MOST_ROUNDS):
            live, services = await self._count(ids)
            if not self._dry_run:
                await self._stop(live)
            await self._clear_transit(set(ids), services)
            if not self._dry_run:
                for at in range(0, len(ids), _BATCH):
                    await self._wipe(ids[at : at + _BATCH])
                await self._empty_pools()
            await self._holders.visit()
            if self._dry_run or not (ids := await self._members()):
                return
        self._report.unfinished.append("new handoffs are still being sent for it")

    async def _members(self) -> list[str]:
        names = await self._repository.part_names(self._subject, stored.MEMBER_PART)
        return sorted({n.removeprefix(stored.MEMBER_PART) for n in names})

    async def _standings(self, ids: Sequence[str]) -> AsyncIterator[Standing]:
        for at in range(0, len(ids), _BATCH):
            for standing in await read_standing(self._access, ids[at : at + _BATCH]):
                yield standing

    def _owns(self, records: Records) -> bool:
        """A record with no key is damaged or erased. Any other may be a new use of a pruned key."""
        envelopes = [record.envelope for record in records if record]
        return any(one.subject == self._subject or not one.key for one in envelopes)

    async def _count(self, ids: Sequence[str]) -> tuple[list[str], set[str]]:
        """Returns the unfinished handoffs, and the services whose transit may have copies."""
        report, live, services = self._report, [], set[str]()
        async for records, _ in self._standings(ids):
            record, delivery = records.decisive, records.delivery
            if not (record and self._owns(records)) or (delivery and subjects.is_erased(delivery)):
                continue
            envelope = record.envelope
            report.handoffs += 1
            self._sends[envelope.id] = envelope
            report.channels[envelope.channel] = report.channels.get(envelope.channel, 0) + 1
            if self._dry_run:
                await self._holders.note_parent(records)
            report.dead_letters += record.status == "dead"
            if not has_ended(record):
                report.cancelled += 1
                live.append(envelope.id)
            if may_run_elsewhere(records) or (delivery and delivery.senders):
                report.elsewhere.append(envelope.id)
            services.update([envelope.sender], delivery.senders if delivery else ())
        return live, services - {""}

    async def _stop(self, ids: Sequence[str]) -> None:
        """A cancel reaches a worker or another service, where deleting a record would not."""
        for at in range(0, len(ids), _BATCH):
            found = await self._repository.read_all(ids[at : at + _BATCH])
            sent = [records.delivery.envelope for records in found if records.delivery]
            await asyncio.gather(
                *(cancels.cancel(self._access, one, ERASED, chain=False) for one in sent)
            )
        give_up, pauses = ticks() + 1000 * steering.ANSWER_SECONDS, poll_pauses(0.1)
        while ids and ticks() < give_up:
            now = await self._repository.now()
            busy = [
                one.records.decisive async for one in self._standings(ids) if _is_busy(one, now)
            ]
            if ids := [record.envelope.id for record in busy if record]:
                await asyncio.sleep(next(pauses))
        self._report.unfinished += [
            f"{one} has not stopped, or its service has not answered" for one in ids
        ]

    async def _clear_transit(self, ids: set[str], services: set[str]) -> None:
        if not services:
            return
        if (transit := make_transit(self._settings)) is None:
            lack = "copies may be in the transit, and transit or broker is not set here"
            self._report.unfinished.append(lack)
            return
        try:
            for service in services:
                names = [n for n in await transit.names(service) if n.partition(".")[0] in ids]
                self._report.transit_copies += len(names)
                if names and not self._dry_run:
                    await transit.delete(service, names)
        finally:
            await transit.close()

    async def _wipe(self, ids: Sequence[str]) -> None:
        """Each is looked at again after its write, for a part that came between look and write."""
        while left := ids:
            standings = await read_standing(self._access, left)
            planned = await asyncio.gather(*map(self._next_write, left, standings))
            applied = await self._repository.write_all([write for write, _ in planned], BRIEF)
            outcomes = zip(left, planned, applied, strict=True)
            ids = [one for one, (_, is_last), done in outcomes if not (is_last and done)]

    async def _next_write(self, one: str, standing: Standing) -> tuple[Change, bool]:
        """Also says whether it is the last, which takes the id out of the index."""
        records, mailbox = standing
        unlisted = Change((), drops=list(subjects.member(self._subject, one)))
        if records.decisive is None:  # an obituary, or a handoff that the first release has pruned
            return erasure(one, dict.fromkeys(RECORD_KINDS, ABSENT)).plus(unlisted), True
        if not self._owns(records):
            return unlisted, True
        await self._holders.hand_over(records)
        names = await self._repository.part_names(one, "")
        content = [(one, name) for name in names if not name.startswith(_EMPTY_PARTS)]
        if not content and all(r.detail == ERASED and not r.envelope.key for r in records if r):
            return unlisted, True
        now = await self._repository.now()
        emptied = Mailbox(mailbox.token, stops_chain=mailbox.stops_chain).put(one, now)
        return Change([*subjects.tombstones(records, now), emptied], drops=content), False

    async def _empty_pools(self) -> None:
        names = await self._repository.part_names(self._subject, stored.POOL_PART)
        pools = {name.split(":")[1] for name in names}
        await self._repository.write_all([Change((), erase=pool) for pool in pools], BRIEF)


def _is_busy(standing: Standing, now: int) -> bool:
    """Whether code is running for it, or another service has yet to answer its cancel."""
    record = standing.records.decisive
    if isinstance(record, Execution) and not record.remote:
        return record.status == "running" and record.due_at > now
    is_calling = isinstance(record, Delivery) and record.calling and record.due_at > now
    return is_calling or bool(standing.mailbox.cancel and may_run_elsewhere(standing.records))
