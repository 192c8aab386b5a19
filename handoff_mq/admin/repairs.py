"""Replay, discard and resolve. Each is one guarded write, so it is safe to run twice or at once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from handoff_mq.admin import letters
from handoff_mq.admin.rewind import CannotRepair, ReplayOptions, rewind
from handoff_mq.admin.waiting import moment
from handoff_mq.errors import MissingKey
from handoff_mq.payloads.packed import Role, role_of
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import to_datetime
from handoff_mq.records.envelope import NO_STATE, Envelope, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.freshness import staleness, why_no_refresh
from handoff_mq.records.records import Record, Records, change
from handoff_mq.records.rows import Change, PartKey
from handoff_mq.records.status import DeliveryStatus, Kind, Reason, Refused
from handoff_mq.store.repository import Repository
from handoff_mq.worker.specs import Registry

Outcome = Literal["done", "possible", "skipped", "refused"]

CHANGED = "the handoff has changed since you saw it, so nothing was done"
_RESENT, _CONFIRMED = "an operator asked to resend it", "an operator said so"
_REPAIRS = {
    "replayed": "replayed",
    "discarded": "discarded",
    "undoing": "discarded",
    _RESENT: "resent",
    _CONFIRMED: "marked delivered",
}
"""What each repair is called, by the event or the event's detail that it stores in the history."""


@dataclass(frozen=True, slots=True)
class Repair:
    """What a replay, discard, resolve, signal or cancel did to one handoff."""

    id: str
    outcome: Outcome
    """`possible` answers a dry run. `skipped` means that there was nothing left to do, or that
    the handoff has changed since it was seen."""
    detail: str = ""
    label: str = field(default="", repr=False)
    """A closer word than the outcome, if there is one: `not checked yet`, or how an earlier repair
    left it, such as `already replayed`."""
    console_detail: str = field(default="", repr=False)
    """If the detail names a flag of the command, the same with the console's control instead."""


def already(handoff_id: str, done: str, rest: str) -> Repair:
    """The outcome of a repair that was skipped, because an earlier one has `done` this."""
    return Repair(handoff_id, "skipped", f"it was already {done}{rest}", f"already {done}")


class _NoNeed(Exception):
    """The repair is skipped, for the reason given."""


Plan = Callable[[Records, int], Awaitable[Change | None]]
"""Decides a repair's write from a handoff's records and the time. None if it needs none."""


async def repair(
    repository: Repository, handoff_id: str, plan: Plan, *, stamp: str | None, dry_run: bool = False
) -> Repair:
    """Apply a plan to a handoff, but given an etag as `stamp`, only while it has that etag.

    The write is guarded by the token of the very record whose etag was compared. If another
    operator or a worker writes in between, it fails, and the comparison is made again.
    """
    while True:
        records = await repository.read(handoff_id)
        if (record := records.decisive) is None:
            return Repair(handoff_id, "refused", "there is no handoff with this id")
        stands = f"its {record.kind} is {record.status}"
        if stamp not in (None, letters.etag_of(record)):
            if earlier := _last_repair(records):
                done, at = earlier
                return already(handoff_id, done, f" at {at}; {CHANGED} a second time; {stands}")
            return Repair(handoff_id, "skipped", f"{CHANGED}; {stands}")
        try:
            write = await plan(records, await repository.now())
        except CannotRepair as why:
            return Repair(handoff_id, "refused", str(why), console_detail=why.console_detail)
        except MissingKey as lack:
            return Repair(handoff_id, "refused", str(lack))
        except _NoNeed as why:
            return Repair(handoff_id, "skipped", str(why))
        if write is None:
            return Repair(handoff_id, "skipped", stands)
        if dry_run:
            return Repair(handoff_id, "possible")
        if await repository.write(write):
            return Repair(handoff_id, "done")


