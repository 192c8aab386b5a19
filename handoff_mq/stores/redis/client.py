"""A Redis client that never repeats a command by itself, and its errors in our terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection

from handoff_mq.cancellation import cancellable
from handoff_mq.errors import ConfigError, StoreUnavailable
from handoff_mq.settings import redact

_OUTAGES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.OutOfMemoryError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
    exceptions.TryAgainError,
    OSError,
)
_OUTAGE_REPLIES = ("BUSY", "MISCONF", "NOREPLICAS", "LOADING")
_MISTAKES = (exceptions.AuthenticationError, exceptions.NoPermissionError)


# More than a full batch of small states has, so only a state of many megabytes is sliced.
_MOST_ARGUMENTS = 12_000
_SLICE = 300


class _SlicedWrites(AbstractConnection):
    """redis-py would hold three more copies of a large state while it sends one command."""

    async def send_command(self, *args: Any, **kwargs: Any) -> None:
        if len(args) <= _MOST_ARGUMENTS:
            return await super().send_command(*args, **kwargs)
        await self.send_packed_command(b"*%d\r\n" % len(args))
        for at in range(0, len(args), _SLICE):
            values = map(self.encoder.encode, args[at : at + _SLICE])
            framed = b"".join(b"$%d\r\n%b\r\n" % (len(value), value) for value in values)
            await self.send_packed_command(framed, check_health=False)


def connect(url: str) -> Redis:
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=16, timeout=30, socket_timeout=30, socket_connect_timeout=5
        )
    except ValueError:
        raise ConfigError(f"{redact(url)} is not a valid Redis URL") from None
    pool.connection_kwargs["decode_responses"] = False  # whatever the URL asks for
    pool.connection_class = type("Connection", (_SlicedWrites, pool.connection_class), {})
    return Redis.from_pool(pool)


@contextmanager
def translated(url: str, name: str = "Redis") -> Iterator[None]:
    try:
        with cancellable():
            yield
    except _MISTAKES as error:
        raise ConfigError(f"{name} at {redact(url)} refused the credentials: {error}") from error
    except _OUTAGES as error:
        raise StoreUnavailable(f"{name} at {redact(url)} is unavailable: {error}") from error
    except exceptions.ResponseError as error:
        if any(reply in str(error) for reply in _OUTAGE_REPLIES):
            raise StoreUnavailable(f"{name} at {redact(url)} is unavailable: {error}") from error
        if "DB index" in str(error):
            raise ConfigError(f"{name} at {redact(url)} has no such database") from error
        raise
