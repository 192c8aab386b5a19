"""Where a run's checkpoints go: to the graph's own thread if it has one, or else to the journal.

A thread stays the truth, and we copy nothing. We mark each checkpoint that the run gives it,
just before it does. So a replay can tell whether the run has begun, and whether another has cut in.

Keeps the counts in a graph's `UntrackedValue` channels through a crash or a suspension.

LangChain's limits on a run's calls count there. LangGraph stores no such value, and outside a
handler only an interrupt ends it. We note numbers only, since anything else may be a secret.
"""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, cast

import cbor2
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import ERROR, ERROR_SOURCE_NODE, NULL_TASK_ID
from langgraph.channels import UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel import Pregel
from langgraph.pregel._loop import put_writes_accepts_task_path  # type: ignore[attr-defined]
from langgraph.types import Command, StateSnapshot

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.langgraph.log import Kind, Log, Record, task_name
from handoff_mq.integrations.langgraph.saver import JournalSaver
from handoff_mq.integrations.langgraph.values import Values
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor
from handoff_mq.records.status import Reason, Refused
from handoff_mq.store.leases import outliving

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


Graph = Pregel[Any, Any, Any, Any]

_ONE_AT_A_TIME = "give the channel an order_by, so that the handoffs of one thread take turns"


class Thread:
    """One run's checkpoints."""

    def __init__(self, run: Run, graph: Graph, thread_id: object) -> None:
        theirs = graph.checkpointer if isinstance(graph.checkpointer, BaseCheckpointSaver) else None
        self._run = run
        self._journal = JournalSaver(run, theirs.serde if theirs else None)
        # In format 1 a run ended by copying its last checkpoint to the thread, in this step.
        is_copied = run.attempt.progress.records.named(f"{run.name}/thread#2")
        self.is_own = theirs is not None and thread_id is not None and not is_copied
        self.id = "run" if thread_id is None else str(thread_id)
        self.config: RunnableConfig = {"configurable": {"thread_id": self.id, "checkpoint_ns": ""}}
        self.log = self._journal.log
        self.counts = Counts(self.log, graph.channels, self.id)
        self.namespaces: set[str] = set()
        """Of the graphs that have used the checkpointer."""
        self.speakers: set[str] = set()
        """The tasks that have emitted."""
        self._found: str | None = None
        """The thread's last checkpoint when we looked."""
        saver: Any = theirs if self.is_own else self._journal
        self._saver = cast(Any, graph._apply_checkpointer_allowlist(saver))
        self.values = Values(self._saver.serde, run.attempt)
        self.graph = graph.copy({"checkpointer": self._watched()})
        if not self.is_own:
            _refuse_transcripts(graph)

    def _watched(self) -> Any:
        """A copy keeps the checkpointer's class, as LangGraph's own copies do."""
        watched = copy.copy(self._saver)
        watched.put_writes, watched.aput_writes = self._put_writes_sync, self._put_writes
        if self.is_own:
            watched.aput = self._put

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def call(config: Any, *args: Any, **options: Any) -> Any:
                self.namespaces.add((config or {}).get("configurable", {}).get("checkpoint_ns", ""))
                return method(config, *args, **options)

            return call

        watched.aget_tuple = noting(self._get)
        for name in ("get_tuple", "list", "alist"):
            setattr(watched, name, noting(getattr(self._saver, name)))
        return watched

    async def _get(self, config: Any) -> Any:
        saved, ids = await self._saver.aget_tuple(config), config["configurable"]
        is_last = saved and not (ids.get("checkpoint_ns") or ids.get("checkpoint_id"))
        return self.counts.added_to(saved) if is_last else saved

    async def _put(self, config: Any, checkpoint: Any, *more: Any) -> Any:
        if not config["configurable"].get("checkpoint_ns"):
            last = await self._saver.aget_tuple(self.config)
            if _id(last) != self._found and not await self._is_ours(last):
                if self.log.marks:
                    self.moved_on()
                raise ConnectionAbortedError(f"the thread {self.id!r} is in use; {_ONE_AT_A_TIME}")
            await self._mark(checkpoint["id"], config)
        return await self._saver.aput(config, checkpoint, *more)

    async def _mark(self, checkpoint_id: str, parent: Any) -> None:
        parent_id = parent["configurable"].get("checkpoint_id") or ""
        mark = Record(Kind.MARK, self.id, "", checkpoint_id, parent_id.encode())
        await outliving(self.log.append("state", mark))

    async def _put_writes(
        self, config: Any, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        """A record under a finished task's name settles what the task has emitted."""
        path = [task_path] * put_writes_accepts_task_path(self._saver.aput_writes)
        if self.is_own:
            await self.log.written()  # what the task has noted, since it will not run again
        await self._saver.aput_writes(config, writes := _if_finished(writes), task_id, *path)
        name, has_ended = task_name(task_id), any(w[0] not in WRITES_IDX_MAP for w in writes)
        if self.is_own and has_ended and name in self.speakers:
            await outliving(self.log.append(name, Record(Kind.NOTE, self.id, "", name, b"")))

    def _put_writes_sync(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        path = [task_path] * put_writes_accepts_task_path(self._saver.put_writes)
        self._saver.put_writes(config, _if_finished(writes), task_id, *path)

    async def _is_ours(self, last: CheckpointTuple | None) -> bool:
        """An `update_state` on top of it, such as a reviewer's edit, leaves it ours."""
        while last and _id(last) not in self.log.marks:
            if last.metadata.get("source") != "update" or not last.parent_config:
                return False
            last = await self._saver.aget_tuple(last.parent_config)
        return last is not None

    async def has_begun(self) -> bool:
        """Whether the last checkpoint is this run's. If it no longer is, the handoff stops."""
        if self.is_own and self._journal.get_tuple(self.config) and not self.log.notes("moved"):
            await self._move_from_journal()
        last = await self._saver.aget_tuple(self.config)
        self._found = _id(last)
        if not self.is_own:
            return last is not None
        if await self._is_ours(last):
            return True
        for mark in reversed(self.log.marks):
            if await self.read(mark):
                self.moved_on()
        if not self.log.marks.keys().isdisjoint(self.log.marks.values()):  # so one was saved
            self._stop(
                f"the graph's checkpointer has lost this run's checkpoints in the thread "
                f"{self.id!r}, so its nodes would run again; use one that outlives the process"
            )
        return False

    async def read(self, checkpoint_id: str | None, namespace: str = "") -> CheckpointTuple | None:
        ids = {"thread_id": self.id, "checkpoint_ns": namespace}
        ids |= {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
        return await self._saver.aget_tuple({"configurable": ids})  # type: ignore[no-any-return]

    async def _move_from_journal(self) -> None:
        """Format 1 kept a thread's half-finished run in the journal."""
        for one in reversed(list(self._journal.list(None))):
            if one.config["configurable"]["checkpoint_ns"] == "":
                await self._mark(one.checkpoint["id"], one.parent_config or self.config)
            if not await self._saver.aget_tuple(one.config):
                parent = {"configurable": one.config["configurable"] | {"checkpoint_id": None}}
                versions = one.checkpoint["channel_versions"]
                await self._saver.aput(
                    one.parent_config or parent, one.checkpoint, one.metadata, versions
                )
            for task in dict.fromkeys(write[0] for write in one.pending_writes or ()):
                writes = [write[1:] for write in one.pending_writes or () if write[0] == task]
                await self._saver.aput_writes(one.config, writes, task)
        await outliving(self.log.note("moved", "", b"1", (self.id, "")))

    async def require_nodes(self, state: StateSnapshot, graph: Any = None) -> None:
        """LangGraph passes over a node that it no longer has, and ends with the work undone."""
        graph, ids = graph or self.graph, state.config["configurable"]
        if not (saved := await self.read(ids.get("checkpoint_id"), ids.get("checkpoint_ns", ""))):
            return
        values = saved.checkpoint["channel_values"]
        due = [name.removeprefix("branch:to:") for name in values if name.startswith("branch:to:")]
        due += [send.node for send in values.get("__pregel_tasks") or ()]
        gone = [name for name in due if name not in graph.nodes]
        gone += [
            n for n in values if n.startswith("join:") and values[n] and n not in graph.channels
        ]
        if gone:
            self._stop(
                f"the run has come to {gone[0]!r}, which the graph no longer has; keep a node's "
                "name until the handoffs that are in it are over, and replay"
            )
        subgraphs = dict(graph.get_subgraphs())
        for task in state.tasks:
            if isinstance(task.state, StateSnapshot) and task.name in subgraphs:
                await self.require_nodes(task.state, subgraphs[task.name])

    def moved_on(self) -> NoReturn:
        self._stop(
            f"another run has gone on in the thread {self.id!r} before this one had ended, so one "
            f"of them would be lost from it; {_ONE_AT_A_TIME}"
        )

    def _stop(self, why: str) -> NoReturn:
        self._run.attempt.progress.doom(Refused(Reason.STEP_MISMATCH, why))


def _if_finished(writes: Any) -> Any:
    """LangGraph stores what a failed or cancelled task had written, and takes it for its output."""
    channels = {channel for channel, _ in writes}
    if ERROR not in channels or ERROR_SOURCE_NODE in channels:
        return writes
    return [write for write in writes if write[0] in WRITES_IDX_MAP]


def _id(saved: CheckpointTuple | None) -> str | None:
    return saved.checkpoint["id"] if saved else None


def _refuse_transcripts(graph: Graph) -> None:
    for one in (graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))):
        for name, channel in getattr(one, "channels", {}).items():
            if isinstance(channel, TranscriptChannel):
                raise ConfigError(
                    f"{name!r} is a TranscriptChannel, which needs a checkpointer of the graph's "
                    "own; compile the graph with one, and pass a thread_id"
                )
