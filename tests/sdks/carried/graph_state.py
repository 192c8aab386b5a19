"""One process begins a conversation, and hands its state to another."""

from typing import Annotated, TypedDict

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AnyMessage, HumanMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode

from handoff_mq import HandoffMQ


class State(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]
    advice: str


mq = HandoffMQ()
acting = mq.channel("acting", State, result=State, partial=True)


def weather(city: str) -> str:
    """Look up the weather."""
    return f"rain in {city}"


model = ChatAnthropic(model="claude-sonnet-4-6").bind_tools([weather])


async def plan(state: State):
    return {"messages": [await model.ainvoke(state["messages"])]}


async def advise(state: State):
    reply = await model.ainvoke(state["messages"])
    return {"messages": [reply], "advice": reply.text}


@acting.publisher(key=lambda request_id: request_id)
async def start(request_id: str) -> State:
    graph = StateGraph(State).add_node(plan).add_edge(START, "plan")
    return await graph.compile().ainvoke({"messages": [HumanMessage("Do I need a coat?")]})


@acting.consumer
async def finish(state: State) -> State:
    graph = StateGraph(State).add_sequence([("tools", ToolNode([weather])), advise])
    return await graph.add_edge(START, "tools").compile().ainvoke(state)
