"""Stops a handler where it had got to, and lets it clean up or has its steps undone.

A handoff that is cancelled while no worker has it is replayed first, so that the cancel reaches
the `finally` blocks that it would have reached before. One that is to be undone is replayed too,
if that is the only way to find its undos.

What an attempt's steps add to the outcome of its handler.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import aside
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import Caller
from handoff_mq.context.attempt import Attempt
from handoff_mq.ordering.rules.order import Deadlock
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.status import ERASED, Reason
from handoff_mq.steps import finishing, joined, mismatches, replay, undoing
from handoff_mq.steps.causes import causes, comes_of
from handoff_mq.steps.failures import describe
from handoff_mq.steps.progress import Interruption
from handoff_mq.steps.turns import Origin
from handoff_mq.worker.work import Exit, Stop, Work


def with_steps(outcome: Outcome, attempt: Attempt, ended: Exit, work: Work) -> Outcome:
    """Adds which step has failed, and whether a cancel would find anything to do."""
    steps = attempt.steps
    failed = [entry.step for entry in steps.setbacks.behind(ended.error) if not entry.inside]
    failed += steps.interrupted if ended.stop is Stop.TIMEOUT else []
    has_unwound = not (work.is_overrunning or work.late_error or attempt.trunk.branches)
    is_tidy = steps.is_live and not (steps.has_clean_up or finishing.unknown_after_cancel(steps))
    is_tidy &= not ended.stop or (ended.stop is Stop.SUSPENDED and has_unwound)
    is_tidy &= outcome.how not in (How.REFUSED, How.OUTAGE)
    is_tidy &= not attempt.lease.record.is_winding_up
    return outcome._replace(is_tidy=is_tidy, failed_step=next(filter(None, failed), ""))


def unless_futile(outcome: Outcome, attempt: Attempt, error: BaseException) -> Outcome:
    """An error that a retry would only meet again is a dead letter at once."""
    steps = attempt.steps
    if standing := [entry for entry in steps.setbacks.behind(error) if entry.stands]:
        why = mismatches.why_final(standing[0], attempt.lease.record.envelope.id)
        return outcome._replace(
            how=How.FUTILE, detail=outcome.detail.replace("\n", f" ({why})\n", 1)
        )
    is_deadlock = any(isinstance(cause, Deadlock) for cause in causes(error))
    is_futile = is_deadlock or comes_of(error, steps.progress.futile)
    return outcome._replace(how=How.FUTILE) if is_futile else outcome


async def unless_rolled_back(outcome: Outcome, attempt: Attempt) -> Outcome:
    """A suspension, or a cancel's clean-up, must not end as if its steps' writes were stored."""
    steps = attempt.steps
    if not steps.joined.pending or outcome.how not in (How.SUSPENDED, How.CANCELLED):
        return outcome
    lost = await steps.joined.uncommitted()
    if outcome.how is How.CANCELLED:
        lost = [step.call.name for step in steps.clean_ups if step.call.name in lost]
    if not lost:
        return outcome
    return Outcome(How.FUTILE, joined.rolled_back(lost[0], outcome.how.name.lower()))


CLEAN_UP_SECONDS = 30


class WindUp:
    """The end of one attempt whose execution has been cancelled, or is being undone."""

    def __init__(self, attempt: Attempt, work: Work, *, is_async: bool) -> None:
        self._attempt = attempt
        self._steps, self._progress = attempt.steps, attempt.progress
        self._work = work
        self._is_async = is_async
        self._task: asyncio.Task[None] | None = None
        self._overdue: list[str] = []

    def begin(self) -> None:
        """Call it on the worker's loop, once the handler has been called."""
        self.end()
        if not self._work.exit:
            self._task = asyncio.create_task(self._interrupt(), context=aside())

    def end(self) -> None:
        if self._task:
            self._task.cancel()

    async def _interrupt(self) -> None:
        steps, progress, record = self._steps, self._progress, self._progress.lease.record
        is_erased = record.cancel is not None and record.cancel.reason == ERASED
        if not is_erased:
            has_late_undo = any(entry.undo and entry.is_late for entry in progress.records.all())
            await self._until_replayed(goes_on=has_late_undo or not record.ending)
        progress.notice_stop()
        await steps.open.wait(lambda step: step.is_finishing and not step.is_clean_up)
        # A thread that has called no step may never call one, and cannot be interrupted.
        if is_erased or not (self._is_async or steps.replay.called or record.ending):
            self._work.cut_off(Stop.CANCELLED)
            return
        self._deliver()
        if not record.ending:
            self._work.stop_timer()
            await asyncio.sleep(CLEAN_UP_SECONDS)
            self._overdue = [
                s.call.name for s in steps.open.all() if s.is_clean_up and not s.inside
            ]
            self._work.cut_off(Stop.CANCELLED)

    async def _until_replayed(self, *, goes_on: bool) -> None:
        """With `goes_on`, also until its next call, which may lie inside another `try`."""
        steps, loop, trunk = self._steps, asyncio.get_running_loop(), self._steps.trunk
        if steps.is_live:
            return
        tasks = (lambda: trunk.tasks_on(loop)) if self._is_async else None
        await steps.replay.catch_up(Origin(trunk, asyncio.current_task(), tasks), last=True)
        give_up, pauses = ticks() + replay.PATIENCE_MS, poll_pauses(0.05)
        while goes_on and not self._progress.interruption and ticks() < give_up:
            await asyncio.sleep(next(pauses))

    def _deliver(self) -> None:
        """A blocking call raises the cancellation in its own thread."""
        main = self._attempt.trunk.task
        self._progress.is_cancel_delivered = True
        if main and self._is_async:
            main.cancel()
        for step in self._steps.open.all():
            task = step.call.origin.task
            is_elsewhere = not (
                task and self._is_async and task.get_loop() is asyncio.get_running_loop()
            )
            if is_elsewhere and not (step.inside or step.is_clean_up):
                step.cancel()

    async def undo(self, handler: Coroutine[Any, Any, Any], caller: Caller) -> None:
        """Runs in the handler's place, with its resources open."""
        progress = self._progress
        if undoing.needs_replay(self._steps):
            self.begin()
            try:
                await handler
            except BaseException:  # however it ends, it has shown the undos that it can
                if self._work.exit:
                    raise
            finally:
                self.end()
            if task := asyncio.current_task():
                task.uncancel()
        handler.close()
        progress.interruption, progress.fatal = Interruption.UNDONE, None
        self._steps.open.interrupt(lambda _: True)
        await undoing.undo_all(self._steps, caller)

    def after_cancel(self, ended: Exit) -> Outcome | None:
        """None if the attempt ended in some other way before its clean-up was over."""
        steps, progress = self._steps, self._progress
        is_cut_short = ended.stop not in (None, Stop.CANCELLED)
        has_failed_early = ended.error and not (progress.interruption or steps.is_live)
        if progress.fatal or is_cut_short or has_failed_early:
            return None
        if self._overdue:
            late = f"the step {self._overdue[0]!r} took more than {CLEAN_UP_SECONDS} s"
            return Outcome(How.FUTILE, f"it was cancelled, and its clean-up was cut off: {late}")
        if error := self._failure_of_clean_up(ended):
            return Outcome(
                How.FUTILE, f"it was cancelled, and its clean-up failed: {describe(error)}"
            )
        if unknown := finishing.unknown_after_cancel(steps):
            detail = f"it was cancelled, but {mismatches.unknown(unknown[0]).detail}"
            return Outcome(How.REFUSED, detail, Reason.STEP_UNKNOWN)
        return Outcome(How.CANCELLED)

    def _failure_of_clean_up(self, ended: Exit) -> BaseException | None:
        """An error of one of its steps that has ended the handler, or the task that called it."""
        steps = self._steps.clean_ups
        tasks = {task for step in steps if (task := step.call.origin.task) and task.done()}
        errors = [ended.error, *(task.exception() for task in tasks if not task.cancelled())]
        names = {step.call.name for step in steps}
        behind = self._steps.setbacks.behind
        return next((e for e in errors if any(one.step in names for one in behind(e))), None)
