"""One attempt's steps: each is answered from its record, refused, or run."""

import asyncio
import logging
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import ConfigError, LeaseLost
from handoff_mq.execution.causes import causes
from handoff_mq.execution.fallbacks import Fallbacks, Raised
from handoff_mq.execution.journal import Entry
from handoff_mq.execution.open_steps import OpenStep, OpenSteps, StepCall, current_step
from handoff_mq.execution.progress import Progress
from handoff_mq.execution.step_records import StepRecords
from handoff_mq.execution.step_runner import StepRunner
from handoff_mq.execution.walked import WalkedBlocks
from handoff_mq.model.order import Deadlock
from handoff_mq.model.status import Reason, Refused
from handoff_mq.state.exceptions import restore_exception
from handoff_mq.storage.payloads import decode
from handoff_mq.telemetry import tracing

log = logging.getLogger("handoff_mq")

_MOST_MISMATCHES_NOTED = 3
"""In one attempt. The history keeps few events, and a failure's must not be pushed out."""
_TWIN_SECONDS = 3
"""How long a parallel branch has to call a recorded step, before it counts as renamed."""
_CUT_OFF_SLACK_SECONDS = 2
_TIMED_OUT_SECONDS = 10
"""How much longer a failed attempt waits for a thread that the handler itself has timed out."""


