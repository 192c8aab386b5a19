"""Counters and timings, through the OpenTelemetry API."""

import logging
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING

from handoff_mq.model.records import Record
from handoff_mq.model.status import Reason

if TYPE_CHECKING:
    from opentelemetry.metrics import Counter, Histogram

log = logging.getLogger("handoff_mq")

NEAR_LIMIT = 0.9
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Count(StrEnum):
    SENT = "handoff_sent_count"
    STARTED = "handoff_started_count"
    COMPLETED = "handoff_completed_count"
    DEAD = "handoff_dead_letter_count"
    STALE = "stale_task_rejection_count"
    WITHIN_MARGIN = "handoff_within_margin_count"
    COLD_START = "receiver_cold_start_miss_count"
    NEAR_LIMIT = "handoff_payload_size_near_limit"
    SERIALIZED = "serialization_count"
    SERIALIZATION_ERROR = "serialization_error_count"
    ROUND_TRIP_FAILURE = "round_trip_validation_failure_count"
    CYCLE_OR_DEPTH = "state_cycle_or_depth_count"
    CHECKSUM_MISMATCH = "state_checksum_mismatch_count"
    TRUNCATED = "truncated_payload_count"
    FALLBACK = "deserialization_fallback_count"
    NO_READABLE_CHECKPOINT = "no_readable_checkpoint_count"


class Timing(StrEnum):
    LATENCY = "handoff_to_processing_latency"
    REHYDRATION = "rehydration_latency"


class Signals:
    def count(self, signal: Count, channel: str, amount: int = 1) -> None:
        _counter(signal).add(amount, {"channel": channel})

    def time(self, signal: Timing, channel: str, ms: float) -> None:
        _histogram(signal).record(ms / 1000, {"channel": channel})

    def check_headroom(self, channel: str, what: str, size: int, limit: int) -> None:
        if limit * NEAR_LIMIT <= size <= limit:
            log.warning("%s: the %s takes %d of its %d bytes", channel, what, size, limit)
            self.count(Count.NEAR_LIMIT, channel)

    def written(self, record: Record) -> None:
        """Notes a record that has just entered its status."""
        envelope = record.envelope
        if record.status == "dead":
            log.warning("%s: %s is a dead letter: %s", envelope.channel, envelope.id, record.reason)
            self.count(Count.DEAD, envelope.channel)
            if record.reason is Reason.EXPIRED:
                self.count(Count.STALE, envelope.channel)


@cache
def _counter(signal: Count) -> "Counter":
    from opentelemetry.metrics import get_meter

    return get_meter("handoff_mq").create_counter(signal.value)


@cache
def _histogram(signal: Timing) -> "Histogram":
    from opentelemetry.metrics import get_meter

    return get_meter("handoff_mq").create_histogram(
        signal.value, unit="s", explicit_bucket_boundaries_advisory=BUCKETS
    )
