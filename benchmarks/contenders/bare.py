"""aio-pika alone: a quorum queue, persistent and confirmed, with no outbox and no inbox."""

import asyncio
import json
from contextlib import asynccontextmanager

import aio_pika

from benchmarks.contenders import BROKER, NAME, arrived

DAEMONS = ("worker",)


async def declare(channel):
    return await channel.declare_queue(NAME, durable=True, arguments={"x-queue-type": "quorum"})


async def setup():
    async with await aio_pika.connect(BROKER) as connection:
        await declare(await connection.channel())


@asynccontextmanager
async def sender():
    async def send(state):
        message = aio_pika.Message(json.dumps(state).encode(), delivery_mode=2)
        await channel.default_exchange.publish(message, NAME)

    async with await aio_pika.connect(BROKER) as connection:
        channel = await connection.channel()
        yield send


async def worker():
    async def handle(message):
        arrived(json.loads(message.body))
        await message.ack()

    channel = await (await aio_pika.connect(BROKER)).channel()
    await channel.set_qos(prefetch_count=256)
    await (await declare(channel)).consume(handle)
    await asyncio.Future()
