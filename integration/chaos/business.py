"""The application's own transactions, on the store's database."""

import asyncio
import json
import os
import sqlite3
from contextlib import asynccontextmanager, suppress

from tests.support import servers


def create(url):
    if not url.startswith("redis"):
        servers.sql(url, "CREATE TABLE business (entry text)")


def rows(url):
    if url.startswith("redis"):
        return list(map(json.loads, servers.redis(url, "LRANGE", "business", 0, -1)))
    return [json.loads(entry) for (entry,) in servers.sql(url, "SELECT entry FROM business")]


class Business:
    """`async with business.writing(*entry) as tx` commits the entry, unless the block raises."""

    def __init__(self):
        self._url, self._handle, self._turn = os.environ["HANDOFF_MQ_STORE"], None, asyncio.Lock()

    def writing(self, *entry):
        return getattr(self, "_" + self._url.partition(":")[0])(json.dumps(entry))

    @asynccontextmanager
    async def _postgresql(self, entry):
        import asyncpg

        async with self._turn:
            self._handle = self._handle or await asyncpg.create_pool(
                self._url, min_size=0, max_size=8, reset=lambda _: asyncio.sleep(0)
            )
        try:
            async with self._handle.acquire() as connection, connection.transaction():
                await connection.execute("INSERT INTO business VALUES ($1)", entry)
                yield connection
        except asyncpg.ReadOnlySQLTransactionError:  # there has been a failover
            await self._handle.expire_connections()
            raise

    @asynccontextmanager
    async def _redis(self, entry):
        from redis.asyncio import BlockingConnectionPool, Redis, ResponseError

        if self._handle is None:
            pool = BlockingConnectionPool.from_url(self._url, max_connections=8, timeout=None)
            self._handle = Redis(connection_pool=pool)
        try:
            async with self._handle.pipeline() as pipeline:
                yield pipeline
                await pipeline.rpush("business", entry).execute()
        except ResponseError:  # there may have been a failover
            await self._handle.connection_pool.disconnect(inuse_connections=False)
            raise

    @asynccontextmanager
    async def _sqlite(self, entry):
        path = self._url.removeprefix("sqlite:///")
        async with self._turn:
            self._handle = self._handle or sqlite3.connect(path, 0.05, check_same_thread=False)
            while not self._handle.in_transaction:
                with suppress(sqlite3.OperationalError):
                    await self._begin()
            with self._handle:
                self._handle.execute("INSERT INTO business VALUES (?)", [entry])
                yield self._handle

    async def _begin(self):
        beginning = asyncio.ensure_future(
            asyncio.to_thread(self._handle.execute, "BEGIN IMMEDIATE")
        )
        try:
            await asyncio.shield(beginning)
        except asyncio.CancelledError:
            await asyncio.gather(beginning, return_exceptions=True)
            self._handle.rollback()
            raise
