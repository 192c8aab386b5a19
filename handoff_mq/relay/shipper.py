"""Claims due deliveries, publishes their envelopes, and records the confirms.

Decides which envelopes share a broker message.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from handoff_mq.brokers.port import Address, Message, Outcome, Transport
from handoff_mq.concurrency.retries import ENDLESS, NONE
from handoff_mq.concurrency.tasks import race, uninterrupted
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.names import new_id, printable
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Record
from handoff_mq.records.status import DeliveryStatus, Reason
from handoff_mq.records.wire import encode_message
from handoff_mq.relay.confirms import Confirms
from handoff_mq.remote.exports import Exporter
from handoff_mq.settings import EMBEDDED, Settings
from handoff_mq.store.repository import Claim, Repository
from handoff_mq.store.watcher import Watcher
from handoff_mq.telemetry.metrics import Count
from handoff_mq.telemetry.tracing import NOT_CONFIRMED, Tracer

_DEADLINE_SPREAD_MS = 1000


class Pack(NamedTuple):
    """A broker message, and the deliveries whose envelopes it carries."""

    deliveries: list[Delivery]
    message: Message


def packs(deliveries: Sequence[Delivery], now: int, most: int, max_bytes: int) -> Iterator[Pack]:
    """One channel to a message, deadlines close together, and well under `max_bytes`."""
    group: list[Delivery] = []
    encoded: list[bytes] = []
    room = places = last_expiry = 0
    for channel, expiry, _, place in sorted(
        [
            (d.envelope.channel, d.envelope.expires_at or 0, d.envelope.sent_at, at)
            for at, d in enumerate(deliveries)
        ]
    ):
        delivery = deliveries[place]
        data = delivery.envelope.encode()
        room, places = room - len(data), places - 1
        if room < 0 or places < 0 or expiry > last_expiry or channel != group[0].envelope.channel:
            if group:
                yield _pack(group, encoded, now)
            group, encoded = [], []
            room, places, last_expiry = (
                max_bytes // 2 - len(data),
                most - 1,
                expiry + _DEADLINE_SPREAD_MS,
            )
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


_PER_QUEUE = 512
_RETRY_MS = 500

Moves = list[tuple[Record, Record]]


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
        """A claim that the store loses in a crash only has its envelopes published again.

        So it need not wait for the disk, unless it is the only sign that they may have reached
        another store.
        """
        if self._is_embedded and (unclaimed := await self._read(queues)) is not None:
            return unclaimed
        claims = [Claim(q, q.at(DeliveryStatus.SENDING), _PER_QUEUE) for q in queues]
        lease_ms, durable = self._settings.lease_ms, bool(self._settings.transit)
        claimed = await self._repository.claim(claims, lease_ms, durable=durable)
        return cast(list[Delivery], claimed)

    async def _read(self, queues: list[Queue]) -> list[Delivery] | None:
        """With no broker, the write that accepts a delivery can stand in for its claim.

        None if one is still here from the last time. A claim then sets it aside for a while.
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
                error = NOT_CONFIRMED if outcome in (Outcome.FAILED, Outcome.TOO_LARGE) else ""
                self._repository.metrics.count(Count.PUBLISHED, message.to.name, len(shared), error)
                if error:
                    failed.update(delivery.envelope.id for delivery in shared)
        moves: Moves = []
        for (shared, message), outcome in zip(batch, outcomes, strict=True):
            now = clock.now()
            if outcome is Outcome.CONFIRMED:
                await self.confirms.add(shared, message.id)
            elif outcome is Outcome.FAILED:
                moves += [(d, d.exported().postponed(now, _RETRY_MS)) for d in shared]
            elif outcome is Outcome.TOO_LARGE and len(shared) > 1:
                moves += await self._publish(shared, most=1)
            elif outcome is Outcome.TOO_LARGE:
                detail = f"the broker refused a message of {len(message.body):,} bytes"
                moves.append((shared[0], shared[0].dead(now, Reason.OVERSIZE, detail)))
        return moves
