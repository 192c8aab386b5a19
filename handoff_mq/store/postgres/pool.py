"""Our connections to PostgreSQL, direct or through a pooler, and their errors in our terms.

Each of asyncpg's errors is either an outage, which is waited out, or a mistake in the settings.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any

from handoff_mq.concurrency.clock import GRACE
from handoff_mq.concurrency.retries import Overrun
from handoff_mq.concurrency.tasks import cancellable
from handoff_mq.errors import ConfigError, HandoffError, RowLocked, StoreUnavailable
from handoff_mq.store.connections import Connections, Driver
from handoff_mq.store.port import Durability, ReadOnly
from handoff_mq.store.postgres.homes import FSYNC, durability

try:
    import asyncpg
    from asyncpg import UniqueViolationError

    from handoff_mq.store.postgres import urls
    from handoff_mq.store.postgres.urls import INVALID, PostgresUrl
except ImportError:
    raise ConfigError("a PostgreSQL store needs asyncpg; install handoff-mq[postgres]") from None

__all__ = ["LOCK_WAIT", "PostgresPool", "UniqueViolationError"]

LOCK_WAIT = "200ms"
"""How long a statement waits for a lock. Another of our batches can commit in this time, and an
application's open transaction cannot hold us up for longer."""
_SIZE = 10
_STATEMENT_SECONDS = 30
_READ_ONLY_CHECK_SECONDS = 2
"""How often a pooler is asked whether its server can still write."""
_SET_SEARCH_PATH = "SELECT set_config('search_path', $1, true)"
# A prepared statement keeps its plan, which may have been made when the tables were tiny.
_PLANNER = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"
) | {"plan_cache_mode": "force_generic_plan", "default_transaction_isolation": "read committed"}

_LOCKED = ("55P03", "40P01", "40001")
_TIME_LIMITS = {"57014": "statement_timeout", "25P04": "transaction_timeout"}
_OUTAGES = ("08", "53", "57", "58", "25006")  # connection, resources, shutdown, I/O, read-only
_MISTAKES = ("28", "3D", "3F", "42501")  # credentials, database, schema, privilege
_BAD_PARAMETERS = ("42", "22", "55P02")  # unknown name, bad value, cannot be set now
_POOLER_STATES = ("08P01", "XX000")
"""A pooler gives all refusals one SQLSTATE, so only the message tells a mistake from an outage."""
_POOLER_MISTAKES = (
    *("authentication failed", "no such database", "no such user", "startup parameter"),
    *("ssl required", "tenant or user not found", '" does not exist'),
)
_BROKEN = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_TLS_CUT_SHORT = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


def of_statement(error: Exception, address: PostgresUrl) -> HandoffError | None:
    """Our error for a failed statement, or None if it is no lock, outage or mistaken setting."""
    if isinstance(error, asyncpg.PostgresError):
        state = error.sqlstate or ""
        if state in _LOCKED:
            return RowLocked("another transaction holds a lock on our rows or tables")
        if state in _TIME_LIMITS and "user request" not in str(error):
            return Overrun(
                f"PostgreSQL at {address.shown} cancelled a statement that ran past "
                f"{_TIME_LIMITS[state]}; raise that for this role, or store less at once"
            )
        words = str(error).lower() if state in _POOLER_STATES else ""
        if state.startswith(_MISTAKES) or any(phrase in words for phrase in _POOLER_MISTAKES):
            return mistake(address, f"refused: {error}")
        return _outage(address, error) if state.startswith(_OUTAGES) else None
    return _outage(address, error) if isinstance(error, _BROKEN) else None


