"""Makes a LangGraph graph, or a LangChain agent, durable: `await run(graph, input)`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from uuid import UUID

from handoff_mq.concurrency import bridge
from handoff_mq.errors import ConfigError
from handoff_mq.execution.limits import Limit, Use
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.runs import Run

with needing("langgraph"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.runnables.config import merge_configs
    from langchain_core.tools import BaseTool
    from langgraph.checkpoint.base import BaseCheckpointSaver
    from langgraph.errors import GraphBubbleUp, GraphRecursionError
    from langgraph.pregel import Pregel
    from langgraph.types import Command, Interrupt, StateSnapshot

    from handoff_mq.integrations.graph_models import ModelCalls
    from handoff_mq.integrations.graph_saver import JournalSaver

__all__ = ["run", "tool"]

ToolT = TypeVar("ToolT", bound=BaseTool)

_run: ContextVar[Run | None] = ContextVar("handoff_mq_langgraph_run", default=None)
_recording: ContextVar[object] = ContextVar("handoff_mq_langgraph_tool", default=None)


async def run(
    graph: Pregel[Any, Any, Any, Any],
    input: Any,
    config: RunnableConfig | None = None,
    *,
    stream: bool = False,
    uses: Limit | Use | None = None,
    **options: Any,
) -> Any:
    """Like `graph.ainvoke`, with every node and task recorded, and each `interrupt()` a wait.

    What nodes write to their stream, and the tokens of models that stream, go to the handoff's
    events. `stream` has every model stream. Each call of a chat model `uses` the given limit.
    Outside a handler this is `graph.ainvoke`.
    """
    is_subgraph = bool(ensure_config(config).get("configurable", {}).get("checkpoint_ns"))
    if is_subgraph or (recorded := await Run.begin(graph.get_name(), input, uses=uses)) is None:
        return await graph.ainvoke(input, config, **options)
    outer, calls = _run.set(recorded), ModelCalls(recorded)
    try:
        config = merge_configs(config, {"callbacks": [calls]})
        with recorded.postponing(), recorded.resuming():
            return await _GraphRun(recorded, graph, config, stream, options).to_the_end(input)
    finally:
        calls.release_all()
        _run.reset(outer)


class _GraphRun:
    """Takes a graph from wherever the journal has it to its end."""

    def __init__(
        self,
        recorded: Run,
        graph: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        stream: bool,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(graph, Pregel):
            raise ConfigError(f"run takes a compiled graph, not a {type(graph).__name__}")
        for name, usual in (("stream_mode", "values"), ("version", "v1")):
            if options.pop(name, usual) != usual:
                raise ConfigError(f"in a handler, run returns the final state, so leave out {name}")
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            raise ConfigError(_NO_BREAKPOINTS)
        thread = merge_configs(graph.config, config).get("configurable", {}).get("thread_id")
        is_kept = isinstance(graph.checkpointer, BaseCheckpointSaver) and thread is not None
        self._theirs = cast(Any, graph.checkpointer if is_kept else None)
        self._thread: RunnableConfig = {
            "configurable": {"thread_id": thread or "run", "checkpoint_ns": ""}
        }
        self._run = recorded
        self._saver = JournalSaver(recorded, self._theirs)
        self._graph = graph.copy({"checkpointer": self._saver})
        self._config = merge_configs(
            config, self._thread, {"callbacks": [_Tokens(recorded, self._saver)]}
        )
        self._modes: Any = ["values", "custom", *["messages"] * stream]
        self._options = options

    async def to_the_end(self, input: Any) -> Any:
        """LangGraph gives each resumption the whole `recursion_limit`, so we record its error."""
        limit = merge_configs(self._graph.config, self._config).get("recursion_limit", "default")
        name = f"recursion-limit-{limit}"

        async def give_up() -> str:
            return f"the graph has reached its recursion_limit ({limit}); raise it, and replay"

        if any(entry.step == f"{self._run.name}/{name}" for entry in self._run.attempt.entries):
            raise GraphRecursionError(await self._run.step(name, give_up))
        try:
            return await self._through_interrupts(input)
        except GraphRecursionError:
            await self._run.step(name, give_up)
            raise

    async def _through_interrupts(self, input: Any) -> Any:
        inherited = await self._run.step("thread", self._inherit) if self._theirs else None
        latest = self._saver.get_tuple(self._thread)
        has_begun = latest is not None and latest.checkpoint["id"] != inherited
        state = await self._graph.aget_state(self._thread) if has_begun else None
        output = None
        if not (
            state and _only_waits(state)
        ):  # or its nodes would run up to their interrupts again
            output, state = await self._go_on(None if has_begun else input)
        while state.interrupts:
            answers = await asyncio.gather(*map(self._answer, state.interrupts))
            output, state = await self._go_on(Command(resume=dict(answers)))
        if state.next:
            raise ConfigError(_NO_BREAKPOINTS)
        if self._theirs:
            await self._run.step("thread", lambda: self._bequeath(inherited))
        return output

    async def _go_on(self, input: Any) -> tuple[Any, StateSnapshot]:
        output = None
        options: dict[str, Any] = self._options | {"durability": "sync", "subgraphs": True}
        items: Any = self._graph.astream(input, self._config, stream_mode=self._modes, **options)
        async for namespace, mode, value in items:
            if mode == "values" and not namespace:
                output = value
            elif mode == "custom":
                self._run.emit(value, self._run.name)
        return output, await self._graph.aget_state(self._thread)

    async def _answer(self, interrupt: Interrupt[Any]) -> tuple[str, Any]:
        name = f"interrupt-{interrupt.id[:12]}"
        return interrupt.id, await self._run.wait(name, None, interrupt.value)

    async def _inherit(self) -> str | None:
        """Starts from the last checkpoint of the application's own thread, and returns its id."""
        if (last := await self._theirs.aget_tuple(self._thread)) is None:
            return None
        await self._saver.aput(self._thread, last.checkpoint, last.metadata, {})
        return str(last.checkpoint["id"])

    async def _bequeath(self, inherited: str | None) -> None:
        """Leaves the final state in that thread, for its next run."""
        last = self._saver.get_tuple(self._thread)
        assert last is not None
        parent = merge_configs(self._thread, {"configurable": {"checkpoint_id": inherited}})
        versions = last.checkpoint["channel_versions"]
        await self._theirs.aput(parent, last.checkpoint, last.metadata, versions)


