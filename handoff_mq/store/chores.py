"""The loop that does chores, in every worker and relay. Any number may run, as writes are guarded.

To add a kind of background job, declare its `Chore` and its queue, write one with the change that
calls for it, and add its `Duty` to the table in `processes/supervisor.py`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from handoff_mq.concurrency.retries import ENDLESS, RetryBudget
from handoff_mq.concurrency.tasks import uninterrupted
from handoff_mq.records import cbor
from handoff_mq.records.chores import Chore
from handoff_mq.records.queues import Queue
from handoff_mq.records.records import removal
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.records.status import Refused
from handoff_mq.store.repository import Claim, Repository
from handoff_mq.store.watcher import View, Watcher

log = logging.getLogger("handoff_mq")

C = TypeVar("C", bound=Chore)
Again = Mapping[Queue, int]
"""The queues that need another look, each with the time for it."""

_BATCH = 256


class Duty(NamedTuple):
    """What a process does about one kind of chore."""

    wants: Callable[[Queue, bool], bool]
    """Whether a queue has something to do, given whether its first row is due."""
    do: Callable[[Sequence[Queue]], Awaitable[Again]]
    has_work: Callable[[Sequence[Queue]], Awaitable[bool]] | None = None
    """Tells `drain` whether to wait for these queues, if that takes more than `wants`."""
    ready: Callable[[], Awaitable[None]] | None = None
    """Waits until `do` can succeed."""


class Chores:
    """Does each duty in a task of its own, so that none holds up another."""

    def __init__(self, repository: Repository, watcher: Watcher, duties: Sequence[Duty]) -> None:
        self._clock = repository.clock
        self._duties = duties
        self._doing: set[Duty] = set()
        self.jobs = [partial(self._run, duty, _view(watcher, duty)) for duty in duties]

    @property
    def is_busy(self) -> bool:
        return any(duty.has_work is None for duty in self._doing)

    async def have_work(self, heads: Mapping[Queue, int], now: int) -> bool:
        for duty in self._duties:
            queues = _wanted(duty, heads, now)
            if await duty.has_work(queues) if duty.has_work else queues:
                return True
        return False

    async def _run(self, duty: Duty, view: View) -> None:
        while True:
            # The clock is known only once the store has answered, as it has if there are heads.
            while not (view.heads and (queues := _wanted(duty, view.heads, self._clock.now()))):
                await view.changed([])
            if duty.ready:
                await duty.ready()
            for queue in queues:
                view.take(queue)
            self._doing.add(duty)
            try:
                again = await uninterrupted(duty.do(queues))
            finally:
                self._doing.remove(duty)
            if again:
                await asyncio.sleep((min(again.values()) - self._clock.now()) / 1000)
            for queue in again:
                view.offer(queue, 0)


def _view(watcher: Watcher, duty: Duty) -> View:
    return watcher.view(lambda queue: duty.wants(queue, True))


def _wanted(duty: Duty, heads: Mapping[Queue, int], now: int) -> list[Queue]:
    return [queue for queue, at in heads.items() if duty.wants(queue, at <= now)]


async def read(
    repository: Repository, cls: type[C], rows: Iterable[Row], budget: RetryBudget = ENDLESS
) -> dict[Row, C]:
    """The chores in these rows. A damaged row is dropped, so that it holds up no other."""
    found = {}
    for row in rows:
        try:
            found[row] = msgspec.convert(cbor.loads_own(row.body), cls)
        except (Refused, msgspec.ValidationError) as damage:
            log.error("dropping the damaged %s %s: %s", cls.__name__.lower(), row.id, damage)
            await repository.write(removal(row), budget)
    return found


async def finish(repository: Repository, rows: Iterable[Row]) -> None:
    await repository.write_all(list(map(removal, rows)), ENDLESS)


async def claim_and_do(
    repository: Repository,
    cls: type[C],
    queue: Queue,
    do: Callable[[Mapping[Row, C]], Awaitable[Mapping[Row, int | None]]],
    *,
    claim_ms: int,
    durable: bool = True,
) -> Again:
    """`do` says when each is due again, and the others are done.

    A claim only hides chores for `claim_ms`, so those of a process that dies come back.
    """
    rows = await repository.claim_rows([Claim(queue, queue, _BATCH)], claim_ms, durable=durable)
    times = await do(chores := await read(repository, cls, rows))
    await repository.write_all([_after(row, times.get(row)) for row in chores], ENDLESS)
    return {queue: 0} if len(rows) == _BATCH else {}


def _after(row: Row, due_at: int | None) -> Change:
    return removal(row) if due_at is None else Change([Put(row._replace(due_at=due_at), row.token)])
