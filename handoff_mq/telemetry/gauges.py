"""Readings of the whole store, as OpenTelemetry gauges. Every worker and relay gives the same."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from handoff_mq.telemetry import providers

NAMES = (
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

Readings = Mapping[str, Mapping[str, float]]
"""By channel, then by name."""

_latest: WeakKeyDictionary[object, Readings] = WeakKeyDictionary()


def are_wanted() -> bool:
    return providers.has_metrics()


def publish(source: object, readings: Readings) -> None:
    """Make these the readings that the gauges report for `source`, for as long as it lives."""
    if are_wanted():
        _latest[source] = readings
        _register()


@cache
def _register() -> None:
    for name in NAMES:
        providers.meter().create_observable_gauge(name, [partial(_observe, name)])


def _observe(name: str, _options: object) -> Iterator[Any]:
    from opentelemetry.metrics import Observation

    for readings in list(_latest.values()):
        for channel, values in readings.items():
            if name in values:
                yield Observation(values[name], {"channel": channel})
