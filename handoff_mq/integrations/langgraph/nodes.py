"""Follows each try at a node or `@task`: what it calls, what it emits, and how it ends."""

import itertools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from pydantic import ValidationError

from handoff_mq.context.attempt import current_attempt
from handoff_mq.errors import HandoffError
from handoff_mq.integrations.langgraph.context import RunContext
from handoff_mq.integrations.langgraph.jobs import is_abandoned
from handoff_mq.integrations.langgraph.log import task_name
from handoff_mq.integrations.langgraph.models import ModelCalls, Usage, spent_on
from handoff_mq.integrations.langgraph.notes import Call, current_call, is_pause, requests_of
from handoff_mq.integrations.langgraph.thread import Thread
from handoff_mq.integrations.runs import Run
from handoff_mq.steps.causes import causes
from handoff_mq.steps.steps import names_used

following: ContextVar["Nodes | None"] = ContextVar("handoff_mq_graph_nodes", default=None)
_last_started: ContextVar["Node | None"] = ContextVar("handoff_mq_graph_node", default=None)


def current_node() -> "Node | None":
    nodes, config = following.get(), var_child_runnable_config.get() or {}
    if nodes is None or nodes.run.attempt is not current_attempt.get():
        return None
    if node := nodes.tries.get(config.get("metadata", {}).get("langgraph_checkpoint_ns", "")):
        return node
    # A job of a plain pool has no metadata of the node's, nor has a chain that is given its own.
    lineage = last.lineage() if (last := _last_started.get()) else ()
    return next((n for n in lineage if nodes.tries.get(n.namespace) is n and not n.has_ended), None)


