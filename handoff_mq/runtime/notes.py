"""Small rows that processes leave for each other. Each lasts until its due time, and is pruned."""

from typing import Any

import cbor2

from handoff_mq.model import cbor
from handoff_mq.model.rows import ABSENT, Change, Put, Queue, Row
from handoff_mq.model.status import Kind
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.runtime.patience import BRIEF, NONE, Patience

_MOST = 5000
_TOKEN = 1  # the latest writer wins


def board(name: str) -> Queue:
    return Queue(Kind.PROCESS, name, "")


async def post(ledger: Ledger, queue: Queue, note_id: str, content: object, for_ms: int) -> None:
    """A note for no time at all takes down the one that is there."""
    until, body = await ledger.now(NONE) + for_ms, cbor2.dumps(content)
    row = Row(note_id, Kind.PROCESS, queue.name, until, None, _TOKEN, body)
    for expect in (_TOKEN, ABSENT):
        if await ledger.write(Change([Put(row, expect)], erase=None if for_ms else note_id), NONE):
            return


async def read(ledger: Ledger, queue: Queue, patience: Patience = BRIEF) -> list[Any]:
    rows = await ledger.ask(lambda store: store.newest(queue.name, _MOST), patience)
    now = await ledger.now(patience)
    return [cbor.loads(row.body) for row in rows if row.due_at > now]
