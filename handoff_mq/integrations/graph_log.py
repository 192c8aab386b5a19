"""An append-only log whose records mostly repeat earlier ones, as a graph's checkpoints do.

Each checkpoint holds the whole conversation. We compress a record with the ones before it as the
dictionary, so that only what is new takes room, whatever shape the state has.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import cbor2
import zstandard

from handoff_mq.model import cbor


class Kind(IntEnum):
    """The values are stored."""

    CHECKPOINT = 0
    WRITES = 1
    DELETION = 2


class Record(NamedTuple):
    """One change to a checkpointer."""

    kind: int
    thread: str
    namespace: str
    """Of a subgraph, its parent's, a bar and its own name, which ends in its task's id."""
    task: str
    data: bytes


class Codec:
    """Writes or reads the records of one log, in their order."""

    def __init__(self) -> None:
        self._tails: dict[tuple[str, str], bytes] = {}
        """For each graph and running subgraph, its last checkpoint and the writes since."""

    def write(self, record: Record) -> bytes:
        known = self._dictionary(record)
        # The window and the table must cover the dictionary, or its beginning is not found.
        bits = min(max((len(known) + len(record.data)).bit_length(), 10), 30)
        parameters = zstandard.ZstdCompressionParameters.from_level(
            3, window_log=bits, hash_log=min(bits, 26), chain_log=min(bits, 26)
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

    def _dictionary(self, record: Record) -> zstandard.ZstdCompressionDict:
        """A new subgraph has its parent's state, and a task's writes repeat its subgraph's."""
        _, thread, namespace, task, _ = record
        parent = self._tails.get((thread, namespace.rpartition("|")[0]), b"")
        inner = [tail for (_, name), tail in self._tails.items() if task and name.endswith(task)]
        content = b"".join([self._tails.get((thread, namespace), parent), *inner])
        return zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)

    def _follow(self, record: Record) -> None:
        scope = record.thread, record.namespace
        if record.kind == Kind.WRITES:
            self._tails[scope] = self._tails.get(scope, b"") + record.data
            return
        self._tails = {key: tail for key, tail in self._tails.items() if not is_inside(key, scope)}
        self._tails[scope] = record.data


def is_inside(scope: tuple[str, str], outer: tuple[str, str]) -> bool:
    """Whether it is a subgraph of `outer`, and so has ended once that has a new checkpoint."""
    is_nested = scope[1].startswith(f"{outer[1]}|") or (bool(scope[1]) and not outer[1])
    return scope[0] == outer[0] and is_nested


def read_all(log: Iterable[bytes]) -> Iterator[Record]:
    return map(Codec().read, log)
