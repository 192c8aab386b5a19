"""What stands behind a `Context`: one attempt's steps, checkpoints, staged sends and completion."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.errors import ConfigError, HandoffError, KeyConflict, LeaseLost, Stale, TooLarge
from handoff_mq.execution.emitter import Emitter
from handoff_mq.execution.journal import Entry
from handoff_mq.execution.lending import Lender
from handoff_mq.execution.observer import Observer
from handoff_mq.execution.open_steps import current_step
from handoff_mq.execution.progress import Progress
from handoff_mq.execution.recorder import Recorder
from handoff_mq.execution.staging import OUTSIDE, Staging
from handoff_mq.execution.steps import Steps
from handoff_mq.execution.suspension import Host
from handoff_mq.execution.waits import Waits
from handoff_mq.model.endings import How, Outcome, Policy, decide
from handoff_mq.model.envelope import Envelope
from handoff_mq.model.events import LARGEST_EVENT, OWN_CODE
from handoff_mq.model.execution import Execution
from handoff_mq.model.freshness import staleness
from handoff_mq.model.names import derive_id, new_id
from handoff_mq.model.rows import NO_PARTS, Parts
from handoff_mq.model.stored import WAITS_ABILITY
from handoff_mq.model.subjects import require_not_erased
from handoff_mq.outbox.access import Access
from handoff_mq.outbox.outgoing import Options, Outgoing, address
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.sharing import Sending
from handoff_mq.outbox.writer import Completing, Outbox
from handoff_mq.state.schema import Encoded
from handoff_mq.storage.chunks import CHUNKED_FROM
from handoff_mq.storage.leases import Lease
from handoff_mq.storage.listings import NO_LISTING, Listing
from handoff_mq.storage.packed import Packed
from handoff_mq.storage.pools import pool_id
from handoff_mq.storage.shelf import Shelf, privately


class Completion(NamedTuple):
    """What completing with some value writes, besides the staged sends."""

    outcome: Outcome
    parts: Parts = NO_PARTS
    send: Outgoing | None = None

    @classmethod
    def of(cls, parts: Parts = NO_PARTS, send: Outgoing | None = None, **recorded: Any) -> Self:
        """`recorded` has the fields that it sets on the execution."""
        return cls(Outcome(How.RETURNED, recorded=recorded), parts, send)


_NO_POLICY = Policy()

current_attempt: ContextVar["Attempt | None"] = ContextVar("handoff_mq_attempt", default=None)
current_sink: ContextVar[Envelope | None] = ContextVar("handoff_mq_sink", default=None)


def current_parent() -> Envelope | None:
    """The handoff on whose behalf this code runs."""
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
        strict_steps: bool = False,
        host: Host | None = None,
        slot: Lender | None = None,
    ) -> None:
        """With no `host`, as in a publisher, its waits stay in memory. `listing` is its state's."""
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
        self._strict_steps = strict_steps
        self._tried_tokens: tuple[int, ...] = ()
        self._stocked_at = 0
        self._lock = threading.Lock()
        self._has_ended = self._has_returned = self._is_stopped = False
        self._waits: Waits | None = None
        self._steps: Steps | None = self._make_steps() if entries else None
        if lease.record.stream:
            self.emitter.retract(OWN_CODE)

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
            self._waits = self._waits or Waits(steps, self.outbox, self.entries, self.host)
        return self._waits

    @property
    def emitter(self) -> Emitter:
        progress = self.progress
        with self._lock:
            progress.emitter = progress.emitter or Emitter(self.lease, self.outbox.payloads)
        return progress.emitter

    def emit(self, value: Any, step: str | None = None) -> None:
        """With no `step`, it belongs to the one that the calling code is in, if any."""
        self.progress.require_active()
        if self.host is None:
            raise ConfigError("only a handler has events; a publisher can tell its caller itself")
        schema = self.route.schema_for(value)
        try:
            data = schema.encode(value, LARGEST_EVENT).data
        except TooLarge as error:
            raise TooLarge("event", error.size, LARGEST_EVENT, "ctx.emit") from None
        if step is None:
            inside = current_step.get()
            if inside and inside.owner is self.steps and inside.is_given_up:
                return  # its retry may be running, and must not be mixed up with it
            step = inside.call.name if inside and inside.owner is self.steps else OWN_CODE
        self.emitter.emit(step, data)

    def _make_steps(self) -> Steps:
        payloads, entries = self.outbox.payloads, self.entries
        envelope = self.lease.record.envelope
        shelf = Shelf(pool_id(envelope.subject, envelope.id), self.outbox.audience.may_share)
        for listing in (self._listing, *(entry.listing for entry in entries)):
            if listing.entries:
                shelf.keep(listing)
        recorder = Recorder(self.lease, payloads, self._listing.own_names, shelf)
        staging = Staging(send for entry in entries for send in entry.sends)
        lease, observer = self.lease, self._observer
        progress = Progress(self.route, lease, recorder, payloads, shelf, staging, observer)
        steps = Steps(progress, entries, is_strict=self._strict_steps)
        if self._has_ended:
            steps.open.close()
        return steps

    def run(self, function: Awaitable[Any], has_branched: Callable[[], bool]) -> Awaitable[Any]:
        """Await the application's function, and then the steps that must not be cut off.

        `has_branched` says whether the function may have started tasks.
        """
        return self._observer.watch(self, self._run(function, has_branched))

    async def _run(self, function: Awaitable[Any], has_branched: Callable[[], bool]) -> Any:
        try:
            value = await function
            if has_branched():
                await asyncio.sleep(0)  # a step in a task that was only just made gets to start
        except BaseException as error:
            steps = self.steps
            steps.open.close()
            if self._is_stopped:
                raise
            self.raised = error
            await (steps.finish_unrepeatable() if is_stop(error) else steps.finish_all(error))
            raise
        with self._lock:
            self._has_ended = True
        if self._steps:
            self._steps.open.close()
            if self._steps.open:
                self._steps.open.interrupt_waits()
                await self._steps.finish_unrepeatable()
        self._has_returned = True
        return value

    def stop(self) -> None:
        """Record nothing more. Unless the function has returned, interrupt its open steps."""
        self.lease.close()
        if not self._has_returned:
            self._is_stopped = True
            for step in self.steps.open.all():
                step.interrupt()

    def require_fresh(self, margin_ms: int) -> None:
        if why := staleness(self.lease.record.envelope, self.lease.clock.now(), margin_ms):
            raise Stale(why)

    async def checkpoint(self, state: Any, every_ms: int | None) -> None:
        self.progress.require_active()
        execution = self.lease.record
        if execution.kind != "consumer":
            raise ConfigError("a publisher is always called with its own arguments; use step()")
        last = execution.checkpoints[-1].at if execution.checkpoints else None
        if every_ms and last and self.lease.clock.now() - last < every_ms:
            return
        encoded = await self.outbox.payloads.encode(self.route.name, self.route.state, state)
        sends = self.progress.staging.unsaved()
        await self.progress.recorder.checkpoint(encoded, sends)
        self.progress.staging.mark_saved(sends)

    def stage(self, route: Route, state: Any, key: str | None, options: Options) -> None:
        self.progress.require_active()
        payloads, shelf = self.outbox.payloads, self.shelf_for(route, options)
        encoded = payloads.encode_here(route.name, route.state, state)
        packed = payloads.pack_here(encoded, shelf.adding_if_met if shelf else privately)
        options = options.ordered(route, state)
        parent, now = self.lease.record.envelope, self.lease.clock.now()
        envelope = address(route, key or new_id(), packed.checkpoint, now, parent)
        with self.outbox.tracer.create(route.name, envelope.id):
            self.progress.staging.add(
                self.outbox.prepare(route, envelope, packed, options), self._owners()
            )

    async def open_shelf(self) -> None:
        """Sends are staged with no I/O, so whether they may share is found out beforehand."""
        if self._listing.entries or any(entry.listing.entries for entry in self.entries):
            await self.progress.shelf.open()

    def shelf_for(self, route: Route, options: Options) -> Shelf | None:
        """None if a send must not share chunks with this handoff."""
        is_same_subject = options.subject in ("", self.lease.record.envelope.subject)
        is_local = self.outbox.serves(route) and self.outbox.sharing.stays_here(route)
        return self.progress.shelf if is_same_subject and is_local else None

    async def build_on(self, child: Envelope, result: Listing) -> None:
        """The result of a child that it has asked stays for as long as it may run."""
        if child.subject == self.lease.record.envelope.subject and await self.progress.shelf.open():
            self.progress.shelf.keep(result)

    async def pack(self, route: Route, id_: str, encoded: Encoded, options: Options) -> Packed:
        """For a send that is written under this attempt's lease."""
        payloads = self.outbox.payloads
        if encoded.checkpoint.size < CHUNKED_FROM:
            return payloads.pack_here(encoded)
        if options.order:
            subject = options.subject or self.lease.record.envelope.subject
            to = Sending(route, id_, subject, options.order, HANDLER)
            return await self.outbox.sharing.pack(encoded, to)
        if not ((shelf := self.shelf_for(route, options)) and await shelf.open()):
            return await payloads.pack(encoded)
        running = self.lease.record
        if not running.needs & WAITS_ABILITY:
            return await payloads.pack(encoded, shelf.adding_if_met)
        if self._stocked_at != running.position:  # it may have asked before it was suspended
            self._stocked_at = running.position
            await self.outbox.sharing.restock(shelf, running.envelope.id, HANDLER)
        return await payloads.pack(encoded, shelf.adding)

    def _owners(self) -> list[object]:
        if current_attempt.get() is not self:  # a pool's thread, which any open step may have used
            running = [step for step in self.steps.open.all() if step.is_running]
            return [step for step in running if not step.call.is_wait] or [OUTSIDE]
        return [self.steps.current() or OUTSIDE]

    def key_for_send(self, channel: str, sha256: bytes) -> str:
        """The key of a keyless send: the same one if its step is cut off and sends it again."""
        step = current_step.get()
        if step is None or step.owner is not self.steps:
            raise ConfigError(
                "a send with no key would be repeated by a retry; "
                "give it a key, send it inside ctx.step, or use ctx.send_on_complete"
            )
        step.keyless[channel, sha256] += 1
        execution, count = self.lease.record, step.keyless[channel, sha256]
        origin = f"{execution.envelope.id}/{execution.kind}/{execution.created_at}"
        digest = self.outbox.payloads.cipher.keyed(sha256, execution.envelope.key_id)
        return derive_id("", origin, step.call.name, digest.hex(), str(count))

    async def complete(self, value: Any, access: Access) -> None:
        await self.steps.finish_unrepeatable()
        if not await self.try_complete(value, access):
            if (envelope := self.lease.record.envelope).subject:
                require_not_erased((await access.read([envelope.id]))[0])
            if await self.lease.is_cancelled():
                raise LeaseLost(f"{self.lease.record.envelope.id} has been cancelled")
            also = ", or it has completed already" if self.progress.completing else ""
            raise LeaseLost(f"another worker has taken over {self.lease.record.envelope.id}{also}")

    def completing(self, running: Execution, completion: Completion, now: int) -> Completing:
        """The write that completes the execution. It must not have been told to stop."""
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
        """False if the lease has been lost, or the execution cancelled."""
        self.progress.require_not_doomed()
        completion = await self._end_with(value, await access.now())
        if self.progress.emitter:
            self.progress.emitter.is_held = True
        running = await self.lease.settled()
        if running.cancel:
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