class Nodes(BaseCallbackHandler):
    """Hears of each node's start and end, in the node's own context."""

    run_inline = raise_error = True

    def __init__(
        self, run: Run, thread: Thread, context: Any, models: ModelCalls, usage: Usage
    ) -> None:
        self.run = run
        self.models = models
        self.usage = usage
        self.thread = thread
        self.context = RunContext(context, thread, run.attempt.digester)
        self.tries: dict[str, Node] = {}
        """By namespace, the last try at each node that has not finished."""
        self.under_way: dict[tuple[str, str], Future[None]] = {}
        """The calls that are being made. One may outlast its try, when its neighbour fails."""
        self.tools_at_work: set[Call] = set()
        self._open: dict[UUID, tuple[str, int]] = {}

    def on_chain_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        about = details.get("metadata") or {}
        namespace = about.get("langgraph_checkpoint_ns", "")
        if not namespace or details.get("name") != about.get("langgraph_node"):
            return
        if (last := self.tries.get(namespace)) and not last.has_ended:
            return
        self._open[run_id], outer = (namespace, about["langgraph_step"]), current_node()
        if outer and not self._is_kept(namespace, outer, details.get("tags") or []):
            self.tries[namespace] = outer
            return
        if last:
            last.forget()
            self.run.attempt.steps.free(last.names)
        self.context.take_back(task_name(namespace))
        node = self.tries[namespace] = Node(self, namespace, outer)
        _last_started.set(node)
        names_used.set([one.names for one in node.lineage()])
        self.context.start(node)
        node.retract(node.stream)
        node.name_place()

    def _is_kept(self, namespace: str, outer: "Node", tags: list[str]) -> bool:
        """With no checkpointer, a node has a new id each time, so it counts as part of `outer`."""
        graph = namespace.rpartition("|")[0]
        if any(tag.startswith("graph:step:") for tag in tags):
            return bool(graph) and graph in self.thread.namespaces
        return graph == outer.namespace

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        namespace, step = self._open.pop(run_id, ("", 0))
        if (node := self.tries.pop(namespace, None)) and node.namespace == namespace:
            self.thread.log.save_sends((self.thread.id, ""))
            node.go_on()
            self.context.note(node)
            if "|" not in namespace:
                self.thread.counts.note(namespace.rpartition(":")[2], step, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        namespace = self._open.pop(run_id, ("", 0))[0]
        if (node := self.tries.get(namespace)) and node.namespace == namespace:
            node.has_ended = True
            if isinstance(error, Exception) and not isinstance(error, HandoffError):
                with suppress(HandoffError):
                    self.context.settle(node)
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
            self.run.emit(value, self.run.name)


class _Said(NamedTuple):
    """An event, and the call that it has come from."""

    stream: str
    call: "Call | None"
    value: Any


class _Names(list[str]):
    """Tells a node when it comes to a step or a wait."""

    def __init__(self, on_name: Callable[[], None]) -> None:
        self._on_name = on_name

    def append(self, name: str) -> None:
        self._on_name()
        super().append(name)


class Node:
    """One try at a node or a `@task`."""

    def __init__(self, nodes: Nodes, namespace: str, outer: "Node | None") -> None:
        self.nodes = nodes
        self.namespace = namespace
        self.outer = outer
        self.name = task_name(namespace)
        self.label = namespace.rpartition("|")[2].partition(":")[0]
        self.stream = nodes.thread.log.step_name(self.name)
        self.step = nodes.run.attempt.steps.current()
        self.context_before = self.context_seen = nodes.context.digests()
        self.context_changed: set[str] = set()
        """The members that it has changed before one of its subgraphs or tasks began."""
        self.requests = requests_of(self)
        self.names: list[str] = _Names(self.go_on)
        """Of the steps and waits that it has come to."""
        self.counts: Counter[str] = Counter()
        self.calls: list[Call] = []
        """Those that have ended, in that order."""
        self.clock = itertools.count(1)
        self.left: dict[Call, int] = {}
        """The calls that it has cancelled or stopped reading, and when, until it goes on."""
        self.results: dict[str, Any] = {}
        """Of its `repeat=False` tool calls."""
        self.said: list[_Said] = []
        self.has_ended = False
        self.error: Exception | None = None
        self.inner_errors: list[Exception] = []
        """Of its subgraphs and tasks."""
        self.answers: list[Any] | None = None
        """LangGraph's list of the answers to its interrupts, once it has made a call."""
        self.writes: Any = []
        """Likewise, of what it has written to the state before returning."""
        self.writers: dict[int, Call] = {}
        """The call that has noted each of those."""

    def lineage(self) -> list["Node"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    def current_call(self) -> "Call | None":
        return call if (call := current_call.get()) and call.node.name == self.name else None

    def go_on(self, at: float = float("inf")) -> None:
        """Its own code has come to something new `at` that time, so what it had left stays left."""
        if not (self.has_ended or self.current_call() or is_abandoned()):
            for call, left_at in self.left.copy().items():
                if left_at < at and self.left.pop(call, 0):
                    call.record_as_left()

    def name_place(self, call: str = "") -> None:
        """A staged send with no key is known by the last record that its code has heard of. The
        space sorts first, so that the name does not pass to the code that awaits this."""
        branch = self.nodes.run.attempt.steps.trunk.here()
        branch.heard = branch.heard._replace(name=f" {self.name}/{call}")

    def say(self, value: Any) -> None:
        step = self.nodes.run.attempt.steps.current()
        stream = step.call.name if step and step is not self.step else self.stream
        self.said.append(_Said(stream, self.current_call(), value))
        self.nodes.thread.speakers.add(self.name)
        self.nodes.run.emit(value, stream)

    def retract(self, stream: str) -> None:
        if emitter := self.nodes.run.attempt.progress.emitter:
            emitter.retract(stream)

    def unsay(self, call: "Call") -> None:
        """A stream can only be retracted whole, so what the other calls said is said again."""
        streams = {said.stream for said in self.said if said.call is call}
        self.said = [said for said in self.said if said.call is not call]
        for stream in streams:
            self.retract(stream)
        for said in self.said:
            if said.stream in streams:
                self.nodes.run.emit(said.value, said.stream)

    def note(self, key: str, data: bytes) -> Future[None]:
        thread = self.nodes.thread
        return thread.log.note(self.name, key, data, (thread.id, self.namespace.rpartition("|")[0]))

    def forget(self) -> None:
        """After a failure, drops the notes of what the next try should ask for again.

        If a call has failed, that is its error. If the node's own code has, it may have found a
        reply malformed. So that is every call since the node last acted on one.
        """
        if self.error is None:
            return
        behind = set(map(id, causes(self.error)))
        blamed = [call for call in self.calls if id(call.error) in behind]
        is_own = behind.isdisjoint(map(id, self.inner_errors)) and all(
            isinstance(call.error, ValidationError) for call in blamed
        )
        forgotten = {c.key for c in self.calls if c.error and c.stem in {b.stem for b in blamed}}
        for call in reversed(self.calls):
            is_acted_on = call.has_id or call.names_before < len(self.names)
            if not (call.error or call.is_left) and (is_acted_on or not is_own):
                break
            forgotten.add(call.key)
        later = itertools.dropwhile(lambda call: call.key not in forgotten, self.calls)
        forgotten |= {call.key for call in later if call.is_left}  # an error may have cancelled it
        for key in forgotten & self.nodes.thread.log.notes(self.name).keys():
            self.note(key, b"")
