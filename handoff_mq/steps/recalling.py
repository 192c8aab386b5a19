"""Answers a call from its record. `step_runner.py` is for a call that has none."""

import asyncio
import threading
from itertools import islice
from typing import Any

from handoff_mq.concurrency.clock import GLANCE, ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import decode
from handoff_mq.records.status import Refused
from handoff_mq.state.exceptions import restore_exception
from handoff_mq.state.schema import Schema
from handoff_mq.steps import changes, mismatches
from handoff_mq.steps import replay as replays
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.changes import Mutation
from handoff_mq.steps.fingerprint import RUN
from handoff_mq.steps.journal import Entry, read_archived
from handoff_mq.steps.mismatches import Mismatches, label
from handoff_mq.steps.open_steps import OpenStep, Result, StepCall
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.replay import Replay
from handoff_mq.steps.timing_out import Timeouts


class Recall:
    """Finds the record for each call of one attempt, checks it, and reads it."""

    def __init__(self, progress: Progress, checks: Mismatches, timeouts: Timeouts) -> None:
        self._progress = progress
        self._checks = checks
        self._timeouts = timeouts
        self._read: set[int] = set()
        """The positions that have been read from the archive."""
        self._lock = threading.Lock()

    async def read_archived(self, replay: Replay, origin: Origin, name: str | None = None) -> None:
        """Reads the archived records of one name, or else all of them.

        It also reads some of those that follow, three for each that it has read before. So a
        handler that calls all the names again needs only a few reads.
        """
        progress, journal = self._progress, self._progress.records.journal
        wanted = journal.archive.starting_at(1) if name is None else journal.archive.named(name)
        if not (unread := set(wanted) - self._read):
            return
        following = (at for at in journal.archive.starting_at(min(unread)) if at not in self._read)
        unread.update(islice(following, 3 * len(self._read)))
        load = Direct(progress.lease.repository(), HANDLER).load
        first = replay.queue.join(0, origin)  # no later record is given out meanwhile
        try:
            found = await read_archived(load, progress.lease.record, progress.payloads, [*unread])
        except Refused as damage:
            progress.doom(damage)
        finally:
            replay.queue.leave(first)
        with self._lock:
            found = [entry for entry in found if entry.position not in self._read]
            progress.records.apply(found)
            journal[:] = sorted(journal + found, key=lambda entry: entry.position)
            self._read |= unread
        for entry in found:
            if entry.stored_as:
                progress.shelf.keep(entry.listing)

    async def find(self, step: OpenStep) -> Entry | None:
        """Returns the record of the step's error or value, or None if its function must run."""
        call, records = step.call, self._progress.records
        if records.journal.archive.end:
            # A framework looks through the records of a run that it repeats, without calling them.
            start = records.next_for(call.name) if call.made.function == RUN else None
            is_old_run = start is not None and start.position <= records.journal.archive.end
            await self.read_archived(step.replay, call.origin, None if is_old_run else call.name)
        while True:
            own = [entry for entry in records.named(call.name) if not entry.timeout]
            step.replay.called.add(call.name)
            if not own:
                return None
            entry, begun = records.next_for(call.name), records.beginning_of(call.name)
            if call.is_wait != bool(begun) and any(e.value is not None or e.wait for e in own):
                why = f"{label(own[0])} is recorded, and is now {call.label}."
                self._checks.stop(step.replay, own[0], why, may_accept=False)
            for one in filter(None, (begun, entry)):
                self._checks.require_same(one, step, self._progress.open.all)
            is_cut_off = entry is not None and entry.is_cut_off
            step.replay.reach(
                e
                for e in own
                if e is entry or not e.is_setback
                if e is entry or e.value is None or is_cut_off
            )
            if begun and begun.deadlines:
                self._timeouts.keep_to(begun.deadlines, call.name, call.origin)
            if entry is None or not is_cut_off:
                return self._usable(entry, step)
            await self._stay_cut_off(step, entry)

    def _usable(self, entry: Entry | None, step: OpenStep) -> Entry | None:
        """Returns the record if it may answer. One that only says the step has started cannot.

        After a cancel, a replay stops where the handler had got to, so later records do not answer.
        """
        if entry and self._progress.lease.record.is_winding_up and not step.is_clean_up:
            return None if entry.is_open or (entry.is_late and not step.inside) else entry
        if entry and entry.is_open:
            self._progress.doom(mismatches.unknown(entry))
        return entry

    async def _stay_cut_off(self, step: OpenStep, entry: Entry) -> None:
        """Waits for whatever cancelled the step the first time to do so again."""
        replay, origin, pauses = step.replay, step.call.origin, poll_pauses(GLANCE)
        self._progress.records.spend(entry)
        step.cut_off, step.changes = entry, await self._changes_in(entry, step.call)
        await replay.catch_up(origin)
        give_up = step.began + 2 * entry.took_ms + replays.PATIENCE_MS
        while ticks() < give_up and not self._progress.notice_stop():
            await asyncio.sleep(next(pauses))
            is_alone = len(replay.callers) == 1 and not replay.trunk.has_timeouts
            if is_alone and replay.is_still(origin):  # so nothing is left that could cancel it
                break
        await self._progress.heed_interruption(step)
        if entry.stands:
            self._checks.stop_at_cut_off(replay, entry)
        step.cut_off, step.changes = None, ()
        self._progress.recorder.write(None, [entry])

    async def result(self, step: OpenStep, entry: Entry) -> Result:
        """Reads the record, waits until it is the next to be given out, and repeats its changes."""
        call, queue = step.call, step.replay.queue
        step.entry = entry
        queued = queue.join(0 if entry.is_loose or entry.is_late else entry.position, call.origin)
        try:
            if entry.error:
                result = Result(error=restore_exception(entry.error, call.schema.versions))
            else:
                result = await call.finish(await self.value_of(entry, call.schema))
            made = await self._changes_in(entry, call)
            await step.replay.take(queued)
        finally:
            queue.leave(queued)
        for change, value in made:
            changes.restore(call.made, change, value)
        if entry.aliases:
            result = Result(changes.restore_aliases(call.made, entry.aliases, result.value))
        return result

    async def _changes_in(self, entry: Entry, call: StepCall) -> list[tuple[Mutation, Any]]:
        """Decodes the record's changes, apart from those that the checkpoint has already."""
        saved = self._checks.in_checkpoint(entry, call.made) if entry.changes else ()
        return [
            (change, await self._decode(entry, call.schema, change.data, change.version))
            for change in entry.changes
            if change.member.partition(".")[0] not in saved
        ]

    async def value_of(self, entry: Entry, schema: Schema) -> Any:
        assert entry.value is not None
        return await self._decode(entry, schema, entry.value, entry.version)

    async def _decode(self, entry: Entry, schema: Schema, data: bytes, version: int) -> Any:
        state = self._progress.route.state
        try:
            if version and version != state.version:
                return await decode(state, data, version)
            return await decode(schema, data, schema.version)
        except Refused as refusal:
            refusal.detail = f"the step {entry.step!r}: {refusal.detail}"
            self._progress.doom(refusal)
