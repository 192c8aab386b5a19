"""Writes an execution's progress under its lease: journal entries, checkpoints and refreshes."""

import hashlib
import itertools
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import LeaseLost
from handoff_mq.events.rules import OWN_CODE
from handoff_mq.outbox.access import Direct, Insert, merged
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.payloads.chunks import CHUNKED_FROM
from handoff_mq.payloads.packed import Packed, Role, head_name
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Shelf, privately
from handoff_mq.records import subjects
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.execution import KEPT_CHECKPOINTS, Execution, Saved
from handoff_mq.records.history import noted
from handoff_mq.records.rows import NO_CHANGE, Change, PartKey, Parts
from handoff_mq.state.schema import Encoded
from handoff_mq.steps.archive import page_keys
from handoff_mq.steps.journal import Entry, counted, keys_of, value_key
from handoff_mq.steps.staging import Staging
from handoff_mq.steps.step_records import StepRecords, reruns
from handoff_mq.store.leases import Lease, outliving
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.awaited import Awaited

_Write = tuple[Execution, Change]


class Recorder:
    """Each method is one write, which also renews the lease, and fails if the lease is lost."""

    def __init__(
        self,
        lease: Lease[Execution],
        payloads: Payloads,
        records: StepRecords,
        staging: Staging,
        code_version: int,
        sound_chunks: Collection[str] = (),
        shelf: Shelf | None = None,
    ) -> None:
        self._shelf = shelf
        self._lease = lease
        self._payloads = payloads
        self._records = records
        self._staging = staging
        self._listed: set[str] = set()
        self._code_version = code_version
        self._positions = itertools.count(max(lease.record.position, records.last_position) + 1)
        # Only what this attempt has verified or written, so a damaged chunk is never built on.
        self._sound = set(sound_chunks)
        self._parts_of: dict[str, set[str]] = {}

    def entry(self, step: str | None, **fields: Any) -> Entry:
        """Makes an entry with the next position. Write it at once, to keep the journal's order."""
        fields.setdefault("code_version", self._code_version)
        return Entry(next(self._positions), step, self._lease.clock.now(), **fields)

    def write(self, entry: Entry | None, removed: Sequence[Entry] = ()) -> Future[None]:
        """Begins to append an entry, to remove some, or both."""
        held = self._new_holdings()

        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            nonlocal entry
            value = NO_CHANGE
            if entry and len(entry.payload or b"") >= CHUNKED_FROM:
                entry, value = await self._pooled(entry, old, repository.clock.now())
            gone = [one for one in removed if one.position in self._records]
            new = old.progressed(
                lease_end,
                position=max(old.position, entry.position if entry else 0),
                entries=old.entries + bool(entry) - counted(gone),
                undos=old.undos + bool(entry and entry.undo) - sum(bool(e.undo) for e in gone),
            )
            if entry and entry.step is not None and not (entry.is_open or entry.timeout):
                new = self._after_outcome(new, entry, gone)
            parts = entry.parts(old, self._payloads) if entry else {}
            return new, Change((), {**parts, **held}, keys_of(old, gone)).plus(value)

        def then() -> None:
            self._records.apply([entry] if entry else [], removed)
            if self._shelf and entry and entry.stored_as:
                self._shelf.keep(entry.listing)

        # Only its own step removes a start. Another entry may be the matter of an earlier write.
        return self._lease.begin(build, then=then, may_join=all(one.is_open for one in removed))

    def _new_holdings(self) -> Parts:
        """Returns the parts that list this handoff under the subjects of its newly staged sends.

        A send that is staged outside a step is not saved. But a replay will stage it again, so an
        erase of its subject must be able to find this handoff.
        """
        unsaved = [send.envelope for send in self._staging.unsaved()]
        new = [envelope for envelope in unsaved if envelope.id not in self._listed]
        self._listed.update(envelope.id for envelope in new)
        return subjects.holdings(self._lease.record.envelope, new)

    def _after_outcome(self, new: Execution, entry: Entry, gone: Sequence[Entry]) -> Execution:
        """Returns the execution as it stands once this step has a value, an error or a cut-off."""
        if new.waits:
            new = new.changed(waits=tuple(w for w in new.waits if w.name != entry.step))
        if entry.value is None or entry.step is None:
            return new
        if new.stream:
            new = new.changed(stream=new.stream.settled(entry.step))
        is_troubled = new.failures or new.postponements
        if is_troubled and (
            entry.step == new.failed_step or self._records.beginning_of(entry.step)
        ):
            new = new.recovered()
        if undone := [one for one in gone if one.value is not None]:
            first = min(one.position for one in undone)  # a later checkpoint would skip it
            new = new.changed(
                reruns=reruns(new.reruns, undone, self._records.all()),
                checkpoints=tuple(saved for saved in new.checkpoints if saved.position < first),
            )
        return new

    def give_up(self, joined: Entry) -> Future[None]:
        """Begins to store that a step whose transaction was rolled back will be made again."""

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            return old.progressed(lease_end, reruns=(*old.reruns, joined.step)), NO_CHANGE

        return self._lease.begin(build, then=lambda: self._records.apply([], [joined]))

    def stand(self, positions: Sequence[int], to: str) -> Future[None]:
        """Begins to store that these setbacks stand, and what the handler has gone on `to`."""
        entries: list[Entry] = []

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            found = filter(None, map(self._records.get, positions))
            entries[:] = [entry._replace(stands=to) for entry in found]
            parts = {k: v for e in entries for k, v in e.parts(old, self._payloads).items()}
            return old.progressed(lease_end), Change((), parts)

        return self._lease.begin(build, then=lambda: self._records.apply(entries))

    async def _pooled(self, entry: Entry, old: Execution, now: int) -> tuple[Entry, Change]:
        """Returns the entry with its large value moved to the pool, and the write of that value."""
        if not self._shelf:
            return entry, NO_CHANGE
        data = entry.payload or b""
        ref = PayloadRef(await offload(lambda: hashlib.sha256(data).digest()), len(data), 0)
        packed = await self._payloads.pack(Encoded(ref, data), self._shelf.adding)
        value = Change((), packed.parts_under(value_key(old, entry.position)))
        entry = entry._replace(stored_as=packed.checkpoint, listing=packed.listing)
        return entry, value.plus(packed.pool_upkeep(old.envelope.subject, now))

    async def begin_wait(
        self, entry: Entry, parts: Parts, children: Sequence[Insert], *, despite_cancel: bool
    ) -> None:
        """Writes a wait's beginning, together with the children that it asks.

        If the handoff has been cancelled meanwhile, it raises and sends none, unless
        `despite_cancel`.
        """
        parts = {**parts, **self._new_holdings()}

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            if children and old.cancel and not despite_cancel:
                raise LeaseLost(f"{old.envelope.id} has been cancelled")
            new = old.progressed(
                lease_end,
                position=max(old.position, entry.position),
                entries=old.entries + 1,
                waits=_with(old.waits, entry.wait),
                has_waited=True,
            )
            own = Change((), {**parts, **entry.parts(old, self._payloads)})
            return new, merged(own, children)

        then = partial(self._records.apply, [entry])
        await outliving(self._lease.begin(build, then=then, may_join=True))

    async def note(self, what: str, detail: str, wait: Awaited | None = None) -> None:
        """Adds a line to the history, and brings the wait that it is about up to date."""

        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            history = noted(old.history, repository.clock.now(), what, detail)
            new = old.progressed(lease_end, history=history, waits=_with(old.waits, wait))
            return new, NO_CHANGE

        await self._lease.advance(build)

    async def set_wait(self, name: str, wait: Awaited | None) -> None:
        """Shows or withdraws a wait that has no entry in the journal."""
        held = self._new_holdings()

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            others = tuple(one for one in old.waits if one.name != name)
            return old.progressed(lease_end, waits=_with(others, wait)), Change((), held)

        await outliving(self._lease.begin(build, may_join=True))

    async def checkpoint(
        self, encoded: Encoded, sends: Sequence[Outgoing], reached: int | None
    ) -> None:
        """Saves a state, and the sends that have been staged so far.

        `reached` is how far a replay has got, if there are records that it has yet to reach.
        """
        staged = [self.entry(None, sends=sends)] if sends else []
        archive, names = self._records.archive, set[str]()

        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            nonlocal archive, names
            now, packed = repository.clock.now(), await self._pack(repository, old, encoded)
            parts = packed.parts(old.envelope.id, Role.SAVED)
            position = max(old.position, self._records.last_position)
            for entry in staged:
                position = max(position, entry.position)
                parts |= entry.parts(old, self._payloads)
            number = old.checkpoints[-1].number + 1 if old.checkpoints else 1
            covered = position if reached is None or staged else reached
            archive, names = self._records.to_archive(covered, staged)
            parts |= archive.parts(self._records.archive, old, self._payloads)
            saved = (*old.checkpoints, Saved(number, packed.checkpoint, now, covered))
            new = old.progressed(
                lease_end,
                checkpoints=saved[-KEPT_CHECKPOINTS:],
                position=position,
                entries=old.entries + len(staged),
                stream=old.stream and old.stream.settled(OWN_CODE),
            )
            if packed.checkpoint.sha256 != old.latest.sha256:  # or else it has got no further
                new = new.recovered()
            return new, Change((), parts, await self._unneeded(repository, old, new))

        def then() -> None:
            self._records.apply(staged)
            self._records.archived(archive, names)

        await outliving(self._lease.begin(build, then=then))

    async def refresh(self, encoded: Encoded, ttl_ms: int, why: str) -> None:
        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            now, packed = repository.clock.now(), await self._pack(repository, old, encoded)
            new = old.progressed(
                lease_end,
                envelope=self._payloads.signer.sign(old.envelope._replace(deadline=now + ttl_ms)),
                refreshed=packed.checkpoint,
                refreshes=old.refreshes + 1,
                needs_refresh=False,
                history=noted(old.history, now, "refreshed", why),
            )
            parts = packed.parts(old.envelope.id, Role.SAVED)
            return new, Change((), parts, await self._unneeded(repository, old, new))

        await self._lease.advance(build)

    async def fall_back(self, kept: Sequence[Saved], dropped: Sequence[Entry], why: str) -> None:
        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            changes: dict[str, Any] = {
                "checkpoints": tuple(kept),
                "entries": old.entries - len(dropped),
                "history": noted(old.history, repository.clock.now(), "fell_back", why),
            }
            drops = keys_of(old, dropped) + page_keys(old, old.position)
            return old.progressed(lease_end, **changes), Change((), drops=drops)

        await self._lease.advance(build)

    async def _pack(self, repository: Repository, current: Execution, encoded: Encoded) -> Packed:
        # Skip only chunks that the stored record refers to. Those of a failed write are not there.
        there = await self._parts(repository, current) if self._sound else set()
        placer = self._shelf.borrowing if self._shelf else privately
        packed = await self._payloads.pack(encoded, placer, self._sound & there)
        head = head_name(Role.SAVED, packed.checkpoint)
        self._parts_of[head] = {head, *packed.listing.own_names}
        self._sound = (self._sound & there) | packed.chunks.keys()
        signed = self._payloads.signer.sign_ref(current.envelope.id, Role.SAVED, packed.checkpoint)
        return packed._replace(checkpoint=signed)

    async def _unneeded(
        self, repository: Repository, old: Execution, new: Execution
    ) -> list[PartKey]:
        """Returns the parts of the states that the old record has and the new one has not."""
        if _heads(old).keys() <= _heads(new).keys():
            return []
        before, after = await self._parts(repository, old), await self._parts(repository, new)
        self._parts_of = {head: self._parts_of[head] for head in _heads(old) | _heads(new)}
        return [(old.envelope.id, name) for name in before - after]

    async def _parts(self, repository: Repository, execution: Execution) -> set[str]:
        """Returns the names of all the parts that the execution's states consist of."""
        heads = _heads(execution)
        if unread := {head: ref for head, ref in heads.items() if head not in self._parts_of}:
            load = Direct(repository, HANDLER).load
            self._parts_of |= await self._payloads.part_names(load, execution.envelope.id, unread)
        return set().union(*(self._parts_of[head] for head in heads))


def _with(waits: Sequence[Awaited], wait: Awaited | None) -> Sequence[Awaited]:
    return (*(w for w in waits if w.name != wait.name), wait) if wait else waits


def _heads(execution: Execution) -> dict[str, PayloadRef]:
    own = [execution.refreshed, *(saved.checkpoint for saved in execution.checkpoints)]
    heads = {head_name(Role.SAVED, checkpoint): checkpoint for checkpoint in own if checkpoint}
    sent = execution.envelope.checkpoint
    return heads | {head_name(Role.SENT, sent): sent}
