"""Queues as typed values. A store sees only a queue's name, which is made and read here alone."""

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

_VERSIONED = re.compile(
    rf"v(?:([0-9]{{1,18}})_(?=[0-9]{{10}}))?([0-9]{{1,10}})(?:{stored.ALONE_SUFFIX})?"
)
_PAST_ANY_VERSION = 10**10
_MAY_HAVE_PLACE = {(Kind.DELIVERY, "pending"), (Kind.CONSUMER, "waiting")}


IN_ORDER = (Place.JOINING, Place.FOLLOWING)


class Phase(StrEnum):
    """The first segment of a queue's name, so that a poll need not look at finished work."""

    LIVE = stored.LIVE
    DEAD = stored.DEAD
    DONE = stored.DONE


class Queue(NamedTuple):
    """The rows of one kind, status and channel, ordered by `due_at`.

    Get one from `Queue.of` or `Queue.named`.
    """

    name: str
    phase: str
    kind: Kind
    status: Any
    channel: str
    lane: str
    """Splits rows that different workers may take: by schema version, for one."""
    version: int = _PAST_ANY_VERSION
    """The schema version that a worker must know to take from it."""
    needs: int = 0
    """The abilities that a worker must have to take from it."""
    is_cancelling: bool = False
    """Its executions are running, and have been told to stop."""
    place: Place | None = None
    is_dealt: bool = False
    """Its rows lead to work only by way of a tenant's turn, and are never claimed."""

    @staticmethod
    @lru_cache(maxsize=8192)
    def of(
        kind: Kind, status: str, channel: str = "", lane: str = "", place: Place | None = None
    ) -> "Queue":
        return Queue.named("/".join((*_first_segments(kind, status, place), channel, lane)))

    @staticmethod
    @lru_cache(maxsize=8192)
    def named(name: str) -> "Queue":
        segments = name.split("/", 4)
        phase, kind, status, channel, lane = segments + [""] * (5 - len(segments))
        phase, _, added = phase.partition(":")
        place = None
        if added in set(Place) and (kind, status) in _MAY_HAVE_PLACE:
            place, added = Place(added), ""
        if added and added != stored.CANCELLING:
            status = added
        status = _member(STATUSES.get(kind, ()), status)
        queue = Queue(name, phase, _member(Kind, kind), status, channel, lane, place=place)
        queue = queue._replace(is_cancelling=added == stored.CANCELLING)
        if match := _VERSIONED.fullmatch(lane):
            needs = int(match[1] or 0) & ~stored.ORDER_ABILITY  # which only goes with the place
            if 0 <= (version := int(match[2])) - stored.FENCE < stored.FENCEABLE_VERSIONS:
                version, needs = version - stored.FENCE, needs | stored.PAYLOADS_ABILITY
            queue = queue._replace(version=version, needs=needs)
        return queue._replace(is_dealt=_is_dealt(queue))

    def at(self, status: str) -> "Queue":
        return Queue.of(self.kind, status, self.channel, self.lane)

    @property
    def holds_suspects(self) -> bool:
        """Whether its work has been in so many crashes that it may be their cause."""
        return self.lane.endswith(stored.ALONE_SUFFIX)

    def is_local(self, status: ExecutionStatus) -> bool:
        """Whether it holds consumers' executions in `status`, as against mirrors of remote ones."""
        is_mirror = self.lane == stored.REMOTE_LANE
        return self.kind is Kind.CONSUMER and self.status == status and not is_mirror

    @property
    def is_inbox(self) -> bool:
        """Whether a worker starts its executions once they are due: new, retried or woken."""
        if self.place in IN_ORDER:
            return False
        return self.is_local(ExecutionStatus.WAITING) or self.is_local(ExecutionStatus.SUSPENDED)

    def is_relayed(self, status: DeliveryStatus) -> bool:
        """Whether it holds deliveries in `status` that go through the broker, not to a sink."""
        return self.kind is Kind.DELIVERY and self.status == status and not self.lane


@lru_cache(maxsize=1024)
def lane_for(version: int, lapses: int, abilities: int = 0, place: Place | None = None) -> str:
    abilities |= stored.ORDER_ABILITY if place in IN_ORDER else 0
    pattern = stored.ABILITY_LANE if abilities else stored.VERSION_LANE
    name = pattern.format(version=version, abilities=abilities)
    return name + stored.ALONE_SUFFIX if is_suspect(lapses) else name


def live_prefix(kind: Kind, status: str, channel: str | None = None) -> str:
    """How the names of the live queues of this kind and status begin, on any channel or one."""
    return "/".join((*_first_segments(kind, status), *([channel] if channel else []), ""))


def _first_segments(kind: str, status: str, place: Place | None = None) -> list[str]:
    phase = stored.PHASES.get(status, stored.LIVE)
    if place:
        return [f"{phase}:{place}", kind, status]
    if stand_in := stored.STAND_IN_STATUSES.get(status):
        return [f"{phase}:{status}", kind, stand_in]
    return [phase, kind, status]


def _member(members: Any, text: str) -> Any:
    return next((member for member in members if member == text), text)


def _is_dealt(queue: Queue) -> bool:
    if queue.kind is Kind.FOLLOW_UP:
        return queue.lane in (stored.TENANT_LANE, stored.VACANCY_LANE)
    takes_turns = bool(queue.needs & stored.TURNS_ABILITY)
    return takes_turns and queue.is_inbox and queue.place is not Place.CALLED
