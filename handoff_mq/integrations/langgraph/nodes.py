"""One try at a node or `@task`, and the records of the model and tool calls that it makes.

A checkpointer has only what a whole node has returned. So each call is saved in the run's log, and
that record answers the call when the node starts again. It is not a step: a handler can be
suspended inside the call, and the checkpoint that repeats its value takes no more room.

A node **leaves** a call when it cancels it, or stops reading its stream. That is recorded once the
node goes on to something else, and a replay then waits in the call until it is left again.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import cbor2
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph._internal._constants import (
    CONFIG_KEY_READ,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_SEND,
    RESUME,
)
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from pydantic import ValidationError

from handoff_mq.errors import HandoffError
from handoff_mq.integrations.langgraph.context import NodeContext, RunContext, Watched
from handoff_mq.integrations.langgraph.executors import is_abandoned
from handoff_mq.integrations.langgraph.log import task_name
from handoff_mq.integrations.langgraph.models import ModelCalls, UsageReporter
from handoff_mq.integrations.langgraph.requests import Likeness, Request, Requests
from handoff_mq.integrations.langgraph.thread import Thread
from handoff_mq.integrations.runs import Run, setting
from handoff_mq.records import cbor
from handoff_mq.state.exceptions import restore_exception, store_exception
from handoff_mq.steps.causes import causes

_COUNTERS = ("interrupt_counter", "subgraph_counter", "call_counter")
"""LangGraph knows a node's interrupts, subgraphs and tasks by the numbers that these give."""

current_call: ContextVar["NodeCall | None"] = ContextVar("handoff_mq_graph_call", default=None)


def is_pause(error: BaseException) -> bool:
    """Whether an error, such as an interrupt, stops a node without being its outcome."""
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


@dataclass(eq=False)
class Nodes:
    """What all the nodes of one run share."""

    run: Run
    thread: Thread
    context: RunContext
    models: ModelCalls
    usage: UsageReporter
    tries: dict[str, "Node"] = field(default_factory=dict)
    """By namespace, the last try at each node that has not finished."""
    under_way: dict[tuple[str, str], Future[None]] = field(default_factory=dict)
    """The calls that are being made. One may outlast its try, when its neighbour fails."""
    timeless: dict[int, bytes] = field(default_factory=dict)
    """What `without_clock` knows of the run's messages."""


class _CallRecord(NamedTuple):
    """The record of a call. The order is stored."""

    outcome: list[Any]
    """What it has emitted, what it has written to the state, and its value."""
    error: Any
    context: dict[str, Any]
    numbers: dict[str, list[int]]
    answers: list[Any] | None
    """If it has interrupted, the node's answers so far, which LangGraph stores only later."""
    arguments: dict[str, Any]
    """What a tool has changed in its arguments."""
    spent: list[Any]
    is_left: bool
    likeness: list[Any]


