"""Sends a run's checkpoints to the graph's own thread if it has one, or else to the journal.

A thread stays the truth, and we copy nothing. We mark each checkpoint in the run's log just before
the thread gets it. So a replay can tell whether the run has begun, and whether another has cut in.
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
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.pregel import Pregel
from langgraph.pregel._loop import put_writes_accepts_task_path  # type: ignore[attr-defined]
from langgraph.types import Command, StateSnapshot

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.langgraph.log import EntryKind, Log, Record, task_name
from handoff_mq.integrations.langgraph.saver import JournalSaver
from handoff_mq.integrations.langgraph.values import Values
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor
from handoff_mq.store.leases import outliving

Graph = Pregel[Any, Any, Any, Any]

_TOPIC = "counts"
_STOCK_SAVERS = tuple(f"langgraph.checkpoint.{name}" for name in ("memory", "postgres", "sqlite"))
_ONE_AT_A_TIME = "give the channel an order_by, so that the handoffs of one thread take turns"


class UntrackedCounts:
    """Keeps the counts in the outermost graph's `UntrackedValue` channels through a replay.

    LangChain's limits on a run's calls count there. LangGraph stores no such value, and outside a
    handler only an interrupt resets it. We save numbers only, since anything else may be a secret.
    """

    def __init__(self, log: Log, channels: dict[str, Any]) -> None:
        self._log = log
        self._names = {name for name, one in channels.items() if isinstance(one, UntrackedValue)}

    def save(self, task_id: str, step: int, output: Any) -> None:
        """Saves the counts in what a node has returned."""
        parts = output if isinstance(output, list) else [output]
        updates = [one.update if isinstance(one, Command) else one for one in parts]
        written = [item for one in updates if isinstance(one, dict) for item in one.items()]
        if counts := {k: v for k, v in written if k in self._names and _is_count(v)}:
            self._log.save(_TOPIC, task_id, cbor2.dumps([step, counts]))

    def forget(self) -> None:
        for task_id in self._log.saved(_TOPIC):
            self._log.save(_TOPIC, task_id, b"")

    def added_to(self, saved: CheckpointTuple) -> CheckpointTuple:
        """Adds the counts to a checkpoint: earlier steps' as input, a finished task's as writes."""
        writes, earlier = list(saved.pending_writes or ()), dict[str, Any]()
        finished = {task for task, channel, _ in writes if channel not in WRITES_IDX_MAP}
        for task_id, data in self._log.saved(_TOPIC).items():
            step, counts = cbor.loads(data)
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


class Thread:
    """Stands between a graph and its checkpointer for one run."""

    def __init__(self, run: Run, graph: Graph, thread_id: object) -> None:
        theirs = graph.checkpointer if isinstance(graph.checkpointer, BaseCheckpointSaver) else None
        self._run = run
        self.id = "run" if thread_id is None else str(thread_id)
        self._journal = JournalSaver(run, theirs.serde if theirs else None, self.id)
        # In format 1 a run ended by copying its last checkpoint to the thread, in this step.
        is_copied = run.attempt.progress.records.named(f"{run.name}/thread#2")
        self.is_own = theirs is not None and thread_id is not None and not is_copied
        self.config: RunnableConfig = {"configurable": {"thread_id": self.id, "checkpoint_ns": ""}}
        self.log = self._journal.log
        self.counts = UntrackedCounts(self.log, graph.channels)
        self.namespaces: set[str] = set()
        """The namespaces of the graphs that have used the checkpointer."""
        self.speakers: set[str] = set()
        """The tasks that have emitted."""
        self._found: str | None = None
        """The thread's last checkpoint when we looked."""
        saver: Any = theirs if self.is_own else self._journal
        self._saver = cast(Any, graph._apply_checkpointer_allowlist(saver))
        self._skimmer = _skimming(self._saver)
        self.values = Values(self._saver.serde, run.attempt)
        self.graph = graph.copy({"checkpointer": self._watched()})
        if not self.is_own:
            _refuse_transcripts(graph)

    def _watched(self) -> Any:
        """Copies the checkpointer and wraps its methods. A wrapper object would lose its class."""
        watched = copy.copy(self._saver)
        watched.put_writes, watched.aput_writes = self._put_writes_sync, self._put_writes
        if self.is_own:
            watched.aput = self._put

        def watching(method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def call(config: Any, *args: Any, **options: Any) -> Any:
                self.namespaces.add((config or {}).get("configurable", {}).get("checkpoint_ns", ""))
                return method(config, *args, **options)

            return call

        watched.aget_tuple = watching(self._get)
        for name in ("get_tuple", "list", "alist"):
            setattr(watched, name, watching(getattr(self._saver, name)))
        return watched

    async def _get(self, config: Any) -> Any:
        saved, ids = await self._saver.aget_tuple(config), config["configurable"]
        is_last = saved and not (ids.get("checkpoint_ns") or ids.get("checkpoint_id"))
        return self.counts.added_to(saved) if is_last else saved

    async def _put(self, config: Any, checkpoint: Any, *more: Any) -> Any:
        if not config["configurable"].get("checkpoint_ns"):
            last = await self._skimmer.aget_tuple(self.config)
            if _id(last) != self._found and not await self._is_ours(last):
                if self.log.marks:
                    self.moved_on()
                raise ConnectionAbortedError(f"the thread {self.id!r} is in use; {_ONE_AT_A_TIME}")
            await self._mark(checkpoint["id"], config)
        return await self._saver.aput(config, checkpoint, *more)

    async def _mark(self, checkpoint_id: str, parent: Any) -> None:
        parent_id = parent["configurable"].get("checkpoint_id") or ""
        mark = Record(EntryKind.MARK, self.id, "", checkpoint_id, parent_id.encode())
        await outliving(self.log.append("state", mark))

    async def _put_writes(
        self, config: Any, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        """Stores a task's writes, and then a record under its name that makes its events final."""
        path = [task_path] * put_writes_accepts_task_path(self._saver.aput_writes)
        if self.is_own:
            await self.log.written()  # what the task has saved, since it will not run again
        await self._saver.aput_writes(config, writes := _if_finished(writes), task_id, *path)
        name, has_ended = task_name(task_id), any(w[0] not in WRITES_IDX_MAP for w in writes)
        if self.is_own and has_ended and name in self.speakers:
            await outliving(self.log.append(name, Record(EntryKind.VALUE, self.id, "", name, b"")))

    def _put_writes_sync(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        path = [task_path] * put_writes_accepts_task_path(self._saver.put_writes)
        self._saver.put_writes(config, _if_finished(writes), task_id, *path)

    async def _is_ours(self, last: CheckpointTuple | None) -> bool:
        """Whether this run wrote the checkpoint, or the one below any `update_state` edits."""
        while last and _id(last) not in self.log.marks:
            if last.metadata.get("source") != "update" or not last.parent_config:
                return False
            last = await self._saver.aget_tuple(last.parent_config)
        return last is not None

    async def has_begun(self) -> bool:
        """Whether the last checkpoint is this run's. If it no longer is, the handoff stops."""
        if self.is_own and self._journal.get_tuple(self.config) and not self.log.saved("moved"):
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
            self._run.mismatch(
                f"the graph's checkpointer has lost this run's checkpoints in the thread "
                f"{self.id!r}, so its nodes would run again; use one that outlives the process"
            )
        return False

    async def read(self, checkpoint_id: str | None, namespace: str = "") -> CheckpointTuple | None:
        ids = {"thread_id": self.id, "checkpoint_ns": namespace}
        ids |= {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
        return await self._saver.aget_tuple({"configurable": ids})  # type: ignore[no-any-return]

    async def _move_from_journal(self) -> None:
        """Copies to the thread a half-finished run that format 1 kept in the journal."""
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
        await outliving(self.log.save("moved", "", b"1"))

    async def require_nodes(self, state: StateSnapshot, graph: Any = None) -> None:
        """Stops the handoff if a due node is gone. LangGraph would skip it, with work undone."""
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
            self._run.mismatch(
                f"the run has come to {gone[0]!r}, which the graph no longer has; keep a node's "
                "name until the handoffs that are in it are over, and replay"
            )
        subgraphs = dict(graph.get_subgraphs())
        for task in state.tasks:
            if isinstance(task.state, StateSnapshot) and task.name in subgraphs:
                await self.require_nodes(task.state, subgraphs[task.name])

    def moved_on(self) -> NoReturn:
        self._run.mismatch(
            f"another run has gone on in the thread {self.id!r} before this one had ended, so one "
            f"of them would be lost from it; {_ONE_AT_A_TIME}"
        )


def _skimming(saver: Any) -> Any:
    """Returns a copy of a checkpointer that reads None for each object, such as a message.

    It is for finding a checkpoint's id, which is otherwise most of what a turn costs. Any but
    LangGraph's own is returned as it is, since it may cache what it reads.
    """
    is_stock = type(saver).__module__.startswith(_STOCK_SAVERS)
    if is_stock and type(saver.serde) is JsonPlusSerializer:
        saver = copy.copy(saver)
        saver.serde = copy.copy(saver.serde)
        saver.serde._unpack_ext_hook = lambda code, data: None
    return saver


def _if_finished(writes: Any) -> Any:
    """Drops what a failed or cancelled task has written, which LangGraph would take as output."""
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
