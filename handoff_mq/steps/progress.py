"""What an attempt and its steps share: where progress is written, and whether it still may be."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NoReturn

from handoff_mq.errors import ConfigError, HandoffFailed
from handoff_mq.events.emitter import Emitter
from handoff_mq.outbox.route import Route
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Shelf
from handoff_mq.records.execution import Execution
from handoff_mq.records.status import ERASED, Refused
from handoff_mq.steps.observer import Observer
from handoff_mq.steps.recorder import Recorder
from handoff_mq.steps.staging import Staging
from handoff_mq.steps.step_records import StepRecords
from handoff_mq.steps.uuids import Uuids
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
    state: Any = None
    """What the handler was called with."""
    futile: list[BaseException] = field(default_factory=list)
    """Our own errors that a retry would only meet again, as when a value cannot be stored."""
    completing: set[int] = field(default_factory=set)
    """The tokens of its completions. One in a caller's transaction may yet roll back."""
    fatal: Refused | None = None
    """Why the attempt must end as a dead letter, even if the handler catches the error."""
    emitter: Emitter | None = None
    """Made once there are events."""
    uuids: Uuids | None = None
    """Made once one is asked for."""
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
        """Call it where the handler has nothing left to replay. Returns whether it must stop."""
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
        if self.interruption and not self.lease.is_open:
            self.require_uninterrupted()
        self.lease.require_open()
        if self.completing:
            raise ConfigError("nothing more can be recorded or staged after ctx.complete")

    def require_uninterrupted(self) -> None:
        """Raises what `except Exception` does not catch, in a thread too."""
        if self.interruption:
            raise asyncio.CancelledError(f"the handoff is {self.interruption}")

    def require_not_doomed(self) -> None:
        if self.fatal:
            raise HandoffFailed(self.fatal.reason, self.fatal.detail)

    def doom(self, refusal: Refused) -> NoReturn:
        """End the attempt as a dead letter. The first reason stands."""
        self.fatal = self.fatal or refusal
        raise HandoffFailed(refusal.reason, refusal.detail) from None