def _last_repair(records: Records) -> tuple[str, str] | None:
    """What an operator did when the handoff last stopped, and when. It explains a double click."""
    sequels = [
        after
        for record in (records.publisher, records.delivery, records.consumer)
        if record
        for before, after in pairwise(record.history)
        if before.what in ("dead", "unknown") and after.what != before.what
    ]
    last = max(reversed(sequels), key=lambda event: event.at, default=None)
    if not (last and (done := _REPAIRS.get(last.what) or _REPAIRS.get(last.detail))):
        return None
    return done, moment(to_datetime(last.at))


async def discard(records: Records, now: int) -> Change | None:
    record = records.decisive
    if record is None or record.status not in ("dead", "unknown"):
        return None
    return change(record, record.discarded(now))


async def mark_delivered(records: Records, now: int) -> Change | None:
    delivery = _unknown_delivery(records)
    return change(delivery, delivery.delivered(now, _CONFIRMED)) if delivery else None


def resend(signer: Signer, registry: Registry, extend_ms: int | None) -> Plan:
    async def plan(records: Records, now: int) -> Change | None:
        delivery = _unknown_delivery(records)
        if delivery is None:
            return None
        _require_in_time(delivery, now, extend_ms, registry)
        returned = delivery.returned(now, _RESENT)
        envelope = _extended(delivery.envelope, now, extend_ms)
        if envelope.deadline != delivery.envelope.deadline:
            returned = returned.changed(envelope=_signed(signer, delivery, envelope))
        return change(delivery, returned)

    return plan


def _unknown_delivery(records: Records) -> Delivery | None:
    delivery = records.delivery
    if delivery is None or not delivery.sink:
        raise CannotRepair("only a sink's delivery can be unknown; for a dead letter, use replay")
    return delivery if delivery.status is DeliveryStatus.UNKNOWN else None


def replay(
    repository: Repository, payloads: Payloads, registry: Registry, options: ReplayOptions
) -> Plan:
    async def plan(records: Records, now: int) -> Change | None:
        record = records.dead_letter
        if record is None:
            return None
        _require_replayable(record)
        envelope = _signed(payloads.signer, record, _renewed(record, now, options.extend_ms))
        rewound, drops = await _starting_point(repository, payloads, record, options)
        _require_in_time(rewound, now, options.extend_ms, registry)
        return change(record, rewound.replayed(now, envelope), drops=drops)

    return plan


async def _starting_point(
    repository: Repository, payloads: Payloads, record: Record, options: ReplayOptions
) -> tuple[Record, list[PartKey]]:
    """The record that a replay starts from, with its state checked, and the parts to drop."""
    if isinstance(record, Delivery):
        await _verify(repository, payloads, record, Role.SENT, record.envelope.checkpoint)
        return record, []
    if record.remote:
        _require_remotely_replayable(record, options)
        return record, []
    rewound, drops = await rewind(repository, payloads, record, options)
    if record.kind is Kind.CONSUMER:
        await _verify(repository, payloads, record, role_of(rewound), rewound.latest)
    return rewound, drops


def _require_replayable(record: Record) -> None:
    if record.reason is Reason.KEY_CONFLICT:
        fix = "send this state under a new key, then discard it"
        raise CannotRepair("its key names another state", fix)
    if isinstance(record, Delivery) and record.is_quarantined:
        if record.reason is Reason.CHECKPOINT_MISSING:
            raise _NoNeed("its sender holds the state, and tries again by itself")
        raise CannotRepair("it holds a broker message, not a handoff; look at it, then discard it")
    if record.envelope.checkpoint == NO_STATE and record.kind is not Kind.PUBLISHER:
        raise CannotRepair("its record was damaged, so its state cannot be found")


def _require_remotely_replayable(mirror: Execution, options: ReplayOptions) -> None:
    if mirror.reason is Reason.TOO_OLD:
        raise CannotRepair("its receiver has forgotten it; if it must run, send it under a new key")
    if mirror.reason in (Reason.CHECKSUM_MISMATCH, Reason.CHECKPOINT_MISSING):
        raise CannotRepair("its receiver's copy is damaged; repair and replay it there")
    is_about_steps = options.rerun_steps or options.from_checkpoint or options.accept_changes
    if mirror.reason is Reason.STEP_UNKNOWN or is_about_steps:
        raise CannotRepair("its steps and checkpoints are in its receiver's store; replay it there")