_NO_BREAKPOINTS = "the graph stops at a breakpoint, which no signal can end; use interrupt()"


def _only_waits(state: StateSnapshot) -> bool:
    open_tasks = [task for task in state.tasks if task.name in state.next]
    return bool(state.interrupts) and all(task.interrupts for task in open_tasks)


class _Tokens(BaseCallbackHandler):
    """Emits a model's text under the name of its task, and retracts it if the task runs again."""

    run_inline = raise_error = True

    def __init__(self, recorded: Run, saver: JournalSaver) -> None:
        self._run = recorded
        self._saver = saver
        self._steps: dict[UUID, str] = {}

    def _step(self, metadata: dict[str, Any] | None) -> str:
        return self._saver.task_name((metadata or {}).get("langgraph_checkpoint_ns", ""))

    def on_chain_start(self, *_: Any, tags: list[str] | None = None, **details: Any) -> None:
        emitter = self._run.attempt.progress.emitter
        if emitter and any(tag.startswith("graph:step:") for tag in tags or ()):
            emitter.retract(self._step(details.get("metadata")))

    def on_chat_model_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        if "nostream" not in (details.get("tags") or ()):
            self._steps[run_id] = self._step(details.get("metadata"))

    def on_llm_new_token(self, *_: Any, run_id: UUID, chunk: Any = None, **details: Any) -> None:
        if run_id in self._steps and chunk is not None and (text := str(chunk.text)):
            self._run.emit(text, self._steps[run_id])


def tool(wrapped: ToolT, *, repeat: bool = True) -> ToolT:
    """A copy of a LangChain tool whose every call is a step of its own.

    Use it for `repeat=False`, and in a node that makes several calls, such as a `ToolNode`.
    """
    base: Any = type(wrapped)

    async def ainvoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        def call() -> Awaitable[Any]:
            return base.ainvoke(self, input, config, **options)  # type: ignore[no-any-return]

        return await (_record(self, input, config, call, repeat) if _run.get() else call())

    def invoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        if _run.get() is None or _recording.get() is self:
            return base.invoke(self, input, config, **options)
        return bridge.on_own_loop(lambda: ainvoke(self, input, config, **options))

    members = {"ainvoke": ainvoke, "invoke": invoke, "__module__": base.__module__}
    copy = wrapped.model_copy()
    copy.__class__ = type(base.__name__, (base,), members)
    return copy


async def _record(
    called: BaseTool, input: Any, config: Any, call: Callable[[], Awaitable[Any]], repeat: bool
) -> Any:
    """An `interrupt()` is no outcome, so the call after it is the next step of the same name."""
    recorded, pauses = _run.get(), []
    assert recorded is not None
    task = ensure_config(config).get("configurable", {}).get("checkpoint_ns", "")
    call_id = (
        input.get("id") if isinstance(input, dict) and input.get("type") == "tool_call" else ""
    )

    async def until_a_pause() -> list[Any]:
        outer = _recording.set(called)
        try:
            return [await call()]
        except GraphBubbleUp as pause:
            pauses.append(pause)
            return []
        finally:
            _recording.reset(outer)

    name = f"task-{task[-12:]}/{called.name}-{call_id}".removesuffix("-")
    while not (found := await recorded.step(name, until_a_pause, repeat=repeat)):
        if pauses:
            raise pauses[0]
    return found[0]
