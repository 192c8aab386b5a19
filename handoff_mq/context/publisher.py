"""A publisher's call: run once per key, with its value recorded and handed off in one write."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from handoff_mq.concurrency.retries import BRIEF, HANDLER
from handoff_mq.concurrency.spawning import Scope, current_scope
from handoff_mq.concurrency.tasks import poll_pauses, uninterrupted
from handoff_mq.context import sending
from handoff_mq.context.attempt import (
    Attempt,
    Completion,
    Rules,
    current_attempt,
    current_parent,
    is_stop,
)
from handoff_mq.context.ending import end_attempt
from handoff_mq.errors import (
    ConfigError,
    HandoffError,
    HandoffFailed,
    KeyConflict,
    Stale,
    TransactionError,
)
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Options, address
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.writer import Outbox
from handoff_mq.payloads import keyring
from handoff_mq.payloads.packed import Role
from handoff_mq.records.endings import How, Outcome, Policy, decide
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.freshness import staleness
from handoff_mq.records.names import derive_id
from handoff_mq.records.status import ExecutionStatus, Kind, Refused, TooNew
from handoff_mq.records.subjects import member, other_owner, require_not_erased
from handoff_mq.steps.digests import Digester
from handoff_mq.steps.failures import outcome_of
from handoff_mq.steps.fingerprint import Call, Fingerprint
from handoff_mq.steps.journal import read_journal
from handoff_mq.steps.observer import Observer
from handoff_mq.store.leases import Lease, LeaseKeeper
from handoff_mq.store.patience import Patience
from handoff_mq.telemetry import tracing
from handoff_mq.waits.lending import Wait, current_slot
from handoff_mq.waits.rules.cancelling import is_placeholder
from handoff_mq.waits.rules.joins import failure_of

log = logging.getLogger("handoff_mq")


@dataclass(eq=False)
class PublisherCall:
    """One call of a publisher. It runs the function, or waits for and returns its key's value."""

    _route: Route
    _outbox: Outbox
    _leases: LeaseKeeper
    _observer: Observer
    _rules: Rules
    _blocked_loop: asyncio.AbstractEventLoop | None = None

    def __post_init__(self) -> None:
        self._payloads = self._outbox.payloads

    def digest(self, key: str, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        salt, customs = derive_id(self._route.name, key), self._route.state.customs
        digester = Digester(salt, self._rules.home, customs, callee="publisher")
        return Call.of_publisher(digester, fn, args, kwargs)

    async def run(
        self,
        key: str,
        options: Options,
        invoke: Callable[[], Awaitable[Any]],
        made: Call | None = None,
    ) -> Any:
        """Returns the key's value, and calls the function if there is none yet.

        `made` describes the arguments. A schedule has none, as its key says all about its argument.
        """
        repository, outer = self._leases.repository(), current_attempt.get()
        parent = outer.lease.record if outer else None
        await self._outbox.ordered.admit(Direct(repository, BRIEF), self._route)
        if outer:
            await outer.go_on_to_send(self._route.name)
        cipher, rows = self._payloads.cipher, Direct(repository, BRIEF).rows
        while True:
            async with Patience(repository):
                now = await repository.now()
                records = await repository.read(derive_id(self._route.name, key))
            envelope = address(self._route, key, NO_STATE, now, current_parent())
            if options.tenant or options.subject or cipher.key_id:
                envelope = envelope._replace(
                    tenant=options.tenant or envelope.tenant,
                    subject=options.stored_subject(cipher, envelope.subject),
                    key_id=cipher.key_id,
                )
            if parent and (parent.kind, parent.envelope.id) == (Kind.PUBLISHER, envelope.id):
                raise ConfigError(f"the publisher for key {key!r} calls itself with the same key")
            if envelope.subject and envelope.parent:
                require_not_erased(await repository.read(envelope.parent))
            if records.delivery and is_placeholder(records.delivery):
                raise HandoffFailed(*failure_of(records.delivery))
            old, first = records.publisher, records.delivery or records.publisher
            await keyring.require(rows, self._payloads, first.envelope.key_id if first else b"")
            owner = other_owner(cipher, envelope, first.envelope) if first else ""
            difference = "" if options.keep_first else owner or self._other_arguments(old, made)
            if records.delivery:
                if difference:
                    raise KeyConflict(envelope.channel, key, difference)
                return await self._recorded(records.delivery.envelope)
            if (running := self._take(old, envelope)) is None:
                await self._wait_for_other_call(envelope.id)
                continue
            # A failed call may be corrected, but not on top of its steps, or as someone else's.
            if owner or (difference and running.entries):
                raise KeyConflict(envelope.channel, key, owner or difference)
            running = running.changed(arguments=self._stored_arguments(made))
            async with Patience(repository):
                index = member(running.envelope.subject, envelope.id)
                is_ours = await repository.move(records.publisher, running, BRIEF, index)
            if is_ours:
                lease = self._leases.hold(running)
                try:
                    with tracing.inner(f"publisher {self._route.name}"):
                        return await self._attempt(lease, invoke)
                finally:
                    lease.release()

    def _stored_arguments(self, made: Call | None) -> dict[str, bytes] | None:
        """Returns the digests of the arguments, for the record.

        They are keyed, or they would confirm a guess at an encrypted value. The mapping is never
        empty, since an empty one would not be stored.
        """
        if made is None:
            return None
        digests, keyed = made.fingerprint().members or {}, self._payloads.cipher.keyed
        return {name: digest and keyed(digest) for name, digest in digests.items()} or {"": b""}

    def _other_arguments(self, old: Execution | None, made: Call | None) -> str:
        if not (old and old.arguments and made):
            return ""
        recorded = dict(old.arguments)
        for name, one in made.members.items():
            if name in recorded and self._payloads.cipher.is_hash_of(recorded[name], one.digest):
                recorded[name] = one.digest
        names = made.differences(Fingerprint(made.function, members=recorded))
        return f"call, which differs in {', '.join(names)}" if names else ""

    async def _wait_for_other_call(self, handoff_id: str) -> None:
        """Waits for another call with this key to end.

        A handler lends its slot meanwhile, as the other call may need one to finish.
        """
        repository, pauses = self._leases.repository(), poll_pauses()
        async with Wait(current_slot.get()) as wait:
            while True:
                wait.lend()
                await asyncio.sleep(next(pauses))
                other = (await repository.read(handoff_id)).publisher
                if other is None or not self._is_alive(other, await repository.now()):
                    return

    def _is_alive(self, call: Execution, now: int) -> bool:
        is_running = call.status is ExecutionStatus.RUNNING
        return is_running and (call.due_at > now or self._leases.holds(call))

    def _take(self, old: Execution | None, envelope: Envelope) -> Execution | None:
        """Returns the record that makes the call ours, or None while it is running elsewhere."""
        now = envelope.sent_at
        lease_end = now + self._leases.lease_ms
        if old is None:
            return Execution.called(envelope, lease_end)
        if old.status is ExecutionStatus.RUNNING:
            if self._is_alive(old, now):
                return None
            old = decide(old, Outcome(How.LAPSED), Policy(), now)
        if old.status is not ExecutionStatus.WAITING:
            raise HandoffFailed(old.reason or old.status, old.detail)
        return old.progressed(lease_end, started_at=now)

    async def _recorded(self, envelope: Envelope) -> Any:
        access = Direct(self._leases.repository(), BRIEF)
        if why := staleness(envelope, await access.now()):
            raise Stale(f"the value recorded for key {envelope.key!r} is stale: {why}")
        try:
            self._payloads.signer.verify(envelope)
            ref, schema = envelope.checkpoint, self._route.state
            return await self._payloads.read(access.load, envelope, Role.SENT, ref, schema)
        except Refused as refusal:
            raise HandoffFailed(refusal.reason, refusal.detail) from refusal

    async def _attempt(self, lease: Lease[Execution], invoke: Callable[[], Awaitable[Any]]) -> Any:
        access = Direct(self._leases.repository(), HANDLER)

        async def end_with(value: Any, now: int) -> Completion:
            assert attempt is not None
            encoded = await self._payloads.encode(self._route.name, self._route.state, value)
            options = Options().ordered(self._route, value)
            packed = await sending.pack(
                attempt, self._route, lease.record.envelope.id, encoded, options
            )
            envelope = lease.record.envelope._replace(checkpoint=packed.checkpoint, sent_at=now)
            with self._outbox.tracer.create(envelope.channel, envelope.id):
                send = self._outbox.prepare(self._route, envelope, packed, options)
            return Completion.of(send=send, envelope=send.envelope)

        attempt: Attempt | None = None
        try:
            entries = await read_journal(
                self._leases.repository(), lease.record, self._payloads, HANDLER
            )
            attempt = Attempt(
                self._outbox,
                self._route,
                lease,
                entries,
                end_with,
                self._observer,
                rules=self._rules,
            )
            attempt.blocked_loop = self._blocked_loop
            reset = current_attempt.set(attempt)
            outer_scope = current_scope.set(current_scope.get() or Scope(None, contains_exit=False))
            try:
                value = await attempt.run(invoke())
            finally:
                current_scope.reset(outer_scope)
                attempt.stop()
                current_attempt.reset(reset)
            if not attempt.progress.completing:
                await uninterrupted(attempt.complete(value, access))
            elif not await attempt.has_committed():
                raise TransactionError(
                    "the transaction given to complete() was not committed when the publisher "
                    "returned; commit it inside the publisher. Nothing is sent unless it commits"
                )
            return attempt.completed_with
        except BaseException as error:
            has_failed = not is_stop(error)
            await uninterrupted(self._record_failure(lease, attempt, error, has_failed=has_failed))
            if isinstance(error, Refused):
                raise HandoffFailed(error.reason, error.detail) from error
            raise

    async def _record_failure(
        self,
        lease: Lease[Execution],
        attempt: Attempt | None,
        error: BaseException,
        *,
        has_failed: bool,
    ) -> None:
        lease.close()
        running = await lease.settled()
        fatal = error if isinstance(error, Refused) else attempt and attempt.progress.fatal
        forgotten = attempt.steps.setbacks.to_forget() if attempt and has_failed else []
        kept = attempt.progress.records.all() if attempt else []
        outcome = outcome_of(fatal or error)
        if isinstance(fatal, TooNew):  # a call by newer code can go on with it
            outcome = Outcome(How.OUTAGE, fatal.detail)
        try:
            await end_attempt(lease, outcome, Policy(), BRIEF, forgotten, kept)
        except HandoffError as trouble:
            # The caller must get its own exception. The lease will run out instead.
            log.warning("cannot record the failure of %s: %s", running.envelope.id, trouble)
