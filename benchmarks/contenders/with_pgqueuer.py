"""pgqueuer: a table is the queue, so there is no relay and no RabbitMQ."""

import json
from contextlib import asynccontextmanager

import asyncpg
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks.contenders import NAME, STORE, arrived
from benchmarks.contenders.common import pool

DAEMONS = ("worker",)


async def setup():
    async with pool(1) as connections, connections.acquire() as connection:
        await Queries(AsyncpgDriver(connection)).install()


@asynccontextmanager
async def sender():
    async def send(state):
        async with connections.acquire() as connection, connection.transaction():
            await Queries(AsyncpgDriver(connection)).enqueue(NAME, json.dumps(state).encode())

    async with pool() as connections:
        yield send


async def worker():
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(STORE))))

    @manager.entrypoint(NAME)
    async def handle(job):
        arrived(json.loads(job.payload))

    await manager.run(batch_size=100)
