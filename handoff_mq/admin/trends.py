"""Sums up the counts of all processes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from handoff_mq.records.durations import to_datetime
from handoff_mq.store.counters import KEPT_MS, Timed
from handoff_mq.telemetry.metrics import BUCKETS, Count, Counts, Level, Timing

_POINT_MS = 30_000


class Period:
    """All that was counted in some stretch of time. A channel of None stands for all of them."""

    def __init__(self, counted: Iterable[Timed]) -> None:
        total = Counts({}, {})
        for timed in counted:
            total.add(timed.counts)
        self.levels = total.levels
        self._counts: Counter[tuple[str | None, str, int]] = Counter()
        for (channel, name, bucket), count in total.counts.items():
            self._counts[channel, name, bucket] = count
            self._counts[None, name, bucket] += count

    @property
    def channels(self) -> set[str]:
        return {channel for channel, _, _ in self._counts if channel is not None}

    def count(self, signal: Count, channel: str | None) -> int:
        return self._counts[channel, signal, 0]

    def quantile(
        self, signal: Timing, channel: str | None, share: float, *, at_least: bool = False
    ) -> float | None:
        """In seconds, interpolated within its bucket as Prometheus does, or else its low end."""
        counts = [self._counts[channel, signal, bucket] for bucket in range(len(BUCKETS) + 1)]
        rank = share * sum(counts)
        for low, high, count in zip((0, *BUCKETS), (*BUCKETS, BUCKETS[-1]), counts, strict=True):
            if count and rank <= count:
                return low if at_least else low + (high - low) * rank / count
            rank -= count
        return None


def between(counted: Sequence[Timed], start: float, end: float) -> Period:
    return Period(timed for timed in counted if start < timed.at <= end)


@dataclass(frozen=True, slots=True)
class Point:
    """One point of the charts of the last half hour."""

    at: datetime
    sent_per_second: float
    completed_per_second: float
    latency_p50: float | None
    latency_p95: float | None
    backlog: float


def history(counted: Sequence[Timed], now: int) -> list[Point]:
    slots: list[list[Timed]] = [[] for _ in range(KEPT_MS // _POINT_MS)]
    for timed in counted:
        if (age := max(now - timed.at, 0) // _POINT_MS) < len(slots):
            slots[age].append(timed)
    return [
        Point(
            to_datetime(now - age * _POINT_MS),
            period.count(Count.SENT, None) * 1000 / _POINT_MS,
            period.count(Count.COMPLETED, None) * 1000 / _POINT_MS,
            period.quantile(Timing.LATENCY, None, 0.5),
            period.quantile(Timing.LATENCY, None, 0.95),
            period.levels.get(("", Level.BACKLOG), 0),
        )
        for age, period in reversed(list(enumerate(map(Period, slots))))
    ]
