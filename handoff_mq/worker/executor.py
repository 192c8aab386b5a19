"""Starts the work that was claimed, and has its ending recorded, a batch at a time."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import NONE, log_failure
from handoff_mq.concurrency.spawning import follow_tasks
from handoff_mq.concurrency.tasks import WIND_DOWN_SECONDS, cancel, wait_for
from handoff_mq.errors import StoreUnavailable
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.writer import Outbox
from handoff_mq.payloads.packed import state_of
from handoff_mq.payloads.payloads import Preloaded
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import Record
from handoff_mq.steps.observer import Observer
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry import tracing
from handoff_mq.telemetry.metrics import Count, Timing
from handoff_mq.waits.cancels import stopped
from handoff_mq.waits.lending import current_slot
from handoff_mq.worker.admission import Admitted
from handoff_mq.worker.runner import ClaimedCall, Runner
from handoff_mq.worker.slots import Slot, Slots
from handoff_mq.worker.work import Exit, Stop

T = TypeVar("T")

log = logging.getLogger("handoff_mq")

_LONGEST_OVERRUN_SECONDS = 60
"""For how long the thread of a cancelled handler keeps the next of its order key waiting."""
_MOST_ORDERED = 96
"""Completions in one write. The slots that it frees start new heads while the next is written."""


class _Loaded(NamedTuple):
    """What one read finds for a batch that is about to start."""

    states: Preloaded
    stopped_parents: Collection[str] = ()


Loading = asyncio.Task[_Loaded]


@dataclass(eq=False, slots=True)
class _Run:
    """One record that is in the worker."""

    slot: Slot
    call: ClaimedCall
    began: float
    context: contextvars.Context
    """The worker's own or, for traced work, one that has its span."""
    span: AbstractContextManager[None] | None = None


def _has_not_begun(record: Record) -> bool:
    """Whether a child may be stopped with no clean-up, because its parent was cancelled.

    One that has begun is in its parent's list of children, and so gets a cancel of its own.
    """
    return not record.entries if isinstance(record, Execution) else record.status != "unknown"


