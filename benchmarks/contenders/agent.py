"""What an agent does in `benchmarks.agents`, on any system. Nothing in it takes any time."""

import os

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.contenders import arrived
from benchmarks.contenders.chain import reply_to

IS_SUSPENDED = os.environ["BENCH_VARIANT"] == "suspended"
WORKLOAD = "chat" if IS_SUSPENDED else os.environ["BENCH_VARIANT"]
STEPS, TOOL_TURNS = 30, 10


async def model(messages, info):
    turn = len(messages) // 2
    call = ToolCallPart("look_up", {"page": turn}, f"call-{turn}")
    return ModelResponse([call if turn < TOOL_TURNS else TextPart("done")])


async def look_up(page: int) -> str:
    return reply_to(page)["content"]


def tool_user(durability, tool):
    return Agent(FunctionModel(model), name="agent", tools=[tool], capabilities=[durability])


async def answer(messages, number):
    """The step that follows a signal."""
    arrived({"number": number})
    return reply_to(messages)


def said(number):
    return {"role": "user", "content": f"Tell me more about point {number}."}
