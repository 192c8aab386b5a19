import pytest
from pydantic_ai import Agent, FunctionToolset, ModelRetry
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.external_events import wait_for_external_event

from handoff_mq import Reject
from handoff_mq.execution.journal import keys_of, read_journal
from handoff_mq.integrations.pydantic_ai import Durable
from handoff_mq.model.records import change
from tests.frameworks.provider import ANSWER, World
from tests.frameworks.with_pydantic_ai import model
from tests.shared.test_events import collect, standing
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
            kept = execution._replace(entries=after + 1)
            lost = keys_of(execution, entries[after + 1 :])
            assert await inside.repository(self._mq).write(change(execution, kept, drops=lost))
        await self._mq.admin.replay(run.id)
        return await self._finish(run.id)

    async def _journal(self, handoff_id):
        repository = inside.repository(self._mq)
        execution = (await repository.read(handoff_id)).consumer
        return execution, await read_journal(repository.load, execution, self._mq._engine.payloads)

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
