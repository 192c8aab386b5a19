"""What a graph meets only in a handler: failed attempts, timeouts, deploys and other handoffs."""

import asyncio
import contextvars
from typing import Annotated

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from typing_extensions import TypedDict

from handoff_mq import current
from handoff_mq.integrations import langgraph
from handoff_mq.testing import Sandbox
from tests.frameworks.comparison import compare, durable
from tests.frameworks.graph_scenes import (
    GO,
    THREAD,
    Shop,
    crash_after_every_log_record,
    outage,
    scene,
)
from tests.frameworks.test_langgraph import answer_all, handling
from tests.frameworks.test_langgraph_compared import AT_ONCE, PAY, Log, Verdict, chain
from tests.shared.events.test_events import collect, standing
from tests.support.waiting import failure, result

EMPTY = {"log": []}


def ask(state):
    return {"log": [interrupt("May I?")]}


def calling(*names):
    calls = [{"name": name, "args": {}, "id": name} for name in names]
    return {"messages": [AIMessage("", tool_calls=calls)]}


async def drained(mq, channel, input):
    handoff = await channel.send(input)
    await mq.drain()
    return handoff


async def test_a_failed_attempt_asks_again_for_a_malformed_reply(mq):
    shop = Shop(boss=lambda count: "forty" if count == 1 else '{"cents": 40}')
    agent = create_agent(shop.model(), response_format=ProviderStrategy(Verdict))

    @(channel := mq.channel("c")).consumer(backoff=0, max_attempts=2)
    async def handle(input):
        return (await langgraph.run(agent, input))["structured_response"].cents

    assert await result(await drained(mq, channel, GO)) == 40 and len(shop.calls) == 2


async def test_a_failed_attempt_keeps_the_replies_before_the_call_that_failed(mq):
    shop = Shop(boss=["A draft."], critic=lambda count: outage() if count == 1 else "Fine.")

    def write(state):
        draft = "".join(chunk.text for chunk in shop.model().stream("Write."))
        return {"log": [shop.model("critic").invoke(draft).text]}

    shop.model = lambda name="boss", make=shop.model: make(name).model_copy(
        update={"disable_streaming": True}
    )
    handoff = await drained(mq, handling(mq, chain(Log, write).compile()), EMPTY)
    assert await result(handoff) == {"log": ["Fine."]}
    assert shop.calls == ["boss 0", "critic fails", "critic 0"]


async def test_a_retry_policy_repeats_no_step_no_tool_call_and_no_event(mq):
    shop = Shop(boss=[])

    @tool
    async def slow() -> str:
        """Outlast the neighbour's failure."""
        get_stream_writer()("working")
        while "flaky 0" not in shop.calls:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return await shop.tool("slow").ainvoke({})

    tools = [slow, shop.tool("flaky", fails=1), langgraph.tool(shop.tool("pay"), repeat=False)]

    async def act(state):
        await current().step("draft", shop.calls.append, "draft")
        return await ToolNode(tools).ainvoke(state)

    graph = chain(MessagesState, act, retry_policy=AT_ONCE).compile()
    handoff = await drained(mq, handling(mq, graph), calling("slow", "flaky", "pay"))
    assert [one.text for one in (await result(handoff))["messages"][1:]] == ["done"] * 3
    assert sorted(shop.calls) == ["draft", "flaky 0", "flaky 0", "pay 0", "slow 0"]
    assert standing(await collect(handoff)) == ["working"]


async def test_retry_middleware_does_not_repeat_a_tool_that_may_have_acted(mq):
    shop = Shop(boss=[PAY, "Paid."])
    pay = langgraph.tool(shop.tool("pay", fails=1), repeat=False)
    retry = ToolRetryMiddleware(initial_delay=0, retry_on=(Exception,))
    agent = create_agent(shop.model(), [pay], middleware=[retry])
    dead = await failure(await drained(mq, handling(mq, agent), GO))
    assert dead.reason == "step_unknown" and shop.calls == ["boss 0", "pay 1"]


