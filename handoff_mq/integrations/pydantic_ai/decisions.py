"""Records whether hooks and people let each tool call go ahead, so a replay decides the same."""

import asyncio
from contextvars import ContextVar
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    SkipToolExecution,
    ToolApproved,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
    ToolFailed,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.durable_exec._toolset import unwrap_tool_call_result

from handoff_mq.context.attempt import current_attempt
from handoff_mq.integrations.pydantic_ai.running import AgentRun, step_name
from handoff_mq.integrations.pydantic_ai.toolsets import may_repeat, recorded
from handoff_mq.integrations.runs import setting

_STOPS = (ApprovalRequired, CallDeferred, ModelRetry, SkipToolExecution, ToolFailed)
"""What a hook raises to keep a call from being made."""

_asking_the_others: ContextVar[AgentRun | None] = ContextVar("handoff_mq_asking", default=None)


class ToolDecisions(AbstractCapability[Any]):
    """Wraps all of an agent's capabilities and sees what they decide. `Durable` is inside them."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return recorded(toolset) if current_attempt.get() else None

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if (run := AgentRun.of(ctx)) is None:
            return await handler(args)
        await run.keep_defaults(ctx, args)
        name = run.next_name(made := step_name(ctx, call.tool_name))

        async def hooks() -> Any:
            try:
                return await handler(args)
            except _STOPS:
                if run.next_name(made) != name or not run.has_record(made):
                    raise
            # A hook now stops a call that it first let through.
            repeat = may_repeat(tool_def)
            result = await run.record(ctx, call.tool_name, lambda: handler(args), repeat=repeat)
            ctx.usage.tool_calls += 1
            return unwrap_tool_call_result(result)

        what = "stopped-though-approved" if ctx.tool_call_approved else "stopped"
        return await run.hold_to(step_name(ctx, what), hooks, _STOPS)

    def _handles_deferred_tool_calls(self, ctx: RunContext[Any]) -> bool:
        return current_attempt.get() is not None

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """The agent's own handlers answer first, and a person answers the rest."""
        run, root = AgentRun.of(ctx), ctx.root_capability
        if run is None or root is None or _asking_the_others.get() is run:
            return None

        async def ask_the_others() -> DeferredToolResults | None:
            with setting(_asking_the_others, run):
                return await root.handle_deferred_tool_calls(ctx, requests=requests)

        first = [*requests.approvals, *requests.calls][0].tool_call_id
        results = await run.hold_to(step_name(ctx, f"answers-{first}"), ask_the_others)
        results = results or DeferredToolResults()

        async def approve(call: ToolCallPart) -> None:
            own = ToolApproved | ToolDenied
            said = await run.approval(call.tool_call_id, call.tool_name, call.args_as_dict(), own)
            results.approvals[call.tool_call_id] = ToolDenied(said) if type(said) is str else said

        async def answer(call: ToolCallPart) -> None:
            prompt = {"tool": call.tool_name, "arguments": call.args_as_dict()}
            name = run.name_for(f"result-{call.tool_call_id}")
            results.calls[call.tool_call_id] = await run.until_signal(name, prompt=prompt)

        await asyncio.gather(
            *[approve(c) for c in requests.approvals if c.tool_call_id not in results.approvals],
            *[answer(c) for c in requests.calls if c.tool_call_id not in results.calls],
        )
        return results
