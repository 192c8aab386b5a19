"""One process begins a conversation, and hands its state to another."""

from dataclasses import dataclass
from typing import Any

from agents import Agent, OpenAIResponsesModel, Runner, RunState, TResponseInputItem, function_tool
from openai import AsyncOpenAI

from handoff_mq import HandoffMQ


@dataclass
class Paused:
    items: list[TResponseInputItem]
    run: dict[str, Any]


mq = HandoffMQ()
approval = mq.channel("approval", Paused, result=list[TResponseInputItem])


@function_tool(needs_approval=True)
def weather(city: str) -> str:
    """Look up the weather."""
    return f"rain in {city}"


model = OpenAIResponsesModel("gpt-6.1-sol", AsyncOpenAI())


def assistant() -> Agent:
    return Agent(name="assistant", model=model, tools=[weather])


@approval.publisher(key=lambda request_id: request_id)
async def start(request_id: str) -> Paused:
    run = await Runner.run(assistant(), "Do I need a coat?")
    return Paused(run.to_input_list(), run.to_state().to_json())


@approval.consumer
async def finish(paused: Paused) -> list[TResponseInputItem]:
    agent = assistant()
    state = await RunState.from_json(agent, paused.run)
    for call in state.get_interruptions():
        state.approve(call)
    items = (await Runner.run(agent, state)).to_input_list()
    items.append({"role": "user", "content": "And a hat?"})
    return (await Runner.run(agent, items)).to_input_list()
