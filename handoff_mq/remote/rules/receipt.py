"""What services with stores of their own tell each other about a handoff.

A receipt tells the sender how the handoff stands at its receiver. A request is a signal or a cancel
that the sender forwards in an envelope, and a verdict in a receipt says whether it won.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from handoff_mq.payloads.rules.signing import digest
from handoff_mq.records import stored, wire
from handoff_mq.records.envelope import NOTHING, REFERENCE, Envelope, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import HANDOFF_ID, printable
from handoff_mq.records.status import ERASED, OPEN, ExecutionStatus, Reason, Refused
from handoff_mq.waits.rules.awaited import WAIT, Awaited, WaitKind, is_well_formed

REFUSED, MISSING = "refused", "missing"
"""The two answers to an envelope that was not accepted: for a reason, or for want of its state."""
_MOST_WAITS = 50


class Receipt(NamedTuple):
    """How a handoff stands at its receiver. A later `revision` replaces an earlier one."""

    id: str
    sha256: bytes
    """The checksum of the sent state. Once pruned, the same key may name another state."""
    status: str
    generation: int = 0
    revision: int = 0
    attempts: int = 0
    reason: str = ""
    detail: str = ""
    result: PayloadRef | None = None
    result_error: Sequence[Any] = ()
    answers: bytes = b""
    """The digest of the envelope that was not accepted, which may be a forgery of the sender's."""
    suspended_at: int = 0
    """Set while it is suspended, which `status` calls waiting."""
    waits: Sequence[Sequence[Any]] = ()
    margin: int = 0
    has_progress: bool = False
    """These two are set for a dead letter. They tell the sender whether a replay would be stale."""
    verdicts: Mapping[str, Any] = NOTHING
    """The answers to an envelope's `requests`. Such a receipt says nothing else."""
    signature: bytes = b""
    unknown: Mapping[str, Any] = NOTHING

    @classmethod
    def of(cls, execution: Execution) -> Self:
        envelope, status = execution.envelope, str(execution.status)
        is_suspended = execution.status is ExecutionStatus.SUSPENDED
        is_dead = execution.status is ExecutionStatus.DEAD
        waits = sorted(execution.waits, key=lambda wait: wait.kind != WaitKind.SIGNAL)
        return cls(
            envelope.id,
            envelope.checkpoint.sha256,
            stored.RECEIPT_STATUSES.get(status, status),
            envelope.generation,
            # A claim leaves `revision` as it is, so `running` gets a number in between.
            2 * execution.revision + (execution.status is ExecutionStatus.RUNNING) + 1,
            execution.attempts,
            str(execution.reason or ""),
            printable(execution.detail.partition("\n")[0], 500),
            execution.result,
            execution.result_error,
            suspended_at=execution.suspended_at * is_suspended,
            waits=list(map(WAIT.write, waits[:_MOST_WAITS])) if execution.status in OPEN else (),
            margin=execution.margin_ms * is_dead,
            has_progress=execution.has_progress and is_dead,
        )

    @classmethod
    def of_erased(cls, envelope: Envelope) -> Self:
        """The receipt for an erased handoff. Its revision was erased too, so use the highest."""
        status, reason = ExecutionStatus.DISCARDED.value, Reason.CANCELLED.value
        found = envelope.id, envelope.checkpoint.sha256, status, envelope.generation
        return cls(*found, revision=2**31 - 1, reason=reason, detail=ERASED)

    def with_text(self, convert: Callable[[Any], Any]) -> Self:
        """A copy in which each text that may quote an error or a value has been converted."""
        kind, problems = self.result_error[:1], map(convert, self.result_error[1:])
        waits = [WAIT.write(w._replace(problem=convert(w.problem))) for w in self.open_waits]
        return self._replace(
            detail=convert(self.detail), result_error=[*kind, *problems], waits=waits
        )

    @classmethod
    def declining(cls, envelope: Envelope, status: str, refusal: Refused) -> Self:
        return cls(
            envelope.id,
            envelope.checkpoint.sha256,
            status,
            reason=str(refusal.reason),
            detail=refusal.detail,
            answers=digest(envelope),
        )

    @property
    def execution_status(self) -> ExecutionStatus:
        """The execution's real status.

        The wire has no `suspended` or `cancelled`, which a service on 0.1.0 would refuse. So those
        two are read from other fields.
        """
        if self.suspended_at:
            return ExecutionStatus.SUSPENDED
        is_cancelled = self.reason == Reason.CANCELLED
        return ExecutionStatus.CANCELLED if is_cancelled else ExecutionStatus(self.status)

    @property
    def open_waits(self) -> tuple[Awaited, ...]:
        return tuple(map(WAIT.read, self.waits))

    @property
    def known_reason(self) -> Reason | None:
        """The reason, or `rejected` for one of a later release. The detail still explains it."""
        if not self.reason:
            return None
        return Reason(self.reason) if self.reason in set(Reason) else Reason.REJECTED

    @property
    def purpose(self) -> str:
        return stored.RECEIPT_PURPOSE

    def to_map(self) -> dict[str, Any]:
        fields = {key: value for key, name in _FIELDS.items() if (value := getattr(self, name))}
        if self.result:
            fields["result"] = REFERENCE.write(self.result)
        return {stored.FORMAT_KEY: wire.FORMAT, **fields, **self.unknown}

    @classmethod
    def from_wire(cls, item: Any) -> Self:
        """Raises `Refused`."""
        wire.check_fields(item, "receipt", _TYPES, stored.RECEIPT_REQUIRED)
        known = {name: item.pop(name) for name in item.keys() & _TYPES.keys()}
        del item[stored.FORMAT_KEY]
        wire.require(HANDOFF_ID.fullmatch(known["id"]), "the receipt's id is malformed")
        statuses = (*ExecutionStatus, REFUSED, MISSING)
        wire.require(known["status"] in statuses, "the receipt's status is not one that we know")
        wire.require(known["status"] != REFUSED or known.get("reason"), "a refusal needs a reason")
        error = [type(part) for part in known.get("result_error", ())]
        sizes = known["result_error"][1:] if error == [str, int, int] else ()
        is_sound = error in ([], [str] * 3, [str, int, int]) and all(0 <= n < 2**53 for n in sizes)
        wire.require(is_sound, "its result_error is malformed")
        wire.require(all(map(is_well_formed, known.get("waits", ()))), "a wait in it is malformed")
        wire.require(_are_verdicts(known.get("verdicts", {})), "a verdict is malformed")
        if "result" in known:
            wire.check_reference(known["result"])
            known["result"] = REFERENCE.read(known["result"])
        return cls(**{_FIELDS[key]: value for key, value in known.items()}, unknown=item)


