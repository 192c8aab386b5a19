import json

from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled

from handoff_mq.integrations import openai_agents

set_tracing_disabled(True)


def model(world, name):
    return OpenAIChatCompletionsModel(name, world.client())


def support(world, stream=False, repeat=False, uses=None):
    @function_tool
    async def lookup(what: str) -> str:
        return await world.lookup(what)

    @function_tool(needs_approval=True)
    async def refund(cents: int) -> str:
        return await world.refund(cents)

    expert = Agent("expert", model=model(world, "expert"), tools=[lookup]).as_tool("expert", "Ask.")
    tools = [lookup, expert, openai_agents.tool(refund, repeat=repeat)]
    boss = Agent("boss", model=model(world, "boss"), tools=tools)

    async def ask(question):
        run = await openai_agents.run(boss, question, stream=stream, uses=uses, max_turns=200)
        return run.final_output, len(json.dumps(run.to_input_list()))

    return ask
