"""The handle to one handoff."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import POLL, ticks
from handoff_mq.concurrency.retries import BRIEF, HANDLER, RetryBudget
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.concurrency.threads import INLINE, Caller, offload
from handoff_mq.context.attempt import current_attempt, current_parent
from handoff_mq.engine import Engine
from handoff_mq.errors import HandoffFailed, UnknownHandoff
from handoff_mq.following import Event, follow, parse_cursor
from handoff_mq.ordering.rules.order import require_no_deadlock
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.transactions import holds_locks
from handoff_mq.records.durations import Duration, to_ms
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.names import derive_id
from handoff_mq.records.records import Record, Records, has_succeeded
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Place, Reason, Refused
from handoff_mq.state.allowlist import Custom
from handoff_mq.steps.results import read_result
from handoff_mq.store.expiry import read_settled
from handoff_mq.store.lookout import Watch
from handoff_mq.store.patience import Patience
from handoff_mq.waits.lending import Lender, Wait, current_slot
from handoff_mq.waits.open_waits import OpenWait, open_waits, require_fit
from handoff_mq.waits.steering import Steering

R = TypeVar("R")

_LONGEST_WATCH_SECONDS = 60
"""`result` reads the handoff at least this often, which also keeps our reading of the store's
clock fresh. The deadline is judged by that."""


@dataclass(frozen=True, slots=True)
class Status:
    """Where each of a handoff's records stands. None where there is no such record."""

    publisher: ExecutionStatus | None
    delivery: DeliveryStatus | None
    execution: ExecutionStatus | None
    reason: Reason | None
    """Why it is, or was discarded as, a dead letter; or `cancelled`."""
    attempts: int
    """Of the handler or the sink. A call that ended in a suspension does not count."""


