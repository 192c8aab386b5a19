"""What nodes and tools change in a run's `context`, which a replay changes again in place."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import cbor2

from handoff_mq.integrations.langgraph.thread import Thread
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor
from handoff_mq.steps.digests import Digester

_TOPIC, _SHARED = "context", "shared-context"
_GONE = object()


class Watched:
    """Finds and repeats the changes to a value's members: a dict's keys, or else its attributes."""

    def __init__(self, value: Any, what: str, thread: Thread, digester: Digester) -> None:
        self._value = value
        self._what = what
        self._thread = thread
        self._digester = digester

    def _members(self) -> dict[str, Any]:
        if isinstance(self._value, dict):
            return {name: one for name, one in self._value.items() if isinstance(name, str)}
        return self._digester.attributes(self._value) or {}

    def digests(self) -> dict[str, bytes]:
        return {name: self._digester.digest(one) for name, one in self._members().items()}

    def changes(self, before: dict[str, bytes]) -> dict[str, Any]:
        """The present value of each member that has changed, or None if it has gone."""
        now, members, pack = self.digests(), self._members(), self._thread.values.pack
        return {
            name: pack(members[name], f"a change to {self._what} {name!r}") if name in now else None
            for name in before | now
            if before.get(name) != now.get(name)
        }

    def apply(self, changes: dict[str, Any]) -> None:
        for name, packed in changes.items():
            self._set(name, self._thread.values.unpack(packed) if packed else _GONE)

    def _set(self, name: str, new: Any) -> None:
        """Sets a member. A list, dict or set is refilled, since the handler may hold it too."""
        old: Any = self._members().get(name)
        is_dict = isinstance(self._value, dict)
        if new is _GONE:
            (self._value if is_dict else vars(self._value)).pop(name, None)
        elif isinstance(old, list) and isinstance(new, list):
            old[:] = new
        elif isinstance(old, dict | set) and type(old) is type(new):
            old.clear()
            old.update(new)
        elif is_dict:
            self._value[name] = new
        else:
            object.__setattr__(self._value, name, new)


@dataclass(eq=False)
class NodeContext:
    """What one try at a node has seen of the run's context."""

    name: str
    label: str
    outers: list["NodeContext"]
    """The nodes around it, from the nearest outwards."""
    before: dict[str, bytes]
    """The digests of the members when it started."""
    seen: dict[str, bytes]
    """The digests when it started, or when one of its subgraphs or tasks last saved a change."""
    changed: set[str] = field(default_factory=set)
    """The members that it has changed before one of its subgraphs or tasks began."""
    calls: list[str] = field(default_factory=list)
    """The keys of its recorded calls that have ended."""


class RunContext(Watched):
    """Saves what each node changes in the context, and makes those changes again in a replay.

    A node's changes are saved before its output is stored, so it may still start again. A member is
    stored whole, so it may include the changes of a node beside or around this one. Such a member
    is **shared**: if that other node is cut off, its own code may not change it again.
    """

    def __init__(self, value: Any, thread: Thread, run: Run) -> None:
        super().__init__(value, "the context's", thread, run.attempt.digester)
        self.tools_at_work: set[object] = set()
        """The tool calls under way. A tool may change a shared member, as it is recorded."""
        self._run = run
        self._replaced: dict[str, tuple[str, Any]] = {}
        """For each member that was restored, the last node to change it and what that found."""
        self._shared: dict[str, dict[str, list[str]]] = {}
        """For each restarted node, its shared members, and which of its calls each includes."""
        self._expected: dict[str, bytes] = {}

    def save(self, node: NodeContext, running: Iterable[NodeContext]) -> None:
        """Saves a finished node's changes, and marks them as shared with the `running` nodes."""
        self.check(node)
        self._shared.pop(node.name, None)
        if not (changes := self.changes(node.before)):
            return
        for outer in node.outers:
            outer.seen = self.digests()
        if node.outers:
            self.expect()
        for other in running:
            if names := changes.keys() & other.changed if other in node.outers else changes:
                calls = {name: other.calls.copy() for name in names}
                self._save(_SHARED, other.name, self._shared_by(other) | calls)
        self._save(_TOPIC, node.name, changes)

    def _save(self, topic: str, node: str, value: dict[str, Any]) -> None:
        self._thread.log.save(topic, node, cbor2.dumps(value) if value else b"")

    def _shared_by(self, node: NodeContext) -> dict[str, list[str]]:
        stored = self._thread.log.saved(_SHARED).get(node.name)
        return cbor.loads(stored) if stored else {}

    def start(self, node: NodeContext) -> None:
        for outer in node.outers:
            self.check(outer)
            outer.changed.update(name for name, _ in node.before.items() - outer.seen.items())
        if shared := self._shared_by(node):
            self._shared[node.name] = shared
            self.expect()

    def unshare(self, node: NodeContext) -> None:
        """Lets a node repeat its changes after an error or an interrupt, as outside a handler."""
        self._shared.pop(node.name, None)
        if self._shared_by(node):
            self._save(_SHARED, node.name, {})

    def recall(self, node: NodeContext, key: str, changes: dict[str, Any]) -> None:
        """Repeats a recorded call's changes, except those that a shared member already has."""
        shared = self._shared.get(node.name, {})
        self.apply({n: v for n, v in changes.items() if key not in shared.get(n, ())})
        self.expect()

    def expect(self) -> None:
        """Accepts the changes so far, since a record or a tool has made them."""
        if self._shared:
            self._expected = self.digests()

    def check(self, node: NodeContext) -> None:
        """Stops the handoff if a restarted node's own code has changed a shared member."""
        if self.tools_at_work or not (shared := self._shared.get(node.name)):
            return
        now = self.digests()
        for name in (name for name in shared if now.get(name) != self._expected.get(name)):
            self._run.mismatch(
                f"the node {node.label!r} has started again and changed the context's {name!r}, "
                "which another node has recorded since, so the change may be there twice; return "
                "such a value in the state, or change it in a tool"
            )

    def restore(self) -> None:
        for node, data in self._thread.log.saved(_TOPIC).items():
            members, changes = self._members(), cbor.loads(data)
            for name in changes:
                old = members.get(name, _GONE)
                is_refilled = isinstance(old, list | dict | set)
                self._replaced[name] = node, copy.copy(old) if is_refilled else old
            self.apply(changes)

    def take_back(self, node: str) -> None:
        """Undoes the restored changes of a node that is starting, as it will make them again."""
        if names := [name for name, (by, _) in self._replaced.copy().items() if by == node]:
            for name in names:
                self._set(name, self._replaced.pop(name)[1])
            self._save(_TOPIC, node, {})
