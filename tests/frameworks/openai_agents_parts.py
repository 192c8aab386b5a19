"""The tools and settings that the tests of the Agents SDK share."""

from functools import partial

import agents
import pytest
from agents import (
    FunctionTool,
    ModelRetrySettings,
)
from pydantic import BaseModel

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
RETRY = partial(ModelRetrySettings, max_retries=2, backoff={"initial_delay": 0.001})


class Verdict(BaseModel):
    is_fine: bool


def plain(stage, name="refund", **options):
    """Its arguments are not validated, so a policy is asked even with a pydantic plugin loaded."""

    async def invoke(context, arguments):
        return stage.does(name, f"{name} done")()

    return FunctionTool(name, "", {"type": "object", "properties": {}}, invoke, **options)


class Desk(agents.Computer):
    environment, dimensions = "mac", (8, 6)

    def __init__(self, stage):
        self.click, self.screenshot = stage.does("click"), stage.does("look", "cG5n")

    click = double_click = drag = keypress = move = screenshot = scroll = type = wait = None


class Editor:
    def __init__(self, stage):
        self.stage = stage

    def create_file(self, operation):
        return self.stage.does("create", agents.ApplyPatchResult(output="made"))()


def native(stage, kind):
    """A tool, and the model's call of it."""
    asks = {"needs_approval": stage.once("policy", True, False)}
    decides = asks | {"on_approval": stage.once("decide", {"approve": True}, {"approve": False})}
    result = agents.ShellResult([agents.ShellCommandOutput(stdout="ok")])
    shell = {"type": "shell_call", "action": {"commands": ["ls"]}}
    click = {"type": "click", "x": 1, "y": 2, "button": "left"}
    return {
        "shell": (agents.ShellTool(stage.does("ls", result), **asks), shell),
        "shell that decides": (agents.ShellTool(stage.does("ls", "ok"), **decides), shell),
        "local shell": (
            agents.LocalShellTool(stage.does("ls", "ok")),
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        ),
        "custom": (
            agents.CustomTool("sql", "", stage.does("sql", "ok"), **asks),
            {"type": "custom_tool_call", "name": "sql", "input": "select 1"},
        ),
        "patch": (
            agents.ApplyPatchTool(Editor(stage), **asks),
            {
                "type": "apply_patch_call",
                "operation": {"type": "create_file", "path": "a", "diff": "+a"},
            },
        ),
        "computer": (
            agents.ComputerTool(Desk(stage), stage.once("safe", True, False)),
            {"type": "computer_call", "action": click, "pending_safety_checks": [{"id": "s"}]},
        ),
        "hosted mcp": (
            agents.HostedMCPTool(
                {"type": "mcp", "server_label": "bank", "server_url": "https://bank.invalid"},
                decides["on_approval"],
            ),
            {
                "type": "mcp_approval_request",
                "server_label": "bank",
                "name": "pay",
                "arguments": "{}",
            },
        ),
    }[kind]
