"""Takes a claimed delivery to an outside system, never repeating a call that may have worked."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from handoff_mq.concurrency.retries import ENDLESS, LockTimeout
from handoff_mq.context.attempt import current_sink
from handoff_mq.context.ending import end_attempt
from handoff_mq.errors import Reject
from handoff_mq.limits.limit import RetryAfter, hold_limits
from handoff_mq.records import durations
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.envelope import HeaderValue
from handoff_mq.records.freshness import staleness
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import NO_CHANGE, Change
from handoff_mq.records.status import DeliveryStatus, Kind, Reason, Refused
from handoff_mq.steps.failures import locate, outcome_of
from handoff_mq.store.leases import Lease, LeaseKeeper
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry.metrics import Count
from handoff_mq.worker.functions import Function
from handoff_mq.worker.shim import Shim
from handoff_mq.worker.specs import Registry, SinkSpec
from handoff_mq.worker.work import Exit, Stop, Work

log = logging.getLogger("handoff_mq")


@dataclass(frozen=True, slots=True)
class SinkDelivery:
    """What a sink is told about the delivery that it is making."""

    id: str
    key: str
    """The same on every attempt, and so fit to be a provider's idempotency key."""
    attempt: int
    deadline: datetime | None
    headers: Mapping[str, HeaderValue]
    channel: str = ""
    """The sink's name."""


class SinkRunner:
    """The `Runner` of one sink. It makes the sink's calls, and asks about those left open."""

    def __init__(self, spec: SinkSpec, registry: Registry, shim: Shim, leases: LeaseKeeper) -> None:
        self.name = spec.route.name
        self.route = spec.route
        self.concurrency = spec.concurrency
        self.per_tenant: int | None = None
        self.policy = spec.policy
        self.shim = shim
        self.leases = leases
        self.repository = leases.repository()
        self.send = Function(spec.fn, registry.resources, "delivery", registry.middleware)
        reconcile = registry.reconcilers.get(self.name)
        self.reconcile = reconcile and Function(reconcile, registry.resources, "delivery")

    def claims(self, queue: Queue) -> Queue | None:
        if queue.kind is not Kind.DELIVERY or queue.version > self.route.state.version:
            return None
        if queue.status is DeliveryStatus.PENDING:
            return queue.at(DeliveryStatus.SENDING)
        return queue if queue.status is DeliveryStatus.UNKNOWN and self.reconcile else None

    def holds(self, queue: Queue) -> bool:
        return queue.status is DeliveryStatus.SENDING and bool(queue.lane)

    def begin(self, record: Delivery, work: Work, now: int) -> "SinkCall":
        return SinkCall(self, work.hold(self.leases, record), work)


