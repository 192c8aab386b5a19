"""Makes a LangGraph graph, or a LangChain agent, durable: `await run(graph, input)`."""

from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.runs import Run
from handoff_mq.integrations.thread_pools import attempt_here
from handoff_mq.limits.limit import Limit, Use
from handoff_mq.records.durations import Duration, to_ms

with needing("langgraph"):
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.runnables.config import merge_configs
    from langgraph.pregel import Pregel

    from handoff_mq.integrations.langgraph.calls import intercept
    from handoff_mq.integrations.langgraph.running import NO_BREAKPOINTS, GraphRun
    from handoff_mq.integrations.langgraph.tools import tool
    from handoff_mq.integrations.langgraph.values import without_ids

__all__ = ["run", "tool"]


async def run(
    graph: Pregel[Any, Any, Any, Any],
    input: Any,
    config: RunnableConfig | None = None,
    *,
    stream: bool = False,
    uses: Limit | Use | None = None,
    approval_timeout: Duration | None = None,
    **options: Any,
) -> Any:
    """Like `graph.ainvoke`, with every node, task, model call and tool call recorded.

    Each `interrupt()` is a wait, which raises `TimeoutError` here after `approval_timeout`. What
    nodes write to their stream, and the tokens of models that stream, go to the handoff's events.
    `stream` has every model stream. Each call of a chat model `uses` the given limit.
    Outside a handler this is `graph.ainvoke`.
    """
    if approval_timeout is not None:
        to_ms(approval_timeout, "approval_timeout")
    is_subgraph = bool(ensure_config(config).get("configurable", {}).get("checkpoint_ns"))
    if is_subgraph or attempt_here() is None:
        return await graph.ainvoke(input, config, **options)
    _refuse_what_cannot_be_recorded(graph, options)
    intercept()
    thread_id = merge_configs(graph.config, config).get("configurable", {}).get("thread_id")
    inputs = without_ids(input), *([] if thread_id is None else [str(thread_id)])
    recorded = await Run.begin(
        graph.get_name(), *inputs, uses=uses, approval_timeout=approval_timeout
    )
    assert recorded is not None
    return await GraphRun(recorded, graph, thread_id, config, stream, options).outcome(input)


def _refuse_what_cannot_be_recorded(graph: object, options: dict[str, Any]) -> None:
    if not isinstance(graph, Pregel):
        raise ConfigError(f"run takes a compiled graph, not a {type(graph).__name__}")
    for name, usual in (("stream_mode", "values"), ("version", "v1")):
        if options.pop(name, usual) != usual:
            raise ConfigError(f"in a handler, run returns the final state, so leave out {name}")
    if graph.checkpointer and options.get("durability") == "exit":
        raise ConfigError("in a handler, the thread gets every checkpoint, so leave out durability")
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    for name in ("interrupt_before", "interrupt_after"):
        if options.get(name) or any(getattr(one, f"{name}_nodes", ()) for one in graphs):
            raise ConfigError(NO_BREAKPOINTS)
