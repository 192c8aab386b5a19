"""A process's dealings with the shared limits. They take place on the background loop.

All that its steps ask of one limit at the same time is decided in one guarded write of that limit's
row. `limits/rules/who_goes_next.py` says who goes next.
"""

import asyncio
import concurrent.futures
import contextvars
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import POLL, ticks
from handoff_mq.concurrency.retries import HANDLER, RetryBudget, log_failure
from handoff_mq.concurrency.tasks import WIND_DOWN_SECONDS, wait_for
from handoff_mq.limits.rules import tickets, who_goes_next
from handoff_mq.limits.rules.usage import Holder, Quota, Usage, usage_cell
from handoff_mq.limits.rules.who_goes_next import Ranks
from handoff_mq.ordering.lines import ANY_TIME
from handoff_mq.records.names import new_id
from handoff_mq.records.rows import ABSENT, Row
from handoff_mq.records.status import Refused
from handoff_mq.settings import Settings
from handoff_mq.store import chores
from handoff_mq.store.repository import CurrentRepository, Repository

log = logging.getLogger("handoff_mq")

LONG_WAIT_MS = 5000
"""A step that must wait longer than this is worth suspending."""
_POLL_MS = 25
_QUICK_POLL_MS, _MANY_A_SECOND = 5, 20
"""Where steps are short, a permit that another process gives back must be noticed sooner."""
_TICKETS_SEEN = 4

Done = concurrent.futures.Future[None]


async def read_usage(
    repository: Repository, limit: str, budget: RetryBudget
) -> tuple[Usage | None, int]:
    """Returns a limit's usage and its row's token. An idle limit may have no row."""
    if not (rows := await repository.rows([usage_cell(limit).id], budget)):
        return None, ABSENT
    try:
        return Usage.from_row(rows[0]), rows[0].token
    except Refused as damage:
        log.error("the limit %s counts anew: %s", limit, damage.detail)
        return None, rows[0].token


@dataclass(eq=False)
class Permit:
    """One step's request, which becomes its permit."""

    tokens: int
    tenant: int
    rank: int = 0
    """Given when the request is first looked at, unless it had one when it was suspended."""
    handlers_rank: int = 0
    """The rank of its handler's last permit, or 0 if this is the first."""
    is_return: bool = False
    """Its step has been counted, and only wants back the permit that it lent during a wait."""
    granted: Done = field(default_factory=Done)
    is_long: bool = False
    """It has waited for long, or is going to."""
    was_long: Done = field(default_factory=Done)
    """Ends when `is_long` is first set, so that its step need not keep looking."""
    asked_at: float = field(default_factory=ticks)
    since: int = 0
    """When it was first looked at, by the store's clock."""
    taken_at: int | None = None


class _Release(NamedTuple):
    """A step has ended, or no longer waits."""

    permit: Permit
    used: int | None
    """Its tokens, if they are not its estimate."""


class _Hold(NamedTuple):
    """A `RetryAfter` that names the limit."""

    until: int


class Limiter:
    """Passes the requests and releases of a process's steps on to their limits, from any thread."""

    def __init__(self, repository: CurrentRepository, settings: Settings) -> None:
        self.settings = settings
        self._repository = repository
        self._gates: dict[str, _Gate] = {}
        self._ranks: defaultdict[str, Ranks] = defaultdict(Ranks)
        self._unwritten: set[Done] = set()

    def request(self, limit: str, quota: Quota, permit: Permit) -> None:
        """Asks for a permit. Follow it with `release`, whether or not it is granted."""
        self._tell(limit, quota, lambda gate: gate.waiting.append(permit))

    def release(self, limit: str, quota: Quota, permit: Permit, used: int | None) -> Done | None:
        """Gives a permit back. Returns the future of that write, or None if none is needed."""
        if permit.taken_at is not None and not quota.concurrency and used in (None, permit.tokens):
            return None
        return self._submit(limit, quota, _Release(permit, used))

    def hold(self, limit: str, quota: Quota, until: int) -> Done:
        return self._submit(limit, quota, _Hold(until))

    async def flush(self) -> None:
        """Give the releases and holds a moment to be written, before the connections close."""
        if unwritten := [asyncio.wrap_future(done) for done in self._unwritten.copy()]:
            await asyncio.wait(unwritten, timeout=WIND_DOWN_SECONDS)

    def _submit(self, limit: str, quota: Quota, news: _Release | _Hold) -> Done:
        done = Done()
        done.set_running_or_notify_cancel()  # so that a cancelled caller does not cancel it
        self._unwritten.add(done)
        done.add_done_callback(self._unwritten.discard)
        self._tell(limit, quota, lambda gate: gate.news.append((news, done)))
        return done

    def _tell(self, limit: str, quota: Quota, what: Callable[["_Gate"], None]) -> None:
        def tell() -> None:
            if (gate := self._gates.get(limit)) is None:
                lease_ms, ranks = self.settings.lease_ms, self._ranks[limit]
                gate = self._gates[limit] = _Gate(self._repository, limit, quota, lease_ms, ranks)
                gate.task = asyncio.create_task(gate.run(lambda: self._gates.pop(limit)))
            what(gate)
            gate.changed.set()

        bridge.background_loop().call_soon_threadsafe(tell, context=contextvars.Context())


