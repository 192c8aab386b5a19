"""The one way to the store. It speaks of records and queues, where a store has rows and names."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable, Sequence, Sized
from contextlib import suppress
from functools import reduce
from itertools import accumulate, chain, compress, repeat
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

from handoff_mq.concurrency.batcher import MAX_ITEMS, Batcher, cuts
from handoff_mq.concurrency.clock import Clock, ticks
from handoff_mq.concurrency.retries import BRIEF, NONE, Overrun, RetryBudget, retry, with_retries
from handoff_mq.errors import RowLocked, StoreBusy, StoreUnavailable
from handoff_mq.records import obituaries
from handoff_mq.records.names import new_token
from handoff_mq.records.queues import Phase, Queue, queue_prefix
from handoff_mq.records.records import (
    RECORD_KINDS,
    Record,
    Records,
    change,
    from_row,
    group,
    salvage,
)
from handoff_mq.records.rows import NO_PARTS, Change, PartKey, Parts, Put, Row
from handoff_mq.records.status import Kind, Place, Refused
from handoff_mq.store.commit_order import CommitOrder
from handoff_mq.store.lookout import Lookout, Watch
from handoff_mq.store.patience import PatientCalls, Pulse
from handoff_mq.store.port import Label, Store, Take
from handoff_mq.store.wakeups import Wakeups
from handoff_mq.telemetry.metrics import Metrics

T = TypeVar("T")

_NO_RECORDS = Records()
_PARTS = attrgetter("parts")
_RARE = (
    f"{Phase.DEAD}/",
    queue_prefix(Kind.DELIVERY, Place.JOINING),
    queue_prefix(Kind.CONSUMER, Place.JOINING),
)
"""How the names of the queues of dead letters and of new ordered sends begin."""
_ROW_BYTES = 2048
"""What a row counts for in the size of a batch."""


class Claim(NamedTuple):
    """Move up to `limit` due rows, the longest due first, from one queue to another."""

    source: Queue
    target: Queue
    limit: int


class Survey(NamedTuple):
    """The queues that have rows, as of the store's time `now`."""

    now: int
    heads: dict[Queue, int]
    """The earliest `due_at` of each queue."""
    next_expiry: int | None


