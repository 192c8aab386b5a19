"""What the application has registered to run, and with which options."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handoff_mq.errors import ConfigError
from handoff_mq.limits.rules.usage import Quota
from handoff_mq.outbox.route import Route
from handoff_mq.records.durations import Duration, to_ms
from handoff_mq.records.endings import Policy
from handoff_mq.schedules.rules import Cron, Missed
from handoff_mq.settings import whole_number


def parse_policy(max_attempts: int, backoff: Duration, timeout: Duration | None) -> Policy:
    return Policy(
        whole_number(max_attempts, "max_attempts", least=1),
        to_ms(backoff, "backoff"),
        None if timeout is None else to_ms(timeout, "timeout", positive=True),
    )


class ConsumerSpec(NamedTuple):
    """A channel's handler, with the options of `@consumer`."""

    route: Route
    fn: Callable[..., Any]
    concurrency: int
    policy: Policy
    falls_back: bool
    strict_steps: bool
    per_tenant: int | None


class SinkSpec(NamedTuple):
    """A sink's function, with the options of `@mq.sink`."""

    route: Route
    fn: Callable[..., Any]
    concurrency: int
    policy: Policy


class ScheduleSpec(NamedTuple):
    """A function that makes a state at set times, with the options of `@channel.schedule`."""

    route: Route
    name: str
    fn: Callable[..., Any]
    cron: Cron
    missed: Missed


@dataclass
class Registry:
    """All that has been declared on one `HandoffMQ`, by name."""

    routes: dict[str, Route] = field(default_factory=dict)
    consumers: dict[str, ConsumerSpec] = field(default_factory=dict)
    sinks: dict[str, SinkSpec] = field(default_factory=dict)
    refreshers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    reconcilers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    resources: dict[str, Callable[[], Any]] = field(default_factory=dict)
    middleware: list[Callable[[Any], Any]] = field(default_factory=list)
    on_dead: dict[str, Route] = field(default_factory=dict)
    """Where the notices of a channel's or sink's dead letters go."""
    schedules: dict[str, ScheduleSpec] = field(default_factory=dict)
    limits: dict[str, Quota] = field(default_factory=dict)
    pagers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    running: int = 0
    """How many calls of `run`, `drain` or `running` are under way."""

    def require_not_running(self, name: str) -> None:
        if self.running:
            raise ConfigError(
                f"{name} is registered too late for the run that is under way, which would never "
                "call it; register it before run(), running() or drain()"
            )


def register_once(table: dict[str, Any], name: str, entry: object, fn: object, what: str) -> None:
    if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise ConfigError(f"{what} must be a def or an async def that does not yield")
    if name in table:
        raise ConfigError(f"{name} already has {what}")
    table[name] = entry
