"""Our connections to PostgreSQL, direct or through a pooler, and their errors in our terms."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from handoff_mq.cancellation import cancellable
from handoff_mq.errors import ConfigError, StoreUnavailable
from handoff_mq.settings import redact
from handoff_mq.stores.port import RowLocked

try:
    import asyncpg
    from asyncpg import UniqueViolationError
except ImportError:
    raise ConfigError("a PostgreSQL store needs asyncpg; install handoff-mq[postgres]") from None

__all__ = ["LOCK_WAIT", "Pool", "UniqueViolationError"]

# Long enough for another batch to commit. A caller's open transaction must not hold ours up.
LOCK_WAIT = "200ms"
_SIZE = 10
_CONNECT_SECONDS = 5
_STATEMENT_SECONDS = 30
# A prepared statement keeps its plan, which may have been made when the tables were tiny.
_PLANNER = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"
) | {"plan_cache_mode": "force_generic_plan", "default_transaction_isolation": "read committed"}

_LOCKED = ("55P03", "40P01", "40001")
_OUTAGES = ("08", "53", "57", "58", "25006")  # connection, resources, shutdown, I/O, read-only
_MISTAKES = ("28", "3D", "3F", "42501")  # credentials, database, schema, privilege


class Pool:
    def __init__(self, url: str) -> None:
        self.is_pooled = False
        """Whether the URL leads to a pooler, where nothing outlasts a transaction."""
        self._url = url
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._starting = asyncio.Lock()

    async def fetch(self, sql: str, *arguments: Any) -> list[Any]:
        async with self.connection() as connection:
            rows: list[Any] = await connection.fetch(sql, *arguments)
            return rows

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Any]:
        with self.translated():
            pool = self._pool or await self._start()
            async with asyncio.timeout(_STATEMENT_SECONDS), pool.acquire() as connection:
                try:
                    yield connection
                except asyncio.CancelledError:
                    # Releasing it would wait for the server, which may be why we were cancelled.
                    connection.terminate()
                    raise

    async def connect(self) -> Any:
        """A connection outside the pool."""
        try:
            return await asyncpg.connect(
                self._url, timeout=_CONNECT_SECONDS, statement_cache_size=0
            )
        except ValueError as error:
            hint = f": {error}" if isinstance(error, asyncpg.ClientConfigurationError) else ""
            raise ConfigError(f"{redact(self._url)} is not a valid PostgreSQL URL{hint}") from None

    async def _start(self) -> "asyncpg.Pool[asyncpg.Record]":
        async with self._starting:
            if self._pool is None:
                await self._probe()
                self._pool = await asyncpg.create_pool(
                    self._url,
                    min_size=0,
                    max_size=_SIZE,
                    timeout=_CONNECT_SECONDS,
                    reset=_no_reset,
                    statement_cache_size=0 if self.is_pooled else 100,
                    server_settings=None
                    if self.is_pooled
                    else _PLANNER | {"lock_timeout": LOCK_WAIT},
                )
            return self._pool

    async def _probe(self) -> None:
        probe = await self.connect()
        try:
            if (major := probe.get_server_version().major) < 15:
                raise ConfigError(f"PostgreSQL 15 or later is needed, not {major}")
            # A pooler makes up the process id that it gives a client.
            pid = await probe.fetchval("SELECT pg_backend_pid()", timeout=_CONNECT_SECONDS)
            self.is_pooled = pid != probe.get_server_pid()
        finally:
            probe.terminate()

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            with cancellable():
                yield
        except asyncpg.PostgresError as error:
            where, state = f"PostgreSQL at {redact(self._url)}", error.sqlstate or ""
            if state in _LOCKED:
                raise RowLocked("another transaction holds a lock on this handoff") from error
            # PgBouncer reports every refusal as a protocol violation.
            refused = "authentication failed" in str(error) or "no such database" in str(error)
            if refused or state.startswith(_MISTAKES):
                raise ConfigError(f"{where} refused: {error}") from error
            if state.startswith(_OUTAGES):
                raise StoreUnavailable(f"{where} is unavailable: {error}") from error
            raise
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            cause = str(error) or type(error).__name__
            raise StoreUnavailable(
                f"PostgreSQL at {redact(self._url)} is unavailable: {cause}"
            ) from error

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            try:
                await asyncio.wait_for(pool.close(), 2)
            except (TimeoutError, OSError):
                pool.terminate()


async def _no_reset(_connection: object) -> None:
    """We leave no session state behind, so the default reset would be a wasted round trip."""
