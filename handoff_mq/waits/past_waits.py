"""Reads the signals and results that a replay is about to ask for, in a few round trips.

A wait's record says only how it ended. Each replayed wait would otherwise read its own.
"""

import asyncio
from collections.abc import Sequence

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.fetching import ReadAhead
from handoff_mq.payloads.packed import Role, head_name
from handoff_mq.records import stored
from handoff_mq.records.records import Records, has_succeeded
from handoff_mq.records.rows import PartKey
from handoff_mq.steps.progress import Progress
from handoff_mq.waits.joins import read_children
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.mailbox import Signal, signal_key
from handoff_mq.waits.signals import Signals

_MOST_ITEMS = 2000
"""How many waits and children are read ahead at a time."""
_LARGEST_RESULTS = 64 << 20
"""Results beyond this many bytes are read when their turn comes."""


class PastWaits:
    """What one attempt has read ahead. Whatever it lacks is read from the store."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._names: set[str] = set()
        self._listed: set[PartKey] = set()
        self._unawaited: list[Signal] = []
        self.forget()

    def forget(self) -> None:
        self._parts = ReadAhead()
        self.succeeded: dict[str, Records] = {}
        """Only these children are kept, since any other may yet change."""

    async def read_from(self, name: str) -> None:
        """Reads for this wait, and for those that come after it, unless that has been done."""
        if name in self._names:
            return
        waits, lease = self._next_waits(name), self._progress.lease
        repository, parts = lease.repository(), ReadAhead()
        load, handoff_id = Direct(repository, HANDLER).load, lease.record.envelope.id
        signals = (signal_key(handoff_id, w.name) for w in waits if w.kind == WaitKind.SIGNAL)
        await parts.add(load, signals)
        ids = [child_id for wait in waits for child_id in wait.child_ids()]
        children = zip(ids, await read_children(repository, ids, HANDLER), strict=True)
        succeeded = {i: one for i, one in children if one.decisive and has_succeeded(one.decisive)}
        results, size = {}, 0
        for child_id, child in succeeded.items():
            ref = child.consumer and child.consumer.result
            if ref and (size := size + ref.size) <= _LARGEST_RESULTS:
                results[child_id, head_name(Role.RESULT, ref)] = ref
        await parts.add_payloads(load, results)
        self._parts, self.succeeded = parts, succeeded

    async def are_all_awaited(self) -> bool:
        """Whether a wait has begun for each signal that the handoff has."""
        records, lease = self._progress.records, self._progress.lease

        def is_unawaited(signal: Signal) -> bool:
            return not (records.beginning_of(signal.name) or records.archive.named(signal.name))

        if not any(map(is_unawaited, self._unawaited)):
            handoff_id, access = lease.record.envelope.id, Direct(lease.repository(), HANDLER)
            names = await lease.repository().part_names(handoff_id, stored.SIGNAL_PART, HANDLER)
            self._listed.update(signal_key(handoff_id, wait.name) for wait in lease.record.waits)
            keys = {(handoff_id, name) for name in names} - self._listed
            reads = map(Signals(access, self._progress.payloads).read_part, keys)
            found = await asyncio.gather(*reads, return_exceptions=True)  # a wait reports damage
            signals = [one for one in found if isinstance(one, Signal)]
            self._unawaited = [one._replace(data=None) for one in signals if is_unawaited(one)]
            self._listed |= keys
        return not any(map(is_unawaited, self._unawaited))

    def _next_waits(self, name: str) -> list[Awaited]:
        records, waits, items = self._progress.records, [], 0
        first = max(entry.position for entry in records.named(name))
        for entry in records.all():
            begun = records.beginning_of(entry.name or "")
            if not (begun and begun.wait) or entry.position < first or entry.name in self._names:
                continue
            # A single ask that has no ending yet may be the one that has woken the handler.
            if entry.value or (begun.wait.children == 1 and not records.next_for(begun.wait.name)):
                waits.append(begun.wait)
                if (items := items + max(begun.wait.children, 1)) >= _MOST_ITEMS:
                    break
        self._names.update([name, *(wait.name for wait in waits)])
        return waits

    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]:
        direct = Direct(self._progress.lease.repository(), HANDLER)
        return await self._parts.before(direct.load)(keys, size)
