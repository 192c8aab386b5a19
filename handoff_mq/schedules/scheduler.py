"""Sends each instant of the application's schedules.

A schedule's position is a cell that says how far it has got. A guarded write moves it on, so no
worker has to lead. An instant is a publisher's call under a key that names it. So one worker makes
the state, and a crash before the position has moved sends nothing twice.
"""

import asyncio
import logging
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

from handoff_mq.concurrency.clock import BEAT
from handoff_mq.context.attempt import Rules
from handoff_mq.context.publisher import PublisherCall
from handoff_mq.outbox.outgoing import Options
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records import cbor, stored
from handoff_mq.records.cells import FOR_GOOD_MS, Cell, board
from handoff_mq.records.durations import to_datetime
from handoff_mq.records.history import backoff
from handoff_mq.records.names import derive_id
from handoff_mq.records.records import has_ended
from handoff_mq.records.rows import ABSENT, Change
from handoff_mq.steps.failures import locate
from handoff_mq.steps.observer import Observer
from handoff_mq.store import cells, notes
from handoff_mq.store.leases import LeaseKeeper
from handoff_mq.store.repository import Repository
from handoff_mq.worker.functions import call
from handoff_mq.worker.specs import ScheduleSpec

log = logging.getLogger("handoff_mq")

SCHEDULES = board(stored.SCHEDULES_CELL)
_LONGEST_RETRY_MS = 60_000


class Position(NamedTuple):
    """How far a schedule has got. Every instant up to `last` has been sent or passed over."""

    channel: str
    name: str
    cron: str
    last: int
    next: int

    @property
    def cell(self) -> Cell:
        """Its cell. A changed expression or zone gets a new one, and so has missed nothing."""
        return Cell.on(stored.SCHEDULES_CELL, self.channel, self.name, self.cron)


async def read(repository: Repository, first: Position) -> tuple[Position, int]:
    """The stored position and its token. If there is none yet, `first` is stored."""
    while not (rows := await repository.rows([first.cell.id])):
        await move(repository, first, ABSENT)
    return Position(*cbor.loads(rows[0].body)), rows[0].token


async def move(repository: Repository, to: Position, expect: int) -> None:
    """Stores a position for good, as a removed schedule looks like one whose workers are away."""
    await repository.write(Change([to.cell.put(to, to.next + FOR_GOOD_MS, expect)]))


async def drop_replaced(repository: Repository, own: Position, crons: Collection[str]) -> None:
    """Deletes the positions that its function has under any expression but these.

    One that is changed back then begins afresh, and does not catch up on what its replacement sent.
    """
    for old in await read_all(repository):
        if (old.channel, old.name) == (own.channel, own.name) and old.cron not in crons:
            await cells.update(repository, old.cell, lambda _: None, empty=None)


async def read_all(repository: Repository) -> list[Position]:
    return [Position(*fields) for fields in await notes.read(repository, SCHEDULES)]


class Scheduler:
    """One schedule, in one worker."""

    def __init__(
        self,
        spec: ScheduleSpec,
        declared: Iterable[ScheduleSpec],
        outbox: Outbox,
        leases: LeaseKeeper,
        observer: Observer,
    ) -> None:
        self._spec = spec
        self._crons = {
            str(one.cron)
            for one in declared
            if (one.route.name, one.name) == (spec.route.name, spec.name)
        }
        self._last: int | None = None
        self._repository = leases.repository()
        self._observer = observer
        self._publisher = PublisherCall(spec.route, outbox, leases, observer, Rules.of(spec.fn))
        self._look_at = self._failures = 0
        self._looking = asyncio.Lock()

    async def run(self) -> None:
        while True:
            await self.catch_up()
            left = (self._look_at - self._repository.clock.now()) / 1000
            await asyncio.sleep(min(left + 0.001, BEAT))

    async def catch_up(self) -> None:
        """Sends instants until none is due, or one has failed and must be tried again later."""
        spec, repository = self._spec, self._repository
        async with self._looking:
            while (now := await repository.now()) >= self._look_at:
                position, token = await self.position()
                instant = spec.cron.first_due(position.last, now, spec.missed)
                if instant is None and position.next > now:
                    self._look_at = position.next
                elif instant is None or await self._send(instant):
                    self._last = instant or now
                    await move(repository, self._at(self._last), token)

    async def position(self) -> tuple[Position, int]:
        """Returns the stored position and its token. The first call ever begins the schedule.

        In a rolling deploy, the workers of two versions drop each other's position. Each then goes
        on from the one that it remembers.
        """
        first = self._at(self._last or await self._repository.now())
        await drop_replaced(self._repository, first, self._crons)
        position, token = await read(self._repository, first)
        self._last = position.last
        return position, token

    def _at(self, last: int) -> Position:
        spec = self._spec
        return Position(
            spec.route.name, spec.name, str(spec.cron), last, next(spec.cron.after(last))
        )

    async def _send(self, instant: int) -> bool:
        """Sends one instant. Returns whether it is done with, as it also is once cancelled."""
        spec, repository = self._spec, self._repository
        key = f"{spec.name}@{to_datetime(instant):%Y-%m-%dT%H:%M:%SZ}"
        try:
            await self._publisher.run(
                key, Options(), partial(call, spec.fn, spec.cron.local(instant))
            )
        except Exception as error:
            records = await repository.read(derive_id(spec.route.name, key))
            if not (records.delivery or (records.publisher and has_ended(records.publisher))):
                self._observer.failed(error)
                self._failures += 1
                pause = min(backoff(int(1000 * BEAT), self._failures), _LONGEST_RETRY_MS)
                self._look_at = repository.clock.now() + pause
                log.error("%s: the schedule failed for %s: %s", spec.route.name, key, locate(error))
                return False
        self._failures = 0
        return True
