"""The workloads of `benchmarks.agents` as `async` workflows of DBOS.

Its integration with pydantic-ai records only the model's calls, so the tool is made a step too.
"""

import asyncio
import itertools
from contextlib import asynccontextmanager

from dbos import DBOS, DBOSClient
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.contenders import NAME, agent, arrived, chain, with_dbos
from benchmarks.contenders.agent import STEPS, WORKLOAD, said

DAEMONS = with_dbos.DAEMONS
setup = with_dbos.setup
ask_model, answer = DBOS.step()(chain.ask_model), DBOS.step()(agent.answer)
tool_user = agent.tool_user(DBOSDurability(), DBOS.step()(agent.look_up))


@DBOS.workflow(name="steps")
async def steps(state):
    messages = state["messages"].copy()
    for _ in range(STEPS):
        messages.append(await ask_model(messages))
    arrived(state)


@DBOS.workflow(name="tools")
async def tools(state):
    await tool_user.run(state["messages"][0]["content"])
    arrived(state)


@DBOS.workflow(name="chat")
async def chat(state):
    messages = state["messages"].copy()
    for turn in itertools.count():
        messages.append(await answer(messages, turn))
        messages.append(await DBOS.recv_async(timeout_seconds=600))


@asynccontextmanager
async def sender():
    client, handle = DBOSClient(system_database_url=with_dbos.URL), None

    async def send(state):
        nonlocal handle
        if WORKLOAD == "chat" and (turn := state["number"]):
            await client.send_async(handle.workflow_id, said(turn))
        else:
            options = {"queue_name": NAME, "workflow_name": WORKLOAD}
            handle = await client.enqueue_async(options, chain.own_history(state))

    yield send


async def worker():
    """Launched on a running loop, DBOS runs its workflows there, and so on uvloop as ours are."""
    with_dbos.launch()
    await asyncio.Future()
