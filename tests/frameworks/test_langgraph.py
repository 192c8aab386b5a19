import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from handoff_mq import current
from handoff_mq.integrations import langgraph
from handoff_mq.integrations.langgraph.saver import JournalSaver
from handoff_mq.integrations.runs import Run
from tests.frameworks.provider import ANSWER, World
from tests.frameworks.with_langgraph import model
from tests.shared.events.test_events import collect, standing
from tests.support.docs import python_blocks
from tests.support.waiting import failure, result


class Log(TypedDict):
    log: Annotated[list, operator.add]


def handling(mq, graph, *arguments, fails_once=False):
    @(channel := mq.channel("c")).consumer(backoff=0, max_attempts=2)
    async def handle(input, ctx):
        output = await langgraph.run(graph, input, *arguments)
        assert not fails_once or ctx.attempt > 1
        return output

    return channel


async def answer_all(mq, handoff, answer):
    await mq.drain()
    while waits := await handoff.waits():
        assert (await handoff.status()).execution == "suspended"
        await handoff.signal(waits[0].name, answer(waits[0].prompt))
        await mq.drain()
    return await result(handoff)


async def test_the_checkpointer_conforms(mq):
    channel, reports = mq.channel("c"), []

    @checkpointer_test(name="handoff_mq")
    async def saver():
        yield JournalSaver(await Run.begin("conformance"))

    @channel.consumer
    async def handle(state):
        reports.append(await validate(saver))

    await channel.send(0)
    await mq.drain()
    results = reports[0].results.values()
    assert [failure for one in results for failure in one.failures] == []
    assert reports[0].passed_all_base() and sum(one.tests_passed for one in results) == 58


async def test_parallel_and_repeated_interrupts_in_subgraphs_and_blocking_nodes(mq):
    ran = []

    def twice(state):
        ran.append("twice")
        return {"log": [interrupt("first") + interrupt("second")]}

    def quiet(state):
        ran.append("quiet")
        get_stream_writer()("progress")
        return {"log": ["quiet"]}

    inner = StateGraph(Log).add_sequence([quiet, twice]).add_edge(START, "quiet").compile()
    graph = StateGraph(Log).add_node("outer", lambda state: inner.invoke(state))
    graph.add_node("other", lambda state: {"log": [interrupt("other")]})
    graph = graph.add_edge(START, "outer").add_edge(START, "other").compile()
    handoff = await handling(mq, graph, fails_once=True).send({"log": []})
    output = await answer_all(mq, handoff, str.upper)
    assert sorted(output["log"]) == ["FIRSTSECOND", "OTHER", "quiet"]
    assert ran == ["quiet"] + ["twice"] * 3  # as often as LangGraph itself runs it
    assert standing(await collect(handoff)) == ["progress"]


async def test_the_tasks_of_the_functional_api(mq):
    ran = []

    @task
    async def double(number):
        ran.append(number)
        return 2 * number

    @entrypoint()
    async def flow(numbers):
        doubled = [await future for future in [double(number) for number in numbers]]
        return sum(doubled) + interrupt("how many more?")

    handoff = await handling(mq, flow, fails_once=True).send([1, 2])
    assert await answer_all(mq, handoff, lambda _: 10) == 16
    assert ran == [1, 2]


async def test_langchains_own_approvals(mq):
    world = World({"boss": [[("refund", {"cents": 1})], ANSWER]})
    refund = tool("refund", description="Pay.")(world.refund)
    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    agent = create_agent(model(world, "boss"), [refund], middleware=middleware)
    handoff = await handling(mq, agent).send({"messages": [("user", "Go.")]})
    output = await answer_all(mq, handoff, lambda _: {"decisions": [{"type": "approve"}]})
    assert output["messages"][-1].text == ANSWER and world.calls == ["boss 0", "refund", "boss 1"]


async def test_each_call_of_a_tool_node_can_be_a_step(mq):
    world, calls = World({"boss": [[("pay", {}), ("flaky", {})]]}), []

    @tool
    def pay() -> str:
        """Pay."""
        calls.append("pay")
        return "paid"

    @tool
    def flaky() -> str:
        """Fail at first."""
        calls.append("flaky")
        assert calls.count("flaky") > 1
        return "fine"

    async def plan(state):
        return {"messages": [await model(world, "boss").ainvoke(state["messages"])]}

    tools = ToolNode([langgraph.tool(pay, repeat=False), flaky])
    graph = StateGraph(MessagesState).add_sequence([plan, ("tools", tools)]).add_edge(START, "plan")
    handoff = await handling(mq, graph.compile()).send({"messages": [("user", "Go.")]})
    await mq.drain()
    assert [message.text for message in (await result(handoff))["messages"][2:]] == ["paid", "fine"]
    assert sorted(calls) == ["flaky", "flaky", "pay"] and len(world.calls) == 1


