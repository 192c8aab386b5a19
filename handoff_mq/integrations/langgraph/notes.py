"""Records the model and tool calls that a node makes.

A checkpointer has only what a whole node has returned. So each call is a note in the run's log,
which answers that call when the node starts again. A note is not a step: a handler can be suspended
inside the call, and the checkpoint that repeats its value takes no more room.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import cbor2
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph._internal._constants import (
    CONFIG_KEY_READ,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    RESUME,
)
from langgraph.errors import GraphBubbleUp, is_invalid_resume

from handoff_mq.errors import HandoffError
from handoff_mq.integrations.langgraph.context import Watched
from handoff_mq.integrations.langgraph.requests import Likeness, Requests
from handoff_mq.records import cbor
from handoff_mq.state.exceptions import restore_exception, store_exception

if TYPE_CHECKING:
    from handoff_mq.integrations.langgraph.nodes import Node

_COUNTERS = ("interrupt_counter", "subgraph_counter", "call_counter")
"""LangGraph knows a node's interrupts, subgraphs and tasks by the numbers that these give."""

current_call: ContextVar["Call | None"] = ContextVar("handoff_mq_graph_call", default=None)


def is_pause(error: BaseException) -> bool:
    """Whether it stops a node without being its outcome."""
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


class _Note(NamedTuple):
    """The record of a call. The order is stored."""

    outcome: list[Any]
    """What it has emitted, what it has written to the state, and its value."""
    error: Any
    context: dict[str, Any]
    numbers: dict[str, list[int]]
    answers: list[Any] | None
    """If it has interrupted, the node's answers so far, which LangGraph stores only later."""
    arguments: dict[str, Any]
    """What a tool has changed in them."""
    spent: list[Any]
    is_left: bool
    likeness: list[Any]


def requests_of(node: "Node") -> Requests:
    log = node.nodes.thread.log
    notes = {key: _Note(*cbor.loads(note)) for key, note in log.notes(node.name).items()}
    spare = {key for key, note in notes.items() if note.error or note.is_left}
    return Requests(node, {key: Likeness(*note.likeness) for key, note in notes.items()}, spare)


