"""What a pydantic-ai run holds outside its messages is the same in a replay, or is refused."""

import tempfile
import uuid
from dataclasses import dataclass, field, replace

import httpx2
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    AbstractToolset,
    FunctionToolset,
    ModelHTTPError,
    RunContext,
    Tool,
    ToolDefinition,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, LocalWorkspace, durable_operation
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

from handoff_mq import HandoffFailed
from tests.frameworks.comparison import Scene, compare, durable
from tests.frameworks.pydantic_scenes import Desk

NOTE = [("note", {})]


def scene_of(build, *script):
    def scene(is_durable):
        desk = Desk(is_durable, {"boss": script}, True)
        return Scene(build(desk), desk.observe)

    return scene


@dataclass
class Line:
    text: str
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Order(BaseModel, frozen=True):
    lines: list[Line]
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize("how", ["run", "validated", "streamed"])
async def test_the_ids_that_an_output_gives_itself_are_the_same_in_a_replay(mq, how):
    def build(desk):
        agent, seen = desk.agent(output_type=Order), set()
        if how == "validated":
            agent.output_validator(lambda order: order)

        async def play():
            if how == "streamed":
                async with agent.run_stream("Go.") as stream:
                    order = await stream.get_output()
            else:
                order = (await agent.run("Go.")).output
            seen.update([order.id, order.lines[0].id])
            return len(seen)

        return play

    reply = [("final_result", {"lines": [{"text": "a lamp"}]})]
    assert (await compare(mq, scene_of(build, reply))).output == 2


async def test_a_workspace_is_used_once_by_a_tool_and_after_the_run(mq, tmp_path):
    def build(desk):
        async def note(ctx: RunContext) -> None:
            await ctx.workspace.run("echo tool >> log", shell=True)

        agent = desk.agent("boss", LocalWorkspace(tempfile.mkdtemp(dir=tmp_path)), tools=[note])

        async def play():
            workspace = (await agent.run("Go.")).workspace
            await workspace.run("echo handler >> log", shell=True)
            return await workspace.read_text("log")

        return play

    assert (await compare(mq, scene_of(build, NOTE, "Done."))).output == "tool\nhandler\n"


async def test_a_durable_operation_may_come_before_and_after_the_run(mq):
    def build(desk):
        class Meter(AbstractCapability):
            id = "meter"

            @durable_operation("read")
            async def read(self, ctx: RunContext) -> bool:
                return desk.first("read")

            async def wrap_run(self, ctx, *, handler):
                before, result = await self.read(ctx), await handler()
                result.output = before, await self.read(ctx)
                return result

        agent = desk.agent("boss", Meter())

        async def play():
            return (await agent.run("Go.")).output

        return play

    assert (await compare(mq, scene_of(build, "Done."))).output == (True, False)


@dataclass
class Notes(AbstractCapability):
    taken: list[str] = field(default_factory=list)

    async def for_run(self, ctx):
        return replace(self, taken=[])


@dataclass
class Notebook(AbstractToolset):
    id = "notebook"
    pages: int = 0

    async def for_run(self, ctx):
        return Notebook()

    async def get_tools(self, ctx):
        options = {"max_retries": 1, "args_validator": TOOL_SCHEMA_VALIDATOR}
        return {"note": ToolsetTool(toolset=self, tool_def=ToolDefinition(name="note"), **options)}

    async def call_tool(self, name, tool_args, ctx, tool):
        self.pages += 1
        return self.pages


@pytest.mark.parametrize("holder", ["capability", "toolset", "metadata"])
async def test_a_tool_finds_what_an_earlier_one_left_in_the_state_of_the_run(mq, holder):
    def note(ctx: RunContext) -> int:
        if holder == "metadata":
            taken = ctx.metadata.setdefault("taken", [])
        else:
            taken = ctx.capabilities["notes"].taken
        taken.append("a note")
        return len(taken)

    def build(desk):
        tools = {"toolsets": [Notebook()]} if holder == "toolset" else {"tools": [note]}
        agent = desk.agent("boss", Notes(id="notes"), **tools)

        async def play():
            messages = (await agent.run("Go.", metadata={"for": "ann"})).all_messages()
            return [message.parts[0].content for message in messages[2::2]]

        return play

    assert (await compare(mq, scene_of(build, NOTE, NOTE, "Done."))).output == [1, 2]


@dataclass
class Budget(WrapperToolset):
    used: int = 0

    async def for_run(self, ctx):
        return replace(self, used=0)

    async def call_tool(self, *call):
        self.used += 1
        return await super().call_tool(*call) if self.used <= 2 else "over budget"


@pytest.mark.parametrize("first", [[NOTE, NOTE], [NOTE * 2]], ids=["in turn", "side by side"])
async def test_a_wrappers_budget_for_a_run_holds_in_a_replay(mq, first):
    def build(desk):
        async def note() -> None:
            desk.calls.append("note")

        agent = desk.agent(toolsets=[Budget(FunctionToolset([note], id="notes"))])

        async def play():
            return (await agent.run("Go.")).output

        return play

    calls, _ = (await compare(mq, scene_of(build, *first, NOTE, "Done."))).world
    assert calls["note"] == 2


@pytest.mark.parametrize("requires_approval", [False, True])
async def test_a_tool_gets_its_arguments_as_their_validator_left_them(mq, requires_approval):
    def build(desk):
        ids, options = set(), {"requires_approval": requires_approval}

        def shorten(ctx, order):
            del order.lines[1:]
            ids.add(ctx.tool_call_approved == requires_approval and order.id)

        def place(order: Order) -> list[int]:
            return [len(order.lines), order.id in ids]

        agent = desk.agent(tools=[Tool(place, args_validator=shorten, **options)])

        async def play():
            return (await agent.run("Go.")).all_messages()[2].parts[0].content

        return play

    call = [("place", {"lines": [{"text": "a lamp"}, {"text": "a desk"}]})]
    assert (await compare(mq, scene_of(build, call, "Done."))).output == [1, True]


async def test_a_tool_that_is_no_step_and_must_not_repeat_is_refused_before_any_call(mq):
    desk = Desk(True, {"boss": ["Done."]}, True)
    agent = desk.agent(tools=[Tool(desk.refund, durable=False, metadata={"repeat": False})])
    with pytest.raises(HandoffFailed, match="'refund' must not repeat"):
        await durable(mq, lambda _: Scene(lambda: agent.run("Go."), desk.observe))
    assert desk.calls == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ctx, tools: tools.add_function(lambda: 1, name="more"), "'more' cannot be added"),
        (lambda ctx, tools: ctx.messages.pop(0), "changed ctx.messages"),
        (lambda ctx, tools: setattr(ctx.messages[0].parts[0], "content", ""), "ctx.messages"),
    ],
)
async def test_a_tools_change_that_a_replay_would_lack_is_refused(mq, change, message):
    def build(desk):
        tools = FunctionToolset(id="tools")

        @tools.tool
        def note(ctx: RunContext) -> None:
            change(ctx, tools)

        agent = desk.agent(toolsets=[tools])
        return lambda: agent.run("Go.")

    with pytest.raises(HandoffFailed, match=message):
        await durable(mq, scene_of(build, NOTE, "Done."))


async def test_a_replayed_error_of_the_provider_has_its_class(mq):
    def build(desk):
        desk.refusals["boss", 0] = httpx2.Response(400, json={"error": {"message": "too long"}})
        agent = desk.agent()

        async def play():
            with pytest.raises(ModelHTTPError) as refused:
                await agent.run("All of it.")
            return type(refused.value), (await agent.run("Less.")).output

        return play

    await compare(mq, scene_of(build, "Done.", "Done."))