class _Gate:
    """One limit, for as long as this process has steps that wait for it or hold its permits."""

    def __init__(
        self, repository: CurrentRepository, limit: str, quota: Quota, lease_ms: int, ranks: Ranks
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self.waiting: list[Permit] = []
        self.news: list[tuple[_Release | _Hold, Done]] = []
        self.changed = asyncio.Event()
        self._repository = repository
        self._limit = limit
        self._quota = quota
        self._lease_ms = lease_ms
        self._id = new_id()[:12]
        self._held: set[Permit] = set()
        self._uncounted: list[Permit] = []
        """The permits that were granted without a write, and that the next write must count."""
        self._ranks = ranks
        self._written: tuple[Usage, int] | None = None
        """The row as the last round wrote it, if no other process was using the limit."""

    async def run(self, on_end: Callable[[], object]) -> None:
        while self.waiting or self.news or self._held:
            self.changed.clear()
            try:
                pause_ms = await self._round(self._repository())
            except Exception as error:
                self._fail(error)
                pause_ms = 1000 * POLL
            if pause_ms and (self.waiting or self._held):
                await wait_for(self.changed, pause_ms / 1000)
        on_end()

    def _fail(self, error: Exception) -> None:
        """Waiting steps get the error. What was to be given back comes back with time."""
        log_failure(error)
        for permit in self.waiting:
            permit.granted.set_exception(error)
        for news, done in self.news:
            if isinstance(news, _Release):
                self._held.discard(news.permit)
            done.set_result(None)
        self.waiting, self.news = [], []

    async def _round(self, repository: Repository) -> float:
        """Reads the limit, applies the releases and holds, grants what it can, and writes.

        Returns the ms until the next round is needed, unless something happens sooner.
        """
        await repository.now(HANDLER)  # so that no step can come while a guess is in use
        usage, token, suspended = await self._read(repository)
        first_tickets = await chores.read(repository, tickets.Ticket, suspended, HANDLER)
        usage, now = usage or Usage(self._quota), repository.clock.now()
        usage.quota, news = self._quota, self.news.copy()
        usage.move_to(now)
        is_changed = [self._apply(one, usage, now) for one, _ in news]
        for permit in self._uncounted:
            who_goes_next.count(permit, usage, now)
        rivals = {ticket.tenant for ticket in first_tickets.values()}
        for permit in self.waiting:
            permit.since = permit.since or now
            permit.rank = permit.rank or self._ranks.assign(permit, usage.served, rivals)
        first_suspended = suspended[0].due_at if suspended else ANY_TIME
        self.waiting = self._ranks.in_turn(self.waiting, first_suspended)
        granted, room_at = who_goes_next.choose(
            self.waiting, usage, self._id, len(self._held), first_suspended, now
        )
        self._mark_long(len(granted), usage, first_suspended, room_at - now)
        if self._fits_share(usage, len(granted), now):
            self._grant(granted, now)
            self._uncounted, granted = self._uncounted + granted, []
        staying = [p for p in self.waiting[len(granted) :] if p.rank <= first_suspended]
        is_changed.append(self._keep_share(usage, len(granted), staying, now))
        if any(is_changed) or granted or self._uncounted:
            write = usage.change(self._limit, token, now=now)
            if not await repository.write(write, HANDLER):
                return 0
            if usage.holders.keys() == {self._id}:
                self._written = usage, write.puts[0].row.token
        self._uncounted = []
        self._grant(granted, now)
        for _, done in news:
            done.set_result(None)
        del self.news[: len(news)]
        if not self.waiting:
            return self._lease_ms // 5
        poll_ms = _QUICK_POLL_MS if usage.recent.used > _MANY_A_SECOND else _POLL_MS
        next_at = room_at if room_at > now else now + poll_ms
        return min(max(next_at - repository.clock.now(), 1), 1000 * POLL, self._lease_ms // 5)

    async def _read(self, repository: Repository) -> tuple[Usage | None, int, list[Row]]:
        """Returns the usage, its token, and the first tickets.

        With nothing to grant, it takes the row to be as we wrote it. If not, our write fails.
        """
        written, self._written = self._written, None
        if written and not self.waiting:
            return *written, []
        (usage, token), suspended = await asyncio.gather(
            read_usage(repository, self._limit, HANDLER),
            repository.oldest(tickets.queue_of(self._limit), _TICKETS_SEEN, ANY_TIME, HANDLER),
        )
        return usage, token, suspended

    def _fits_share(self, usage: Usage, more: int, now: int) -> bool:
        """Whether so many more permits are already ours in the store, and so need no write."""
        share = usage.holders.get(self._id)
        if share is None or self._quota.calls or self._quota.tokens:
            return False
        return len(self._held) + more <= share.permits and share.until - now > self._lease_ms // 2

    def _grant(self, permits: list[Permit], now: int) -> None:
        for permit in permits:
            self.waiting.remove(permit)
            self._ranks.note_turn(permit.tenant)
            if self._quota.concurrency:
                self._held.add(permit)
            permit.taken_at = now
            permit.granted.set_result(None)

    def _apply(self, news: _Release | _Hold, usage: Usage, now: int) -> bool:
        """Returns whether it has changed the rates or the hold."""
        if isinstance(news, _Hold):
            usage.held_until = max(usage.held_until, news.until)
            return True
        permit, used = news
        self._held.discard(permit)
        if permit in self.waiting:
            self.waiting.remove(permit)
        rate = self._quota.tokens
        if rate is None or permit.taken_at is None or used in (None, permit.tokens):
            return False
        usage.tokens.correct(permit.taken_at, (used or 0) - permit.tokens, rate, now)
        return True

    def _mark_long(self, start: int, usage: Usage, first_suspended: int, wait_ms: int) -> None:
        """Marks the waiting steps from `start` on whose handlers are worth suspending.

        A step that will start within seconds stays in memory, so that no permit waits for a handler
        to wake. So does one whose handler has begun, if only suspended steps are ahead of it, since
        its replay is dear.
        """
        soon = 2 * usage.recent.used * (wait_ms <= 0)
        for ahead, permit in enumerate(self.waiting[start:]):
            is_slow = ahead >= soon and max(ticks() - permit.asked_at, wait_ms) > LONG_WAIT_MS
            permit.is_long = is_slow or (permit.rank > first_suspended and not permit.handlers_rank)
            if permit.is_long and not permit.was_long.done():
                permit.rank = who_goes_next.rank_after_long_wait(permit, usage.served)
                permit.was_long.set_result(None)

    def _keep_share(self, usage: Usage, granted: int, staying: list[Permit], now: int) -> bool:
        """Puts our share of the concurrency in `usage`. Returns whether it must be written."""
        if not self._quota.concurrency:
            return False
        old = usage.holders.pop(self._id, Holder(0, 0, ANY_TIME))
        first = (staying[0].tenant, staying[0].since) if staying else ()
        new = Holder(len(self._held) + granted, len(staying), now + self._lease_ms, *first)
        if new.permits or new.waiting:
            usage.holders[self._id] = new
        is_stale = new.until - old.until >= self._lease_ms // 6
        return is_stale or old._replace(until=new.until) != new
