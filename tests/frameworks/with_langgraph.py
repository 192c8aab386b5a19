import json

from langchain.agents import create_agent
from langchain_core.messages import messages_to_dict
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.types import interrupt

from handoff_mq.integrations import langgraph


def model(world, name):
    return ChatOpenAI(
        model=name, api_key="test", http_async_client=world.http_client(), max_retries=0
    )


def support(world, stream=False, repeat=False, uses=None):
    @tool
    async def lookup(what: str) -> str:
        """Look something up."""
        return await world.lookup(what)

    @tool
    async def refund(cents: int) -> str:
        """Pay."""
        is_approved = interrupt({"tool": "refund", "arguments": {"cents": cents}})
        return await world.refund(cents) if is_approved else "declined"

    @tool
    async def expert(input: str) -> str:
        """Ask the expert."""
        return (await inner.ainvoke({"messages": [("user", input)]}))["messages"][-1].text

    inner = create_agent(model(world, "expert"), [lookup])
    boss = create_agent(
        model(world, "boss"), [lookup, expert, langgraph.tool(refund, repeat=repeat)]
    )

    async def ask(question):
        state = await langgraph.run(
            boss, {"messages": [("user", question)]}, stream=stream, uses=uses
        )
        return state["messages"][-1].text, len(json.dumps(messages_to_dict(state["messages"])))

    return ask
