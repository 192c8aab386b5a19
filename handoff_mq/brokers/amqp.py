"""One AMQP connection, and the translation of its errors into ours.

The connection is opened on use, and dropped whenever anything goes wrong with it. aio-pika's robust
connections hide an outage from the code that must react to it, so we reconnect ourselves and
declare everything again. A mistake in the settings is told from an outage by what RabbitMQ or the
driver said.
"""

import asyncio
import logging
import re
import shlex
import traceback
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from aiormq import exceptions
from pamqp.commands import Connection
from pamqp.exceptions import PAMQPException
from yarl import URL

from handoff_mq.concurrency.tasks import cancellable
from handoff_mq.errors import BrokerUnavailable, ConfigError, HandoffError
from handoff_mq.settings import redact

log = logging.getLogger("handoff_mq")

_TIMEOUT_SECONDS = 10
CLOSE_SECONDS = 2
"""How long a process that is stopping waits for the broker's reply."""
_VHOST_TRIES = 5
_DRIVER_ERRORS = (exceptions.AMQPError, exceptions.ChannelInvalidStateError, PAMQPException)
_BROKEN = (*_DRIVER_ERRORS, OSError, RuntimeError, EOFError)
_LIMIT = r"limit .*is reached|reached the (maximum|negotiated)"
_MISTAKES = {
    "ACCESS_REFUSED - Login": "the user or password is wrong",
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate failed the check, so use the host name on it, "
        "and name a private authority's file with ?cafile="
    ),
    "ALERT_(CERTIFICATE_REQUIRED|UNKNOWN_CA|BAD_CERTIFICATE)": (
        "it wants a client certificate that it trusts, named with ?certfile= and ?keyfile="
    ),
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "amqps:// needs its TLS port, usually 5671",
    "inequivalent arg": "delete the queue, and it is declared again",
}


class VhostRefused(ConfigError):
    """The virtual host does not exist, or is closed to the user."""


class NoRoomForQueue(BrokerUnavailable):
    """A limit keeps a queue from being declared. The connection and other queues still work."""


def is_broken(error: BaseException) -> bool:
    """Whether the error comes from the broker or the connection, and not from a bug.

    aiormq also reports a closed connection as `StopAsyncIteration`, or as a bare `Exception`.
    """
    return isinstance(error, _BROKEN) or type(error) in (StopAsyncIteration, Exception)


def translate(error: BaseException, url: URL, namespace: str) -> HandoffError:
    """The error of ours that stands for one of the driver's."""
    where, cause = f"RabbitMQ at {redact(str(url))}", _cause(error)
    if re.search(_LIMIT, cause):
        kind = NoRoomForQueue if "cannot declare queue" in cause else BrokerUnavailable
        return kind(f"{where} is at a limit, until it is raised or others use less: {cause}")
    if re.fullmatch(r"NOT_ALLOWED - vhost .* not found", cause):
        return VhostRefused(f"{where} has no such virtual host as {_vhost(url)!r}")
    if re.fullmatch(r"NOT_ALLOWED - access to vhost .* refused for user '.*'", cause):
        problem = f"{where} gives this user no access to the virtual host {_vhost(url)!r}"
        return VhostRefused(f"{problem}; {_grant(url, namespace)}")
    if isinstance(error, exceptions.ChannelAccessRefused):
        return ConfigError(f"{where} refused: {cause}; {_grant(url, namespace)}")
    if isinstance(error, exceptions.AuthenticationError):
        return ConfigError(f"{where} takes only these values of ?auth=: {error.args[0]}")
    for pattern, advice in _MISTAKES.items():
        if re.search(pattern, cause):
            return ConfigError(f"{where} refused: {cause.rstrip('.')}; {advice}")
    if "ACCESS_REFUSED" in cause:
        return ConfigError(f"{where} refused: {cause}")
    if (url.scheme, url.port) == ("amqp", 5671):
        cause += "; port 5671 usually needs amqps://"
    if "@" in url.path:
        cause += "; if the password holds @ or /, percent-encode it"
    return BrokerUnavailable(f"{where} is unavailable: {cause}")


