"""The two writes that put deliveries in the outbox: a send, and a completion with its sends."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import aside
from handoff_mq.concurrency.retries import HANDLER, NONE
from handoff_mq.concurrency.threads import Caller
from handoff_mq.errors import KeyConflict
from handoff_mq.ordering import lines
from handoff_mq.ordering.ordered import OrderedChannels
from handoff_mq.outbox import transactions
from handoff_mq.outbox.access import Access, Direct, Insert, OwnStore, merged
from handoff_mq.outbox.audience import Audience
from handoff_mq.outbox.outgoing import Options, Outgoing, with_options
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.sharing import Sharing
from handoff_mq.payloads import keyring
from handoff_mq.payloads.packed import Packed, Role
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import change, put
from handoff_mq.records.rows import Change, Parts
from handoff_mq.records.status import Refused
from handoff_mq.records.subjects import Holding, other_owner
from handoff_mq.settings import Settings
from handoff_mq.state.schema import Encoded, Schema
from handoff_mq.store.counters import Counters
from handoff_mq.store.repository import CurrentRepository
from handoff_mq.telemetry.metrics import Count
from handoff_mq.telemetry.tracing import Tracer
from handoff_mq.waits.rules.cancelling import is_placeholder

log = logging.getLogger("handoff_mq")


class Completing(NamedTuple):
    """An execution that is about to complete, with the parts of its result and its sends."""

    running: Execution
    completed: Execution
    parts: Parts
    sends: Sequence[Outgoing]


@dataclass(eq=False)
class Outbox:
    """Writes each send once for its key, by our own connections or in a caller's transaction."""

    _settings: Settings
    _repository: CurrentRepository
    payloads: Payloads
    _counters: Counters
    tracer: Tracer

    def __post_init__(self) -> None:
        self._metrics = self._counters.metrics
        self.audience = Audience(self._settings, self._repository)
        self.ordered = OrderedChannels(self._repository)
        self.sharing = Sharing(self._settings, self._repository, self.payloads)
        self.sent_ids: list[str] | None = None
        """A `Sandbox` learns from it the order of the sends within one millisecond."""

    async def join(self, tx: object, caller: Caller) -> Access:
        own = OwnStore(self._settings, self._repository(), self.payloads.cipher)
        return await transactions.join(own, tx, caller)

    @property
    def is_on_sqlite(self) -> bool:
        return self._settings.store_kind == "sqlite"

    def serves(self, route: Route) -> bool:
        """Whether the route was declared on this store, so that one write can hold its sends."""
        return self.has_settings(route.settings())

    def has_settings(self, theirs: Settings) -> bool:
        """Whether they name the same store and namespace."""
        return (self._settings.store, self._settings.namespace) == (theirs.store, theirs.namespace)

    def prepare(
        self, route: Route, envelope: Envelope, packed: Packed, options: Options
    ) -> Outgoing:
        outgoing, size = with_options(self._settings, route, envelope, packed, options)
        self._metrics.check_headroom(route.name, "envelope", size, self._settings.max_message_bytes)
        self._counters.declare(route.name, "sender", route.min_consumers)
        return outgoing

    def inserts(self, sends: Iterable[Outgoing], now: int) -> list[Insert]:
        """The writes of sends that commit with something else."""
        signer = self.payloads.signer
        return [Insert.of(send, send.delivery(now, self._settings, signer)) for send in sends]

    async def send(
        self, access: Access, outgoing: Outgoing, encoded: Encoded, schema: Schema
    ) -> None:
        envelope = outgoing.envelope
        await keyring.require(access.rows, self.payloads)
        delivery = outgoing.delivery(envelope.sent_at, self._settings, self.payloads.signer)
        while not await access.write(None, [Insert(outgoing, delivery, outgoing.change(delivery))]):
            [records] = await access.read([envelope.id])
            if records.delivery is not None:  # else it was pruned just now, and the key is free
                return await self._send_again(access, outgoing, encoded, schema, records.delivery)
        await self.count_sent(access, [delivery])

    async def _send_again(
        self, access: Access, outgoing: Outgoing, encoded: Encoded, schema: Schema, first: Delivery
    ) -> None:
        envelope = outgoing.envelope
        await keyring.require(access.rows, self.payloads, first.envelope.key_id)
        difference = outgoing.difference(first.envelope)
        is_older = 0 < first.envelope.checkpoint.version < schema.version
        if is_older:
            difference = await self._difference_from_older(access, outgoing, schema, encoded, first)
        if difference and not (outgoing.keep_first or is_placeholder(first)):
            raise KeyConflict(envelope.channel, envelope.key, difference)
        subject, parent = first.envelope.subject, envelope.parent
        if subject and parent and parent != first.envelope.parent:
            listed = self.list_holder(
                Holding(subject, parent, envelope.id, envelope.channel).parts()
            )
            if type(access) is Direct:
                await asyncio.wrap_future(listed)
        if difference or is_older:
            return  # these bytes cannot mend it
        try:
            await self.payloads.fetch(
                access.load, first.envelope, Role.SENT, first.envelope.checkpoint
            )
        except Refused as damage:
            log.warning("%s: rewriting the state of %s: %s", envelope.channel, envelope.id, damage)
            parts = await self.payloads.mend(access.load, first.envelope, encoded)
            if not await access.write(Change([put(first, first)], parts)):
                await self.send(access, outgoing, encoded, schema)

    async def _difference_from_older(
        self, access: Access, outgoing: Outgoing, schema: Schema, encoded: Encoded, first: Delivery
    ) -> str:
        """A state of an older version is the same if it is migrated to this one."""
        old, payloads = first.envelope, self.payloads
        try:
            state = await payloads.read(access.load, old, Role.SENT, old.checkpoint, schema)
        except Refused:
            return outgoing.difference(old)
        if (await payloads.encode(old.channel, schema, state)).data != encoded.data:
            return "state"
        return other_owner(payloads.cipher, outgoing.envelope, old)

    def list_holder(self, holdings: Parts) -> Future[bool]:
        """Begins the write by which an erase finds a handoff that has another subject's data.

        It is made on the background loop, as its caller may hold a SQLite file's only write lock.
        """

        async def write() -> bool:
            return await self._repository().write(Change((), holdings), HANDLER)

        return aside().run(bridge.submit, write())

    async def complete_together(self, batch: Sequence[Completing]) -> list[bool]:
        """One try for them all. Take one that did not apply to `complete`, which finds out why."""
        repository, signer = self._repository(), self.payloads.signer
        changes = [change(one.running, one.completed, one.parts) for one in batch]
        sent: dict[int, list[Delivery]] = {}
        ordered: dict[int, Execution] = {}
        for at, one in enumerate(batch):
            if one.completed.envelope.order:
                ordered[at] = one.completed
            if sends := one.sends:
                sent[at] = [s.delivery(one.completed.due_at, self._settings, signer) for s in sends]
                changes[at] = merged(changes[at], list(map(Insert.of, sends, sent[at])))
        if ordered:
            async with repository.moving_lines:
                await lines.move_on(repository, changes, ordered)
                applied = await repository.write_together(changes)
        else:
            applied = await repository.write_together(changes)
        deliveries = [delivery for at in sent if applied[at] for delivery in sent[at]]
        await self.count_sent(Direct(repository, NONE), deliveries)
        return applied

    async def complete(self, access: Access, completing: Completing) -> list[Outgoing] | None:
        """Commit a completion and its sends together. None if the lease was lost.

        The work is done by now, so a send whose key is taken must not undo it. Such a send
        becomes a dead letter, and is returned.
        """
        running, completed, parts, sends = completing
        now = completed.due_at
        planned = [
            (send, send.delivery(now, self._settings, self.payloads.signer)) for send in sends
        ]
        refused: list[Outgoing] = []
        while True:
            inserts = [Insert.of(send, delivery) for send, delivery in planned]
            if await access.write(change(running, completed, parts), inserts):
                await self.count_sent(access, [delivery for _, delivery in planned])
                return refused
            own, *others = await access.read(
                [running.envelope.id, *(d.envelope.id for _, d in planned)]
            )
            current = getattr(own, running.kind)
            if current is None or current.token != running.token:
                return None
            tried, planned = planned, []
            for (send, delivery), records in zip(tried, others, strict=True):
                if records.delivery is None:
                    planned.append((send, delivery))
                elif not delivery.is_quarantined and (why := send.conflict_with(records.delivery)):
                    refused.append(send)
                    planned.append((send, send.conflict(now, why)))

    async def count_sent(self, access: Access, deliveries: Sequence[Delivery]) -> None:
        metrics = self._metrics
        if self.sent_ids is not None:
            self.sent_ids += [delivery.envelope.id for delivery in deliveries]
        for delivery in deliveries:
            envelope = delivery.envelope
            if delivery.reason:
                metrics.written(delivery)
            if delivery.is_quarantined:
                continue
            metrics.count(Count.SENT, envelope.channel)
            if envelope.deadline:
                metrics.ttl_in_use(envelope)
            if delivery.sink or delivery.due_at > envelope.sent_at:
                continue
            if ticks() > self.audience.next_look:
                await self.audience.look(in_transaction=type(access) is not Direct)
            consumed = self.audience.consumed
            if consumed is not None and envelope.channel not in consumed:
                metrics.count(Count.COLD_START, envelope.channel)
