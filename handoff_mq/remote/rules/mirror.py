"""Keeps a sender's mirror up to date from receipts.

A mirror is the sender's copy of an execution that runs in another store. In case a receipt is lost,
the sender repeats a question, which is a duplicate of the envelope, until the mirror is final.
"""

from handoff_mq.payloads.rules.signing import digest
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.history import backoff, noted
from handoff_mq.records.names import new_token
from handoff_mq.records.records import Record, Records, nudges, put
from handoff_mq.records.rows import Put
from handoff_mq.records.status import OPEN, ExecutionStatus, Kind, Reason
from handoff_mq.records.status import DeliveryStatus as D
from handoff_mq.remote.rules.follow_ups import FIRST_QUESTION_MS, QUESTIONS, FollowUp
from handoff_mq.remote.rules.receipt import MISSING, REFUSED, Receipt

_FINAL = (ExecutionStatus.COMPLETED, ExecutionStatus.DISCARDED, ExecutionStatus.CANCELLED)
_GIVEN_UP = (ExecutionStatus.DEAD, ExecutionStatus.DISCARDED)
_UNDER_WAY = (D.PENDING, D.SENDING, D.SENT)
_LONGEST_RESEND_MS = 30_000
_LONGEST_WAIT_MS = 300_000
_LONGEST_WAIT_IF_DEAD_MS = 3_600_000


def apply(receipt: Receipt, records: Records, now: int) -> list[Put]:
    """The writes that a receipt calls for: none if it is stale, a repeat, or about another send."""
    delivery, mirror = records.delivery, records.consumer
    if delivery is None or delivery.envelope.checkpoint.sha256 != receipt.sha256:
        return []
    if not delivery.envelope.sender or (mirror and not mirror.remote):
        return []
    if receipt.status in (REFUSED, MISSING):
        return _declined(receipt, delivery, mirror, now)
    status = receipt.execution_status
    if delivery.status in (D.DISCARDED, D.CANCELLED) and mirror is None:
        delivery = delivery.changed(status=D.DEAD)  # it arrived, though we had given it up
    if mirror and not _is_news(receipt, mirror):
        return []
    mirrored = _mirrored(receipt, mirror, delivery.envelope, now)
    puts = [put(mirror, mirrored), *nudges(mirror, mirrored)]
    if delivery.status is not D.DELIVERED:
        puts.append(put(delivery, delivery.delivered(now)))
    # A new or revived mirror has no question pending, so it needs one in case a receipt is lost.
    if status not in _FINAL and (mirror is None or mirror.status in _GIVEN_UP):
        puts.append(FollowUp(receipt.id, now).put(QUESTIONS, FIRST_QUESTION_MS))
    return puts


def _is_news(receipt: Receipt, mirror: Execution) -> bool:
    if mirror.status is ExecutionStatus.COMPLETED or receipt.revision <= mirror.revision:
        return False
    # Until the receiver has heard of our replay, it goes on saying that the handoff is dead.
    return receipt.status in _FINAL or receipt.generation >= mirror.envelope.generation


def _mirrored(receipt: Receipt, old: Execution | None, sent: Envelope, now: int) -> Execution:
    status = receipt.execution_status
    return Execution(
        Kind.CONSUMER,
        old.envelope if old else sent,
        status,
        now,
        new_token(),
        reason=receipt.known_reason,
        detail=receipt.detail,
        history=noted(old.history if old else (), now, "receipt", receipt.reason or status),
        created_at=old.created_at if old else now,
        ended_attempts=max(receipt.attempts - (status is ExecutionStatus.RUNNING), 0),
        result=receipt.result,
        result_error=receipt.result_error,
        revision=receipt.revision,
        remote=True,
        remote_generation=receipt.generation,
        has_remote_progress=receipt.has_progress,
        margin_ms=receipt.margin,
        waits=receipt.open_waits,
        suspended_at=receipt.suspended_at,
    )


def _declined(
    receipt: Receipt, delivery: Delivery, mirror: Execution | None, now: int
) -> list[Put]:
    reason = receipt.known_reason or Reason.CHECKPOINT_MISSING
    if receipt.answers != digest((mirror or delivery).envelope):
        return []
    if mirror:
        if reason is Reason.TOO_OLD and mirror.status in OPEN:
            detail = "its receiver accepted it, and has since forgotten how it ended"
            return _ended(mirror, mirror.dead(now, reason, detail))
        return []
    if receipt.status == MISSING:
        if delivery.status not in (D.SENDING, D.SENT):
            return []
        delay = min(backoff(100, delivery.exports + 1), _LONGEST_RESEND_MS)
        return [put(delivery, delivery.exported().returned(now, receipt.detail, delay))]
    if delivery.status in _UNDER_WAY:
        return _ended(delivery, delivery.dead(now, reason, receipt.detail).changed(exports=0))
    if delivery.status is D.DEAD and delivery.exports:
        settled = delivery.changed(exports=0, detail=receipt.detail, token=new_token())
        return [put(delivery, settled.changed(reason=reason))]
    return []


def _ended(old: Record, new: Record) -> list[Put]:
    return [put(old, new), *nudges(old, new)]


def open_question(records: Records) -> Envelope | None:
    """The envelope to ask with, while the other side may know more than we do.

    A dead handoff stays open, since a replay there may complete it, and that receipt be lost.
    """
    delivery, mirror = records.delivery, records.consumer
    if mirror:
        return mirror.envelope if mirror.remote and mirror.status not in _FINAL else None
    if delivery and delivery.status is D.DEAD and delivery.exports:
        return delivery.envelope
    return None


def next_question(records: Records, since: int, now: int) -> int:
    longest = _LONGEST_WAIT_IF_DEAD_MS if records.dead_letter else _LONGEST_WAIT_MS
    return now + min(max((now - since) // 2, FIRST_QUESTION_MS), longest)


def needs_state(records: Records) -> bool:
    return records.delivery is not None and records.delivery.status in _UNDER_WAY


def needs_result(records: Records) -> bool:
    return needs_state(records) or open_question(records) is not None
