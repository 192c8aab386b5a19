"""What nodes and tools change in a run's `context`, which a replay changes again in place."""

import copy
from typing import TYPE_CHECKING, Any

import cbor2

from handoff_mq.integrations.langgraph.thread import Thread
from handoff_mq.records import cbor
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.digests import Digester

if TYPE_CHECKING:
    from handoff_mq.integrations.langgraph.nodes import Node
    from handoff_mq.integrations.langgraph.notes import Call

_TOPIC, _SHARED = "context", "shared-context"
_GONE = object()


class Watched:
    """Its members are the keys of a dict, or the attributes of an object."""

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
        """A list, dict or set is filled again, since the handler may hold it too."""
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


class RunContext(Watched):
    """A node's changes are noted before its output is stored, so it may still start again.

    They may include those of a node beside or around it, since a member is stored whole. So if that
    node is cut off, its own code may not change the same members when it starts again.
    """

    def __init__(self, value: Any, thread: Thread, digester: Digester) -> None:
        super().__init__(value, "the context's", thread, digester)
        self._replaced: dict[str, tuple[str, Any]] = {}
        """For each member that was restored, the last node to change it and what that found."""
        self._shared: dict[str, dict[str, list[str]]] = {}
        """For each node that has started again, those members, and its calls that each includes."""
        self._expected: dict[str, bytes] = {}

    def note(self, node: "Node") -> None:
        self.check(node)
        self._shared.pop(node.name, None)
        if not (changes := self.changes(node.context_before)):
            return
        outers = node.lineage()[1:]
        for outer in outers:
            outer.context_seen = self.digests()
        if outers:
            self.expect()
        for other in set(node.nodes.tries.copy().values()) - {node}:
            names = changes.keys() & other.context_changed if other in outers else changes
            if names and not other.has_ended:
                calls = {name: [call.key for call in other.calls] for name in names}
                self._note(_SHARED, other.name, self._shared_by(other) | calls)
        self._note(_TOPIC, node.name, changes)

    def _note(self, topic: str, node: str, value: dict[str, Any]) -> None:
        data = cbor2.dumps(value) if value else b""
        self._thread.log.note(topic, node, data, (self._thread.id, ""))

    def _shared_by(self, node: "Node") -> dict[str, list[str]]:
        stored = self._thread.log.notes(_SHARED).get(node.name)
        return cbor.loads(stored) if stored else {}

    def start(self, node: "Node") -> None:
        for outer in node.lineage()[1:]:
            self.check(outer)
            found = node.context_before.items() - outer.context_seen.items()
            outer.context_changed.update(name for name, _ in found)
        if shared := self._shared_by(node):
            self._shared[node.name] = shared
            self.expect()

    def settle(self, node: "Node") -> None:
        """After an error or an `interrupt()`, a node repeats its changes outside a handler too."""
        self._shared.pop(node.name, None)
        if self._shared_by(node):
            self._note(_SHARED, node.name, {})

    def recall(self, call: "Call", changes: dict[str, Any]) -> None:
        shared = self._shared.get(call.node.name, {})
        self.apply({n: v for n, v in changes.items() if call.key not in shared.get(n, ())})
        self.expect()

    def expect(self) -> None:
        """A record or a tool has made the changes so far."""
        if self._shared:
            self._expected = self.digests()

    def check(self, node: "Node") -> None:
        if node.nodes.tools_at_work or not (shared := self._shared.get(node.name)):
            return
        now = self.digests()
        for name in (name for name in shared if now.get(name) != self._expected.get(name)):
            detail = (
                f"the node {node.label!r} has started again and changed the context's {name!r}, "
                "which another node has recorded since, so the change may be there twice; return "
                "such a value in the state, or change it in a tool"
            )
            node.nodes.run.attempt.progress.doom(Refused(Reason.STEP_MISMATCH, detail))

    def restore(self) -> None:
        for node, note in self._thread.log.notes(_TOPIC).items():
            members, changes = self._members(), cbor.loads(note)
            for name in changes:
                old = members.get(name, _GONE)
                is_refilled = isinstance(old, list | dict | set)
                self._replaced[name] = node, copy.copy(old) if is_refilled else old
            self.apply(changes)

    def take_back(self, node: str) -> None:
        """It is starting, and so will make its changes again."""
        if names := [name for name, (by, _) in self._replaced.copy().items() if by == node]:
            for name in names:
                self._set(name, self._replaced.pop(name)[1])
            self._note(_TOPIC, node, {})