class Call:
    """One call of a model or a tool. It is known by its request, and by how often that has come."""

    def __init__(
        self,
        node: "Node",
        *request: Any,
        label: str = "a tool",
        kind: object = None,
        shape: object = None,
        has_id: bool = False,
    ) -> None:
        """`graph_requests.py` says what its `kind` and `shape` are for."""
        attempt = node.nodes.run.attempt
        attempt.lease.require_open()  # or it would be paid for in vain
        attempt.progress.require_not_doomed()
        self.node = node
        self.has_id = has_id
        """It is a tool call that a model has asked for."""
        self.outer = node.current_call()
        self.step = attempt.steps.current()
        self.is_recorded: bool = self.step is (self.outer or node).step and (
            self.outer is None or self.outer.is_recorded
        )
        """Inside a step, that step's record has it."""
        self.label = label

        def digest(*parts: Any) -> str:
            return attempt.digester.digest([self.outer and self.outer.key, *parts]).hex()

        self.stem: str = digest(*request)
        self.kind = digest(kind)[:8] if kind and self.is_recorded else ""
        self.shape = digest(shape) if shape else ""
        self.is_tool = self.has_twin = self.has_ended = False
        node.counts[self.stem] += self.is_recorded
        self.key: str = f"{self.stem}#{node.counts[self.stem]}"
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.error: BaseException | None = None
        self.names_before = 0
        self._began = next(node.clock)
        self.config: Any = {}
        """Has the callbacks that it was given."""
        self.chunks: list[Any] | None = None
        """Of a stream, what it has given so far. They are its value, even if it fails."""
        self.is_left = False
        """The node has cancelled it or has stopped reading it, and has then gone on."""
        self.spent: list[Any] = []
        """The usage of each reply in it."""
        self.watch({})
        if self.kind:
            node.requests.admit(self)
        node.nodes.context.check(node)
        node.name_place(self.key)
        _keep_numbers(node)
        self._context_before = node.nodes.context.digests()
        self._writes_before = len(node.writes)

    def watch(self, arguments: Any) -> None:
        nodes, what = self.node.nodes, f"{self.label}'s argument"
        self._arguments = Watched(arguments, what, nodes.thread, nodes.run.attempt.digester)
        self._arguments_before = self._arguments.digests()

    def pauses(self) -> Iterator[float]:
        """Sleep for each before it is made."""
        return self.node.requests.pauses(self) if self.kind else iter(())

    def lineage(self) -> list["Call"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = current_call.set(self)
        try:
            yield
        finally:
            current_call.reset(outer)

    def recall(self, *, is_silent: bool = False) -> list[Any]:
        """Its value in a list, if it has a note. Raises a noted error, unless it is a stream."""
        thread = self.node.nodes.thread
        if not (self.is_recorded and (note := thread.log.notes(self.node.name).get(self.key))):
            return []
        packed, error, changes, _, _, arguments, spent, self.is_left, _ = _Note(*cbor.loads(note))
        self.node.nodes.context.recall(self, changes)
        self._arguments.apply(arguments)
        self.node.nodes.usage.recall(spent, ensure_config(self.config))
        for outer in self.lineage():
            outer.spent += spent
        said, writes, value = thread.values.unpack(packed)
        self.node.writes.extend(writes)
        self._own_writes()
        with self.entered():
            for one in () if is_silent else said:
                self.node.say(one)
        versions = self.node.nodes.run.attempt.route.state.versions
        self._end(restore_exception(error, versions) if error else None)
        if self.error and self.chunks is None:
            raise self.error
        return [value]

    def leave(self, at: int) -> None:
        """As with a step, that stands once the node has gone on with something after `at`."""
        self.node.left[self] = at

    def record(self, value: Any = None, error: Exception | None = None) -> Future[None] | None:
        if self.is_left or (error and is_pause(error)):  # a thread goes on after it is left
            return None
        if not self.outer:
            self.node.go_on(self._began)
        return self._write(value, error)

    def record_as_left(self) -> None:
        self.is_left = True
        self._write(None, None)

    def _write(self, value: Any, error: Exception | None) -> Future[None] | None:
        self._end(error)
        is_a_steps = isinstance(error, HandoffError) or self.step is not self.node.step
        if not self.is_recorded or (error and is_a_steps):
            return None
        nodes, pack = self.node.nodes, self.node.nodes.thread.values.pack
        said = [one.value for one in self.node.said if one.call and self in one.call.lineage()]
        outcome = [said, self._own_writes(), value if self.chunks is None else self.chunks]
        has_asked = "interrupt_counter" in self.numbers
        route = nodes.run.attempt.route
        note = _Note(
            pack(outcome, f"what {self.label} has returned"),
            error and store_exception(error, route.state.versions, route.name),
            nodes.context.changes(self._context_before),
            dict(self.numbers),
            pack(self.node.answers, "an answer") if has_asked else None,
            self._arguments.changes(self._arguments_before),
            self.spent,
            self.is_left,
            list(self.node.requests.likeness(self)),
        )
        if not error:
            nodes.thread.log.save_sends((nodes.thread.id, ""))
        return self.node.note(self.key, cbor2.dumps(note))

    def _own_writes(self) -> list[Any]:
        """Such as a deep agent's files. Of calls side by side, the first to end takes them."""
        since = list(enumerate(list(self.node.writes)))[self._writes_before :]
        own = [
            (at, w) for at, w in since if self in self.node.writers.setdefault(at, self).lineage()
        ]
        return [write for _, write in own if write[0] != RESUME]

    def _end(self, error: BaseException | None) -> None:
        self.error, self.names_before = error, len(self.node.names)
        if self.is_recorded:
            self.node.calls.append(self)
        if not (error or self.is_left):
            self.node.requests.has_value(self)
        self.has_ended = True


def _keep_numbers(node: "Node") -> None:
    """A call that is not made again keeps its numbers, or the next would get its approval."""
    given = (var_child_runnable_config.get() or {}).get("configurable", {})
    is_own = given.get("checkpoint_ns") == node.namespace
    if node.answers is not None or not (is_own and (pad := given.get(CONFIG_KEY_SCRATCHPAD))):
        return
    node.answers, thread = pad.resume, node.nodes.thread
    node.writes = given[CONFIG_KEY_READ].args[-1].writes
    notes = [_Note(*cbor.loads(note)) for note in thread.log.notes(node.name).values()]
    for name in _COUNTERS:
        kept = {number for note in notes for number in note.numbers.get(name, ())}
        object.__setattr__(pad, name, _counter(node, name, getattr(pad, name), kept))
    for answers in filter(None, (note.answers for note in notes)):
        pad.resume.extend(thread.values.unpack(answers)[len(pad.resume) :])
        given[CONFIG_KEY_SEND]([(RESUME, pad.resume)])  # as its `interrupt()` would have


def _counter(
    node: "Node", name: str, count: Callable[[], int], kept: set[int]
) -> Callable[[], int]:
    def next_number() -> int:
        node.go_on()
        while (number := count()) in kept:
            pass
        for call in one.lineage() if (one := node.current_call()) else ():
            call.numbers[name].append(number)
        return number

    return next_number
