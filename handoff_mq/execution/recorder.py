"""Writes an execution's progress under its lease: journal entries, checkpoints and refreshes."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import LeaseLost
from handoff_mq.execution.journal import Entry, keys_of, value_key
from handoff_mq.model import stored
from handoff_mq.model.envelope import PayloadRef
from handoff_mq.model.events import OWN_CODE
from handoff_mq.model.execution import KEPT_CHECKPOINTS, Execution, Saved
from handoff_mq.model.history import noted
from handoff_mq.model.records import change
from handoff_mq.model.rows import Change, PartKey, Parts
from handoff_mq.model.waits import Awaited
from handoff_mq.outbox.access import Direct, Insert, merged
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.state.schema import Encoded
from handoff_mq.storage.chunks import CHUNKED_FROM
from handoff_mq.storage.leases import Lease
from handoff_mq.storage.listings import Listing
from handoff_mq.storage.packed import Packed, Role, head_name
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository
from handoff_mq.storage.shelf import Shelf, privately

_Write = tuple[Execution, Change]


class Recorder:
    """Each method is one write, which also renews the lease, and fails if the lease is lost."""

    def __init__(
        self,
        lease: Lease[Execution],
        payloads: Payloads,
        sound_chunks: Collection[str] = (),
        shelf: Shelf | None = None,
    ) -> None:
        self._shelf = shelf
        self._lease = lease
        self._payloads = payloads
        # Only what this attempt has verified or written, so a damaged chunk is never built on.
        self._sound = set(sound_chunks)
        self._parts_of: dict[str, set[str]] = {}

    async def add(self, entry: Entry | None, replacing: Entry | None = None) -> Entry | None:
        """Append an entry, remove one, or both. Returns the entry with its position."""

        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            nonlocal entry
            entry, value = entry and entry._replace(position=old.position + 1), None
            if entry and entry.value and len(entry.value) >= CHUNKED_FROM:
                entry, value = await self._pooled(entry, old, repository.clock.now())
            new = old.progressed(
                lease_end,
                position=old.position + bool(entry),
                entries=old.entries + bool(entry) - bool(replacing),
            )
            if old.waits and entry:
                new = new._replace(waits=tuple(w for w in old.waits if w.name != entry.step))
            if old.stream and entry and entry.step and entry.value is not None:
                new = new._replace(stream=old.stream.settled(entry.step))
            if entry and (value or entry.sends):
                new = _needing(new, entry.listing, entry.sends)
            parts = entry.parts(old, self._payloads) if entry else {}
            own = change(old, new, parts, keys_of(old, [replacing] if replacing else []))
            return new, own.plus(value) if value else own

        await self._lease.advance(build)
        if self._shelf and entry and entry.stored_as:
            self._shelf.keep(entry.listing)
        return entry

    async def _pooled(self, entry: Entry, old: Execution, now: int) -> tuple[Entry, Change | None]:
        """The entry with its value in the pool, and the write of that value."""
        if not (self._shelf and await self._shelf.open()):
            return entry, None
        data = entry.value or b""
        ref = PayloadRef(await offload(lambda: hashlib.sha256(data).digest()), len(data), 0)
        packed = await self._payloads.pack(Encoded(ref, data), self._shelf.adding)
        value = Change((), packed.parts_under(value_key(old, entry.position)))
        entry = entry._replace(stored_as=packed.checkpoint, listing=packed.listing)
        return entry, value.plus(packed.pool_upkeep(old.envelope.subject, now))

    async def begin_wait(
        self, entry: Entry, parts: Parts, children: Sequence[Insert], *, despite_cancel: bool
    ) -> None:
        """The children that it asks commit with it. A write that meets a cancel sends none."""

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            if children and old.cancel and not despite_cancel:
                raise LeaseLost(f"{old.envelope.id} has been cancelled")
            placed = entry._replace(position=old.position + 1)
            new = old.progressed(
                lease_end,
                position=placed.position,
                entries=old.entries + 1,
                waits=_with(old.waits, entry.wait),
                needs=old.needs | stored.WAITS_ABILITY,
            )
            own = change(old, new, {**parts, **placed.parts(old, self._payloads)})
            return new, merged(own, children)

        await self._lease.advance(build)

    async def note(self, what: str, detail: str, wait: Awaited | None = None) -> None:
        """Add a line to the history, and bring the wait that it is about up to date."""

        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            history = noted(old.history, repository.clock.now(), what, detail)
            new = old.progressed(lease_end, history=history, waits=_with(old.waits, wait))
            return new, change(old, new)

        await self._lease.advance(build)

    async def set_wait(self, name: str, wait: Awaited | None) -> None:
        """Show or withdraw a wait that has no entry in the journal."""

        async def build(_: Repository, old: Execution, lease_end: int) -> _Write:
            others = tuple(one for one in old.waits if one.name != name)
            new = old.progressed(lease_end, waits=_with(others, wait))
            return new, change(old, new)

        await self._lease.advance(build)

    async def checkpoint(self, encoded: Encoded, sends: Sequence[Outgoing]) -> None:
        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            now, packed = repository.clock.now(), await self._pack(repository, old, encoded)
            parts, position = packed.parts(old.envelope.id, Role.SAVED), old.position
            if sends:
                position += 1
                parts |= Entry(position, None, now, sends=sends).parts(old, self._payloads)
            number = old.checkpoints[-1].number + 1 if old.checkpoints else 1
            saved = (*old.checkpoints, Saved(number, packed.checkpoint, now, position))
            new = old.progressed(
                lease_end,
                checkpoints=saved[-KEPT_CHECKPOINTS:],
                position=position,
                entries=old.entries + bool(sends),
                stream=old.stream and old.stream.settled(OWN_CODE),
            )
            new = _needing(new, packed.listing, sends)
            return new, change(old, new, parts, await self._unneeded(repository, old, new))

        await self._lease.advance(build)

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
            new, parts = _needing(new, packed.listing), packed.parts(old.envelope.id, Role.SAVED)
            return new, change(old, new, parts, await self._unneeded(repository, old, new))

        await self._lease.advance(build)

    async def fall_back(self, kept: Sequence[Saved], dropped: Sequence[Entry], why: str) -> None:
        async def build(repository: Repository, old: Execution, lease_end: int) -> _Write:
            changes: dict[str, Any] = {
                "checkpoints": tuple(kept),
                "entries": old.entries - len(dropped),
                "history": noted(old.history, repository.clock.now(), "fell_back", why),
            }
            new = old.progressed(lease_end, **changes)
            return new, change(old, new, drops=keys_of(old, dropped))

        await self._lease.advance(build)

    async def _pack(self, repository: Repository, current: Execution, encoded: Encoded) -> Packed:
        # Skip only chunks that the stored record refers to. Those of a failed write are not there.
        there = await self._parts(repository, current) if self._sound else set()
        place = self._shelf.borrowing if self._shelf else privately
        packed = await self._payloads.pack(encoded, place, self._sound & there)
        head = head_name(Role.SAVED, packed.checkpoint)
        self._parts_of[head] = {head, *packed.listing.own_names}
        self._sound = (self._sound & there) | packed.chunks.keys()
        signed = self._payloads.signer.sign_ref(current.envelope.id, Role.SAVED, packed.checkpoint)
        return packed._replace(checkpoint=signed)

    async def _unneeded(
        self, repository: Repository, old: Execution, new: Execution
    ) -> list[PartKey]:
        if _heads(old).keys() <= _heads(new).keys():
            return []
        before, after = await self._parts(repository, old), await self._parts(repository, new)
        self._parts_of = {head: self._parts_of[head] for head in _heads(old) | _heads(new)}
        return [(old.envelope.id, name) for name in before - after]

    async def _parts(self, repository: Repository, execution: Execution) -> set[str]:
        """The names of every part that the execution's states consist of."""
        heads = _heads(execution)
        if unread := {head: ref for head, ref in heads.items() if head not in self._parts_of}:
            load = Direct(repository, HANDLER).load
            self._parts_of |= await self._payloads.part_names(load, execution.envelope.id, unread)
        return set().union(*(self._parts_of[head] for head in heads))


def _needing(new: Execution, listing: Listing, sends: Sequence[Outgoing] = ()) -> Execution:
    """Keeps it from the first release's workers, if they could not read what is being written."""
    if listing.pool or any(send.envelope.is_fenced for send in sends):
        return new._replace(needs=new.needs | stored.PAYLOADS_ABILITY)
    return new


def _with(waits: Sequence[Awaited], wait: Awaited | None) -> Sequence[Awaited]:
    return (*(w for w in waits if w.name != wait.name), wait) if wait else waits


def _heads(execution: Execution) -> dict[str, PayloadRef]:
    own = [execution.refreshed, *(saved.checkpoint for saved in execution.checkpoints)]
    heads = {head_name(Role.SAVED, checkpoint): checkpoint for checkpoint in own if checkpoint}
    sent = execution.envelope.checkpoint
    return heads | {head_name(Role.SENT, sent): sent}