class Steps:
    """Keeps the promise that a finished step is not paid for again."""

    def __init__(self, progress: Progress, entries: Sequence[Entry], *, is_strict: bool) -> None:
        self.open = OpenSteps()
        self.fallbacks = Fallbacks()
        self.walked = WalkedBlocks()
        self.progress = progress
        self.first_position = progress.checkpoint_position
        """Where the journal stood at the checkpoint that this attempt starts from."""
        self._is_strict = is_strict
        self._records = StepRecords(entries, progress.checkpoint_position)
        self._runner = StepRunner(progress, self._records, self.open)
        self._used: set[str] = set()
        self._cut_off: list[tuple[StepCall, int]] = []
        """The steps whose callers were cancelled, and after how many ms."""
        self._mismatches = 0

    def current(self) -> OpenStep | None:
        """The step of this attempt whose function the calling code is in."""
        step = current_step.get()
        return step if step and step.is_running and step in self.open else None

    async def run(self, call: StepCall) -> Any:
        self.progress.require_active()
        self.progress.require_not_doomed()
        self._heed_interruption()
        if call.name in self._used:
            mistake = ConfigError(
                f"the name {call.name!r} is used twice in one attempt; give each step and "
                "wait a name of its own, such as one with an order's id or a loop's count"
            )
            if call.is_wait:  # a retry from a checkpoint would take the old answer for a new one
                self._runner.unrecordable.append(mistake)
            raise mistake
        self._used.add(call.name)
        try:
            return await self._recall_or_run(call)
        except BaseException as error:
            self._used.discard(call.name)
            self.fallbacks.raised.append(Raised(error, call))
            raise
        finally:
            self._heed_interruption()

    def _heed_interruption(self) -> None:
        """A step that must finish first may still call others."""
        if self.progress.interruption and not self.current():
            self.progress.require_uninterrupted()

    async def _recall_or_run(self, call: StepCall) -> Any:
        answers: set[str] = set()
        if self.fallbacks.raised:
            await self._outlast_cancelled_call(call.name)
            answers = await self._answered_by(call) | set(call.answers)
        if entry := self._records.take(call.name, call.fingerprint, answers):
            return await self._recall(entry, call)
        if not call.repeat:
            await self._refuse_a_repeat(call)
        answers |= self._records.tried_before(call.name, call.fingerprint, repeat=call.repeat)
        if call.gate:
            await call.gate.take(call)
        outer = self.current()
        step = OpenStep(self, call, sorted(answers), outer.path if outer else ())
        if not self.open.add(step):
            if call.gate:
                call.gate.release()
            raise LeaseLost(f"this attempt at {self.progress.lease.record.envelope.id} has ended")
        what = "wait" if call.is_wait else "step"
        with tracing.inner(f"{what} {call.name}", is_wait=call.is_wait):
            began = ticks()
            try:
                value = await self._runner.run(step)
            except asyncio.CancelledError:
                if not call.is_wait:
                    self._cut_off.append((call, math.ceil(ticks() - began)))
                raise
        if call.gate:
            await call.gate.released()
        return value

    async def record_cut_offs(self) -> None:
        """The handler is waiting, so it has gone on without the steps that it has cancelled.

        They must not start again each time that it wakes, and perhaps take it another way.
        """
        while self._cut_off:
            call, ms = self._cut_off.pop(0)
            if call.name not in self._used:
                await self._runner.record_cut_off(OpenStep(self, call), ms)

    async def _outlast_cancelled_call(self, name: str) -> None:
        """A name whose caller was cancelled can be called again while its step is still open."""
        self._give_up_threads([name])
        await self.open.wait(lambda step: step.call.name == name and not step.is_given_up)

    def _give_up_threads(self, names: Collection[str]) -> None:
        """Stop waiting for the threads of these steps, if they are cancelled and may repeat."""
        for step in self.open.all():
            is_left_in_thread = step.call.repeat and step.is_cancelled and step.is_running
            if is_left_in_thread and step.call.name in names:
                self._runner.give_up(step)

    async def _answered_by(self, call: StepCall) -> set[str]:
        """The steps that this call is the fallback for.

        A step that its caller timed out saw only a cancellation. We record the `TimeoutError` that
        the caller saw, so that a later attempt takes the same branch.
        """
        timed_out = self.fallbacks.timed_out(call.origin.handling, seen_from=call)
        for raised, timeout in timed_out:
            raised.error = timeout
            self._cut_off = [one for one in self._cut_off if one[0] is not raised.call]
            self._give_up_threads([raised.call.name])
        for raised, timeout in timed_out:
            await self._runner.record_error(OpenStep(self, raised.call), timeout)
        return self.fallbacks.answered_by(call, [step.call for step in self.open.all()])

    async def _recall(self, entry: Entry, call: StepCall) -> Any:
        if entry.is_open:
            self.progress.doom(_unknown(entry))
        await self.compare(entry, call)
        if entry.cut_off_ms:  # whatever cancelled it then will do so again
            await asyncio.sleep(entry.cut_off_ms / 1000 + _CUT_OFF_SLACK_SECONDS)
        if entry.error:
            raise restore_exception(entry.error)
        assert entry.value is not None
        state = self.progress.route.state
        try:
            if entry.version and entry.version != state.version:
                return await decode(state, entry.value, entry.version)
            return await decode(call.schema, entry.value, call.schema.version)
        except Refused as refusal:
            detail = f"the step {call.name!r}: {refusal.detail}"
            self.progress.doom(Refused(refusal.reason, detail))

    async def compare(self, entry: Entry, call: StepCall) -> None:
        """Reports a call that is not the recorded one."""
        if entry.call is None or entry.call.digest == call.fingerprint.digest:
            return
        was, now = entry.call.function, call.fingerprint.function
        how = "other arguments" if was == now else f"{now} in place of {was}"
        detail = f"the step {call.name!r} is recorded, and was now called with {how}"
        if self._is_strict:
            self.progress.doom(Refused(Reason.STEP_MISMATCH, detail))
        envelope = self.progress.lease.record.envelope
        log.warning("%s: in %s, %s; it gets the record", envelope.channel, envelope.id, detail)
        self._mismatches += 1
        if self._mismatches <= _MOST_MISMATCHES_NOTED:
            await self.progress.recorder.note("step_mismatch", detail)

    async def _refuse_a_repeat(self, call: StepCall) -> None:
        """A `repeat=False` step with no record may still be one that has run, by another name."""
        records, fingerprint = self._records, call.fingerprint
        if unknown := records.unknown():
            self.progress.doom(_unknown(unknown))
        if records.uncalled_twin(fingerprint):
            with suppress(TimeoutError):
                async with asyncio.timeout(_TWIN_SECONDS):
                    while records.uncalled_twin(fingerprint):
                        await asyncio.sleep(0.01)
            self.progress.require_not_doomed()
        if twin := records.displaced_twin(fingerprint) or records.uncalled_twin(fingerprint):
            detail = (
                f"the step {call.name!r} would call {fingerprint.function} with the same "
                f"arguments as the recorded step {twin.step!r}, and must not be repeated"
            )
            self.progress.doom(Refused(Reason.STEP_MISMATCH, detail))

    async def finish_unrepeatable(self) -> None:
        """Wait for the open `repeat=False` steps, apart from those that the caller is in."""
        own = self.current()
        around = own.path if own else ()
        await self.open.wait(lambda step: not step.call.repeat and step.call.name not in around)
        self._give_up_threads([step.call.name for step in self.open.all()])

    async def finish_all(self, error: BaseException) -> None:
        """The handler has raised `error`. Wait until its open steps are recorded."""
        self.open.interrupt_waits()
        timed_out = [raised.call.name for raised, _ in self.fallbacks.timed_out([error])]
        timer = asyncio.get_running_loop().call_later(
            _TIMED_OUT_SECONDS, self._give_up_threads, timed_out
        )
        try:
            await self.open.wait(lambda step: not step.is_given_up)
        finally:
            timer.cancel()

    def errors_to_forget(self, ended_with: BaseException | None) -> list[Entry]:
        """After a failed attempt: the recorded errors of the steps that should run again."""
        names = self.fallbacks.unresolved(ended_with)
        return self._records.errors_to_forget(names, self.progress.checkpoint_position)

    def would_only_repeat(self, error: BaseException) -> bool:
        """Whether it will come again, as when a step's value cannot be stored."""
        refusals = self._runner.unrecordable
        return any(
            isinstance(cause, Deadlock) or any(cause is one for one in refusals)
            for cause in causes(error)
        )


def _unknown(started: Entry) -> Refused:
    detail = f"the step {started.step!r} started, and nobody knows whether it finished"
    return Refused(Reason.STEP_UNKNOWN, detail)
