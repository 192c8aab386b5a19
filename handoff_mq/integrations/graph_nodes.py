"""Follows each try at a node or `@task`, and records the model and tool calls that it makes.

A checkpointer has only what a whole node has returned. So each call is a note in the run's log,
which answers that call when the node starts again. A note is not a step: a handler can be suspended
inside the call, and the checkpoint that repeats its value takes no more room.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

import cbor2
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, RESUME
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from pydantic import ValidationError

from handoff_mq.errors import HandoffError
from handoff_mq.execution.attempt import current_attempt
from handoff_mq.execution.causes import causes
from handoff_mq.integrations.graph_log import task_name
from handoff_mq.integrations.graph_thread import Thread
from handoff_mq.integrations.graph_values import pack, unpack
from handoff_mq.integrations.runs import Run
from handoff_mq.model import cbor
from handoff_mq.state.exceptions import restore_exception, store_exception

log = logging.getLogger("handoff_mq")

_COUNTERS = ("interrupt_counter", "subgraph_counter", "call_counter")
"""LangGraph knows a node's interrupts, subgraphs and tasks by the numbers that these give."""

following: ContextVar["Nodes | None"] = ContextVar("handoff_mq_graph_nodes", default=None)
_call: ContextVar["Call | None"] = ContextVar("handoff_mq_graph_call", default=None)
names_used: ContextVar[list[list[str]]] = ContextVar("handoff_mq_names_used")


class _Used(set[str]):
    """An attempt's step names. It tells each node which of them are its own."""

    def add(self, name: str) -> None:
        super().add(name)
        for names in names_used.get(()):
            names.append(name)


def is_pause(error: BaseException) -> bool:
    """Whether it stops a node without being its outcome."""
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def current_node() -> "Node | None":
    nodes, config = following.get(), var_child_runnable_config.get() or {}
    if nodes is None or nodes.run.attempt is not current_attempt.get():
        return None
    return nodes.tries.get(config.get("metadata", {}).get("langgraph_checkpoint_ns", ""))


