"""A handoff's records, and how each is written as a row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from handoff_mq.limits.rules import tickets
from handoff_mq.ordering.rules.lines import Departure, order_line, tenant_line, vacancies
from handoff_mq.records import bodies, labels, stored
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import NO_STATE, Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import new_token
from handoff_mq.records.queues import DORMANT, Phase, Queue
from handoff_mq.records.rows import ABSENT, NO_PARTS, SAME_BODY, Change, Parts, Put, Row
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind, Place, Refused
from handoff_mq.remote.rules.follow_ups import QUESTIONS, REPORTS, FollowUp
from handoff_mq.waits.rules.nudges import Nudge, Why

Record = Delivery | Execution

CHILD = stored.CHILD_PART
"""Before a handoff's id, names the empty part by which its parent knows of it."""

RECORD_KINDS = (Kind.PUBLISHER, Kind.DELIVERY, Kind.CONSUMER)
"""The kinds of row that `from_row` reads, in the order of `Records`."""
_PLACES = {kind: place for place, kind in enumerate(RECORD_KINDS)}


class Records(NamedTuple):
    """All that a store knows of one handoff, read at one moment."""

    publisher: Execution | None = None
    delivery: Delivery | None = None
    consumer: Execution | None = None

    @property
    def decisive(self) -> Record | None:
        """The record that says how the handoff stands, and is its dead letter if it has one."""
        return self.consumer or self.delivery or self.publisher

    @property
    def dead_letter(self) -> Record | None:
        record = self.decisive
        return record if record and record.status == "dead" else None


def _body_of(record: Record) -> bodies.Body[Any]:
    return bodies.DELIVERY if type(record) is Delivery else bodies.EXECUTION


def to_row(record: Record, body: bytes | None = None) -> Row:
    return Row(
        record.envelope.id,
        record.kind,
        record.queue.name,
        record.due_at,
        record.expires_at,
        record.token,
        _body_of(record).write(record) if body is None else body,
    )


def from_row(row: Row) -> Record:
    """Raises `Refused` if the body is damaged."""
    queue = Queue.named(row.queue)
    in_row = queue.status, row.due_at, row.token, queue.place
    if queue.kind is Kind.DELIVERY:
        envelope, fields = bodies.DELIVERY.read(row.body)
        return Delivery(Envelope.decode(envelope), *in_row, *fields)
    envelope, fields = bodies.EXECUTION.read(row.body)
    return Execution(
        queue.kind, Envelope.decode(envelope), *in_row, queue.stage == DORMANT, *fields
    )


def put(old: Record | None, new: Record) -> Put:
    if old is None:
        return Put(to_row(new), ABSENT)
    is_same = type(old) is type(new) is Delivery and bodies.DELIVERY.is_same(old, new)
    return Put(to_row(new, SAME_BODY if is_same else None), old.token)


def change(
    old: Record | None, new: Record, parts: Parts = NO_PARTS, drops: Sequence[tuple[str, str]] = ()
) -> Change:
    """Replace `old`, as it was read, with `new`."""
    puts = put(old, new), *_follow_ups(old, new)
    envelope = new.envelope
    has_waited = isinstance(new, Execution) and new.has_waited
    if has_waited or envelope.is_asked or envelope.order or envelope.tenant:
        puts += nudges(old, new)
    if has_waited and old and old.status != new.status:
        label = labels.while_suspended(envelope.channel, envelope.sent_at, envelope.id)
        if new.status is ExecutionStatus.SUSPENDED:
            parts = {**parts, label: b""}
        else:
            drops = (*drops, label)
    return Change(puts, parts, drops)


def has_ended(record: Record) -> bool:
    """A dead letter has too, until it is replayed."""
    return record.status in ("dead", "discarded", "cancelled") or has_succeeded(record)


def has_succeeded(record: Record) -> bool:
    if isinstance(record, Delivery):
        return record.sink and record.status is DeliveryStatus.DELIVERED
    return record.kind is Kind.CONSUMER and record.status is ExecutionStatus.COMPLETED


def nudges(old: Record | None, new: Record) -> tuple[Put, ...]:
    """Written with the change itself, so that no crash leaves a parent or a follower asleep."""
    envelope, found = new.envelope, []
    execution = new if isinstance(new, Execution) else None
    is_parent_here = not (execution and execution.reports)
    if envelope.is_asked and envelope.parent and is_parent_here and has_ended(new):
        why = Why.NEWS if has_succeeded(new) else Why.FAILURE
        found.append(Nudge(envelope.parent, new.due_at, why, envelope.id))
    if execution and execution.has_waited and old and old.status != new.status:
        if new.status is ExecutionStatus.SUSPENDED:
            found.append(Nudge(envelope.id, execution.suspended_at, Why.SUSPENDED))
        elif is_cancelled(execution):
            found.append(Nudge(envelope.id, new.due_at, Why.CANCELLED))
    return *map(Nudge.put, found), *_for_those_in_line(old, new)


