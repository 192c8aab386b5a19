"""How every channel stands, across all processes, in time that does not grow with finished work."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from handoff_mq.admin import holds, trends, waiting
from handoff_mq.admin.alerts import TIGHTEST_TTL, Alert, firing
from handoff_mq.admin.trends import Period, Point
from handoff_mq.admin.waiting import WaitGroup
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.limits import pauses
from handoff_mq.records.durations import LAST_MOMENT, to_datetime
from handoff_mq.records.queues import Phase, Queue
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind, Place
from handoff_mq.schedules import scheduler
from handoff_mq.schedules.rules import LATE_MS
from handoff_mq.store import counters, presence
from handoff_mq.store.presence import Offer, Presence
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry.metrics import Count, Level, Timing

MOST_COUNTED = 100_000
"""In any one queue. Counting a million rows would take a SQL store too long."""
_WINDOW_MS = 5 * 60_000
_SUSTAINED_MINUTES = 3
_SLOW_TIMES, _LEAST_SLOW_SECONDS, _SLOW_WITH_NO_USUAL_SECONDS = 10, 60, 300
_LEAST_FAILURES, _LONG_BACKOFF_MS, _MOST_SAMPLED = 3, 60_000, 20
_REMOVED_SCHEDULE_MS = 86_400_000
"""A schedule that is overdue by this much is no longer shown."""


@dataclass(frozen=True, slots=True)
class StuckWorker:
    """A worker that is alive, but cannot work on a channel."""

    host: str
    pid: int
    cause: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}: {self.cause}"


@dataclass(frozen=True, slots=True)
class Schedule:
    """One `@channel.schedule`, as the workers last left it."""

    name: str
    cron: str
    next: datetime
    is_overdue: bool

    def __str__(self) -> str:
        when = "has been due since" if self.is_overdue else "is next due at"
        return f"the schedule {self.name} ({self.cron}), which {when} {waiting.moment(self.next)}"


@dataclass(frozen=True, slots=True)
class ChannelStatus:
    """How one channel or sink stands. The three maps count its records by status."""

    name: str
    publishers: dict[str, int]
    deliveries: dict[str, int]
    executions: dict[str, int]
    oldest_wait: float | None
    """Seconds for which something due has waited, in the outbox, the broker or the inbox."""
    workers: int
    free_slots: int
    min_consumers: int
    signals: dict[str, float]
    """What the alerts go by."""
    stuck_workers: list[StuckWorker] = field(default_factory=list)
    waits: list[WaitGroup] = field(default_factory=list)
    """What its suspended handoffs are waiting for."""
    schedules: list[Schedule] = field(default_factory=list)
    paused_since: datetime | None = None
    following: int = 0
    """How many of its handoffs wait behind an earlier one of their order key."""


@dataclass(frozen=True, slots=True)
class Overview:
    """What `status` reports: every channel, the alerts, and the last half hour."""

    at: datetime
    channels: list[ChannelStatus]
    alerts: list[Alert]
    history: list[Point]


class _Line(NamedTuple):
    """How one queue stands."""

    queue: Queue
    length: int
    waited: float
    """The seconds for which its first row has been due."""
    due: int
    """How many of its rows are due. They are counted only in an inbox."""


async def overview(repository: Repository, *, finished: bool = True) -> Overview:
    now, heads, _ = await repository.survey()
    queues = [q for q in heads if q.kind in RECORD_KINDS and (finished or q.phase != Phase.DONE)]
    lengths = await repository.count(queues, LAST_MOMENT, MOST_COUNTED)
    inboxes = [queue for queue in queues if queue.is_inbox and heads[queue] <= now]
    due = dict(zip(inboxes, await repository.count(inboxes, now, MOST_COUNTED), strict=True))
    lines = defaultdict(list)
    for queue, length in zip(queues, lengths, strict=True):
        waited = (now - heads[queue]) / 1000
        lines[queue.channel].append(_Line(queue, length, waited, due.get(queue, 0)))

    workers = await presence.live_workers(repository) if presence.WORKERS in heads else []
    counted = await counters.read_counts(repository) if counters.COUNTS in heads else []
    minimums = await counters.read_minimums(repository) if counters.MINIMUMS in heads else {}
    recent = trends.between(counted, now - _WINDOW_MS, LAST_MOMENT)
    minutes = [
        trends.between(counted, now - (ago + 1) * 60_000, now - ago * 60_000)
        for ago in range(_SUSTAINED_MINUTES)
    ]
    positions = await scheduler.read_all(repository) if scheduler.SCHEDULES in heads else []
    positions = [one for one in positions if one.next > now - _REMOVED_SCHEDULE_MS]
    scheduled = (position.channel for position in positions)
    paused = pauses.among(heads)
    offered = (name for worker in workers for name in worker.offers)
    channels = [
        _channel(name, lines[name], workers, minimums.get(name, 0), _counted(name, recent, minutes))
        for name in sorted({*lines, *minimums, *recent.channels, *offered, *scheduled, *paused})
    ]
    channels = [
        _paused(one, paused[one.name], lines[one.name]) if one.name in paused else one
        for one in channels
    ]
    usual = Period(counted)
    for channel in channels:
        behind_letters = await holds.count_blocked(repository, channel.name, heads)
        channel.signals["handoff_held_by_dead_letters"] = min(behind_letters, channel.following)
        channel.signals["handoff_slow_handlers"] = _count_slow(channel.name, workers, usual, now)
        put_off = await _count_long_backoffs(repository, lines[channel.name])
        channel.signals["handoff_attempt_failure_rate"] = _failure_rate(channel.signals, put_off)
        channel.schedules.extend(
            Schedule(one.name, one.cron, to_datetime(one.next), one.next < now - LATE_MS)
            for one in positions
            if one.channel == channel.name
        )
    for channel in channels if finished else ():
        suspended = [x.queue for x in lines[channel.name] if x.queue.status == "suspended"]
        channel.waits.extend(await waiting.groups(repository, suspended))
    alerts = [alert for channel in channels for alert in firing(channel.name, channel.signals)]
    alerts.sort(key=lambda alert: (alert.severity != "high", alert.name == Count.COLD_START))
    return Overview(to_datetime(now), channels, alerts, trends.history(counted, now))


def _paused(channel: ChannelStatus, since: int, lines: list[_Line]) -> ChannelStatus:
    """Work that waits as it was told to raises no alert. What a relay should ship still does."""
    unshipped = [x.waited for x in lines if x.queue.is_relayed(DeliveryStatus.PENDING)]
    signals = {"handoff_unserved_seconds": 0, "handoff_inbox_depth": 0}
    lag = {"handoff_outbox_lag_seconds": max([0, *unshipped])}
    return replace(
        channel, signals=channel.signals | signals | lag, paused_since=to_datetime(since)
    )


async def _count_long_backoffs(repository: Repository, lines: list[_Line]) -> int:
    """Failures that are not retried soon, and so would drop out of the recent counts unmended."""
    count = 0
    for line in lines:
        if line.waited < 0 and is_backlog(line.queue):
            rows = await repository.oldest(line.queue, _MOST_SAMPLED, LAST_MOMENT, BRIEF)
            count += sum(
                last.what == "failed" and record.due_at - last.at > _LONG_BACKOFF_MS
                for record in await repository.decode(rows)
                for last in record.history[-1:]
            )
    return count


def _failure_rate(signals: dict[str, float], put_off: int) -> float:
    """Of the receiver's attempts or of the publishers' calls, whichever is worse.

    One or two failures that are retried at once are no trouble, however quiet the channel is.
    """
    failed, unpublished = max(signals[Count.FAILED], put_off), signals[Count.PUBLISHER_FAILED]
    rates = [0.0]
    if put_off or failed >= _LEAST_FAILURES:
        rates.append(failed / max(signals[Count.STARTED], failed))
    if unpublished >= _LEAST_FAILURES:
        rates.append(unpublished / (unpublished + signals[Count.SENT]))
    return max(rates)


def _count_slow(channel: str, workers: list[Presence], usual: Period, now: int) -> int:
    """With nothing recent to compare it with, work that has a timeout is left to that."""
    running = [r for w in workers for r in w.running if r.channel == channel and not r.is_waiting]
    if (p95 := usual.quantile(Timing.PROCESSING, channel, 0.95)) is None:
        running, limit = [r for r in running if not r.has_timeout], _SLOW_WITH_NO_USUAL_SECONDS
    else:
        limit = max(int(_SLOW_TIMES * p95), _LEAST_SLOW_SECONDS)
    return sum(now - one.since > limit * 1000 for one in running)


def _needs_a_worker(queue: Queue) -> bool:
    """Once its rows are due. A running one is due when its lease has run out."""
    is_running = queue.is_local(ExecutionStatus.RUNNING)
    return is_running or queue.is_inbox or queue.is_relayed(DeliveryStatus.SENT)


def is_backlog(queue: Queue) -> bool:
    """Whether its rows are work to do once they are due. A suspended one is due at its timeout."""
    if queue.place is Place.FOLLOWING:
        return False
    return queue.is_inbox or (queue.kind is Kind.DELIVERY and queue.status in ("pending", "sent"))


def _channel(
    name: str, lines: list[_Line], workers: list[Presence], minimum: int, counted: dict[str, float]
) -> ChannelStatus:
    offers = presence.offers_for(name, workers)
    stuck = [StuckWorker(w.host, w.pid, w.stuck[name]) for w in workers if name in w.stuck]
    signals = counted | _standing(lines, offers)
    signals["handoff_workers_below_min_consumers"] = max(minimum - len(offers), 0)
    signals["handoff_stuck_workers"] = len(stuck)
    counts: dict[Kind, Counter[str]] = defaultdict(Counter)
    for line in lines:
        counts[line.queue.kind][str(line.queue.status)] += line.length
    return ChannelStatus(
        name,
        dict(counts[Kind.PUBLISHER]),
        dict(counts[Kind.DELIVERY]),
        dict(counts[Kind.CONSUMER]),
        max((x.waited for x in lines if is_backlog(x.queue) and x.waited >= 0), default=None),
        len(offers),
        sum(offer.free_slots for offer in offers),
        minimum,
        signals,
        stuck,
        following=sum(x.length for x in lines if x.queue.place is Place.FOLLOWING),
    )


def _standing(lines: list[_Line], offers: list[Offer]) -> dict[str, float]:
    newest = max((offer.version for offer in offers), default=None)
    pending = [x.waited for x in lines if x.queue.status == "pending" and is_backlog(x.queue)]
    unserved = [] if offers else [line.waited for line in lines if _needs_a_worker(line.queue)]
    too_new = [x for x in lines if newest and x.queue.is_inbox and x.queue.version > newest]
    return {
        "handoff_outbox_lag_seconds": max([0, *pending]),
        "handoff_unserved_seconds": max([0, *unserved]),
        "handoff_dead_letters": sum(x.length for x in lines if x.queue.status == "dead"),
        "handoff_unknown_deliveries": sum(x.length for x in lines if x.queue.status == "unknown"),
        "handoff_waiting_for_newer_worker": sum(
            line.due if line.queue.status == "suspended" else line.length for line in too_new
        ),
        "handoff_inbox_depth": sum(line.due for line in lines),
    }


def _counted(channel: str, recent: Period, minutes: Sequence[Period]) -> dict[str, float]:
    signals: dict[str, float] = {str(signal): recent.count(signal, channel) for signal in Count}
    encodings, reached = signals[Count.SERIALIZED], signals[Count.STALE] + signals[Count.STARTED]
    reached = max(reached, signals[Count.SENT])  # a sender with its own store sees no start
    latencies = [one.quantile(Timing.LATENCY, channel, 0.95, at_least=True) for one in minutes]
    signals |= {
        "round_trip_validation_failure_rate": signals[Count.ROUND_TRIP_FAILURE] / max(encodings, 1),
        "serialization_error_rate": signals[Count.SERIALIZATION_ERROR] / max(encodings, 1),
        "stale_task_rejection_rate": signals[Count.STALE] / max(reached, 1),
        "rehydration_latency": recent.quantile(Timing.REHYDRATION, channel, 0.95) or 0,
        "handoff_to_processing_latency": min(latency or 0 for latency in latencies),
    }
    if (channel, Level.TTL) in recent.levels:
        signals[TIGHTEST_TTL] = recent.levels[channel, Level.TTL] / 1000
    return signals
