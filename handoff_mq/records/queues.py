"""Queues as typed values. A store sees only a queue's name, which is made and read here.

A name is `<phase>/<kind>/<stage>/<channel>/<lane>`. A record's stage is its status, or one of the
words in `_STAGES` that say more. For a chore or a cell, it is what they are called.
"""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from handoff_mq.records import stored
from handoff_mq.records.history import is_suspect
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind, Place

STATUSES: Mapping[str, type[DeliveryStatus] | type[ExecutionStatus]] = {
    Kind.PUBLISHER: ExecutionStatus,
    Kind.DELIVERY: DeliveryStatus,
    Kind.CONSUMER: ExecutionStatus,
}
"""The kinds of row that hold a handoff's records, each with its statuses."""

CANCELLING, DORMANT = "cancelling", "dormant"
_STAGES: Mapping[tuple[str, str], str] = {
    (Kind.CONSUMER, CANCELLING): ExecutionStatus.RUNNING,
    (Kind.CONSUMER, DORMANT): ExecutionStatus.SUSPENDED,
    **{(Kind.CONSUMER, place): ExecutionStatus.WAITING for place in Place},
    **{(Kind.DELIVERY, place): DeliveryStatus.PENDING for place in Place},
}
"""The status of the records at each stage that is not itself a status."""

IN_ORDER = (Place.JOINING, Place.FOLLOWING)
REMOTE_LANE = "remote"
_VERSION_LANE = re.compile(r"v([0-9]{1,10})(-tenant)?(-alone)?")
_PAST_ANY_VERSION = 10**10
_CELLS_OF_WORK = (stored.LINE_CELL, stored.BLOCKED_CELL, stored.TENANT_CELL, stored.MAILBOX_CELL)


class Phase(StrEnum):
    """The first segment of a queue's name, so that a poll need not look at finished work."""

    LIVE = "live"
    DEAD = "dead"
    DONE = "done"


PHASES = {"dead": Phase.DEAD} | dict.fromkeys(
    ("delivered", "completed", "discarded", "cancelled", stored.MAILBOX_CELL, stored.SWEEP_CHORE),
    Phase.DONE,
)
"""The phase of each stage that is not live."""


class Queue(NamedTuple):
    """The rows of one kind, stage and channel, ordered by `due_at`.

    Get one from `Queue.of` or `Queue.named`.
    """

    name: str
    phase: str
    kind: Kind
    stage: str
    channel: str
    lane: str
    """Splits rows that different workers may take: by schema version, for one."""
    status: Any
    """Of its records. For chores and cells, it is the stage."""
    place: Place | None = None
    version: int = _PAST_ANY_VERSION
    """The schema version that a worker must know to take from it."""
    holds_suspects: bool = False
    """Its work has been in so many crashes that it may be their cause."""
    is_dealt: bool = False
    """Its rows lead to work only by way of a tenant's turn, and are never claimed."""

    @staticmethod
    @lru_cache(maxsize=8192)
    def of(kind: Kind, stage: str, channel: str = "", lane: str = "") -> "Queue":
        return Queue.named(f"{queue_prefix(kind, stage)}{channel}/{lane}")

    @staticmethod
    @lru_cache(maxsize=8192)
    def named(name: str) -> "Queue":
        segments = name.split("/", 4)
        phase, kind, stage, channel, lane = segments + [""] * (5 - len(segments))
        status = _member(STATUSES.get(kind, ()), _STAGES.get((kind, stage), stage))
        place = Place(stage) if stage in set(Place) else None
        queue = Queue(name, phase, _member(Kind, kind), stage, channel, lane, status, place)
        if not (match := _VERSION_LANE.fullmatch(lane)):
            return queue._replace(is_dealt=stage in (stored.TENANT_CELL, stored.VACANCY_CHORE))
        version, has_tenants, is_alone = match.groups()
        is_dealt = bool(has_tenants) and queue.is_inbox and place is not Place.CALLED
        return queue._replace(
            version=int(version), holds_suspects=bool(is_alone), is_dealt=is_dealt
        )

    def at(self, status: str) -> "Queue":
        return Queue.of(self.kind, status, self.channel, self.lane)

    @property
    def is_cancelling(self) -> bool:
        """Whether its executions are running, and have been told to stop."""
        return self.stage == CANCELLING

    @property
    def is_transient(self) -> bool:
        """Whether its rows are pruned as soon as they are due."""
        if self.kind is Kind.CELL:
            return self.stage not in _CELLS_OF_WORK
        return self.stage == stored.OBITUARY_CHORE

    def is_local(self, status: ExecutionStatus) -> bool:
        """Whether it holds consumers' executions in `status`, as against mirrors of remote ones."""
        return self.kind is Kind.CONSUMER and self.status == status and self.lane != REMOTE_LANE

    @property
    def is_inbox(self) -> bool:
        """Whether a worker starts its executions once they are due: new, retried or woken."""
        if self.place in IN_ORDER or self.stage == DORMANT:
            return False
        return self.is_local(ExecutionStatus.WAITING) or self.is_local(ExecutionStatus.SUSPENDED)

    def is_relayed(self, status: DeliveryStatus) -> bool:
        """Whether it holds deliveries in `status` that go through the broker, not to a sink."""
        return self.kind is Kind.DELIVERY and self.stage == status and not self.lane


@lru_cache(maxsize=1024)
def lane_for(version: int, lapses: int, has_tenant: bool = False) -> str:
    return f"v{version}{'-tenant' * has_tenant}{'-alone' * is_suspect(lapses)}"


def queue_prefix(kind: Kind, stage: str, channel: str | None = None) -> str:
    """How the names of the queues of this kind and stage begin, on any channel or on one."""
    return f"{PHASES.get(stage, Phase.LIVE)}/{kind}/{stage}/{f'{channel}/' if channel else ''}"


def _member(members: Any, text: str) -> Any:
    return next((member for member in members if member == text), text)
