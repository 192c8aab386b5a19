"""Which workers are consuming what. Each keeps one row in the store, and renews it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

import cbor2

from handoff_mq.model import cbor
from handoff_mq.model.names import check_id
from handoff_mq.model.rows import ABSENT, Change, Put, Queue, Row
from handoff_mq.model.status import Kind, Reason, Refused
from handoff_mq.runtime.ledger import Ledger
from handoff_mq.runtime.patience import BRIEF, NONE, Patience

WORKERS = Queue(Kind.PROCESS, "consuming", "")
PRESENCE_MS = 10_000
_MOST_WORKERS = 5000
_TOKEN = 1  # any relay may pass on the report of another service's worker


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

    def to_map(self) -> dict[str, Any]:
        return self._asdict() | {"offers": {name: list(o) for name, o in self.offers.items()}}

    @classmethod
    def from_map(cls, fields: Any) -> Self:
        """Raises `Refused`."""
        try:
            offers = {str(name): Offer(*map(int, o[:4])) for name, o in fields["offers"].items()}
            return cls(check_id(fields["id"]), str(fields["host"]), int(fields["pid"]), offers)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise Refused(Reason.UNDECODABLE, "a worker's report is malformed") from error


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
    return [Worker.from_map(cbor.loads(row.body)) for row in rows if row.due_at > now]


async def record(ledger: Ledger, worker: Worker) -> None:
    """Keep a worker's row for a while longer, or remove it if the worker offers nothing."""
    until, body = await ledger.now(NONE) + PRESENCE_MS, cbor2.dumps(worker.to_map())
    row = Row(worker.id, Kind.PROCESS, WORKERS.name, until, None, _TOKEN, body)
    erase = None if worker.offers else worker.id
    # The row is missing at first, and again if it was pruned while we were cut off.
    for expect in (_TOKEN, ABSENT):
        if await ledger.write(Change([Put(row, expect)], erase=erase), NONE):
            return
