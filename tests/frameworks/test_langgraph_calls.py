"""A node that starts again gets from each call just what it got before, or the run is refused."""

import asyncio
from collections import Counter, OrderedDict
from functools import partial
from typing import Any

import httpx2
import pytest
from langchain.agents import create_agent, middleware
from langchain_core.callbacks import UsageMetadataCallbackHandler, get_usage_metadata_callback
from langchain_core.documents import Document
from langchain_core.language_models import LLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from handoff_mq.integrations import langgraph
from tests.frameworks.comparison import compare
from tests.frameworks.graph_scenes import GO, THREAD, Shop, crash_after_every_log_record, scene
from tests.frameworks.test_langgraph_compared import PAY, Log, Verdict, chain
from tests.support.waiting import failure, result

NODES = []


class Plain:
    pass


def makes(*calls):
    return lambda work: NODES.append(pytest.param(work, calls, id=work.__name__))


def returning(shop, value, **options):
    return tool("get", description="Gets.", **options)(lambda: shop.calls.append("get") or value)


@makes("get")
async def values_that_langgraph_would_flatten(shop):
    return repr(await returning(shop, [Counter("aa"), OrderedDict(a=(1,)), {(1, 2)}]).ainvoke({}))


@makes("get")
async def a_model_in_an_artifact(shop):
    get = returning(shop, ("Found.", [Verdict(cents=1)]), response_format="content_and_artifact")
    return repr(get.invoke({"type": "tool_call", "name": "get", "args": {}, "id": "1"}).artifact)


@makes("add")
async def a_tool_that_changes_its_argument(shop):
    @tool(description="Adds.")
    def add(basket: Any):
        shop.calls.append("add")
        basket.append("tea")

    add.invoke({"basket": (basket := [])})
    return basket


@makes("boss 0")
async def a_chain_with_metadata_of_its_own(shop):
    return await (shop.model() | StrOutputParser()).ainvoke("Hi.", {"metadata": {"user": "ann"}})


