"""A Redis client that never repeats a command by itself, and its errors in our terms."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, cast

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection, SSLConnection

from handoff_mq.concurrency.tasks import cancellable
from handoff_mq.errors import ConfigError
from handoff_mq.store.connections import Connections, Driver
from handoff_mq.store.port import Durability, Finding
from handoff_mq.store.redis.failures import in_our_terms
from handoff_mq.store.redis.sentinel import Primary
from handoff_mq.store.redis.urls import RedisUrl, read_url

_SIZE = 16
_WAIT_SECONDS = 30
_DEFAULTS: dict[str, Any] = {
    "max_connections": _SIZE,
    "socket_timeout": _WAIT_SECONDS,
    "socket_connect_timeout": 5,
}

# More than a full batch of small states has, so only a state of many megabytes is sliced.
_MOST_ARGUMENTS = 12_000
_SLICE = 300
_BINARY = frozenset({bytes, bytearray, memoryview})


class Vet(NamedTuple):
    """How the server behind a connection is judged."""

    judge: Durability
    findings: Callable[[Redis], Awaitable[list[Finding]]]
    """Is given a client of that connection alone."""


class _ScriptWrites(AbstractConnection):
    """Frames a script's many arguments at once, where redis-py would copy its buffer for each.

    A huge command goes in slices, so that it is never held twice.
    """

    async def send_command(self, *args: Any, **kwargs: Any) -> None:
        if args[0] != "EVALSHA":
            return await super().send_command(*args, **kwargs)
        step = _SLICE if len(args) > _MOST_ARGUMENTS else len(args)
        await self.send_packed_command(b"*%d\r\n%b" % (len(args), _framed(args[:step])))
        for at in range(step, len(args), step):
            await self.send_packed_command(_framed(args[at : at + step]), check_health=False)


def _framed(arguments: Sequence[Any]) -> bytes:
    values = [one if one.__class__ in _BINARY else f"{one}".encode() for one in arguments]
    sizes_and_values = chain.from_iterable(zip(map(len, values), values, strict=True))
    return b"$%d\r\n%b\r\n" * len(values) % tuple(sizes_and_values)


class _Pooled(AbstractConnection):
    """Adds the ways in which our pool checks and ends a connection without awaiting anything."""

    _should_reconnect = False  # redis-py has its own from version 7
    _vetted: object = None

    @property
    def is_vetted(self) -> bool:
        """Whether its server has been found fit since it last connected."""
        return self._vetted is self._reader

    def mark_vetted(self) -> None:
        self._vetted = self._reader

    def is_usable(self) -> bool:
        return not (self._reader is None or self._reader.at_eof() or self._should_reconnect)

    def cut(self) -> None:
        """Break the connection, so that its current user gets an error and the pool discards it."""
        if self._writer:
            self._should_reconnect = True
            self._writer.transport.abort()

    def abort(self) -> None:
        if self._writer:
            self._writer.transport.abort()
            self._close()  # type: ignore[no-untyped-call]


class ClientPool(ConnectionPool):
    """Has redis-py take its connections from our pool, which copes with a full server."""

    connections: Connections[Any]
    tried_tls: bool | None
    """Whether the URL asks for TLS, until a connection shows that the server agrees."""

    def manage(self, url: str, target: RedisUrl, vet: Vet | None) -> None:
        self._vet = vet
        self._primary = target.sentinels and Primary(target.sentinels, target.shown, self.cut)
        is_socket = "path" in target.options
        self.tried_tls = None if is_socket else issubclass(self.connection_class, SSLConnection)
        self.connection_class = type(
            "Connection", (_ScriptWrites, _Pooled, self.connection_class), {}
        )
        driver = Driver(self._connect, _Pooled.is_usable, self._disconnect)
        self.connections = Connections(url, driver, self.max_connections)

    def cut(self) -> None:
        """Leave a server that is no longer the primary, although it keeps our connections open."""
        for connection in self._in_use_connections:
            cast(_Pooled, connection).cut()

    async def get_connection(self, *_: Any, **__: Any) -> Any:
        async with asyncio.timeout(_WAIT_SECONDS):
            connection = await self.connections.take()
        try:
            await self.ensure_connection(connection)  # which may connect it anew
            if (vet := self._vet) and (vet.judge.is_due or not connection.is_vetted):
                alone = Redis(connection_pool=self)
                alone.connection = connection
                try:
                    vet.judge.require(await vet.findings(alone))
                finally:
                    alone.connection = None
                connection.mark_vetted()
        except BaseException:
            connection.abort()
            self.connections.give_back(connection)
            raise
        return connection

    async def release(self, connection: AbstractConnection) -> None:
        self.connections.give_back(connection)

    async def disconnect(self, inuse_connections: bool = True) -> None:
        await self.connections.close()
        if self._primary:
            await self._primary.close()

    async def _connect(self) -> Any:
        connection = self.make_connection()  # type: ignore[no-untyped-call]
        if self._primary:
            connection.host, connection.port = await self._primary.address()
        try:
            # A frozen server still lets us connect, and only its greeting shows that it is there.
            async with asyncio.timeout(connection.socket_connect_timeout):
                await connection.connect()
        except TimeoutError:
            connection.abort()
            raise exceptions.TimeoutError("it did not answer a new connection") from None
        self.tried_tls = None
        self._in_use_connections.add(connection)  # redis-py applies maintenance notices to these.
        return connection

    def _disconnect(self, connection: _Pooled) -> None:
        self._in_use_connections.discard(connection)
        connection.abort()


class Client:
    """One event loop's client of a Redis. Use `redis` only through `call` or in `translated`."""

    def __init__(self, url: str, name: str = "Redis", vet: Vet | None = None) -> None:
        target = read_url(url)
        self.name = f"{name} at {target.shown}"
        try:
            self.pool = ClientPool(**_DEFAULTS | target.options)
            trial = self.pool.make_connection()  # type: ignore[no-untyped-call]
            if isinstance(trial, SSLConnection):
                trial.ssl_context.get()
        except TypeError as error:  # A parameter belongs to another kind of connection.
            raise ConfigError(f"{target.shown} has a parameter out of place: {error}") from None
        except (OSError, ValueError) as error:
            given = ", ".join(name for name in target.options if name.startswith("ssl_"))
            raise ConfigError(f"{target.shown}: cannot set up TLS from {given}: {error}") from None
        self.pool.manage(url, target, vet)
        self.redis = Redis.from_pool(self.pool)

    async def call(self, command: Awaitable[Any]) -> Any:
        """Wait for one command, with its errors translated."""
        with self.translated():
            return await command

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            with cancellable():
                yield
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
                self.pool.cut()  # The address may lead to a new primary by now.
            raise in_our_terms(error, self.name, self.pool.tried_tls) from None
