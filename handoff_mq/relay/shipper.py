"""Claims due deliveries, publishes their envelopes, and records the broker's confirms.

A pack is one broker message, which carries the envelopes of several deliveries.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from handoff_mq.brokers.port import Address, Message, Published, Transport
from handoff_mq.concurrency.clock import BEAT
from handoff_mq.concurrency.retries import ENDLESS, NONE
from handoff_mq.concurrency.tasks import race, uninterrupted, wait_for
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.names import new_id, printable
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record
from handoff_mq.records.status import DeliveryStatus, Reason
from handoff_mq.records.wire import encode_message
from handoff_mq.remote.exports import Exporter
from handoff_mq.settings import EMBEDDED, Settings
from handoff_mq.store.repository import Claim, Repository
from handoff_mq.store.watcher import Watcher
from handoff_mq.telemetry.metrics import Count
from handoff_mq.telemetry.tracing import NOT_CONFIRMED, Tracer

_PER_QUEUE = 512
_DEADLINE_SPREAD_MS = 1000
"""How far apart the deadlines in one message may be. Its TTL is that of the latest."""
_CONFIRM_DELAY_SECONDS = 0.1
_MOST_CONFIRMS = 2000

Moves = list[tuple[Record, Record]]


class Pack(NamedTuple):
    """A broker message, and the deliveries whose envelopes it carries."""

    deliveries: list[Delivery]
    message: Message


def packs(deliveries: Sequence[Delivery], now: int, most: int, max_bytes: int) -> Iterator[Pack]:
    """Group deliveries into messages of at most `most` envelopes, and half of `max_bytes`.

    The envelopes of a message are for one channel, and their deadlines are close together.
    """
    group: list[Delivery] = []
    encoded: list[bytes] = []
    room = last_expiry = 0
    for channel, expiry, _, index in sorted(
        [
            (d.envelope.channel, d.envelope.expires_at or 0, d.envelope.sent_at, index)
            for index, d in enumerate(deliveries)
        ]
    ):
        delivery = deliveries[index]
        data = delivery.envelope.encode()
        room -= len(data)
        is_full = room < 0 or len(group) >= most
        if is_full or expiry > last_expiry or channel != group[0].envelope.channel:
            if group:
                yield _pack(group, encoded, now)
            group, encoded = [], []
            room, last_expiry = max_bytes // 2 - len(data), expiry + _DEADLINE_SPREAD_MS
        group.append(delivery)
        encoded.append(data)
    if group:
        yield _pack(group, encoded, now)


def _pack(group: list[Delivery], encoded: list[bytes], now: int) -> Pack:
    last = group[-1].envelope
    # Past its deadline, an envelope is sent only to learn whether an earlier copy arrived.
    ttl_ms = None if last.expires_at is None or last.is_expired(now) else last.expires_at - now
    headers = None
    if len(group) == 1:
        headers = {"handoff-id": last.id, "idempotency-key": printable(last.key, len(last.key))}
    message = Message(
        Address.channel(last.channel), new_id(), encode_message(encoded), ttl_ms, headers
    )
    return Pack(group, message)


class _Confirm(NamedTuple):
    """The broker confirmed a message at this time. Its deliveries are all in one queue."""

    deliveries: list[Delivery]
    message_id: str
    at: int


class Confirms:
    """Marks deliveries as `sent`, a moment after the broker has confirmed them.

    By then a receiver that keeps up has accepted most of them, and they need no write at all. If
    the relay dies first, the deliveries are only published again.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._waiting: list[_Confirm] = []
        self._count = 0
        self._has_some = asyncio.Event()

    async def add(self, deliveries: list[Delivery], message_id: str) -> None:
        self._waiting.append(_Confirm(deliveries, message_id, self._repository.clock.now()))
        self._count += len(deliveries)
        self._has_some.set()
        if self._count > _MOST_CONFIRMS:
            await self.record()

    async def run(self) -> None:
        try:
            while True:
                await wait_for(self._has_some, None)
                await asyncio.sleep(_CONFIRM_DELAY_SECONDS)
                await uninterrupted(self.record())
        except asyncio.CancelledError:
            await asyncio.wait([asyncio.ensure_future(self.record())], timeout=BEAT)
            raise

    async def record(self) -> None:
        """Mark the confirmed deliveries that are still `sending`.

        If the receiver accepts one between our read and our write, our write fails, as it should.
        """
        by_queue, repository = defaultdict(list), self._repository
        for confirm in self._waiting:
            by_queue[confirm.deliveries[0].queue].append(confirm)
        self._waiting, self._count = [], 0
        for queue, confirms in by_queue.items():
            rows = await repository.oldest(queue, 2 * _MOST_CONFIRMS, LAST_MOMENT, ENDLESS)
            left, is_partial = {row.id for row in rows}, len(rows) == 2 * _MOST_CONFIRMS
            moves: Moves = [
                (delivery, delivery.exported().sent(at, message_id))
                for deliveries, message_id, at in confirms
                for delivery in deliveries
                if delivery.envelope.id in left or is_partial
            ]
            await repository.move_all(moves, ENDLESS)


