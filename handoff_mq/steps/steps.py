"""One attempt's steps: each is answered from its record, refused, or run.

A replay repeats what happened, or stops before any effect:

1. A record answers only the call that made it (`mismatches.py`).
2. Records come back in the order in which they were written (`replay.py`).
3. Nothing new starts while a recorded decision has not been reached (`mismatches.py`).
4. An error stands once the code that received it goes on (`setbacks.py`).
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from handoff_mq.concurrency.lineage import Heard, Trunk
from handoff_mq.errors import ConfigError, LeaseLost
from handoff_mq.steps import changes, mismatches
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.digests import Digester
from handoff_mq.steps.joined import JoinedSteps
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.keys import Keys
from handoff_mq.steps.mismatches import Mismatches
from handoff_mq.steps.open_steps import (
    OpenStep,
    Result,
    StepCall,
    tell_steps,
)
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.recalling import Recall
from handoff_mq.steps.replay import Replay
from handoff_mq.steps.setbacks import Setbacks
from handoff_mq.steps.step_runner import StepRunner
from handoff_mq.steps.timing_out import Timeouts

names_used: ContextVar[Sequence[list[str]]] = ContextVar("handoff_mq_names_used", default=())
"""Lists that hear of each step and wait, for a framework that may start the calling code again."""


class Steps:
    """Keeps the promise that a finished step is not paid for again."""

    def __init__(
        self, progress: Progress, checks: Mismatches, digester: Digester, joined: JoinedSteps
    ) -> None:
        self.progress = progress
        self.open = progress.open
        self.trunk = progress.trunk
        self.checks = checks
        self.digester = digester
        self.joined = joined
        self.keys = Keys(progress)
        self.setbacks = Setbacks(progress)
        self.timeouts = Timeouts(progress, self.setbacks)
        self.recall = Recall(progress, checks, self.timeouts)
        self.patches: dict[str, tuple[bool, Future[None]]] = {}
        """The answers that `ctx.patched` has first given in this attempt, with their writes."""
        self.patching = threading.Lock()
        self.first_position = progress.checkpoint_position
        """Where the journal stood at the checkpoint that this attempt starts from."""
        self.undoable: dict[str, StepCall] = {}
        """The calls with an undo that the handler has come to, by name."""
        self.clean_ups: list[OpenStep] = []
        self.has_scopes = False
        self.has_clean_up = False
        """The handler has tried to call a step as it was stopped, and so would do at a cancel."""
        self.interrupted: list[str | None] = []
        """The steps that were running when it was stopped."""
        entries = progress.records.all()
        self.is_live = not (entries or len(progress.records.archive))
        """The replay is over: the handler has come to a call that has no record."""
        self.replay = self._replay_of(self.trunk, [e for e in entries if not e.inside], ())
        self._runner = StepRunner(progress, joined, self.keys)
        self._resumed_at: int | None = None
        self._used: set[str] = set()
        self._used_inside: defaultdict[str, list[str]] = defaultdict(list)

    def current(self) -> OpenStep | None:
        """Returns the step of this attempt whose function the calling code is in."""
        return self.open.current()

    def free(self, names: Collection[str]) -> None:
        """Lets these names be used again, since the code that used them is starting over."""
        self._used.difference_update(names)

    def now(self) -> int:
        """Returns the time of the last record that the caller has received, or else of the send."""
        if self._resumed_at is None:
            entries = self.progress.records.all()
            before = (
                e.at for e in entries if e.position <= self.first_position and e.value and e.call
            )
            self._resumed_at = max(before, default=self.progress.lease.record.envelope.sent_at)
        return max(self.origin().branch.heard.at, self._resumed_at)

    def origin(self, *, is_blocking: bool = False) -> Origin:
        """Returns where the calling code is. Call it in the thread that makes the call."""
        step = self.current()
        return Origin.here(
            step.trunk if step and step.trunk else self.trunk, is_blocking=is_blocking
        )

    def replay_here(self) -> Replay:
        """Returns the replay of the function that the calling code is in."""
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
        """Answers a call from its record, or else runs it once the replay has caught up."""
        step = await self._admit(call)
        name, replay, result = call.name, step.replay, None
        replay.callers[name] = call.origin
        if replay.trunk.timeouts:
            self.timeouts.enclose(name, call.origin)
        try:
            try:
                with step.interruptible():
                    await self.setbacks.go_on(call.origin.branch, call.label)
                    if entry := await self.recall.find(step):
                        result = self._received(step, entry, await self.recall.result(step, entry))
                    else:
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
                await self.progress.heed_interruption(step)
            return result.unwrap()
        except BaseException as error:
            if not step.is_answered:
                self._used.discard(name)
            tell_steps(step.outer, error)
            raise

    async def _admit(self, call: StepCall) -> OpenStep:
        """Opens a step for the call, unless the attempt is over or the name is taken."""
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
        await self.progress.heed_interruption(step)
        if call.name in self._used:
            # It is not retried, since a retry from a checkpoint would get the first call's record.
            raise progress.without_retry(
                ConfigError(
                    f"the name {call.name!r} is used twice in one attempt; give each step and "
                    "wait a name of its own, such as one with an order's id or a loop's count"
                )
            )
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
        # A job in a thread pool cannot be traced to the step that has submitted it.
        is_untraced = call.origin.branch.is_stranger and call.origin.tasks is None and not outer
        step.is_loose = call.is_loose or (is_untraced and self.open.has_traced_one_running())
        if step.is_loose:
            step.replay.loose.add(call.name)
        if step.is_clean_up and not outer:
            self.clean_ups.append(step)
        return step

    def entry(self, step: OpenStep) -> Entry:
        return self._runner.entry(step)

    async def _wait_to_start(self, step: OpenStep) -> None:
        """Waits until the replay has caught up, and raises if nothing new may start."""
        call, progress = step.call, self.progress
        if step.is_clean_up or call.is_transparent:
            return
        await step.replay.catch_up(call.origin)
        if not (step.inside or self.progress.notice_stop()):
            self.is_live = True
        await self.progress.heed_interruption(step)
        is_begun = call.is_wait and progress.records.beginning_of(call.name)
        if not is_begun and not progress.interruption:
            await self.checks.require_reached(step.replay, call.origin, call)
        progress.require_not_doomed()
        if not call.repeat and (unknown := self.left_unknown()):
            progress.doom(mismatches.unknown(unknown[0]))

    def left_unknown(self) -> list[Entry]:
        """Returns the starts of the `repeat=False` steps that have stopped with no outcome."""
        running = {step.call.name for step in self.open.all()}
        return [entry for entry in self.progress.records.unknown() if entry.step not in running]

    async def _run_anew(self, step: OpenStep) -> Result:
        call = step.call
        try:
            result = await self._runner.run(step)
            if step.entry and step.queued:
                if result.error is None:
                    result = await call.finish(result.value)
                await step.replay.take(step.queued)
                result = self._received(step, step.entry, result)
        except BaseException:
            step.is_cancelled = self.open.has_cancelled = True
            raise
        finally:
            if step.queued:
                step.replay.queue.leave(step.queued)
        if call.gate:
            await call.gate.released()
        return result

    def _received(self, step: OpenStep, entry: Entry, result: Result) -> Result:
        """Notes that the step's caller is getting this record."""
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
        """Records that the step's caller was cancelled, and drops an error that it never got."""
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
        """Waits for an earlier step of this name, which may have outlived its cancelled caller."""
        self.give_up_threads([name])
        await self.open.wait(lambda step: step.call.name == name and not step.is_given_up)

    def give_up_threads(self, names: Collection[str] | None = None) -> None:
        """Stops waiting for the threads of these steps, if they are cancelled and may repeat."""
        for step in self.open.all():
            is_left_in_thread = step.is_cancelled and step.is_running and not step.call.must_finish
            if is_left_in_thread and (names is None or step.call.name in names):
                self._runner.give_up(step)
