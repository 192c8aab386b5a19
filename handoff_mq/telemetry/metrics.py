"""Counts, timings and gauges.

Each goes to OpenTelemetry. Counts and timings also go into totals that are written to the store.
"""

import logging
import sys
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from handoff_mq.records.envelope import Envelope
from handoff_mq.records.records import Record
from handoff_mq.records.status import Reason
from handoff_mq.telemetry.providers import has_metrics, meter

if TYPE_CHECKING:
    from opentelemetry.metrics import Counter, Histogram, Observation

log = logging.getLogger("handoff_mq")

NEAR_LIMIT = 0.9
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_GAUGES = (
    "round_trip_validation_failure_rate",
    "serialization_error_rate",
    "stale_task_rejection_rate",
    "handoff_attempt_failure_rate",
    "handoff_dead_letters",
    "handoff_held_by_dead_letters",
    "handoff_inbox_depth",
    "handoff_outbox_lag_seconds",
    "handoff_slow_handlers",
    "handoff_stuck_workers",
    "handoff_tightest_ttl_seconds",
    "handoff_unknown_deliveries",
    "handoff_unserved_seconds",
    "handoff_waiting_for_newer_worker",
    "handoff_workers_below_min_consumers",
)
"""Readings of the whole store, so every worker and relay reports the same."""


class Count(StrEnum):
    """The events that are counted, each with the name of its metric.

    The order matters: `DEAD` and all that follow it mean trouble, which is written to the store
    promptly so that alerts can see it.
    """

    SENT = "handoff_sent_count"
    STARTED = "handoff_started_count"
    COMPLETED = "handoff_completed_count"
    SERIALIZED = "serialization_count"
    PUBLISHED = "messaging.client.sent.messages"
    CONSUMED = "messaging.client.consumed.messages"
    FAILED = "handoff_failed_attempt_count"
    PUBLISHER_FAILED = "handoff_failed_publisher_call_count"
    DEAD = "handoff_dead_letter_count"
    STALE = "stale_task_rejection_count"
    WITHIN_MARGIN = "handoff_within_margin_count"
    COLD_START = "receiver_cold_start_miss_count"
    NEAR_LIMIT = "handoff_payload_size_near_limit"
    SERIALIZATION_ERROR = "serialization_error_count"
    ROUND_TRIP_FAILURE = "round_trip_validation_failure_count"
    CYCLE_OR_DEPTH = "state_cycle_or_depth_count"
    CHECKSUM_MISMATCH = "state_checksum_mismatch_count"
    TRUNCATED = "truncated_payload_count"
    FALLBACK = "deserialization_fallback_count"
    NO_READABLE_CHECKPOINT = "no_readable_checkpoint_count"


_TROUBLE = frozenset(list(Count)[list(Count).index(Count.DEAD) :])


class Timing(StrEnum):
    """The durations that are recorded in histograms, each with the name of its metric."""

    LATENCY = "handoff_to_processing_latency"
    REHYDRATION = "rehydration_latency"
    PROCESSING = "messaging.process.duration"


class Level(StrEnum):
    """The readings of which only the lowest in each period is kept."""

    TTL = "ttl"
    BACKLOG = "backlog"


class Counts(NamedTuple):
    """The counts and the lowest levels of one period."""

    counts: dict[tuple[str, str, int], int]
    """By channel, signal and, for a timing, the index of its bucket."""
    levels: dict[tuple[str, str], float]

    def add(self, other: "Counts") -> None:
        for key, count in other.counts.items():
            self.counts[key] = self.counts.get(key, 0) + count
        for name, value in other.levels.items():
            self.levels[name] = min(value, self.levels.get(name, value))


