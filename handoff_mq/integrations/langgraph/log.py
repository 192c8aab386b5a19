"""An append-only log whose records mostly repeat earlier ones, as a graph's checkpoints do.

Each checkpoint holds the whole conversation. We compress a record with the ones before it as the
dictionary, so that only what is new takes room, whatever shape the state has.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from enum import IntEnum
from typing import NamedTuple

import cbor2
import zstandard

from handoff_mq.concurrency import bridge
from handoff_mq.integrations.runs import Run
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.records import cbor
from handoff_mq.steps.staging import OUTSIDE
from handoff_mq.store.leases import outliving

_NEARBY_BYTES = 32 << 10
"""How much of the end of a checkpoint a small record is compressed against."""


class EntryKind(IntEnum):
    """What a record holds. The numbers are stored."""

    CHECKPOINT = 0
    WRITES = 1
    DELETION = 2
    VALUE = 3
    """A value that the run saves under a topic and a key. Empty data removes the value."""
    MARK = 4
    """A checkpoint that the run is about to give to the graph's own checkpointer."""


class Record(NamedTuple):
    """One change to a checkpointer, or to the saved values."""

    kind: int
    thread: str
    namespace: str
    """A subgraph's is its parent's, a bar, and its own name, which ends in its task's id."""
    task: str
    """The task's id. A saved value has its topic and key here, and a mark its checkpoint's id."""
    data: bytes


class Codec:
    """Writes or reads the records of one log, in their order."""

    def __init__(self) -> None:
        self._tails: dict[tuple[str, str], bytes] = {}
        """For each graph and running subgraph, its last checkpoint and the writes since."""
        self._checkpoint_bytes: dict[tuple[str, str], int] = {}

    def write(self, record: Record) -> bytes:
        # Indexing the dictionary takes most of the time, so a small record leaves out the start of
        # a long checkpoint. A reader need not know, since offsets count from the dictionary's end.
        whole = self._checkpoint_bytes.get((record.thread, record.namespace), 0)
        known = self._dictionary(record, max(whole - _NEARBY_BYTES - 2 * len(record.data), 0))
        # The window and the table must cover the dictionary, or its beginning is not found.
        bits = min(max((len(known) + len(record.data)).bit_length(), 10), 30)
        table = min(max(bits - 2, 14), 26)
        parameters = zstandard.ZstdCompressionParameters.from_level(
            3, window_log=bits, hash_log=table, chain_log=table
        )
        frame = zstandard.ZstdCompressor(dict_data=known, compression_params=parameters)
        self._follow(record)
        return cbor2.dumps([*record[:-1], frame.compress(record.data)])

    def read(self, stored: bytes) -> Record:
        record = Record(*cbor.loads(stored))
        frame = zstandard.ZstdDecompressor(self._dictionary(record), max_window_size=1 << 30)
        record = record._replace(data=frame.decompress(record.data))
        self._follow(record)
        return record

    def _dictionary(self, record: Record, start: int = 0) -> zstandard.ZstdCompressionDict:
        """Gathers the bytes that a record is likely to repeat.

        A new subgraph has its parent's state, and a task's writes repeat its subgraph's.
        """
        _, thread, namespace, task, _ = record
        parent = self._tails.get((thread, namespace.rpartition("|")[0]), b"")
        inner = [tail for (_, name), tail in self._tails.items() if task and name.endswith(task)]
        content = b"".join([self._tails.get((thread, namespace), parent)[start:], *inner])
        return zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)

    def _follow(self, record: Record) -> None:
        graph = record.thread, record.namespace
        if record.kind in (EntryKind.WRITES, EntryKind.VALUE):
            self._tails[graph] = self._tails.get(graph, b"") + record.data
            return
        self._tails = {key: tail for key, tail in self._tails.items() if not is_inside(key, graph)}
        self._tails[graph], self._checkpoint_bytes[graph] = record.data, len(record.data)
        self._checkpoint_bytes = {
            k: n for k, n in self._checkpoint_bytes.items() if k in self._tails
        }


