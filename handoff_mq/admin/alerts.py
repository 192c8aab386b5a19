"""What counts as trouble. `telemetry/alerts.yml` has the same rules for Prometheus."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from handoff_mq.records.durations import describe

Severity = Literal["high", "medium"]


@dataclass(frozen=True, slots=True)
class Alert:
    """A signal that is past its threshold on one channel."""

    name: str
    severity: Severity
    channel: str
    value: float
    threshold: float
    advice: str

    def __str__(self) -> str:
        above = f"{reading(self.name, self.value)}, above {reading(self.name, self.threshold)}"
        return f"[{self.severity}] {self.name} on {self.channel or '-'} is {above}. {self.advice}"


def reading(name: str, value: float) -> str:
    """A signal's value, in its unit."""
    if name.endswith("_rate"):
        return f"{100 * value:.3g}%"
    return describe(value * 1000) if name.endswith(("_seconds", "_latency")) else f"{value:,.0f}"


class Rule(NamedTuple):
    """The threshold above which a signal becomes an alert, and what to do about it."""

    name: str
    severity: Severity
    advice: str
    above: float | str
    """A number, or the name of another signal."""


def _high(name: str, advice: str, above: float | str = 0) -> Rule:
    return Rule(name, "high", advice, above)


def _medium(name: str, advice: str, above: float | str = 0) -> Rule:
    return Rule(name, "medium", advice, above)


TIGHTEST_TTL = "handoff_tightest_ttl_seconds"

RULES = (
    _high(
        "state_checksum_mismatch_count",
        "Stored bytes changed. Check the store, send the same key and state again, then replay.",
    ),
    _high(
        "truncated_payload_count",
        "Something cuts stored values short. Check restores and proxies, send again, then replay.",
    ),
    _high(
        "deserialization_fallback_count",
        "A handler resumed from an older checkpoint and redid work. Find what damaged the newest.",
    ),
    _high(
        "no_readable_checkpoint_count",
        "A handler could not resume. Replay it with --from-checkpoint.",
    ),
    _high(
        "round_trip_validation_failure_rate",
        "A state did not read back the same. Fix the type that the sender's error names.",
    ),
    _high(
        "handoff_within_margin_count",
        "Work arrived with less than its margin left. Add workers, or lengthen the TTL.",
    ),
    _high("handoff_workers_below_min_consumers", "Start workers for this channel."),
    _high(
        "handoff_stuck_workers",
        "A worker cannot work; handoff-mq status says why. If a call hung, fix it and restart.",
    ),
    _high(
        "handoff_outbox_lag_seconds",
        "Check that a relay runs and reaches the broker; for a sink, that a worker runs it.",
        above=60,
    ),
    _high(
        "handoff_unserved_seconds",
        "Work is due, and no worker serves its channel. Start one, or check the channel's name.",
        above=60,
    ),
    _high(
        "handoff_unknown_deliveries",
        "Ask the provider, then run handoff-mq resolve. handoff-mq unknown lists them.",
    ),
    _high(
        "handoff_held_by_dead_letters",
        "A dead letter holds up its order key. Replay or discard it, and these go on.",
    ),
    _medium(
        "handoff_attempt_failure_rate",
        "Most attempts fail. Read the error in an unfinished handoff's history, and fix its cause.",
        above=0.5,
    ),
    _medium(
        "serialization_error_rate",
        "States are being refused. The senders' errors name the path.",
        above=0.005,
    ),
    _medium(
        "state_cycle_or_depth_count",
        "A state contains itself or is too deep. Refer to the repeated part by an id.",
    ),
    _medium(
        "handoff_payload_size_near_limit",
        "Trim the state or headers, or raise the limit on the receivers first.",
    ),
    _medium(
        "handoff_to_processing_latency",
        "Work waits longer than the tightest TTL allows. Add workers or concurrency.",
        above=TIGHTEST_TTL,
    ),
    _medium(
        "stale_task_rejection_rate",
        "Work expires unhandled. Add workers, lengthen the TTL, or make the channel refreshable.",
        above=0.02,
    ),
    _medium(
        "receiver_cold_start_miss_count",
        "In the last 5 minutes, work was sent with no worker. None is lost. Keep one running.",
    ),
    _medium(
        "rehydration_latency",
        "States are slow to load. Check the store, or wrap large parts in Lazy.",
        above=1,
    ),
    _medium(
        "handoff_slow_handlers",
        "Work has run far longer than usual. Cancel it if it has hung, and give it a timeout.",
    ),
    _medium("handoff_inbox_depth", "Handlers are behind. Add workers or concurrency.", above=1000),
    _medium(
        "handoff_waiting_for_newer_worker",
        "No worker can read these states' version. Finish the deploy.",
    ),
    _medium(
        "handoff_dead_letters", "Run handoff-mq dlq list, fix the cause, then replay or discard."
    ),
)


def firing(channel: str, signals: Mapping[str, float]) -> list[Alert]:
    alerts = []
    for name, severity, advice, above in RULES:
        threshold = signals.get(above) if isinstance(above, str) else above
        if threshold is not None and signals.get(name, 0) > threshold:
            alerts.append(Alert(name, severity, channel, signals[name], threshold, advice))
    return alerts