class Executor:
    """Work that starts together shares one read, and work that returns together shares one write.

    Anything else, such as a failure or a large result, is recorded by a task of its own.
    """

    def __init__(
        self,
        runners: Mapping[str, Runner],
        slots: Slots,
        repository: Repository,
        outbox: Outbox,
        observer: Observer,
    ) -> None:
        self._runners = runners
        self._slots = slots
        self._repository = repository
        self._outbox = outbox
        self._observer = observer
        self._context = contextvars.copy_context()
        self._runs: dict[Slot, _Run] = {}
        self._returned: list[_Run] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_empty = asyncio.Event()
        self._lifetime: asyncio.Task[None] | None = None

    @property
    def occupied(self) -> list[Slot]:
        """The slots of the work that is in the worker, lent or not. Safe from any thread."""
        return list(self._runs.copy())

    @property
    def is_idle(self) -> bool:
        return not self._runs

    def preload(self, records: Sequence[Record]) -> Loading:
        """Begin reading their small states. Whatever this misses, each reads by itself."""

        async def states() -> Preloaded:
            try:
                return await self._outbox.payloads.load_small(direct.load, wanted)
            except StoreUnavailable:
                return {}

        async def load() -> _Loaded:
            if not parents:
                return _Loaded(await states())
            return _Loaded(*await asyncio.gather(states(), stopped(self._repository, parents)))

        direct, wanted = Direct(self._repository, NONE), list(map(state_of, records))
        parents = {record.envelope.parent for record in records if record.envelope.parent}
        return self._spawn(load(), self._context)

    def start(self, admitted: Sequence[Admitted], loading: Loading | None = None) -> None:
        """The leases are held from now on, and the work starts once its states are read."""
        if not admitted:
            return
        self._lifetime = self._lifetime or self._spawn(self._live(), self._context)
        now, began, runs = self._repository.clock.now(), ticks(), []
        for record, slot in admitted:
            call = self._runners[slot.channel].begin(record, slot.work, now)
            run = self._runs[slot] = _Run(slot, call, began, self._context)
            runs.append(run)
        loading = loading or self.preload([record for record, _ in admitted])
        loading.add_done_callback(partial(self._launch, runs), context=self._context.copy())

    def _launch(self, runs: list[_Run], loading: Loading) -> None:
        if error := not loading.cancelled() and loading.exception():
            log_failure(error)
        preloaded, parents = ({}, ()) if error or loading.cancelled() else loading.result()
        is_traced = tracing.is_wanted()
        follow_tasks()
        for run in runs:
            envelope = run.call.lease.record.envelope
            function = partial(run.call.run, preloaded.get(envelope.id))
            if envelope.parent in parents and _has_not_begun(run.call.lease.record):
                run.slot.work.stop(Stop.CANCELLED)
            current_slot.set(run.slot)
            if is_traced or tracing.BAGGAGE in envelope.trace:
                run.context, run.span = (
                    contextvars.copy_context(),
                    self._outbox.tracer.process(envelope),
                )
                run.context.run(run.span.__enter__)
                run.context.run(run.slot.work.start, function, partial(self._exited, run))
            else:
                run.slot.work.start(function, partial(self._exited, run))

    async def _live(self) -> None:
        """Stops all work when the loop closes.

        A closing loop cancels every task, this one too, and that must not count as a handler's
        failure.
        """
        try:
            await asyncio.Future()
        finally:
            for slot in self.occupied:
                slot.work.stop(Stop.SHUTDOWN)

    def _exited(self, run: _Run) -> None:
        run.call.revoke()
        work = run.slot.work
        assert work.exit is not None
        if work.exit.error and self._lifetime and self._lifetime.cancelling():
            work.exit = Exit(stop=Stop.SHUTDOWN)
        if work.exit.error or work.exit.stop:
            self._spawn(self._record_alone(run), run.context)
        else:
            if not self._returned:
                self._spawn(self._complete_together(), self._context)
            self._returned.append(run)

    async def _complete_together(self) -> None:
        runs, self._returned = self._returned, []
        if len(runs) > _MOST_ORDERED and runs[0].call.lease.record.envelope.order:
            runs, self._returned = runs[:_MOST_ORDERED], runs[_MOST_ORDERED:]
            self._spawn(self._complete_together(), self._context)
        now, batch, applied = self._repository.clock.now(), {}, []
        try:
            for run in runs:
                ended = run.slot.work.exit
                if ended and (completing := run.call.completing(ended.value, now)):
                    batch[run] = completing
            self._record_each([run for run in runs if run not in batch])
            runs = list(batch)
            applied = await self._outbox.complete_together(list(batch.values())) if batch else []
        except Exception as error:  # each is tried again alone, and meets its own error there
            log.debug("a batch of completions failed: %r", error)
        finally:
            completed = list(compress(runs, applied))
            self._record_each(set(runs).difference(completed))
        for channel, count in Counter([run.slot.channel for run in completed]).items():
            self._repository.metrics.count(Count.COMPLETED, channel, count)
        at = ticks()
        for run in completed:
            self._close(run, at)
            self._leave(run)

    def _record_each(self, runs: Iterable[_Run]) -> None:
        for run in runs:
            self._spawn(self._record_alone(run), run.context)

    async def _record_alone(self, run: _Run) -> None:
        work = run.slot.work
        assert work.exit is not None
        try:
            try:
                await work.let_clean_up()
                if work.exit.stop is Stop.CANCELLED and run.call.lease.record.envelope.order:
                    await work.wait_out(_LONGEST_OVERRUN_SECONDS)
                await run.call.record(work.exit)
            finally:
                self._close(run, ticks(), work.exit.error_type)
            if work.exit.error:
                self._observer.failed(work.exit.error)
            if work.is_overrunning:  # a thread cannot be killed, so it keeps the slot until it ends
                self._slots.overrun(run.slot)
                await work.wait_out()
        except Exception as error:
            log_failure(error)  # the lease will run out, and the record be taken again
        finally:
            has_failed = work.exit.error is not None or work.is_overdue
            self._leave(run)
            if has_failed and run.slot.size:
                self._slots.memory.collect_after_failure(run.slot.size)

    def _close(self, run: _Run, at: float, error_type: str = "") -> None:
        run.call.release()
        self._repository.metrics.time(
            Timing.PROCESSING, run.slot.channel, at - run.began, error_type
        )
        if run.span:
            if error_type:
                run.context.run(tracing.fail, error_type)
            run.context.run(run.span.__exit__, None, None, None)

    def _leave(self, run: _Run) -> None:
        del self._runs[run.slot]
        self._slots.vacate(run.slot)
        run.slot.work.forget_task()
        if run.slot.size:
            run.slot.work.forget_exit()
        if not self._runs:
            self._is_empty.set()

    def _spawn(self, work: Coroutine[Any, Any, T], context: contextvars.Context) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def finish(self, grace_seconds: float) -> None:
        """Wait for the running work, and then hand the rest back."""
        try:
            await self._until_empty(grace_seconds)
        finally:
            running = [slot.work for slot in self._runs]
            for work in running:
                work.stop(Stop.SHUTDOWN)
                work.is_abandoned = True
            await self._until_empty(WIND_DOWN_SECONDS + 2)
            while self._tasks:  # a cancelled one may leave its work to another
                await cancel(list(self._tasks))
            for work in running:
                if work.task:
                    work.task.cancel()
            for run in self._runs.values():
                run.call.release()

    async def _until_empty(self, seconds: float) -> None:
        if self._runs and seconds:
            self._is_empty.clear()
            await wait_for(self._is_empty, seconds)