def is_cancelled(execution: Execution) -> bool:
    """Whether a cancel has won, even if its clean-up or its undos have yet to run."""
    status = execution.ending.status if execution.ending else execution.status
    return bool(execution.cancel) or status == ExecutionStatus.CANCELLED


def _for_those_in_line(old: Record | None, new: Record) -> list[Put]:
    if new.kind is Kind.PUBLISHER:
        return []
    envelope, puts, is_over = new.envelope, [], has_ended(new)
    if envelope.order and (is_over or (old and old.status == "dead" and not new.place)):
        is_final = is_over and new.status != "dead"
        puts.append(Departure(order_line(envelope), envelope.id, is_final).put(new.due_at))
    if isinstance(new, Execution) and isinstance(old, Execution):
        if old.is_counted and is_in_turn(old) and not is_in_turn(new):
            left = Departure(tenant_line(envelope), envelope.id, False)
            puts.append(left.put(0, vacancies(envelope.channel)))
        if new.status is ExecutionStatus.SUSPENDED and old.status is ExecutionStatus.RUNNING:
            puts += tickets.puts_for(envelope, new.waits)
    return puts


def is_in_turn(execution: Execution) -> bool:
    """Whether it is using one of its tenant's turns."""
    is_working = execution.status is ExecutionStatus.RUNNING and not execution.is_idle
    return is_working or execution.place is Place.CALLED


def _follow_ups(old: Record | None, new: Record) -> Sequence[Put]:
    """Written with the change itself, so that no crash comes between a result and its receipt."""
    if isinstance(new, Delivery):
        asks = new.exports and new.status is DeliveryStatus.DEAD
        return [FollowUp(new.envelope.id, new.due_at).put(QUESTIONS)] if asks else ()
    is_replay = old is not None and old.status == "dead"
    if new.reports and (is_replay or new.status in ("completed", "dead", "cancelled")):
        return [FollowUp(new.envelope.id, new.due_at).put(REPORTS)]
    if new.reports and old and (old.status == "suspended") != (new.status == "suspended"):
        return [FollowUp(new.envelope.id, new.suspended_at).put(REPORTS)]
    return (
        [FollowUp(new.envelope.id, new.due_at).put(QUESTIONS)] if new.remote and is_replay else ()
    )


def erasure(handoff_id: str, tokens: Mapping[str, int]) -> Change:
    """Deletes an id's rows and parts, if the kinds of row that are named have these tokens."""
    queue = Queue.of(Kind.DELIVERY, DeliveryStatus.DISCARDED).name
    puts = [Put(Row(handoff_id, kind, queue, 0, None, 1, b""), t) for kind, t in tokens.items()]
    return Change(puts, erase=handoff_id)


def removal(row: Row) -> Change:
    """Deletes a row that has an id of its own, such as a chore, if it is as it was read."""
    return erasure(row.id, {row.kind: row.token})


def moved(record: Record, queue: Queue, due_at: int) -> Record:
    """The record as a store's own claim would leave it in `queue`."""
    return record.changed(status=queue.status, due_at=due_at, token=new_token(), place=queue.place)


def group(records: Iterable[Record]) -> dict[str, Records]:
    by_id: defaultdict[str, list[Any]] = defaultdict([None, None, None].copy)
    for record in records:
        by_id[record.envelope.id][_PLACES[record.kind]] = record
    return dict(zip(by_id, map(tuple.__new__, repeat(Records), by_id.values()), strict=True))


def salvage(row: Row, now: int, refusal: Refused) -> tuple[Record, Change]:
    """A record to stand in for a damaged row, and the write that keeps the row's bytes.

    Work that had finished stays finished. Anything else becomes a dead letter.
    """
    queue = Queue.named(row.queue)
    envelope = Envelope(row.id, queue.channel, "", NO_STATE, now)
    status = queue.status if queue.phase == Phase.DONE else ExecutionStatus.DEAD
    notes: dict[str, Any] = {"reason": refusal.reason, "detail": refusal.detail}
    record: Record
    if queue.kind is Kind.DELIVERY:
        record = Delivery(envelope, DeliveryStatus(status), now, new_token(), **notes)
    else:
        record = Execution(queue.kind, envelope, ExecutionStatus(status), now, new_token(), **notes)
    return record, Change(
        [Put(to_row(record), row.token)], {(row.id, stored.DAMAGED_PART + row.kind): row.body}
    )
