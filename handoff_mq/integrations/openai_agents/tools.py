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

from handoff_mq.integrations.openai_agents.scope import (
    Scope,
    argument,
    entered,
    hook,
    hook_sdk,
    noted,
    unnoted,
)

REPEAT = "_handoff_mq_repeat"


def install() -> None:
    parameters = "function_tool", "context"
    hook_sdk(tool_execution, "_invoke_function_tool_with_metadata", _function, *parameters)
    hook_sdk(ComputerAction, "_execute_action_and_capture", _computer, "tool_call")


def hook_tool(tool: Any) -> None:
    """Function tools and computers are called through the SDK's functions, which are hooked."""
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


def is_enabled(name: str, scope: Scope, call: partial[Any]) -> Any:
    return scope.decide(f"{name}/is_enabled", call)


def _needs_approval(name: str, scope: Scope, call: partial[Any]) -> Any:
    return scope.decide(f"{name}-{call.args[-1]}/needs_approval", call)


def _on_approval(id_of: Any, scope: Scope, call: partial[Any]) -> Any:
    return scope.step(scope.in_turn(f"on_approval-{id_of(call)}"), call, is_pure=True)


def _may_repeat(scope: Scope, tool: Any) -> bool:
    return scope.repeat and getattr(tool, REPEAT, True)


def _native(tool: Any, id_of: Any, scope: Scope, call: partial[Any]) -> Any:
    name = scope.in_turn(f"{tool.name}-{id_of(call)}")
    return scope.step(name, call, repeat=_may_repeat(scope, tool))


def _edit(operation: str, scope: Scope, call: partial[Any]) -> Any:
    """An editor is not told the id of its call, but the SDK makes its edits one by one."""
    return _native(_only(scope, ApplyPatchTool), lambda _: operation, scope, call)


def _computer(scope: Scope, call: partial[Any]) -> Any:
    call_id = argument(call, "tool_call").call_id
    return _native(_only(scope, ComputerTool), lambda _: call_id, scope, call)


def _only(scope: Scope, kind: type) -> Any:
    return next(tool for tool in scope.tools if isinstance(tool, kind))


async def _function(scope: Scope, call: partial[Any]) -> Any:
    """The call includes the tool's timeout, and the function that turns an error into text."""
    tool, context = argument(call, "function_tool"), argument(call, "context")
    name, repeat = scope.in_turn(f"{tool.name}-{context.tool_call_id}"), _may_repeat(scope, tool)
    if tool._agent_instance is not None:
        return await _agent(scope, name, call, tool._agent_instance, repeat)
    shared = context.usage

    async def invoke() -> Any:
        # The tool gets a copy of the usage, so that what it adds is told from its neighbours'.
        before, context.usage = _copy(shared), _copy(shared)
        try:
            result = await call()
        finally:
            after, context.usage = context.usage, shared
        return noted(
            result.output,
            is_error=result.is_sdk_generated_error,
            custom_data=context._custom_data,
            usage=after != before and _added(before, after),
        )

    watching = {"self": getattr(getattr(tool, "__wrapped__", None), "__self__", None)}
    output, notes = unnoted(await scope.step(name, invoke, repeat=repeat, watching=watching))
    context._custom_data = notes.get("custom_data")
    if "usage" in notes:
        shared.add(notes["usage"])
    return _FunctionToolInvocationResult(output, notes.get("is_error", False))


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


async def _agent(scope: Scope, name: str, call: partial[Any], agent: Any, repeat: bool) -> Any:
    if name not in scope.inner:  # it is called again after each of its approvals
        scope.inner[name] = Scope(
            scope.run, agent, f"{scope.prefix}{name}/", repeat=repeat, outer=scope.deeds
        )
    inner = scope.inner[name]
    inner.expected = agent

    async def invoke() -> None:
        with entered(inner):
            raise _RanAnAgent(await call())

    try:
        output = await scope.run.step(scope.prefix + name, invoke, is_transparent=True)
    except _RanAnAgent as ran:
        return ran.args[0]
    return _FunctionToolInvocationResult(output)
