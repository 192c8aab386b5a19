"""Runs a step's function and records what came of it, whatever happens to the step's caller."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import Trunk, aside, current_branch
from handoff_mq.concurrency.retries import StatementTimeout
from handoff_mq.errors import (
    HandoffError,
    LeaseLost,
    NotDelivered,
    SerializationError,
    StoreUnavailable,
    TooLarge,
)
from handoff_mq.limits.limit import RetryAfter, hold_limits
from handoff_mq.outbox.route import Route
from handoff_mq.records.history import backoff
from handoff_mq.state.exceptions import restore_exception, store_exception
from handoff_mq.steps import changes
from handoff_mq.steps.causes import comes_of
from handoff_mq.steps.changes import Mutation
from handoff_mq.steps.joined import JoinedSteps
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.keys import Keys
from handoff_mq.steps.open_steps import OpenStep, Result, StepCall, current_step, outwards
from handoff_mq.steps.progress import Progress
from handoff_mq.store.leases import outliving
from handoff_mq.telemetry import tracing

_LEAST_LEAD_MS = 200
"""The shortest `lead_ms` that is worth its bytes in a record."""
_LONGEST_RETRY_AFTER_SECONDS = 60
"""After a longer `RetryAfter`, a step is not tried again in memory, so that its handler frees its
slot."""


class StepRunner:
    """A step that may repeat runs in its caller's task, so that cancelling the caller cancels it.

    What must not be cut off runs in a task of its own: a step with `repeat=False` or an undo, the
    wait for a thread, and the write of any record.
    """

    def __init__(self, progress: Progress, joined: JoinedSteps, keys: Keys) -> None:
        self._progress = progress
        self._open = progress.open
        self._keys = keys
        self._joined = joined
        self._tasks: set[asyncio.Task[Result]] = set()  # the loop holds its tasks only weakly

    async def run(self, step: OpenStep) -> Result:
        """Tries the step as often as it may. If its result is recorded, it is left `queued`."""
        call = step.call
        while True:
            # The handler takes back its slot before the step takes a permit. Otherwise it could
            # hold a permit that the handlers which have the slots are waiting for.
            if self._open.wake and not call.is_wait:
                with step.interruptible():
                    await self._open.wake()
            if call.gate:
                with step.interruptible():
                    await call.gate.take(step)  # and takes back what the steps around it have lent
            elif step.outer and not call.is_wait:
                with step.interruptible():
                    await _take_back_permits(step.outer)
            if call.made.connections or self._joined.pending:
                await self._joined.before(step)
            step.begin_a_try()
            kind = "wait" if call.is_wait else "step"
            with tracing.inner(f"{kind} {call.name}", is_wait=call.is_wait):
                try:
                    if isinstance((result := await self._try(step)).error, Exception):
                        raise result.error  # for the span
                except Exception as error:
                    result = Result(error=error)
            if step.pause_ms is None:
                return result
            with step.interruptible():
                await self._progress.observer.pause(step.pause_ms / 1000)
            if not step.is_clean_up:
                self._progress.require_uninterrupted()

    async def _try(self, step: OpenStep) -> Result:
        if step.call.must_finish:
            return await asyncio.shield(self._detach(step, self._run_to_the_end(step)))
        try:
            await self._observe(step, "before")
            self._progress.require_active()  # the attempt may have ended while the step waited
            result = await self._call(step, step.call.invoke)
        except BaseException:
            step.is_cancelled = True
            if step.thread:
                self._detach(step, self._record_thread(step))
            else:
                self._close(step)
            raise
        return await asyncio.shield(self._detach(step, self._record(step, result)))

    def give_up(self, step: OpenStep) -> None:
        """Makes sure that the step is not recorded, and that its staged sends are dropped."""
        step.is_given_up = True
        self._progress.staging.abandon(step)

    async def _run_to_the_end(self, step: OpenStep) -> Result:
        progress, started = self._progress, None
        await self._observe(step, "before")
        if not step.call.repeat:
            await outliving(progress.recorder.write(started := self.entry(step)))
        # That write may have found the handoff cancelled, and then the function must not start.
        if progress.lease.record.cancel and not self._open.must_go_on(step):
            if started:
                await outliving(progress.recorder.write(None, [started]))
            progress.notice_stop()
            return Result(error=asyncio.CancelledError("the handoff is cancelled"))
        progress.lease.require_open()  # the attempt may have been stopped during the write
        return await self._record(step, await self._call(step, step.call.invoke), started)

    async def _record_thread(self, step: OpenStep) -> Result:
        return await self._record(step, await self._call(step, OpenStep.thread_value))

    async def _call(self, step: OpenStep, invoke: Callable[[OpenStep], Awaitable[Any]]) -> Result:
        """Calls the function, and returns its value or error. A cancellation is raised instead."""
        if invoke is step.call.invoke:
            step.trunk, step.inner, step.is_running = Trunk(asyncio.current_task()), None, True
            caller = step.call.origin.branch
            step.trunk.heard, step.trunk.caller = caller.heard, caller
            if self._progress.emitter:
                self._progress.emitter.retract(step.call.name)
        outer, branch = current_step.set(step), current_branch.set(step.trunk)
        try:
            result = Result(await invoke(step))
        except (Exception, SystemExit) as error:
            result = Result(error=error)
        finally:
            current_step.reset(outer)
            current_branch.reset(branch)
        step.is_running = False
        if step.trunk:
            step.trunk.on_timeout = step.trunk.task = step.inner = None  # to break the cycles
        return result

    async def _record(self, step: OpenStep, result: Result, started: Entry | None = None) -> Result:
        if step.call.gate and result.error is None:
            step.call.gate.settle(result.value)
            step.call.gate.release()
        if step.is_given_up:
            result.unwrap()
            raise LeaseLost(f"the step {step.call.name!r} ended too late to be recorded")
        if result.error is None:
            try:
                await self._record_value(step, result.value, started)
                return result
            except (SerializationError, TooLarge, StatementTimeout) as error:
                self._progress.futile.append(error)
                result = Result(error=error)
        assert result.error is not None
        await self._record_error(step, result.error, started)
        return result

    async def _record_value(self, step: OpenStep, value: Any, started: Entry | None) -> None:
        progress, call = self._progress, step.call
        value = None if call.undoes else value
        encoded = await progress.payloads.encode(progress.route.name, call.schema, value)
        holder = await self._joined.holder(step) if step.connections else None
        await self._observe(step, "during")
        made = await self._changes(step)
        progress.require_active()
        sends = progress.staging.unsaved(step)
        entry = self.entry(
            step,
            value=encoded.data,
            version=0 if call.is_wait else self._version_of(value),
            sends=sends,
            changes=made,
            aliases=changes.find_aliases(call.made, value),
            max_attempts=call.max_attempts if call.undo and call.max_attempts > 1 else 0,
            undo=() if step.is_clean_up or not call.undo else call.undo.names,
            uuids=self._keys.uuids_used_by(step),
            is_decision=call.is_decision,
            is_joined=holder is not None,
        )
        if holder:
            await self._queue_while(step, entry, self._joined.write(step, entry, *holder))
        else:
            await self._write(step, entry, [*filter(None, [started]), *call.undoes])
        progress.staging.mark_saved(sends)
        await self._observe(step, "after")

    async def _record_error(
        self, step: OpenStep, error: BaseException, started: Entry | None
    ) -> None:
        progress = self._progress
        progress.staging.abandon(step)
        await hold_limits(error, progress.lease.clock.now())
        # `NotDelivered` and `RetryAfter` speak only for the step whose own function raised them.
        is_own = not comes_of(error, step.inner_errors)
        did_not_act = is_own and isinstance(error, NotDelivered | RetryAfter)
        removed = [started] if started and did_not_act else []
        if did_not_act or not started:
            step.pause_ms = self._pause_ms(step, error)
        # If the attempt ends meanwhile, the step's own error is the one worth raising.
        with suppress(LeaseLost):
            if step.pause_ms is None and not (progress.completing or progress.fatal):
                made: list[Mutation] = []
                with suppress(SerializationError, TooLarge):
                    made = await self._changes(step)
                entry = self.entry(step, error=_stored(error, progress.route), changes=made)
                await self._write(step, entry, removed)
            elif removed:
                await outliving(progress.recorder.write(None, removed))

    def _pause_ms(self, step: OpenStep, error: BaseException) -> int | None:
        """Returns the pause before the next try, or None if there is to be none.

        One of our own errors, such as `Reject`, is final, unless it tells of a passing fault.
        """
        is_passing = isinstance(error, NotDelivered | RetryAfter | StoreUnavailable)
        is_verdict = isinstance(error, HandoffError | SystemExit) and not is_passing
        asked = error.seconds if isinstance(error, RetryAfter) else 0
        is_over = step.is_cancelled or self._open.has_failed or step.tries >= step.call.max_attempts
        if is_verdict or is_over or asked > _LONGEST_RETRY_AFTER_SECONDS:
            return None
        return max(backoff(self._progress.backoff_ms, step.tries), round(1000 * asked))

    async def _changes(self, step: OpenStep) -> list[Mutation]:
        """Returns what the step has changed in its arguments.

        Other branches may change them too. So they are read when those have acted on every earlier
        record, which is how a replay will find them.
        """
        if next(changes.changed(step.call.made), None) is None:
            return []
        await step.replay.catch_up(step.call.origin, last=True)
        return self._changes_now(step.call)

    def cut_off(self, step: OpenStep) -> Entry:
        """Makes the record of a step whose caller was cancelled.

        It keeps what the step has changed so far, such as a buffer, since the caller may go on with
        that.
        """
        made: list[Mutation] = []
        with suppress(SerializationError, TooLarge, RuntimeError):  # its thread may be at work
            made = self._changes_now(step.call) if step.has_begun and not step.entry else []
        return self.entry(step, is_cut_off=True, changes=made)

    def _changes_now(self, call: StepCall) -> list[Mutation]:
        progress = self._progress
        found: dict[str, Mutation] = {}
        for name, was, now in changes.changed(call.made):
            value, argument = now.value, name.partition(".")[0]
            is_marked = call.schema.versions.mark(type(now.owner), progress.route.name)
            if is_marked or self._version_of(now.owner):  # whole, so that it can be migrated
                name, value = argument, now.owner
            try:
                changes.require_restorable(name, now)
                data = progress.payloads.encode_here(progress.route.name, call.schema, value).data
            except SerializationError as error:
                if now.owner is not None and changes.is_incidental(name):
                    continue
                problem = f"the step {call.name!r} has changed `{name}`, and a replay could not"
                advice = "Return what has changed, and apply it outside the step"
                why = str(error).removeprefix(f"{name}: ").removeprefix("state: ")
                raise SerializationError(f"{problem}: {why}. {advice}", name) from error
            is_state = self._version_of(value) or value is progress.state
            version = progress.route.state.version if is_state else 0
            found[name] = Mutation(name, was.digest, now.digest, data, version)
        return list(found.values())

    def _version_of(self, value: Any) -> int:
        state = self._progress.route.state
        return state.version if state.is_of_its_class(value) else 0

    def entry(self, step: OpenStep, **outcome: Any) -> Entry:
        call, origin = step.call, step.call.origin
        return self._progress.recorder.entry(
            call.name,
            repeat=call.repeat,
            call=call.made.fingerprint(),
            inside=step.inside,
            took_ms=int(ticks() - step.began),
            lead_ms=origin.lead_ms if origin.lead_ms >= _LEAST_LEAD_MS else 0,
            is_from_a_thread=origin.tasks is None,
            is_loose=step.is_loose,
            is_late=bool(self._progress.interruption) and not step.inside,
            **outcome,
        )

    async def _write(self, step: OpenStep, entry: Entry, removed: list[Entry]) -> None:
        written = self._progress.recorder.write(entry, removed)
        await self._queue_while(step, entry, outliving(written))

    async def _queue_while(self, step: OpenStep, entry: Entry, writing: Awaitable[None]) -> None:
        """Puts the call in the replay's queue, and then waits for the write of its record.

        Writes may end in any order. Queueing first gives the records out by position, as a replay
        will.
        """
        if not step.is_cancelled:
            if step.queued:  # it was queued for its value, which the store has refused
                step.replay.queue.leave(step.queued)
            step.queued = step.replay.queue.join(entry.position, step.call.origin)
        step.entry = entry
        try:
            await writing
        except BaseException:
            step.entry = None
            raise

    def _observe(self, step: OpenStep, moment: str) -> Awaitable[None]:
        return self._progress.observer.at_step(self._progress.lease, step.call.name, moment)

    def _detach(self, step: OpenStep, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Finishes the step in a task of its own. It stays open until then."""

        async def capture() -> Result:
            try:
                return await work
            except BaseException as error:
                step.entry = None
                return Result(error=error)
            finally:
                self._close(step)

        def release(task: asyncio.Task[Result]) -> None:
            work.close()  # a closing loop can cancel the task before it has begun
            self._tasks.remove(task)
            self._open.release(step)

        self._open.hold(step)
        context = aside()
        task = asyncio.create_task(capture(), context=context)
        self._tasks.add(task)
        task.add_done_callback(release, context=context)
        return task

    def _close(self, step: OpenStep) -> None:
        step.is_running = False
        self._progress.staging.abandon(step)  # whatever was not saved with its value
        if step.call.gate:
            step.call.gate.release()


async def _take_back_permits(step: OpenStep) -> None:
    """For a step and those around it, which may have lent theirs for a wait that is still open."""
    gates = [one.call.gate for one in outwards(step) if one.call.gate]
    for gate in sorted(gates, key=lambda gate: gate.exclusive or ""):
        await gate.take_back()


def _stored(error: BaseException, route: Route) -> bytes:
    """Encodes an error, and gives the live one the message that a replay will restore.

    A record cuts secrets and length from a message. The handler may pass that message to another
    step, which must get the same text both times.
    """
    data = store_exception(error, route.state.versions, route.name)
    if len(error.args) == 1 and type(message := error.args[0]) is str:
        with suppress(Exception):  # of its `__str__`
            if message == str(error):
                error.args = (str(restore_exception(data)),)
    return data
