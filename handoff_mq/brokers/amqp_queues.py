"""Names, declares and consumes a namespace's queues on RabbitMQ."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from aio_pika.abc import AbstractChannel, AbstractExchange, AbstractIncomingMessage, AbstractQueue

from handoff_mq.brokers.amqp import CLOSE_SECONDS, Link
from handoff_mq.brokers.port import DEAD, EVERYONE, Address, Receive
from handoff_mq.errors import BrokerUnavailable
from handoff_mq.records.names import new_token

log = logging.getLogger("handoff_mq")

_PREFETCH = 32
_DELIVERY_LIMIT = 1_000_000
"""Stands for no limit. RabbitMQ 4 gives up after 20 in_hand by default, and the -1 that turns
that off makes RabbitMQ 3.10 give up at once."""


class Queues:
    """Names and declares queues, so that a publisher and a consumer declare each one alike."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def name(self, address: Address) -> str:
        return ".".join(part for part in (self._namespace, address.group, address.name) if part)

    async def declare(self, channel: AbstractChannel, address: Address) -> AbstractQueue:
        """Declare a quorum queue, or for `EVERYONE` a private queue that gets each broadcast.

        Dead-lettering is left at most once, because the outbox makes up for a lost dead letter. On
        RabbitMQ 4.2, deleting a queue that dead-letters at least once can take down every other
        such queue until the broker restarts.
        """
        if address == EVERYONE:
            own = await self.declare_private(channel, EVERYONE.group)
            await own.bind(await self.declare_fanout(channel))
            return own
        arguments: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": _DELIVERY_LIMIT}
        if address != DEAD:
            await self.declare(channel, DEAD)
            arguments |= {
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": self.name(DEAD),
                "x-overflow": "reject-publish",
            }
        return await channel.declare_queue(self.name(address), durable=True, arguments=arguments)

    async def declare_private(self, channel: AbstractChannel, group: str) -> AbstractQueue:
        """Declare a queue that ends with its connection.

        We choose its name, so that the permissions on the namespace cover it.
        """
        name = self.name(Address(group, f"private-{new_token()}"))
        return await channel.declare_queue(name, exclusive=True, auto_delete=True)

    async def declare_fanout(self, channel: AbstractChannel) -> AbstractExchange:
        return await channel.declare_exchange(self.name(EVERYONE), "fanout", durable=True)


async def consume_queue(
    link: Link, queues: Queues, address: Address, receive: Receive, started: Callable[[], None]
) -> None:
    """Pass each message to `receive` until cancelled, or until it or the connection fails.

    A message is acknowledged only once `receive` has stored it.
    """
    broken: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
    in_hand: set[Any] = set()

    def stop(error: BaseException) -> None:
        if not broken.done():
            broken.set_result(error)

    def lost(*_: object) -> None:
        stop(BrokerUnavailable(f"the broker ended our hold on {queues.name(address)}"))

    async def deliver(message: AbstractIncomingMessage) -> None:
        in_hand.add(task := asyncio.current_task())
        try:
            await receive(address, message.body)
            with link.translated():
                await message.ack()
        except Exception as error:
            stop(error)  # Closing the channel puts the message back in its queue.
        finally:
            in_hand.discard(task)

    async with link.briefly() as connection:
        channel = await connection.channel(publisher_confirms=False)
    try:
        async with link.briefly():
            channel.close_callbacks.add(lost)
            (await channel.get_underlay_channel()).on_consumer_cancel_callbacks.add(lost)
            await channel.set_qos(prefetch_count=_PREFETCH)
            queue = await queues.declare(channel, address)
            tag = await queue.consume(deliver)
        started()
        try:
            raise await broken
        except asyncio.CancelledError:
            await _wind_down(link, queue, tag, in_hand)
            raise
    finally:
        await link.close(channel)


async def _wind_down(link: Link, queue: AbstractQueue, tag: str, in_hand: set[Any]) -> None:
    """Stop consuming, and let the messages under way finish before the channel is closed.

    If a message were acknowledged after `consume_queue` had closed the channel, the broker
    would end the whole connection.
    """
    try:
        with link.translated():
            async with asyncio.timeout(CLOSE_SECONDS):
                await queue.cancel(tag)
                while in_hand:
                    await asyncio.wait(in_hand.copy())
    except BrokerUnavailable as error:
        log.debug("%s will be delivered again: %s", queue.name, error)
        for task in in_hand:
            task.cancel()
