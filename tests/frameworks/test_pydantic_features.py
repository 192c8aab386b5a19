"""Each feature of pydantic-ai does the same bare, and in a handler that is replayed throughout."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx2
import pytest
from fastmcp import FastMCP
from pydantic import BaseModel, TypeAdapter
from pydantic_ai import (
    AbstractToolset,
    Agent,
    ApprovalRequired,
    CallDeferred,
    CombinedToolset,
    FunctionToolset,
    ModelAPIError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    NativeOutput,
    RunContext,
    SkipToolExecution,
    TextOutput,
    Tool,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    ToolsetTool,
    UsageLimitExceeded,
    UsageLimits,
    WrapperToolset,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    Capability,
    HandleDeferredToolCalls,
    Hooks,
    ModelFallback,
    PrepareOutputTools,
    PrepareTools,
    ProcessHistory,
    RetryOnModelErrors,
    durable_operation,
)
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.toolsets import DynamicToolset

from tests.frameworks.comparison import compare
from tests.frameworks.pydantic_scenes import REFUND, SCENARIOS, scenario
from tests.frameworks.with_pydantic_ai import model


@dataclass
class Cart:
    owner: str = "ann"
    items: list[str] = field(default_factory=list)


class Ticket(BaseModel):
    title: str


def refunds(desk, **options):
    async def refund(cents: int) -> str:
        return await desk.refund(cents) + "!"

    return Tool(refund, **options)


def money(desk):
    return FunctionToolset([refunds(desk)], id="money")


def go(agent, **options):
    return lambda: agent.run("Go.", **options)


for answer, has in [
    (True, "refunded 40"),
    (False, "denied"),
    ("Offer a voucher.", "Offer a voucher."),
    (ToolDenied("Too much."), "Too much."),
    (ToolApproved(override_args={"cents": 7}), "refunded 7"),
]:

    def approval(desk):
        return go(desk.agent(tools=[refunds(desk, requires_approval=True)]))

    approval.__name__ += f" {has}"
    scenario(REFUND, "Done.", answer=answer, has=[has])(approval)


@scenario(REFUND, "Done.", answer=False, has=["policy", "denied"], lacks=["refunded"])
def a_policy_that_asked_for_approval(desk):
    return go(desk.agent(toolsets=[money(desk).approval_required(lambda *_: desk.first("policy"))]))


@scenario(REFUND, "Done.", answer=False, has=["policy", "refunded"])
def a_policy_that_let_a_call_through(desk):
    toolset = money(desk).approval_required(lambda *_: not desk.first("policy"))
    return go(desk.agent(toolsets=[toolset]))


@scenario(REFUND, "Done.", has=["policy", "Not today"], lacks=["refunded"])
def a_handler_of_deferred_calls(desk):
    def decide(ctx, requests):
        said = ToolDenied("Not today") if desk.first("policy") else True
        return requests.build_results(approvals={requests.approvals[0].tool_call_id: said})

    tool = refunds(desk, requires_approval=True)
    return go(desk.agent("boss", HandleDeferredToolCalls(decide), tools=[tool]))


for stop, has in [
    (ApprovalRequired(), "denied"),
    (ModelRetry("Not now"), "Not now"),
    (SkipToolExecution("skipped"), "skipped"),
]:
    for is_first in (True, False):

        def hook(desk, stop=stop, is_first=is_first):
            class Guard(AbstractCapability):
                async def before_tool_execute(self, ctx, *, args, **_):
                    if desk.first_unseen("guard") is is_first:
                        raise stop
                    return args

            return go(desk.agent("boss", Guard(), tools=[refunds(desk)]))

        hook.__name__ += f" raises {type(stop).__name__} {'at first' if is_first else 'later'}"
        scenario(REFUND, "Done.", answer=False, has=[has if is_first else "refunded"])(hook)


@scenario(REFUND, "Done.", has=["refunded 40"])
def a_tool_that_asks_for_approval(desk):
    def refund(ctx: RunContext, cents: int) -> str:
        if desk.first("look") and not ctx.tool_call_approved:
            raise ApprovalRequired
        return f"refunded {cents}"

    return go(desk.agent(tools=[refund]))


@scenario(REFUND, "Done.", answer="by the bank", has=["by the bank"])
def a_deferred_call(desk):
    def refund(cents: int) -> str:
        raise CallDeferred

    return go(desk.agent(tools=[refund]))


@scenario(REFUND, REFUND, "Done.", has=["Try less", "refunded"])
def a_validator_of_arguments(desk):
    def check(ctx, cents):
        if desk.first("check"):
            raise ModelRetry("Try less")

    return go(desk.agent(tools=[refunds(desk, args_validator=check)]))


def offered(desk, ctx):
    return desk.first(f"offered {ctx.run_step}")


@scenario(REFUND, "Done.", has=["offered 2", "refunded"])
def a_tools_prepare(desk):
    tool = refunds(desk, prepare=lambda ctx, tool: tool if offered(desk, ctx) else None)
    return go(desk.agent(tools=[tool]))


@scenario(REFUND, "Done.", has=["offered 2", "Unknown tool"], lacks=["refunded"])
def a_filtered_toolset(desk):
    return go(desk.agent(toolsets=[money(desk).filtered(lambda ctx, _: not offered(desk, ctx))]))


@scenario([("my_refund", {"cents": 40})], "Done.", has=["offered 2", "refunded"])
def a_prepared_and_prefixed_toolset(desk):
    toolset = money(desk).prepared(lambda ctx, tools: tools * offered(desk, ctx)).prefixed("my")
    return go(desk.agent(toolsets=[toolset]))


@scenario(REFUND, "Done.", has=["offered 2", "refunded"])
def prepare_tools(desk):
    prepare = PrepareTools(lambda ctx, tools: tools * offered(desk, ctx))
    return go(desk.agent("boss", prepare, tools=[refunds(desk)]))


@scenario(REFUND, "Done.", has=["offered 2", "refunded"])
def a_hook_that_prepares_tools(desk):
    hooks = Hooks(prepare_tools=lambda ctx, tools: tools * offered(desk, ctx))
    return go(desk.agent("boss", hooks, tools=[refunds(desk)]))


@scenario([("final_result", {"title": "broken"})], has=["offered 1", "broken"])
def prepare_output_tools(desk):
    prepare = PrepareOutputTools(lambda ctx, tools: tools * offered(desk, ctx))
    return go(desk.agent("boss", prepare, output_type=[Ticket, str]))


@scenario(REFUND, "Done.", has=["refunded"])
def a_dynamic_toolset(desk):
    return go(desk.agent(toolsets=[DynamicToolset(lambda ctx: money(desk), id="dynamic")]))


@scenario(REFUND, "Done.", has=["refunded", "rule True"])
def a_toolset_of_ones_own_class(desk):
    class Payments(AbstractToolset):
        id = None

        async def get_instructions(self, ctx):
            return f"rule {desk.first(f'rule {ctx.run_step}')}"

        async def get_tools(self, ctx):
            definition = ToolDefinition(name="refund", metadata={"repeat": False})
            validator = TypeAdapter(dict).validator
            tool = ToolsetTool(
                toolset=self, tool_def=definition, max_retries=0, args_validator=validator
            )
            return {} if "refund" in desk.calls else {"refund": tool}

        async def call_tool(self, name, tool_args, ctx, tool):
            return await desk.refund(**tool_args)

    return go(desk.agent(), toolsets=[Payments()])


@scenario(REFUND, "Done.", has=["'audit': 2", "audited refunded"])
def a_wrapper_of_ones_own_class(desk):
    class Audited(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            await desk.call("audit")
            return f"audited {await super().call_tool(name, tool_args, ctx, tool)}"

    async def refund(ctx: RunContext, cents: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return await desk.refund(cents)

    return go(desk.agent(toolsets=[Audited(FunctionToolset([refund], id="money"))]))


@scenario(REFUND, "Done.", has=["From the tool", "From the wrapper"])
def messages_that_are_enqueued(desk):
    class Telling(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            ctx.enqueue("From the wrapper")
            return await super().call_tool(name, tool_args, ctx, tool)

    def refund(ctx: RunContext, cents: int) -> None:
        ctx.enqueue("From the tool")

    return go(desk.agent(toolsets=[Telling(FunctionToolset([refund], id="money"))]))


@scenario(REFUND, "Done.", has=["'audit': 2", "refunded"])
def a_hook_with_a_durable_operation(desk):
    class Audit(AbstractCapability):
        id = "audit"

        @durable_operation("write")
        async def write(self, ctx: RunContext, step: int) -> None:
            await desk.call("audit")

        async def after_model_request(self, ctx, *, response, **_):
            await self.write(ctx, ctx.run_step)
            return response

    return go(desk.agent("boss", Audit(), tools=[refunds(desk)]))


@scenario(REFUND, "Done.", has=["rule True"], lacks=["False"])
def a_toolsets_instructions(desk):
    toolset = money(desk)
    toolset.instructions(lambda ctx: f"rule {desk.first(f'rule {ctx.run_step}')}")
    return go(desk.agent(toolsets=[toolset]))


@scenario("Half of it.", streams=True)
def a_stream_that_ends_with_no_last_chunk(desk):
    choice = {"index": 0, "delta": {"role": "assistant", "content": "Half"}}
    chunk = {"id": "r", "created": 1, "model": "boss", "choices": [choice]}
    headers, body = {"content-type": "text/event-stream"}, f"data: {json.dumps(chunk)}\n\n"
    desk.refusals["boss", 0] = httpx2.Response(200, headers=headers, text=body)
    return go(desk.agent(), event_stream_handler=desk.show)


@scenario(REFUND, "Done.", has=["refunded"])
def a_toolset_that_a_capability_adds(desk):
    class Adding(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, money(desk)])

    return go(desk.agent("boss", Adding()))


@scenario([("load_capability", {"id": "pay"})], REFUND, "Done.", has=["refunded"])
def a_capability_that_is_loaded_on_demand(desk):
    pay = Capability(id="pay", description="Pays", tools=[refunds(desk)], defer_loading=True)
    return go(desk.agent("boss", pay))


@scenario([("search_tools", {"queries": ["refund"]})], REFUND, "Done.", has=["refunded"])
def a_search_for_tools(desk):
    return go(desk.agent(tools=[refunds(desk, defer_loading=True)]))


@scenario([("lookup", {"what": "order"})], REFUND, "Done.", has=["order is fine", "refunded"])
def an_mcp_server_and_an_approval(desk):
    server = FastMCP("files")
    server.tool(desk.lookup)
    tool = refunds(desk, requires_approval=True)
    return go(desk.agent(toolsets=[MCPToolset(server, id="files")], tools=[tool]))


@scenario([("add", {"item": "desk"})], [("order", {})], "Done.", has=["ordered ['desk']"])
def what_tools_put_in_deps(desk):
    def add(ctx: RunContext[Cart], item: str) -> None:
        ctx.deps.items.append(item)

    def order(ctx: RunContext[Cart]) -> str:
        return f"ordered {ctx.deps.items}"

    agent = desk.agent(tools=[add, Tool(order, requires_approval=True)], deps_type=Cart)

    async def run():
        return (await agent.run("Go.", deps=(cart := Cart()))).all_messages()[4].parts[
            0
        ].content, cart

    return run


for is_one_step in (True, False):

    def delegates(desk, is_one_step=is_one_step):
        expert = Agent(model(desk, "expert")) if is_one_step else desk.agent("expert")

        async def consult(ctx: RunContext, about: str) -> str:
            return (await expert.run(about, usage=ctx.usage)).output

        return go(desk.agent(tools=[consult]))

    delegates.__name__ += " that are one step each" * is_one_step
    both = [("consult", {"about": "law"}), ("consult", {"about": "tax"})]
    scenario(both, "Done.", expert=["Fine."], has=["requests=4"])(delegates)


@scenario(REFUND, REFUND, "Done.", has=["request_limit"])
def a_limit_on_usage(desk):
    agent = desk.agent(tools=[refunds(desk)])

    async def run():
        with pytest.raises(UsageLimitExceeded) as caught:
            await agent.run("Go.", usage_limits=UsageLimits(request_limit=2))
        return str(caught.value)

    return run


@scenario(*[[("final_result", {"title": t})] for t in "ab"], has=["Say more", "ticket b"])
def an_output_function(desk):
    def open_ticket(title: str) -> str:
        if desk.first("open"):
            raise ModelRetry("Say more")
        return f"ticket {title}"

    return go(desk.agent(output_type=open_ticket))


@scenario([("final_result", {"title": "a"}), *REFUND], expert=["Fine."], has=["tool_calls=1"])
def an_output_function_that_delegates_beside_a_tool(desk):
    expert = desk.agent("expert")

    async def open_ticket(ctx: RunContext, title: str) -> str:
        await asyncio.sleep(0.2)
        return (await expert.run(title, usage=ctx.usage)).output

    tools = [refunds(desk)]
    return go(desk.agent(output_type=open_ticket, tools=tools, end_strategy="exhaustive"))


@scenario([("add", {"item": i}) for i in ("desk", "lamp")], "Done.", has=["'desk', 'lamp'"])
def tools_that_change_deps_side_by_side(desk):
    async def add(ctx: RunContext[Cart], item: str) -> None:
        await asyncio.sleep(0.1 * (item == "lamp"))
        ctx.deps.items.append(item)

    agent = desk.agent(tools=[add], deps_type=Cart)

    async def run():
        await agent.run("Go.", deps=(cart := Cart()))
        return cart

    return run


@scenario("a b", has=["split", "['a', 'b']"])
def an_output_function_of_text(desk):
    def split(text: str) -> list[str]:
        return text.split() * desk.first("split")

    return go(desk.agent(output_type=TextOutput(split)))


@scenario("{", '{"title": "a"}', '{"title": "b"}', has=["Another", "title='b, checked'"])
def a_validator_of_structured_output(desk):
    agent = desk.agent(output_type=NativeOutput(Ticket), retries=2)

    @agent.output_validator
    def check(ticket):
        if desk.first("check"):
            raise ModelRetry("Another")
        ticket.title += ", checked"
        return ticket

    return go(agent)


@scenario(REFUND, "Done.", has=["rule True", "prompt True", "run True"], lacks=["False"])
def instructions_and_system_prompts(desk):
    agent = desk.agent(tools=[refunds(desk)])
    agent.instructions(lambda ctx: f"rule {desk.first(f'rule {ctx.run_step}')}")
    agent.system_prompt(lambda: f"prompt {desk.first('prompt')}")
    return go(agent, instructions=lambda ctx: f"run {desk.first(f'run {ctx.run_step}')}")


@scenario(REFUND, "Done.", has=["summary 2 True"], lacks=["False"])
def a_history_processor(desk):
    def summarise(ctx: RunContext, messages):
        text = f"summary {ctx.run_step} {desk.first(f'summary {ctx.run_step}')}"
        return [ModelRequest.user_text_prompt(text), *messages]

    return go(desk.agent("boss", ProcessHistory(summarise), tools=[refunds(desk)]))


@scenario("One.", "Two.", has=["Two.", "prompt 2"])
def a_conversation_of_two_runs(desk):
    agent = desk.agent()

    @agent.system_prompt(dynamic=True)
    def prompt():
        desk.calls.append("prompt")
        return f"prompt {desk.calls.count('prompt')}"

    async def run():
        return await agent.run("More.", message_history=(await agent.run("Go.")).all_messages())

    return run


def out_of_order(desk, turn=0):
    desk.refusals["boss", turn] = httpx2.Response(500, json={"error": {"message": "Down."}})


@scenario("From boss.", spare=["From spare."], has=["From spare."], streams=True)
def a_fallback_model(desk):
    out_of_order(desk)
    both = FallbackModel(model(desk, "boss"), model(desk, "spare"))
    return go(desk.agent(both), event_stream_handler=desk.show)


@scenario("From boss.", spare=["From spare."], has=["From spare."], streams=True)
def a_fallback_from_a_reply_that_was_streamed(desk):
    def is_poor(response: ModelResponse) -> bool:
        return "boss" in response.text

    fallback = ModelFallback(spare := model(desk, "spare"), fallback_on=is_poor)
    agent = desk.agent("boss", fallback, durable={"models": {"spare": spare}})
    return go(agent, event_stream_handler=desk.show)


@scenario("From boss.", spare=["From spare."], has=["From spare."], streams=True)
def a_run_after_a_stream_that_broke_off(desk):
    async def break_off(name):
        if name == "boss 0":
            raise httpx2.ReadError("reset")

    desk._on_call, boss, spare = break_off, desk.agent(), desk.agent("spare")

    async def run():
        with pytest.raises(ModelAPIError):
            await boss.run("Go.", event_stream_handler=desk.show)
        return await spare.run("Go.", event_stream_handler=desk.show)

    return run


@scenario("From boss.", spare=["From spare."], has=["From spare."])
def a_fallback_after_a_timeout(desk):
    async def hang(name):
        await asyncio.sleep(30 * (name == "boss 0"))

    desk._on_call, spare = hang, model(desk, "spare")
    slow = model(desk, "boss", settings={"request_timeout": 0.5})
    return go(desk.agent(slow, ModelFallback(spare), durable={"models": {"spare": spare}}))


@scenario("Done.", has=["Done."])
def a_retry_after_a_server_error(desk):
    out_of_order(desk)
    return go(desk.agent("boss", RetryOnModelErrors(initial_delay=0.01)))


@scenario("The card is 4111.", "I cannot say.", has=["No cards"], streams=True)
def streamed_text_that_a_validator_refuses(desk):
    agent = desk.agent()

    @agent.output_validator
    def check(text):
        if "4111" in text:
            raise ModelRetry("No cards")
        return text

    return go(agent, event_stream_handler=desk.show)


@scenario("The card is 4111.", "I cannot say.", has=["No cards"], streams=True)
def streamed_text_that_a_hook_refuses(desk):
    class Guard(AbstractCapability):
        async def after_model_request(self, ctx, *, response, **_):
            if "4111" in response.text:
                raise ModelRetry("No cards")
            return response

    return go(desk.agent("boss", Guard()), event_stream_handler=desk.show)


@scenario("Long. " * 20_000, streams=True)
def a_piece_of_text_too_large_for_one_event(desk):
    return go(desk.agent(), event_stream_handler=desk.show)


@scenario([("final_result", {"title": "broken"})], has=["'open': 1", "ticket broken"])
def a_streamed_output_function(desk):
    def open_ticket(ctx: RunContext, title: str) -> str:
        return f"ticket {title}" * (ctx.partial_output or desk.first("open"))

    agent = desk.agent(output_type=open_ticket)

    async def run():
        async with agent.run_stream("Go.") as stream:
            return [output async for output in stream.stream_output(debounce_by=None)][-1]

    return run


@scenario(REFUND, "Done.", has=["CallToolsNode", "refunded"])
def a_run_node_by_node(desk):
    agent = desk.agent(tools=[refunds(desk, requires_approval=True)])

    async def run():
        async with agent.iter("Go.") as nodes:
            return [type(node).__name__ async for node in nodes]

    return run


@pytest.mark.parametrize("name", SCENARIOS)
async def test_it_does_in_a_handler_what_it_does_outside(mq, name):
    scene, has, lacks = SCENARIOS[name]
    seen = repr(await compare(mq, scene))
    assert [text for text in has if text not in seen] == []
    assert [text for text in lacks if text in seen] == []
