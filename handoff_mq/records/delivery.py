"""The delivery machine: the outbox row. It knows nothing of how the work went."""

from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from handoff_mq.records.envelope import Envelope
from handoff_mq.records.history import BEHIND_OTHERS, MAX_DETAIL, HistoryLine, backoff, noted
from handoff_mq.records.names import new_token, printable
from handoff_mq.records.queues import Queue, lane_for
from handoff_mq.records.status import DeliveryStatus as S
from handoff_mq.records.status import Kind, Place, Reason

_MOVES = {
    # Acceptance may outrun the confirm, or come after an expiry, and it always wins.
    S.PENDING: {S.SENDING, S.DELIVERED, S.DEAD, S.CANCELLED},
    S.SENDING: {S.SENDING, S.SENT, S.PENDING, S.DELIVERED, S.DEAD, S.UNKNOWN, S.CANCELLED},
    S.SENT: {S.PENDING, S.DELIVERED, S.DEAD, S.CANCELLED},
    S.UNKNOWN: {S.UNKNOWN, S.DELIVERED, S.PENDING, S.DEAD, S.DISCARDED},
    S.DEAD: {S.PENDING, S.DELIVERED, S.DISCARDED},
    S.DELIVERED: set(),
    S.DISCARDED: set(),
    S.CANCELLED: set(),
}


class Delivery(Struct, frozen=True):
    """The record of getting one handoff to its receiver. Each move returns a new record."""

    envelope: Envelope
    status: S
    due_at: int
    token: int
    place: Place | None = None
    # The fields from here on are stored in the body, under these names.
    sink: bool = False
    is_quarantined: bool = False
    """A dead letter that stands for no handoff, and only keeps bytes that had nowhere to go."""
    reason: Reason | None = None
    detail: str = ""
    history: tuple[HistoryLine, ...] = ()
    attempts: int = 0
    """Confirmed publishes, or calls of a sink."""
    failures: int = 0
    lapses: int = 0
    questions: int = 0
    """Times that a sink's provider could not tell."""
    retention: int = 0
    """Of the process that wrote it, where pruning by another would forget its key too soon."""
    message_id: str = ""
    """The broker message that last carried it."""
    calling: bool = False
    """The sink is being called, so a crash from here on leaves the outcome open."""
    exports: int = 0
    """Publishes that may have reached another store. Only a receipt can tell how those ended."""
    senders: Sequence[str] = ()
    """The other services that sent it here, and want receipts."""
    postponements: int = 0
    """Times that its sink has raised `RetryAfter`."""

    def changed(self, **fields: Any) -> Self:
        return replace(self, **fields)

    @property
    def kind(self) -> Kind:
        return Kind.DELIVERY

    @property
    def queue(self) -> Queue:
        lane = ""
        if self.sink:
            lapses = self.lapses if self.status in (S.PENDING, S.SENDING) else 0
            lane = lane_for(self.envelope.checkpoint.version, lapses)
        return Queue.of(Kind.DELIVERY, self.place or self.status, self.envelope.channel, lane)

    @property
    def expires_at(self) -> int | None:
        is_waiting = self.status in (S.PENDING, S.SENT) and not self.exports
        return self.envelope.expires_at if is_waiting else None

    def placed(self, place: Place | None, due_at: int) -> Self:
        """Still pending."""
        return self.changed(place=place, due_at=due_at, token=new_token())

    def exported(self) -> Self:
        return self.changed(exports=self.exports + 1) if self.envelope.sender else self

    def sent(self, now: int, message_id: str) -> Self:
        """Keeps the token, so a receiver that read the record earlier can still accept it."""
        return self.changed(
            status=S.SENT, due_at=now, message_id=message_id, attempts=self.attempts + 1
        )

    def delivered(self, now: int, note: str = "") -> Self:
        history = noted(self.history, now, "delivered", note) if note else self.history
        return self._move(S.DELIVERED, now, reason=None, detail="", history=history)

    def returned(self, now: int, why: str, delay: int = 0) -> Self:
        """Back to the outbox: the broker lost it, its relay died, or it is known not to be sent."""
        history = noted(self.history, now, "returned", why)
        return self._move(S.PENDING, now + delay, history=history, detail="")

    def postponed(self, now: int, delay: int) -> Self:
        """Back to the outbox after an outage, which is not worth a line of history each time."""
        return self._move(S.PENDING, now + delay)

    def dead(self, now: int, reason: Reason, detail: str) -> Self:
        detail, history = printable(detail, MAX_DETAIL), noted(self.history, now, "dead", reason)
        return self._move(S.DEAD, now, reason=reason, detail=detail, history=history)

    def expired(self, now: int) -> Self:
        where = "in the broker" if self.status is S.SENT else "in the outbox"
        where = BEHIND_OTHERS if self.place is Place.FOLLOWING else where
        return self.dead(now, Reason.EXPIRED, f"the deadline passed while it was {where}")

    def replayed(self, now: int, envelope: Envelope) -> Self:
        history = noted(self.history, now, "replayed")
        cleared = self.changed(reason=None, detail="", failures=0, lapses=0, postponements=0)
        pending = cleared._move(S.PENDING, now, envelope=envelope, history=history)
        return pending.placed(Place.JOINING, now) if envelope.order else pending

    def discarded(self, now: int) -> Self:
        return self._move(S.DISCARDED, now, history=noted(self.history, now, "discarded"))

    def cancelled(self, now: int, why: str) -> Self:
        detail, history = printable(why, MAX_DETAIL), noted(self.history, now, "cancelled", why)
        return self._move(S.CANCELLED, now, reason=Reason.CANCELLED, detail=detail, history=history)

    def call_begun(self, lease_end: int) -> Self:
        return self._move(S.SENDING, lease_end, calling=True, attempts=self.attempts + 1)

    def call_failed(self, now: int, detail: str, max_attempts: int, first_backoff: int) -> Self:
        """A sink's call failed, and repeating it is safe."""
        failures = self.failures + 1
        failed = self.changed(failures=failures, history=noted(self.history, now, "failed", detail))
        if failures >= max_attempts:
            return failed.dead(now, Reason.HANDLER_FAILED, detail)
        return failed._move(S.PENDING, now + backoff(first_backoff, failures))

    def unknown(self, now: int, detail: str, ask_in: int) -> Self:
        """A sink's call may or may not have had its effect."""
        detail, history = printable(detail, MAX_DETAIL), noted(self.history, now, "unknown", detail)
        return self._move(S.UNKNOWN, now + ask_in, detail=detail, history=history)

    def still_unknown(self, now: int, first_backoff: int) -> Self:
        questions = self.questions + 1
        return self._move(S.UNKNOWN, now + backoff(first_backoff, questions), questions=questions)

    def _move(self, status: S, due_at: int, calling: bool = False, **changes: Any) -> Self:
        if status not in _MOVES[self.status]:
            raise RuntimeError(f"a delivery cannot go from {self.status} to {status}")
        changes["calling"] = calling
        return self.changed(status=status, due_at=due_at, token=new_token(), place=None, **changes)
