"""Each feature of the Agents SDK does in a handler what it does bare, however it is replayed."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import agents
import httpx2
import pytest
from agents import (
    AgentHooks,
    GuardrailFunctionOutput,
    ModelSettings,
    RunContextWrapper,
    RunHooks,
    Runner,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
)

from handoff_mq.integrations import openai_agents
from tests.frameworks.comparison import Scene, compare
from tests.frameworks.openai_agents_parts import RETRY, Verdict, plain, whole_and_streamed
from tests.frameworks.openai_agents_world import HANGS, Stage, call, delta, events, reply
from tests.support.waiting import until


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


def told(found):
    """All that the models were last told."""
    return str(found.world["requests"][-1]["input"])


@whole_and_streamed
async def test_what_tools_put_in_the_context_is_there_after_a_wait(mq, stream):
    def scenario(is_durable):
        picks = [call("pick", item="lamp"), call("pick", item="desk")]
        stage = Stage(is_durable, boss=[picks, call("pay"), "Paid."])

        @function_tool
        async def pick(context: RunContextWrapper[Cart], item: str) -> Verdict:
            context.context.items.append(item)
            return stage.does(item, Verdict(is_fine=True))()

        @function_tool(needs_approval=True)
        def pay(context: RunContextWrapper[Cart]) -> str:
            return stage.does(f"pay {context.context.items}", f"{context.usage.requests}")()

        boss = stage.agent(tools=[pick, openai_agents.tool(pay, repeat=False)])
        return stage.scene(boss, stream=stream, fresh=lambda: {"context": Cart()})

    assert "pay ['lamp', 'desk']" in (await compare(mq, scenario)).world["calls"]


@pytest.mark.parametrize(
    ("answer", "seen"),
    [
        (True, "refund done"),
        (False, "not approved"),
        ("Too much.", "Too much."),
        ({"approve": False, "reason": "Too late."}, "Too late."),
        (None, "in time"),
    ],
)
async def test_a_policy_is_asked_once_and_the_model_hears_the_answer(mq, answer, seen):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done."])
        refund = plain(stage, needs_approval=stage.once("policy", True, False))
        return stage.scene(stage.agent(tools=[refund]), answer=answer, approval_timeout="1h")

    found = await compare(mq, scenario)
    assert seen in told(found) and found.world["calls"].count("policy") == 1


@pytest.mark.parametrize("is_enabled_at_the_call", [True, False])
async def test_which_tools_and_handoffs_are_enabled_is_recorded(mq, is_enabled_at_the_call):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done."])
        refund = plain(stage, is_enabled=stage.once("tool", True, is_enabled_at_the_call))
        to_clerk = handoff(stage.agent("clerk"), is_enabled=stage.once("handoff", True, False))
        return stage.scene(stage.agent(tools=[refund], handoffs=[to_clerk]))

    found = await compare(mq, scenario)
    assert ("refund" in found.world["calls"]) == is_enabled_at_the_call


@whole_and_streamed
@pytest.mark.parametrize("trips", [None, "Input", "Output"])
async def test_guardrails(mq, trips, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=["Secret."], judge=['{"is_fine": true}'] * 2)
        judge = stage.agent("judge", output_type=Verdict)

        async def check(kind, *_):
            verdict = (await Runner.run(judge, kind)).final_output
            return GuardrailFunctionOutput(verdict, tripwire_triggered=kind == trips)

        boss = stage.agent(
            input_guardrails=[agents.InputGuardrail(partial(check, "Input"), None, False)],
            output_guardrails=[agents.OutputGuardrail(partial(check, "Output"))],
        )
        return stage.scene(boss, stream=stream)

    found = await compare(mq, scenario)
    assert found.output == f"{trips}GuardrailTripwireTriggered" or not trips
    assert not (trips and found.text)


@whole_and_streamed
async def test_a_guardrail_beside_the_model_and_guardrails_of_tools(mq, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[[call("refund"), call("read")], "Done."])
        allow, reject = (
            ToolGuardrailFunctionOutput.allow(),
            ToolGuardrailFunctionOutput.reject_content,
        )
        before = agents.ToolInputGuardrail(stage.once("before", reject("Not today."), allow))
        after = agents.ToolOutputGuardrail(stage.once("after", reject("Redacted."), allow))
        tools = [plain(stage, tool_input_guardrails=[before])]
        tools.append(plain(stage, "read", tool_output_guardrails=[after]))
        beside = agents.InputGuardrail(stage.does("beside", GuardrailFunctionOutput(1, False)))
        return stage.scene(stage.agent(tools=tools, input_guardrails=[beside]), stream=stream)

    assert (await compare(mq, scenario)).world["calls"] == ["after", "before", "beside", "read"]


async def test_a_guardrail_that_trips_while_the_model_is_thinking(mq):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[HANGS])

        async def check(*_):
            await until(lambda: stage.requests)
            return stage.does("check", GuardrailFunctionOutput(None, True))()

        return stage.scene(stage.agent(input_guardrails=[agents.InputGuardrail(check)]))

    assert (await compare(mq, scenario)).output == "InputGuardrailTripwireTriggered"


@whole_and_streamed
async def test_handoffs_with_their_callbacks_and_filters(mq, stream):
    def scenario(is_durable):
        boss = [call("transfer_to_clerk", is_fine=True), "Done."]
        stage = Stage(is_durable, boss=boss, clerk=[call("refund"), call("transfer_to_boss")])

        def note(context, verdict):
            context.context.items.append(stage.does("note", str(verdict))())

        boss = stage.agent()
        clerk = stage.agent("clerk", tools=[plain(stage, needs_approval=True)], handoffs=[boss])
        forget = partial(agents.HandoffInputData.clone, input_history="Pay.")
        boss.handoffs = [handoff(clerk, on_handoff=note, input_type=Verdict, input_filter=forget)]
        return stage.scene(boss, stream=stream, fresh=lambda: {"context": Cart()})

    assert (await compare(mq, scenario)).output[1] == Cart(["is_fine=True"])


@whole_and_streamed
@pytest.mark.parametrize("failure", ["timeout", "500", "given up"])
async def test_the_sdks_timeouts_and_retries(mq, failure, stream):
    def scenario(is_durable):
        first = HANGS if failure != "500" else httpx2.Response(500, json={})
        stage = Stage(is_durable, boss=[first, call("refund"), "Done."])
        retry = RETRY(policy=lambda _: failure != "given up")
        settings = ModelSettings(timeout=None if failure == "500" else 0.5, retry=retry)
        boss = stage.agent(tools=[plain(stage, needs_approval=True)], model_settings=settings)
        return stage.scene(boss, stream=stream)

    found = await compare(mq, scenario)
    assert len(found.world["requests"]) == (1 if failure == "given up" else 3)


@pytest.mark.parametrize("how", ["only items", "broken off", "failed"])
async def test_streams_that_are_not_as_they_should_be(mq, how):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=["Hello."])
        failed = {"type": "response.failed", "response": reply(error={"code": "server_error"})}
        begun = {"type": "response.created", "response": reply()}, delta("Hel")
        stage.sends_only_items = True
        if how != "only items":
            stage.scripts["boss"] = [events(*begun, *[failed] * (how == "failed"))]
        return stage.scene(stage.agent(), stream=True)

    assert (await compare(mq, scenario)).text == ("Hello." if how == "only items" else "")


class PerTenant:
    session_id, session_settings = "chat", None

    def __init__(self):
        self.rows = defaultdict(list)

    async def get_items(self, limit=None, *, wrapper=None):
        return self.rows[wrapper.context][-(limit or 0) :]

    async def add_items(self, items, *, wrapper=None):
        self.rows[wrapper.context] += items

    async def pop_item(self, *, wrapper=None):
        return self.rows[wrapper.context].pop()

    async def clear_session(self, *, wrapper=None):
        self.rows[wrapper.context].clear()


@whole_and_streamed
@pytest.mark.parametrize("kind", ["sqlite", "window", "tenant", "conversation", "compacting"])
async def test_sessions(mq, kind, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), "Done.", "Again."])
        boss = stage.agent(tools=[plain(stage, needs_approval=True)])
        stored = SQLiteSession("s", session_settings={"limit": 2} if kind == "window" else None)
        tenants, client = PerTenant(), stage.client()
        compacting = partial(agents.OpenAIResponsesCompactionSession, "s", stored, client=client)
        fresh = {
            "tenant": lambda: tenants,
            "conversation": lambda: agents.OpenAIConversationsSession(openai_client=client),
            "compacting": lambda: compacting(should_trigger_compaction=lambda _: True),
        }.get(kind, lambda: stored)

        async def play():
            options = {"stream": stream, "session": fresh(), "context": "acme"}
            results = [await stage.run(boss, input=said, **options) for said in ("One.", "Two.")]
            return [result.to_input_list() for result in results], options["session"].session_id

        async def observe():
            rows = await stored.get_items(99), dict(tenants.rows), stage.conversations
            return rows, stage.requests

        return Scene(play, observe)

    rows, requests = (await compare(mq, scenario)).world
    assert any(rows) and len(requests) == (5 if kind == "compacting" else 3)


@whole_and_streamed
async def test_hooks_and_dynamic_instructions(mq, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[[call("refund"), call("refund")], "Done."])
        refund = plain(stage, needs_approval=True)

        class Billing(RunHooks):
            tokens = 0

            async def on_llm_end(self, context, agent, response):
                self.tokens += response.usage.total_tokens
                context.context.items.append(stage.does("bill", "billed")())

            async def on_tool_end(self, context, agent, tool, result):
                stage.calls.append("audit")

        class Equipping(AgentHooks):
            async def on_start(self, context, agent):
                agent.tools = [refund]

        instructions = stage.once("instruct", "Be kind.", "Be brief.")

        async def play():
            boss = stage.agent(hooks=Equipping(), instructions=lambda a, b: instructions())
            await stage.run(
                boss, stream=stream, hooks=(hooks := Billing()), context=(cart := Cart())
            )
            return cart, hooks.tokens

        return Scene(play, stage.scene(None).observe)

    found = await compare(mq, scenario)
    assert found.output == (Cart(["billed"] * 2), 24) and found.world["calls"].count("audit") == 2


@pytest.mark.parametrize("how", ["structured", "tool decides", "too many turns", "stored reply"])
async def test_the_ways_in_which_a_run_ends(mq, how):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), '{"is_fine": true}'])
        stop = agents.ToolsToFinalOutputResult
        decide = stage.once("decide", stop(True, "Early."), stop(False))
        sorry = stage.does("sorry", agents.RunErrorHandlerResult("Sorry."))
        own, options = {
            "structured": ({"output_type": Verdict}, {}),
            "tool decides": ({"tool_use_behavior": decide}, {}),
            "too many turns": ({}, {"max_turns": 1, "error_handlers": {"max_turns": sorry}}),
            "stored reply": ({}, {"auto_previous_response_id": True}),
        }[how]
        return stage.scene(stage.agent(tools=[plain(stage)], **own), **options)

    assert (await compare(mq, scenario)).output[0] in (
        Verdict(is_fine=True),
        "Early.",
        "Sorry.",
        '{"is_fine": true}',
    )
