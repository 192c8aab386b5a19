"""Keeps the counts in a graph's `UntrackedValue` channels through a crash or a suspension.

LangChain's limits on a run's calls count there. LangGraph stores no such value, and outside a
handler only an interrupt ends it. We note numbers only, since anything else may be a secret.
"""

from typing import Any

import cbor2
from langgraph._internal._constants import NULL_TASK_ID
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.types import Command

from handoff_mq.integrations.graph_log import Log
from handoff_mq.model import cbor

_TOPIC = "counts"


class Counts:
    """Those of a run's outermost graph."""

    def __init__(self, log: Log, channels: dict[str, Any], thread_id: str) -> None:
        self._log = log
        self._near = thread_id, ""
        self._names = {name for name, one in channels.items() if isinstance(one, UntrackedValue)}

    def note(self, task_id: str, step: int, output: Any) -> None:
        """A node has returned `output`."""
        parts = output if isinstance(output, list) else [output]
        updates = [one.update if isinstance(one, Command) else one for one in parts]
        written = [item for one in updates if isinstance(one, dict) for item in one.items()]
        if counts := {k: v for k, v in written if k in self._names and _is_count(v)}:
            self._log.note(_TOPIC, task_id, cbor2.dumps([step, counts]), self._near)

    def forget(self) -> None:
        for task_id in self._log.notes(_TOPIC):
            self._log.note(_TOPIC, task_id, b"", self._near)

    def added_to(self, saved: CheckpointTuple) -> CheckpointTuple:
        """Earlier steps' counts come as input, and a finished task's with its other writes."""
        writes, earlier = list(saved.pending_writes or ()), dict[str, Any]()
        finished = {task for task, channel, _ in writes if channel not in WRITES_IDX_MAP}
        for task_id, note in self._log.notes(_TOPIC).items():
            step, counts = cbor.loads(note)
            if step <= saved.metadata["step"]:
                earlier |= counts
            elif task_id in finished:
                writes += [(task_id, name, count) for name, count in counts.items()]
        writes += [(NULL_TASK_ID, name, count) for name, count in earlier.items()]
        return saved._replace(pending_writes=writes)


def _is_count(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(name, str) and _is_count(one) for name, one in value.items())
    return isinstance(value, int | float)
