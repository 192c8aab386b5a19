"""What an attempt and its steps share: where progress is written, and whether it still may be."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NoReturn

from handoff_mq.concurrency.clock import GLANCE
from handoff_mq.concurrency.lineage import Trunk
from handoff_mq.concurrency.settling import settle
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.errors import ConfigError, HandoffFailed
from handoff_mq.events.emitter import Emitter
from handoff_mq.outbox.route import Route
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Shelf
from handoff_mq.records.execution import Execution
from handoff_mq.records.status import ERASED, Refused
from handoff_mq.steps.observer import Observer
from handoff_mq.steps.open_steps import OpenStep, OpenSteps
from handoff_mq.steps.recorder import Recorder
from handoff_mq.steps.staging import Staging
from handoff_mq.steps.step_records import StepRecords
from handoff_mq.store.leases import Lease


class Interruption(StrEnum):
    """Why a handler is being stopped."""

    SUSPENDED = "suspended"
    CANCELLED = "cancelled"
    UNDONE = "being undone"


@dataclass(eq=False, slots=True)
class Progress:
    """One attempt's means of recording, and what can forbid it."""

    route: Route
    lease: Lease[Execution]
    records: StepRecords
    recorder: Recorder
    payloads: Payloads
    shelf: Shelf
    staging: Staging
    observer: Observer
    backoff_ms: int
    trunk: Trunk
    state: Any = None
    """What the handler was called with."""
    open: OpenSteps = field(default_factory=OpenSteps)
    futile: list[BaseException] = field(default_factory=list)
    """Our own errors that a retry would only meet again, as when a value cannot be stored."""
    completing: set[int] = field(default_factory=set)
    """The tokens of its completions. One in a caller's transaction may yet roll back."""
    fatal: Refused | None = None
    """Why the attempt must end as a dead letter, even if the handler catches the error."""
    emitter: Emitter | None = None
    """Made once there are events."""
    interruption: Interruption | None = None
    is_cancel_delivered: bool = False
    """The handler's own task has been cancelled."""

    @property
    def may_clean_up(self) -> bool:
        """Whether the steps in the handler's `finally` and `except` blocks are to run."""
        cancel = self.lease.record.cancel
        is_erased = cancel is not None and cancel.reason == ERASED
        return self.interruption is Interruption.CANCELLED and not is_erased

    def notice_stop(self) -> bool:
        """Starts the interruption if the handoff is cancelled or to be undone, and says if there is
        one.

        Call it only where the handler has nothing left to replay.
        """
        record = self.lease.record
        if record.is_winding_up and not self.interruption:
            self.interruption = Interruption.UNDONE if record.ending else Interruption.CANCELLED
        return bool(self.interruption)

    @property
    def checkpoint_position(self) -> int:
        """Where the journal stood at the latest checkpoint."""
        checkpoints = self.lease.record.checkpoints
        return checkpoints[-1].position if checkpoints else 0

    def require_active(self) -> None:
        """Raises unless the attempt may still record and stage."""
        if self.interruption and not self.lease.is_open:
            self.require_uninterrupted()
        self.lease.require_open()
        if self.completing:
            raise ConfigError("nothing more can be recorded or staged after ctx.complete")

    def require_uninterrupted(self) -> None:
        """Raises `CancelledError` if the handler is being stopped, in a thread too.

        That error gets past an `except Exception` in the handler.
        """
        if self.interruption:
            raise asyncio.CancelledError(f"the handoff is {self.interruption}")

    async def heed_interruption(self, step: OpenStep) -> None:
        """Cancels the step's caller if the handler is being stopped.

        A clean-up goes on. So does a call inside another step, since that one may have to finish.
        """
        if not self.interruption or step.is_clean_up or self.open.current():
            return
        task, main = step.call.origin.task, self.trunk.task
        is_a_branch = task and main and task.get_loop() is main.get_loop()
        if task and is_a_branch and self.may_clean_up and not task.cancelling():
            # The worker is about to cancel the handler, which may pass that on to this task. We
            # wait for it, since two cancels would cut off the task's clean-up.
            pauses = poll_pauses(GLANCE)
            while not self.is_cancel_delivered and self.lease.is_open:
                await asyncio.sleep(next(pauses))
            await settle(self.trunk)
            task.cancel()
            await asyncio.sleep(0)
        self.require_uninterrupted()

    def without_retry(self, error: Exception) -> Exception:
        """Returns the error, which makes a dead letter at once if it ends the handler."""
        self.futile.append(error)
        return error

    def require_not_doomed(self) -> None:
        if self.fatal:
            raise HandoffFailed(self.fatal.reason, self.fatal.detail)

    def doom(self, refusal: Refused) -> NoReturn:
        """Makes the attempt a dead letter, even if it catches this. The first reason stands."""
        self.fatal = self.fatal or refusal
        raise HandoffFailed(refusal.reason, refusal.detail) from None