class Repository:
    """The store as one event loop uses it.

    Calls that are made at the same time share a round trip, an outage is waited out within the
    caller's `RetryBudget`, and every write wakes the jobs that wait for its queue.
    """

    def __init__(
        self,
        store: Store,
        clock: Clock,
        metrics: Metrics,
        on_open: Callable[[Pulse], Awaitable[None]],
        on_dead: Container[str] = (),
    ) -> None:
        """`on_dead` has the channels that this process itself has declared with that option."""
        self._on_dead = on_dead
        self.store = store
        self.clock = clock
        self.metrics = metrics
        self.wakeups = Wakeups(store, clock)
        self.commit_order = CommitOrder()
        self.moving_lines = asyncio.Lock()
        """Keeps this loop's writers of order keys' lines from failing each other's guards."""
        self.troubled_at = -math.inf
        """When the store last failed us, in `ticks`."""
        self.unreachable_at = -math.inf
        """The same, leaving out waits for a lock."""
        self.pulse, self.waiting = Pulse(), PatientCalls()
        self._on_open = on_open
        self._is_open = False
        self._opening = asyncio.Lock()
        self._writes = Batcher(self._write_batch)
        self._reads = Batcher(self._read_batch)
        self._loads = Batcher(self._load_batch)
        self._lookout = Lookout(lambda rows: self._once(lambda store: store.tokens(rows)))

    async def ask(
        self, question: Callable[[Store], Awaitable[T]], budget: RetryBudget = BRIEF
    ) -> T:
        """Any call on the store that is safe to repeat, for what only one kind of store has."""
        return await with_retries(lambda: self._once(question), budget)

    async def reach(self, budget: RetryBudget = BRIEF, *, writable: bool = False) -> None:
        """Return once the store answers, with its schema made and, if `writable`, no lock held."""

        async def probe(store: Store) -> object:
            return await (store.write([]) if writable else store.now())

        await self.ask(probe, budget)

    async def now(self, budget: RetryBudget = BRIEF) -> int:
        if self.clock.needs_reading:
            await with_retries(lambda: self._read_clock(self.store), budget)
        return self.clock.now()

    async def write(self, change: Change, budget: RetryBudget = BRIEF) -> bool:
        try:
            return (await self._writes.submit([change], change.size))[0]
        except StoreUnavailable as error:
            return await self._write_again(change, error, budget)

    async def write_together(self, changes: Sequence[Change]) -> list[bool]:
        """One try, in as few batches as will hold them. An error says of none that it failed."""
        sizes = [(change.size if change.parts else 0) + _ROW_BYTES for change in changes]
        writes = [self._writes.submit(changes[some], sum(sizes[some])) for some in cuts(sizes)]
        if len(writes) == 1:
            return await writes[0]
        return list(chain.from_iterable(await _all(writes)))

    async def write_all(self, changes: Sequence[Change], budget: RetryBudget) -> list[bool]:
        """Each change stands alone, so one that meets a lock or an error holds up no other."""
        if not changes:
            return []
        if len(changes) > MAX_ITEMS:
            starts = range(0, len(changes), MAX_ITEMS)
            writes = (self.write_all(changes[at : at + MAX_ITEMS], budget) for at in starts)
            return list(chain.from_iterable(await _all(writes)))
        if not any(map(_PARTS, changes)):
            try:
                return await self.write_together(changes)
            except Exception as error:
                if isinstance(error, StoreUnavailable) and not isinstance(error, RowLocked):
                    return await _all([self._write_again(one, error, budget) for one in changes])
                # One change may be to blame, and trying them one by one finds it.
        return await _all(self.write(one, budget) for one in changes)

    async def move(
        self,
        old: Record | None,
        new: Record,
        budget: RetryBudget,
        parts: Parts = NO_PARTS,
        drops: Sequence[PartKey] = (),
    ) -> bool:
        """Replace a record, unless someone else has since it was read."""
        if moved := await self.write(change(old, new, parts, drops), budget):
            self.metrics.written(new)
        return moved

    async def move_all(self, moves: Sequence[tuple[Record, Record]], budget: RetryBudget) -> None:
        applied = await self.write_all([change(old, new) for old, new in moves], budget)
        for (_, new), moved in zip(moves, applied, strict=True):
            if moved:
                self.metrics.written(new)

    async def read(self, handoff_id: str, budget: RetryBudget = BRIEF) -> Records:
        return (await self.read_all([handoff_id], budget))[0]

    async def read_all(self, ids: Sequence[str], budget: RetryBudget = BRIEF) -> list[Records]:
        return await with_retries(lambda: self._reads.submit(ids, len(ids) * _ROW_BYTES), budget)

    async def read_decisive(
        self, ids: Sequence[str], budget: RetryBudget
    ) -> dict[str, Record | None]:
        """Decodes only the record that says how each handoff stands."""
        rows = await self.rows(ids, budget)
        decisive = {row.id: row for kind in RECORD_KINDS for row in rows if row.kind == kind}
        records = await self._decode(list(decisive.values()))
        return dict.fromkeys(ids) | dict(zip(decisive, records, strict=True))

    async def rows(self, ids: Sequence[str], budget: RetryBudget = BRIEF) -> list[Row]:
        """Every row of these handoffs, their mailboxes included."""
        return await self.ask(lambda store: store.read(ids), budget)

    async def until_changed(self, watch: Watch, seconds: float) -> None:
        """May return early, as in an outage, so read the handoff again afterwards."""
        await self._lookout.wait(watch, seconds)

    async def load(
        self, keys: Sequence[PartKey], size: int, budget: RetryBudget = BRIEF
    ) -> list[bytes | None]:
        """`size` is about how many bytes to expect."""
        return await with_retries(lambda: self._loads.submit(keys, size), budget)

    async def part_names(
        self, handoff_id: str, prefix: str, budget: RetryBudget = BRIEF
    ) -> list[str]:
        return await self.ask(lambda store: store.part_names(handoff_id, prefix), budget)

    async def labelled(
        self, prefix: str, limit: int, budget: RetryBudget = BRIEF, before: Label | None = None
    ) -> list[Label]:
        """The labels that begin so, the last first: for one value, the newest first."""
        start = before or Label(prefix + "\x7f", "")
        return await self.ask(lambda store: store.labelled(prefix, start, limit), budget)

    async def claim(
        self, claims: Sequence[Claim], lease_ms: int, *, durable: bool = True
    ) -> list[Record]:
        return await self.decode(await self.claim_rows(claims, lease_ms, durable=durable))

    async def claim_rows(
        self, claims: Sequence[Claim], lease_ms: int, *, durable: bool = True
    ) -> list[Row]:
        """Tried only once, since a claim whose reply is lost has taken rows all the same."""
        takes = [Take(claim.source.name, claim.target.name, claim.limit) for claim in claims]
        return await self.ask(
            lambda store: store.claim(takes, new_token(), lease_ms, durable), NONE
        )

    async def survey(self, prefix: str = "", budget: RetryBudget = BRIEF) -> Survey:
        """One look at the queues whose names start with a `Phase` or a `queue_prefix`."""
        found = await self.ask(lambda store: store.heads(prefix), budget)
        heads = {Queue.named(name): due_at for name, due_at in found.due.items()}
        return Survey(found.now, heads, found.next_expiry)

    async def count(
        self, queues: Sequence[Queue], due_by: int, most: int, budget: RetryBudget = BRIEF
    ) -> list[int]:
        """How many rows of each queue are due. Counting may stop at `most`."""
        if not (names := [queue.name for queue in queues]):
            return []
        return await self.ask(lambda store: store.count(names, due_by=due_by, most=most), budget)

    async def newest(self, queue: Queue, limit: int, budget: RetryBudget = BRIEF) -> list[Row]:
        return await self.ask(lambda store: store.newest(queue.name, limit), budget)

    async def oldest(
        self,
        queue: Queue,
        limit: int,
        due_by: int,
        budget: RetryBudget,
        after: tuple[int, str] = (-1, ""),
    ) -> list[Row]:
        """The first rows past `after`, in the order of `(due_at, id)`."""
        return await self.ask(
            lambda store: store.scan(queue.name, limit, due_by=due_by, after=after), budget
        )

    async def pages(
        self, queue: Queue, size: int, due_by: int, budget: RetryBudget = BRIEF, since: int = -1
    ) -> AsyncIterator[list[Row]]:
        after = (since, "")
        while rows := await self.oldest(queue, size, due_by, budget, after):
            yield rows
            after = rows[-1].due_at, rows[-1].id

    async def erase_unlocked(self, erasures: Sequence[Change], budget: RetryBudget) -> int:
        """Returns how many applied. One whose rows an open transaction is using is passed over."""

        async def erase(one: Change) -> bool:
            try:
                return await self.write(one, NONE)
            except Overrun:
                raise
            except RowLocked:
                return False

        return sum(await self.ask(lambda _: asyncio.gather(*map(erase, erasures)), budget))

    async def overdue(self, limit: int, budget: RetryBudget) -> list[Row]:
        """Rows whose deadline has passed."""
        return await self.ask(lambda store: store.overdue(limit), budget)

    async def decode(self, rows: Sequence[Row]) -> list[Record]:
        """The sound records. A damaged one becomes a dead letter, rather than stopping a job."""
        return await self._decode(rows, keep_salvaged=False)

    async def _decode(self, rows: Sequence[Row], *, keep_salvaged: bool = True) -> list[Record]:
        with suppress(Refused):
            return list(map(from_row, rows))
        records = []
        for row in rows:
            try:
                records.append(from_row(row))
            except Refused as refusal:
                stand_in = await self._salvage(row, refusal)
                records += [stand_in] if keep_salvaged else []
        return records

    async def close(self) -> None:
        await self._lookout.close()
        await self.wakeups.flush()
        await self.store.close()

    async def _salvage(self, row: Row, refusal: Refused) -> Record:
        record, rewrite = salvage(row, self.clock.now(), refusal)
        if await self.write(rewrite):
            self.metrics.written(record)
        return record

    async def _once(self, question: Callable[[Store], Awaitable[T]]) -> T:
        try:
            if not self._is_open:
                await self._open()
            answer = await question(self.store)
            self.pulse.answers += 1
            return answer
        except StoreUnavailable as error:
            if not isinstance(error, RowLocked):
                self.troubled_at = ticks()
            if isinstance(error, StoreBusy):
                self.pulse.beat()
            else:
                self.unreachable_at, self.pulse.outage = ticks(), str(error)
            raise

    async def _open(self) -> None:
        async with self._opening:
            if not self._is_open:
                await self._on_open(self.pulse)
                await self._read_clock(self.store)
                self._is_open = True

    async def _read_clock(self, store: Store) -> None:
        asked_at = ticks()
        self.clock.observe(await store.now(), asked_at)

    async def _write_batch(self, groups: list[Sequence[Change]]) -> list[list[bool]]:
        changes = list(chain.from_iterable(groups))
        if rare := [put for one in changes for put in one.puts if put.row.queue.startswith(_RARE)]:
            changes = await self._completed(changes, rare)
        self.pulse.size = changes[0].size if len(changes) == 1 else 0  # A large one goes alone.
        applied = await self._once(lambda store: store.write(changes))
        self.pulse.beat()
        self.wakeups.written(
            [p.row for one in compress(changes, applied) for p in one.puts if p.row.id != one.erase]
        )
        return _regrouped(applied, groups)

    async def _completed(self, changes: list[Change], rare: list[Put]) -> list[Change]:
        """Adds what only some writes need, and what none of their callers may forget."""
        if dying := [put for put in rare if put.row.queue.startswith(Phase.DEAD)]:
            changes = await self._with_obituaries(changes, dying, self._once)
        return await self.commit_order.applied(
            changes, lambda queue: self._once(lambda store: store.newest(queue, 1))
        )

    async def with_obituary(self, change: Change) -> Change:
        """For a write in a caller's transaction, which does not pass through here."""
        dying = [put for put in change.puts if put.row.queue.startswith(Phase.DEAD)]
        return (await self._with_obituaries([change], dying, self.ask))[0] if dying else change

    async def _with_obituaries(
        self, changes: list[Change], dying: list[Put], ask: Callable[..., Awaitable[list[Row]]]
    ) -> list[Change]:
        """Here, so that every way of dying commits one."""
        channels = {put: name for put in dying if (name := obituaries.channel_of_death(put))}
        ids = {name: obituaries.declaration(name).id for name in channels.values()}
        wanted = {name for name in ids if name in self._on_dead}
        if unsure := [ids[name] for name in ids.keys() - wanted]:
            declared = {row.id for row in await ask(lambda store: store.read(unsure))}
            wanted |= {name for name in ids if ids[name] in declared}

        def extended(one: Change) -> Change:
            added = [obituaries.change_for(p.row) for p in one.puts if channels.get(p) in wanted]
            return reduce(Change.plus, added, one)

        return list(map(extended, changes))

    async def _write_again(self, one: Change, error: StoreUnavailable, budget: RetryBudget) -> bool:
        async def attempt() -> bool:
            if isinstance(error, RowLocked):  # it would hold up every batch that it joined
                return (await self._write_batch([[one]]))[0][0]
            return (await self._writes.submit([one], one.size))[0]

        if await retry(attempt, error, budget):
            return True
        # The first try may have committed before its reply was lost. If so, our token is there.
        ours = one.puts[0].row
        rows = await self.ask(lambda store: store.read([ours.id]), budget)
        return any((row.kind, row.token) == (ours.kind, ours.token) for row in rows)

    async def _read_batch(self, requests: list[Sequence[str]]) -> list[list[Records]]:
        wanted = [handoff_id for ids in requests for handoff_id in ids]
        rows = await self._once(lambda store: store.read(wanted))
        records = await self._decode([row for row in rows if row.kind in RECORD_KINDS])
        return _regrouped(list(map(group(records).get, wanted, repeat(_NO_RECORDS))), requests)

    async def _load_batch(self, requests: list[Sequence[PartKey]]) -> list[list[bytes | None]]:
        wanted = [key for keys in requests for key in keys]
        return _regrouped(await self._once(lambda store: store.load(wanted)), requests)


def _regrouped(answers: list[T], requests: Sequence[Sized]) -> list[list[T]]:
    """One batch's answers, cut into those of each request."""
    ends = list(accumulate(map(len, requests)))
    return [answers[start:end] for start, end in zip([0, *ends], ends, strict=False)]


async def _all(writes: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but an error is raised only once every write has ended."""
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[T], outcomes)


CurrentRepository = Callable[[], Repository]
"""Gives the running loop's repository, to a part that is used from more than one loop."""
