"""One AMQP connection that is opened on use, and dropped whenever anything goes wrong with it.

aio-pika's robust connections hide an outage from the code that must react to it, so we reconnect
ourselves and declare everything again.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from aiormq.exceptions import AMQPError, ChannelInvalidStateError, InvalidFrameError
from pamqp.exceptions import PAMQPException
from yarl import URL

from handoff_mq.cancellation import cancellable
from handoff_mq.errors import ConfigError
from handoff_mq.settings import broker_addresses, redact
from handoff_mq.transports.port import BrokerUnavailable

log = logging.getLogger("handoff_mq")

TIMEOUT = 10
_HEARTBEAT = 10
_VHOST_TRIES = 5
_BROKEN = (AMQPError, PAMQPException, ChannelInvalidStateError, OSError, RuntimeError, EOFError)
_MISTAKES = ("ACCESS_REFUSED", "NOT_ALLOWED", "inequivalent arg", "CERTIFICATE_VERIFY_FAILED")


def is_broken(error: BaseException) -> bool:
    """aiormq also reports a closed connection as `StopAsyncIteration`, or as a bare `Exception`."""
    return isinstance(error, _BROKEN) or type(error) in (StopAsyncIteration, Exception)


class Link:
    def __init__(self, broker: str) -> None:
        self._urls = deque(_parse(address) for address in broker_addresses(broker))
        self._connection: AbstractConnection | None = None
        self._connecting = asyncio.Lock()

    async def connection(self) -> AbstractConnection:
        async with self._connecting:
            if self._connection is not None and not self._connection.connected.is_set():
                await self.drop()
            untried = len(self._urls)
            while self._connection is None:
                untried -= 1
                try:
                    self._connection = await self._connect(self._urls[0])
                except BrokerUnavailable:
                    self._urls.rotate(-1)
                    if not untried:
                        raise
            return self._connection

    async def _connect(self, url: URL) -> AbstractConnection:
        # aiormq drops the reason why a virtual host was refused. A broker that is starting or
        # stopping refuses one too, but not for long.
        for _ in range(_VHOST_TRIES):
            with self.translated():
                try:
                    async with asyncio.timeout(TIMEOUT):
                        return await aio_pika.connect(url)
                except InvalidFrameError as error:
                    if "OpenOk" not in str(error):
                        raise
            await asyncio.sleep(0.5)
        raise ConfigError(
            f"RabbitMQ at {redact(str(url))} has no such virtual host, or none open to this user"
        )

    @asynccontextmanager
    async def briefly(self) -> AsyncIterator[AbstractConnection]:
        """For a short exchange. A broker that does not answer in time is taken to be gone."""
        connection = await self.connection()
        try:
            with self.translated():
                async with asyncio.timeout(TIMEOUT):
                    yield connection
        except BrokerUnavailable:
            if self._connection is connection:
                await self.drop()
            raise

    @contextmanager
    def translated(self) -> Iterator[None]:
        where = f"RabbitMQ at {redact(str(self._urls[0]))}"
        try:
            with cancellable():
                yield
        except Exception as error:
            if not is_broken(error):
                raise
            cause = str(error) or type(error).__name__
            if any(mistake in cause for mistake in _MISTAKES):
                raise ConfigError(f"{where} refused: {cause}") from error
            raise BrokerUnavailable(f"{where} is unavailable: {cause}") from error
        except asyncio.CancelledError:
            # aiormq cancels the calls in flight on a connection that it has lost.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            raise BrokerUnavailable(f"{where} closed the connection") from None

    async def drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await self.close(connection)

    async def close(self, closable: AbstractConnection | AbstractChannel) -> None:
        try:
            with self.translated():
                async with asyncio.timeout(2):
                    await closable.close()
        except BrokerUnavailable as error:
            log.debug("closed without the broker's reply: %s", error)


def _parse(address: str) -> URL:
    try:
        url = URL(address)
    except ValueError:
        raise ConfigError(f"{redact(address)} is not a valid AMQP URL") from None
    if not url.host:
        raise ConfigError(f"{redact(address)} names no host")
    return url if "heartbeat" in url.query else url.update_query(heartbeat=_HEARTBEAT)
