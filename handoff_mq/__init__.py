"""Hand work from one agent to the next without losing state, sending twice or acting too late."""

from handoff_mq.admin.alerts import Alert
from handoff_mq.channel import Channel
from handoff_mq.consumer.sink_runner import SinkDelivery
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
from handoff_mq.execution.context import Context, SyncContext, current
from handoff_mq.execution.limits import Limit, RetryAfter
from handoff_mq.following import Event
from handoff_mq.handoff import Handoff, Status
from handoff_mq.mq import HandoffMQ
from handoff_mq.sink import Sink
from handoff_mq.state.lazy import Lazy
from handoff_mq.steering.open_waits import OpenWait
from handoff_mq.storage.presence import Readiness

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
