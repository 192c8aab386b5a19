"""`langgraph.tool`: makes each call of a tool a step, so that it can be `repeat=False`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langchain_core.tools import BaseTool

from handoff_mq.concurrency import bridge
from handoff_mq.integrations.langgraph.callbacks import current_node
from handoff_mq.integrations.langgraph.calls import under_way
from handoff_mq.integrations.langgraph.nodes import Node, NodeCall, is_pause
from handoff_mq.integrations.runs import Run
from handoff_mq.store.leases import outliving

ToolT = TypeVar("ToolT", bound=BaseTool)


def tool(wrapped: ToolT, *, repeat: bool = True) -> ToolT:
    """A copy of a LangChain tool whose every call is a step of its own, as `repeat=False` needs."""
    base: Any = type(wrapped)

    async def ainvoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        def call() -> Awaitable[Any]:
            return base.ainvoke(self, input, config, **options)  # type: ignore[no-any-return]

        node = _node_to_record(self)
        return await (_as_a_step(node, self, input, call, repeat) if node else call())

    def invoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        if _node_to_record(self) is None:
            return base.invoke(self, input, config, **options)
        return bridge.on_own_loop(lambda: ainvoke(self, input, config, **options))

    members = {"ainvoke": ainvoke, "invoke": invoke, "__module__": base.__module__}
    copy = wrapped.model_copy()
    copy.__class__ = type(base.__name__, (base,), members)
    return copy


class _ToolStep(NodeCall):
    """Stands for a step around a tool, so that the calls inside it are still recorded."""

    tool: BaseTool


def _node_to_record(called: BaseTool) -> Node | None:
    """The current node, or None inside this tool's own step, as `ainvoke` may call `invoke`."""
    outer = (node := current_node()) and node.current_call()
    return None if isinstance(outer, _ToolStep) and outer.tool is called else node


async def _as_a_step(
    node: Node, called: BaseTool, input: Any, call: Callable[[], Awaitable[Any]], repeat: bool
) -> Any:
    """Calls a tool in a step.

    An `interrupt()` is no outcome, so the call after it is the next step. After an error it is the
    same step, and so a `repeat=False` tool that may have acted is not tried again.
    """
    is_tool_call = isinstance(input, dict) and input.get("type") == "tool_call"
    call_id = input.get("id") if is_tool_call else ""
    stem = f"{node.name}/{called.name}-{call_id}".removesuffix("-")
    found = node.results.get(stem)
    while not found:
        count = node.counts[stem] = node.counts[stem] + 1
        around = _ToolStep(node, stem, has_id=True)
        around.tool, around.key = called, f"{stem}#{count}".removesuffix("#1")
        try:
            found = await _until_a_pause(around, call, repeat)
        except (Exception, asyncio.CancelledError):
            node.counts[stem] -= node.counts[stem] == count
            raise
    if call_id and not repeat:
        node.results[stem] = found
    return found[0]


async def _until_a_pause(
    around: _ToolStep, call: Callable[[], Awaitable[Any]], repeat: bool
) -> list[Any]:
    """The tool's value in a list, which is empty if an earlier try at the node has paused here."""
    run, pauses = around.node.nodes.run, list[Exception]()

    async def step() -> list[Any]:
        around.step = run.attempt.steps.current()
        try:
            with around.entered():
                value = await call()
        except Exception as error:
            if not is_pause(error):
                raise
            pauses.append(error)
            return []
        if written := around.record():
            await outliving(written)
        return [value]

    outside = around.step
    with under_way(around.node, around.key) as earlier:
        if earlier:
            await outliving(earlier)
        uncounted = Run(run.attempt, run.name, None)  # the node counts, since it may start again
        found: list[Any] = await uncounted.step(around.key, step, repeat=repeat)
    if pauses:
        raise pauses[0]
    if around.step is outside:  # the step's record has answered, but has not its writes
        around.recall(is_silent=True)
    return found
