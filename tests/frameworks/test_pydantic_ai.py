import asyncio
import runpy
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import httpx2
import pytest
from fastmcp import Client, FastMCP
from pydantic_ai import (
    Agent,
    CancellationToken,
    DeferredToolResults,
    FunctionToolset,
    ModelAPIError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.exceptions import RunTimedOut
from pydantic_ai.external_events import wait_for_external_event

from handoff_mq import HandoffFailed, Reject
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.integrations import pydantic_ai as integration
from handoff_mq.integrations.pydantic_ai import Durable
from handoff_mq.records.records import change
from handoff_mq.steps.journal import keys_of, read_journal
from tests.frameworks.provider import ANSWER, World
from tests.frameworks.with_pydantic_ai import model
from tests.shared.events.test_events import collect, standing
from tests.support import inside
from tests.support.waiting import failure, result


class Engine:
    """Each run ends as a dead letter, so that a replay recovers it from its journal."""

    name = "handoff_mq"

    def __init__(self, mq):
        self._mq, self._channel = mq, mq.channel("c")
        self._channel.consumer(self._handle)

    def durability(self):
        return Durable()

    async def _handle(self, prompt):
        try:
            self._output = (await self._agent.run(prompt)).output
        except Exception as error:
            self._output = error
        raise Reject

    async def run(self, agent, prompt):
        self._agent = agent
        return await self._finish((await self._channel.send(prompt)).id)

    async def recover(self, run, *, after=None):
        if after is not None:
            execution, entries = await self._journal(run.id)
            kept = execution.changed(entries=after + 1)
            lost = keys_of(execution, entries[after + 1 :])
            assert await inside.repository(self._mq).write(change(execution, kept, drops=lost))
        await self._mq.admin.replay(run.id)
        return await self._finish(run.id)

    async def _journal(self, handoff_id):
        repository = inside.repository(self._mq)
        execution = (await repository.read(handoff_id)).consumer
        payloads = self._mq._engine.payloads
        return execution, await read_journal(repository, execution, payloads, BRIEF)

    async def _finish(self, handoff_id):
        await self._mq.drain()
        _, [_start, *entries] = await self._journal(handoff_id)
        units = [entry.step for entry in entries if entry.value is not None]
        failed = [entry.step for entry in entries if entry.error]
        return EngineRun(handoff_id, self._output, units, failed=failed)


class TestConformance(DurableEngineSuite):
    pytestmark = pytest.mark.asyncio

    @pytest.fixture
    def engine(self, mq):
        return Engine(mq)


async def test_an_error_that_the_model_has_seen_stands_after_a_failed_attempt(mq):
    scripts = {"boss": [[("flaky", {}), ("picky", {})], ANSWER]}
    world, channel, histories, tries = World(scripts), mq.channel("c"), [], []

    class Forgiving(AbstractCapability):
        async def on_tool_execute_error(self, ctx, *, error, **_):
            return f"it failed: {error}"

    def flaky() -> str:
        tries.append("flaky")
        raise ConnectionError("reset")

    def picky() -> str:
        tries.append("picky")
        raise ModelRetry("try another")

    agent = Agent(model(world, "boss"), tools=[flaky, picky], capabilities=[Forgiving(), Durable()])

    @channel.consumer(backoff=0)
    async def handle(question, ctx):
        histories.append(
            [part.content for part in (await agent.run(question)).all_messages()[2].parts]
        )
        assert ctx.attempt > 1

    await channel.send("Go.")
    await mq.drain()
    assert histories == [["it failed: reset", "try another"]] * 2
    assert sorted(tries) == ["flaky", "picky"] and len(world.calls) == 2


async def test_the_callers_own_stream_works_and_goes_to_the_events(mq):
    world, channel = World({"boss": [ANSWER]}), mq.channel("c")
    agent = Agent(model(world, "boss"), capabilities=[Durable()])

    @channel.consumer(backoff=0)
    async def handle(question, ctx):
        async with agent.run_stream(question) as run:
            text = "".join([delta async for delta in run.stream_text(delta=True)])
        assert ctx.attempt > 1
        return text

    handoff = await channel.send("Go.")
    await mq.drain()
    assert await result(handoff) == ANSWER and len(world.calls) == 1
    assert standing(await collect(handoff)) == [ANSWER[:5], ANSWER[5:]]


async def test_an_approval_in_a_streamed_run(mq):
    world, channel = World({"boss": [[("refund", {"cents": 1})], ANSWER]}), mq.channel("c")
    agent = Agent(model(world, "boss"), capabilities=[Durable()])
    agent.tool_plain(name="refund", requires_approval=True)(world.refund)

    @channel.consumer
    async def handle(question):
        async with agent.run_stream(question) as run:
            return await run.get_output()

    handoff = await channel.send("Go.")
    await mq.drain()
    await handoff.signal((await handoff.waits())[0].name, True)
    await mq.drain()
    assert await result(handoff) == ANSWER and world.calls == ["boss 0", "refund", "boss 1"]


async def test_an_external_event_is_a_signal(mq):
    world, channel, tokens = World({"boss": [ANSWER]}), mq.channel("c"), []

    class Reviewed(AbstractCapability):
        async def after_model_request(self, ctx, *, response, **_):
            tokens.append(await wait_for_external_event("review", ask=tokens.append))
            return response

    agent = Agent(model(world, "boss"), capabilities=[Reviewed(), Durable()])
    channel.consumer(lambda question: agent.run_sync(question).output)
    handoff = await channel.send("Go.")
    await mq.drain()
    assert (await mq.admin.signal(*tokens[0].split(), '"fine"')).outcome == "done"
    await mq.drain()
    assert await result(handoff) == ANSWER and tokens[1:] == ["fine"]


@pytest.mark.parametrize("how", ["for one run", "by a decorator"])
async def test_a_toolset_whose_calls_could_not_be_recorded_is_refused(mq, how):
    world = World({"boss": [[("refund", {"cents": 1})], ANSWER]})
    agent, extra = Agent(model(world, "boss"), capabilities=[Durable()]), []
    toolset = FunctionToolset([world.refund], id="money")
    if how == "for one run":
        extra = [toolset]
    else:
        agent.toolset(id="dynamic")(lambda ctx: toolset)

    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(question):
        await agent.run(question, toolsets=extra)

    sent = await channel.send("Go.")
    await mq.drain()
    assert "toolset" in (await failure(sent)).detail.splitlines()[0].lower() and not world.calls
    assert (await agent.run("Go.", toolsets=extra)).output == ANSWER


async def run_twice(mq, play, **options):
    """In a handler whose first attempt fails at its end. Returns the handoff."""

    @(channel := mq.channel("c")).consumer(backoff=0, max_attempts=2, **options)
    async def handle(_, ctx):
        value = await play(ctx)
        assert ctx.attempt > 1
        return value

    handoff = await channel.send(None)
    async with mq.running():
        with suppress(HandoffFailed):
            await handoff.result(30)
    return handoff


@dataclass
class Customer:
    id: int
    calls: int = 0
    seen_at: float = field(default_factory=time.monotonic)


@pytest.mark.parametrize("by", ["history", "deps", "a dict"])
async def test_runs_with_one_prompt_are_told_apart(mq, by):
    async def number_the_answers(_):
        world.scripts["boss"] = [f"answer {len(world.calls)}"] * 2

    world, seen = World({"boss": ["answer 0"] * 2}, number_the_answers), []
    agent = Agent(model(world, "boss"), capabilities=[Durable()])

    def given(who):
        history = [ModelRequest.user_text_prompt(f"I am {who}."), ModelResponse([TextPart("Hi.")])]
        deps = Customer(who) if by == "deps" else {"user": who, "client": world.client()}
        return {"message_history": history} if by == "history" else {"deps": deps}

    async def ask(who, seconds):
        await asyncio.sleep(seconds)
        return (await agent.run("Who am I?", **given(who))).output

    async def play(ctx):
        pauses = (0, 0.5) if ctx.attempt == 1 else (0.5, 0)
        seen.append(await asyncio.gather(*map(ask, (1, 2), pauses)))

    await result(await run_twice(mq, play))
    assert seen[0] == seen[1] and len(world.calls) == 2


async def test_deps_that_outlive_an_attempt_may_change(mq):
    world, customer = World({"boss": [[("count", {})], ANSWER]}), Customer(1)
    agent = Agent(model(world, "boss"), capabilities=[Durable()])

    @agent.tool
    def count(ctx: RunContext[Customer]) -> None:
        ctx.deps.calls += 1

    async def play(ctx):
        return (await agent.run("Go.", deps=customer)).output

    assert await result(await run_twice(mq, play)) == ANSWER and customer.calls == 1


async def test_a_change_to_deps_that_cannot_be_stored_is_refused(mq):
    agent = Agent(model(World({"boss": [[("keep", {})]]}), "boss"), capabilities=[Durable()])

    @agent.tool
    def keep(ctx: RunContext[dict]) -> None:
        ctx.deps["lock"] = threading.Lock()

    handoff = await run_twice(mq, lambda ctx: agent.run("Go.", deps={}))
    assert "has changed `deps`" in (await failure(handoff)).detail


async def test_a_runs_messages_are_the_same_in_a_replay_so_a_step_can_take_them(mq):
    world, saved = World({"boss": [[("lookup", {"what": "order"})], ANSWER]}), []
    shorten = ProcessHistory(lambda old: [ModelRequest.user_text_prompt("Be brief."), *old])
    agent = Agent(model(world, "boss"), tools=[world.lookup], capabilities=[shorten, Durable()])

    async def play(ctx):
        run = await agent.run("Go.")
        await ctx.step("save", saved.append, run.all_messages_json())

    await result(await run_twice(mq, play))
    assert len(saved) == 1


async def test_a_resumed_run_with_other_answers_is_a_mismatch(mq):
    world = World({"boss": [None, ANSWER]})
    agent = Agent(model(world, "boss"), capabilities=[Durable()])
    agent.tool_plain(name="refund", requires_approval=True)(world.refund)
    call = ToolCallPart("refund", {"cents": 1}, "c1")

    async def play(ctx):
        history = [ModelRequest.user_text_prompt("Go."), ModelResponse([call])]
        answers = DeferredToolResults(approvals={"c1": ctx.attempt > 1})
        await agent.run(message_history=history, deferred_tool_results=answers)

    assert (await failure(await run_twice(mq, play))).reason == "step_mismatch"
    assert world.calls == ["boss 1"]


async def test_a_call_that_nobody_approves_in_time_is_refused(mq):
    world = World({"boss": [[("refund", {"cents": 1})], ANSWER]})
    agent = Agent(model(world, "boss"), capabilities=[Durable(approval_timeout=0.2)])
    agent.tool_plain(name="refund", requires_approval=True)(world.refund)

    async def play(ctx):
        return (await agent.run("Go.")).all_messages()[2].parts[0].content

    assert "in time" in await result(await run_twice(mq, play))
    assert world.calls == ["boss 0", "boss 1"]


@pytest.mark.parametrize("fault", ["malformed", "refused by a validator"])
async def test_a_failed_attempt_asks_again_for_a_reply_that_it_gave_up_on(mq, fault):
    bad = [("final_result", {"response": "seven" if fault == "malformed" else -7})]
    world = World({"boss": [[("lookup", {"what": "order"})], bad, bad]})
    agent = Agent(model(world, "boss"), output_type=int, capabilities=[Durable()])
    agent.tool_plain(world.lookup)

    @agent.output_validator
    def check(number):
        if number < 0:
            raise ModelRetry("It must be positive.")
        return number

    async def play(ctx):
        if ctx.attempt > 1:
            world.scripts["boss"][2] = [("final_result", {"response": 7})]
        return (await agent.run("Go.")).output

    assert await result(await run_twice(mq, play)) == 7
    assert world.calls == ["boss 0", "lookup order", "boss 1", "boss 2", "boss 2"]


async def test_a_delegates_malformed_reply_is_asked_for_again_and_not_its_callers(mq):
    world = World({"boss": [[("consult", {})], ANSWER], "expert": ["No number."]})
    expert = Agent(model(world, "expert"), output_type=int, retries=0, capabilities=[Durable()])
    agent = Agent(model(world, "boss"), capabilities=[Durable()])

    @agent.tool_plain
    async def consult() -> int:
        return (await expert.run("How many?")).output

    async def play(ctx):
        if ctx.attempt > 1:
            world.scripts["expert"] = [[("final_result", {"response": 7})]]
        return (await agent.run("Go.")).output

    assert await result(await run_twice(mq, play)) == ANSWER
    assert world.calls == ["boss 0", "expert 0", "expert 0", "boss 1"]


async def test_a_tool_that_must_not_repeat_does_not_after_its_delegates_429(mq):
    world = World({"boss": [[("refund", {})], ANSWER], "expert": ["A receipt."]})
    world.refusals["expert", 0] = httpx2.Response(429, json={"error": {"message": "Slow down."}})
    expert, agent = (Agent(model(world, n), capabilities=[Durable()]) for n in ("expert", "boss"))

    @agent.tool_plain(metadata={"repeat": False})
    async def refund() -> str:
        await world.refund(1)
        return (await expert.run("Write the receipt.")).output

    handoff = await run_twice(mq, lambda ctx: agent.run("Go."))
    assert (await failure(handoff)).reason == "step_unknown" and world.calls == ["boss 0", "refund"]


async def test_a_renamed_agent_is_a_mismatch_before_any_call(mq):
    world = World({"boss": [ANSWER]})

    def play(ctx):
        name = f"agent {ctx.attempt}"
        return Agent(model(world, "boss"), name=name, capabilities=[Durable()]).run("Go.")

    assert (await failure(await run_twice(mq, play))).reason == "step_mismatch"
    assert world.calls == ["boss 0"]


@pytest.mark.parametrize("hangs", [False, True])
async def test_the_models_timeout_starts_with_its_permit(mq, hangs):
    async def hang(_):
        await asyncio.sleep(30 * hangs)

    world, limit = World({"boss": [ANSWER]}, hang), mq.limit("llm", concurrency=1)
    slow = model(world, "boss", settings={"request_timeout": 1})
    agent, is_held = Agent(slow, capabilities=[Durable(limit)]), asyncio.Event()

    async def hold():
        is_held.set()
        await asyncio.sleep(1.5 * (not hangs))

    async def ask():
        await is_held.wait()
        try:
            return (await agent.run("Go.")).output
        except ModelAPIError as error:
            return type(error).__name__

    @(channel := mq.channel("c")).consumer(max_attempts=1)
    async def handle(_, ctx):
        return (await asyncio.gather(ask(), ctx.step("hold", hold, uses=limit)))[0]

    handoff = await channel.send(None)
    await mq.drain()
    assert await result(handoff) == ("ModelRequestTimeout" if hangs else ANSWER)


async def test_a_run_that_timed_out_does_so_again(mq):
    world = World({"boss": [ANSWER]}, lambda _: asyncio.sleep(30))
    agent = Agent(model(world, "boss"), capabilities=[Durable()])

    async def play(ctx):
        with pytest.raises(RunTimedOut):
            await agent.run("Go.", timeout=1 if ctx.attempt == 1 else 600)
        return await ctx.step("apologise", str.upper, "sorry")

    assert await result(await run_twice(mq, play)) == "SORRY" and len(world.calls) == 1


async def test_an_mcp_connection_keeps_a_handler_in_memory_only_during_a_call(mq):
    world, server = World(), FastMCP("files")

    @server.tool
    async def slow() -> None:
        await asyncio.sleep(1)
        await world.call("slow")

    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        async with Client(server) as client:
            await asyncio.gather(client.call_tool("slow"), ctx.wait("approval"))

    handoff = await channel.send(None)
    await asyncio.wait_for(mq.drain(), 45)
    assert (await handoff.status()).execution == "suspended" and world.calls == ["slow"]


def test_a_version_without_a_hook_is_refused_at_import(monkeypatch):
    monkeypatch.delattr(AbstractCapability, "wrap_output_process")
    with pytest.raises(ImportError, match=r"AbstractCapability.wrap_output_process"):
        runpy.run_path(integration.__file__)


@pytest.mark.parametrize("named", ["cancellation_token", "was not registered"])
async def test_what_cannot_be_recorded_is_refused_before_any_call(mq, named):
    world = World({"boss": [ANSWER]})
    agent = Agent(model(world, "boss"), capabilities=[Durable()])
    is_token = named == "cancellation_token"
    options = {named: CancellationToken()} if is_token else {"model": model(world, "boss")}
    handoff = await run_twice(mq, lambda ctx: agent.run("Go.", **options))
    assert named in (await failure(handoff)).detail and not world.calls


@pytest.mark.parametrize("is_inside", [False, True])
async def test_deps_may_hold_the_handlers_context_and_clients(mq, is_inside):
    world = World({"boss": [[("fetch", {})], ANSWER]})
    agent = Agent(model(world, "boss"))

    @agent.tool
    async def fetch(ctx: RunContext) -> str:
        handler = ctx.deps.ctx if is_inside else ctx.deps
        return await handler.step("fetch", lambda: world.lookup("order"))

    async def play(ctx):
        held = SimpleNamespace(ctx=ctx, http=world.http_client(), lock=threading.Lock())
        run = await agent.run("Go.", deps=held if is_inside else ctx, capabilities=[Durable()])
        return run.output

    assert await result(await run_twice(mq, play)) == ANSWER and len(world.calls) == 3
