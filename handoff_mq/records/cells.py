"""A cell is a small document that processes share, such as a line, a limit's usage or a pause.

It is one row, so of two writers that have read the same document, one fails and reads again.
`store/cells.py` does that for a cell that changes by itself. One that changes together with
records adds its `put` to their write.
"""

from typing import NamedTuple, Self

import cbor2

from handoff_mq.records.names import derive_id, new_token
from handoff_mq.records.queues import Queue
from handoff_mq.records.rows import Put, Row
from handoff_mq.records.status import Kind

FOR_GOOD_MS = 100 * 365 * 86_400_000


def board(name: str, channel: str = "") -> Queue:
    """The queue of the cells of one name. Nobody claims from it."""
    return Queue.of(Kind.CELL, name, channel)


class Cell(NamedTuple):
    """Where one is."""

    queue: Queue
    id: str

    @classmethod
    def on(cls, name: str, *key: str) -> Self:
        """The one that has this key on the board of this name."""
        return cls(board(name), derive_id("", name, *key))

    def put(self, content: object, due_at: int, expect: int) -> Put:
        queue, body = self.queue, cbor2.dumps(content)
        return Put(Row(self.id, queue.kind, queue.name, due_at, None, new_token(), body), expect)
