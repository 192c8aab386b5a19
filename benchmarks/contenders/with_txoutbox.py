"""txoutbox relaying to bare aio-pika's queue and worker. The variant "notify" adds a wake-up."""

import os
from contextlib import asynccontextmanager

import aio_pika
from txoutbox import Relay, RelayConfig
from txoutbox.adapters.postgres import PostgresStorage

from benchmarks.contenders import BROKER, NAME, bare
from benchmarks.contenders.common import pool

DAEMONS = ("relay", "worker")
NOTIFY = "outbox" if os.environ.get("BENCH_VARIANT") == "notify" else None

worker = bare.worker


def storage(connections):
    """Its README says to turn strict ordering off when messages have no keys."""
    return PostgresStorage(connections, strict_ordering=False, notify_channel=NOTIFY)


async def setup():
    await bare.setup()
    async with pool(1) as connections:
        await storage(connections).create_schema()


@asynccontextmanager
async def sender():
    async def send(state):
        async with connections.acquire() as connection, connection.transaction():
            await outbox.insert(connection, NAME, state)

    async with pool() as connections:
        outbox = storage(connections)
        yield send


async def relay():
    async def publish(row):
        message = aio_pika.Message(row.payload, delivery_mode=2)
        await channel.default_exchange.publish(message, row.topic)

    channel = await (await aio_pika.connect(BROKER)).channel()
    outbox = storage(await pool(2))
    config = RelayConfig(batch_size=256, concurrency=256, poll_min=0.01, poll_max=0.01)
    service = Relay(outbox, publish, config=config)
    if NOTIFY:
        await outbox.listen(service.wake)
    await service.run()
