"""Wakes the executions that are suspended for a limit, by rank, as that limit has room.

Each has left a ticket, which is a chore whose due time is its rank. `limits/rules/who_goes_next.py`
gives the ranks. Waking promises nothing, as the step asks again. So waking one too many only costs
a call of a handler.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.limits.limiter import LONG_WAIT_MS, read_usage
from handoff_mq.limits.rules.tickets import Ticket, is_ticket_queue
from handoff_mq.limits.rules.usage import Quota, Usage
from handoff_mq.ordering.lines import ANY_TIME
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import Records, change, removal
from handoff_mq.records.rows import Change, Row
from handoff_mq.records.status import ExecutionStatus
from handoff_mq.store import chores
from handoff_mq.store.chores import Again, Duty
from handoff_mq.store.repository import Repository

_BATCH = 200
_LOOK_MS = 100
_UNKNOWN = Quota(concurrency=10)
"""For a limit whose row has been pruned. The first step that asks writes it again."""

Declared = Mapping[str, Quota]
"""This process's own limits. They count before a row's, which is out of date after a deploy."""


class TicketCaller:
    """Carries out tickets, in every worker and relay. As its time is a rank, each is always due."""

    def __init__(self, repository: Repository, declared: Declared) -> None:
        self.duty = Duty(lambda queue, _: is_ticket_queue(queue), self._do, self._has_work_soon)
        self._repository = repository
        self._declared = declared

    async def _do(self, queues: Sequence[Queue]) -> Again:
        times, now = await asyncio.gather(*map(self._call, queues)), self._repository.clock.now()
        return {
            queue: min(max(at, now + 1), now + 5 * _LOOK_MS)
            for queue, at in zip(queues, times, strict=True)
            if at is not None
        }

    async def _has_work_soon(self, queues: Sequence[Queue]) -> bool:
        """`drain` waits no longer for a limit than a step would in memory."""
        times = await room_times(self._repository, queues, self._declared)
        return any(at <= self._repository.clock.now() + LONG_WAIT_MS for at in times)

    async def _call(self, queue: Queue) -> int | None:
        """Wakes those that fit one limit. Returns when to look again, or None if none is left."""
        repository = self._repository
        usage, now = await _usage(repository, queue, self._declared)
        room_at = usage.room_at(0, now)
        most = _wanted(usage) if room_at <= now else 0
        if not (tickets := await _first(repository, queue, max(most, 1))):
            return None
        if most <= 0:
            return room_at if room_at > now else now + _LOOK_MS
        found = await repository.read_all([one.handoff for one in tickets.values()], ENDLESS)
        changes, room_at = _wakings(zip(tickets.items(), found, strict=True), queue, usage, now)
        await repository.write_all(changes, ENDLESS)
        return max(room_at, now + _LOOK_MS) if changes else room_at


async def room_times(
    repository: Repository, queues: Iterable[Queue], declared: Declared
) -> list[int]:
    """For each limit that is waited for, when its first ticket fits, if time alone decides that."""
    times = []
    for queue in filter(is_ticket_queue, queues):
        usage, now = await _usage(repository, queue, declared)
        first = next(iter((await _first(repository, queue, 1)).values()), None)
        if _wanted(usage) > 0:
            times.append(usage.room_at(first.tokens, now) if first else now)
    return times


async def _usage(repository: Repository, queue: Queue, declared: Declared) -> tuple[Usage, int]:
    usage = (await read_usage(repository, queue.channel, ENDLESS))[0] or Usage(_UNKNOWN)
    usage.quota = declared.get(queue.channel, usage.quota)
    usage.move_to(now := await repository.now(ENDLESS))
    return usage, now


def _wanted(usage: Usage) -> int:
    """Counts how many to wake: enough for the free permits, and for the next second's."""
    if not usage.quota.concurrency:
        return _BATCH
    in_memory = sum(share.waiting for share in usage.holders.values())
    ahead = max(usage.recent.used - usage.quota.concurrency, 0)
    return min(usage.free_permits + ahead - in_memory, _BATCH)


async def _first(repository: Repository, queue: Queue, most: int) -> dict[Row, Ticket]:
    rows = await repository.oldest(queue, most, ANY_TIME, ENDLESS)
    return await chores.read(repository, Ticket, rows)


def _wakings(
    holders: Iterable[tuple[tuple[Row, Ticket], Records]], queue: Queue, usage: Usage, now: int
) -> tuple[list[Change], int]:
    """Returns the writes that wake those that fit, and when the first of the others will."""
    changes = []
    for (row, ticket), records in holders:
        spent, old = removal(row), records.consumer
        is_suspended = old and old.status is ExecutionStatus.SUSPENDED
        waits = old.waits if old and is_suspended else ()
        if not (old and any(wait.is_for_limit(queue.channel) for wait in waits)):
            changes.append(spent)  # it has been cancelled, or woken by something else
            continue
        if (room_at := usage.room_at(ticket.tokens, now)) > now:
            return changes, room_at
        usage.take(ticket.tokens, now)
        # As old as its send, so that it does not wait behind work that would only suspend too.
        woken = change(old, old.woken(min(old.envelope.sent_at, now)))
        changes.append(spent._replace(puts=(*woken.puts, *spent.puts)))
    return changes, now
