"""Takes one claimed execution through the shim and the handler, and records how it ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import ENDLESS, NONE, LockTimeout, StatementTimeout
from handoff_mq.concurrency.threads import Caller
from handoff_mq.context.attempt import Attempt, Completion, Rules, current_attempt
from handoff_mq.context.context import Context, SyncContext
from handoff_mq.context.ending import end_attempt
from handoff_mq.errors import HandoffFailed, SerializationError, Stale, StoreUnavailable, TooLarge
from handoff_mq.limits.limit import hold_limits
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.writer import Completing, Outbox
from handoff_mq.payloads.packed import Packed, Role
from handoff_mq.payloads.pools import Placer, privately
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.execution import Execution
from handoff_mq.records.history import MAX_EVENTS
from handoff_mq.records.queues import Queue
from handoff_mq.records.status import ERASED, ExecutionStatus, Reason, Refused, TooNew
from handoff_mq.steps.causes import causes, ungrouped
from handoff_mq.steps.failures import locate, outcome_of
from handoff_mq.steps.mismatches import UnknownPatch
from handoff_mq.steps.observer import Observer
from handoff_mq.steps.progress import Interruption
from handoff_mq.steps.results import bad_result, store_error
from handoff_mq.store.leases import Lease, LeaseKeeper
from handoff_mq.telemetry import tracing
from handoff_mq.telemetry.metrics import Count, Timing
from handoff_mq.waits.lending import current_slot
from handoff_mq.waits.lingering import Lingerers
from handoff_mq.worker import outcomes
from handoff_mq.worker.functions import Function
from handoff_mq.worker.shim import Shim
from handoff_mq.worker.specs import ConsumerSpec, Registry
from handoff_mq.worker.winding_up import CLEAN_UP_SECONDS, WindUp
from handoff_mq.worker.work import Exit, Stop, Work

log = logging.getLogger("handoff_mq")

_NO_RESULT = Completion.of()
_FOR_NEWER_CODE_MS = 5000
"""For how long work is left to the workers that have newer code."""


class HandlerRunner:
    """The `Runner` of one channel's consumer."""

    def __init__(
        self,
        spec: ConsumerSpec,
        registry: Registry,
        shim: Shim,
        outbox: Outbox,
        leases: LeaseKeeper,
        observer: Observer,
        unreachable_at: Callable[[], float],
        lingerers: Lingerers,
    ) -> None:
        """`unreachable_at` says when the store last failed to answer on any loop, in `ticks`."""
        self.name = spec.route.name
        self.route = spec.route
        self.concurrency = spec.concurrency
        self.per_tenant = spec.per_tenant
        has_refresh = self.name in registry.refreshers
        self.policy = spec.policy._replace(has_refresh=has_refresh, margin_ms=spec.route.margin_ms)
        self.rules = Rules.of(
            spec.fn, is_strict=spec.strict_steps, backoff_ms=spec.policy.backoff_ms
        )
        self.function = Function(spec.fn, registry.resources, "ctx", registry.middleware)
        self.shim = shim
        self.outbox = outbox
        self.leases = leases
        self.repository = leases.repository()
        self.access = Direct(self.repository, ENDLESS)
        self.observer = observer
        self.unreachable_at = unreachable_at
        # A suspension closes resources, which may commit a session or free a connection.
        self.lingerers = None if self.function.has_resources else lingerers

    def claims(self, queue: Queue) -> Queue | None:
        # A version newer than ours is left waiting for a worker that can read it.
        is_ours = queue.is_inbox and queue.version <= self.route.state.version
        return queue.at(ExecutionStatus.RUNNING) if is_ours and not queue.is_dealt else None

    def holds(self, queue: Queue) -> bool:
        return queue.is_local(ExecutionStatus.RUNNING)

    def begin(self, record: Execution, work: Work, now: int) -> "HandlerCall":
        if record.started_at:
            starts = (*record.starts[1 - MAX_EVENTS :], record.started_at)
            record = record.changed(starts=starts, is_tidy=False)
        return HandlerCall(self, work.hold(self.leases, record.changed(started_at=now)), work)


