"""Looks in on the handlers that a `Sandbox` runs, to crash them and to hear their assertions."""

import asyncio
import sys
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import GRACE
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.context.attempt import Attempt
from handoff_mq.context.ending import end_attempt
from handoff_mq.records.endings import How, Outcome, Policy
from handoff_mq.records.execution import Execution
from handoff_mq.steps.causes import causes
from handoff_mq.steps.observer import Observer
from handoff_mq.store.leases import Lease

_LOOP_TURNS_TO_A_CALLER = 3
"""How many turns of the event loop a step's error takes to reach the code that called the step."""


class Crash(BaseException):
    """Stands for the death of the process, at a step. A publisher's caller sees it."""


@dataclass
class _Running:
    """An attempt that is under way, and the crash that it has met, if any."""

    attempt: Attempt
    task: asyncio.Task[Any] | None
    crash: Crash | None = None
    was_cancelled: bool = False


class SandboxObserver(Observer):
    """Carries out `crash_at`, and collects the assertions that fail in handlers and sinks."""

    def __init__(self, *, replays: bool) -> None:
        self._replays = replays
        self._replayed: set[tuple[str, int]] = set()
        self.crashes: list[tuple[str, str]] = []
        """The steps and moments at which a crash is still to come."""
        self.assertions: list[BaseException] = []
        self._running: dict[Lease[Execution], _Running] = {}

    async def watch(self, attempt: Attempt, function: Awaitable[Any]) -> Any:
        running = self._running[attempt.lease] = _Running(attempt, asyncio.current_task())
        try:
            return await function
        except Exception:  # `gather` passes on only its first error, and an assertion may be second
            for _ in range(_LOOP_TURNS_TO_A_CALLER):
                await asyncio.sleep(0)
            for error in attempt.steps.setbacks.errors:
                self.failed(error)
            raise
        finally:
            del self._running[attempt.lease]
            if running.crash:  # whatever the function made of it, its process is gone
                await _lapse(running)
                raise running.crash from None

    async def at_step(self, lease: Lease[Execution], step: str, moment: str) -> None:
        running = self._running.get(lease)
        if running is None or running.crash or (step, moment) not in self.crashes:
            return
        self.crashes.remove((step, moment))
        running.crash = Crash(step)
        running.attempt.stop()
        is_in_def = bridge.running_loop() is bridge.started_loop()
        if running.task and running.task is not asyncio.current_task() and not is_in_def:
            running.was_cancelled = running.task.cancel()
        raise running.crash

    async def pause(self, seconds: float) -> None:
        """A sandbox never sleeps."""
        await asyncio.sleep(0)

    def wants_replay(self, lease: Lease[Execution]) -> bool:
        execution = lease.record.envelope.id, lease.record.created_at
        if is_wanted := self._replays and execution not in self._replayed:
            self._replayed.add(execution)
        return is_wanted

    def failed(self, error: BaseException) -> None:
        kinds: list[type[BaseException]] = [AssertionError]
        if pytest := sys.modules.get("pytest"):
            kinds.append(pytest.fail.Exception)
        self.assertions += [cause for cause in causes(error) if isinstance(cause, tuple(kinds))]

    def raise_failed_assertion(self) -> None:
        if self.assertions:
            first = self.assertions[0]
            self.assertions.clear()
            raise first


async def _lapse(running: _Running) -> None:
    """Leave the execution as the end of its lease would."""
    attempt = running.attempt
    if running.task and running.was_cancelled:
        running.task.uncancel()
    # A real crash would end the steps' threads. They cannot be killed, so the retry waits.
    with suppress(TimeoutError):
        await asyncio.wait_for(attempt.steps.open.wait(), 2 * GRACE)
    await end_attempt(attempt.lease, Outcome(How.LAPSED), Policy(), BRIEF)