def is_inside(graph: tuple[str, str], outer: tuple[str, str]) -> bool:
    """Whether a graph is a subgraph of `outer`. Each is given by its thread and namespace."""
    is_nested = graph[1].startswith(f"{outer[1]}|") or (bool(graph[1]) and not outer[1])
    return graph[0] == outer[0] and is_nested


class Log:
    """One run's log, in the handler's journal. Any thread may use it."""

    def __init__(self, run: Run, thread: str, apply: Callable[[Record], None]) -> None:
        """`apply` is given each change to the checkpointer, old and new."""
        self.lock = threading.Lock()
        self.marks: dict[str, str] = {}
        """For each checkpoint's id, its parent's."""
        self._run = run
        self._thread = thread
        self._apply = apply
        self._prefix = f"{run.name}/graph/"
        entries = [e for e in run.attempt.entries if e.step and e.step.startswith(self._prefix)]
        entries = [entry for entry in entries if entry.value and not entry.call]
        self._stored = [entry.value or b"" for entry in entries]
        self._values: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._codec = Codec()
        self._last_write: Future[None] | None = None
        self._staged_before = {send.envelope.id for send in self._unsaved_sends()}
        self.accepted: set[str] = set()
        """The saved values that are matched by name, and so may answer a call that has changed."""
        is_by_name = run.attempt.steps.checks.is_by_name
        for entry, stored in zip(entries, self._stored, strict=True):
            self._take(record := self._codec.read(stored))
            if is_by_name(entry._replace(code_version=run.attempt.route.state.version)):
                self.accepted.add(record.task)

    def step_name(self, what: str) -> str:
        return self._prefix + what

    def changes(self) -> Iterator[Record]:
        """Reads every change to the checkpointer from the start of the log."""
        records = map(Codec().read, self._stored.copy())
        return (
            record for record in records if record.kind not in (EntryKind.VALUE, EntryKind.MARK)
        )

    def saved(self, topic: str) -> dict[str, bytes]:
        with self.lock:
            return self._values.get(topic, {}).copy()

    def save(self, topic: str, key: str, data: bytes, namespace: str = "") -> Future[None]:
        """Saves a value, which is compressed against the records of the graph at `namespace`."""
        record = Record(EntryKind.VALUE, self._thread, namespace, f"{topic} {key}", data)
        return self.append("note", record)

    def append(self, what: str, record: Record, sends: Sequence[Outgoing] = ()) -> Future[None]:
        """Writes a record once the one before is written, since it cannot be read without that."""
        progress = self._run.attempt.progress
        progress.require_active()

        async def write(stored: bytes, before: Future[None] | None) -> None:
            if before:
                await asyncio.wrap_future(before)
            name = self.step_name(what)
            # With no code version it has no details.
            entry = progress.recorder.entry(name, value=stored, sends=sends, code_version=0)
            await outliving(progress.recorder.write(entry))
            progress.staging.mark_saved(sends)

        with self.lock:
            self._stored.append(self._codec.write(record))
            self._take(record)
            self._last_write = bridge.submit(write(self._stored[-1], self._last_write))
            return self._last_write

    def save_sends(self) -> None:
        """Saves the sends that the graph has staged, since a replay may not run that code again."""
        if sends := [s for s in self._unsaved_sends() if s.envelope.id not in self._staged_before]:
            self.append("sends", Record(EntryKind.VALUE, self._thread, "", "", b""), sends)

    def _unsaved_sends(self) -> list[Outgoing]:
        steps = self._run.attempt.steps
        return [] if steps.current() else steps.progress.staging.unsaved(OUTSIDE)

    async def written(self) -> None:
        if self._last_write:
            await outliving(self._last_write)

    def _take(self, record: Record) -> None:
        topic, _, key = record.task.partition(" ")
        if record.kind == EntryKind.MARK:
            self.marks[record.task] = record.data.decode()
        elif record.kind != EntryKind.VALUE:
            self._apply(record)
        elif record.data:
            self._values[topic][key] = record.data
        else:
            self._values[topic].pop(key, None)


def task_name(task: str) -> str:
    """Names the record of a task's output, given the task's id or its namespace."""
    return f"task-{task[-12:]}"