@dataclass(eq=False)
class Shipper:
    """The relay's main job. A delivery that it drops is taken back when its lease runs out."""

    _repository: Repository
    _settings: Settings
    _watcher: Watcher
    _transport: Transport
    _exporter: Exporter
    _tracer: Tracer

    def __post_init__(self) -> None:
        self.confirms = Confirms(self._repository)
        self._view = self._watcher.view(lambda queue: queue.is_relayed(DeliveryStatus.PENDING))
        self._is_embedded = self._settings.broker == EMBEDDED and not self._settings.transit
        self._last_read: set[tuple[str, int]] = set()

    async def run(self) -> None:
        await self._transport.ready()  # a wrong address should show now, not with the first send
        await race(self._keep_shipping(), self.confirms.run())

    async def _keep_shipping(self) -> None:
        while True:
            queues = await self._view.take_due(most=8)
            # Claiming during an outage would only churn the store.
            await self._transport.ready()
            await uninterrupted(self._ship(queues))

    async def _ship(self, queues: list[Queue]) -> None:
        repository, settings = self._repository, self._settings
        claimed = await self._take(queues)
        now = repository.clock.now()
        counts = Counter([delivery.envelope.channel for delivery in claimed])
        for queue in queues:
            if counts[queue.channel] == _PER_QUEUE:
                self._view.offer(queue, now)
        late = {d.envelope.id: d for d in claimed if not d.exports and d.envelope.is_expired(now)}
        await repository.move_all([(d, d.expired(now)) for d in late.values()], ENDLESS)
        fresh = [delivery for delivery in claimed if delivery.envelope.id not in late]
        async for ready in self._exporter.prepare(fresh):
            await repository.move_all(await self._publish(ready, settings.pack), ENDLESS)

    async def _take(self, queues: list[Queue]) -> list[Delivery]:
        """Claim the due deliveries of these queues.

        If the store loses the claim in a crash, the envelopes are only published again. So it need
        not wait for the disk, unless it is the only sign that they may have reached another store.
        """
        if self._is_embedded and (unclaimed := await self._read(queues)) is not None:
            return unclaimed
        claims = [Claim(q, q.at(DeliveryStatus.SENDING), _PER_QUEUE) for q in queues]
        lease_ms, durable = self._settings.lease_ms, bool(self._settings.transit)
        claimed = await self._repository.claim(claims, lease_ms, durable=durable)
        return cast(list[Delivery], claimed)

    async def _read(self, queues: list[Queue]) -> list[Delivery] | None:
        """Read the due deliveries without claiming them, which is enough when there is no broker.

        The write that accepts a delivery then stands in for its claim. Returns None if one is left
        from the last read, so that the caller claims it, and does not spin on it.
        """
        now, rows = await self._repository.now(NONE), []
        for queue in queues:
            rows += await self._repository.oldest(queue, _PER_QUEUE, now, NONE)
        before, self._last_read = self._last_read, {(row.id, row.token) for row in rows}
        if not before.isdisjoint(self._last_read):
            return None
        return cast(list[Delivery], await self._repository.decode(rows))

    async def _publish(self, deliveries: list[Delivery], most: int) -> Moves:
        clock, limit = self._repository.clock, self._settings.max_message_bytes
        batch = list(packs(deliveries, clock.now(), most, limit))
        if not batch:
            return []
        with self._tracer.send([delivery.envelope for delivery in deliveries]) as failed:
            outcomes = await self._transport.publish([pack.message for pack in batch])
            for (shared, message), outcome in zip(batch, outcomes, strict=True):
                error = NOT_CONFIRMED if outcome in (Published.FAILED, Published.TOO_LARGE) else ""
                self._repository.metrics.count(Count.PUBLISHED, message.to.name, len(shared), error)
                if error:
                    failed.update(delivery.envelope.id for delivery in shared)
        moves: Moves = []
        for (shared, message), outcome in zip(batch, outcomes, strict=True):
            now = clock.now()
            if outcome is Published.CONFIRMED:
                await self.confirms.add(shared, message.id)
            elif outcome is Published.FAILED:
                moves += [(d, d.exported().postponed(now, int(1000 * BEAT))) for d in shared]
            elif outcome is Published.TOO_LARGE and len(shared) > 1:
                moves += await self._publish(shared, most=1)
            elif outcome is Published.TOO_LARGE:
                detail = f"the broker refused a message of {len(message.body):,} bytes"
                moves.append((shared[0], shared[0].dead(now, Reason.OVERSIZE, detail)))
        return moves
