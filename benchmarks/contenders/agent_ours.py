"""The workloads of `benchmarks.agents` on handoff_mq, with its default settings."""

import itertools
import logging
from contextlib import asynccontextmanager

from benchmarks.contenders import BROKER, NAME, STORE, arrived
from benchmarks.contenders.agent import (
    IS_SUSPENDED,
    STEPS,
    WORKLOAD,
    answer,
    look_up,
    said,
    tool_user,
)
from benchmarks.contenders.chain import ask_model, own_history
from benchmarks.workloads import Conversation, Message
from handoff_mq import HandoffMQ
from handoff_mq.cli import app as command
from handoff_mq.integrations.pydantic_ai import Durable

DAEMONS = ("worker",)

mq = HandoffMQ(STORE, BROKER, namespace=NAME)
# A handler with a deadline does not linger, so each wake is like one after a long silence.
channel = mq.channel("agent", Conversation, ttl="1h" if IS_SUSPENDED else None)
agent = tool_user(Durable(), look_up)


async def steps(state, ctx):
    messages = state["messages"].copy()
    for turn in range(STEPS):
        messages.append(await ctx.step(f"turn {turn}", ask_model, messages))
    arrived(state)


async def tools(state):
    await agent.run(state["messages"][0]["content"])
    arrived(state)


async def chat(state, ctx):
    messages = state["messages"].copy()
    for turn in itertools.count():
        messages.append(await ctx.step(f"answer {turn}", answer, messages, turn))
        messages.append(await ctx.wait(f"turn {turn + 1}", Message))


async def setup():
    await mq.admin.migrate()


@asynccontextmanager
async def sender():
    handoff = None

    async def send(state):
        nonlocal handoff
        if WORKLOAD == "chat" and (turn := state["number"]):
            await handoff.signal(f"turn {turn}", said(turn))
        else:
            handoff = await channel.send(own_history(state))

    yield send


def worker():
    logging.disable(logging.INFO)
    channel.consumer(concurrency=100)({"steps": steps, "tools": tools, "chat": chat}[WORKLOAD])
    command(["worker", f"{__name__}:mq"])
