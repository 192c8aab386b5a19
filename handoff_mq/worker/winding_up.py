"""Stops a cancelled handler where it had got to, and lets it clean up or has its steps undone.

A handoff that is cancelled while no worker has it is replayed first, so that the cancel reaches the
`finally` blocks that it would have reached before. One that is to be undone is replayed too, if
that is the only way to find its undos.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from handoff_mq.concurrency.clock import GLANCE, POLL, ticks
from handoff_mq.concurrency.lineage import aside
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import Caller
from handoff_mq.context.attempt import Attempt
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.status import ERASED, Reason
from handoff_mq.steps import finishing, mismatches, replay, undoing
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.failures import describe
from handoff_mq.steps.progress import Interruption
from handoff_mq.store.repository import Repository
from handoff_mq.store.watcher import Watcher
from handoff_mq.worker.work import Exit, Stop, Work

CLEAN_UP_SECONDS = 30
"""How long a cancelled handler has for its clean-up steps."""


class Cancellations:
    """Finds out that a running handler has been cancelled, sooner than its lease's renewal would.

    A cancel moves a running execution to a queue of its own, which the usual poll shows. So this
    asks the store nothing for as long as nobody cancels.
    """

    def __init__(
        self, repository: Repository, watcher: Watcher, running: Callable[[], list[Work]]
    ) -> None:
        self._repository = repository
        self._running = running
        self._view = watcher.view(lambda queue: queue.is_cancelling)

    async def run(self) -> None:
        while True:
            while not self._view.heads:
                await self._view.changed([])
            await self._look({queue.channel for queue in self._view.heads})
            await asyncio.sleep(POLL)

    async def _look(self, channels: set[str]) -> None:
        leases = [work.lease for work in self._running() if work.lease and work.channel in channels]
        if rows := [(lease.record.envelope.id, lease.record.kind) for lease in leases]:
            tokens = await self._repository.ask(lambda store: store.tokens(rows), ENDLESS)
            pairs = zip(leases, tokens, strict=True)
            changed = [lease for lease, token in pairs if token != lease.record.token]
            await asyncio.gather(*(lease.is_cancelled() for lease in changed))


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
        """Waits until the handler has been given all that its journal holds.

        With `goes_on`, it also waits for the handler's next call, which may lie inside another
        `try`.
        """
        steps, loop, trunk = self._steps, asyncio.get_running_loop(), self._steps.trunk
        if steps.is_live:
            return
        tasks = (lambda: trunk.tasks_on(loop)) if self._is_async else None
        await steps.replay.catch_up(Origin(trunk, asyncio.current_task(), tasks), last=True)
        give_up, pauses = ticks() + replay.PATIENCE_MS, poll_pauses(GLANCE)
        while goes_on and not self._progress.interruption and ticks() < give_up:
            await asyncio.sleep(next(pauses))

    def _deliver(self) -> None:
        """Cancels the handler's task, and the blocking calls that it has open in other threads."""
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
        """Runs the undos instead of the handler, with its resources open."""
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
        """Returns the cancel's outcome, or None if something else ended the attempt first."""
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
