"""The names and the arguments of a namespace's queues on RabbitMQ."""

from typing import Any

from aio_pika.abc import AbstractChannel, AbstractExchange, AbstractQueue

from handoff_mq.brokers.port import DEAD, EVERYONE, Address
from handoff_mq.records.names import new_token

_DELIVERY_LIMIT = 1_000_000
"""Stands for no limit. RabbitMQ 4 gives up after 20 deliveries by default, and the -1 that turns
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
