"""Which workers are consuming what. Each keeps one row in the store, and renews it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import cbor2

from handoff_mq.model import cbor
from handoff_mq.model.rows import Queue, Row
from handoff_mq.model.status import Kind
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.runtime.patience import BRIEF, Patience

WORKERS = Queue(Kind.PROCESS, "consuming", "")
PRESENCE_MS = 10_000
_MOST_WORKERS = 5000


class Offer(NamedTuple):
    """What one worker can do for one channel."""

    oldest_version: int
    version: int
    free_slots: int
    slots: int


class Worker(NamedTuple):
    id: str
    host: str
    pid: int
    offers: Mapping[str, Offer]

    def to_row(self, token: int, now: int) -> Row:
        body = cbor2.dumps({"host": self.host, "pid": self.pid, "offers": self.offers})
        return Row(self.id, Kind.PROCESS, WORKERS.name, now + PRESENCE_MS, None, token, body)


class ReadinessState(StrEnum):
    NOBODY = "nobody"
    INCOMPATIBLE = "incompatible"
    BUSY = "busy"
    READY = "ready"


@dataclass(frozen=True, slots=True)
class Readiness:
    """Who is listening on a channel. True when a worker could start on a handoff now."""

    state: ReadinessState
    workers: int
    """Those that can read this sender's schema version."""
    free_slots: int
    versions: tuple[int, ...]
    """The schema versions of all the channel's workers."""

    def __bool__(self) -> bool:
        return self.state is ReadinessState.READY


def readiness(offers: Sequence[Offer], version: int) -> Readiness:
    able = [offer for offer in offers if offer.oldest_version <= version <= offer.version]
    free = sum(offer.free_slots for offer in able)
    if not able:
        state = ReadinessState.INCOMPATIBLE if offers else ReadinessState.NOBODY
    else:
        state = ReadinessState.READY if free else ReadinessState.BUSY
    return Readiness(state, len(able), free, tuple(sorted({offer.version for offer in offers})))


def offers_for(channel: str, workers: Sequence[Worker]) -> list[Offer]:
    return [worker.offers[channel] for worker in workers if channel in worker.offers]


async def live_workers(ledger: Ledger, patience: Patience = BRIEF) -> list[Worker]:
    rows = await ledger.ask(lambda store: store.newest(WORKERS.name, _MOST_WORKERS), patience)
    now = await ledger.now(patience)
    workers = []
    for row in rows:
        if row.due_at > now:
            body = cbor.loads(row.body)
            offers = {channel: Offer(*offer) for channel, offer in body["offers"].items()}
            workers.append(Worker(row.id, body["host"], body["pid"], offers))
    return workers