def of_connecting(error: Exception, address: PostgresUrl) -> HandoffError:
    """Our error for a failed connection. Whatever is not a known mistake counts as an outage."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return mistake(
            address,
            f"failed the certificate check: {error.verify_message}; sslrootcert must name the file "
            "of the authority that signed it, and the host must be one that the certificate names",
        )
    if isinstance(error, asyncpg.ClientConfigurationError):
        return mistake(address, f"is not a valid PostgreSQL URL: {error}")
    if isinstance(error, ValueError | OverflowError | IndexError):
        return ConfigError(INVALID)  # The error's own text may quote part of a password.
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        for name, path in address.files.items():
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                return mistake(address, f"needs {name}={path}, which is not a readable file")
    if isinstance(error, ssl.SSLError) and not isinstance(error, _TLS_CUT_SHORT):
        suspects = ", ".join(["sslmode", *address.files])
        return mistake(address, f"cannot be reached over TLS; check {suspects}: {error}")
    if "rejected SSL upgrade" in str(error):
        return mistake(address, "does not offer TLS, which sslmode or ssl in the URL requires")
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return read_only(address)
    if (getattr(error, "sqlstate", None) or "").startswith(_BAD_PARAMETERS):
        return mistake(address, f"refused: {error}")
    return of_statement(error, address) or _outage(address, error)


def mistake(address: PostgresUrl, what: str) -> ConfigError:
    return ConfigError(" ".join(f"PostgreSQL at {address.shown} {what}".split()))


def read_only(address: PostgresUrl) -> ReadOnly:
    return ReadOnly(
        f"PostgreSQL at {address.shown} is unavailable: it is read-only "
        "(a standby, or default_transaction_read_only is on for the server, database or role)"
    )


def _outage(address: PostgresUrl, error: Exception) -> StoreUnavailable:
    cause = " ".join(str(error).split()) or type(error).__name__
    return StoreUnavailable(f"PostgreSQL at {address.shown} is unavailable: {cause}")


class PostgresPool:
    """One event loop's connections to PostgreSQL, all of them to a server that can write."""

    def __init__(self, url: str, judge: Durability | None = None) -> None:
        self.judge = judge
        self._address = urls.parse(url)
        self.is_pooled = self._address.is_pooled
        """Whether the URL leads to a pooler, where nothing outlasts a transaction."""
        self.local_search_path: str | None = None
        """The search path that each transaction must set, because a pooler would not keep it."""
        self._dsns = self._address.dsns
        self._is_probed = False
        self._next_read_only_check = 0.0
        driver = Driver(self._connect_to_primary, _is_usable, asyncpg.Connection.terminate)
        size = min(self._address.most_connections or _SIZE, _SIZE)
        self._connections: Connections[Any] = Connections(url, driver, size)

    async def fetch(self, sql: str, *arguments: Any) -> list[Any]:
        """Run a query, and raise `StoreUnavailable` if the server has turned read-only.

        A demoted server still answers reads, so without the check an idle process would never leave
        it for the new primary.
        """
        async with self.connection() as connection:
            rows: list[Any] = await connection.fetch(sql, *arguments)
            should_check = not self.is_pooled or monotonic() > self._next_read_only_check
            if should_check and await self._is_read_only(connection):
                self._connections.demoted(connection)
                raise read_only(self._address)
            return rows

    def connection(self, seconds: float | None = _STATEMENT_SECONDS) -> "_ConnectionUse":
        return _ConnectionUse(self, self._connections, seconds)

    async def use_spare(self, use: Callable[[Any], Awaitable[None]]) -> None:
        with self.translated():
            await self._connections.use_spare(use)

    async def require_durable(self, connection: Any) -> None:
        if self.judge:
            self.judge.require(durability(await connection.fetchval(FSYNC)))

    async def _is_read_only(self, connection: Any) -> bool:
        """Whether the server is a standby, or otherwise refuses writes.

        A server reports a change in its settings along with any reply, so looking at them is free.
        A pooler must be asked, because it repeats the settings of the first server that it reached.
        """
        if self.is_pooled:
            self._next_read_only_check = monotonic() + _READ_ONLY_CHECK_SECONDS
            answer = await connection.fetchval("SHOW transaction_read_only")
            return bool(answer == "on")
        settings = connection.get_settings()
        return "on" in (
            getattr(settings, "in_hot_standby", None),
            getattr(settings, "default_transaction_read_only", None),
        )

    async def _connect_to_primary(self) -> Any:
        outages = []
        for dsn in self._dsns:
            try:
                return await self._connect_if_writable(dsn)
            except StoreUnavailable as outage:
                outages.append(outage)
            except asyncio.CancelledError:
                self._try_last(dsn)  # Otherwise a slow host could use up every caller's time.
                raise
            self._try_last(dsn)
        raise outages[0]

    def _try_last(self, dsn: str) -> None:
        self._dsns = sorted(self._dsns, key=lambda one: one == dsn)

    async def _connect_if_writable(self, dsn: str) -> Any:
        try:
            async with asyncio.timeout(self._address.connect_seconds or GRACE):
                if not self._is_probed:
                    await self._probe(dsn)
                connection = await asyncpg.connect(dsn, **self._tuning())
                with ExitStack() as on_failure:
                    on_failure.callback(connection.terminate)
                    self._set_socket_options(connection)
                    if await self._is_read_only(connection):
                        raise read_only(self._address)
                    await self.require_durable(connection)
                    on_failure.pop_all()
                return connection
        except HandoffError:
            raise
        except Exception as error:
            raise of_connecting(error, self._address) from None

    def _tuning(self) -> dict[str, Any]:
        if self.is_pooled:
            return {"statement_cache_size": 0}
        settings = _PLANNER | {"lock_timeout": LOCK_WAIT}
        if self._address.search_path:
            settings["search_path"] = self._address.search_path
        if (size := self._address.statement_cache_size) is not None:
            return {"server_settings": settings, "statement_cache_size": size}
        return {"server_settings": settings}

    def _set_socket_options(self, connection: Any) -> None:
        for option in self._address.socket_options:
            link = connection._transport.get_extra_info("socket")  # asyncpg does not expose it.
            try:
                if link.family in (socket.AF_INET, socket.AF_INET6):
                    link.setsockopt(*option)
            except OSError as error:
                what = f"has a keepalives or tcp_user_timeout value out of range: {error}"
                raise mistake(self._address, what) from None

    async def _probe(self, dsn: str) -> None:
        """Check the server's version and the schema, and find out whether this is a pooler."""
        probe = await asyncpg.connect(dsn, statement_cache_size=0)
        try:
            if (major := probe.get_server_version().major) < 15:
                raise ConfigError(f"PostgreSQL 15 or later is needed, not {major}")
            # A pooler makes up the process id that it gives a client.
            pid = await probe.fetchval("SELECT pg_backend_pid()")
            self.is_pooled |= pid != probe.get_server_pid()
            if self._address.search_path:
                await self._probe_schema(probe, self._address.search_path)
            self._is_probed = True
        finally:
            probe.terminate()

    async def _probe_schema(self, probe: Any, path: str) -> None:
        async with probe.transaction():
            usual = await probe.fetchval("SELECT current_schemas(false)")
            await probe.execute(_SET_SEARCH_PATH, path)
            wanted = await probe.fetchval("SELECT current_schemas(false)")
        if not wanted:
            what = f"has no schema {path} that this role may use; create it, or grant USAGE on it"
            raise mistake(self._address, what)
        if self.is_pooled and wanted != usual:
            self.local_search_path = path

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            with cancellable():
                yield
        except Exception as error:
            if ours := of_statement(error, self._address):
                raise ours from None
            raise

    async def close(self) -> None:
        await self._connections.close()


