"""Follows a run's nodes through LangChain's callbacks, and tells code which node it is in."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from handoff_mq.context.attempt import current_attempt
from handoff_mq.errors import HandoffError
from handoff_mq.integrations.langgraph.log import task_name
from handoff_mq.integrations.langgraph.models import InlineHandler, spent_on
from handoff_mq.integrations.langgraph.nodes import Node, Nodes, current_call, is_pause
from handoff_mq.steps.steps import names_used

following: ContextVar[Nodes | None] = ContextVar("handoff_mq_graph_nodes", default=None)
_last_started: ContextVar[Node | None] = ContextVar("handoff_mq_graph_node", default=None)


def current_node() -> Node | None:
    nodes, config = following.get(), var_child_runnable_config.get() or {}
    if nodes is None or nodes.run.attempt is not current_attempt.get():
        return None
    if node := nodes.tries.get(config.get("metadata", {}).get("langgraph_checkpoint_ns", "")):
        return node
    # Work in a plain pool lacks the node's metadata, and so does a chain that is given its own.
    lineage = last.lineage() if (last := _last_started.get()) else ()
    return next((n for n in lineage if nodes.tries.get(n.namespace) is n and not n.has_ended), None)


class NodeCallbacks(InlineHandler):
    """Hears of each node's start and end, in the node's own context."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._open: dict[UUID, tuple[str, int]] = {}

    def on_chain_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        about = details.get("metadata") or {}
        namespace = about.get("langgraph_checkpoint_ns", "")
        if not namespace or details.get("name") != about.get("langgraph_node"):
            return
        if (last := self._nodes.tries.get(namespace)) and not last.has_ended:
            return
        self._open[run_id], outer = (namespace, about["langgraph_step"]), current_node()
        if outer and not self._is_kept(namespace, outer, details.get("tags") or []):
            self._nodes.tries[namespace] = outer
            return
        if last:
            last.forget()
            self._nodes.run.attempt.steps.free(last.names)
        self._nodes.context.take_back(task_name(namespace))
        node = self._nodes.tries[namespace] = Node(self._nodes, namespace, outer)
        _last_started.set(node)
        names_used.set([one.names for one in node.lineage()])
        self._nodes.context.start(node.context)
        self._nodes.run.retract(node.stream)
        node.name_sends()

    def _is_kept(self, namespace: str, outer: "Node", tags: list[str]) -> bool:
        """Whether a node inside `outer` has checkpoints, and so is followed on its own.

        With no checkpointer it gets a new id each time, so it counts as part of `outer`.
        """
        graph = namespace.rpartition("|")[0]
        if any(tag.startswith("graph:step:") for tag in tags):
            return bool(graph) and graph in self._nodes.thread.namespaces
        return graph == outer.namespace

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        namespace, step = self._open.pop(run_id, ("", 0))
        if (node := self._nodes.tries.pop(namespace, None)) and node.namespace == namespace:
            self._nodes.thread.log.save_sends()
            node.go_on()
            others = set(self._nodes.tries.copy().values()) - {node}
            self._nodes.context.save(node.context, (n.context for n in others if not n.has_ended))
            if "|" not in namespace:
                self._nodes.thread.counts.save(namespace.rpartition(":")[2], step, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        namespace = self._open.pop(run_id, ("", 0))[0]
        if (node := self._nodes.tries.get(namespace)) and node.namespace == namespace:
            node.has_ended = True
            if isinstance(error, Exception) and not isinstance(error, HandoffError):
                with suppress(HandoffError):
                    self._nodes.context.unshare(node.context)
            if isinstance(error, Exception) and not is_pause(error):
                node.error = error
                if node.outer:
                    node.outer.inner_errors.append(error)

    def on_llm_new_token(self, *_: Any, chunk: Any = None, **details: Any) -> None:
        is_shown = chunk is not None and "nostream" not in (details.get("tags") or ())
        if is_shown and (text := str(chunk.text)):
            self.say(text)

    def on_llm_end(self, response: Any, **_: Any) -> None:
        for one in call.lineage() if (call := current_call.get()) else ():
            one.spent += spent_on(response)

    def say(self, value: Any) -> None:
        if node := current_node():
            node.say(value)
        else:
            self._nodes.run.emit(value, self._nodes.run.name)
