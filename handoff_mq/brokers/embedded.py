"""No broker: the relay hands each message straight to the receiving side, in the same store."""

import asyncio
from collections.abc import Callable, Sequence

from handoff_mq.brokers.port import EVERYONE, Address, Message, Published, Receive


class EmbeddedTransport:
    """Publishes by calling the receiver, so a message is stored before `publish` returns."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    async def ready(self) -> None:
        """There is no broker to wait for."""

    async def publish(self, messages: Sequence[Message]) -> list[Published]:
        await asyncio.gather(*(self._receive(message.to, message.body) for message in messages))
        return [Published.RECEIVED] * len(messages)

    async def broadcast(self, body: bytes) -> None:
        await self._receive(EVERYONE, body)

    async def consume(self, address: Address, started: Callable[[], None]) -> None:
        started()
        await asyncio.Future()

    async def depth(self, address: Address) -> int:
        return 0

    async def inspect(self, addresses: Sequence[Address]) -> list[str]:
        return []

    async def destroy(self, addresses: Sequence[Address]) -> None:
        """Nothing was ever queued."""

    async def close(self) -> None:
        """Nothing was ever opened."""
