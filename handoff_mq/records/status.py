"""The states of the two machines, and the reasons for a dead letter.

The values of these enums are stored, so none may ever change.
"""

from collections.abc import Mapping
from enum import StrEnum


class Kind(StrEnum):
    """Which record a row holds. A handoff has at most one each of the first three."""

    PUBLISHER = "publisher"
    DELIVERY = "delivery"
    CONSUMER = "consumer"
    CHORE = "chore"
    CELL = "cell"


class ExecutionStatus(StrEnum):
    """Where the work stands. `execution.py` has the moves between these."""

    WAITING = "waiting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    DEAD = "dead"
    DISCARDED = "discarded"
    CANCELLED = "cancelled"


OPEN = (ExecutionStatus.WAITING, ExecutionStatus.RUNNING, ExecutionStatus.SUSPENDED)
"""An execution in one of these goes on by itself."""


class DeliveryStatus(StrEnum):
    """Where its delivery stands. `delivery.py` has the moves between these."""

    PENDING = "pending"
    SENDING = "sending"
    SENT = "sent"
    DELIVERED = "delivered"
    UNKNOWN = "unknown"
    DEAD = "dead"
    DISCARDED = "discarded"
    CANCELLED = "cancelled"


class Place(StrEnum):
    """Where a pending delivery or a waiting execution stands among those that it must wait for."""

    JOINING = "joining"
    """It has an order key, and has yet to be put in that key's line."""
    FOLLOWING = "following"
    """It is in that line, behind the head."""
    QUEUED = "queued"
    """It is in its tenant's line."""
    CALLED = "called"
    """Its tenant has had a turn, and any worker may claim it."""


class Reason(StrEnum):
    """Why a handoff is a dead letter. `endings.py` decides which one an attempt dies of."""

    EXPIRED = "expired"
    OVERSIZE = "oversize"
    CHECKSUM_MISMATCH = "checksum_mismatch"
    CHECKPOINT_MISSING = "checkpoint_missing"
    UNDECODABLE = "undecodable"
    SCHEMA_MISMATCH = "schema_mismatch"
    BAD_SIGNATURE = "bad_signature"
    KEY_CONFLICT = "key_conflict"
    REJECTED = "rejected"
    HANDLER_FAILED = "handler_failed"
    CRASH_LOOP = "crash_loop"
    STEP_UNKNOWN = "step_unknown"
    STEP_MISMATCH = "step_mismatch"
    UNDO_FAILED = "undo_failed"
    BAD_RESULT = "bad_result"
    DEADLOCK = "deadlock"
    HOP_LIMIT = "hop_limit"
    TOO_OLD = "too_old"
    CANCELLED = "cancelled"
    """The one reason that makes no dead letter."""


ERASED = "its subject was erased"
"""The detail of the one cancel that runs no clean-up and no undo."""


class Refused(Exception):
    """A check failed, and the handoff must become a dead letter."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail


class TooNew(Refused):
    """A later version of a channel's code wrote it, so a worker leaves the work to a newer one."""

    def __init__(self, detail: str, versions: Mapping[str, int]) -> None:
        super().__init__(Reason.SCHEMA_MISMATCH, detail)
        self.versions = versions
        """Those of its writer, by channel, as far as they are known."""