class Nodes(BaseCallbackHandler):
    """Hears of each node's start and end, in the node's own context."""

    run_inline = raise_error = True

    def __init__(self, run: Run, thread: Thread) -> None:
        self.run = run
        run.attempt.steps._used = _Used(run.attempt.steps._used)
        self.thread = thread
        self.tries: dict[str, Node] = {}
        """By namespace, the last try at each node that has not finished."""
        self.under_way: dict[tuple[str, str], Future[None]] = {}
        """The calls that are being made. One may outlast its try, when its neighbour fails."""
        self._open: dict[UUID, str] = {}

    def on_chain_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        about = details.get("metadata") or {}
        namespace = about.get("langgraph_checkpoint_ns", "")
        if not namespace or details.get("name") != about.get("langgraph_node"):
            return
        if (last := self.tries.get(namespace)) and not last.has_ended:
            return
        self._open[run_id], outer = namespace, current_node()
        if outer and not self._is_kept(namespace, outer, details.get("tags") or []):
            self.tries[namespace] = outer
            return
        if last:
            self.run.attempt.steps._used.difference_update(last.names)
        node = self.tries[namespace] = Node(self, namespace, outer)
        names_used.set([one.names for one in node.lineage()])
        node.retract(node.stream)

    def _is_kept(self, namespace: str, outer: "Node", tags: list[str]) -> bool:
        """With no checkpointer, a node has a new id each time, so it counts as part of `outer`."""
        graph = namespace.rpartition("|")[0]
        if any(tag.startswith("graph:step:") for tag in tags):
            return bool(graph) and graph in self.thread.namespaces
        return graph == outer.namespace

    def on_chain_end(self, *_: Any, run_id: UUID, **details: Any) -> None:
        if namespace := self._open.pop(run_id, None):
            self.tries.pop(namespace, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        namespace = self._open.pop(run_id, "")
        if (node := self.tries.get(namespace)) and node.namespace == namespace:
            node.has_ended = True
            if isinstance(error, Exception) and not is_pause(error):
                node.failed(error)

    def on_llm_new_token(self, *_: Any, chunk: Any = None, **details: Any) -> None:
        is_shown = chunk is not None and "nostream" not in (details.get("tags") or ())
        if is_shown and (text := str(chunk.text)):
            self.say(text)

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


class Node:
    """One try at a node or a `@task`."""

    def __init__(self, nodes: Nodes, namespace: str, outer: "Node | None") -> None:
        self.nodes = nodes
        self.namespace = namespace
        self.outer = outer
        self.name = task_name(namespace)
        self.stream = nodes.thread.log.step_name(self.name)
        self.step = nodes.run.attempt.steps.current()
        self.names: list[str] = []
        """Of the steps and waits that it has come to."""
        self.counts: Counter[str] = Counter()
        self.calls: list[Call] = []
        """Those that have ended, in that order."""
        self.results: dict[str, Any] = {}
        """Of its `repeat=False` tool calls."""
        self.said: list[_Said] = []
        self.has_ended = False
        self._inner_errors: list[BaseException] = []
        self._is_counting = False

    def lineage(self) -> list["Node"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    def current_call(self) -> "Call | None":
        return call if (call := _call.get()) and call.node.name == self.name else None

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

    def failed(self, error: Exception) -> None:
        """Forgets what the next try should ask for again.

        If a call has failed, that is its error. If the node's own code has, it may have found a
        reply malformed. So that is every call since the node last acted on one.
        """
        behind = set(map(id, causes(error)))
        blamed = [call for call in self.calls if id(call.error) in behind]
        is_own = behind.isdisjoint(map(id, self._inner_errors)) and all(
            isinstance(call.error, ValidationError) for call in blamed
        )
        forgotten = {c.key for c in self.calls if c.error and c.stem in {b.stem for b in blamed}}
        for call in reversed(self.calls):
            is_acted_on = call.has_id or call.names_before < len(self.names)
            if not call.error and (is_acted_on or not is_own):
                break
            forgotten.add(call.key)
        if self.outer:
            self.outer._inner_errors.append(error)
        with suppress(HandoffError):  # the attempt is over
            for key in forgotten & self.nodes.thread.log.notes(self.name).keys():
                self.note(key, b"")

    def keep_numbers(self) -> None:
        """A call that is not made again keeps its numbers, or the next would get its approval."""
        given = (var_child_runnable_config.get() or {}).get("configurable", {})
        is_own = given.get("checkpoint_ns") == self.namespace
        if self._is_counting or not (is_own and (pad := given.get(CONFIG_KEY_SCRATCHPAD))):
            return
        self._is_counting = True
        taken = [cbor.loads(note)[0] for note in self.nodes.thread.log.notes(self.name).values()]
        for name in _COUNTERS:
            kept = {number for one in taken for number in one.get(name, ())}
            object.__setattr__(pad, name, self._counter(name, getattr(pad, name), kept))
            if kept and name == "interrupt_counter" and pad.resume:
                given[CONFIG_KEY_SEND]([(RESUME, pad.resume)])  # as its `interrupt()` would have

    def _counter(self, name: str, count: Callable[[], int], kept: set[int]) -> Callable[[], int]:
        def next_number() -> int:
            while (number := count()) in kept:
                pass
            for call in one.lineage() if (one := self.current_call()) else ():
                call.numbers[name].append(number)
            return number

        return next_number


class Call:
    """One call of a model or a tool. It is known by its request, and by how often that has come."""

    def __init__(self, node: Node, *request: Any, has_id: bool = False) -> None:
        attempt = node.nodes.run.attempt
        attempt.lease.require_open()  # or it would be paid for, and not recorded
        self.node = node
        self.has_id = has_id
        """It is a tool call that a model has asked for."""
        self.outer = node.current_call()
        self.step = attempt.steps.current()
        self.is_recorded: bool = self.step is (self.outer or node).step and (
            self.outer is None or self.outer.is_recorded
        )
        """Inside a step, that step's record has it."""
        self.stem: str = attempt.digester.digest([self.outer and self.outer.key, *request]).hex()
        node.counts[self.stem] += self.is_recorded
        self.key: str = f"{self.stem}#{node.counts[self.stem]}"
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.error: BaseException | None = None
        self.names_before = 0
        node.keep_numbers()

    def lineage(self) -> list["Call"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = _call.set(self)
        try:
            yield
        finally:
            _call.reset(outer)

    def recall(self) -> list[Any]:
        """Its value in a list, if it has a note. Raises a noted error."""
        thread = self.node.nodes.thread
        if not (self.is_recorded and (note := thread.log.notes(self.node.name).get(self.key))):
            return []
        _, error, packed = cbor.loads(note)
        said, value = unpack(thread.serde, packed)
        with self.entered():
            for one in said:
                self.node.say(one)
        self._end(restore_exception(error) if error else None)
        if self.error:
            raise self.error
        return [value]

    def record(self, value: Any = None, error: Exception | None = None) -> Future[None] | None:
        if error and is_pause(error):
            return None
        self._end(error)
        is_a_steps = isinstance(error, HandoffError) or self.step is not self.node.step
        if not self.is_recorded or (error and is_a_steps):
            return None
        said = [one.value for one in self.node.said if one.call and self in one.call.lineage()]
        try:
            packed = pack(self.node.nodes.thread.serde, [said, value])
        except TypeError as problem:
            why = f"{self.node.namespace}: LangGraph cannot store what a call has returned"
            log.warning("%s, so it is made again if the node is cut off: %s", why, problem)
            return None
        stored = error and store_exception(error)
        return self.node.note(self.key, cbor2.dumps([dict(self.numbers), stored, packed]))

    def _end(self, error: BaseException | None) -> None:
        self.error, self.names_before = error, len(self.node.names)
        if self.is_recorded:
            self.node.calls.append(self)
