"""What the callbacks of an Agents SDK run change in it is there again in a replay."""

import agents
import pytest
from agents import (
    GuardrailFunctionOutput,
    InputGuardrail,
    OutputGuardrail,
    RunHooks,
    SQLiteSession,
    ToolApprovalItem,
    function_tool,
    handoff,
)
from agents.tool_context import ToolContext

from handoff_mq.integrations import openai_agents
from tests.frameworks.comparison import Scene, compare
from tests.frameworks.openai_agents_parts import Verdict, plain, whole_and_streamed
from tests.frameworks.openai_agents_world import Stage, call
from tests.frameworks.test_openai_agents_failures import handled
from tests.support.waiting import failure, result

PASSES = GuardrailFunctionOutput(None, False)


def anew(stage, make, stream=False, fresh=dict, **options):
    """Each call of the handler makes its own agent, as a new process would."""

    async def play():
        return await stage.scene(make(), stream=stream, fresh=fresh, **options).play()

    return Scene(play, stage.scene(None).observe)


@whole_and_streamed
@pytest.mark.parametrize("decision", ["approve_tool", "reject_tool"])
async def test_a_hook_decides_about_a_call(mq, decision, stream):
    class Deciding(RunHooks):
        async def on_llm_end(self, context, agent, response):
            if (item := response.output[0]).type == "function_call":
                getattr(context, decision)(ToolApprovalItem(agent, item))

    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done."])
        boss = stage.agent(tools=[plain(stage, needs_approval=True)])
        return stage.scene(boss, stream=stream, hooks=Deciding(), answer=decision == "reject_tool")

    found = await compare(mq, scenario)
    assert found.world["calls"] == ["refund"] * (decision == "approve_tool")


@whole_and_streamed
async def test_hooks_and_guardrails_edit_what_they_are_given(mq, stream):
    class Editing(RunHooks):
        async def on_llm_start(self, context, agent, system_prompt, input_items):
            input_items.append({"role": "user", "content": "Be careful."})

        async def on_llm_end(self, context, agent, response):
            response.output[0].content[0].text = '{"is_fine": true}'

    def overrule(context, agent, output):
        output.is_fine = not output.is_fine
        return PASSES

    def scenario(is_durable):
        stage = Stage(is_durable, boss=["A secret."])
        boss = stage.agent(output_type=Verdict, output_guardrails=[OutputGuardrail(overrule)])
        return stage.scene(boss, stream=stream, hooks=Editing())

    found = await compare(mq, scenario)
    assert found.output[0] == Verdict(is_fine=False)
    assert "Be careful." in str(found.world["requests"])


@whole_and_streamed
async def test_a_tool_and_a_handoff_change_the_settings_of_agents(mq, stream):
    @function_tool
    def calm(context: ToolContext) -> None:
        context.agent.instructions = "Be calm."
        context.agent.model_settings.temperature = 0.5

    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("calm"), call("transfer_to_clerk")], clerk=["Done."])

        def make():
            clerk = stage.agent("clerk")
            brief = handoff(clerk, on_handoff=lambda _: setattr(clerk, "instructions", "A VIP."))
            return stage.agent(tools=[calm], handoffs=[brief])

        return anew(stage, make, stream)

    _, second, third = (await compare(mq, scenario)).world["requests"]
    assert (second["instructions"], second["temperature"]) == ("Be calm.", 0.5)
    assert third["instructions"] == "A VIP."


async def test_a_hook_that_equips_its_agent_changes_the_context_once(mq):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done."])

        class Equipping(RunHooks):
            async def on_agent_start(self, context, agent):
                if not context.context:
                    agent.tools.append(plain(stage))
                context.context.append("started")

        return anew(stage, stage.agent, fresh=lambda: {"context": []}, hooks=Equipping())

    assert (await compare(mq, scenario)).output[:2] == ("Done.", ["started"])


