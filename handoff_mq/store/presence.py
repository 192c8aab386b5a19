"""Which workers are consuming what. Each keeps one row in the store, and renews it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from handoff_mq.concurrency.retries import BRIEF, RetryBudget
from handoff_mq.records import stored
from handoff_mq.records.cells import Cell, board
from handoff_mq.records.names import check_id
from handoff_mq.records.status import Reason, Refused
from handoff_mq.store import notes
from handoff_mq.store.repository import Repository

WORKERS = board(stored.WORKERS_CELL)
PRESENCE_MS = 10_000


class Offer(NamedTuple):
    """What one worker can do for one channel."""

    oldest_version: int
    version: int
    free_slots: int
    slots: int


class Running(NamedTuple):
    """A handoff that a worker has had for more than a moment."""

    id: str
    channel: str
    since: int
    has_timeout: bool
    is_waiting: bool
    """It has an open wait, and is kept in memory."""


class Presence(NamedTuple):
    """What a worker says about itself."""

    id: str
    host: str
    pid: int
    offers: Mapping[str, Offer]
    stuck: Mapping[str, str] = {}
    """The channels on which it cannot work, each with the cause."""
    running: Sequence[Running] = ()
    """It is told only to its own store."""
    paused: Sequence[str] = ()
    """The channels that it knows to be paused."""

    def to_map(self) -> dict[str, Any]:
        offers = {name: list(offer) for name, offer in self.offers.items()}
        fields = {"id": self.id, "host": self.host, "pid": self.pid, "offers": offers}
        more = {"stuck": dict(self.stuck), "running": list(map(list, self.running))}
        more["paused"] = list(self.paused)
        return fields | {name: value for name, value in more.items() if value}

    @classmethod
    def from_map(cls, fields: Any) -> Self:
        """Raises `Refused` if the report is malformed. Fields from a newer release are ignored."""
        try:
            offers = {str(name): Offer(*map(int, o[:4])) for name, o in fields["offers"].items()}
            stuck = {str(name): str(cause) for name, cause in fields.get("stuck", {}).items()}
            host, pid = str(fields["host"]), int(fields["pid"])
            paused = list(map(str, fields.get("paused", ())))
            running = [
                Running(check_id(id_), str(channel), int(since), bool(has_timeout), bool(waits))
                for id_, channel, since, has_timeout, waits, *_ in fields.get("running", ())
            ]
            return cls(check_id(fields["id"]), host, pid, offers, stuck, running, paused)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise Refused(Reason.UNDECODABLE, "a worker's report is malformed") from error


class ReadinessState(StrEnum):
    """Whether a channel's workers could start on a handoff now, or else why they could not.

    There may be no worker (`NOBODY`), none that reads the sender's schema version (`INCOMPATIBLE`),
    or none of those with a free slot (`BUSY`).
    """

    NOBODY = "nobody"
    INCOMPATIBLE = "incompatible"
    BUSY = "busy"
    READY = "ready"


@dataclass(frozen=True, slots=True)
class Readiness:
    """Who is listening on a channel. True when a worker could start on a handoff now."""

    state: ReadinessState
    workers: int
    """How many workers can read this sender's schema version."""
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


def offers_for(channel: str, workers: Sequence[Presence]) -> list[Offer]:
    return [worker.offers[channel] for worker in workers if channel in worker.offers]


async def live_workers(repository: Repository, budget: RetryBudget = BRIEF) -> list[Presence]:
    return [Presence.from_map(one) for one in await notes.read(repository, WORKERS, budget)]


async def record(repository: Repository, worker: Presence) -> None:
    """Renew a worker's heartbeat, or take it down if the worker offers nothing."""
    for_ms = PRESENCE_MS if worker.offers else 0
    await notes.post(repository, notes.Note(Cell(WORKERS, worker.id), worker.to_map(), for_ms))