async def test_a_plain_tool_can_suspend_its_handler(mq):
    @tool
    async def confirm() -> str:
        """Ask."""
        return await current().wait("sure", str, prompt="Sure?")

    shop = Shop(boss=[[("confirm", {})], "Good."])
    handoff = await handling(mq, create_agent(shop.model(), [confirm])).send(GO)
    assert (await answer_all(mq, handoff, str.upper))["messages"][2].text == "SURE?"


async def test_what_a_recorded_tool_has_written_to_the_state_is_written_again(mq):
    def write() -> str:
        """Write a file."""
        StateBackend().write("/note", "Pay Ann.")
        return "written"

    shop, once = Shop(boss=[[("write", {})], "Done."]), langgraph.tool(tool(write), repeat=False)
    channel = handling(mq, create_deep_agent(shop.model(), [once]))
    with Sandbox(mq) as sandbox:
        handoff = await channel.send(GO)
        at_step = sandbox._observer.at_step

        async def crashing(lease, name, moment):
            if "write" in name and moment == "after":
                sandbox._observer.crashes.append((name, moment))
            await at_step(lease, name, moment)

        sandbox._observer.at_step = crashing
        await sandbox.drain(through_waits=True)
        assert list((await result(handoff))["files"]) == ["/note"]


async def test_an_answer_that_does_not_fit_its_schema_is_asked_for_again(mq):
    answers = iter([{"cents": "forty"}, "40", {"cents": 40}])
    graph = chain(Log, lambda s: {"log": [interrupt("How much?", response_schema=Verdict).cents]})
    handoff = await handling(mq, graph.compile()).send(EMPTY)
    assert await answer_all(mq, handoff, lambda _: next(answers)) == {"log": [40]}


async def test_a_timeout_stands_when_the_handler_then_refuses_on_the_same_thread(mq):
    graph = chain(Log, ask).compile(InMemorySaver())

    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(input):
        with pytest.raises(TimeoutError):
            await langgraph.run(graph, input, THREAD, approval_timeout="2d")
        return await langgraph.run(graph, Command(resume="no"), THREAD)

    with Sandbox(mq, replay=True) as sandbox:
        handoff = await channel.send(EMPTY)
        await sandbox.drain(through_waits=True)
        assert await result(handoff) == {"log": ["no"]}


@pytest.mark.parametrize("kind", ["an answer", "an update", "an edit", "a rerun"])
async def test_a_thread_that_was_begun_outside_is_taken_up_as_langgraph_would(
    mq, monkeypatch, kind
):
    def scenario(is_durable):
        shop = Shop(boss=[])
        graph = chain(
            Log,
            lambda state: {"log": [shop.tool("pay").invoke({})]},
            lambda state: {"log": [interrupt("a"), interrupt("b")]},
        ).compile(InMemorySaver())
        graph.invoke({"log": ["first"]}, THREAD)
        earlier = list(graph.get_state_history(THREAD))[1].config
        input, config = {
            "an answer": (Command(resume="given"), THREAD),
            "an update": (Command(resume="given", update={"log": ["seen"]}), THREAD),
            "an edit": ({"log": ["edited"]}, earlier),
            "a rerun": (None, earlier),
        }[kind]
        return scene(shop, is_durable, graph, input, answer=str.upper, config=config)

    crash_after_every_log_record(monkeypatch)
    assert (await compare(mq, scenario)).output[0]["log"][-1] == "B"


async def test_a_reviewers_edit_of_the_thread_is_kept(mq):
    graph = chain(Log, lambda state: {"log": ["draft"]}, ask).compile(InMemorySaver())
    handoff = await drained(mq, handling(mq, graph, THREAD), EMPTY)
    await graph.aupdate_state(THREAD, {"log": ["edit"]}, as_node="n0")
    assert await answer_all(mq, handoff, lambda _: "yes") == {"log": ["draft", "edit", "yes"]}


@pytest.mark.parametrize("why", ["order_by", "has lost"])
async def test_a_run_stops_if_its_thread_is_no_longer_its_own(mq, why):
    graph = chain(Log, ask).compile(saver := InMemorySaver())
    handoff = await drained(mq, handling(mq, graph, THREAD), EMPTY)
    await (graph.ainvoke(EMPTY, THREAD) if why == "order_by" else saver.adelete_thread("ann"))
    await handoff.signal((await handoff.waits())[0].name, True)
    await mq.drain()
    dead = await failure(handoff)
    assert dead.reason == "step_mismatch" and why in dead.detail


