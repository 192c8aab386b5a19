"""What a tool changes in `deps` or in the run's context is changed again at a replay."""

from dataclasses import dataclass, field

import agents
import pydantic_ai
import pytest

from handoff_mq.integrations import openai_agents
from handoff_mq.integrations.pydantic_ai import Durable
from tests.frameworks import with_openai_agents, with_pydantic_ai
from tests.frameworks.provider import ANSWER, World
from tests.support.two_ways import answer, ending, start


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


async def shop_with_pydantic_ai(world, basket):
    async def add(run: pydantic_ai.RunContext[Basket], what: str) -> str:
        run.deps.items.append(what)
        return await world.lookup(what)

    model = with_pydantic_ai.model(world, "boss")
    agent = pydantic_ai.Agent(model, deps_type=Basket, tools=[add], capabilities=[Durable()])
    await agent.run("Shop.", deps=basket)


async def shop_with_openai_agents(world, basket):
    @agents.function_tool
    async def add(run: agents.RunContextWrapper[Basket], what: str) -> str:
        run.context.items.append(what)
        return await world.lookup(what)

    agent = agents.Agent("boss", model=with_openai_agents.model(world, "boss"), tools=[add])
    await openai_agents.run(agent, "Shop.", context=basket)


@pytest.mark.parametrize("shop", [shop_with_pydantic_ai, shop_with_openai_agents])
async def test_what_the_tools_put_in_the_basket_is_there_after_a_wait(mq, shop):
    world = World({"boss": [[("add", {"what": "tea"})], [("add", {"what": "milk"})], ANSWER]})

    async def handle(_, ctx):
        await shop(world, basket := Basket())
        await ctx.wait("go")
        return basket.items

    await answer(mq, handoff := await start(mq, "async def", handle))
    assert (await ending(handoff), len(world.calls)) == (["tea", "milk"], 5)
