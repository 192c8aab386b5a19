"""Each framework's model calls go through a limit, and a provider's 429 postpones the handoff."""

import importlib
from collections import Counter

import httpx2
import pytest
from langgraph.graph import START, MessagesState, StateGraph
from openai import RateLimitError
from pydantic_ai import Agent
from pydantic_ai.models.fallback import FallbackModel

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.integrations.langgraph import run
from handoff_mq.integrations.providers import refusals
from handoff_mq.integrations.pydantic_ai import Durable
from handoff_mq.integrations.runs import Run
from handoff_mq.limits.limiter import read_usage
from handoff_mq.testing import Sandbox
from tests.frameworks import with_langgraph, with_pydantic_ai
from tests.frameworks.provider import ANSWER, World
from tests.frameworks.test_each import NAMES
from tests.support import inside
from tests.support.waiting import failure, result

SCRIPTS = {
    "boss": [[("lookup", {"what": "order"})], [("expert", {"input": "Fair?"})], ANSWER],
    "expert": ["It is fair."],
}
ONCE = Counter(["boss 0", "lookup order", "boss 1", "expert 0", "boss 2"])


@pytest.fixture(params=NAMES)
def framework(request):
    return importlib.import_module(f"tests.frameworks.with_{request.param}")


def refusal(code="rate_limit_exceeded", **headers):
    error = {"message": "Slow down.", "type": code, "code": code}
    return httpx2.Response(429, headers=headers, json={"error": error})


async def usage_of(mq):
    return (await read_usage(inside.repository(mq), "llm", BRIEF))[0]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_model_call_takes_a_permit_and_settles_from_its_reply(mq, framework, stream):
    world, channel = World(SCRIPTS), mq.channel("c")
    limit = mq.limit("llm", rate="100/h", tokens="5000/h", concurrency=1)
    channel.consumer(max_attempts=1)(framework.support(world, stream, uses=limit))
    handoff = await channel.send("Refund me. " * 100)
    await mq.drain()
    assert ((await result(handoff))[0], Counter(world.calls)) == (ANSWER, ONCE)
    usage = await usage_of(mq)
    assert (usage.calls.used, usage.tokens.used, usage.holders) == (4, 4 * 12, {})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("headers", [{"retry-after": "600"}, {}])
async def test_a_429_uses_no_attempt_and_repeats_no_call(mq, framework, stream, headers):
    world, channel, limit = World(SCRIPTS), mq.channel("c"), mq.limit("llm")
    world.refusals["boss", 2] = refusal(**headers)
    channel.consumer(max_attempts=1)(framework.support(world, stream, uses=limit))
    with Sandbox(mq) as sandbox:
        handoff = await channel.send("Refund me.")
        await sandbox.drain()
        if headers:
            assert "RetryAfter: try again in 10m" in (await mq.admin.show(handoff.id))["why"]
            assert (await usage_of(mq)).held_until > inside.repository(mq).clock.now() + 500_000
        await sandbox.drain(through_waits=True)
        assert ((await result(handoff))[0], Counter(world.calls)) == (ANSWER, ONCE)


@pytest.mark.parametrize("name", ["pydantic_ai", "openai_agents"])
async def test_a_long_wait_suspends_the_agent(mq, name):
    framework = importlib.import_module(f"tests.frameworks.with_{name}")
    scripts = {"boss": [[("lookup", {"what": "order"})], ANSWER]}
    world, channel = World(scripts), mq.channel("c")
    channel.consumer(max_attempts=1)(framework.support(world, uses=mq.limit("llm", rate="1/h")))
    with Sandbox(mq) as sandbox:
        handoff = await channel.send("Refund me.")
        await sandbox.drain()
        assert (await handoff.status()).execution == "suspended"
        await sandbox.drain(through_waits=True)
        assert (await result(handoff))[0] == ANSWER
    assert world.calls == ["boss 0", "lookup order", "boss 1"]


async def test_an_account_without_credit_is_a_failure(mq, framework):
    world, channel = World(SCRIPTS), mq.channel("c")
    world.refusals["boss", 0] = refusal("insufficient_quota")
    channel.consumer(max_attempts=1)(framework.support(world))
    handoff = await channel.send("Refund me.")
    await mq.drain()
    assert (await failure(handoff)).reason == "handler_failed"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"Retry-After": text}, None) for text in ("soon", "", "1e999")],
    ],
)
def test_the_header_is_read_in_each_of_its_forms(headers, seconds):
    response = httpx2.Response(429, headers=headers)
    [found] = refusals(httpx2.HTTPStatusError("", request=None, response=response))
    assert found.seconds == seconds


async def test_a_429_from_every_model_of_a_fallback_postpones(mq):
    world, channel = World({"a": ["A"], "b": ["B"]}), mq.channel("c")
    world.refusals = {(name, 0): refusal(**{"retry-after": "600"}) for name in "ab"}
    model = FallbackModel(*(with_pydantic_ai.model(world, name) for name in "ab"))
    agent = Agent(model, capabilities=[Durable(mq.limit("llm"))])

    @channel.consumer(max_attempts=1)
    async def handle(question):
        return (await agent.run(question)).output

    with Sandbox(mq) as sandbox:
        handoff = await channel.send("Hello")
        await sandbox.drain()
        assert (await usage_of(mq)).held_until > inside.repository(mq).clock.now() + 500_000
        await sandbox.drain(through_waits=True)
        assert await result(handoff) == "A"


async def test_a_429_that_a_fallback_has_survived_holds_nothing_in_a_replay(mq):
    channel, limit, world = mq.channel("c"), mq.limit("llm"), World({"a": ["A"]})
    world.refusals["a", 0] = refusal(**{"retry-after": "600"})

    async def ask():
        await world.client().chat.completions.create(model="a", messages=[])

    @channel.consumer(max_attempts=1)
    async def handle(_, ctx):
        recorded = await Run.begin("agent", uses=limit)
        with pytest.raises(RateLimitError):
            await recorded.step("model", ask, request="Hello")
        await ctx.sleep("next day", "1d")

    with Sandbox(mq) as sandbox:
        handoff = await channel.send(None)
        await sandbox.drain()
        held_until = (await usage_of(mq)).held_until
        await sandbox.drain(through_waits=True)
        await result(handoff)
        assert (await usage_of(mq)).held_until <= held_until > 0


async def through_a_node(mq, node, limit):
    graph = StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile()

    async def handle(question):
        return (await run(graph, {"messages": [question]}, uses=limit))["messages"][-1].text

    channel = mq.channel("c")
    channel.consumer(max_attempts=1)(handle)
    handoff = await channel.send("Hello")
    await mq.drain()
    return handoff


async def test_a_hold_does_not_keep_a_node_from_its_fallback(mq):
    world = World({"a": ["A"], "b": ["B"]})
    world.refusals["a", 0] = refusal(**{"retry-after": "600"})
    first, second = (with_langgraph.model(world, name) for name in "ab")

    async def node(state):
        return {"messages": [await first.with_fallbacks([second]).ainvoke(state["messages"])]}

    assert await result(await through_a_node(mq, node, mq.limit("llm"))) == "B"
    assert (await usage_of(mq)).held_until > inside.repository(mq).clock.now() + 500_000


async def test_a_node_may_not_wait_for_its_own_permits(mq):
    model = with_langgraph.model(World({"a": ["A"]}), "a")

    async def node(state, config):
        await model.agenerate([state["messages"]] * 3, callbacks=config["callbacks"])

    handoff = await through_a_node(mq, node, mq.limit("llm", concurrency=2))
    assert "use abatch" in (await failure(handoff)).detail