class Metrics:
    """Records events from any thread, and adds them up until `Counters` takes the totals.

    After each `take`, it calls `on_news(False)` when it first has something to write, and
    `on_news(True)` when it first counts trouble. `system` is the `messaging.system` label.
    """

    def __init__(self, system: str, on_news: Callable[[bool], None]) -> None:
        self._system = system
        self._on_news = on_news
        self._counts: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self._levels: dict[tuple[str, str], float] = {}
        self._has_notified = self._has_notified_trouble = False
        self._lock = threading.RLock()  # a signal handler or a finalizer may send

    def count(self, signal: Count, channel: str, amount: int = 1, error: str = "") -> None:
        """`error` is the `error.type` of a messaging operation that failed."""
        with self._lock:
            self._counts[channel, signal, 0] += amount
        if not self._has_notified:
            self._notify()
        if "opentelemetry.metrics" in sys.modules and has_metrics():  # The first test is quicker.
            _counter(signal).add(amount, _labels(signal, channel, self._system, error))
        if not self._has_notified_trouble and signal in _TROUBLE:
            self._has_notified_trouble = True
            self._on_news(True)

    def time(self, signal: Timing, channel: str, ms: float, error: str = "") -> None:
        with self._lock:
            self._counts[channel, signal, bisect_left(BUCKETS, ms / 1000)] += 1
        if not self._has_notified:
            self._notify()
        if "opentelemetry.metrics" in sys.modules and has_metrics():
            _histogram(signal).record(ms / 1000, _labels(signal, channel, self._system, error))

    def ttl_in_use(self, envelope: Envelope) -> None:
        """Note how long a handoff was given to start, so that the shortest TTL can be reported."""
        if envelope.deadline and (ttl := envelope.deadline - envelope.sent_at - envelope.delay) > 0:
            self.level(Level.TTL, envelope.channel, ttl)

    def level(self, level: Level, channel: str, value: float) -> None:
        with self._lock:
            levels = self._levels
            levels[channel, level] = min(value, levels.get((channel, level), value))
        self._notify()

    def _notify(self) -> None:
        if not self._has_notified:
            self._has_notified = True
            self._on_news(False)

    def take(self) -> Counts:
        """Return the totals so far, and start again from nothing."""
        with self._lock:
            self._has_notified = self._has_notified_trouble = False
            taken = Counts(dict(self._counts), self._levels)
            self._counts, self._levels = defaultdict(int), {}
        return taken

    def start_at_zero(self, channel: str) -> None:
        """Report each of a channel's counters as 0.

        Prometheus sees no increase in a series whose first sample is already 1.
        """
        for signal in Count:
            _counter(signal).add(0, _labels(signal, channel, self._system))

    def check_headroom(self, channel: str, what: str, size: int, limit: int) -> None:
        """Warn of a size that is within its limit, but close to it."""
        if limit * NEAR_LIMIT <= size <= limit:
            log.warning("%s: the %s takes %d of its %d bytes", channel, what, size, limit)
            self.count(Count.NEAR_LIMIT, channel)

    def written(self, record: Record) -> None:
        """Log and count a record that has just been written, if it has become a dead letter."""
        if record.status == "dead":
            envelope = record.envelope
            # Error trackers group by the template, so it has the channel and the reason.
            cause = (f"{said}".replace("%", "%%") for said in (envelope.channel, record.reason))
            log.error("{}: %s is a dead letter: {}".format(*cause), envelope.id)
            self.count(Count.DEAD, envelope.channel)
            if record.reason is Reason.EXPIRED:
                self.count(Count.STALE, envelope.channel)


@cache
def _labels(signal: Count | Timing, channel: str, system: str, error: str = "") -> dict[str, str]:
    if not signal.startswith("messaging."):
        return {"channel": channel}
    operations = {Count.PUBLISHED: "send", Count.CONSUMED: "receive", Timing.PROCESSING: "process"}
    return {
        "messaging.system": system,
        "messaging.operation.name": operations[signal],
        "messaging.destination.name": channel,
    } | ({"error.type": error} if error else {})


@cache
def _counter(signal: Count) -> "Counter":
    unit = "{message}" if signal.startswith("messaging.") else ""
    return meter().create_counter(signal.value, unit)


@cache
def _histogram(signal: Timing) -> "Histogram":
    create = meter().create_histogram
    try:
        return create(signal.value, unit="s", explicit_bucket_boundaries_advisory=BUCKETS)
    except TypeError:  # The meter of Logfire 3.5 lacks that argument, and chooses its own buckets.
        return create(signal.value, unit="s")


Readings = Mapping[str, Mapping[str, float]]
"""By channel, then by name."""

_readings: WeakKeyDictionary[object, Readings] = WeakKeyDictionary()


def set_gauges(source: object, readings: Readings) -> None:
    """Make these the readings that the gauges report for `source`, for as long as it lives."""
    if has_metrics():
        _readings[source] = readings
        _register_gauges()


@cache
def _register_gauges() -> None:
    for name in _GAUGES:
        meter().create_observable_gauge(name, [partial(_observe, name)])


def _observe(name: str, _options: object) -> Iterator["Observation"]:
    from opentelemetry.metrics import Observation

    for readings in list(_readings.values()):
        for channel, values in readings.items():
            if name in values:
                yield Observation(values[name], {"channel": channel})
