"""A node that starts again pays for nothing twice, whatever its requests, threads and timeouts."""

import asyncio
import itertools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from handoff_mq import current
from handoff_mq.integrations import langgraph
from handoff_mq.integrations.langgraph import requests
from tests.frameworks.comparison import compare
from tests.frameworks.graph_scenes import Shop, crash_after_every_log_record, scene
from tests.frameworks.test_langgraph import answer_all, handling
from tests.frameworks.test_langgraph_calls import sent
from tests.frameworks.test_langgraph_compared import Log, chain
from tests.support.waiting import failure, result, until

EMPTY = {"log": []}


def drafts():
    return Shop(boss=lambda count: f"Draft {count}.")


async def answered(mq, handoff):
    await mq.drain()
    await handoff.signal((await handoff.waits())[0].name, True)
    await mq.drain()
    return handoff


async def approved(mq, work):
    """Runs a node that asks a person about what `work` gives, and so starts again."""

    async def node(state):
        interrupt(done := await work())
        return {"log": [done]}

    return await answered(mq, await handling(mq, chain(Log, node).compile()).send(EMPTY))


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S.%f", "%A, %B %d, %Y", "%c", "%d %b, %I:%M %p"])
async def test_a_prompt_that_differs_only_in_the_clock_gets_the_approved_replies(mq, form):
    shop, days = drafts(), itertools.count(step=29.3)

    async def work():
        now, ask = datetime(2027, 1, 2) + timedelta(next(days)), shop.model() | StrOutputParser()
        prompts = [[("system", f"Today:\n{now:{form}}."), ("user", topic)] for topic in "ab"]
        return [*await ask.abatch(prompts), await ask.ainvoke(prompts[0])]

    [replies] = (await result(await approved(mq, work)))["log"]
    assert sorted(replies) == ["Draft 1.", "Draft 2.", "Draft 3."] and len(shop.calls) == 3


@pytest.mark.parametrize("callee", ["model", "stream", "tool"])
async def test_any_other_change_to_a_request_is_a_mismatch_until_it_is_accepted(
    mq, monkeypatch, callee
):
    monkeypatch.setattr(requests, "GRACE", 0.05)
    shop = drafts()

    async def work():
        if callee == "tool":
            return shop.tool("pay").invoke({"cents": uuid.uuid4().int % 2**60})
        if callee == "stream":
            return "".join([one.text async for one in shop.model().astream(str(uuid.uuid4()))])
        return (await shop.model().ainvoke(str(uuid.uuid4()))).text

    dead = await failure(handoff := await approved(mq, work))
    assert dead.reason == "step_mismatch" and "'n0'" in dead.detail and len(shop.calls) == 1
    await mq.admin.replay(handoff.id, accept_changes=True)
    await mq.drain()
    assert await result(handoff) and len(shop.calls) == 1


async def test_a_new_call_may_start_before_the_recorded_call_beside_it(mq):
    shop, starts = drafts(), itertools.count()

    async def node(state):
        is_first, first_reply = next(starts) == 0, asyncio.Event()

        async def early():
            await asyncio.sleep(0 if is_first else 0.2)
            reply = await shop.model().ainvoke("a")
            first_reply.set()
            return reply.text

        async def late():
            if is_first:
                await first_reply.wait()
            interrupt("Go on?")
            return (await shop.model().ainvoke("b")).text

        return {"log": await asyncio.gather(early(), late())}

    handoff = await handling(mq, chain(Log, node).compile()).send(EMPTY)
    assert await answer_all(mq, handoff, bool) == {"log": ["Draft 1.", "Draft 2."]}


@pytest.mark.parametrize("is_a_graph", [False, True])
async def test_calls_in_a_plain_thread_pool_are_recorded(mq, is_a_graph):
    shop = Shop(boss=["Hello."])
    inner = chain(Log, lambda state: {"log": [shop.model().invoke(state["log"]).text]}).compile()

    def ask(text):
        return (
            inner.invoke({"log": [text]})["log"][1]
            if is_a_graph
            else shop.model().invoke(text).text
        )

    def node(state):
        with ThreadPoolExecutor(2) as pool:
            return {"log": [*pool.map(ask, "abc"), interrupt("Well?")]}

    handoff = await handling(mq, chain(Log, node).compile()).send(EMPTY)
    assert await answer_all(mq, handoff, bool) == {"log": [*["Hello."] * 3, True]}
    assert len(shop.calls) == 3