class _Said(NamedTuple):
    """An event, and the call that it has come from."""

    stream: str
    call: "NodeCall | None"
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
        outers, digests = (
            [outer.context, *outer.context.outers] if outer else [],
            nodes.context.digests(),
        )
        self.context: NodeContext = NodeContext(self.name, self.label, outers, digests, digests)
        records = self.records()
        self.requests = Requests(
            {key: Likeness(*record.likeness) for key, record in records.items()},
            spare={key for key, record in records.items() if record.error or record.is_left},
            accepted={key for key in records if f"{self.name} {key}" in nodes.thread.log.accepted},
            refuse=self._refuse,
        )
        self.names: list[str] = _Names(self.go_on)
        """The names of the steps and waits that it has come to."""
        self.counts: Counter[str] = Counter()
        self.calls: list[NodeCall] = []
        """The calls that have ended, in the order of their ending."""
        self.clock = itertools.count(1)
        self.left: dict[NodeCall, int] = {}
        """The calls that it has left and that are not recorded yet, each with its tick."""
        self.results: dict[str, Any] = {}
        """The results of its `repeat=False` tool calls."""
        self.said: list[_Said] = []
        self.has_ended = False
        self.error: Exception | None = None
        self.inner_errors: list[Exception] = []
        """The errors of its subgraphs and tasks."""
        self.answers: list[Any] | None = None
        """LangGraph's list of the answers to its interrupts, once it has made a call."""
        self.writes: Any = []
        """LangGraph's list of what the node has written to the state before returning."""
        self.writers: dict[int, NodeCall] = {}
        """The call that has recorded each of those writes."""

    def lineage(self) -> list["Node"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    def current_call(self) -> "NodeCall | None":
        return call if (call := current_call.get()) and call.node.name == self.name else None

    def go_on(self, at: float = float("inf")) -> None:
        """Records the calls that were left before the tick `at`, as the node has since gone on."""
        if not (self.has_ended or self.current_call() or is_abandoned()):
            for call, left_at in self.left.copy().items():
                if left_at < at and self.left.pop(call, 0):
                    call.record_as_left()

    def name_sends(self, call: str = "") -> None:
        """Names the keyless sends that the node stages from here on, after itself and `call`.

        Such a send is known by the last record that its code has heard of. The leading space sorts
        first, so that the name does not pass to the code that awaits the node.
        """
        branch = self.nodes.run.attempt.steps.trunk.here()
        branch.heard = branch.heard._replace(name=f" {self.name}/{call}")

    def say(self, value: Any) -> None:
        step = self.nodes.run.attempt.steps.current()
        stream = step.call.name if step and step is not self.step else self.stream
        self.said.append(_Said(stream, self.current_call(), value))
        self.nodes.thread.speakers.add(self.name)
        self.nodes.run.emit(value, stream)

    def unsay(self, call: "NodeCall") -> None:
        """Retracts one call's events. A stream is retracted whole, so the rest is emitted again."""
        streams = {said.stream for said in self.said if said.call is call}
        self.said = [said for said in self.said if said.call is not call]
        self.nodes.run.retract(*streams)
        for said in self.said:
            if said.stream in streams:
                self.nodes.run.emit(said.value, said.stream)

    def records(self) -> dict[str, _CallRecord]:
        saved = self.nodes.thread.log.saved(self.name)
        return {key: _CallRecord(*cbor.loads(data)) for key, data in saved.items()}

    def save(self, key: str, data: bytes) -> Future[None]:
        return self.nodes.thread.log.save(self.name, key, data, self.namespace.rpartition("|")[0])

    def _refuse(self, call: Request) -> NoReturn:
        run = self.nodes.run
        run.mismatch(
            f"the node {self.label!r} has started again, and its call of {call.label} is not "
            "the one that is recorded. If the request has a time, an id or something that is read "
            "anew each time, take that from ctx.now(), ctx.uuid(name) or a step, or put the call "
            "in a @task. To go on with the records as they are: "
            f"`handoff-mq dlq replay {run.attempt.lease.record.envelope.id} --accept-changes`."
        )

    def forget(self) -> None:
        """After a failure, drops the records of the calls that the next try should make again.

        If a call has failed, its error is dropped. If the node's own code has failed, it may have
        found a reply malformed, so every call since the node last acted on one is dropped.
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
        for key in forgotten & self.nodes.thread.log.saved(self.name).keys():
            self.save(key, b"")


class NodeCall(Request):
    """One call of a model or a tool. It is known by its request, and by how often that has come."""

    def __init__(
        self,
        node: Node,
        *request: Any,
        label: str = "a tool",
        kind: object = None,
        shape: object = None,
        has_id: bool = False,
    ) -> None:
        attempt = node.nodes.run.attempt
        attempt.lease.require_open()  # or it would be paid for in vain
        attempt.progress.require_not_doomed()
        self.node = node
        self.has_id = has_id
        """Whether it is a tool call that a model has asked for."""
        self.outer = node.current_call()
        self.step = attempt.steps.current()
        self.is_recorded: bool = self.step is (self.outer or node).step and (
            self.outer is None or self.outer.is_recorded
        )
        """False inside a step, whose own record covers the call."""

        def digest(*parts: Any) -> str:
            return attempt.digester.digest([self.outer and self.outer.key, *parts]).hex()

        stem = digest(*request)
        node.counts[stem] += self.is_recorded
        super().__init__(
            label,
            stem,
            key=f"{stem}#{node.counts[stem]}",
            kind=digest(kind)[:8] if kind and self.is_recorded else "",
            shape=digest(shape) if shape else "",
        )
        self.is_tool = False
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.error: BaseException | None = None
        self.names_before = 0
        self._began = next(node.clock)
        self.config: Any = {}
        """The configuration that holds the callbacks which it was given."""
        self.chunks: list[Any] | None = None
        """What a stream has given so far. The chunks are its value, even if it fails."""
        self.is_left = False
        """Whether the node has left it, and has then gone on."""
        self.spent: list[Any] = []
        """The usage of each reply in it."""
        self.watch({})
        if self.kind:
            node.requests.admit(self)
        node.nodes.context.check(node.context)
        node.name_sends(self.key)
        _keep_numbers(node)
        self._context_before = node.nodes.context.digests()
        self._writes_before = len(node.writes)

    def watch(self, arguments: Any) -> None:
        nodes, what = self.node.nodes, f"{self.label}'s argument"
        self._arguments = Watched(arguments, what, nodes.thread, nodes.run.attempt.digester)
        self._arguments_before = self._arguments.digests()

    def pauses(self) -> Iterator[float]:
        """Yields the seconds that the caller must sleep before it makes the call."""
        return self.node.requests.pauses(self) if self.kind else iter(())

    def lineage(self) -> list["NodeCall"]:
        return [self, *(self.outer.lineage() if self.outer else ())]

    def entered(self) -> AbstractContextManager[None]:
        return setting(current_call, self)

    def recall(self, *, is_silent: bool = False) -> list[Any]:
        """Repeats what the call's record has, and returns its value in a list.

        The list is empty if there is no record. A recorded error is raised, except a stream's.
        """
        thread = self.node.nodes.thread
        if not (self.is_recorded and (data := thread.log.saved(self.node.name).get(self.key))):
            return []
        packed, error, changes, _, _, arguments, spent, self.is_left, _ = _CallRecord(
            *cbor.loads(data)
        )
        self.node.nodes.context.recall(self.node.context, self.key, changes)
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

    def leave(self, at: int | None = None) -> None:
        """Marks the call as left, now or `at` that tick. It is recorded if the node goes on."""
        self.node.left[self] = at or next(self.node.clock)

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
        record = _CallRecord(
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
            nodes.thread.log.save_sends()
        return self.node.save(self.key, cbor2.dumps(record))

    def _own_writes(self) -> list[Any]:
        """Takes the call's writes to the state, such as a deep agent's files.

        Of concurrent calls, the first to end takes them.
        """
        since = list(enumerate(list(self.node.writes)))[self._writes_before :]
        own = [
            (at, w) for at, w in since if self in self.node.writers.setdefault(at, self).lineage()
        ]
        return [write for _, write in own if write[0] != RESUME]

    def _end(self, error: BaseException | None) -> None:
        self.error, self.names_before = error, len(self.node.names)
        if self.is_recorded:
            self.node.calls.append(self)
            self.node.context.calls.append(self.key)
        if not (error or self.is_left):
            self.node.requests.has_value(self)
        self.has_ended = True


def _keep_numbers(node: Node) -> None:
    """Makes LangGraph's counters skip the numbers that recorded calls have used.

    Such a call is not made again, so the next one would get its number, and with it its approval.
    """
    given = (var_child_runnable_config.get() or {}).get("configurable", {})
    is_own = given.get("checkpoint_ns") == node.namespace
    if node.answers is not None or not (is_own and (pad := given.get(CONFIG_KEY_SCRATCHPAD))):
        return
    node.answers, thread = pad.resume, node.nodes.thread
    node.writes = given[CONFIG_KEY_READ].args[-1].writes
    records = node.records().values()
    for name in _COUNTERS:
        kept = {number for record in records for number in record.numbers.get(name, ())}
        object.__setattr__(pad, name, _counter(node, name, getattr(pad, name), kept))
    for answers in filter(None, (record.answers for record in records)):
        pad.resume.extend(thread.values.unpack(answers)[len(pad.resume) :])
        given[CONFIG_KEY_SEND]([(RESUME, pad.resume)])  # as its `interrupt()` would have


def _counter(node: Node, name: str, count: Callable[[], int], kept: set[int]) -> Callable[[], int]:
    def next_number() -> int:
        node.go_on()
        while (number := count()) in kept:
            pass
        for call in one.lineage() if (one := node.current_call()) else ():
            call.numbers[name].append(number)
        return number

    return next_number