async def test_a_hook_equips_a_new_agent_although_the_first_one_had_the_tool_already(mq):
    stage = Stage(boss=[call("refund"), "Done."])
    refund = plain(stage, needs_approval=True)
    bosses = [stage.agent(), stage.agent(tools=[refund])]

    class Equipping(RunHooks):
        async def on_agent_start(self, context, agent):
            agent.tools = [refund]

    sent = await handled(mq, lambda: openai_agents.run(bosses.pop(), "Go.", hooks=Equipping()))
    assert await result(sent) == "Done." and stage.calls == ["refund"]


@pytest.mark.parametrize("is_kept", [True, False])
async def test_a_replay_is_refused_if_its_agent_lacks_what_a_tool_gave_it(mq, is_kept):
    stage = Stage(boss=[call("unlock"), call("refund"), "Done."])

    @function_tool
    def unlock(context: ToolContext) -> None:
        stage.calls.append("unlock")
        context.agent.tools.append(plain(stage, needs_approval=True))

    kept = stage.agent(tools=[unlock])
    sent = await handled(
        mq, lambda: openai_agents.run(kept if is_kept else stage.agent(tools=[unlock]), "Go.")
    )
    if is_kept:
        assert await result(sent) == "Done." and stage.calls == ["unlock", "refund"]
    else:
        assert "has changed `tools` of the agent 'boss'" in str(await failure(sent))
        assert stage.calls == ["unlock"]


async def test_a_handoff_replaces_the_context(mq):
    @function_tool
    def note(context: ToolContext) -> None:
        context.context.append("noted")

    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("transfer_to_clerk")], clerk=[call("note"), "Done."])
        clerk = stage.agent("clerk", tools=[note])
        reset = handoff(clerk, on_handoff=lambda wrapper: setattr(wrapper, "context", ["new"]))
        return stage.scene(stage.agent(handoffs=[reset]), fresh=lambda: {"context": ["old"]})

    assert (await compare(mq, scenario)).output[1] == ["new", "noted"]


async def test_a_tool_that_is_a_method_changes_its_object(mq):
    class Counter:
        count = 0

        def add(self) -> int:
            self.count += 1
            return self.count

    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("add"), call("add"), "Done."])
        return anew(stage, lambda: stage.agent(tools=[function_tool(Counter().add)]))

    assert (await compare(mq, scenario)).world["requests"][-1]["input"][-1]["output"] == "2"


@whole_and_streamed
@pytest.mark.parametrize("by", ["guardrail", "durable guardrail", "compaction"])
async def test_usage_that_is_added_beside_the_models_own_counts_once(mq, by, stream):
    def scenario(is_durable):
        stage, stored = Stage(is_durable, boss=["Done."], judge=["Fine."]), SQLiteSession("s")

        async def judge(context, agent, input):
            run = openai_agents.run if by == "durable guardrail" else agents.Runner.run
            context.usage.add((await run(stage.agent("judge"), input)).context_wrapper.usage)
            return PASSES

        def compacting():
            options = {"client": stage.client(), "should_trigger_compaction": lambda _: True}
            return {"session": agents.OpenAIResponsesCompactionSession("s", stored, **options)}

        if by == "compaction":
            return stage.scene(stage.agent(), stream=stream, fresh=compacting)
        guardrails = [InputGuardrail(judge, run_in_parallel=False)]
        return stage.scene(stage.agent(input_guardrails=guardrails), stream=stream)

    assert (await compare(mq, scenario)).output[2][1].total_tokens == 24


async def test_a_subclass_writes_its_prompt_once_for_each_turn(mq):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done."])

        class Briefed(agents.Agent):
            async def get_system_prompt(self, run_context):
                return stage.does("brief", "Be kind.")()

        return stage.scene(stage.agent(kind=Briefed, tools=[plain(stage)]))

    assert (await compare(mq, scenario)).world["calls"] == ["brief", "brief", "refund"]


async def test_a_result_that_cannot_be_stored_is_a_dead_letter_and_its_tool_ran_once(mq):
    stage = Stage(boss=[call("refund")])

    @function_tool
    def refund():
        return stage.does("refund", Stage())()

    sent = await handled(mq, lambda: openai_agents.run(stage.agent(tools=[refund]), "Go."))
    assert "Stage cannot be stored" in str(await failure(sent)) and stage.calls == ["refund"]