class _ConnectionUse:
    """One use of a connection, with a time limit and with its errors translated.

    It is a class because a loop that is closing warns of each new async generator, and a process
    writes its last counters while its loop closes.
    """

    def __init__(
        self, pool: PostgresPool, connections: Connections[Any], seconds: float | None
    ) -> None:
        self._pool = pool
        self._seconds = seconds
        self._connections = connections

    async def __aenter__(self) -> Any:
        async with AsyncExitStack() as exits:
            exits.enter_context(self._pool.translated())
            await exits.enter_async_context(asyncio.timeout(self._seconds))
            self._connection = await self._connections.take()
            exits.push(self._give_back)
            if self._pool.judge and self._pool.judge.is_due:
                await self._pool.require_durable(self._connection)
            if path := self._pool.local_search_path:
                transaction = self._connection.transaction(isolation="read_committed")
                await transaction.start()
                exits.push_async_exit(partial(_commit_unless_failed, transaction))
                await self._connection.execute(_SET_SEARCH_PATH, path)
            self._exits = exits.pop_all()
        return self._connection

    async def __aexit__(self, *raised: Any) -> None:
        await self._exits.__aexit__(*raised)

    def _give_back(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Return the connection to the pool, or end it if its user was cancelled.

        The next user would otherwise wait for the server to finish the cancelled statement, and a
        silent server may be the very reason for the cancellation.
        """
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            self._connections.demoted(self._connection)
        elif isinstance(error, asyncio.CancelledError):
            self._connection.terminate()
        self._connections.give_back(self._connection)


async def _commit_unless_failed(transaction: Any, kind: object, *_: object) -> None:
    """After a failure the pool ends the connection, and that rolls the transaction back."""
    if kind is None:
        await transaction.commit()


def _is_usable(connection: Any) -> bool:
    return not (connection.is_closed() or connection.is_in_transaction())
