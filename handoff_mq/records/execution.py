"""The execution machine: one unit of work, a publisher's call or a consumer's run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from handoff_mq.events.rules import Stream
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.history import BEHIND_OTHERS, MAX_DETAIL, HistoryLine, backoff, noted
from handoff_mq.records.names import new_token, printable
from handoff_mq.records.queues import CANCELLING, DORMANT, REMOTE_LANE, Queue, lane_for
from handoff_mq.records.status import OPEN, Kind, Place, Reason
from handoff_mq.records.status import ExecutionStatus as S
from handoff_mq.waits.rules.awaited import Awaited, wake_time

KEPT_CHECKPOINTS = 3

_ENDED_BADLY = (S.DEAD, S.CANCELLED, S.DISCARDED)
_UNDONE_BY = (Reason.REJECTED, Reason.EXPIRED, Reason.HANDLER_FAILED)
"""Any other dead letter keeps what its steps did, until an operator discards it."""
_ON_A_MOVE = {"place": None, "is_dormant": False}
_MOVES = {
    S.WAITING: {S.WAITING, S.RUNNING, S.DEAD, S.CANCELLED},
    S.RUNNING: {S.RUNNING, S.WAITING, S.SUSPENDED, S.COMPLETED, *_ENDED_BADLY},
    S.SUSPENDED: {S.SUSPENDED, S.WAITING, S.RUNNING, S.DEAD, S.CANCELLED},
    S.DEAD: {S.WAITING, S.DISCARDED},
    S.COMPLETED: set(),
    S.DISCARDED: set(),
    S.CANCELLED: set(),
}


class Saved(NamedTuple):
    """One of an execution's own checkpoints."""

    number: int
    checkpoint: PayloadRef
    at: int
    position: int
    """The journal's position when it was written."""


class Cancel(NamedTuple):
    """A cancel that has won, and whose clean-up a worker has yet to run."""

    reason: str
    replaced: int
    """The token of the lease. By it, the worker tells this write from a takeover."""


class Ending(NamedTuple):
    """How an execution will end, once a worker has undone its steps."""

    status: str
    reason: str
    detail: str
    spared: int = 0
    """Which undo an operator has given up, counted from the oldest; 0 for none."""


