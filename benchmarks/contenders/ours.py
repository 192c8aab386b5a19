"""handoff_mq with its default settings. BENCH_VARIANT chooses how it is called."""

import asyncio
import os
from contextlib import asynccontextmanager
from typing import TypedDict

from benchmarks.contenders import BROKER, NAME, STORE, arrived
from handoff_mq import HandoffMQ

VARIANT = os.environ.get("BENCH_VARIANT", "")
DAEMONS = ("relay", "worker")


class Message(TypedDict):
    role: str
    content: str


class Conversation(TypedDict):
    number: int
    messages: list[Message]


mq = HandoffMQ(STORE, BROKER, namespace=NAME, pack=1 if VARIANT == "pack=1" else None)
channel = mq.channel("bench", Conversation)


def pool():
    import asyncpg

    return asyncpg.create_pool(STORE, min_size=16, max_size=16, reset=lambda _: asyncio.sleep(0))


async def setup():
    await mq.admin.migrate()


@asynccontextmanager
async def sender():
    async def in_a_transaction(state):
        async with connections.acquire() as connection, connection.transaction():
            await channel.send(state, tx=connection)

    @channel.publisher(key=lambda state: state["number"])
    async def publish(state):
        return state

    if VARIANT == "tx":
        async with pool() as connections:
            yield in_a_transaction
    else:
        yield publish if VARIANT == "publisher" else channel.send


async def relay():
    async with mq._serving(0, consumers=False) as service:
        await service.until_failure()


async def worker():
    async def handle(state):
        arrived(state)

    async def complete_in_a_transaction(state, ctx):
        async with connections.acquire() as connection, connection.transaction():
            await ctx.complete(tx=connection)
        arrived(state)

    if VARIANT == "complete":
        connections = await pool()
        channel.consumer(concurrency=64)(complete_in_a_transaction)
    else:
        channel.consumer(concurrency=16 if VARIANT == "large" else 256)(handle)
    async with mq._serving(0, relay=False) as service:
        await service.until_failure()
