"""A graph does in a handler what it does outside one, though it crashes after every record.

Each scenario names the paid calls that it must make, so that it cannot pass by making none.
"""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated

import httpx2
import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent, middleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from handoff_mq.integrations import langgraph
from tests.frameworks.comparison import compare
from tests.frameworks.graph_scenes import GO, Shop, crash_after_every_log_record, outage, scene

SCENARIOS = []
PAY = [("pay", {"cents": 1})]
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


class Log(TypedDict):
    log: Annotated[list, operator.add]


class Verdict(BaseModel):
    cents: int


@dataclass
class Seat:
    place: tuple


def makes(*calls):
    return lambda build: SCENARIOS.append(pytest.param(build, calls, id=build.__name__))


def chain(state, *nodes, **options):
    builder = StateGraph(state)
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node, **options)
        builder.add_edge(f"n{number - 1}" if number else START, f"n{number}")
    return builder


@makes("boss 0", "pay 1", "pay 2", "boss 1")
def an_agent_that_streams_and_calls_tools_side_by_side(is_durable):
    shop = Shop(boss=[[*PAY, ("pay", {"cents": 2})], "All is paid."])
    return scene(shop, is_durable, create_agent(shop.model(), [shop.tool("pay")]), stream=True)


@makes("boss 0", "pay 1", "mail 0", "boss 1")
def a_plain_tool_node(is_durable):
    shop = Shop(boss=[[*PAY, ("mail", {})], "Paid."])
    graph = chain(MessagesState, shop.reply)
    graph.add_node("tools", ToolNode([shop.tool("pay"), shop.tool("mail")]))
    graph.add_conditional_edges("n0", tools_condition).add_edge("tools", "n0")
    return scene(shop, is_durable, graph.compile())


@makes("boss 0", "pay 1", "boss 1")
def a_whole_loop_in_one_node(is_durable):
    shop = Shop(boss=[PAY, "It is paid."])
    pay = langgraph.tool(shop.tool("pay"), repeat=False)

    async def loop(state):
        asked = await shop.model().ainvoke(state["messages"])
        said = [asked, await pay.ainvoke(asked.tool_calls[0])]
        chunks = [chunk async for chunk in shop.model().astream(state["messages"] + said)]
        return {"messages": [*said, ("ai", "".join(chunk.text for chunk in chunks))]}

    return scene(shop, is_durable, chain(MessagesState, loop).compile(), stream=True)


@makes("boss 0", "boss 0", "pay 0")
def a_retry_policy_asks_again_for_a_reply_that_its_node_refuses(is_durable):
    shop = Shop(boss=lambda count: "forty" if count == 1 else "40")

    async def count(state):
        cents = int((await shop.model().ainvoke("How much?")).text)
        return {"log": [cents, await shop.tool("pay").ainvoke({})]}

    return scene(shop, is_durable, chain(Log, count, retry_policy=AT_ONCE).compile(), {"log": []})


@makes("pay 0", "mail 0")
def a_node_that_times_out_and_is_tried_again(is_durable):
    shop, hangs = Shop(boss=[]), [True]

    async def act(state):
        if hangs and hangs.pop():
            await asyncio.Future()
        return {"log": [await shop.tool(name).ainvoke({}) for name in ("pay", "mail")]}

    graph = chain(Log, act, timeout=1, retry_policy=AT_ONCE).compile()
    return scene(shop, is_durable, graph, {"log": []})


@makes("pay 0", "mail 0")
def an_error_handler(is_durable):
    shop = Shop(boss=[])
    graph = chain(
        Log,
        lambda state: shop.tool("pay", fails=9).invoke({}),
        error_handler=lambda state: {"log": [shop.tool("mail").invoke({})]},
    )
    return scene(shop, is_durable, graph.compile(), {"log": []})


@makes("boss fails", "boss 0", "pay 1", "pay 1", "boss 1")
def retry_middleware(is_durable):
    shop = Shop(boss=lambda count: [outage(), PAY, "Paid."][count - 1])
    quick = {"initial_delay": 0, "retry_on": (Exception,)}
    retries = [middleware.ModelRetryMiddleware(**quick), middleware.ToolRetryMiddleware(**quick)]
    agent = create_agent(shop.model(), [shop.tool("pay", fails=1)], middleware=retries)
    return scene(shop, is_durable, agent)


@makes("boss fails", "spare 0")
def a_fallback_from_a_stream_that_breaks_off(is_durable):
    async def half():
        yield b'data: {"choices": [{"index": 0, "delta": {"content": "It is appro"}}]}\n\n'
        raise httpx2.ReadError("reset")

    shop = Shop(boss=lambda _: httpx2.Response(200, content=half()), spare=["It is refused."])
    fallback = middleware.ModelFallbackMiddleware(shop.model("spare"))
    return scene(shop, is_durable, create_agent(shop.model(), middleware=[fallback]), stream=True)


