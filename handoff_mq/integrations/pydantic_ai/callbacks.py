"""Makes steps of the functions that shape a request: instructions, prompts, history and tools.

The framework has no hook around these, so each gets a stand-in. Outside a durable run, a stand-in
only calls its function.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import FunctionToolset, ModelMessage, RunContext, ToolDefinition
from pydantic_ai._system_prompt import SystemPromptRunner
from pydantic_ai.capabilities import AbstractCapability, PrepareOutputTools, ProcessHistory
from pydantic_ai.capabilities.process_history import _run_history_processor

from handoff_mq.integrations.pydantic_ai.running import AgentRun, is_foreign
from handoff_mq.integrations.runs import resolved


class Recorded:
    """Stands in for a function of a `RunContext`, such as a tool's `prepare`."""

    def __init__(self, what: str, function: Callable[..., Any]) -> None:
        self.what = what
        self.function = function

    async def __call__(self, ctx: RunContext[Any], *arguments: Any) -> Any:
        async def call() -> Any:
            return await resolved(self.function(ctx, *arguments))

        if (run := AgentRun.of(ctx)) is None:
            return await call()
        ctx = copy.copy(ctx)
        return await run.decide(ctx, self.what, call)


class _Prompt(SystemPromptRunner[Any, Any]):
    """Stands in for a system prompt's function."""

    def __init__(self, what: str, runner: SystemPromptRunner[Any, Any]) -> None:
        vars(self).update(vars(runner), _recorded=Recorded(what, runner.run))

    async def run(self, run_context: RunContext[Any]) -> Any:
        return await self._recorded(run_context)  # type: ignore[attr-defined]


class _Processor:
    """Stands in for a history processor. Its record has only the messages that it has made."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    async def __call__(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        if (run := AgentRun.of(ctx)) is None:
            return await _run_history_processor(self.processor, ctx, messages)

        async def process() -> list[ModelMessage | list[int]]:
            digest = run.attempt.digester.digest
            positions = {digest(message): at for at, message in enumerate(messages)}
            run.stamp(made := await _run_history_processor(self.processor, ctx, list(messages)))
            pieces: list[ModelMessage | list[int]] = []
            for message in made:
                if (at := positions.get(digest(message))) is None:
                    pieces.append(message)
                elif pieces and isinstance(span := pieces[-1], list) and span[1] == at:
                    span[1] += 1
                else:
                    pieces.append([at, at + 1])
            return pieces

        run.stamp(messages)
        ctx = copy.copy(ctx)
        pieces = await run.record(ctx, "history", process, has_own_ctx=True, is_pure=True)
        return [m for p in pieces for m in (messages[slice(*p)] if isinstance(p, list) else [p])]


def record_instructions(agent: Any) -> None:
    """Records the instruction functions of the agent, of its capabilities, and of each run."""
    if "_get_instructions" not in vars(agent):
        agent._get_instructions = partial(_instructions, agent._get_instructions)


def _instructions(collect: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    return _with_stand_ins("instructions", collect(*args, **kwargs))


def _with_stand_ins(what: str, instructions: list[Any]) -> list[Any]:
    found = instructions.copy()
    for at, one in enumerate(found):
        if callable(function := getattr(one, "instruction", None)) and is_foreign(function):
            recorded = Recorded(f"{what}-{at}", SystemPromptRunner[Any, Any](function).run)
            found[at] = replace(one, instruction=recorded)
    return found


def record_toolset(toolset: object) -> None:
    """Records a toolset's instruction functions, and the `prepare` of each of its tools."""
    if isinstance(toolset, FunctionToolset):
        what = f"instructions-{toolset.id}"
        toolset._instructions = _with_stand_ins(what, toolset._instructions)
        for name, tool in toolset.tools.items():
            if tool.prepare and is_foreign(tool.prepare):
                tool.prepare = Recorded(f"prepare-{name}", tool.prepare)


def record_system_prompts(node: Any) -> None:
    """Records the system prompt functions of the node with which a run begins."""
    runners, dynamic = node.system_prompt_functions, node.system_prompt_dynamic_functions
    node.system_prompt_functions = [_Prompt(f"prompt-{at}", r) for at, r in enumerate(runners)]
    node.system_prompt_dynamic_functions = {
        name: _Prompt(f"dynamic-prompt-{at}", r) for at, (name, r) in enumerate(dynamic.items())
    }


def record_capability(capability: AbstractCapability[Any]) -> None:
    while hasattr(capability, "wrapped"):
        capability = capability.wrapped
    if isinstance(capability, PrepareOutputTools) and is_foreign(capability.prepare_func):
        capability.prepare_func = Recorded("output-tools", capability.prepare_func)
    if isinstance(capability, ProcessHistory) and not isinstance(capability.processor, _Processor):
        capability.processor = _Processor(capability.processor)


def keeping(is_kept: Callable[..., Any]) -> Callable[..., Any]:
    """A toolset's filter as a function of all its tools, so that it has one record in a turn."""

    async def kept(ctx: RunContext[Any], tools: list[ToolDefinition]) -> list[ToolDefinition]:
        return [tool for tool in tools if await resolved(is_kept(ctx, tool))]

    return kept
