"""What nodes and tools change in a run's `context`, which a replay changes again in place."""

import logging
from typing import Any

import cbor2

from handoff_mq.execution.digests import Digester
from handoff_mq.integrations.graph_thread import Thread
from handoff_mq.integrations.graph_values import pack, unpack
from handoff_mq.model import cbor

log = logging.getLogger("handoff_mq")

_TOPIC = "context"


class RunContext:
    """Its members are the keys of a dict, or the attributes of an object."""

    def __init__(self, value: Any, thread: Thread, digester: Digester) -> None:
        self._value = value
        self._thread = thread
        self._digester = digester

    def _members(self) -> dict[str, Any]:
        if isinstance(self._value, dict):
            return {name: one for name, one in self._value.items() if isinstance(name, str)}
        return self._digester.attributes(self._value) or {}

    def digests(self) -> dict[str, bytes]:
        return {name: self._digester.digest(one) for name, one in self._members().items()}

    def changes(self, before: dict[str, bytes]) -> dict[str, bytes]:
        """The present value of each member that has changed, or nothing if it has gone."""
        now, members, found = self.digests(), self._members(), {}
        for name in (name for name in before | now if before.get(name) != now.get(name)):
            try:
                packed = name in members and pack(self._thread.serde, members[name])
                found[name] = cbor2.dumps(packed) if packed else b""
            except TypeError as error:  # raising would lose the record of a paid call
                log.warning("a replay cannot repeat a change to the context's %r: %s", name, error)
        return found

    def note(self, before: dict[str, bytes]) -> None:
        """A node has finished, and so a replay will not run it."""
        for name, stored in self.changes(before).items():
            self._thread.log.note(_TOPIC, name, cbor2.dumps(stored), (self._thread.id, ""))

    def restore(self) -> None:
        self.apply({n: cbor.loads(note) for n, note in self._thread.log.notes(_TOPIC).items()})

    def apply(self, changes: dict[str, bytes]) -> None:
        """A list, dict or set is filled again, since the handler may hold it too."""
        is_dict = isinstance(self._value, dict)
        for name, stored in changes.items():
            old: Any = self._members().get(name)
            new: Any = unpack(self._thread.serde, cbor.loads(stored)) if stored else None
            if not stored:
                (self._value if is_dict else vars(self._value)).pop(name, None)
            elif isinstance(old, list) and isinstance(new, list):
                old[:] = new
            elif type(old) in (dict, set) and type(old) is type(new):
                old.clear()
                old.update(new)
            elif is_dict:
                self._value[name] = new
            else:
                object.__setattr__(self._value, name, new)