def reviewed(is_durable, decision, signal=None, mode="batched", saver=None):
    shop = Shop(boss=[PAY, "Done."])
    options = {"interrupt_mode": mode} if mode == "per_call" else {}
    review = middleware.HumanInTheLoopMiddleware({"pay": True}, **options)
    agent = create_agent(shop.model(), [shop.tool("pay")], middleware=[review], checkpointer=saver)
    answer = decision if options else {"decisions": [decision]}
    return scene(shop, is_durable, agent, answer=lambda _: answer, signal=signal)


@makes("boss 0", "pay 1", "boss 1")
def an_approval_by_true(is_durable):
    return reviewed(is_durable, {"type": "approve"}, lambda _: True, saver=InMemorySaver())


@makes("boss 0", "boss 1")
def a_refusal_with_a_reason(is_durable):
    return reviewed(is_durable, {"type": "reject", "message": "Too much."}, lambda _: "Too much.")


@makes("boss 0", "boss 1")
def a_refusal_by_false_of_one_call(is_durable):
    return reviewed(is_durable, {"type": "reject"}, lambda _: False, "per_call")


@makes("boss 0", "pay 7", "boss 1")
def an_edit_after_two_mistyped_answers(is_durable):
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 7}}}
    answers = iter([{"decisions": []}, {"decisions": [{"type": "aprove"}]}, {"decisions": [edit]}])
    return reviewed(is_durable, edit, lambda _: next(answers))


@makes("boss 0", "pay 1", "boss 1")
def each_question_in_a_tool_node_gets_its_own_answer(is_durable):
    shop = Shop(boss=[[*PAY, ("pay", {"cents": 2})], "Done."])

    def pay_if_allowed(call):
        allowed = interrupt(call["args"])
        return shop.tool("pay").invoke(call).text if allowed else "refused"

    def act(state):
        asked = state["messages"][-1].tool_calls
        return {"messages": [("user", guarded.invoke({"call": call})) for call in asked]}

    guarded = tool("guarded", description="Asks first.")(pay_if_allowed)
    graph = chain(MessagesState, shop.reply, act, shop.reply).compile()
    played = scene(shop, is_durable, graph, answer=lambda asked: asked["cents"] == 1)
    observe = played.observe

    async def each_once():  # LangGraph itself pays again when the node starts again
        shop.calls[:] = shop.calls if is_durable else set(shop.calls)
        return await observe()

    played.observe = each_once
    return played


@makes("pay 0")
def several_questions_in_a_subgraph(is_durable):
    shop = Shop(boss=[])
    inner = chain(
        Log,
        lambda state: {"log": [shop.tool("pay").invoke({})]},
        lambda state: {"log": [interrupt("a"), interrupt("b"), interrupt("c")]},
    )
    graph = chain(Log, inner.compile()).compile(InMemorySaver())
    return scene(shop, is_durable, graph, {"log": []}, answer=str.upper)


@makes("boss 0")
def a_structured_reply(is_durable):
    shop = Shop(boss=['{"cents": 40}'])
    agent = create_agent(shop.model(), response_format=ProviderStrategy(Verdict))
    return scene(shop, is_durable, agent)


@makes("boss 0", "boss 1")
def a_structured_reply_that_the_agent_has_corrected(is_durable):
    shop = Shop(boss=[[("Verdict", {"cents": "many"})], [("Verdict", {"cents": 4})]])
    return scene(
        shop, is_durable, create_agent(shop.model(), response_format=ToolStrategy(Verdict))
    )


@makes("boss 0", "pay 1", "boss 1", "pay 1")
def a_limit_on_a_runs_model_calls(is_durable):
    shop = Shop(boss=[PAY] * 5)
    limit = middleware.ModelCallLimitMiddleware(run_limit=2)
    return scene(
        shop, is_durable, create_agent(shop.model(), [shop.tool("pay")], middleware=[limit])
    )


@makes("pay 1", "pay 2")
def sends_commands_tuples_and_an_output_schema(is_durable):
    class Private(Log):
        secret: str

    def pay(seat):
        assert seat == Seat((seat.place[0], "A"))
        paid = shop.tool("pay").invoke({"cents": seat.place[0]})
        return {"log": [(seat.place, {"paid": (paid,)})]}

    def deal(state):
        return Command(update={"secret": "s"}, goto=[Send("pay", Seat((n, "A"))) for n in (1, 2)])

    shop, builder = Shop(boss=[]), StateGraph(Private, output_schema=Log)
    builder.add_node(deal).add_node(pay).add_edge(START, "deal")
    return scene(shop, is_durable, builder.compile(), {"log": []})


