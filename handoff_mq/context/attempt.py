"""What stands behind a `Context`: one attempt, from the call of its function to its completion."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from handoff_mq.concurrency.lineage import Trunk, current_branch
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.settling import settle
from handoff_mq.errors import ConfigError, HandoffError, KeyConflict, LeaseLost, TooLarge
from handoff_mq.events.emitter import Emitter
from handoff_mq.events.rules import LARGEST_EVENT, OWN_CODE
from handoff_mq.outbox.access import Access
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.writer import Completing, Outbox
from handoff_mq.payloads.chunks import NO_LISTING, Listing
from handoff_mq.payloads.pools import Shelf, pool_id
from handoff_mq.records.endings import How, Outcome, Policy, decide
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.rows import NO_PARTS, Parts
from handoff_mq.records.status import TooNew
from handoff_mq.records.subjects import require_not_erased
from handoff_mq.steps import finishing
from handoff_mq.steps.digests import Digester
from handoff_mq.steps.joined import JoinedSteps
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.mismatches import Mismatches
from handoff_mq.steps.observer import Observer
from handoff_mq.steps.open_steps import current_step
from handoff_mq.steps.progress import Interruption, Progress
from handoff_mq.steps.recorder import Recorder
from handoff_mq.steps.staging import Staging
from handoff_mq.steps.step_records import StepRecords
from handoff_mq.steps.steps import Steps
from handoff_mq.store.leases import Lease
from handoff_mq.waits.idling import Idleness
from handoff_mq.waits.lending import Lender
from handoff_mq.waits.suspension import Host
from handoff_mq.waits.waits import Waits


class Completion(NamedTuple):
    """What completing with some value writes, besides the staged sends."""

    outcome: Outcome
    parts: Parts = NO_PARTS
    send: Outgoing | None = None

    @classmethod
    def of(cls, parts: Parts = NO_PARTS, send: Outgoing | None = None, **recorded: Any) -> Self:
        """`recorded` has the fields that it sets on the execution."""
        return cls(Outcome(How.RETURNED, recorded=recorded), parts, send)


class Rules(NamedTuple):
    """What the steps of one handler or publisher go by, in all its attempts."""

    home: str
    """The package of its function."""
    is_strict: bool
    backoff_ms: int
    known_patches: set[str]

    @classmethod
    def of(cls, fn: object, *, is_strict: bool = True, backoff_ms: int = 1000) -> Self:
        module = getattr(getattr(fn, "func", fn), "__module__", None) or ""
        return cls(module.partition(".")[0], is_strict, backoff_ms, set())


_NO_POLICY = Policy()

current_attempt: ContextVar["Attempt | None"] = ContextVar("handoff_mq_attempt", default=None)
current_sink: ContextVar[Envelope | None] = ContextVar("handoff_mq_sink", default=None)


def current_parent() -> Envelope | None:
    """Returns the envelope of the handoff on whose behalf this code runs."""
    attempt = current_attempt.get()
    return attempt.lease.record.envelope if attempt else current_sink.get()


class Attempt:
    """One call of a handler or publisher, under one lease.

    All that records progress is made on first use, since many a handler records nothing.
    """

    def __init__(
        self,
        outbox: Outbox,
        route: Route,
        lease: Lease[Execution],
        entries: Sequence[Entry],
        end_with: Callable[[Any, int], Awaitable[Completion]],
        observer: Observer,
        *,
        listing: Listing = NO_LISTING,
        rules: Rules,
        host: Host | None = None,
        slot: Lender | None = None,
    ) -> None:
        """`listing` is its state's. With no `host`, as in a publisher, its waits stay in memory."""
        if entries and (newest := max(e.code_version for e in entries)) > route.state.version:
            known = f"this code knows {route.state.version}"
            raise TooNew(f"it has records of version {newest}, and {known}", {route.name: newest})
        self.host = host
        self.slot = slot
        self.outbox = outbox
        self.route = route
        self.lease = lease
        self.raised: BaseException | None = None
        """What the function raised, which a timeout while its steps finish must not hide."""
        self.completed_with: Any = None
        self.blocked_loop: asyncio.AbstractEventLoop | None = None
        """The loop that was running where a `def` publisher was called, and now cannot run."""
        self._end_with = end_with
        self._observer = observer
        self.entries = entries
        self._listing = listing
        self._rules = rules
        self.trunk = Trunk(asyncio.current_task())
        self.state: Any = None
        self._tried_tokens: tuple[int, ...] = ()
        self.stocked_at = 0
        """The journal's position when the chunks that it may share were last read."""
        self._lock = threading.Lock()
        self._has_ended = self._has_returned = self._is_stopped = False
        self._waits: Waits | None = None
        self._idleness: Idleness | None = None
        self._steps: Steps | None = self._make_steps() if entries else None

    @property
    def has_progress(self) -> bool:
        """False as long as there is no journal, and nothing has been recorded or staged."""
        return self._steps is not None

    @property
    def progress(self) -> Progress:
        return self.steps.progress

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            with self._lock:
                self._steps = self._steps or self._make_steps()
        return self._steps

    @property
    def waits(self) -> Waits:
        steps = self.steps
        with self._lock:
            self._waits = self._waits or Waits(steps, self.outbox, self.host)
        return self._waits

    def idleness(self, cap: int | None) -> Idleness:
        """Returns what tracks its waits in memory. `cap` is its consumer's `per_tenant`."""
        assert self.host is not None
        steps = self.steps
        with self._lock:
            self._idleness = self._idleness or Idleness(
                steps.progress, steps.open, self.trunk, self.host, cap
            )
        return self._idleness

    @property
    def digester(self) -> Digester:
        return self.steps.digester

    @property
    def emitter(self) -> Emitter:
        progress = self.progress
        with self._lock:
            progress.emitter = progress.emitter or Emitter(self.lease, self.outbox.payloads)
        return progress.emitter

    def emit(self, value: Any, step: str | None = None) -> None:
        """Adds an event. With no `step`, it belongs to the one that the caller is in, if any."""
        self.progress.require_active()
        if self.host is None:
            raise ConfigError("only a handler has events; a publisher can tell its caller itself")
        schema = self.route.schema_for(value)
        try:
            data = schema.encode(value, LARGEST_EVENT, self.route.name).data
        except TooLarge as error:
            raise TooLarge("event", error.size, LARGEST_EVENT, "ctx.emit") from None
        if (speaker := self._speaker(step)) is not None:
            self.emitter.emit(speaker, data)

    def cut_events(self, step: str | None = None) -> bool:
        """Tells readers that an event was left out. False if the step has said so before."""
        return (speaker := self._speaker(step)) is not None and self.emitter.cut(speaker)

    def _speaker(self, step: str | None) -> str | None:
        """Returns the name of the step that an event belongs to.

        It is None for a step that was given up, whose events must not be mixed with those of its
        retry.
        """
        if step is not None:
            return step
        inside = current_step.get()
        if current_attempt.get() is not self:  # it is a thread pool's job, maybe for some step
            running = self.steps.open.running()
            inside = inside or (running[0] if len(running) == 1 else None)
        if inside and inside.owner is self.steps:
            return None if inside.is_given_up else inside.call.name
        return OWN_CODE

    def _make_steps(self) -> Steps:
        payloads, entries = self.outbox.payloads, self.entries
        envelope = self.lease.record.envelope
        shelf = Shelf(pool_id(envelope.subject, envelope.id))
        for listing in (self._listing, *(entry.listing for entry in entries)):
            if listing.entries:
                shelf.keep(listing)
        lease, rules, records = self.lease, self._rules, StepRecords(entries)
        version, sound = self.route.state.version, self._listing.own_names
        staging = Staging(send for entry in entries for send in entry.sends)
        recorder = Recorder(lease, payloads, records, staging, version, sound, shelf)
        progress = Progress(
            *(self.route, lease, records, recorder, payloads, shelf, staging, self._observer),
            *(rules.backoff_ms, self.trunk, self.state),
        )
        checks = Mismatches(progress, is_strict=rules.is_strict, known_patches=rules.known_patches)
        digester = Digester(envelope.id, rules.home, self.route.state.customs)
        steps = Steps(progress, checks, digester, JoinedSteps(progress, self.outbox))
        if self._has_ended:
            steps.open.close()
        return steps

    def called_with(self, state: Any) -> None:
        self.state = state
        if self._steps:
            self._steps.progress.state = state

    def run(self, function: Awaitable[Any]) -> Awaitable[Any]:
        """Awaits the application's function, and then the steps that it has left open."""
        return self._observer.watch(self, self._run(function))

    async def _run(self, function: Awaitable[Any]) -> Any:
        try:
            value = await self._call(function)
        except BaseException as error:
            steps = self.steps
            steps.open.close()
            if self._is_stopped:
                raise
            self.raised = error
            if is_stop(error):
                await finishing.finish(steps, lambda step: step.is_finishing or step.is_clean_up)
            else:
                await finishing.finish_after(steps, error)
            raise
        with self._lock:
            self._has_ended = True
        if self._steps:
            self._steps.open.close()
            self._steps.open.interrupt(lambda step: not step.is_wanted and step.call.is_wait)
            await self._prepare_completion()
        self._has_returned = True
        return value

    async def _call(self, function: Awaitable[Any]) -> Any:
        trunk = self.trunk
        outer = current_branch.set(trunk)
        try:
            value = await function
            if trunk.branches:  # a task that was only just made, or cancelled, gets to act on that
                await settle(trunk)
            return value
        finally:
            current_branch.reset(outer)
            trunk.has_ended = True
            if self._steps and self._steps.progress.may_clean_up and not self._is_stopped:
                await finishing.cancel_branches(self._steps)

    async def _prepare_completion(self) -> None:
        steps = self.steps
        await finishing.prepare_completion(steps, steps.origin())
        steps.keys.withdraw_repeats()
        if steps.progress.emitter and not self.lease.record.is_winding_up:
            steps.progress.emitter.retract_unsaid()

    def stop(self) -> None:
        """Ends all recording. Unless the function has returned, it interrupts the open steps."""
        self.lease.close()
        if not self._has_returned:
            self._is_stopped = True
            for step in self.steps.open.all():
                self.steps.interrupted += [step.call.name] * step.is_running
                step.interrupt()

    def release(self) -> None:
        """Drops the state and breaks all cycles, since timers may keep the attempt itself alive."""
        self.raised = self.completed_with = self.trunk.task = self.trunk.on_timeout = None
        self.called_with(None)
        if self._steps:
            self._steps.digester.forget()
        if self._idleness:
            self.steps.open.wake = None

    async def go_on_to_send(self, channel: str) -> None:
        """Prepares for a send: the setbacks that the calling code has received now stand.

        A suspension unwinds the handler as a cancel does. A send from an `except` or `finally`
        block is then refused, since it was meant for a real cancel.
        """
        if self._steps:
            if self.progress.interruption is Interruption.SUSPENDED and current_branch.get():
                self._steps.has_clean_up = True
                self.progress.require_uninterrupted()
            await self._steps.setbacks.go_on(self._steps.origin().branch, f"a send to {channel}")

    async def complete(self, value: Any, access: Access) -> None:
        if not self._has_returned:
            await self._prepare_completion()
        if not await self.try_complete(value, access):
            if (envelope := self.lease.record.envelope).subject:
                require_not_erased((await access.read([envelope.id]))[0])
            if await self.lease.is_cancelled():
                raise LeaseLost(f"{self.lease.record.envelope.id} has been cancelled")
            also = ", or it has completed already" if self.progress.completing else ""
            raise LeaseLost(f"another worker has taken over {self.lease.record.envelope.id}{also}")

    def completing(self, running: Execution, completion: Completion, now: int) -> Completing:
        """Returns the write that completes the execution, which must not have been told to stop."""
        ending, parts = running, completion.parts
        if self.lease.rider:
            ending, last_events = self.lease.rider(running)
            parts = {**parts, **last_events}
        completed = decide(ending, completion.outcome, _NO_POLICY, now)
        sends = self.progress.staging.everything() if self._steps else []
        if own := completion.send:
            sends = [own, *(send for send in sends if send.envelope.id != own.envelope.id)]
        self.lease.expects_change = True
        self._tried_tokens += (completed.token,)
        return Completing(running, completed, parts, sends)

    async def try_complete(self, value: Any, access: Access) -> bool:
        """Writes the completion. Returns False if the lease is lost, or the execution cancelled."""
        self.progress.require_not_doomed()
        completion = await self._end_with(value, await access.now())
        if self.progress.emitter:
            self.progress.emitter.is_held = True
        running = await self.lease.settled()
        if running.is_winding_up:
            return False
        completing = self.completing(running, completion, self.lease.clock.now())
        try:
            refused = await self.outbox.complete(access, completing)
        except HandoffError:
            self.lease.expects_change = bool(self.progress.completing)
            raise
        if refused is None:
            return False
        self.progress.completing.add(completing.completed.token)
        self.completed_with = value
        if refused and completion.send is refused[0]:
            raise KeyConflict(self.route.name, completing.running.envelope.key)
        return True

    async def has_committed(self) -> bool:
        """Whether one of its completions, such as in the caller's transaction, has become real."""
        running = self.lease.record
        records = await self.lease.repository().read(running.envelope.id, HANDLER)
        stored = getattr(records, running.kind)
        return stored is not None and stored.token in self._tried_tokens


def is_stop(error: BaseException) -> bool:
    """Whether the running task is being stopped from outside, rather than having failed."""
    task = asyncio.current_task()
    is_cancelled = isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
    return is_cancelled or isinstance(error, KeyboardInterrupt)
