"""A repair's new deadline, and whether the repaired work would only expire again at once."""

from handoff_mq.consumer.specs import Registry
from handoff_mq.model.envelope import Envelope
from handoff_mq.model.execution import Execution
from handoff_mq.model.freshness import missed_margin_ms, staleness, why_no_refresh
from handoff_mq.model.records import Record
from handoff_mq.model.status import Kind, Reason

_HOW = '--extend DURATION, extend= in Python, or "New deadline in" in the console'


def extended(envelope: Envelope, now: int, extend_ms: int | None) -> Envelope:
    """A deadline only ever moves later, and a handoff that has none gets none."""
    if envelope.deadline is None or extend_ms is None:
        return envelope
    return envelope._replace(deadline=max(envelope.deadline, now + extend_ms))


def why_too_late(record: Record, now: int, extend_ms: int | None, registry: Registry) -> str | None:
    """Why a repair must be refused, and what to do about it; None if the work would be in time.

    `record` still has its old deadline, but only the steps and checkpoints that the repair keeps.
    """
    is_winding_up = isinstance(record, Execution) and record.is_winding_up
    if record.envelope.deadline is None or is_winding_up or _will_be_refreshed(record, registry):
        return None
    why = staleness(extended(record.envelope, now, extend_ms), now, _margin_ms(record, registry))
    if extend_ms is not None:
        return why and f"it would have {why}; give it a later deadline with {_HOW}"
    if why is None and record.reason is Reason.EXPIRED:
        why = "too little was left before its deadline"
    return why and f"{why}; if it is still worth doing, give it a new deadline with {_HOW}"


def _will_be_refreshed(record: Record, registry: Registry) -> bool:
    """With no consumer registered here, the channel's workers are taken to have a refresh."""
    channel = record.envelope.channel
    has_refresh = channel in registry.refreshers or channel not in registry.consumers
    replayed = record._replace(refreshes=0) if isinstance(record, Execution) else record
    return why_no_refresh(replayed, has_refresh=has_refresh) is None


def _margin_ms(record: Record, registry: Registry) -> int:
    """The time that must be left: the channel's margin, or a longer one that the work died of."""
    route = registry.routes.get(record.envelope.channel)
    declared = route.margin_ms if route and record.kind is not Kind.PUBLISHER else 0
    return max(declared, missed_margin_ms(record))
