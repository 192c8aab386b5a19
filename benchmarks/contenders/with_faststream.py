"""faststream-outbox relaying to a quorum queue, with a FastStream worker."""

import asyncio
from contextlib import asynccontextmanager

from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue
from faststream_outbox import OutboxBroker, make_outbox_table
from sqlalchemy import MetaData
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.contenders import BROKER, NAME, STORE, arrived, bare

DAEMONS = ("relay", "worker")
WORKERS = 32

table = make_outbox_table(MetaData())
queue = RabbitQueue(NAME, queue_type=QueueType.QUORUM, durable=True)
channel = Channel(prefetch_count=256, publisher_confirms=True)
rabbit = RabbitBroker(BROKER, default_channel=channel, logger=None, apply_types=False)


def connect(pool_size):
    url = f"postgresql+asyncpg://{STORE.partition('://')[2]}"
    engine = create_async_engine(url, pool_size=pool_size)
    return engine, OutboxBroker(engine, outbox_table=table, logger=None, apply_types=False)


async def setup():
    await bare.setup()
    engine, _ = connect(1)
    async with engine.begin() as connection:
        await connection.run_sync(table.metadata.create_all)
    await engine.dispose()


@asynccontextmanager
async def sender():
    async def send(state):
        async with engine.begin() as connection:
            await outbox.publish(state, queue=NAME, session=connection)

    engine, outbox = connect(16)
    yield send


async def relay():
    _, outbox = connect(WORKERS + 1)  # Each worker holds a connection, and so does the fetch loop.

    @rabbit.publisher(queue, persist=True)
    @outbox.subscriber(
        NAME,
        max_workers=WORKERS,
        fetch_batch_size=256,
        terminal_flush_batch_size=100,
        min_fetch_interval=0.01,
        max_fetch_interval=0.05,
    )
    async def forward(state):
        return state

    await rabbit.connect()
    await outbox.start()
    await asyncio.Future()


async def worker():
    @rabbit.subscriber(queue)
    async def handle(state):
        arrived(state)

    await rabbit.start()
    await asyncio.Future()