class SinkCall:
    """The `Call` of one claimed delivery: to the sink or, if its outcome is open, to reconcile."""

    def __init__(self, runner: SinkRunner, lease: Lease[Delivery], work: Work) -> None:
        self.lease = lease
        self._runner = runner
        self._work = work
        self._reconcile = (
            runner.reconcile if lease.record.status is DeliveryStatus.UNKNOWN else None
        )

    async def run(self, preloaded: bytes | None) -> Any:
        if self._reconcile:
            return await self._ask(self._reconcile, preloaded)
        return await self._call(preloaded)

    def revoke(self) -> None:
        self.lease.close()

    def release(self) -> None:
        self.lease.release()

    def completing(self, value: Any, now: int) -> None:
        """A delivery has no completion to share."""

    async def record(self, ended: Exit) -> None:
        runner, delivery = self._runner, await self.lease.settled()
        if ended.error:
            await hold_limits(ended.error, self.lease.clock.now())
        outcome = (self._answer if self._reconcile else self._outcome)(delivery, ended)
        if lingers := self._work.is_overrunning:
            outcome = outcome._replace(lingers_ms=runner.leases.lease_ms)
        if not (after := await end_attempt(self.lease, outcome, runner.policy, ENDLESS)):
            log.warning("%s: lost the lease on %s", runner.name, delivery.envelope.id)
        elif lingers and after.status is DeliveryStatus.UNKNOWN:
            await self._keep_from_reconcile(after)

    async def _keep_from_reconcile(self, unknown: Delivery) -> None:
        """Holds the delivery's lease until the thread that is still in the call has ended.

        Until then, the provider's "no" would be the wrong answer to a reconcile.
        """
        lease = self._runner.leases.hold(unknown)
        try:
            await self._work.wait_out()
        finally:
            lease.release()
        if self._work.is_abandoned:
            return  # the call may still be going on, so the question waits for the lease to end
        due = unknown.still_unknown(lease.clock.now(), self._runner.policy.backoff_ms)
        await self._runner.repository.move(unknown, due, ENDLESS)

    async def _call(self, preloaded: bytes | None) -> None:
        lease = self.lease

        def require_fresh() -> None:
            if why := staleness(lease.record.envelope, lease.clock.now()):
                raise Refused(Reason.EXPIRED, why)

        async def mark(_: Repository, old: Delivery, lease_end: int) -> tuple[Delivery, Change]:
            return old.call_begun(lease_end), NO_CHANGE

        async def begin() -> None:
            # Durable before the call, so that a crash up to here is known to have sent nothing.
            await lease.advance(mark)
            require_fresh()
            self._runner.repository.metrics.count(Count.STARTED, self._runner.name)

        value = await self._runner.shim.sent_state(lease.record.envelope, preloaded)
        require_fresh()
        self._work.start_timer(self._runner.policy.timeout_ms)
        current_sink.set(lease.record.envelope)
        told, has_returned = _told(lease.record, lease.record.attempts + 1), asyncio.Event()
        try:
            await self._runner.send.call(value, told, begin, has_returned.set)
        except Exception as error:
            if not has_returned.is_set():
                raise
            log.warning(
                "%s: a resource failed after the delivery, or a middleware did: %s",
                self._runner.name,
                locate(error),
            )

    def _outcome(self, delivery: Delivery, ended: Exit) -> Outcome:
        if ended.stop is Stop.TIMEOUT:
            log.warning(
                "%s: the call for %s failed: a timeout", self._runner.name, delivery.envelope.id
            )
        if ended.stop:
            return Outcome(ended.stop.how)
        if not (error := ended.error):
            self._runner.repository.metrics.count(Count.COMPLETED, self._runner.name)
            return Outcome(How.RETURNED)
        if not delivery.calling and (
            lack := self._runner.shim.lacking_key(delivery.envelope, error)
        ):
            return lack
        if isinstance(error, LockTimeout) and not delivery.calling:
            return Outcome(How.OUTAGE)
        if not isinstance(error, Refused | Reject | RetryAfter):
            cause = locate(error)
            log.warning(
                "%s: the call for %s failed: %s", self._runner.name, delivery.envelope.id, cause
            )
        return outcome_of(error)

    async def _ask(self, reconcile: Function, preloaded: bytes | None) -> Any:
        delivery = self.lease.record
        value = await self._runner.shim.sent_state(delivery.envelope, preloaded)
        self._work.start_timer(self._runner.policy.timeout_ms)
        return await reconcile.call(value, _told(delivery, delivery.attempts))

    def _answer(self, delivery: Delivery, ended: Exit) -> Outcome:
        if isinstance(ended.value, bool):
            return Outcome(How.RETURNED if ended.value else How.NOT_DELIVERED)
        if ended.error or ended.value is not None:
            cause = locate(ended.error) if ended.error else "it must return True, False or None"
            log.warning(
                "%s: reconciling %s failed: %s", self._runner.name, delivery.envelope.id, cause
            )
        return Outcome(How.FAILED)


def _told(delivery: Delivery, attempt: int) -> SinkDelivery:
    envelope = delivery.envelope
    deadline = None if envelope.deadline is None else durations.to_datetime(envelope.deadline)
    headers = dict(envelope.headers)
    return SinkDelivery(envelope.id, envelope.key, attempt, deadline, headers, envelope.channel)
