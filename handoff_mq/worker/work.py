"""Runs an application's code so that it can be stopped: by a timeout, a lost lease or shutdown."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.spawning import Scope, current_scope
from handoff_mq.concurrency.threads import call_soon
from handoff_mq.records.endings import How
from handoff_mq.steps.causes import ungrouped
from handoff_mq.store.leases import Lease, LeaseKeeper, R
from handoff_mq.telemetry import tracing
from handoff_mq.waits.lingering import Lingerers

_CLEAN_UP_SECONDS = 1


class Stop(Enum):
    """Why work was stopped from outside."""

    TIMEOUT = auto()
    LEASE_LOST = auto()
    SHUTDOWN = auto()
    SUSPENDED = auto()
    CANCELLED = auto()

    @property
    def how(self) -> How:
        return _HOW.get(self, How.STOPPED)


_HOW = {Stop.TIMEOUT: How.TIMED_OUT, Stop.SUSPENDED: How.SUSPENDED, Stop.CANCELLED: How.CANCELLED}


class Exit(NamedTuple):
    """The work returned a value, raised an error, or was stopped."""

    value: Any = None
    error: BaseException | None = None
    stop: Stop | None = None

    @property
    def error_type(self) -> str:
        """Why the work failed or was stopped, as spans and metrics name it."""
        if self.error:
            return tracing.error_type(self.error)
        return self.stop.name.lower() if self.stop and self.stop is not Stop.SUSPENDED else ""


class Work:
    """The application's code that is running for one claimed record, in one task of its own."""

    def __init__(self, channel: str, loop: asyncio.AbstractEventLoop) -> None:
        self.channel = channel
        self.exit: Exit | None = None
        """Set once, by whichever comes first: the function's end, or a stop."""
        self._loop = loop
        self._on_exit: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timeout_ms = 0
        self._deadline: float | None = None
        self._left_ms: float | None = None
        """What is left of its timeout, while that stands still."""
        self._cut_off: Stop | None = None
        self._outlasts_stop = False
        self._leaving: asyncio.Future[None] | None = None
        self.clean_up_seconds: float = _CLEAN_UP_SECONDS
        """How long it has for its `finally` blocks once it is stopped."""
        self.late_error: BaseException | None = None
        """What it raised after it was stopped."""
        self.lease: Lease[Any] | None = None
        self.lingerers: Lingerers | None = None
        self.held_at = 0.0
        """When it took its lease, in `ticks`."""
        self.is_abandoned = False
        """The worker is leaving, and will not wait for the work."""
        self.task: asyncio.Task[None] | None = None
        """The work, which can outlast a stop: a thread cannot be killed."""

    def hold(self, keeper: LeaseKeeper, record: R) -> Lease[R]:
        """Keep the record's lease alive. Losing it stops the work."""
        lease = self.lease = keeper.hold(record, self.lose_lease)
        self.held_at = lease.renewed_at
        return lease

    @property
    def is_overrunning(self) -> bool:
        return (task := self.task) is not None and not task.done() and not self.is_abandoned

    @property
    def is_overdue(self) -> bool:
        """Whether its timeout has passed. Safe from any thread."""
        return self._deadline is not None and ticks() > self._deadline

    @property
    def is_hung(self) -> bool:
        """Whether the work is past its timeout and has not stopped when told to."""
        return self._outlasts_stop and self.is_overrunning and self.is_overdue

    async def wait_out(self, seconds: float | None = None) -> None:
        """Until the work has really ended, or the worker leaves."""
        if self.task and self.is_overrunning:
            self._leaving = self._loop.create_future()
            ends = self.task, self._leaving
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    def stop(self, why: Stop) -> None:
        self._end(Exit(stop=why))
        if why is Stop.SHUTDOWN and self._leaving:
            self._leaving.cancel()

    def cut_off(self, why: Stop) -> Stop:
        """From any thread: stop the work, and disregard whatever it returns or raises from now on.

        Returns why it is stopped, which is an earlier reason if there is one.
        """
        earlier = self.exit.stop if self.exit else None
        self._cut_off = self._cut_off or earlier or why
        call_soon(self._loop, self.stop, self._cut_off)
        return self._cut_off

    def suspend(self) -> None:
        """Stops the work, to be recorded as suspended. Any thread may call it."""
        self.cut_off(Stop.SUSPENDED)

    def lose_lease(self) -> None:
        """Stops the work, as its lease is gone. Any thread may call it."""
        call_soon(self._loop, self.stop, Stop.LEASE_LOST)

    def start_timer(self, timeout_ms: int | None) -> None:
        if timeout_ms is not None:
            self._timeout_ms, self._deadline = timeout_ms, ticks() + timeout_ms
            self._timer = self._loop.call_later(timeout_ms / 1000, self._look_at_timer)

    def _look_at_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (deadline := self._deadline) is None or self.exit:
            return  # `resume_timer` has this called again
        if (left_ms := deadline - ticks()) <= 0:
            self.stop(Stop.TIMEOUT)
        else:
            self._timer = self._loop.call_later(left_ms / 1000, self._look_at_timer)

    def pause_timer(self) -> None:
        """Has the timeout stand still until `resume_timer`. Any thread may call either."""
        if (deadline := self._deadline) is not None:
            self._left_ms, self._deadline = deadline - ticks(), None

    def resume_timer(self) -> None:
        if (left_ms := self._left_ms) is not None:
            self._deadline, self._left_ms = ticks() + left_ms, None
            self.call_soon(self._look_at_timer)

    def renew_timer(self) -> None:
        """Gives the work its whole timeout again. Any thread may call it."""
        if self._left_ms is not None:
            self._left_ms = self._timeout_ms
        elif self._deadline is not None:
            self._deadline = ticks() + self._timeout_ms

    def stop_timer(self) -> None:
        self._deadline = self._left_ms = None
        if self._timer:
            self._timer.cancel()

    def call_soon(self, fn: Callable[[], object]) -> None:
        """On the worker's loop, from any thread."""
        call_soon(self._loop, fn)

    def start(self, function: Callable[[], Awaitable[Any]], on_exit: Callable[[], None]) -> None:
        """`on_exit` is called once. For work that is stopped, that is before it is cancelled."""
        if self.exit:
            return on_exit()
        self._on_exit = on_exit
        outside = current_scope.set(Scope(self, contains_exit=True))
        self.task = self._loop.create_task(self._capture(function))
        current_scope.reset(outside)

    async def let_clean_up(self) -> None:
        """Give stopped work a moment for its `finally` blocks."""
        if self.exit and self.exit.stop and self.task and not self.task.done():
            await asyncio.wait([self.task], timeout=self.clean_up_seconds)
            self._outlasts_stop = not self.task.done()

    def forget_exit(self) -> None:
        """Let go of the value or error, which may hold a whole state, once it is recorded."""
        self.exit = self.exit and Exit(stop=self.exit.stop)

    def forget_task(self) -> None:
        """Lets go of an ended task, whose context would keep the attempt in a reference cycle."""
        if self.task and self.task.done():
            self.task = None

    async def _capture(self, function: Callable[[], Awaitable[Any]]) -> None:
        try:
            ended = Exit(await function())
        except BaseException as error:  # a handler's SystemExit must not take the worker along
            ended = Exit(error=ungrouped(error))
            if (self.exit or self._cut_off) and isinstance(error, Exception):
                self.late_error = error
        self._end(ended)

    def _end(self, ended: Exit) -> None:
        if self.exit:
            return
        self.exit = Exit(stop=self._cut_off) if self._cut_off else ended
        if self._timer:
            self._timer.cancel()
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            on_exit()
        if self.exit.stop and self.task:
            self.task.cancel()
