"""One attempt's steps: each is answered from its record, refused, or run.

A replay repeats what happened, or stops before any effect:

1. A record answers only the call that made it (`mismatches.py`).
2. Records come back in the order in which they were written (`replay.py`).
3. Nothing new starts while a recorded decision has not been reached (`mismatches.py`).
4. An error stands once the code that received it goes on (`setbacks.py`).
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import Heard, Trunk
from handoff_mq.concurrency.settling import settle
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.errors import ConfigError, LeaseLost
from handoff_mq.payloads.payloads import decode
from handoff_mq.records.status import Refused
from handoff_mq.state.exceptions import restore_exception
from handoff_mq.state.schema import Schema
from handoff_mq.steps import changes, mismatches
from handoff_mq.steps import changes as aliases
from handoff_mq.steps import replay as replays
from handoff_mq.steps.changes import Change
from handoff_mq.steps.digests import Digester
from handoff_mq.steps.joined import JoinedSteps
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.mismatches import Mismatches, label
from handoff_mq.steps.open_steps import (
    OpenStep,
    OpenSteps,
    Result,
    StepCall,
    current_step,
    outwards,
)
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.replay import Replay
from handoff_mq.steps.setbacks import Setbacks
from handoff_mq.steps.step_runner import StepRunner
from handoff_mq.steps.timing_out import Timeouts
from handoff_mq.steps.turns import Origin

names_used: ContextVar[Sequence[list[str]]] = ContextVar("handoff_mq_names_used", default=())
"""Lists that hear of each step and wait, for a framework that may start the calling code again."""


class Steps:
    """Keeps the promise that a finished step is not paid for again."""

    def __init__(
        self,
        progress: Progress,
        trunk: Trunk,
        checks: Mismatches,
        digester: Digester,
        joined: JoinedSteps,
    ) -> None:
        self.open = OpenSteps()
        self.progress = progress
        self.checks = checks
        self.digester = digester
        self.joined = joined
        self.began_as = progress.lease.record
        self.setbacks = Setbacks(progress)
        self.timeouts = Timeouts(progress, self.setbacks)
        self.first_position = progress.checkpoint_position
        """Where the journal stood at the checkpoint that this attempt starts from."""
        self.undoable: dict[str, StepCall] = {}
        """The calls with an undo that it has come to."""
        self.clean_ups: list[OpenStep] = []
        self.has_scopes = False
        self.has_clean_up = False
        """It has tried to call a step as it was stopped, and so would do at a cancel."""
        self.interrupted: list[str | None] = []
        """The steps that were running when it was stopped."""
        self.is_live = not progress.records.all()
        """It has come to something that it has no record of."""
        self.trunk = trunk
        self.replay = self._replay_of(
            trunk, [e for e in progress.records.all() if not e.inside], ()
        )
        self._runner = StepRunner(progress, self.open, joined)
        self._resumed_at: int | None = None
        self._used: set[str] = set()
        self._used_inside: defaultdict[str, list[str]] = defaultdict(list)

    def current(self) -> OpenStep | None:
        """The step of this attempt whose function the calling code is in."""
        step = current_step.get()
        return step if step and step.is_running and step in self.open else None

    def free(self, names: Collection[str]) -> None:
        """The code that has used these names starts again, and is to get their records."""
        self._used.difference_update(names)

    def now(self) -> int:
        """When the last record that the calling code has received was written, or else the send."""
        if self._resumed_at is None:
            entries = self.progress.records.all()
            before = (
                e.at for e in entries if e.position <= self.first_position and e.value and e.call
            )
            self._resumed_at = max(before, default=self.began_as.envelope.sent_at)
        return max(self.origin().branch.heard.at, self._resumed_at)

    def origin(self, *, is_blocking: bool = False) -> Origin:
        """Call it in the thread that makes the call."""
        step = self.current()
        return Origin.here(
            step.trunk if step and step.trunk else self.trunk, is_blocking=is_blocking
        )

    def replay_here(self) -> Replay:
        """That of the function which the calling code is in."""
        if (step := self.current()) is None or step.trunk is None:
            return self.replay
        if step.inner is None:
            name = step.call.name
            for inner in self._used_inside.pop(name, ()):  # in an earlier call of that step
                self._used.discard(inner)
            entries = self.progress.records.enter(name, is_retry=step.tries > 1)
            step.inner = self._replay_of(step.trunk, entries, step.path)
        return step.inner

    def _replay_of(self, trunk: Trunk, entries: list[Entry], inside: Collection[str]) -> Replay:
        in_order = [
            entry
            for entry in entries
            if entry.position > self.first_position and not (entry.is_loose or entry.is_late)
            if entry.call or entry.timeout
        ]
        replay = Replay(trunk, in_order, self.timeouts.fire_again)
        trunk.on_timeout = partial(self.timeouts.ran_out, replay, tuple(inside))
        return replay

    async def run(self, call: StepCall) -> Any:
        step = await self._admit(call)
        name, replay = call.name, step.replay
        replay.callers[name] = call.origin
        if replay.trunk.timeouts:
            self.timeouts.enclose(name, call.origin)
        try:
            try:
                with step.interruptible():
                    entry = await self._find_record(step)
                    result = entry and await self._recall(step, entry)
                    if result is None:
                        await self._wait_to_start(step)
                if result is None:
                    result = await self._run_anew(step)
            except asyncio.CancelledError as cancel:
                self._cut_off(step, cancel)
                if self.setbacks.has_unreleased:  # the code that cancelled it may have gone on
                    with suppress(LeaseLost):
                        await self.setbacks.let_go(of_all=False)
                raise
            finally:
                replay.callers.pop(name, None)
                self.open.release(step)
            if step.has_begun:
                await self._heed_interruption(step)
            return result.unwrap()
        except BaseException as error:
            if not step.is_answered:
                self._used.discard(name)
            step.tell_outer_steps(error)
            raise

    async def _admit(self, call: StepCall) -> OpenStep:
        progress, outer = self.progress, self.current()
        if call.origin.is_cleaning_up and not (call.is_wait or outer):
            self.has_clean_up = True
        if call.undo:
            self.undoable[call.name] = call
        progress.require_active()
        progress.require_not_doomed()
        step = OpenStep(self, call, self.replay_here(), outer.path if outer else ())
        if outer:
            step.is_clean_up = outer.is_clean_up
        elif call.undoes or (call.origin.is_cleaning_up and progress.may_clean_up):
            step.is_clean_up = not call.is_wait
        await self._heed_interruption(step)
        if call.name in self._used:
            mistake = ConfigError(
                f"the name {call.name!r} is used twice in one attempt; give each step and "
                "wait a name of its own, such as one with an order's id or a loop's count"
            )
            progress.futile.append(mistake)  # a retry from a checkpoint would get the old record
            raise mistake
        self._used.add(call.name)
        for names in names_used.get():
            names.append(call.name)
        if outer:
            self._used_inside[outer.call.name].append(call.name)
        try:
            if self.open.has_cancelled:
                await self._outlast_cancelled_call(call.name)
            if not self.open.add(step):
                raise LeaseLost(f"this attempt at {progress.lease.record.envelope.id} has ended")
        except BaseException:
            self._used.discard(call.name)
            raise
        # A pool's thread cannot be traced to the step that has given it its job.
        is_untraced = call.origin.branch.is_stranger and call.origin.tasks is None and not outer
        step.is_loose = call.is_loose or (is_untraced and self.open.has_traced_one_running())
        if step.is_loose:
            step.replay.loose.add(call.name)
        if step.is_clean_up and not outer:
            self.clean_ups.append(step)
        return step

    async def _heed_interruption(self, step: OpenStep) -> None:
        """A step that must finish first may still call others, and so may a clean-up."""
        progress, task = self.progress, step.call.origin.task
        if not progress.interruption or step.is_clean_up or self.current():
            return
        is_a_branch = task and self.trunk.task and task.get_loop() is self.trunk.task.get_loop()
        if task and is_a_branch and progress.may_clean_up and not task.cancelling():
            # The cancel will come from above. A second one would cut off the task's clean-up.
            pauses = poll_pauses(0.05)
            while not progress.is_cancel_delivered and progress.lease.is_open:
                await asyncio.sleep(next(pauses))
            await settle(self.trunk)
            task.cancel()
            await asyncio.sleep(0)
        progress.require_uninterrupted()

    async def _find_record(self, step: OpenStep) -> Entry | None:
        """The step's error or value, or None if its function must run."""
        call, records = step.call, self.progress.records
        await self.setbacks.go_on(call.origin.branch, call.label)
        while True:
            own = [entry for entry in records.named(call.name) if not entry.timeout]
            step.replay.called.add(call.name)
            if not own:
                return None
            entry, begun = records.next_for(call.name), records.beginning_of(call.name)
            if call.is_wait != bool(begun) and any(e.value is not None or e.wait for e in own):
                why = f"{label(own[0])} is recorded, and is now {call.label}."
                self.checks.stop(step.replay, own[0], why, may_accept=False)
            for one in filter(None, (begun, entry)):
                self.checks.require_same(one, step, self.open.all)
            is_cut_off = entry is not None and entry.is_cut_off
            step.replay.reach(
                e
                for e in own
                if e is entry or not e.is_setback
                if e is entry or e.value is None or is_cut_off
            )
            if begun and begun.deadlines:
                self.timeouts.keep_to(begun.deadlines, call.name, call.origin)
            if entry is None or not is_cut_off:
                return self._usable(entry, step)
            await self._stay_cut_off(step, entry)

    def _usable(self, entry: Entry | None, step: OpenStep) -> Entry | None:
        """A replay that only winds up stops where the handler had got to."""
        if entry and self.progress.lease.record.is_winding_up and not step.is_clean_up:
            return None if entry.is_open or (entry.is_late and not step.inside) else entry
        if entry and entry.is_open:
            self.progress.doom(mismatches.unknown(entry))
        return entry

    async def _stay_cut_off(self, step: OpenStep, entry: Entry) -> None:
        """Waits for whatever cancelled the step the first time to do so again."""
        replay, origin, pauses = step.replay, step.call.origin, poll_pauses(0.05)
        self.progress.records.spend(entry)
        step.cut_off, step.changes = entry, await self._changes_in(entry, step.call)
        await replay.catch_up(origin)
        give_up = step.began + 2 * entry.took_ms + replays.PATIENCE_MS
        while ticks() < give_up and not self.progress.notice_stop():
            await asyncio.sleep(next(pauses))
            if (
                replay.is_still(origin)
                and not replay.trunk.has_timeouts
                and len(replay.callers) == 1
            ):
                break
        await self._heed_interruption(step)
        if entry.stands:
            self.checks.stop_at_cut_off(replay, entry)
        step.cut_off, step.changes = None, ()
        self.progress.recorder.write(None, [entry])

    async def _recall(self, step: OpenStep, entry: Entry) -> Result:
        call, line = step.call, step.replay.line
        step.entry = entry
        turn = line.join(0 if entry.is_loose or entry.is_late else entry.position, call.origin)
        try:
            if entry.error:
                result = Result(error=restore_exception(entry.error, call.schema.versions))
            else:
                result = await call.finish(await self.read(entry, call.schema))
            made = await self._changes_in(entry, call)
            await step.replay.take(turn)
        finally:
            line.leave(turn)
        for change, value in made:
            changes.restore(call.made, change, value)
        if entry.aliases:
            result = Result(aliases.restored(call.made, entry.aliases, result.value))
        return self._received(step, entry, result)

    async def _changes_in(self, entry: Entry, call: StepCall) -> list[tuple[Change, Any]]:
        saved = self.checks.in_checkpoint(entry, call.made) if entry.changes else ()
        return [
            (change, await self._decode(entry, call.schema, change.data, change.version))
            for change in entry.changes
            if change.member.partition(".")[0] not in saved
        ]

    def entry(self, step: OpenStep) -> Entry:
        return self._runner.entry(step)

    async def read(self, entry: Entry, schema: Schema) -> Any:
        assert entry.value is not None
        return await self._decode(entry, schema, entry.value, entry.version)

    async def _decode(self, entry: Entry, schema: Schema, data: bytes, version: int) -> Any:
        state = self.progress.route.state
        try:
            if version and version != state.version:
                return await decode(state, data, version)
            return await decode(schema, data, schema.version)
        except Refused as refusal:
            refusal.detail = f"the step {entry.step!r}: {refusal.detail}"
            self.progress.doom(refusal)

    async def _wait_to_start(self, step: OpenStep) -> None:
        call, progress = step.call, self.progress
        if step.is_clean_up or call.is_transparent:
            return
        await step.replay.catch_up(call.origin)
        if not (step.inside or self.progress.notice_stop()):
            self.is_live = True
        await self._heed_interruption(step)
        is_begun = call.is_wait and progress.records.beginning_of(call.name)
        if not is_begun and not progress.interruption:
            await self.checks.require_reached(step.replay, call.origin, call)
        progress.require_not_doomed()
        if not call.repeat and (unknown := self.left_unknown()):
            progress.doom(mismatches.unknown(unknown[0]))

    def left_unknown(self) -> list[Entry]:
        """The `repeat=False` steps that have started, and of which nothing more has been heard."""
        running = {step.call.name for step in self.open.all()}
        return [entry for entry in self.progress.records.unknown() if entry.step not in running]

    async def _run_anew(self, step: OpenStep) -> Result:
        call, line = step.call, step.replay.line
        try:
            result = await self._runner.run(step)
            if step.entry and step.turn:
                if result.error is None:
                    result = await call.finish(result.value)
                await step.replay.take(step.turn)
                result = self._received(step, step.entry, result)
        except BaseException:
            step.is_cancelled = self.open.has_cancelled = True
            raise
        finally:
            if step.turn:
                line.leave(step.turn)
            if call.gate:  # only now, or two steps could each hold what the other waits for
                for outer in reversed([*outwards(step.outer)]):
                    if outer.call.gate:
                        await outer.call.gate.take_back()
        if call.gate:
            await call.gate.released()
        return result

    def _received(self, step: OpenStep, entry: Entry, result: Result) -> Result:
        branch = step.call.origin.branch
        branch.hear(Heard(entry.at, step.call.name))
        step.entry, step.is_answered = None, not entry.error
        if entry.undo:
            self.digester.undoable[id(result.value)] = result.value
        if entry.error:
            self.progress.records.spend(entry)
            self.setbacks.receive(branch, entry, result.error)
        return result

    def _cut_off(self, step: OpenStep, cancel: asyncio.CancelledError) -> None:
        """The handler has cancelled the step's caller. An error that it never got is dropped."""
        progress, call = self.progress, step.call
        if progress.interruption or step.is_given_up or step.is_answered or progress.completing:
            return

        async def let_go() -> None:
            if call.name not in self._used:
                self.give_up_threads([call.name])
            if call.let_go:
                await call.let_go()

        for change, value in step.changes:
            changes.restore(call.made, change, value)
        with suppress(LeaseLost):
            if (entry := step.cut_off) is None:
                entry = self._runner.cut_off(step)
                unseen = [e for e in [step.entry] if e and e.error and not e.stands]
                progress.recorder.write(entry, unseen)
                progress.records.spend(entry)
            self.setbacks.receive(call.origin.branch, entry, cancel, let_go)

    async def _outlast_cancelled_call(self, name: str) -> None:
        """A name whose caller was cancelled can be called again while its step is still open."""
        self.give_up_threads([name])
        await self.open.wait(lambda step: step.call.name == name and not step.is_given_up)

    def give_up_threads(self, names: Collection[str] | None = None) -> None:
        """Stop waiting for the threads of these steps, if they are cancelled and may repeat."""
        for step in self.open.all():
            is_left_in_thread = step.is_cancelled and step.is_running and not step.call.must_finish
            if is_left_in_thread and (names is None or step.call.name in names):
                self._runner.give_up(step)
