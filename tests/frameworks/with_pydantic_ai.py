from pydantic_ai import Agent, ModelMessagesTypeAdapter, Tool, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from handoff_mq.integrations.pydantic_ai import Durable


def model(world, name, **options):
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=world.client()), **options)


def support(world, stream=False, repeat=False, uses=None):
    """Returns a function from a question to the answer and the conversation's size."""

    async def lookup(what: str) -> str:
        return await world.lookup(what)

    async def refund(cents: int) -> str:
        return await world.refund(cents)

    async def expert(input: str) -> str:
        return (await inner.run(input)).output

    inner = Agent(model(world, "expert"), tools=[lookup], capabilities=[Durable(uses)])
    tools = [lookup, expert, Tool(refund, requires_approval=True, metadata={"repeat": repeat})]
    boss = Agent(model(world, "boss"), tools=tools, capabilities=[Durable(uses, stream=stream)])

    async def ask(question):
        run = await boss.run(question, usage_limits=UsageLimits(request_limit=200))
        return run.output, len(ModelMessagesTypeAdapter.dump_json(run.all_messages()))

    return ask