class HandlerCall:
    """The `Call` of one claimed execution."""

    def __init__(self, runner: HandlerRunner, lease: Lease[Execution], work: Work) -> None:
        self.lease = lease
        self.attempt: Attempt | None = None
        self._runner = runner
        self._work = work
        self._metrics = runner.repository.metrics
        self._began = lease.renewed_at
        self._has_reached_handler = False
        self._completion: Completion | None = None
        """Made for a batch, which may have been written even if it reported a failure."""
        self._wind_up: WindUp | None = None
        self._is_rehearsal = False
        lease.on_cancel, work.lingerers = self._cancel, runner.lingerers

    def _cancel(self) -> None:
        """Acts on a cancel, on the background loop. A replay first goes on to where it had got."""
        record, attempt = self.lease.record, self.attempt
        is_erased = record.cancel is not None and record.cancel.reason == ERASED
        if attempt and self._has_reached_handler:
            if attempt.steps.is_live or is_erased:
                attempt.progress.notice_stop()
            self._work.call_soon(self._begin_wind_up)
        elif is_erased or not record.entries:
            self._work.cut_off(Stop.CANCELLED)

    def _begin_wind_up(self) -> None:
        if self.attempt:
            self._winding_up(self.attempt).begin()

    def _winding_up(self, attempt: Attempt) -> WindUp:
        self._wind_up = self._wind_up or WindUp(
            attempt, self._work, is_async=self._runner.function.awaits
        )
        return self._wind_up

    async def run(self, preloaded: bytes | None) -> Any:
        runner = self._runner
        with tracing.inner("verify"):
            state, entries, listing = await runner.shim.verify(self.lease, preloaded)
        await runner.outbox.ordered.declare(  # which also readies the check of staged sends
            runner.access, runner.route, has_order_key=bool(self.lease.record.envelope.order)
        )
        self._metrics.time(Timing.REHYDRATION, runner.name, ticks() - self._began)
        self._work.start_timer(runner.policy.timeout_ms)
        attempt = self.attempt = Attempt(
            runner.outbox,
            runner.route,
            self.lease,
            entries,
            self._end_with,
            runner.observer,
            listing=listing,
            rules=runner.rules,
            host=self._work,
            slot=current_slot.get(),
        )
        if attempt.slot:
            attempt.slot.idleness = partial(attempt.idleness, runner.per_tenant)
        if self.lease.record.stream:
            await attempt.emitter.recall()
        attempt.called_with(state := await runner.shim.freshen(attempt, state))
        current_attempt.set(attempt)
        context = (Context if runner.function.awaits else SyncContext)(attempt)
        try:
            value = await runner.function.call(
                state, context, self._last_check, None, self._around, self._is_suspended
            )
        except asyncio.CancelledError:
            if self._work.exit:  # the slot is not free while a step's thread runs on
                await attempt.steps.open.wait()
            raise
        self._is_rehearsal = runner.observer.wants_replay(self.lease)
        return value

    def _around(self, handler: Coroutine[Any, Any, Any], caller: Caller) -> Awaitable[Any]:
        attempt, record = self.attempt, self.lease.record
        assert attempt is not None
        if record.ending:
            return attempt.run(self._winding_up(attempt).undo(handler, caller))
        if record.cancel:
            self._begin_wind_up()
        return attempt.run(handler)

    def _is_suspended(self) -> bool:
        attempt = self.attempt
        return attempt is not None and attempt.progress.interruption is Interruption.SUSPENDED

    async def _last_check(self) -> None:
        execution, name = self.lease.record, self._runner.name
        if why := self._runner.shim.staleness(execution):
            raise Stale(why)
        self._has_reached_handler = True
        self._metrics.count(Count.STARTED, name)
        if not execution.history:
            due_at = execution.envelope.sent_at + execution.envelope.delay
            self._metrics.time(Timing.LATENCY, name, max(self.lease.clock.now() - due_at, 0))

    def revoke(self) -> None:
        if self._wind_up:
            self._wind_up.end()
        if (
            self._runner.function.has_resources
            and self._work.exit
            and self._work.exit.stop is Stop.SUSPENDED
        ):
            self._work.clean_up_seconds = CLEAN_UP_SECONDS  # they may have a commit to make
        if self.attempt:
            return self.attempt.stop()
        self.lease.close()

    def release(self) -> None:
        self.lease.release()
        if self.attempt:
            self.attempt.release()
        self.attempt = self._completion = self._wind_up = self.lease.on_cancel = None
        self._work.late_error = None

    def completing(self, value: Any, now: int) -> Completing | None:
        running = self.lease.record
        if (
            (attempt := self.attempt) is None
            or running.cancel
            or running.ending
            or self._is_rehearsal
        ):
            return None
        if attempt.has_progress and (
            attempt.progress.completing or attempt.progress.fatal or self.lease.is_writing
        ):
            return None
        route = self._runner.route
        if value is None and route.result.hint is Any:
            self._completion = _NO_RESULT
        else:
            try:
                payloads = self._runner.outbox.payloads
                encoded = payloads.encode_small(route.name, route.result, value)
                packed = encoded and payloads.pack_here(encoded, self._place_of_result())
                self._completion = packed and self._with_result(packed)
            except (SerializationError, TooLarge):
                return None  # `_end_with` meets the error again, and decides
        return self._completion and attempt.completing(running, self._completion, now)

    async def _end_with(self, value: Any, _now: int) -> Completion:
        route = self._runner.route
        if self._completion or (value is None and route.result.hint is Any):
            return self._completion or _NO_RESULT
        try:
            payloads = self._runner.outbox.payloads
            encoded = await payloads.encode(route.name, route.result, value)
            return self._with_result(await payloads.pack(encoded, self._place_of_result()))
        except (SerializationError, TooLarge) as error:
            if self.attempt and route.has_result:
                self._log("has a result that cannot be stored", error)
                self.attempt.progress.doom(bad_result(error))
            # The channel promises no value, and a handler may return one by accident.
            self._log("completed with a result that cannot be stored", error)
            return Completion.of(result_error=store_error(error))

    def _place_of_result(self) -> Placer:
        running, attempt = self.lease.record, self.attempt
        if not (attempt and attempt.has_progress) or running.reports:
            return privately
        if running.envelope.is_asked:
            return attempt.progress.shelf.extending
        return attempt.progress.shelf.borrowing

    def _with_result(self, packed: Packed) -> Completion:
        signer, handoff_id = self._runner.outbox.payloads.signer, self.lease.record.envelope.id
        result = signer.sign_ref(handoff_id, Role.RESULT, packed.checkpoint)
        return Completion.of(packed.parts(handoff_id, Role.RESULT), result=result)

    async def record(self, ended: Exit) -> None:
        attempt = self.attempt
        if attempt and attempt.progress.completing:
            if await attempt.has_committed():
                if ended.error:
                    self._log("raised after it had completed", ended.error)
                return self._metrics.count(Count.COMPLETED, self._runner.name)
        elif attempt and not (ended.error or ended.stop or attempt.progress.fatal):
            is_due = not (self._is_rehearsal or self.lease.record.is_winding_up)
            try:
                if is_due and await self._complete(attempt, ended.value):
                    return None
            except HandoffFailed:
                if not attempt.progress.fatal:
                    raise
        await self.lease.settled()
        if attempt and attempt.raised and ended.stop is Stop.TIMEOUT:
            # It had failed already, and the time ran out while its open steps finished.
            ended = Exit(error=ungrouped(attempt.raised))
        if (
            ended.stop is Stop.SUSPENDED
            and self._runner.function.has_resources
            and self._work.late_error
        ):
            ended = Exit(error=self._work.late_error)  # a resource's commit may have failed
        outcome = (await self._outcome(ended))._replace(was_called=self._has_reached_handler)
        forgotten, kept = [], []
        if attempt and attempt.has_progress:
            outcome = await outcomes.unless_rolled_back(outcome, attempt)
            outcome = outcomes.with_steps(outcome, attempt, ended, self._work)
            has_failed = ended.stop is Stop.TIMEOUT or (
                ended.error and outcome.how is not How.CANCELLED
            )
            if has_failed or outcome.how is How.FAILED:
                forgotten, kept = attempt.steps.setbacks.to_forget(), attempt.progress.records.all()
        policy = self._runner.policy
        if not await end_attempt(self.lease, outcome, policy, ENDLESS, forgotten, kept):
            self._log("lost its lease")

    async def _complete(self, attempt: Attempt, value: Any) -> bool:
        """Writes the completion, and returns False if a cancel has come first.

        A batch whose reply was lost may have written it already.
        """
        access = Direct(self._runner.repository, ENDLESS)
        try:
            has_completed = await attempt.try_complete(value, access)
        except StatementTimeout as error:
            detail = f"the handler's value and sends cannot be stored: {error}"
            attempt.progress.doom(Refused(Reason.BAD_RESULT, detail))
        if has_completed or await attempt.has_committed():
            self._metrics.count(Count.COMPLETED, self._runner.name)
        elif await self.lease.is_cancelled():
            return False
        else:
            self._log("lost its lease")
        return True

    async def _outcome(self, ended: Exit) -> Outcome:
        """What happened to an attempt that did not complete."""
        attempt, record = self.attempt, self.lease.record
        error = (attempt and attempt.progress.fatal) or ended.error
        is_cancelled = attempt and record.cancel and not record.ending
        if attempt and is_cancelled and (after := self._winding_up(attempt).after_cancel(ended)):
            return after
        if error is None and ended.stop is Stop.SUSPENDED and attempt:
            return Outcome(How.SUSPENDED, waits=attempt.waits.suspension.waits)
        if error is None and ended.stop:
            if ended.stop is Stop.TIMEOUT:
                timeout_ms = self._runner.policy.timeout_ms
                self._log(f"failed: TimeoutError: it ran past its timeout of {timeout_ms} ms")
            return Outcome(ended.stop.how)
        if error is None and record.ending:
            return Outcome(How.UNDONE)
        if error is None and self._is_rehearsal and not (attempt and attempt.progress.completing):
            return Outcome(How.STOPPED, "the sandbox replays it")
        if error is None:
            detail = "the transaction given to ctx.complete was not committed"
            self._log(f"failed: {detail}")
            return Outcome(How.FAILED, detail)
        return await self._outcome_of_error(error)

    async def _outcome_of_error(self, error: BaseException) -> Outcome:
        if isinstance(error, Stale):
            return Outcome(How.STALE, str(error), margin_ms=error.margin_ms)
        if isinstance(error, UnknownPatch):
            return Outcome(How.OUTAGE, error.detail, delay_ms=_FOR_NEWER_CODE_MS)
        if isinstance(error, TooNew):
            return self._leave_to_newer_code(error)
        if lack := self._runner.shim.lacking_key(self.lease.record.envelope, error):
            return lack
        await hold_limits(error, self.lease.clock.now())
        if (outcome := outcome_of(error)).how in (How.REFUSED, How.REJECTED):
            return outcome
        if outcome.how is not How.POSTPONED:
            if await self._is_outage(error, self._began):
                return outcome._replace(how=How.OUTAGE)
            self._log("failed", error)
        if self.attempt and self.attempt.has_progress:
            return outcomes.unless_futile(outcome, self.attempt, error)
        return outcome

    def _leave_to_newer_code(self, error: TooNew) -> Outcome:
        """Hands back work that has a value which only newer code can read.

        A queue's name can keep older workers off, but only by a version of the work's own channel.
        For any other channel's, the work is put off for a while.
        """
        route = self._runner.route
        if (version := error.versions.get(route.name, 0)) <= route.state.version:
            return Outcome(How.OUTAGE, error.detail, delay_ms=_FOR_NEWER_CODE_MS)
        self.lease.record = self.lease.record.changed(least_version=version)
        return Outcome(How.STOPPED, error.detail)

    async def _is_outage(self, error: BaseException, since: float) -> bool:
        """Whether the store is to blame, which the error's class cannot tell.

        A handler's own transaction fails with the store, in whatever way its driver has. And a
        lock that is still held now that the handler has ended was not the handler's own.
        """
        try:
            await self._runner.repository.reach(NONE, writable=isinstance(error, LockTimeout))
        except StoreUnavailable:
            return True
        # A `StoreUnavailable` is ours only if our store has failed, on whichever loop. Otherwise
        # it is from a second store, which is the handler's own affair.
        if any(isinstance(cause, StoreUnavailable) for cause in causes(error)):
            return self._runner.unreachable_at() > since
        return self._runner.repository.unreachable_at > since

    def _log(self, what: str, error: BaseException | None = None) -> None:
        envelope, number = self.lease.record.envelope, self.lease.record.attempts
        cause = f": {locate(error)}" if error else ""
        log.warning("%s: attempt %d of %s %s%s", envelope.channel, number, envelope.id, what, cause)
