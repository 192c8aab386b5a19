"""Pages of handoffs, oldest first, merged from the queues that hold them.

A queue is ordered by due time. For what has ended or is in line, that is its age, so a page reads
only a page. Anything else is due in the future, when its lease, delay or wait ends. Its age counts
from its send. Suspended handoffs have labels in that order, and of the others all are read.
"""

import asyncio
import heapq
import re
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import NamedTuple

from handoff_mq.admin.letters import Age, to_moment
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import ConfigError
from handoff_mq.records import labels
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.names import HANDOFF_ID, shown
from handoff_mq.records.queues import Phase, Queue
from handoff_mq.records.records import RECORD_KINDS, Record
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind
from handoff_mq.store.port import Label
from handoff_mq.store.repository import Repository

UNFINISHED = ("pending", "sending", "sent", "waiting", "running", "suspended", "unknown")
STATUSES = (
    "unfinished",
    *dict.fromkeys(map(str, (*UNFINISHED, *ExecutionStatus, *DeliveryStatus))),
)

_IN_LINE = ("pending", "sent", "waiting")
_SUSPENDED = ExecutionStatus.SUSPENDED
_BATCH = 2000
_ANY_TIME = 2**53
_CURSOR = re.compile(rf"([0-9]{{1,15}})-({HANDOFF_ID.pattern})")

Place = tuple[int, str]
"""When a handoff's age began, and its id."""
_START: Place = (-1, "")


class Query(NamedTuple):
    """Which handoffs an operator has asked for."""

    channel: str | None = None
    statuses: Collection[str] = ()
    older_than: Age | None = None
    keep: Callable[[Record], object] = lambda _: True
    """A further test, for running and suspended ones only."""


def parse_status(text: str | None) -> Collection[str]:
    if text is None:
        return ()
    if (status := str(text).strip().lower().replace("canceled", "cancelled")) not in STATUSES:
        raise ConfigError(f"{shown(text, 80)} is not a status; they are {', '.join(STATUSES)}")
    return UNFINISHED if status == "unfinished" else (status,)


def cursor_of(place: Place) -> str:
    return "{}-{}".format(*place)


async def parse_cursor(repository: Repository, after: str | None) -> Place:
    """An id stands for the place where that handoff is now."""
    if after is None:
        return _START
    text = str(after).strip().lower()
    if match := _CURSOR.fullmatch(text):
        return int(match[1]), match[2]
    if HANDOFF_ID.fullmatch(text) and (record := (await repository.read(text)).decisive):
        is_by_due_time = record.due_at <= _last_by_due_time(record.queue, await repository.now())
        return record.due_at if is_by_due_time else record.envelope.sent_at, text
    raise ConfigError(f"after takes the cursor of a listed handoff, not {shown(after, 80)}")


async def page(
    repository: Repository, query: Query, after: Place, limit: int
) -> list[tuple[Place, Record]]:
    """Each handoff once, as the record that decides how it stands."""
    now, heads, _ = await repository.survey()
    age = query.older_than
    until = LAST_MOMENT if age is None else to_moment(age, now, "older_than")
    queues = [queue for queue in heads if _is_wanted(queue, query)]
    asleep = {queue.channel for queue in queues if queue.is_local(_SUSPENDED)}
    queues = [queue for queue in queues if not queue.is_local(_SUSPENDED)]
    found: list[tuple[Place, Record]] = []
    while len(found) < limit:
        reads = [_first(repository, queue, query, after, until, now, limit) for queue in queues]
        reads += [_suspended(repository, one, query, after, until, limit) for one in asleep]
        merged = heapq.merge(*await asyncio.gather(*reads), key=itemgetter(0))
        if not (some := [one for one, _ in zip(merged, range(limit), strict=False)]):
            break
        handoffs = await repository.read_all([place[1] for place, _ in some])
        for (place, record), records in zip(some, handoffs, strict=True):
            decisive = records.decisive
            if decisive and (decisive.kind is record.kind or "delivered" in query.statuses):
                found.append((place, record if decisive.kind is record.kind else decisive))
        if len(some) < limit:
            break
        after = some[-1][0]
    return found[:limit]


def _is_wanted(queue: Queue, query: Query) -> bool:
    """A record that has passed its handoff on to the next one is left out, unless asked for."""
    if queue.kind not in RECORD_KINDS or query.channel not in (None, queue.channel):
        return False
    if queue.kind is Kind.PUBLISHER and queue.status == "completed":
        return False
    if query.statuses:
        return queue.status in query.statuses
    return not queue.is_relayed(DeliveryStatus.DELIVERED)


def _last_by_due_time(queue: Queue, now: int) -> int:
    """Up to which due time the queue's own order is that of age."""
    if queue.phase in (Phase.DONE, Phase.DEAD):
        return LAST_MOMENT
    return now if queue.status in _IN_LINE else -1


async def _suspended(
    repository: Repository, channel: str, query: Query, after: Place, until: int, most: int
) -> list[tuple[Place, Record]]:
    """A label outlasts the suspension if a timeout ends that, so the record decides."""
    found: list[tuple[Place, Record]] = []
    prefix = labels.suspended_on(channel)
    past = None if after == _START else Label(labels.while_suspended(channel, *after)[1], "")
    while len(found) < most and (some := await repository.labelled(prefix, most, before=past)):
        for records in await repository.read_all([label.id for label in some]):
            if (record := records.consumer) and record.queue.is_local(_SUSPENDED):
                if record.envelope.sent_at > until:
                    return found
                if query.keep(record):
                    found.append(((record.envelope.sent_at, record.envelope.id), record))
        past = some[-1]
    return found


async def _first(
    repository: Repository,
    queue: Queue,
    query: Query,
    after: Place,
    until: int,
    now: int,
    most: int,
) -> list[tuple[Place, Record]]:
    found: list[tuple[Place, Record]] = []
    if (last := _last_by_due_time(queue, now)) >= 0:
        rows = await repository.oldest(queue, most, min(last, until), BRIEF, after)
        found = [((r.due_at, r.envelope.id), r) for r in await repository.decode(rows)]
    if last < LAST_MOMENT:
        async for rows in repository.pages(queue, _BATCH, _ANY_TIME, since=last + 1):
            records = filter(query.keep, await repository.decode(rows))
            placed = (((r.envelope.sent_at, r.envelope.id), r) for r in records)
            wanted = (one for one in placed if one[0] > after and one[0][0] <= until)
            # A lease that is renewed meanwhile comes a second time.
            found = heapq.nsmallest(most, dict([*found, *wanted]).items(), key=itemgetter(0))
    return found
