"""Makes a step of each call of an OpenAI agent's tools, and of each policy that guards one."""

import dataclasses
from functools import partial
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    HostedMCPTool,
    LocalShellTool,
    ShellTool,
    Usage,
)
from agents.run_internal import tool_execution
from agents.run_internal.tool_actions import ComputerAction
from agents.tool import _FunctionToolInvocationResult
from agents.usage import _usage_delta

from handoff_mq.integrations.openai_agents.running import (
    AgentRun,
    argument,
    entered,
    hook,
    hook_sdk,
    split_extras,
    with_extras,
)

REPEAT = "_handoff_mq_repeat"


def install() -> None:
    parameters = "function_tool", "context"
    hook_sdk(tool_execution, "_invoke_function_tool_with_metadata", _function, *parameters)
    hook_sdk(ComputerAction, "_execute_action_and_capture", _computer, "tool_call")


def hook_tool(tool: Any) -> None:
    """Hooks a tool's callbacks. `install` covers the calls of function tools and computers."""
    if isinstance(tool, FunctionTool | ShellTool | ApplyPatchTool | CustomTool):
        hook(tool, "needs_approval", partial(_needs_approval, tool.name))
    if isinstance(tool, ShellTool | ApplyPatchTool | CustomTool):
        hook(tool, "on_approval", partial(_on_approval, lambda c: c.args[-1].call_id))
    if isinstance(tool, FunctionTool):
        hook(tool, "is_enabled", partial(is_enabled, tool.name))
    elif isinstance(tool, ShellTool | LocalShellTool):
        hook(tool, "executor", partial(_native, tool, lambda c: c.args[-1].data.call_id))
    elif isinstance(tool, CustomTool):
        hook(tool, "on_invoke_tool", partial(_native, tool, lambda c: c.args[-2].tool_call_id))
    elif isinstance(tool, ApplyPatchTool):
        for operation in ("create_file", "update_file", "delete_file"):
            hook(tool.editor, operation, partial(_edit, operation))
    elif isinstance(tool, ComputerTool):
        hook(tool, "on_safety_check", partial(_on_approval, lambda c: c.args[-1].tool_call.call_id))
    elif isinstance(tool, HostedMCPTool):
        hook(tool, "on_approval_request", partial(_on_approval, lambda c: c.args[-1].data.id))


def is_enabled(name: str, run: AgentRun, call: partial[Any]) -> Any:
    return run.decide(f"{name}/is_enabled", call)


def _needs_approval(name: str, run: AgentRun, call: partial[Any]) -> Any:
    return run.decide(f"{name}-{call.args[-1]}/needs_approval", call)


def _on_approval(id_of: Any, run: AgentRun, call: partial[Any]) -> Any:
    return run.step(run.in_turn(f"on_approval-{id_of(call)}"), call, is_pure=True)


def _may_repeat(run: AgentRun, tool: Any) -> bool:
    return run.repeat and getattr(tool, REPEAT, True)


def _native(tool: Any, id_of: Any, run: AgentRun, call: partial[Any]) -> Any:
    name = run.in_turn(f"{tool.name}-{id_of(call)}")
    return run.step(name, call, repeat=_may_repeat(run, tool))


def _edit(operation: str, run: AgentRun, call: partial[Any]) -> Any:
    """Records one edit. It has no call id, but the SDK makes edits in order, so a count serves."""
    return _native(_only(run, ApplyPatchTool), lambda _: operation, run, call)


def _computer(run: AgentRun, call: partial[Any]) -> Any:
    call_id = argument(call, "tool_call").call_id
    return _native(_only(run, ComputerTool), lambda _: call_id, run, call)


def _only(run: AgentRun, kind: type) -> Any:
    return next(tool for tool in run.tools if isinstance(tool, kind))


async def _function(run: AgentRun, call: partial[Any]) -> Any:
    """Records a function tool's call, with its timeout and its function for errors."""
    tool, context = argument(call, "function_tool"), argument(call, "context")
    name, repeat = run.in_turn(f"{tool.name}-{context.tool_call_id}"), _may_repeat(run, tool)
    if tool._agent_instance is not None:
        return await _agent(run, name, call, tool._agent_instance, repeat)
    shared = context.usage

    async def invoke() -> Any:
        # The tool gets a copy of the usage, so that what it adds is told from its neighbours'.
        before, context.usage = _copy(shared), _copy(shared)
        try:
            result = await call()
        finally:
            after, context.usage = context.usage, shared
        return with_extras(
            result.output,
            is_error=result.is_sdk_generated_error,
            custom_data=context._custom_data,
            usage=after != before and _added(before, after),
        )

    watching = {"self": getattr(getattr(tool, "__wrapped__", None), "__self__", None)}
    output, extras = split_extras(await run.step(name, invoke, repeat=repeat, watching=watching))
    context._custom_data = extras.get("custom_data")
    if "usage" in extras:
        shared.add(extras["usage"])
    return _FunctionToolInvocationResult(output, extras.get("is_error", False))


def _copy(usage: Usage) -> Usage:
    return dataclasses.replace(usage, request_usage_entries=[*usage.request_usage_entries])


def _added(before: Usage, after: Usage) -> Usage:
    entries = after.request_usage_entries[len(before.request_usage_entries) :]
    return dataclasses.replace(_usage_delta(before, after), request_usage_entries=entries)


class _RanAnAgent(BaseException):
    """Carries a tool's result out of its step, unrecorded.

    The agent's own calls are recorded. Going through them again costs nothing, and brings back
    its usage and its approvals.
    """


async def _agent(run: AgentRun, name: str, call: partial[Any], agent: Any, repeat: bool) -> Any:
    if name not in run.inner:  # it is called again after each of its approvals
        run.inner[name] = AgentRun(
            run.recorded, agent, f"{run.prefix}{name}/", repeat=repeat, outer=run.effects
        )
    inner = run.inner[name]
    inner.expected = agent

    async def invoke() -> None:
        with entered(inner):
            raise _RanAnAgent(await call())

    try:
        output = await run.recorded.step(run.prefix + name, invoke, is_transparent=True)
    except _RanAnAgent as ran:
        return ran.args[0]
    return _FunctionToolInvocationResult(output)
