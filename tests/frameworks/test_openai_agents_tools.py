"""Each kind of the Agents SDK's tools does in a handler what it does bare."""

import asyncio
import sys

import pytest
from agents import (
    RunConfig,
    RunContextWrapper,
    Runner,
    SQLiteSession,
    function_tool,
)
from agents.mcp import MCPServerStdio
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

from handoff_mq.integrations import openai_agents
from tests.frameworks import openai_agents_mcp_server
from tests.frameworks.comparison import Scene, compare
from tests.frameworks.openai_agents_parts import native, plain
from tests.frameworks.openai_agents_world import Stage, call


@pytest.mark.parametrize("how", ["plain", "own config", "own session", "streamed", "once only"])
async def test_an_agent_as_a_tool_with_its_approvals_and_usage(mq, how):
    def scenario(is_durable):
        clerk = [call("read"), call("refund"), "Paid."]
        stage = Stage(is_durable, boss=[call("clerk", input="Pay."), "Done."], clerk=clerk)
        session, tools = (
            SQLiteSession("c"),
            [plain(stage, "read"), plain(stage, needs_approval=True)],
        )
        options = {
            "own config": {"run_config": RunConfig()},
            "own session": {"session": session},
            "streamed": {"on_stream": lambda event: None},
        }
        tool = stage.agent("clerk", tools=tools).as_tool("clerk", "", **options.get(how, {}))
        tool = openai_agents.tool(tool, repeat=how != "once only")
        return stage.scene(stage.agent(tools=[tool]), stream=True, sees=session.get_items)

    found = await compare(mq, scenario)
    assert found.output[2][1].requests == 5 and found.world["calls"] == ["read", "refund"]


async def test_tools_that_run_agents_themselves_add_their_usage(mq):
    def scenario(is_durable):
        both = [call("ask", who="ann"), call("ask", who="bob")]
        stage = Stage(is_durable, boss=[both, "Done."], ann=["Yes."], bob=["No."])

        @function_tool
        async def ask(context: RunContextWrapper, who: str) -> str:
            result = await (stage.run if who == "bob" else Runner.run)(
                stage.agent(who), input="Go."
            )
            context.usage.add(result.context_wrapper.usage)
            return result.final_output

        one_by_one = RunConfig(tool_execution={"max_function_tool_concurrency": 1})
        return stage.scene(stage.agent(tools=[ask]), run_config=one_by_one)

    assert (await compare(mq, scenario)).output[2][1].total_tokens == 48


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("shell", ["ls", "policy"]),
        ("shell that decides", ["decide", "ls", "policy"]),
        ("local shell", ["ls"]),
        ("custom", ["policy", "sql"]),
        ("patch", ["create", "policy"]),
        ("computer", ["click", "look", "safe"]),
        ("hosted mcp", ["decide"]),
    ],
)
async def test_the_other_kinds_of_tool(mq, kind, calls):
    def scenario(is_durable):
        tool, item = native(stage := Stage(is_durable), kind)
        stage.scripts["boss"] = [item, "Done."]
        scene = stage.scene(stage.agent(tools=[openai_agents.tool(tool, repeat=False)]))
        scene.answer = lambda prompt: bool(prompt["arguments"])  # a person sees what it is
        return scene

    found = await compare(mq, scenario)
    assert found.output[0] == "Done." and found.world["calls"] == calls


async def test_a_sandbox_agent_in_a_workspace_that_outlives_the_handler(mq):
    client = UnixLocalSandboxClient()
    async with await client.create() as session:

        def scenario(is_durable):
            write = call("exec_command", cmd=f"echo x >> {is_durable}", login=False)
            stage = Stage(is_durable, boss=[write, call("refund"), "Done."])
            tools = [plain(stage, needs_approval=True)]
            boss = stage.agent(kind=SandboxAgent, tools=tools, capabilities=[Shell()])
            config = RunConfig(sandbox=SandboxRunConfig(session=session))

            async def play():
                return (await stage.run(boss, run_config=config)).final_output

            async def observe():
                return stage.calls, (await session.exec("cat", str(is_durable))).stdout

            return Scene(play, observe)

        assert (await compare(mq, scenario)).world == (["refund"], b"x\n")
    await client.delete(session)


async def test_an_agent_with_an_mcp_server_suspends_at_an_approval(mq, tmp_path):
    def scenario(is_durable):
        stage, log = Stage(is_durable, boss=[call("refund"), "Done."]), tmp_path / f"{is_durable}"
        command = {
            "command": sys.executable,
            "args": ["-S", openai_agents_mcp_server.__file__, str(log)],
        }
        only_at_first = stage.once("filter", True, True)

        async def play():
            server = MCPServerStdio(command, require_approval="always", tool_filter=only_at_first)
            async with server:
                return (await stage.run(stage.agent(mcp_servers=[server]))).to_input_list()

        async def observe():
            return log.read_text(), stage.calls, stage.requests

        return Scene(play, observe)

    assert (await compare(mq, scenario)).world[0] == "refund\n"


@pytest.mark.parametrize("failure", ["timeout", "error", "error that ends the run"])
async def test_a_tool_that_fails(mq, failure):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("flaky"), "Done."])
        ends = {"failure_error_function": None} if "ends" in failure else {}

        @function_tool(timeout=0.05 if failure == "timeout" else None, **ends)
        async def flaky() -> str:
            stage.calls.append("flaky")
            await asyncio.sleep(30 * (failure == "timeout"))
            raise ConnectionError("reset")

        return stage.scene(stage.agent(tools=[flaky]))

    assert (await compare(mq, scenario)).world["calls"] == ["flaky"]
