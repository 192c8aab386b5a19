"""Runs a step's function and records what came of it, whatever happens to the step's caller."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.spawning import is_aside
from handoff_mq.errors import HandoffError, LeaseLost, NotDelivered, SerializationError, TooLarge
from handoff_mq.execution.journal import Entry
from handoff_mq.execution.limits import RetryAfter
from handoff_mq.execution.open_steps import OpenStep, OpenSteps, Result, current_step
from handoff_mq.execution.postponing import hold_limits
from handoff_mq.execution.progress import Progress
from handoff_mq.execution.step_records import StepRecords
from handoff_mq.state.exceptions import store_exception

_MOST_ERRORS_PER_STEP = 100
"""A handler that polls by calling a step until it stops raising must not fill the store."""


class StepRunner:
    """A step that may repeat runs in its caller's task, so that cancelling the caller cancels it.

    What must not be cut off runs in a task of its own: a `repeat=False` step, the wait for a
    thread, and the write of any record.
    """

    def __init__(self, progress: Progress, records: StepRecords, open_steps: OpenSteps) -> None:
        self.unrecordable: list[HandoffError] = []
        """Why steps' values or waits' names were refused. A retry would not mend that."""
        self._progress = progress
        self._records = records
        self._open = open_steps
        self._tasks: set[asyncio.Task[Result]] = set()  # the loop holds its tasks only weakly

    async def run(self, step: OpenStep) -> Any:
        """Takes a step that has been added to the open ones, and removes it when it is over."""
        if not step.call.repeat:
            return await self._shielded(step, self._run_once_only(step))
        try:
            await self._reach(step, "before")
            result = await self._call(step, step.call.invoke)
        except BaseException:
            step.is_cancelled = True
            if step.thread:
                self._detach(step, self._record_thread(step))
            else:
                self._close(step)
            raise
        return await self._shielded(step, self._record(step, result))

    async def record_error(
        self, step: OpenStep, error: BaseException, replacing: Entry | None = None
    ) -> None:
        entry = None
        if self._records.error_count(step.call.name) < _MOST_ERRORS_PER_STEP:
            entry = self._entry(step, error=store_exception(error))
        if entry or replacing:
            await self._write(entry, replacing)

    async def record_cut_off(self, step: OpenStep, after_ms: int) -> None:
        if self._records.error_count(step.call.name) < _MOST_ERRORS_PER_STEP:
            error = TimeoutError(f"the handler cancelled the step {step.call.name!r} before a wait")
            await self._write(self._entry(step, error=store_exception(error), cut_off_ms=after_ms))

    def give_up(self, step: OpenStep) -> None:
        """Record nothing for it, and send nothing that it has staged."""
        step.is_given_up = True
        self._progress.staging.abandon(step)

    async def _run_once_only(self, step: OpenStep) -> Any:
        await self._reach(step, "before")
        started = await self._write(self._entry(step))
        # The write may have met the cancel.
        if self._progress.interruption and not self._open.must_go_on(step):
            await self._write(None, replacing=started)
            self._progress.require_uninterrupted()
        self._progress.lease.require_open()  # the attempt may have been stopped during the write
        return await self._record(step, await self._call(step, step.call.invoke), started)

    async def _record_thread(self, step: OpenStep) -> Any:
        return await self._record(step, await self._call(step, OpenStep.thread_value))

    async def _call(self, step: OpenStep, invoke: Callable[[OpenStep], Awaitable[Any]]) -> Result:
        """Raises only what is no outcome of the function, such as a cancellation."""
        if self._progress.emitter and invoke is step.call.invoke:
            self._progress.emitter.retract(step.call.name)
        outer, was_aside = current_step.set(step), is_aside.set(True)
        try:
            result = Result(await invoke(step))
        except (Exception, SystemExit) as error:
            result = Result(error=error)
        finally:
            current_step.reset(outer)
            is_aside.reset(was_aside)
        step.is_running = False
        return result

    async def _record(self, step: OpenStep, result: Result, started: Entry | None = None) -> Any:
        if step.call.gate and result.error is None:
            step.call.gate.settle(result.value)
            step.call.gate.release()
        if step.is_given_up:
            result.unwrap()
            raise LeaseLost(f"the step {step.call.name!r} ended too late to be recorded")
        if result.error is None:
            await self._record_value(step, result.value, started)
            return result.value
        self._progress.staging.abandon(step)
        await hold_limits(result.error, self._progress.lease.clock.now())
        did_not_act = started if isinstance(result.error, NotDelivered | RetryAfter) else None
        if did_not_act or self._is_the_functions_own(result.error):
            # If the attempt ends meanwhile, the step's own error is the one worth raising.
            with suppress(LeaseLost):
                await self.record_error(step, result.error, replacing=did_not_act)
        raise result.error

    def _is_the_functions_own(self, error: BaseException) -> bool:
        """Rather than ours, which came through it from `ctx`, and says nothing of a retry."""
        if self._progress.completing or self._progress.fatal:
            return False
        return not any(error is refusal for refusal in self.unrecordable)

    async def _record_value(self, step: OpenStep, value: Any, started: Entry | None) -> None:
        staging, route = self._progress.staging, self._progress.route
        try:
            encoded = await self._progress.payloads.encode(route.name, step.call.schema, value)
        except (SerializationError, TooLarge) as error:
            self.unrecordable.append(error)
            raise
        await self._reach(step, "during")
        self._progress.require_active()
        sends = staging.unsaved(step)
        version = route.state.version if type(value) is route.state.hint else 0
        entry = self._entry(step, value=encoded.data, version=version, sends=sends)
        # Before the write: a timeout waits for the write to end, but not for this task to go on.
        self._records.mark_answered(step.answers)
        await self._write(entry, replacing=started)
        staging.mark_saved(sends)
        await self._reach(step, "after")

    def _entry(self, step: OpenStep, **outcome: Any) -> Entry:
        return Entry(
            position=0,
            step=step.call.name,
            at=self._progress.lease.clock.now(),
            repeat=step.call.repeat,
            call=step.call.fingerprint,
            answers=step.answers,
            inside=step.inside,
            took_ms=int(ticks() - step.began),
            **outcome,
        )

    async def _write(self, entry: Entry | None, replacing: Entry | None = None) -> Entry | None:
        written = await self._progress.recorder.add(entry, replacing)
        self._records.replace(replacing, written)
        return written

    def _reach(self, step: OpenStep, moment: str) -> Awaitable[None]:
        return self._progress.observer.at_step(self._progress.lease, step.call.name, moment)

    async def _shielded(self, step: OpenStep, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            result = await asyncio.shield(self._detach(step, work))
        except asyncio.CancelledError:
            step.is_cancelled = True
            raise
        return result.unwrap()

    def _detach(self, step: OpenStep, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Result]:
        """Finish the step in a task of its own."""

        async def capture() -> Result:
            try:
                return Result(await work)
            except BaseException as error:
                return Result(error=error)

        def close(task: asyncio.Task[Result]) -> None:
            work.close()  # a closing loop can cancel the task before it has begun
            self._tasks.remove(task)
            self._close(step)

        task = asyncio.create_task(capture())
        self._tasks.add(task)
        task.add_done_callback(close)
        return task

    def _close(self, step: OpenStep) -> None:
        step.is_running = False
        self._progress.staging.abandon(step)  # whatever was not saved with its value
        self._open.remove(step)
        if step.call.gate:
            step.call.gate.release()