async def test_a_node_can_ask_another_agent(mq):
    helpers = mq.channel("helpers")
    helpers.consumer(lambda state, ctx: ctx.wait("go"))

    async def delegate(state):
        return {"log": [await current().ask("help", helpers, 0)]}

    graph = StateGraph(Log).add_node(delegate).add_edge(START, "delegate").compile()
    handoff = await handling(mq, graph).send({"log": []})
    await mq.drain()
    assert (await handoff.status()).execution == "suspended"
    await mq.admin.signal((await mq.admin.chain(handoff.id))[1].id, "go", "7")
    await mq.drain()
    assert await result(handoff) == {"log": [7]}


async def test_a_step_before_a_nodes_wait_is_paid_once_however_often_a_sibling_wakes(mq):
    paid = []

    async def review(state):
        await current().step("draft", paid.append, "draft")
        return {"log": [await current().wait("approval", str, timeout="2d")]}

    async def other(state):
        return {"log": [await current().wait("other", str)]}

    graph = StateGraph(Log).add_node(review).add_node(other)
    graph = graph.add_edge(START, "review").add_edge(START, "other").compile()
    handoff = await handling(mq, graph).send({"log": []})
    for name in ("other", "approval"):
        await mq.drain()
        assert (await handoff.status()).execution == "suspended"
        await handoff.signal(name, name)
    await mq.drain()
    assert sorted((await result(handoff))["log"]) == ["approval", "other"] and paid == ["draft"]


async def test_the_recipes_node_can_be_visited_again(mq):
    class Review(TypedDict, total=False):
        topic: str
        verdict: str
        visits: int

    paid = []
    exec(python_blocks("docs/recipes/langgraph.md")[1], recipe := {"write_draft": paid.append})
    graph = StateGraph(Review).add_node(recipe["review"]).add_edge(START, "review")
    graph.add_conditional_edges("review", lambda s: "review" if s["verdict"] == "redo" else END)
    handoff = await handling(mq, graph.compile()).send({"topic": "tea"})
    for name, verdict in (("verdict 1", "redo"), ("verdict 2", "fine")):
        await mq.drain()
        assert await handoff.signal(name, verdict)
    await mq.drain()
    assert await result(handoff) == {"topic": "tea", "verdict": "fine", "visits": 2}
    assert paid == ["tea", "tea"]


async def test_a_graphs_own_thread_is_continued_and_gets_each_run_once(mq):
    graph = StateGraph(Log).add_node("count", lambda state: {"log": [len(state["log"])]})
    graph = graph.add_edge(START, "count").compile(InMemorySaver())
    thread = {"configurable": {"thread_id": "ada"}}
    await graph.ainvoke({"log": ["outside"]}, thread)
    channel = handling(mq, graph, thread, fails_once=True)
    for said in ("first", "second"):
        await channel.send({"log": [said]})
        await mq.drain()
    assert (await graph.aget_state(thread)).values["log"] == ["outside", 1, "first", 3, "second", 5]


async def test_a_breakpoint_is_refused(mq):
    graph = StateGraph(Log).add_node("pay", lambda state: {"log": ["paid"]}).add_edge(START, "pay")
    handoff = await handling(mq, graph.compile(interrupt_before=["pay"])).send({"log": []})
    await mq.drain()
    assert "use interrupt()" in (await failure(handoff)).detail


async def test_a_retry_gives_a_runaway_graph_no_more_steps(mq):
    builder, ran, config = StateGraph(Log), [], {"recursion_limit": 4}
    builder.add_node("spin", lambda state: ran.append(1) or {"log": [1]}).add_edge(START, "spin")
    builder.add_conditional_edges("spin", lambda s: "spin" if len(s["log"]) < 6 else "__end__")
    sent = await handling(mq, builder.compile(), config).send({"log": []})
    await mq.drain()
    assert "GraphRecursionError" in (await failure(sent)).detail and len(ran) == 4
    config["recursion_limit"] = 10
    await mq.admin.replay(sent.id)
    await mq.drain()
    assert await result(sent) == {"log": [1] * 6} and len(ran) == 6


@pytest.mark.parametrize("options", [{"stream_mode": "updates"}, {"version": "v2"}, {}])
async def test_what_a_run_cannot_honour_is_named(mq, options):
    graph = StateGraph(Log).add_node("a", lambda state: {}).add_edge(START, "a").compile()

    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(input):
        await langgraph.run(graph if options else graph.with_retry(), input, **options)

    sent = await channel.send({"log": []})
    await mq.drain()
    assert next(iter(options), "compiled graph") in (await failure(sent)).detail.splitlines()[0]
