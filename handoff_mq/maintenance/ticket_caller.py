"""Wakes the executions that are suspended for a limit, in the order of their ranks, as it has room.

Waking promises nothing: the step asks again. So waking one too many only costs a call of a handler.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.concurrency.tasks import uninterrupted
from handoff_mq.model.queues import Queue
from handoff_mq.model.records import Records, change, erasure
from handoff_mq.model.rows import Change, Row
from handoff_mq.model.status import ExecutionStatus
from handoff_mq.model.tickets import Ticket, is_ticket_queue
from handoff_mq.model.usage import Quota, Usage
from handoff_mq.storage.limiter import LONG_WAIT_MS, read_usage, ticket_of
from handoff_mq.storage.lines import ANY_TIME
from handoff_mq.storage.repository import Repository
from handoff_mq.storage.watcher import Watcher

_BATCH = 200
_LOOK_MS, _LONGEST_PAUSE_MS = 100, 500
_UNKNOWN = Quota(concurrency=10)
"""For a limit whose row has been pruned. The first step that asks writes it again."""

Declared = Mapping[str, Quota]
"""This process's own limits. They count before a row's, which is out of date after a deploy."""


class TicketCaller:
    """Runs in every worker and relay, and does nothing while no execution waits for a limit."""

    def __init__(self, repository: Repository, watcher: Watcher, declared: Declared) -> None:
        self._repository = repository
        self._declared = declared
        self._view = watcher.view(is_ticket_queue)

    async def run(self) -> None:
        while True:
            while not (queues := list(self._view.heads)):
                await self._view.changed([])
            times = await uninterrupted(asyncio.gather(*map(self._call, queues)))
            pause_ms = min(times) - self._repository.clock.now()
            await asyncio.sleep(min(max(pause_ms, 1), _LONGEST_PAUSE_MS) / 1000)

    async def has_work_soon(self, queues: Iterable[Queue]) -> bool:
        """For `drain`, which waits no longer for a limit than a step would in memory."""
        times = await room_times(self._repository, queues, self._declared)
        return any(at <= self._repository.clock.now() + LONG_WAIT_MS for at in times)

    async def _call(self, queue: Queue) -> int:
        """Returns when to look again."""
        repository = self._repository
        usage, now = await _usage(repository, queue, self._declared)
        if (room_at := usage.room_at(0, now)) > now:
            return room_at
        if (most := _wanted(usage)) <= 0:
            return now + _LOOK_MS
        if not (rows := await repository.oldest(queue, most, ANY_TIME, ENDLESS)):
            self._view.take(queue)
            return now + _LOOK_MS
        changes, room_at = _wakings(await _holders(repository, rows), queue.channel, usage, now)
        await repository.write_all(changes, ENDLESS)
        return max(room_at, now + _LOOK_MS) if changes else room_at


async def room_times(
    repository: Repository, queues: Iterable[Queue], declared: Declared
) -> list[int]:
    """For each limit that is waited for, when its first ticket fits, if time alone decides that."""
    times = []
    for queue in filter(is_ticket_queue, queues):
        usage, now = await _usage(repository, queue, declared)
        rows = await repository.oldest(queue, 1, ANY_TIME, ENDLESS)
        if _wanted(usage) > 0:
            times.append(usage.room_at(ticket_of(rows[0]).tokens, now) if rows else now)
    return times


async def _usage(repository: Repository, queue: Queue, declared: Declared) -> tuple[Usage, int]:
    usage = (await read_usage(repository, queue.channel, ENDLESS))[0] or Usage(_UNKNOWN)
    usage.quota = declared.get(queue.channel, usage.quota)
    usage.move_to(now := await repository.now(ENDLESS))
    return usage, now


def _wanted(usage: Usage) -> int:
    """Enough for the free permits and, where steps are short, for those of the next second."""
    if not usage.quota.concurrency:
        return _BATCH
    in_memory = sum(share.waiting for share in usage.holders.values())
    ahead = max(usage.recent.used - usage.quota.concurrency, 0)
    return min(usage.free_permits + ahead - in_memory, _BATCH)


async def _holders(
    repository: Repository, rows: Sequence[Row]
) -> list[tuple[Row, Ticket, Records]]:
    found = list(map(ticket_of, rows))
    records = await repository.read_all([ticket.handoff for ticket in found], ENDLESS)
    return list(zip(rows, found, records, strict=True))


def _wakings(
    holders: Sequence[tuple[Row, Ticket, Records]], limit: str, usage: Usage, now: int
) -> tuple[list[Change], int]:
    """Also returns when the first that does not fit will."""
    changes = []
    for row, ticket, records in holders:
        spent, old = erasure(row.id, {row.kind: row.token}), records.consumer
        is_suspended = old and not old.newer_queue and old.status is ExecutionStatus.SUSPENDED
        waits = old.waits if old and is_suspended else ()
        if not (old and any(wait.is_for_limit(limit) for wait in waits)):
            changes.append(spent)  # it has been cancelled, or woken by something else
            continue
        if (room_at := usage.room_at(ticket.tokens, now)) > now:
            return changes, room_at
        usage.take(ticket.tokens, now)
        # As old as its send, so that it does not wait behind work that would only suspend too.
        woken = change(old, old.woken(min(old.envelope.sent_at, now)))
        changes.append(spent._replace(puts=(*woken.puts, *spent.puts)))
    return changes, now
