"""What a transport must do: carry opaque messages at least once, in no promised order."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol


class Address(NamedTuple):
    """A queue of the broker's."""

    group: str
    name: str = ""

    @classmethod
    def channel(cls, name: str) -> "Address":
        return cls("channel", name)

    @classmethod
    def service(cls, name: str) -> "Address":
        """Where a service's receipts go, and those of its messages that the broker gave up on."""
        return cls("service", name)


DEAD = Address("dead")
"""Where the broker puts the messages that it gives up on."""


EVERYONE = Address("presence")
"""Each consumer of this gets every broadcast made while it is connected."""


class Message(NamedTuple):
    """What a relay publishes. The broker dead-letters it once `ttl_ms` has passed."""

    to: Address
    id: str
    body: bytes
    ttl_ms: int | None = None
    headers: Mapping[str, str] | None = None


class Published(Enum):
    """What became of one published message."""

    CONFIRMED = auto()
    """The broker has it."""
    RECEIVED = auto()
    """The receiver has already stored it."""
    TOO_LARGE = auto()
    FAILED = auto()
    """It may or may not have arrived."""


Receive = Callable[[Address, bytes], Awaitable[None]]
"""Stores a message. The message is acknowledged when this returns, and only then."""


class Transport(Protocol):
    """One event loop's connection to a broker. Any method may raise `BrokerUnavailable`."""

    async def ready(self) -> None:
        """Return once publishing can work, or raise `BrokerUnavailable`."""

    async def publish(self, messages: Sequence[Message]) -> list[Published]: ...

    async def broadcast(self, body: bytes) -> None:
        """Publish to `EVERYONE`. The message is not stored, and may be lost."""

    async def consume(self, address: Address, started: Callable[[], None]) -> None:
        """Feed a queue to `Receive` until cancelled. Raises `BrokerUnavailable` if that breaks."""

    async def depth(self, address: Address) -> int:
        """How many messages wait in a queue."""

    async def inspect(self, addresses: Sequence[Address]) -> list[str]:
        """What is wrong with those of the queues that exist."""

    async def destroy(self, addresses: Sequence[Address]) -> None: ...

    async def close(self) -> None: ...
