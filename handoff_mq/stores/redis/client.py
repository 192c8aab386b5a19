"""A Redis client that never repeats a command by itself, and its errors in our terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis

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


def connect(url: str) -> Redis:
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=16, timeout=30, socket_timeout=30, socket_connect_timeout=5
        )
    except ValueError:
        raise ConfigError(f"{redact(url)} is not a valid Redis URL") from None
    pool.connection_kwargs["decode_responses"] = False  # whatever the URL asks for
    return Redis.from_pool(pool)


@contextmanager
def translated(url: str) -> Iterator[None]:
    try:
        with cancellable():
            yield
    except _MISTAKES as error:
        raise ConfigError(f"Redis at {redact(url)} refused the credentials: {error}") from error
    except _OUTAGES as error:
        raise StoreUnavailable(f"Redis at {redact(url)} is unavailable: {error}") from error
    except exceptions.ResponseError as error:
        if any(reply in str(error) for reply in _OUTAGE_REPLIES):
            raise StoreUnavailable(f"Redis at {redact(url)} is unavailable: {error}") from error
        if "DB index" in str(error):
            raise ConfigError(f"Redis at {redact(url)} has no such database") from error
        raise
