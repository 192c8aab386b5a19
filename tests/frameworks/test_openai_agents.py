from agents import (
    Agent,
    GuardrailFunctionOutput,
    Runner,
    SQLiteSession,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.tool_context import ToolContext

from handoff_mq.integrations import openai_agents
from tests.frameworks.provider import ANSWER, World
from tests.frameworks.with_openai_agents import model
from tests.support.waiting import result


def handling(mq, agent, found, **options):
    """Its first attempt fails once the run is over."""

    @(channel := mq.channel("c")).consumer(backoff=0, max_attempts=2)
    async def handle(question, ctx):
        found.append(await openai_agents.run(agent, question, **options))
        assert ctx.attempt > 1

    return channel


async def test_agents_hand_off_in_a_cycle_and_an_error_that_was_seen_stands(mq):
    to_billing, to_boss = [("transfer_to_billing", {})], [("transfer_to_boss", {})]
    world = World(
        {"boss": [to_billing, None, None, ANSWER], "billing": [None, [("flaky", {})], to_boss]}
    )

    @function_tool
    async def flaky() -> str:
        await world.call("flaky")
        raise ConnectionError("reset")

    boss, runs = Agent("boss", model=model(world, "boss")), []
    billing = Agent("billing", model=model(world, "billing"), tools=[flaky], handoffs=[boss])
    boss.handoffs.append(handoff(billing))
    sent = await handling(mq, boss, runs).send("Go.")
    await mq.drain()
    await result(sent)
    assert world.calls == ["boss 0", "billing 1", "flaky", "billing 2", "boss 3"]
    assert runs[0].to_input_list() == runs[1].to_input_list() and runs[1].last_agent is boss
    assert (await Runner.run(boss, "Again.")).final_output == ANSWER and len(world.calls) == 10


async def test_an_approval_inside_an_agent_that_is_a_tool(mq):
    scripts = {"boss": [[("clerk", {"input": "Pay."})], ANSWER]}
    world = World(scripts | {"clerk": [[("refund", {"cents": 1})], "Paid."]})

    @function_tool(needs_approval=True)
    async def refund(cents: int) -> str:
        return await world.refund(cents)

    clerk = Agent("clerk", model=model(world, "clerk"), tools=[refund]).as_tool("clerk", "Pays.")
    sent = await handling(mq, Agent("boss", model=model(world, "boss"), tools=[clerk]), []).send(
        "Go."
    )
    await mq.drain()
    [wait] = await sent.waits()
    await sent.signal(wait.name, True)
    await mq.drain()
    await result(sent)
    assert world.calls == ["boss 0", "clerk 0", "refund", "clerk 1", "boss 1"]


async def test_a_session_gets_each_item_once(mq):
    world, session = World({"boss": ["One.", "Two."]}), SQLiteSession("ada")
    channel = handling(mq, Agent("boss", model=model(world, "boss")), [], session=session)
    for question in ("First?", "Second?"):
        sent = await channel.send(question)
        await mq.drain()
        await result(sent)
    assert world.calls == ["boss 0", "boss 1"] and len(await session.get_items()) == 4
    session.close()


async def test_a_policy_is_not_fooled_by_arguments_that_validation_changes(mq):
    world = World({"boss": [[("refund", {"cents": "900"})], ANSWER]})

    async def is_large(context, arguments, call_id):
        return arguments["cents"] == 900

    @function_tool(needs_approval=is_large)
    async def refund(cents: int) -> str:
        return await world.refund(cents)

    agent = Agent("boss", model=model(world, "boss"), tools=[refund])
    assert (await Runner.run(agent, "Go.")).interruptions
    sent = await handling(mq, agent, []).send("Go.")
    await mq.drain()
    assert await sent.waits() and "refund" not in world.calls


async def test_a_guardrail_that_runs_an_agent_on_the_same_model_moves_no_step(mq):
    world, verdicts = World({"boss": [[("refund", {"cents": 1})], ANSWER]}), []
    shared = model(world, "boss")

    @function_tool
    async def refund(cents: int) -> str:
        return await world.refund(cents)

    @input_guardrail(run_in_parallel=False)
    async def judge(context, agent, question):
        if not verdicts:  # only in the first attempt
            history = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Ok?"}]
            verdicts.append(await Runner.run(Agent("judge", model=shared), history))
        return GuardrailFunctionOutput(None, False)

    boss = Agent("boss", model=shared, tools=[refund], input_guardrails=[judge])
    sent = await handling(mq, boss, []).send("Go.")
    await mq.drain()
    await result(sent)
    assert world.calls == ["boss 1", "boss 0", "refund", "boss 1"]
    assert "handoff_mq" not in str(world.requests)


async def test_a_tool_that_runs_an_agent_with_the_parents_config_is_recorded(mq):
    world = World({"boss": [[("refund", {})], ANSWER], "clerk": ["Paid."]})
    clerk = Agent("clerk", model=model(world, "clerk"))

    @function_tool
    async def refund(context: ToolContext) -> str:
        await world.refund(1)
        return (await Runner.run(clerk, "Pay.", run_config=context.run_config)).final_output

    boss = Agent("boss", model=model(world, "boss"), tools=[refund])
    sent = await handling(mq, boss, []).send("Go.")
    await mq.drain()
    await result(sent)
    assert world.calls == ["boss 0", "refund", "clerk 0", "boss 1"]
