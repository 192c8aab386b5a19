"""One process begins a conversation, and hands its state to another."""

from pydantic_ai import Agent, ModelMessage
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel

from handoff_mq import HandoffMQ

mq = HandoffMQ()
writing = mq.channel("writing", list[ModelMessage], result=list[ModelMessage])


def weather(city: str) -> str:
    """Look up the weather."""
    return f"rain in {city}"


researcher = Agent(OpenAIResponsesModel("gpt-6.1-sol"), tools=[weather])
writer = Agent(AnthropicModel("claude-sonnet-4-6"))


@writing.publisher(key=lambda request_id: request_id)
async def start(request_id: str) -> list[ModelMessage]:
    return (await researcher.run("Do I need a coat?")).all_messages()


@writing.consumer
async def finish(history: list[ModelMessage]) -> list[ModelMessage]:
    return (await writer.run("Sum it up.", message_history=history)).all_messages()