class Execution(Struct, frozen=True):
    """The record of the work itself, over all its attempts. Each move returns a new record."""

    kind: Kind
    envelope: Envelope
    status: S
    due_at: int
    token: int
    place: Place | None = None
    is_dormant: bool = False
    """It is suspended with no timeout. Its `due_at` is when it was suspended."""
    # The fields from here on are stored in the body, under these names.
    reason: Reason | None = None
    detail: str = ""
    history: tuple[HistoryLine, ...] = ()
    created_at: int = 0
    started_at: int = 0
    ended_attempts: int = 0
    failures: int = 0
    """Attempts that count toward `max_attempts`."""
    lapses: int = 0
    """Leases that ran out."""
    margin_ms: int = 0
    """If it was found stale: the time that had to be left. A replay must give it more."""
    refreshes: int = 0
    needs_refresh: bool = False
    refreshed: PayloadRef | None = None
    """What stands in for the sent state after a refresh."""
    checkpoints: tuple[Saved, ...] = ()
    position: int = 0
    """The number of the last journal entry written."""
    entries: int = 0
    """How many journal entries exist, so that a lost one is noticed."""
    result: PayloadRef | None = None
    result_error: Sequence[Any] = ()
    """Why the result could not be stored."""
    reports: bool = False
    """Another service sent it, and is told how it goes."""
    revision: int = 0
    """Rises with each change, and so orders its receipts."""
    remote: bool = False
    """It runs in another store. This record only mirrors the receipts."""
    remote_generation: int = 0
    has_remote_progress: bool = False
    """The execution that it mirrors is dead, and has steps or checkpoints."""
    waits: tuple[Awaited, ...] = ()
    """Its open waits. The journal has them too, so the record is sound without them."""
    has_waited: bool = False
    """It has begun a wait or been suspended, so it may have a mailbox, children or tickets."""
    suspended_at: int = 0
    cancel: Cancel | None = None
    stream: Stream | None = None
    """A summary of what it has emitted."""
    starts: tuple[int, ...] = ()
    """When its last attempts before the one of `started_at` began. The history has their ends."""
    postponements: int = 0
    """Times that its handler has raised `RetryAfter`."""
    is_counted: bool = False
    """While it is called or running, it counts toward its tenant's `per_tenant`."""
    is_idle: bool = False
    """It is running, but only waits in memory."""
    awaited: tuple[str, ...] = ()
    """While it is idle: the ids whose `result()` it waits for, and "" if a wait has a timeout."""
    is_tidy: bool = False
    """Its last attempt has shown that a cancel would have nothing to clean up."""
    undos: int = 0
    """How many of its recorded steps have an undo."""
    ending: Ending | None = None
    failed_step: str = ""
    """The step that failed its last attempt. Its success starts `failures` again."""
    reruns: tuple[str, ...] = ()
    """Steps whose records were given up, and which may run again in front of a decision."""
    by_name_until: int = 0
    """The records up to this position are matched by name alone."""
    arguments: Mapping[str, bytes] | None = None
    """The digests of what a publisher was called with. Format 1 stored none."""
    least_version: int = 0
    """Set by a worker that has found a record of that version, which it does not know."""

    def changed(self, **fields: Any) -> Self:
        return replace(self, **fields)

    @classmethod
    def accepted(cls, envelope: Envelope, now: int) -> Self:
        due_at = min(now, envelope.sent_at)  # so that the inbox keeps the order of sending
        return cls(Kind.CONSUMER, envelope, S.WAITING, due_at, new_token(), created_at=now)

    @classmethod
    def called(cls, envelope: Envelope, lease_end: int) -> Self:
        now = envelope.sent_at
        return cls(Kind.PUBLISHER, envelope, S.RUNNING, lease_end, new_token(), created_at=now)

    @property
    def attempts(self) -> int:
        return self.ended_attempts + (self.status is S.RUNNING)

    @property
    def latest(self) -> PayloadRef:
        """The state that the next attempt is called with."""
        return (
            self.checkpoints[-1].checkpoint
            if self.checkpoints
            else self.refreshed or self.envelope.checkpoint
        )

    @property
    def has_progress(self) -> bool:
        """Whether work is recorded against its state, which may then not be refreshed."""
        return bool(self.checkpoints or self.entries or self.has_remote_progress)

    @property
    def version(self) -> int:
        """The schema version that a worker must know to run it."""
        return max(self.latest.version, self.least_version)

    @property
    def queue(self) -> Queue:
        stage, lane = self.place or str(self.status), ""
        if self.remote:
            lane = REMOTE_LANE
        elif self.kind is Kind.CONSUMER and self.status in OPEN:
            lane = lane_for(self.version, self.lapses, bool(self.envelope.tenant))
            if self.is_dormant and self.status is S.SUSPENDED:
                stage = DORMANT
            elif self.cancel and self.status is S.RUNNING:
                stage = CANCELLING
        return Queue.of(self.kind, stage, self.envelope.channel, lane)

    @property
    def expires_at(self) -> int | None:
        if self.status not in (S.WAITING, S.SUSPENDED) or self.remote:
            return None
        if self.is_winding_up:
            return None
        # A wait is recorded work, after which a state is never refreshed.
        has_records = self.status is S.SUSPENDED and self.entries
        return self.envelope.deadline if has_records else self.envelope.expires_at

    @property
    def is_winding_up(self) -> bool:
        """Only its clean-up or its undos are left, and no deadline stops those."""
        return bool(self.cancel or self.ending)

    def placed(self, place: Place | None, due_at: int) -> Self:
        """Waiting, as it was or as it has just become by falling due."""
        waiting = self.woken(due_at) if self.status is S.SUSPENDED else self
        return waiting.changed(place=place, due_at=due_at, token=new_token())

    def in_order(self) -> Self:
        """For one that has not had its turn in this store: a replay, or another service's send."""
        is_ordered = self.envelope.order and self.kind is Kind.CONSUMER and not self.remote
        return self.placed(Place.JOINING, self.due_at) if is_ordered else self

    def progressed(self, lease_end: int, **changes: Any) -> Self:
        """Running, with something more recorded."""
        return self._move(S.RUNNING, lease_end, **changes)

    def recovered(self) -> Self:
        """It has got past its trouble, so that no longer counts against it."""
        return self.changed(failures=0, postponements=0, failed_step="")

    def completed(self, now: int, **changes: Any) -> Self:
        return self._end(S.COMPLETED, now, **changes)

    def failed(self, now: int, detail: str, max_attempts: int, first_backoff: int) -> Self:
        failures, history = self.failures + 1, noted(self.history, now, "failed", detail)
        failed = self.changed(failures=failures, history=history)
        if failures >= max_attempts:
            return failed.dead(now, Reason.HANDLER_FAILED, detail)
        return failed._end(S.WAITING, now + backoff(first_backoff, failures))

    def handed_back(self, now: int, why: str, delay: int = 0) -> Self:
        """Waiting again, through no fault of the handler: this attempt is not counted."""
        return self._move(S.WAITING, now + delay, history=noted(self.history, now, "returned", why))

    def interrupted(self, now: int, what: str, detail: str = "", **changes: Any) -> Self:
        """Waiting again, with the attempt counted but not held against `max_attempts`."""
        return self._end(S.WAITING, now, history=noted(self.history, now, what, detail), **changes)

    def dead(self, now: int, reason: Reason, detail: str) -> Self:
        detail = printable(detail, MAX_DETAIL)
        if self.undos and reason in _UNDONE_BY and not self.ending:
            return self._undoing(now, Ending(S.DEAD, reason, detail))
        history = noted(self.history, now, "dead", reason)
        return self._end(S.DEAD, now, reason=reason, detail=detail, history=history)

    def refused(self, now: int, reason: Reason, detail: str) -> Self:
        """Dead before the handler was called, so no attempt was made."""
        return self.dead(now, reason, detail).changed(ended_attempts=self.ended_attempts)

    def expired(self, now: int) -> Self:
        where = "suspended" if self.status is S.SUSPENDED else "in the inbox"
        where = BEHIND_OTHERS if self.place is Place.FOLLOWING else where
        return self.dead(now, Reason.EXPIRED, f"the deadline passed while it was {where}")

    def suspended(self, now: int, waits: Sequence[Awaited]) -> Self:
        """It uses no attempt. Its worker has survived it, so earlier crashes no longer count."""
        history = noted(self.history, now, "suspended", ", ".join(w.label for w in waits[:10]))
        marked = self.changed(has_waited=True, suspended_at=now, lapses=0, history=history)
        return marked.still_suspended(waits)

    def still_suspended(self, waits: Sequence[Awaited]) -> Self:
        """It is due at its first timeout, when a worker claims it as it would a retry."""
        wake_at = wake_time(waits)
        due_at = self.suspended_at if wake_at is None else wake_at
        return self._move(S.SUSPENDED, due_at, waits=tuple(waits), is_dormant=wake_at is None)

    def woken(self, now: int) -> Self:
        return self._move(S.WAITING, now)

    def told_to_stop(self, reason: str) -> Self:
        """The new token keeps it from completing. Its worker may still record its clean-up."""
        return self._move(S.RUNNING, self.due_at, cancel=Cancel(reason, self.token))

    def woken_to_stop(self, now: int, reason: str) -> Self:
        """Its handler is called once more, to meet the cancel where it had got to."""
        return self._end(S.WAITING, now, cancel=Cancel(reason, self.token), waits=(), failures=0)

    def cancelled(self, now: int, why: str) -> Self:
        detail = printable(why, MAX_DETAIL)
        if self.undos:
            return self._undoing(now, Ending(S.CANCELLED, Reason.CANCELLED, detail))
        history = noted(self.history, now, "cancelled", why)
        notes = {"reason": Reason.CANCELLED, "detail": detail, "history": history}
        return self._end(S.CANCELLED, now, cancel=None, waits=(), **notes)

    def replayed(self, now: int, envelope: Envelope) -> Self:
        history = noted(self.history, now, "replayed")
        cleared = self.changed(reason=None, detail="", margin_ms=0, least_version=0)
        cleared = cleared.changed(failures=0, lapses=0, refreshes=0, postponements=0)
        return cleared._move(S.WAITING, now, envelope=envelope, history=history).in_order()

    def discarded(self, now: int) -> Self:
        """If it has died in an undo, that one is given up, and the older ones run."""
        spared = self.undos if self.ending else 0
        if self.undos > bool(spared) and self.status is S.DEAD:
            return self._undoing(now, Ending(S.DISCARDED, self.reason or "", self.detail, spared))
        history = noted(self.history, now, "discarded")
        return self._move(S.DISCARDED, now, history=history, cancel=None, ending=None)

    def undone(self, now: int) -> Self:
        """It ends as it was about to. The undoing counts as no attempt."""
        assert self.ending is not None
        status, reason, detail, _ = self.ending
        bare = self.changed(
            ending=None, undos=0, reason=Reason(reason) if reason else None, detail=detail
        )
        if status == S.DEAD:
            ended = bare.dead(now, Reason(reason), detail)
        else:
            ended = bare.discarded(now) if status == S.DISCARDED else bare.cancelled(now, detail)
        return ended.changed(ended_attempts=self.ended_attempts)

    def _undoing(self, now: int, ending: Ending) -> Self:
        history = noted(self.history, now, "undoing", ending.reason)
        cleared = self.changed(reason=None, detail="", failures=0, lapses=0, postponements=0)
        cancel = self.cancel if ending.status == S.DEAD else None  # its clean-up has failed
        return cleared._end(S.WAITING, now, ending=ending, cancel=cancel, waits=(), history=history)

    def _end(self, status: S, due_at: int, **changes: Any) -> Self:
        return self._move(status, due_at, ended_attempts=self.attempts, **changes)

    def _move(self, status: S, due_at: int, **changes: Any) -> Self:
        if status not in _MOVES[self.status]:
            raise RuntimeError(f"an execution cannot go from {self.status} to {status}")
        if self.is_idle and status is not S.RUNNING:
            changes |= {"is_idle": False, "awaited": ()}
        if not self.remote:
            changes["revision"] = self.revision + 1
        return self.changed(status=status, due_at=due_at, token=new_token(), **_ON_A_MOVE | changes)