@makes("pay 1", "pay 2")
def the_functional_api_with_a_previous_value(is_durable):
    shop = Shop(boss=[])
    pay = task(lambda cents: shop.tool("pay").invoke({"cents": cents}), name="pay")

    @entrypoint(checkpointer=InMemorySaver())
    def flow(cents, *, previous=None):
        return [*(previous or []), pay(cents).result(), interrupt("More?")]

    return scene(shop, is_durable, flow, 1, 2, answer=str.upper)


@makes("pay 0")
def a_store_a_cache_and_a_context(is_durable):
    def keep(state, runtime):
        runtime.store.put(("notes",), "last", {"by": runtime.context["user"]})
        return {"log": [shop.tool("pay").invoke({}), runtime.store.get(("notes",), "last").value]}

    shop, builder = Shop(boss=[]), chain(Log, keep, cache_policy=CachePolicy())
    graph = builder.compile(store=InMemoryStore(), cache=InMemoryCache())
    return scene(shop, is_durable, graph, {"log": []}, context={"user": "ann"})


@makes("boss 0", "boss 1", "boss 2")
def what_a_tool_puts_in_the_context(is_durable):
    @tool
    def add(item: str, runtime: ToolRuntime[dict]) -> str:
        """Add to the basket."""
        runtime.context["basket"].append(item)
        return str(runtime.context)

    async def play():
        context.update(basket=(basket := []))
        return await first(), basket

    shop, context = Shop(boss=[*([("add", {"item": item})] for item in "ab"), "Added."]), {}
    played = scene(shop, is_durable, create_agent(shop.model(), [add]), context=context)
    first, played.play = played.play, play
    return played


@makes("boss 0", "pay 1", "boss 1")
def a_subgraph_without_a_checkpointer(is_durable):
    shop = Shop(boss=[PAY, "Paid."])
    inner = create_agent(shop.model(), [shop.tool("pay")], checkpointer=False)
    return scene(shop, is_durable, chain(MessagesState, inner).compile())


@makes()
def a_subgraphs_own_memory(is_durable):
    class Notes(Log):
        notes: Annotated[list, operator.add]

    inner = chain(Notes, lambda s: {"notes": [1], "log": [len(s["notes"])]})
    graph = chain(Log, inner.compile(checkpointer=True)).compile(InMemorySaver())
    return scene(Shop(boss=[]), is_durable, graph, {"log": ["a"]}, {"log": ["b"]})


def talking(is_durable, channel, saver):
    shop, state = (
        Shop(boss=["Hello."] * 4),
        TypedDict("Talk", {"messages": Annotated[list, channel]}),
    )
    return scene(shop, is_durable, chain(state, shop.reply, shop.reply).compile(saver), GO, GO)


def appending():
    return DeltaChannel(lambda old, writes: old + [one for write in writes for one in write])


@makes("boss 0", "boss 1", "boss 2", "boss 3")
def a_thread_with_a_transcript(is_durable):
    return talking(is_durable, TranscriptChannel(list), InMemorySaver())


@makes("boss 0", "boss 1", "boss 0", "boss 1")
def deltas_without_a_thread(is_durable):
    return talking(is_durable, appending(), None)


@makes("boss 0", "boss 1", "clerk 0", "pay 1", "clerk 1", "boss 2", "boss 3")
def a_deep_agent_with_files_a_subagent_an_approval_and_a_thread(is_durable):
    note = ("write_file", {"file_path": "/note", "content": "Pay Ann."})
    delegate = ("task", {"description": "Pay.", "subagent_type": "clerk"})
    shop = Shop(boss=[[note], [delegate], "Paid.", "I remember."], clerk=[PAY, "It is paid."])
    clerk = {"name": "clerk", "description": "Pays.", "system_prompt": "Pay."}
    clerk |= {"model": shop.model("clerk"), "tools": [shop.tool("pay")]}
    agent = create_deep_agent(
        shop.model(), subagents=[clerk], interrupt_on={"pay": True}, checkpointer=InMemorySaver()
    )
    approve = {"decisions": [{"type": "approve"}]}
    return scene(shop, is_durable, agent, GO, GO, answer=lambda _: approve)


@pytest.mark.parametrize(("scenario", "calls"), SCENARIOS)
async def test_both_ways_agree(mq, monkeypatch, scenario, calls):
    crashes = crash_after_every_log_record(monkeypatch)
    outcome = await compare(mq, scenario)
    assert outcome.world[0] == sorted(calls) and len(crashes) > 3
