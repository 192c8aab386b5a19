"""A LangGraph checkpointer for one run, which keeps its records in the handler's journal."""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import Any

import cbor2
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import ERROR
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from handoff_mq.integrations.langgraph.log import EntryKind, Log, Record, is_inside, task_name
from handoff_mq.integrations.langgraph.values import Values
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor
from handoff_mq.store.leases import outliving

Key = tuple[str, str, str]
"""A thread, a namespace and a checkpoint's id."""
Writes = dict[tuple[str, int], tuple[str, str, Any]]
"""By task and index: the task's path, the channel and the serialized value."""


class _Index:
    """Serialized checkpoints and writes: all of them, or only those that a run can still need."""

    def __init__(self, records: Iterable[Record] = (), *, keeps_all: bool) -> None:
        self.checkpoints: dict[Key, list[Any]] = {}
        self.writes: defaultdict[Key, Writes] = defaultdict(dict)
        self.graphs: set[tuple[str, str]] = set()
        """The thread and namespace of each graph that has had a checkpoint."""
        self._keeps_all = keeps_all
        for record in records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        kind, thread, namespace, task, data = record
        if kind == EntryKind.DELETION:
            return self._drop(
                [key for key in (*self.checkpoints, *self.writes) if key[0] == thread]
            )
        checkpoint_id, *content = cbor.loads(data)
        key = thread, namespace, checkpoint_id
        if kind == EntryKind.WRITES:
            path, writes = content
            for index, channel, value in writes:
                if index < 0 or (task, index) not in self.writes[key]:
                    self.writes[key][task, index] = path, channel, value
            return None
        self.checkpoints[key] = content
        self.graphs.add(key[:2])
        if not self._keeps_all:
            newest = max(other for other in self.checkpoints if other[:2] == key[:2])
            older = [other for other in self.checkpoints if other[:2] == key[:2] and other < newest]
            self._drop(
                older + [other for other in self.checkpoints if is_inside(other[:2], key[:2])]
            )
        return None

    def _drop(self, keys: list[Key]) -> None:
        for key in keys:
            self.checkpoints.pop(key, None)
            self.writes.pop(key, None)

    def find(self, thread: str, namespace: str, checkpoint_id: str | None) -> Key | None:
        keys = [key for key in self.checkpoints if key[:2] == (thread, namespace)]
        return max((key for key in keys if checkpoint_id in (None, key[2])), default=None)


class JournalSaver(BaseCheckpointSaver[Any]):
    """Memory holds the compressed log and the latest checkpoints. The log has the older ones."""

    def __init__(
        self, run: Run, serde: SerializerProtocol | None = None, thread: str = "run"
    ) -> None:
        super().__init__(serde=serde)
        self._latest = _Index(keeps_all=False)
        self.log = Log(run, thread, self._latest.apply)
        self._attempt = run.attempt

    @property
    def _values(self) -> Values:
        """Made on each use, as LangGraph gives each copy of a checkpointer its own serializer."""
        return Values(self.serde, self._attempt)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, namespace = _graph_of(config)
        wanted = config["configurable"].get("checkpoint_id")
        with self.log.lock:
            index = self._latest
            if (key := index.find(thread, namespace, wanted)) is None:
                if (thread, namespace) not in index.graphs:
                    return None
                index = _Index(self.log.changes(), keeps_all=True)
                key = index.find(thread, namespace, wanted)
            return self._tuple(index, key) if key else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = config["configurable"] if config else {}
        wanted = [given.get(name) for name in ("thread_id", "checkpoint_ns", "checkpoint_id")]
        last = before["configurable"].get("checkpoint_id") if before else None
        index = _Index(self.log.changes(), keeps_all=True)
        keys = [
            key
            for key in sorted(index.checkpoints, key=lambda key: key[2], reverse=True)
            if all(part is None or str(part) == own for part, own in zip(wanted, key, strict=True))
            if not last or key[2] < last
        ]
        found = (self._tuple(index, key) for key in keys)
        items = (filter or {}).items()
        return islice((t for t in found if all(t.metadata.get(k) == v for k, v in items)), limit)

    def _tuple(self, index: _Index, key: Key) -> CheckpointTuple:
        parent, checkpoint, metadata = index.checkpoints[key]
        writes = index.writes.get(key, {})
        order = sorted(writes, key=lambda at: writes_sort_key(writes[at][0], *at))
        return CheckpointTuple(
            _config(*key),
            self._values.unpack(checkpoint),
            self._values.unpack(metadata),
            _config(*key[:2], parent) if parent else None,
            [(at[0], writes[at][1], self._values.unpack(writes[at][2])) for at in order],
        )

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> tuple[RunnableConfig, Future[None]]:
        graph, parent = _graph_of(config), config["configurable"].get("checkpoint_id")
        dumped = (
            self._values.pack(checkpoint, "the graph's state"),
            self._values.pack(get_checkpoint_metadata(config, metadata), "the graph's metadata"),
        )
        data = cbor2.dumps([checkpoint["id"], parent, *dumped])
        written = self.log.append("state", Record(EntryKind.CHECKPOINT, *graph, "", data))
        return _config(*graph, checkpoint["id"]), written

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> Future[None]:
        dumped = [
            [WRITES_IDX_MAP.get(channel, index), channel, self._written(channel, value)]
            for index, (channel, value) in enumerate(writes)
        ]
        data = cbor2.dumps([config["configurable"]["checkpoint_id"], path, dumped])
        # After an error or an interrupt the task runs again, so what it emitted is not settled.
        has_ended = any(channel not in WRITES_IDX_MAP for channel, _ in writes)
        name = task_name(task_id) if has_ended else "pause"
        return self.log.append(name, Record(EntryKind.WRITES, *_graph_of(config), task_id, data))

    def _written(self, channel: str, value: Any) -> Sequence[Any]:
        if channel == ERROR:  # LangGraph keeps only its text
            return self.serde.dumps_typed(value)
        return self._values.pack(value, f"what the graph has written to {channel!r}")

    def _delete_thread(self, thread_id: str) -> Future[None]:
        record = Record(EntryKind.DELETION, str(thread_id), "", "", b"")
        return self.log.append("deletion", record)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved, written = self._put(config, checkpoint, metadata)
        written.result()
        return saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved, written = self._put(config, checkpoint, metadata)
        await outliving(written)
        return saved

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._put_writes(config, writes, task_id, task_path).result()

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await outliving(self._put_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        self._delete_thread(thread_id).result()

    async def adelete_thread(self, thread_id: str) -> None:
        await outliving(self._delete_thread(thread_id))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    def get_delta_channel_history(self, **asked: Any) -> Any:
        """Reads the log once for the base's method, which visits every earlier checkpoint."""
        whole = copy.copy(self)
        whole._latest = _Index(self.log.changes(), keeps_all=True)
        return BaseCheckpointSaver.get_delta_channel_history(whole, **asked)

    async def aget_delta_channel_history(self, **asked: Any) -> Any:
        return self.get_delta_channel_history(**asked)

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        for found in self.list(config, **options):
            yield found


def _graph_of(config: RunnableConfig) -> tuple[str, str]:
    given = config["configurable"]
    return str(given["thread_id"]), given.get("checkpoint_ns", "")


def _config(thread: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    ids = {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": ids}
