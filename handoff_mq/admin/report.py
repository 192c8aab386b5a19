"""Everything that the store knows of one handoff, as plain data that needs no user class."""

import base64
import math
from datetime import datetime
from typing import Any

from handoff_mq.admin import letters, waiting
from handoff_mq.admin.family import children
from handoff_mq.admin.rewind import rerunnable
from handoff_mq.admin.summaries import Explainer
from handoff_mq.admin.timeline import spans
from handoff_mq.errors import MissingKey
from handoff_mq.events.event_log import read_batches
from handoff_mq.events.rules import CUT, Emitted
from handoff_mq.payloads.fetching import Fetcher
from handoff_mq.payloads.packed import Role, head_name, role_of
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.durations import to_datetime
from handoff_mq.records.envelope import NO_STATE, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import is_huge_int
from handoff_mq.records.records import Record, Records
from handoff_mq.records.status import ExecutionStatus, Kind, Reason, Refused
from handoff_mq.state.exceptions import name_of_stored
from handoff_mq.state.faults import Fault
from handoff_mq.state.outline import outline
from handoff_mq.steps.journal import Entry, salvage_journal
from handoff_mq.store.repository import Repository

Report = dict[str, Any]

_LAST_EVENTS = 50
_LARGEST_VALUE = 1 << 20


async def report(
    repository: Repository,
    payloads: Payloads,
    records: Records,
    *,
    state: bool,
    values: bool = False,
) -> Report | None:
    """Describe a handoff, or return None if it has no record.

    `values` adds the values of its steps and signals, and its result if that is small. `state` adds
    all of those, its states and its last events.
    """
    record = records.decisive
    if record is None:
        return None
    envelope, execution, values = record.envelope, records.consumer, values or state
    explainer = await Explainer.read(repository, [record])
    head = explainer.holds.head_of(record)
    found: Report = {
        "id": envelope.id,
        "channel": envelope.channel,
        "key": envelope.key,
        "status": record.status,
        "reason": record.reason,
        "detail": record.detail,
        "why": explainer.why(record) or None,
        "stamp": letters.etag_of(record),
        "sent_at": _time(envelope.sent_at),
        "deadline": _time(envelope.deadline),
        "headers": {name: _json_safe(value) for name, value in envelope.headers.items()},
        "tenant": envelope.tenant or None,
        "subject": envelope.subject or None,
        "encrypted": envelope.key_id.hex() or None,
        "behind": head and head.envelope.id,
        "held_behind": explainer.holds.held_behind(record),
        "parent": envelope.parent,
        "children": [child.envelope.id for child in await children(repository, envelope.id)],
        "hops": envelope.hops,
        "sender": envelope.sender or None,
        "checkpoint": _reference(envelope.checkpoint),
        "waits": await waiting.open_waits(repository, payloads, records),
        "signals": await waiting.signals(repository, payloads, records, values=values),
        "events": await _events(repository, payloads, records.consumer, values=state),
        "publisher": records.publisher
        and await _execution(repository, payloads, records.publisher, values),
        "delivery": records.delivery and _delivery(records.delivery),
        "execution": execution and await _execution(repository, payloads, execution, values),
        "spans": _spans(execution, explainer) if execution and not execution.remote else [],
    }
    if values and execution and execution.status is ExecutionStatus.COMPLETED:
        is_small = (execution.result or NO_STATE).size <= _LARGEST_VALUE
        found |= await _result(repository, payloads, execution) if state or is_small else {}
    return found | await _states(repository, payloads, record) if state else found


def _spans(execution: Execution, explainer: Explainer) -> list[Report]:
    return [
        span._asdict() | {"began": _time(span.began), "ended": _time(span.ended)}
        for span in spans(execution, explainer.running_since(execution), explainer.now)
    ]


async def _events(
    repository: Repository, payloads: Payloads, execution: Execution | None, *, values: bool
) -> Report | None:
    if not (execution and (stream := execution.stream)):
        return None
    found: Report = {"count": stream.events, "size": stream.size}
    if not values:
        return found
    handoff_id, first = execution.envelope.id, max(stream.batches - _LAST_EVENTS + 1, 1)
    try:
        load = repository.load
        batches = await read_batches(load, payloads, handoff_id, first, _LAST_EVENTS, trusting=True)
    except (Refused, MissingKey) as damage:
        return found | {"last": [{"step": None, "damage": waiting.said(damage)}]}
    last = [event for batch in batches for event in batch][-_LAST_EVENTS:]
    return found | {"last": [_event(event) for event in last]}


def _event(event: Emitted) -> Report:
    if event.data == CUT:
        return {"step": event.step or None, "cut": True}
    what = {"value": outline(event.data)} if isinstance(event.data, bytes) else {"retract": True}
    return {"step": event.step or None} | what


def _common(record: Record) -> Report:
    return {
        "status": record.status,
        "at": _time(record.due_at),
        "attempts": record.attempts,
        "reason": record.reason,
        "history": [{**event._asdict(), "at": _time(event.at)} for event in record.history],
    }


def _delivery(delivery: Delivery) -> Report:
    return _common(delivery) | {"sink": delivery.sink, "generation": delivery.envelope.generation}