@pytest.mark.parametrize("then", ["interrupt", "wait", "call"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_timeout_stands_though_the_tool_ends_later(mq, is_async, then):
    shop, is_late = Shop(boss=[]), threading.Event()

    def slow() -> str:
        shop.calls.append("slow")
        return is_late.wait(10) and "in time"

    async def slow_too() -> str:
        return await asyncio.to_thread(slow)

    async def node(state):
        try:
            call = tool(slow_too if is_async else slow, description="Hangs.").ainvoke({})
            outcome = await asyncio.wait_for(call, 0.3)
        except TimeoutError:
            outcome = "late"
        is_late.set()
        await asyncio.sleep(0.1)
        if then == "call":
            await shop.tool("pay").ainvoke({})
        await current().wait("well", prompt="Well?") if then == "wait" else interrupt("Well?")
        return {"log": [outcome]}

    handoff = await answered(mq, await handling(mq, chain(Log, node).compile()).send(EMPTY))
    assert await result(handoff) == {"log": ["late"]} and shop.calls.count("slow") == 1


@pytest.mark.parametrize("method", ["stream", "astream", "astream_events", "a chain's events"])
async def test_a_stream_that_a_replay_would_leave_empty_is_refused_outside_a_step(mq, method):
    shop = Shop(boss=["Hello."])
    inner = chain(Log, lambda state: {"log": [shop.model().invoke("Hi.").text]}).compile()

    async def read():
        if method == "stream":
            return len(await asyncio.to_thread(lambda: list(inner.stream(EMPTY))))
        if method == "a chain's events":
            return len([one async for one in (shop.model() | StrOutputParser()).astream_events("")])
        return len([one async for one in getattr(inner, method)(EMPTY)])

    async def node(state):
        return {"log": [await (current().step("read", read) if state["log"] else read())]}

    channel = handling(mq, chain(Log, node).compile())
    handoff = await channel.send(EMPTY)
    await mq.drain()
    assert "read it in a step" in (await failure(handoff)).detail and not shop.calls
    handoff = await channel.send({"log": [0]})
    await mq.drain()
    assert (await result(handoff))["log"][1] and len(shop.calls) == 1


def side_by_side(*nodes):
    builder = StateGraph(Log)
    for node in nodes:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder.compile()


@pytest.mark.parametrize("how", ["itself", "in a tool", "not at all", "after an interrupt"])
async def test_a_node_that_starts_again_beside_another_never_repeats_its_change(mq, how):
    baskets = []

    async def quick(state, runtime):
        await until(
            lambda: runtime.context["basket"] or how in ("not at all", "after an interrupt")
        )
        runtime.context["basket"].append("tea")

    async def slow(state, runtime):
        add = partial(runtime.context["basket"].append, "jam")
        if how == "itself":
            add()
        elif how == "in a tool":
            await tool("add", description="Adds.")(lambda: add()).ainvoke({})
        await asyncio.sleep(0.2)
        if how == "after an interrupt":
            return interrupt("Well?") and add()
        await current().wait("well", prompt="Well?")

    def run():
        baskets.append([])
        return langgraph.run(side_by_side(quick, slow), EMPTY, context={"basket": baskets[-1]})

    handoff = await answered(mq, await sent(mq, run))
    if how == "itself":
        assert "'slow' has started again and changed" in (await failure(handoff)).detail
    else:
        assert await result(handoff)
        assert sorted(baskets[-1]) == ["jam", "tea"][how == "not at all" :]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_node_never_repeats_a_change_that_its_subgraph_has_recorded(mq, when):
    async def wait(state):
        await current().wait("well", prompt="Well?")

    inner = chain(Log, lambda state, runtime: runtime.context["basket"].append("tea"), wait)
    baskets = []

    async def outer(state, runtime):
        runtime.context["basket"] += ["jam"] * (when == "before")
        await inner.compile().ainvoke(state)
        runtime.context["basket"] += ["jam"] * (when == "after")

    def run():
        baskets.append([])
        return langgraph.run(side_by_side(outer), EMPTY, context={"basket": baskets[-1]})

    handoff = await answered(mq, await sent(mq, run))
    if when == "before":
        assert "'outer' has started again and changed" in (await failure(handoff)).detail
    else:
        assert await result(handoff) and baskets[-1] == ["tea", "jam"]


async def test_calls_in_a_plain_thread_pool_wait_for_their_permits(mq):
    shop, at_once = Shop(boss=["Hello."]), []

    async def slowly(name):
        at_once.append(len(shop.calls) - sum(one == 0 for one in at_once))
        await asyncio.sleep(0.1)
        at_once.append(0)

    def node(state):
        with ThreadPoolExecutor(3) as pool:
            return {"log": [one.text for one in pool.map(shop.model().invoke, "abc")]}

    shop._on_call, llm = slowly, mq.limit("llm", concurrency=1)
    handoff = await sent(mq, partial(langgraph.run, chain(Log, node).compile(), EMPTY, uses=llm))
    assert await result(handoff) and at_once == [1, 0] * 3


async def test_a_date_in_each_prompt_survives_a_crash_after_every_record(mq, monkeypatch):
    def scenario(is_durable):
        shop = drafts()

        def node(state):
            return {"log": [shop.model().invoke(f"It is {datetime.now()}.").text for _ in "ab"]}

        return scene(shop, is_durable, chain(Log, node).compile(), EMPTY)

    crash_after_every_log_record(monkeypatch)
    assert (await compare(mq, scenario)).output == [{"log": ["Draft 1.", "Draft 2."]}]