async def test_a_run_stops_if_another_cuts_in_while_a_node_runs(mq):
    async def cut_in(state):
        other = chain(Log, lambda state: {"log": ["other"]}).compile(saver).ainvoke(EMPTY, THREAD)
        await asyncio.create_task(other, context=contextvars.Context())
        return {"log": ["ours"]}

    graph = chain(Log, cut_in).compile(saver := InMemorySaver())
    dead = await failure(await drained(mq, handling(mq, graph, THREAD), EMPTY))
    assert dead.reason == "step_mismatch" and "order_by" in dead.detail
    assert (await graph.aget_state(THREAD)).values == {"log": ["other"]}


async def test_a_half_finished_run_in_the_journal_moves_to_its_thread(mq):
    shop = Shop(boss=[])
    inner = chain(Log, lambda state: {"log": [shop.tool("pay").invoke({})]}, ask).compile()
    graph = chain(Log, inner).compile()
    handoff = await drained(mq, handling(mq, graph, THREAD), EMPTY)
    graph.checkpointer = InMemorySaver()
    graph.checkpointer.get_next_version = lambda current, _: (current or 0) + 1  # as the journal
    assert await answer_all(mq, handoff, lambda _: "yes") == {"log": ["done", "yes"]}
    assert graph.get_state(THREAD).values == {"log": ["done", "yes"]} and shop.calls == ["pay 0"]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_renamed_node_stops_the_run_until_its_name_is_back(mq, is_nested):
    def build(name):
        graph = chain(Log).add_node(name, ask).set_entry_point(name).compile()
        return chain(Log, graph).compile() if is_nested else graph

    @(channel := mq.channel("c")).consumer
    async def handle(input):
        return await langgraph.run(build(name), input)

    name = "review"
    handoff, name = await drained(mq, channel, EMPTY), "check"
    await handoff.signal((await handoff.waits())[0].name, "yes")
    await mq.drain()
    assert "'review'" in (await failure(handoff)).detail
    name = "review"
    await mq.admin.replay(handoff.id)
    await mq.drain()
    assert await result(handoff) == {"log": ["yes"]}


async def test_an_input_counts_without_the_ids_of_its_messages(mq):
    input = {"messages": [HumanMessage("Go."), {"role": "user", "content": "Now."}]}
    graph = chain(MessagesState, lambda state: {"messages": [interrupt("Well?")]}).compile()

    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(_):
        return len((await langgraph.run(graph, input))["messages"])

    assert await answer_all(mq, await channel.send(0), str.upper) == 3


async def test_a_transcript_without_a_thread_is_refused(mq):
    class Talk(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    handoff = await drained(mq, handling(mq, chain(Talk, lambda _: {}).compile()), GO)
    assert "'messages' is a TranscriptChannel" in (await failure(handoff)).detail


@pytest.mark.parametrize("has_thread", [False, True])
async def test_each_send_that_a_finished_node_or_tool_has_staged_leaves_once(
    mq, monkeypatch, has_thread
):
    mails, received = mq.channel("mails"), []
    mails.consumer(lambda text, ctx: ctx.step("read", lambda: received.append(text)))

    @tool
    def mail(text: str) -> str:
        """Mail."""
        current().send_on_complete(mails, text)
        return text

    async def write(state):
        current().send_on_complete(mails, turn := str(len(state["log"])))
        return {"log": [await mail.ainvoke(turn + "a") + await mail.ainvoke(turn + "b")]}

    def scenario(is_durable):
        graph = chain(Log, write, ask, write).compile(InMemorySaver() if has_thread else None)
        return scene(Shop(boss=[]), is_durable, graph, EMPTY, answer=str.upper)

    crash_after_every_log_record(monkeypatch)
    await durable(mq, scenario)
    assert sorted(received) == ["0", "0a", "0b", "2", "2a", "2b"]
