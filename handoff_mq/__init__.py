"""Hand work from one agent to the next without losing state, sending twice or acting too late."""

from handoff_mq.admin.alerts import Alert
from handoff_mq.channel import Channel
from handoff_mq.context.context import Context, SyncContext, current
from handoff_mq.errors import (
    ConfigError,
    HandoffError,
    HandoffFailed,
    KeyConflict,
    LeaseLost,
    NotDelivered,
    ReceiverNotReady,
    Reject,
    SchemaError,
    SerializationError,
    Stale,
    StoreUnavailable,
    TooLarge,
    TransactionError,
    UnknownHandoff,
)
from handoff_mq.following import Event
from handoff_mq.handoff import Handoff, Status
from handoff_mq.limits.limit import Limit, RetryAfter
from handoff_mq.mq import HandoffMQ
from handoff_mq.sink import Sink
from handoff_mq.state.lazy import Lazy
from handoff_mq.store.presence import Readiness
from handoff_mq.waits.open_waits import OpenWait
from handoff_mq.worker.sink_runner import SinkDelivery

__all__ = [
    "Alert",
    "Channel",
    "ConfigError",
    "Context",
    "Event",
    "Handoff",
    "HandoffError",
    "HandoffFailed",
    "HandoffMQ",
    "KeyConflict",
    "Lazy",
    "LeaseLost",
    "Limit",
    "NotDelivered",
    "OpenWait",
    "Readiness",
    "ReceiverNotReady",
    "Reject",
    "RetryAfter",
    "SchemaError",
    "SerializationError",
    "Sink",
    "SinkDelivery",
    "Stale",
    "Status",
    "StoreUnavailable",
    "SyncContext",
    "TooLarge",
    "TransactionError",
    "UnknownHandoff",
    "current",
]
