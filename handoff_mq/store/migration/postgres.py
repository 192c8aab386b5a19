"""The migration on PostgreSQL. Each step is one transaction, under the lock of the schema."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from handoff_mq.records.rows import Row, rows_of
from handoff_mq.store.migration import format_1
from handoff_mq.store.port import OlderFormat
from handoff_mq.store.postgres.arguments import write_arguments
from handoff_mq.store.postgres.pool import PostgresPool
from handoff_mq.store.sources import named_queries, source


class PostgresMigration:
    """The new table and function get the old ones' schema, owner and grants."""

    def __init__(self, url: str, namespace: str) -> None:
        self._namespace = namespace
        self._pool = PostgresPool(url)
        self._sql = named_queries("postgres", namespace)
        self._steps = named_queries("migration", namespace, "postgres.sql")
        self._moved_to = "", ""
        """The last key that was moved. A scan from the start would have to pass the dead rows."""

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[tuple[Any, list[int]]]:
        """Yields the connection and the store's versions. It has no time limit."""
        async with self._pool.connection(None) as db, db.transaction(isolation="read_committed"):
            await db.execute(self._steps["without_limits"])
            await db.execute(f"{self._sql['lock_schema']}, {self._sql['durably']}")
            await db.execute(self._steps["limit_lock_waits"])
            yield db, await db.fetchval(self._sql["versions"])

    async def heartbeats(self) -> list[Row]:
        async with self._locked() as (db, versions):
            if versions != [1]:
                return []
            now = await db.fetchval(self._sql["now"])
            return rows_of(await db.fetch(self._steps["heartbeats"], format_1.HEARTBEATS, now))

    async def fence(self, older: OlderFormat) -> int:
        async with self._locked() as (db, versions):
            if versions == [1]:
                home = await db.fetchval(self._sql["home"])
                await db.execute("SELECT set_config('search_path', $1, true)", home)
                attached = [name for (name,) in await db.fetch(self._steps["attached"])]
                format_1.require_nothing_attached(older, attached)
                await db.execute(self._steps["set_aside"])
                await db.execute(source("postgres", "schema.sql", self._namespace))
                await db.execute(self._steps["hand_over"])
            return int(await db.fetchval(self._steps["count"])) if 1 in versions else 0

    async def move(self) -> int:
        async with self._locked() as (db, versions):
            if 1 not in versions:
                return 0
            rows = rows_of(await db.fetch(self._steps["take"], *self._moved_to, format_1.BATCH))
            if changes := list(map(format_1.convert, rows)):
                await db.execute(self._sql["write"], *write_arguments(changes, None))
        self._moved_to = max([(row.id, row.kind) for row in rows], default=self._moved_to)
        return len(rows)

    async def finish(self) -> None:
        async with self._locked() as (db, versions):
            if 1 in versions:
                await db.execute(self._steps["finish"])

    async def close(self) -> None:
        await self._pool.close()
