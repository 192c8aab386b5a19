"""The transport port on RabbitMQ 3.10 and later: quorum queues, persistent and confirmed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from aiormq.exceptions import (
    ChannelAccessRefused,
    ChannelNotFoundEntity,
    ChannelPreconditionFailed,
    DeliveryError,
    PublishError,
)

from handoff_mq.brokers.amqp import Link, NoRoomForQueue, is_broken
from handoff_mq.brokers.amqp_queues import Queues, consume_queue
from handoff_mq.brokers.amqp_urls import parse_broker
from handoff_mq.brokers.port import Address, Message, Published, Receive
from handoff_mq.concurrency.clock import GRACE
from handoff_mq.errors import BrokerUnavailable

log = logging.getLogger("handoff_mq")

_NACK_PAUSES = (0.02, 0.05, 0.15)
_MOST_CONFIRM_TIMEOUTS = 2
_LONGEST_TTL_MS = 315_360_000_000
"""Ten years, which is the most that RabbitMQ accepts."""


class RabbitTransport:
    """Carries messages through the queues of one namespace, and declares them on first use.

    It publishes on one connection and consumes on another. A memory or disk alarm blocks any
    connection that publishes, and would otherwise block the acknowledgements too.
    """

    def __init__(self, broker: str, namespace: str, receive: Receive) -> None:
        self._queues = Queues(namespace)
        self._receive = receive
        urls = parse_broker(broker)
        self._outgoing, self._incoming = Link(urls, namespace), Link(urls, namespace)
        self._channel: AbstractChannel | None = None
        self._preparing = asyncio.Lock()
        self._may_publish = False
        self._checking = asyncio.Lock()
        self._declared: set[Address] = set()
        self._confirm_timeouts: Counter[Address] = Counter()

    async def ready(self) -> None:
        await self._check_not_blocked()
        if not self._may_publish:
            await self._check_may_publish()
            await self._check_not_blocked()

    async def _check_may_publish(self) -> None:
        """Raise if the user may not publish, so that the relay learns it before claiming anything.

        No queue has the trial message's routing key, so the broker drops it. An alarm holds back
        the confirm. That timeout is passed over here, because `ready` reports the alarm next.
        """
        async with self._checking, self._outgoing.briefly() as connection:
            exchange = (await self._publishing_channel(connection, ())).default_exchange
            nowhere = self._queues.name(Address("nowhere"))
            with suppress(TimeoutError):
                await exchange.publish(aio_pika.Message(b""), nowhere, mandatory=False, timeout=2)
                self._may_publish = True

    async def _check_not_blocked(self) -> None:
        """Raise `BrokerUnavailable` if an alarm keeps the broker from taking messages."""
        connection = await self._outgoing.connection()
        try:
            with self._outgoing.translated():
                async with asyncio.timeout(2):
                    if connection.transport is not None:
                        await connection.transport.connection.ready()
        except BrokerUnavailable as error:
            raise BrokerUnavailable("RabbitMQ is blocked by a memory or disk alarm") from error

    async def publish(self, messages: Sequence[Message]) -> list[Published]:
        try:
            async with self._outgoing.briefly() as connection:
                channel = await self._publishing_channel(connection, {m.to for m in messages})
                results = await asyncio.gather(
                    *(self._publish(channel, message) for message in messages),
                    return_exceptions=True,
                )
        except BrokerUnavailable as error:
            if isinstance(error, NoRoomForQueue) and len({m.to for m in messages}) > 1:
                return await self._publish_by_queue(messages)
            log.warning("%s", error)
            return [Published.FAILED] * len(messages)

        outcomes = []
        timed_out: set[Address] = set()
        failures: set[tuple[Address, str]] = set()
        for message, result in zip(messages, results, strict=True):
            if result is None:
                self._confirm_timeouts.pop(message.to, None)
                outcomes.append(Published.CONFIRMED)
            elif "PRECONDITION_FAILED" in str(result) and len(messages) > 1:
                # One message closed the channel, and the error does not say which.
                outcomes += await self.publish([message])
            else:
                outcomes.append(self._failure(message, result))
            if isinstance(result, TimeoutError):
                timed_out.add(message.to)
            if outcomes[-1] is Published.FAILED:
                failures.add((message.to, type(result).__name__))
        for address, cause in failures:
            log.warning("a publish to %s failed: %s", self._queues.name(address), cause)
        if timed_out:
            await self._after_confirm_timeouts(timed_out)
        return outcomes

    async def _publish_by_queue(self, messages: Sequence[Message]) -> list[Published]:
        """Keeps a queue that cannot be declared from holding up the messages for the others."""
        outcomes = {}
        for address in {message.to for message in messages}:
            outcomes[address] = iter(await self.publish([m for m in messages if m.to == address]))
        return [next(outcomes[message.to]) for message in messages]

    async def _after_confirm_timeouts(self, addresses: set[Address]) -> None:
        """Reconnect, and replace any empty queue whose confirms keep timing out.

        A quorum queue that was declared just before its node was killed can come back and never
        confirm anything. Replacing it is safe, because the outbox still has whatever the queue was
        given. An alarm also stops confirms, but it passes, so it is not counted against a queue.
        """
        try:
            await self._check_not_blocked()
            await self._outgoing.drop()
            self._confirm_timeouts.update(addresses)
            for address in addresses:
                is_stuck = self._confirm_timeouts[address] >= _MOST_CONFIRM_TIMEOUTS
                if is_stuck and not await self.depth(address):
                    name = self._queues.name(address)
                    log.warning("replacing %s, which is empty and confirms nothing", name)
                    await self.destroy([address])
                    del self._confirm_timeouts[address]
        except BrokerUnavailable as error:
            log.warning("%s", error)

    def _failure(self, message: Message, error: BaseException) -> Published:
        """The outcome of a publish that raised. A bug or a missing permission is raised again."""
        if not (is_broken(error) or isinstance(error, asyncio.CancelledError)):
            raise error
        if isinstance(error, ChannelAccessRefused):
            raise self._outgoing.translate(error)
        if "message size" in str(error):
            return Published.TOO_LARGE
        if isinstance(error, DeliveryError):
            self._declared.discard(message.to)  # Its queue may have been deleted.
        return Published.FAILED

    async def _publishing_channel(
        self, connection: AbstractConnection, addresses: Iterable[Address]
    ) -> AbstractChannel:
        async with self._preparing:
            channel = self._channel
            if channel is None or channel.is_closed:
                self._declared.clear()
                channel = self._channel = await connection.channel(on_return_raises=True)
            for address in addresses:
                if address not in self._declared:
                    await self._queues.declare(channel, address)
                    self._declared.add(address)
        return channel

    async def _publish(self, channel: AbstractChannel, message: Message) -> None:
        """Publish one message, and try again after a nack.

        RabbitMQ 3.10 nacks for a moment while another client's declaration is starting the queue.
        """
        for pause in _NACK_PAUSES:
            try:
                return await self._publish_once(channel, message)
            except PublishError:
                raise  # The broker returned the message, so the queue is gone.
            except DeliveryError:
                await asyncio.sleep(pause)
        await self._publish_once(channel, message)

    async def _publish_once(self, channel: AbstractChannel, message: Message) -> None:
        # The TTL gains half a millisecond below, because aio-pika rounds its seconds down.
        ttl = None if message.ttl_ms is None else min(max(message.ttl_ms, 1), _LONGEST_TTL_MS)
        await channel.default_exchange.publish(
            aio_pika.Message(
                message.body,
                headers=dict(message.headers or {}),
                content_type="application/cbor",
                delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
                message_id=message.id,
                expiration=None if ttl is None else (ttl + 0.5) / 1000,
            ),
            routing_key=self._queues.name(message.to),
            mandatory=True,
            timeout=GRACE,
        )

    async def broadcast(self, body: bytes) -> None:
        await self._check_not_blocked()
        async with self._outgoing.briefly() as connection, connection.channel() as channel:
            message = aio_pika.Message(body, content_type="application/cbor", expiration=10)
            await (await self._queues.declare_fanout(channel)).publish(message, "", mandatory=False)

    async def consume(self, address: Address, started: Callable[[], None]) -> None:
        await consume_queue(self._incoming, self._queues, address, self._receive, started)

    async def depth(self, address: Address) -> int:
        async with self._incoming.briefly() as connection, connection.channel() as channel:
            queue = await self._queues.declare(channel, address)
            return queue.declaration_result.message_count or 0

    async def inspect(self, addresses: Sequence[Address]) -> list[str]:
        await self._check_permissions()
        faults = []
        for address in addresses:
            async with self._incoming.briefly() as connection:
                channel = await connection.channel()
                try:
                    await channel.declare_queue(self._queues.name(address), passive=True)
                    await self._queues.declare(channel, address)
                    await channel.close()
                except ChannelNotFoundEntity:
                    continue  # The queue will be declared on first use.
                except ChannelPreconditionFailed as error:
                    faults.append(str(error).removeprefix("PRECONDITION_FAILED - "))
        return list(dict.fromkeys(faults))

    async def _check_permissions(self) -> None:
        """Declare, write and read a private queue, since a real one may hold real messages."""
        async with self._incoming.briefly() as connection, connection.channel() as channel:
            queue = await self._queues.declare_private(channel, "channel")
            await channel.default_exchange.publish(aio_pika.Message(b""), queue.name)
            await queue.get(no_ack=True, fail=False)
            await queue.delete(if_unused=False, if_empty=False)

    async def destroy(self, addresses: Sequence[Address]) -> None:
        async with self._incoming.briefly() as connection, connection.channel() as channel:
            for address in addresses:
                await channel.queue_delete(self._queues.name(address))

    async def close(self) -> None:
        await asyncio.gather(self._outgoing.drop(), self._incoming.drop())
