"""What nodes and tools change in a run's `context`, which a replay changes again in place."""

import copy
from typing import Any

import cbor2

from handoff_mq.execution.digests import Digester
from handoff_mq.integrations.graph_thread import Thread
from handoff_mq.model import cbor

_TOPIC = "context"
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
    """A node's changes are noted before its output is stored, so it may still start again."""

    def __init__(self, value: Any, thread: Thread, digester: Digester) -> None:
        super().__init__(value, "the context's", thread, digester)
        self._replaced: dict[str, tuple[str, Any]] = {}
        """For each member that was restored, the last node to change it and what that found."""

    def note(self, node: str, before: dict[str, bytes]) -> None:
        if changes := self.changes(before):
            self._thread.log.note(_TOPIC, node, cbor2.dumps(changes), (self._thread.id, ""))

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
            self._thread.log.note(_TOPIC, node, b"", (self._thread.id, ""))