class Handoff(Generic[R]):
    """Get one from `send`, or from `handoff(key)`. It has the handoff's `id` and its `key`."""

    __slots__ = ("_engine", "_route", "_slot", "id", "key")

    def __init__(self, engine: Engine, route: Route, key: str) -> None:
        self._engine = engine
        self._route = route
        self._slot = current_slot.get()
        self.id = derive_id(route.name, key)
        self.key = key

    def __repr__(self) -> str:
        return f"<Handoff {self._route.name} {self.key!r} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handoff) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def status(self) -> Status:
        """Where it stands now. A key that nothing was sent under has None in each place."""
        publisher, delivery, consumer = records = await self._read(BRIEF)
        worked = delivery if delivery and delivery.sink else consumer
        return Status(
            publisher.status if publisher else None,
            delivery.status if delivery else None,
            consumer.status if consumer else None,
            records.decisive.reason if records.decisive else None,
            worked.attempts if worked else 0,
        )

    def status_sync(self) -> Status:
        return bridge.blocking(lambda _: self.status())

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the handler's value. Raises `HandoffFailed` or `TimeoutError`.

        A handler or sink that waits here lends its slot to other work.
        """
        return await self._result(timeout, current_slot.get())

    def result_sync(self, timeout: Duration | None = None) -> R:
        # A thread of a handler's own pool has no context, so it lends the slot that sent this.
        slot = current_slot.get() or self._slot
        return bridge.blocking(lambda _: self._result(timeout, slot))

    async def _result(self, timeout: Duration | None, slot: Lender | None) -> R:
        give_up = float("inf") if timeout is None else ticks() + to_ms(timeout, "timeout")
        pauses = poll_pauses(POLL)
        async with Wait(slot, give_up, result_of=self.id) as wait:
            while True:
                seconds_left = max(give_up - ticks(), 0) / 1000
                record = (await self._read(RetryBudget(seconds_left, seconds_left))).decisive
                if record and record.status in ("dead", "discarded", "cancelled"):
                    headline = record.detail.partition("\n")[0]
                    raise HandoffFailed(record.reason or record.status, headline)
                if record and has_succeeded(record):
                    load, payloads = self._engine.repository().load, self._engine.payloads
                    return cast(R, await read_result(load, payloads, self._route, record))
                if not seconds_left:
                    stands = record and f"its {record.kind} is {record.status}"
                    stands = stands or "it is not in the store"
                    raise TimeoutError(f"no result yet for {self!r}: {stands}")
                if record and record.place is Place.FOLLOWING and (own := current_parent()):
                    require_no_deadlock(own, record.envelope)
                wait.lend(record)
                if (pause := next(pauses)) < POLL:
                    await asyncio.sleep(min(pause, seconds_left))
                else:
                    await self._until_news(record, slot, min(seconds_left, _LONGEST_WATCH_SECONDS))

    async def _until_news(self, record: Record | None, slot: Lender | None, seconds: float) -> None:
        repository = self._engine.repository()
        clock, expires_at = repository.clock, record.envelope.expires_at if record else None
        if record and not record.expires_at and (expires_at or 0) <= clock.now():
            expires_at = None  # it has passed, and ends nothing while the record is as it is

        def is_over() -> bool:
            has_expired = expires_at is not None and clock.now() >= expires_at
            return has_expired or (slot is not None and slot.has_stepped_aside)

        await repository.until_changed(Watch(self.id, record, is_over), seconds)

    async def _read(self, budget: RetryBudget) -> Records:
        repository = self._engine.repository()
        async with Patience(repository, reads=True, seconds=budget.outage):
            return await read_settled(repository, self.id, budget)

    def events(self, after: int | str | None = None) -> AsyncIterator[Event]:
        """What its handler emits, from the start or past a cursor, and then how it ended."""
        schema = self._route.signal_type(None).schema
        return follow(self._engine, schema, self.id, parse_cursor(after))

    def events_sync(self, after: int | str | None = None) -> Iterator[Event]:
        events = self.events(after)
        return iter(lambda: bridge.blocking(lambda _: anext(events, None)), None)

    async def signal(
        self, name: str, value: Any = None, *, early: bool = False, tx: object = None
    ) -> bool:
        """Give `value` to the handler's `ctx.wait(name)`. It is kept if it comes before the wait.

        False if another signal or the timeout came first, or the handoff has ended. Raises
        `SchemaError` if the wait is open and the value does not fit it, and `UnknownHandoff` if
        nothing has been sent under the key, unless `early`.
        """
        route = self._route
        data = (await self._engine.payloads.encode(route.name, route.schema_for(value), value)).data
        return await self._signal(name, data, type(value), early, tx, INLINE)

    def signal_sync(
        self, name: str, value: Any = None, *, early: bool = False, tx: object = None
    ) -> bool:
        route = self._route
        data = self._engine.payloads.encode_here(route.name, route.schema_for(value), value).data
        return bridge.blocking(
            lambda here: self._signal(name, data, type(value), early, tx, here),
            holds_locks=holds_locks(tx),
        )

    async def cancel(
        self, reason: str = "", *, chain: bool = False, early: bool = False, tx: object = None
    ) -> bool:
        """Stop it for good, with the children that it asked. False if it had ended.

        `chain` stops all its descendants, even if it has ended itself. Raises `UnknownHandoff` if
        nothing has been sent under the key, unless `early`.
        """
        return await self._cancel(reason, chain, early, tx, INLINE)

    def cancel_sync(
        self, reason: str = "", *, chain: bool = False, early: bool = False, tx: object = None
    ) -> bool:
        return bridge.blocking(
            lambda caller: self._cancel(reason, chain, early, tx, caller),
            holds_locks=holds_locks(tx),
        )

    async def waits(self) -> list[OpenWait]:
        """What its handler is waiting for now."""
        engine, schema = self._engine, self._route.signal_type(None).schema
        return await open_waits(
            engine.repository(), engine.payloads, await self._read(BRIEF), schema
        )

    def waits_sync(self) -> list[OpenWait]:
        return bridge.blocking(lambda _: self.waits())

    async def _signal(
        self, name: str, data: bytes, cls: type, early: bool, tx: object, caller: Caller
    ) -> bool:
        route = self._route

        async def vet(records: Records) -> None:
            if not (records.decisive or early):
                raise UnknownHandoff(route.name, self.key)
            with suppress(Refused):  # a damaged prompt leaves the check to the worker
                if (prompt := await steering.prompt(records, name)).type_name:
                    await offload(lambda: require_fit(name, prompt, data, cls, route.signal_type))

        async with self._patience(tx, len(data)):
            steering = await self._steering(tx, caller)
            early = early or self._is_about_to_be_sent(steering)
            return (await steering.signal(self.id, name, data, vet=vet)).has_won

    async def _cancel(
        self, reason: str, chain: bool, early: bool, tx: object, caller: Caller
    ) -> bool:
        address = Envelope(self.id, self._route.name, self.key, NO_STATE, 0)
        async with self._patience(tx):
            steering = await self._steering(tx, caller)
            early = early or self._is_about_to_be_sent(steering)
            return await steering.cancel(address, reason, chain=bool(chain), early=early)

    def _patience(self, tx: object, size: int = 0) -> AbstractAsyncContextManager[None]:
        """Limit how long a signal or a cancel waits for the store.

        There is no limit in a handler, which waits out any outage, or on a caller's SQL connection,
        which is not ours to interrupt.
        """
        engine = self._engine
        if current_attempt.get() or (tx is not None and engine.settings.store_kind != "redis"):
            return nullcontext()
        return Patience(engine.repository(), size, reads=True)

    def _is_about_to_be_sent(self, steering: Steering) -> bool:
        """Whether the caller has staged its send, or has queued it in the same transaction."""
        attempt = current_attempt.get()
        is_staged = attempt and attempt.has_progress and self.id in attempt.progress.staging
        return is_staged or steering.is_sending(self.id)

    async def _steering(self, tx: object, caller: Caller) -> Steering:
        engine = self._engine
        access: Access = Direct(engine.repository(), HANDLER if current_attempt.get() else BRIEF)
        if tx is not None:
            access = await engine.outbox.join(tx, caller)
        return Steering(access, engine.repository(), engine.payloads, engine.settings)


def stored_form(engine: Engine) -> Custom:
    """How a handle is kept in a state or a step's value: as its channel and its key."""

    def decode(channel_and_key: list[str]) -> Handoff[Any]:
        channel, key = channel_and_key
        return Handoff(engine, engine.registry.routes[channel], key)

    return Custom(lambda handoff: [handoff._route.name, handoff.key], decode)
