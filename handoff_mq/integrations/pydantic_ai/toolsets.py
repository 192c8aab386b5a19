"""Records what pydantic-ai's kit leaves out: toolsets of other classes, policies and filters."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    ApprovalRequired,
    ApprovalRequiredToolset,
    CombinedToolset,
    FilteredToolset,
    PreparedToolset,
    RunContext,
    ToolDefinition,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, Hooks, PrepareTools
from pydantic_ai.durable_exec._toolset import (
    DurableToolsetBase,
    unwrap_tool_call_result,
    wrap_tool_call_result,
)
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

from handoff_mq.integrations.pydantic_ai.callbacks import Recorded, keeping, record_toolset
from handoff_mq.integrations.pydantic_ai.running import AgentRun, current_run, is_foreign, parts_of

Toolset = AbstractToolset[Any]


def recorded(toolset: Toolset, numbers: Iterator[int] | None = None) -> Toolset:
    """A run's toolset, with a stand-in for each part that the kit has not made durable."""
    if isinstance(toolset, DurableToolsetBase):
        record_toolset(toolset.wrapped)
        return toolset
    numbers, cls = numbers or count(1), type(toolset)
    if isinstance(toolset, CombinedToolset):
        toolset = replace(toolset, toolsets=[recorded(one, numbers) for one in toolset.toolsets])
    elif isinstance(toolset, WrapperToolset):
        toolset = replace(toolset, wrapped=recorded(toolset.wrapped, numbers))
    is_leaf = not isinstance(toolset, CombinedToolset | WrapperToolset)
    record_toolset(toolset)

    if is_foreign(cls.get_instructions):
        toolset = _Instructed(toolset, f"toolset-instructions-{next(numbers)}")
    if is_foreign(cls.get_tools):
        toolset = _Listed(toolset, f"tools-{next(numbers)}")
    if cls._executes_tools and (is_leaf or is_foreign(cls.call_tool)):
        return _Called(toolset, "" if is_leaf else f"{cls.__name__}/")
    if isinstance(toolset, ApprovalRequiredToolset):
        return _Policy(toolset.wrapped, toolset.approval_required_func)
    if isinstance(toolset, FilteredToolset):
        kept = Recorded(f"tools-{next(numbers)}", keeping(toolset.filter_func))
        return PreparedToolset(toolset.wrapped, kept)
    if type(toolset) is PreparedToolset:
        stand_in = Recorded if is_foreign(prepare := toolset.prepare_func) else _Prepared
        return replace(toolset, prepare_func=stand_in(f"tools-{next(numbers)}", prepare))
    return toolset


def may_repeat(tool: object) -> bool:
    return bool((getattr(tool, "metadata", None) or {}).get("repeat", True))


class _Prepared(Recorded):
    """Stands in for the capabilities' `prepare_tools`, if any of those is the application's."""

    async def __call__(self, ctx: RunContext[Any], *arguments: Any) -> Any:
        if any(map(_prepares_tools, parts_of(ctx.root_capability))):
            return await super().__call__(ctx, *arguments)
        return await self.function(ctx, *arguments)


def _prepares_tools(capability: AbstractCapability[Any]) -> bool:
    if isinstance(capability, Hooks):
        return bool(capability._registry.get("prepare_tools"))
    if isinstance(capability, PrepareTools) or is_foreign(type(capability).prepare_tools):
        return True
    return hasattr(capability, "wrapped") and _prepares_tools(capability.wrapped)


@dataclass
class _Policy(ApprovalRequiredToolset[Any]):
    """Records whether a call needs approval, so that a replay does not decide again."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def ask() -> bool:
            return bool(self.approval_required_func(ctx, tool.tool_def, tool_args))

        if (run := AgentRun.of(ctx)) is None:
            return await super().call_tool(name, tool_args, ctx, tool)
        decide = partial(run.record, ctx, "policy", ask, has_own_ctx=True, is_pure=True)
        if not ctx.tool_call_approved and await decide():
            raise ApprovalRequired
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)


@dataclass
class _Instructed(WrapperToolset[Any]):
    """Gives the instructions that a toolset first gave in this turn."""

    what: str

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    async def get_instructions(self, ctx: RunContext[Any]) -> Any:
        return await Recorded(self.what, self.wrapped.get_instructions)(ctx)


@dataclass
class _Listed(WrapperToolset[Any]):
    """Offers the tools that a toolset first offered in this turn."""

    what: str

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)  # a tool's validator cannot be stored
        if (run := AgentRun.of(ctx)) is None:
            return tools

        async def listed() -> dict[str, ToolDefinition]:
            return {name: tool.tool_def for name, tool in tools.items()}

        return {
            name: replace(tools[name], tool_def=found) if name in tools else self._gone(found)
            for name, found in (await run.decide(copy(ctx), self.what, listed)).items()
        }

    def _gone(self, definition: ToolDefinition) -> ToolsetTool[Any]:
        """Stands in for a tool that is no longer offered, so that its recorded calls replay."""
        validator = TOOL_SCHEMA_VALIDATOR
        return ToolsetTool(
            toolset=self.wrapped, tool_def=definition, max_retries=1, args_validator=validator
        )


@dataclass
class _Called(WrapperToolset[Any]):
    """Makes a step of each call of a toolset that has its own `call_tool`."""

    prefix: str
    """Tells a wrapper's step from that of the tool inside it."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        run = current_run.get(None)
        if run is None or run.run_id != ctx.run_id or tool.tool_def.durable is False:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        # A wrapper is watched by a copy of its own attributes, without the toolsets in it.
        has_state = isinstance(self.wrapped, WrapperToolset) and is_foreign(self.wrapped.for_run)
        attributes = vars(self.wrapped) if has_state else {}
        state = {key: value for key, value in attributes.items() if key != "wrapped"}
        before, has_run = state.copy(), False

        async def call() -> Any:
            nonlocal has_run
            has_run = True
            try:
                return await wrap_tool_call_result(
                    self.wrapped.call_tool(name, tool_args, ctx, tool)
                )
            finally:
                state.update({key: value for key, value in attributes.items() if key != "wrapped"})

        what, repeat = self.prefix + name, may_repeat(tool.tool_def)
        own = {"wrapper": state, **run.own("toolset", self.wrapped)}
        try:
            result = await run.record(
                ctx, what, call, has_own_ctx=True, watching=own, repeat=repeat
            )
        finally:
            if not has_run:
                attributes.update({k: v for k, v in state.items() if v is not before.get(k)})
        return unwrap_tool_call_result(result)
