"""Three agents in a chain, each with a business write, and a sink that is not idempotent."""

import asyncio
import time
import uuid

from handoff_mq import HandoffMQ
from integration.chaos import books, sabotage
from integration.chaos.business import Business

sabotage.apply()
mq, business = HandoffMQ(), Business()
channels = {agent: mq.channel(agent) for agent in books.AGENTS}


@mq.sink("notify", concurrency=64)
async def notify(state):
    books.write("notified", state["chain"])
    await asyncio.sleep(0.005)


def consume(agent, onward):
    @channels[agent].consumer(concurrency=32, max_attempts=10, backoff=0.2)
    async def handle(state, ctx):
        chain = state["chain"]
        if ctx.deadline and (late := time.time() - ctx.deadline.timestamp()) > 0.01:
            books.write("late", agent, chain, late)
        if chain % 10 == 3:
            await ctx.step("reserve", asyncio.sleep, 0.02)
            await ctx.checkpoint(state)
        if chain % 100 == 9:
            await ctx.step("charge", books.write, "charged", agent, chain, repeat=False)
        await asyncio.sleep(0.01)
        # Under a new key each time, so that a second send would not be taken for a duplicate.
        ctx.send_on_complete(onward, state, key=f"{chain}/{uuid.uuid4().hex}")
        async with business.writing(agent, chain, books.fingerprint(state)) as tx:
            await ctx.complete(chain, tx=tx)


for name, successor in zip(books.AGENTS, [*list(channels.values())[1:], notify], strict=True):
    consume(name, successor)