_FIELDS = stored.RECEIPT_REQUIRED | stored.RECEIPT_OPTIONAL
_TYPES: dict[str, type] = {
    **dict.fromkeys(("id", "status", "reason", "detail"), str),
    **dict.fromkeys(("sha256", "answers", "signature"), bytes),
    **dict.fromkeys(("generation", "revision", "attempts", "suspended_at", "margin"), int),
    **dict.fromkeys(("result", "result_error", "waits"), list),
    "has_progress": bool,
    "verdicts": dict,
}


class SignalRef(NamedTuple):
    """A signal, whose value is in the transit."""

    name: str
    token: int
    sha256: bytes
    size: int
    is_json: bool
    answers: str = ""


class Requests(NamedTuple):
    """The field `requests` of an envelope."""

    signals: Sequence[SignalRef]
    cancel: Sequence[Any]
    """The reason and `chain`, or nothing."""

    def to_map(self) -> dict[str, Any]:
        return _to_map(*self)

    @classmethod
    def from_map(cls, fields: Mapping[str, Any]) -> "Requests":
        """Raises `Refused`."""
        signals, cancel = fields.get(stored.SIGNALS_KEY, []), fields.get(stored.CANCEL_KEY, [])
        is_sound = _are_arrays_of(signals, str, int, bytes, int, bool) and (
            cancel == [] or _are_arrays_of([cancel], str, bool)
        )
        wire.require(is_sound, "the envelope's requests are malformed")
        return cls([SignalRef(*one[: len(SignalRef._fields)]) for one in signals], cancel[:2])


class Verdicts(NamedTuple):
    """The field `verdicts` of a receipt."""

    signals: Sequence[Sequence[Any]]
    """The name and token of each, and whether it won."""
    cancel: Sequence[Any]
    """The `chain` that was asked for and whether the cancel won, or nothing."""

    def to_map(self) -> dict[str, Any]:
        return _to_map(*self)

    @classmethod
    def from_map(cls, fields: Mapping[str, Any]) -> "Verdicts":
        return cls(fields.get(stored.SIGNALS_KEY, []), fields.get(stored.CANCEL_KEY, []))


def _are_verdicts(fields: Mapping[str, Any]) -> bool:
    signals, cancel = Verdicts.from_map(fields)
    is_cancel_sound = cancel == [] or _are_arrays_of([cancel], bool, bool)
    return is_cancel_sound and _are_arrays_of(signals, str, int, bool)


def _to_map(signals: Sequence[Sequence[Any]], cancel: Sequence[Any]) -> dict[str, Any]:
    fields = {stored.SIGNALS_KEY: list(map(list, signals)), stored.CANCEL_KEY: list(cancel)}
    return {key: value for key, value in fields.items() if value}


def _are_arrays_of(arrays: object, *types: type) -> bool:
    return type(arrays) is list and all(
        type(one) is list and tuple(map(type, one[: len(types)])) == types for one in arrays
    )