def _signed(signer: Signer, record: Record, renewed: Envelope) -> Envelope:
    old = record.envelope
    if record.kind is Kind.PUBLISHER:
        return renewed  # a publisher's envelope is signed only when it is sent
    is_local = isinstance(record, Execution) and not record.remote
    if old.signature and not signer.has_keys and is_local and renewed.deadline == old.deadline:
        return old  # it goes straight to the inbox, so its generation is never compared
    try:
        return signer.amend(old, renewed)
    except Refused as refusal:
        raise CannotRepair(refusal.detail) from None


def _renewed(record: Record, now: int, extend_ms: int | None) -> Envelope:
    envelope = _extended(record.envelope, now, extend_ms)
    if record.reason is Reason.HOP_LIMIT:
        envelope = envelope._replace(hops=0)
    if record.reason is Reason.TOO_OLD:
        envelope = envelope._replace(sent_at=now, delay=0)
    generation = envelope.generation
    if isinstance(record, Execution):
        generation = max(generation, record.remote_generation)
    return envelope._replace(generation=generation + 1)


async def _verify(
    repository: Repository, payloads: Payloads, record: Record, role: Role, checkpoint: PayloadRef
) -> None:
    try:
        await payloads.fetch(repository.load, record.envelope, role, checkpoint)
    except Refused as damage:
        if role is Role.SENT:
            raise CannotRepair(damage.detail, "send the same key and state again") from None
        raise CannotRepair(
            damage.detail,
            "roll back with --from-checkpoint",
            in_console='roll back with "Start from" on its page',
        ) from None


def _extended(envelope: Envelope, now: int, extend_ms: int | None) -> Envelope:
    """With the new deadline. A deadline only moves later, and a handoff that has none gets none."""
    if envelope.deadline is None or extend_ms is None:
        return envelope
    return envelope._replace(deadline=max(envelope.deadline, now + extend_ms))


def _require_in_time(record: Record, now: int, extend_ms: int | None, registry: Registry) -> None:
    """Refuse a repair if the work would only expire again at once.

    `record` still has its old deadline, but only the steps and checkpoints that the repair keeps.
    """
    is_winding_up = isinstance(record, Execution) and record.is_winding_up
    if record.envelope.deadline is None or is_winding_up or _will_be_refreshed(record, registry):
        return
    why = staleness(_extended(record.envelope, now, extend_ms), now, _margin_ms(record, registry))
    if extend_ms is not None:
        why, advice = why and f"it would have {why}", "give it a later deadline"
    else:
        advice = "if it is still worth doing, give it a new deadline"
        if why is None and record.reason is Reason.EXPIRED:
            why = "too little was left before its deadline"
    if why:
        how = '--extend DURATION, extend= in Python, or "New deadline in" in the console'
        raise CannotRepair(
            why, f"{advice} with {how}", in_console=f'{advice} with "New deadline in"'
        )


def _will_be_refreshed(record: Record, registry: Registry) -> bool:
    """Whether a worker would refresh it. Without the consumer here, we assume it has a refresh."""
    channel = record.envelope.channel
    has_refresh = channel in registry.refreshers or channel not in registry.consumers
    replayed = record.changed(refreshes=0) if isinstance(record, Execution) else record
    return why_no_refresh(replayed, has_refresh=has_refresh) is None


def _margin_ms(record: Record, registry: Registry) -> int:
    """The time that must be left: the channel's margin, or a longer one that the work died of."""
    route = registry.routes.get(record.envelope.channel)
    declared = route.margin_ms if route and record.kind is not Kind.PUBLISHER else 0
    if isinstance(record, Execution) and record.reason is Reason.EXPIRED:
        return max(declared, record.margin_ms)
    return declared
