"""`python -m benchmarks.long_runs [--rounds N] [NAME]...`: long agent runs, against the framework.

The bare run asks nobody, and writes to no disk. Ours is on PostgreSQL, with the worker and whoever
approves in this process, whose CPU time is what is compared. Models and tools take no time.
"""

import argparse
import asyncio
import os
import time
import uuid
from functools import partial

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.agents import spread
from benchmarks.stores import store
from handoff_mq import HandoffMQ
from handoff_mq.integrations import langgraph
from handoff_mq.integrations.pydantic_ai import Durable

APPROVAL_EVERY, LOOK_SECONDS = 10, 0.1


async def look_up() -> str:
    """Returns 1 KB that has not been seen before."""
    return os.urandom(500).hex()


def with_pydantic_ai(turns, is_durable):
    async def model(messages, info):
        turn = len(messages) // 2
        tool = "pay" if (turn + 1) % APPROVAL_EVERY == 0 else "look_up"
        call = ToolCallPart(tool, {}, f"call-{turn}")
        return ModelResponse([call if turn < turns else TextPart("done")])

    agent = Agent(FunctionModel(model), tools=[look_up], capabilities=[Durable()] * is_durable)
    agent.tool_plain(name="pay", requires_approval=is_durable)(look_up)

    async def run(question: str) -> str:
        return (await agent.run(question, usage_limits=UsageLimits(request_limit=None))).output

    return run


class ScriptedModel(BaseChatModel):
    turns: int
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        turn = len(messages) // 2
        call = {"name": "look_up", "args": {}, "id": f"call-{turn}"}
        reply = AIMessage("", tool_calls=[call]) if turn < self.turns else AIMessage("done")
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, *args, **options):
        return self._generate(messages)


def with_langgraph(turns, is_durable, saver=lambda: None):
    checkpointer = saver()
    graph = create_agent(ScriptedModel(turns=turns), [look_up], checkpointer=checkpointer)
    config = checkpointer and {"configurable": {"thread_id": "thread"}}

    async def run(question: str) -> str:  # outside a handler, this is `graph.ainvoke`
        state = await langgraph.run(graph, {"messages": [question]}, config)
        return state["messages"][-1].content

    return run


ROWS = {
    "pydantic-ai": ("pydantic-ai, 150 turns with 15 approvals", with_pydantic_ai, 150),
    "langgraph": ("LangGraph, 300 turns", with_langgraph, 300),
    "saver": (
        "The same, with an `InMemorySaver` of its own",
        partial(with_langgraph, saver=InMemorySaver),
        300,
    ),
}


async def approve_all(handoff):
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        for wait in await handoff.waits():
            await handoff.signal(wait.name, True)


async def in_a_handler(run, url):
    mq = HandoffMQ(url, "embedded", namespace=f"b{uuid.uuid4().hex[:10]}")
    questions = mq.channel("questions", str, result=str)
    questions.consumer(run)
    await mq.admin.migrate()
    async with mq.running(), asyncio.TaskGroup() as tasks:
        began = time.process_time()
        handoff = await questions.send("question")
        approving = tasks.create_task(approve_all(handoff))
        assert await handoff.result(timeout=600) == "done"
        approving.cancel()
        taken = time.process_time() - began
    await mq.close()
    return taken


async def measure(make, turns, url):
    bare, began = make(turns, is_durable=False), time.process_time()
    assert await bare("question") == "done"
    return time.process_time() - began, await in_a_handler(make(turns, is_durable=True), url)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["LANGSMITH_TRACING"] = "false"
    print("| CPU seconds | Bare | In a handler | Ratio |\n|---|---|---|---|")
    with store("postgres") as (url, _):
        for label, make, turns in map(ROWS.get, options.names):
            asyncio.run(measure(make, APPROVAL_EVERY, url))  # to warm up
            rounds = [asyncio.run(measure(make, turns, url)) for _ in range(options.rounds)]
            cells = [*zip(*rounds, strict=True), [ours / bare for bare, ours in rounds]]
            print("|", " | ".join([label, *(spread(cell, ".2f") for cell in cells)]), "|")


if __name__ == "__main__":
    main()