@makes("search", "complete")
async def a_retriever_and_a_completion_model(shop):
    class Search(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return shop.calls.append("search") or [Document(query)]

    class Complete(LLM):
        _llm_type = "test"

        def _call(self, prompt, stop=None, run_manager=None, **_):
            return shop.calls.append("complete") or prompt.upper()

    return await Complete().ainvoke((await Search().ainvoke("tea"))[0].page_content)


@makes("boss 0")
async def a_stream_that_is_left_early(shop):
    return next(chunk.text for chunk in shop.model().stream("Hi."))


@makes("broken fails")
async def the_half_of_a_stream_that_breaks_off(shop):
    text = ""
    try:
        async for chunk in shop.model("broken").astream("Hi."):
            text += chunk.text
    except Exception:
        return text


@makes("slow")
async def a_call_that_its_node_times_out(shop):
    @tool(description="Hangs.")
    async def slow():
        shop.calls.append("slow")
        await asyncio.Future()

    try:
        return await asyncio.wait_for(slow.ainvoke({}), 0.2)
    except TimeoutError:
        return "late"


@makes("boss 0")
async def usage_that_is_counted_in_a_node(shop):
    with get_usage_metadata_callback() as counter:
        await shop.model().ainvoke("Hi.")
    return counter.usage_metadata["boss"]["total_tokens"]


async def half():
    yield b'data: {"choices": [{"index": 0, "delta": {"content": "It is appro"}}]}\n\n'
    raise httpx2.ReadError("reset")


@pytest.mark.parametrize(("work", "calls"), NODES)
async def test_a_node_gets_the_same_again(mq, monkeypatch, work, calls):
    def scenario(is_durable):
        shop = Shop(boss=["Hello there."], broken=lambda _: httpx2.Response(200, content=half()))

        async def node(state):
            return {"log": [await work(shop), await shop.tool("pay").ainvoke({})]}

        return scene(shop, is_durable, chain(Log, node).compile(), {"log": []})

    crashes = crash_after_every_log_record(monkeypatch)
    outcome = await compare(mq, scenario)
    assert outcome.world[0] == sorted([*calls, "pay 0"]) and outcome.output[0]["log"][0] and crashes


async def test_a_counter_around_the_run_has_each_reply_once_with_a_tool_selector(mq, monkeypatch):
    def scenario(is_durable):
        shop, config = Shop(boss=[PAY, "Paid."], picker=['{"tools": ["pay"]}']), dict(THREAD)
        picker = middleware.LLMToolSelectorMiddleware(model=shop.model("picker"))
        agent = create_agent(shop.model(), [shop.tool("pay")], middleware=[picker])
        played = scene(shop, is_durable, agent, config=config)

        async def play(first=played.play):
            config["callbacks"] = [counter := UsageMetadataCallbackHandler()]
            await first()
            return {name: one["total_tokens"] for name, one in counter.usage_metadata.items()}

        played.play = play
        return played

    crash_after_every_log_record(monkeypatch)
    assert (await compare(mq, scenario)).output == {"boss": 24, "picker": 24}


async def test_each_node_changes_the_context_once(mq, monkeypatch):
    def scenario(is_durable):
        def add(state, runtime):
            runtime.context["basket"].append("tea")

        graph, context = chain(Log, add, add).compile(), {}
        played = scene(Shop(boss=[]), is_durable, graph, {"log": []}, context=context)

        async def play(first=played.play):
            context.update(basket=(basket := []))
            await first()
            return basket

        played.play = play
        return played

    crash_after_every_log_record(monkeypatch)
    assert (await compare(mq, scenario)).output == ["tea", "tea"]


def local_model():
    class Local(BaseModel):
        cents: int = 1

    return Local()


async def sent(mq, run):
    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(_):
        return len(await run())

    handoff = await channel.send(None)
    await mq.drain()
    return handoff


@pytest.mark.parametrize("make", [Plain, local_model])
@pytest.mark.parametrize("place", ["the tool get", "the context's 'kept'", "'log'"])
async def test_a_value_that_cannot_be_stored_is_a_dead_letter_that_names_it(mq, make, place):
    shop, value = Shop(boss=[]), make()
    keep = {
        "the tool get": lambda state: returning(shop, value).invoke({}) and None,
        "the context's 'kept'": lambda state, runtime: runtime.context.update(kept=value),
        "'log'": lambda state: {"log": [value]},
    }[place]
    graph = chain(Log, keep, lambda state: {"log": [shop.tool("pay").invoke({})]}).compile()
    handoff = await sent(mq, partial(langgraph.run, graph, {"log": []}, context={"kept": 0}))
    detail = (await failure(handoff)).detail
    assert place in detail and type(value).__name__ in detail and "pay 0" not in shop.calls


async def test_a_models_stream_of_events_is_refused_before_it_is_asked(mq):
    shop = Shop(boss=["Hello there."])
    graph = chain(Log, lambda state: shop.model().stream_events("Hi.", version="v3")).compile()
    handoff = await sent(mq, partial(langgraph.run, graph, {"log": []}))
    assert "stream_events" in (await failure(handoff)).detail and not shop.requests


async def test_a_thread_that_is_to_be_saved_only_at_the_end_is_refused(mq):
    agent = create_agent(Shop(boss=[]).model(), checkpointer=InMemorySaver())
    handoff = await sent(mq, partial(langgraph.run, agent, GO, THREAD, durability="exit"))
    assert "leave out durability" in (await failure(handoff)).detail


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_an_operator_can_refuse_the_middlewares_question_with_a_reason(mq, mode):
    shop = Shop(boss=[PAY, "Not paid."])
    review = middleware.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    agent = create_agent(shop.model(), [shop.tool("pay")], middleware=[review])
    handoff = await sent(mq, partial(langgraph.run, agent, GO))
    [wait] = await handoff.waits()
    await mq.admin.signal(handoff.id, wait.name, "no", reason="Too much.")
    await mq.drain()
    assert await result(handoff) and "pay 1" not in shop.calls
    assert "Too much." in shop.requests[-1]["messages"][-1]["content"]
