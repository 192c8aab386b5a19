"""Claimed records: kept alive from the background loop, and written only under their token."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.batcher import MAX_BYTES, MAX_ITEMS
from handoff_mq.concurrency.clock import Clock, ticks
from handoff_mq.concurrency.lineage import aside
from handoff_mq.concurrency.retries import HANDLER, RetryBudget, log_failure
from handoff_mq.concurrency.tasks import cancel, wait_for
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.errors import LeaseLost, StoreUnavailable
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import change
from handoff_mq.records.rows import NO_PARTS, Change, Parts
from handoff_mq.store.lifeline import Lifeline
from handoff_mq.store.port import Held
from handoff_mq.store.repository import CurrentRepository, Repository

R = TypeVar("R", Delivery, Execution)

_UNCHECKED = "the thread that renews leases has not connected yet"

Advance = Callable[[Repository, R, int], Awaitable[tuple[R, Change]]]
"""From the record and the new end of its lease, makes the next record, and what else to write."""


@dataclass(eq=False)
class _Write(Generic[R]):
    """One write under a lease, from when it is begun."""

    build: Advance[R]
    budget: RetryBudget
    then: Callable[[], None] | None
    may_join: bool
    has_applied: bool = False


async def outliving(work: concurrent.futures.Future[None]) -> None:
    """Wait for work under a lease, which goes on if the caller is cancelled."""
    waited = asyncio.wrap_future(work)
    try:
        await asyncio.shield(waited)
    except asyncio.CancelledError:
        waited.add_done_callback(_log_unless_lost)
        raise


def _log_unless_lost(work: asyncio.Future[None]) -> None:
    """The end of the attempt reports a lost lease, which is often why the caller was cancelled."""
    if not work.cancelled() and (error := work.exception()) and not isinstance(error, LeaseLost):
        log_failure(error)


class Lease(Generic[R]):
    """Usable from any thread or loop. Its writes take turns on the background loop."""

    def __init__(self, keeper: "LeaseKeeper", record: R, on_lost: Callable[[], None]) -> None:
        self.record: R = record
        self.renewed_at: float = ticks()
        self.lost: bool = False
        self.expects_change: bool = False
        """Our own write may be changing the token, so a failed renewal proves nothing."""
        self.on_cancel: Callable[[], None] | None = None
        """Called on the background loop, when the record turns out to have been told to stop."""
        self.rider: Callable[[R], tuple[R, Parts]] | None = None
        """Adds to the record whatever waits to be stored with its next write."""
        self.loop: asyncio.AbstractEventLoop | None = bridge.running_loop()
        """The loop that runs the work."""
        self.clock: Clock = keeper.clock
        self.repository: CurrentRepository = keeper.repository
        self._keeper = keeper
        self._on_lost: Callable[[], None] | None = on_lost
        self._closed = False
        self._writing: dict[concurrent.futures.Future[None], None] = {}
        self._queued: dict[_Write[R], None] = {}
        """Ordered sets of the writes that have not ended: for any thread, and for their loop."""
        self._turn: asyncio.Lock | None = None

    @property
    def is_open(self) -> bool:
        return not (self.lost or self._closed)

    def require_open(self) -> None:
        if self.lost:
            raise LeaseLost(f"another worker has taken over {self.record.envelope.id}")
        if self._closed:
            raise LeaseLost(f"this attempt at {self.record.envelope.id} has ended")

    async def advance(self, build: Advance[R], budget: RetryBudget = HANDLER) -> None:
        """Record progress. Once begun, the write outlives a cancelled caller."""
        await outliving(self.begin(build, budget))

    def begin(
        self,
        build: Advance[R],
        budget: RetryBudget = HANDLER,
        then: Callable[[], None] | None = None,
        *,
        may_join: bool = False,
    ) -> concurrent.futures.Future[None]:
        """Writes are made in the order in which they begin. `then` follows one that applied.

        One that `may_join` becomes part of the write before it, if that is still waiting for its
        turn. So its `build` must not depend on the `then` of a write that may be under way.
        """
        with self._keeper.mutex:
            self.require_open()
            future = aside().run(
                bridge.submit, self._advance(_Write(build, budget, then, may_join))
            )
            self._writing[future] = None
        future.add_done_callback(self._writing.pop)
        return future

    async def _advance(self, write: _Write[R]) -> None:
        self._turn = self._turn or asyncio.Lock()
        self._queued[write] = None
        try:
            async with self._turn:
                while not write.has_applied:
                    await self._try_first()
        finally:
            del self._queued[write]

    async def _try_first(self) -> None:
        """Tries the first of the queued writes once, with those that may join it."""
        repository, batch = self.repository(), list[_Write[R]]()
        lease_end = await repository.now(HANDLER) + self._keeper.lease_ms
        record, parts = self.rider(self.record) if self.rider else (self.record, NO_PARTS)
        changes, size = [Change((), parts)], 0
        try:
            for write in list(islice(self._queued, MAX_ITEMS)):
                if batch and not (write.may_join and write.budget == batch[0].budget):
                    break
                batch.append(write)
                record, rest = await write.build(repository, record, lease_end)
                changes.append(rest)
                if (size := size + rest.size) > MAX_BYTES:
                    break
            self.expects_change = True
            whole = change(self.record, record).plus(*changes)
            if await repository.write(whole, batch[0].budget):
                self.record = record
                for write in batch:
                    write.has_applied = True
                    if write.then:
                        write.then()
            elif not await self._adopt_cancel():
                self.lose()
                self.require_open()
        except Exception:
            if len(batch) == 1:
                raise
            for write in batch:  # one of them may be to blame, so each now goes alone
                write.may_join = False
        finally:
            self.expects_change = False

    async def is_cancelled(self) -> bool:
        """Asks the store. A cancel changes the token, but leaves the lease with its holder."""

        async def in_turn() -> None:
            self._turn = self._turn or asyncio.Lock()
            async with self._turn:
                await self._adopt_cancel()

        await outliving(bridge.submit(in_turn()))
        return isinstance(self.record, Execution) and self.record.cancel is not None

    async def _adopt_cancel(self) -> bool:
        """Takes on the stored token, if a cancel is all that has changed the record."""
        ours = self.record
        if not isinstance(ours, Execution):
            return False
        found = (await self.repository().read(ours.envelope.id, HANDLER)).consumer
        if not (found and found.cancel and found.cancel.replaced == ours.token):
            return False
        self.record = ours.changed(token=found.token, cancel=found.cancel, revision=found.revision)
        if self.on_cancel:
            self.on_cancel()
        return True

    def close(self) -> None:
        """No more progress may be recorded."""
        if not self._closed:
            with self._keeper.mutex:
                self._closed = True

    @property
    def is_writing(self) -> bool:
        return bool(self._writing)

    async def settled(self) -> R:
        """The record, once the writes under way have ended."""
        if self._writing and (writes := list(self._writing)):
            last = asyncio.wrap_future(writes[-1])
            # A failed write raises in the code that asked for it, so it is not raised again here.
            await asyncio.shield(asyncio.gather(last, return_exceptions=True))
        return self.record

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            if on_lost := self._on_lost:
                on_lost()

    def release(self) -> None:
        self.close()
        self.rider = self._on_lost = None
        self._keeper.forget(self)
        for future in self._writing.copy() if self._writing else ():
            future.cancel()


class LeaseKeeper:
    """Renews all the leases of one `HandoffMQ`, and knows whether it could renew another."""

    def __init__(
        self, repository: CurrentRepository, clock: Clock, lease_ms: int, lifeline: Lifeline
    ) -> None:
        self.repository = repository
        self.clock = clock
        self.lease_ms = lease_ms
        self.mutex = threading.Lock()
        self.problem: str | None = _UNCHECKED
        """Why a worker must claim nothing now. It is kept up to date while `stand_by` runs."""
        self._lifeline = lifeline
        self._slow_seconds = max(lease_ms / 4000, 1)
        self._leases: set[Lease[Any]] = set()
        self._workers: list[tuple[asyncio.AbstractEventLoop, Callable[[], None]]] = []
        self._keeping: concurrent.futures.Future[None] | None = None
        self._wake = asyncio.Event()

    @property
    def is_checked(self) -> bool:
        """False while a worker's first try to connect is still under way."""
        return self.problem is not _UNCHECKED

    async def stand_by(self, on_change: Callable[[], None]) -> None:
        """A worker's job: until cancelled, keep a connection open for renewing leases.

        `on_change` is called on the worker's loop whenever `problem` comes or goes.
        """
        worker = asyncio.get_running_loop(), on_change
        with self.mutex:
            self._workers.append(worker)
            self._start()
        try:
            on_change()
            await asyncio.Future()
        finally:
            with self.mutex:
                self._workers.remove(worker)
            call_soon(bridge.background_loop(), self._wake.set)

    def working_loops(self) -> list[asyncio.AbstractEventLoop | None]:
        """The loops of workers, and then those on which publishers hold leases."""
        with self.mutex:
            return [*(loop for loop, _ in self._workers), *(one.loop for one in self._leases)]

    def hold(self, record: R, on_lost: Callable[[], None] = lambda: None) -> Lease[R]:
        """`on_lost` is called on the background loop."""
        lease = Lease(self, record, on_lost)
        with self.mutex:
            self._leases.add(lease)
            if self._keeping is None:
                self._start()
        return lease

    async def rest(self) -> None:
        """On the background loop. Stop using the store now, if nothing needs a lease."""
        with self.mutex:
            keeping = None if self._is_needed() else self._keeping
        if keeping:
            self._wake.set()
            # Work may begin meanwhile, and then the keeper goes on.
            await asyncio.wait([asyncio.wrap_future(keeping)], timeout=1)

    def _start(self) -> None:
        self._keeping = self._keeping or contextvars.Context().run(bridge.submit, self._keep())

    def forget(self, lease: Lease[Any]) -> None:
        with self.mutex:
            self._leases.discard(lease)

    def holds(self, record: R) -> bool:
        with self.mutex:
            return any(lease.record.token == record.token for lease in self._leases)

    async def catch_up(self) -> None:
        """Renew what is overdue, so that this process never takes over its own work."""
        if self._due():
            await asyncio.wrap_future(bridge.submit(self._renew()))

    def _due(self) -> list[Lease[Any]]:
        before = ticks() - self.lease_ms / 5
        with self.mutex:
            return [lease for lease in self._leases if lease.renewed_at < before and not lease.lost]

    async def _keep(self) -> None:
        while True:
            tending = asyncio.create_task(self._lifeline.tend(self._slow_seconds, self._report))
            try:
                await self._renew_while_needed()
            finally:
                await cancel([tending])
                self.problem = _UNCHECKED
            with self.mutex:
                if not self._is_needed():  # a lease may have come while `tending` was ending
                    self._keeping = None
                    return

    def _is_needed(self) -> bool:
        return bool(self._leases) or any(not loop.is_closed() for loop, _ in self._workers)

    def _report(self, problem: str | None) -> None:
        before = self.is_checked, self.problem is None
        self.problem = problem and f"cannot renew leases: {problem}"
        if before != (True, problem is None):
            for loop, on_change in self._workers.copy():
                call_soon(loop, on_change)

    async def _renew_while_needed(self) -> None:
        pause = self.lease_ms / 5000
        while True:
            await wait_for(self._wake, pause)
            with self.mutex:
                if not self._is_needed():
                    return
            try:
                await self._renew()
                pause = self.lease_ms / 5000
            except Exception as error:
                log_failure(error)
                pause = min(self.lease_ms / 20_000, 0.5)

    async def _renew(self) -> None:
        leases = self._due()
        if not leases:
            return
        held = [Held(one.record.envelope.id, one.record.kind, one.record.token) for one in leases]
        asked_at = ticks()
        try:
            # A proxy can drop a connection without a word, and the lease would run out meanwhile.
            async with asyncio.timeout(self._slow_seconds):
                holds = await self._lifeline.renew(held, self.lease_ms)
        except TimeoutError:
            self._lifeline.doubt()
            raise StoreUnavailable("the store did not answer a renewal of leases in time") from None
        doubtful = []
        for lease, asked, still_held in zip(leases, held, holds, strict=True):
            if still_held:
                lease.renewed_at = asked_at
            elif not lease.expects_change and lease.record.token == asked.token:
                doubtful.append(lease)
        await asyncio.gather(*map(_lose_unless_cancelled, doubtful))


async def _lose_unless_cancelled(lease: Lease[Any]) -> None:
    token = lease.record.token
    await lease.is_cancelled()
    if not lease.expects_change and lease.record.token == token:
        lease.lose()