def _cause(error: BaseException) -> str:
    """The reason for an error, in the broker's own words where possible.

    When the broker will not open a virtual host, aiormq leaves the reason out of its error. The
    broker's reply is then only to be found among the locals of the call that raised it.
    """
    if isinstance(error, exceptions.InvalidFrameError):
        for call, _ in traceback.walk_tb(error.__traceback__):
            for value in call.f_locals.values():
                if isinstance(value, Connection.Close):
                    return str(value.reply_text)
    return str(error) or type(error).__name__


def _vhost(url: URL) -> str:
    return url.path[1:].replace("%2F", "/") or "/"


def _grant(url: URL, namespace: str) -> str:
    """Advice that gives the command which grants the user what we need.

    It includes the default exchange, `amq.default`, which publishing and dead-lettering both use.
    """
    ours, written = rf"^{namespace}\.", rf"^({namespace}\.|amq\.default$)"
    arguments = ["-p", _vhost(url), url.user or "guest", ours, written, ours]
    return f"grant what is needed with: rabbitmqctl set_permissions {shlex.join(arguments)}"


class Link:
    """A connection to any one node of a cluster. It turns the driver's errors into ours."""

    def __init__(self, urls: list[URL], namespace: str) -> None:
        self._urls = deque(urls)
        self._namespace = namespace
        self._connection: AbstractConnection | None = None
        self._connecting = asyncio.Lock()

    async def connection(self) -> AbstractConnection:
        async with self._connecting:
            if self._connection is not None and not self._connection.connected.is_set():
                await self.drop()
            outages = []
            while self._connection is None:
                try:
                    self._connection = await self._connect(self._urls[0])
                except BrokerUnavailable as outage:
                    self._urls.rotate(-1)
                    outages.append(str(outage))
                    if len(outages) == len(self._urls):
                        raise BrokerUnavailable("; ".join(outages)) from None
            return self._connection

    async def _connect(self, url: URL) -> AbstractConnection:
        """Connect to one node, and try again if it refuses the virtual host.

        A broker that is starting or stopping may refuse a good virtual host, but not for long.
        """
        for _ in range(_VHOST_TRIES - 1):
            with suppress(VhostRefused):
                return await self._connect_once(url)
            await asyncio.sleep(0.5)
        return await self._connect_once(url)

    async def _connect_once(self, url: URL) -> AbstractConnection:
        with self.translated():
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await aio_pika.connect(url)

    @asynccontextmanager
    async def briefly(self) -> AsyncIterator[AbstractConnection]:
        """Lend the connection for a short exchange, and drop it if the broker does not answer."""
        connection = await self.connection()
        try:
            with self.translated():
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    yield connection
        except BrokerUnavailable as outage:
            if self._connection is connection and not isinstance(outage, NoRoomForQueue):
                await self.drop()
            raise

    def translate(self, error: BaseException) -> HandoffError:
        return translate(error, self._urls[0], self._namespace)

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Turn the driver's errors in the block into ours.

        aiormq cancels the calls in flight on a connection that it has lost. So a `CancelledError`
        counts as an outage unless something has cancelled this task itself.
        """
        try:
            with cancellable():
                yield
        except Exception as error:
            if not is_broken(error):
                raise
            raise self.translate(error) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            where = f"RabbitMQ at {redact(str(self._urls[0]))}"
            raise BrokerUnavailable(f"{where} closed the connection") from None

    async def drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await self.close(connection)

    async def close(self, closable: AbstractConnection | AbstractChannel) -> None:
        try:
            with self.translated():
                async with asyncio.timeout(CLOSE_SECONDS):
                    await closable.close()
        except BrokerUnavailable as error:
            log.debug("closed without the broker's reply: %s", error)