async def _execution(
    repository: Repository, payloads: Payloads, execution: Execution, values: bool
) -> Report:
    damage: Refused | MissingKey | None
    try:
        entries, damage = await salvage_journal(repository, execution, payloads, trusting=True)
    except MissingKey as lack:
        entries, damage = [], lack
    is_suspended = execution.status is ExecutionStatus.SUSPENDED
    waits = {entry.wait.name: entry.wait for entry in entries if entry.wait}
    return _common(execution) | {
        "at": _time(execution.suspended_at if is_suspended else execution.due_at),
        "cancelling": execution.cancel is not None,
        "undoing": execution.ending and execution.ending.reason,
        "created_at": _time(execution.created_at),
        "started_at": _time(execution.started_at),
        "steps": [
            _step(entry, entry.step in waits, values)
            for entry in entries
            if entry.step is not None and not entry.timeout
        ],
        "waits_begun": [
            {"name": w.name, "kind": w.kind, "at": _time(w.since)} for w in waits.values()
        ],
        "rerunnable": rerunnable(execution, entries) if execution.status == "dead" else [],
        "remote": execution.remote,
        "journal_damage": damage and waiting.said(damage),
        "checkpoints": [
            {"number": saved.number, "at": _time(saved.at), **(_reference(saved.checkpoint) or {})}
            for saved in execution.checkpoints
        ],
        "result": _reference(execution.result or NO_STATE),
    }


def _step(entry: Entry, is_wait: bool, values: bool) -> Report:
    found: Report = {
        "name": entry.step,
        "at": _time(entry.at),
        "began": _time(entry.at - entry.took_ms),
        "recorded": entry.value is not None,
        "error": entry.error and name_of_stored(entry.error),
        "stands": entry.stands or None,
        "cut_off": entry.is_cut_off,
        "has_undo": bool(entry.undo),
    }
    if values and entry.value is not None and not is_wait:
        found["value"] = _plain(entry.value)
    return found | {"wait": True} if is_wait else found


def _reference(ref: PayloadRef) -> Report | None:
    if ref == NO_STATE:
        return None
    return {"sha256": ref.sha256.hex(), "size": ref.size, "version": ref.version}


def _time(ms: int | None) -> datetime | None:
    return to_datetime(ms) if ms else None


def _json_safe(value: object) -> object:
    if is_huge_int(value):  # from a sender that does not refuse such a header
        return f"{value:#x}"
    is_odd = isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value))
    return repr(value) if is_odd else value


async def _states(repository: Repository, payloads: Payloads, record: Record) -> Report:
    """The state that the handoff would go on with and, if that is a later one, the sent one too."""
    sent = await _read(repository, payloads, record, Role.SENT, record.envelope.checkpoint)
    if not (
        isinstance(record, Execution)
        and record.kind is Kind.CONSUMER
        and (role := role_of(record)) is not Role.SENT
    ):
        return sent | {"state_is": "as it was sent"}
    latest = await _read(repository, payloads, record, role, record.latest)
    saved = record.checkpoints
    which = f"of checkpoint {saved[-1].number}" if saved else "as refreshed"
    return latest | {"state_is": which, "sent": sent}


async def _result(repository: Repository, payloads: Payloads, execution: Execution) -> Report:
    """The result of an execution that has completed, or why it cannot be shown."""
    if execution.result_error:
        why = "it could not be stored: {} ({}, {})".format(*execution.result_error)
        return {"result_error": why}
    if execution.result is None:
        return {"result_error": execution.detail} if execution.reason else {"result": None}
    found = await _read(repository, payloads, execution, Role.RESULT, execution.result)
    if "state" in found:
        return {"result": found["state"]}
    return {"result_error": found["state_error"]}


def _plain(data: bytes) -> Any:
    """A step's value."""
    try:
        return outline(data)
    except Fault as fault:
        return f"(unreadable: {fault.problem})"


async def _read(
    repository: Repository, payloads: Payloads, record: Record, role: Role, ref: PayloadRef
) -> Report:
    """Read a payload as plain data. If that fails, give the reason and the bytes that remain."""
    try:
        if role is not Role.SENT:
            payloads.signer.verify_ref(record.envelope.id, role, ref)
        elif not (isinstance(record, Delivery) and record.is_quarantined):
            payloads.signer.verify(record.envelope)
        data = (await payloads.fetch(repository.load, record.envelope, role, ref)).data
    except MissingKey as lack:
        return {"state_error": str(lack), "bytes_base64": ""}
    except Refused as damage:
        key = record.envelope.id, head_name(role, ref)
        data = await Fetcher(repository.load, payloads.cipher).remains(key, ref)
        return {"state_error": damage.detail, "bytes_base64": _base64(data)}
    if record.reason is Reason.BAD_SIGNATURE:
        return {"state_error": record.detail, "bytes_base64": _base64(data)}
    try:
        return {"state": outline(data)} if ref.version else {"bytes_base64": _base64(data)}
    except Fault as fault:
        return {"state_error": fault.problem, "bytes_base64": _base64(data)}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
