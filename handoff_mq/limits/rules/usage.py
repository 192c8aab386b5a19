"""How much of a limit is in use, across all processes, and when there is room for another step."""

import math
import re
from bisect import insort
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Self

from handoff_mq.errors import ConfigError
from handoff_mq.records import cbor, stored
from handoff_mq.records.cells import Cell
from handoff_mq.records.durations import describe, to_ms
from handoff_mq.records.names import shown
from handoff_mq.records.rows import ABSENT, Change, Row
from handoff_mq.records.status import Reason, Refused

_COUNT = r"[0-9]{1,3}(?:[, ][0-9]{3})+|[0-9][0-9_]{0,18}(?:\.[0-9]{1,6})?"
_RATE = re.compile(rf"({_COUNT})\s*((?a:[km])?)\s*(?:/|\sper\s)\s*(\S.*)", re.IGNORECASE)
_THOUSANDS_OR_FRACTION = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_MULTIPLES = {"": 1, "k": 1000, "m": 1_000_000}
_MOST_ENTRIES = 64
_LONGEST_MARGIN_MS = 50
_KEPT_MS = 60_000


class Rate(NamedTuple):
    """At most so many in any one period."""

    most: int
    period_ms: int

    def __str__(self) -> str:
        return f"{self.most:,} in {describe(self.period_ms)}"


_RECENTLY = Rate(2**53, 1000)
"""No limit at all. It only counts the permits of the last second."""


def parse_rate(text: object, name: str) -> Rate:
    """Reads a rate as people write it: `500/min`, `90k per minute`, `5/10s`.

    A fraction moves the period, so `0.5/s` is one in 2 s, and `2.5/s` is two in 0.8 s.
    """
    mistake = ConfigError(
        f"{name} must be a count and a period, such as '500/min', '90k/min' or '5/10s', "
        f"not {shown(text)}"
    )
    if not (isinstance(text, str) and (match := _RATE.fullmatch(text.strip()))):
        raise mistake
    number, multiple, period = match.groups()
    if _THOUSANDS_OR_FRACTION.fullmatch(number) and not multiple:
        raise ConfigError(f"{name} is {text!r}, whose point may mark thousands; write it without")
    try:
        period_ms = to_ms(period if period[0].isdigit() else f"1{period}", name, positive=True)
    except ConfigError:
        raise mistake from None
    if not (count := Fraction(re.sub("[, _]", "", number)) * _MULTIPLES[multiple.lower()]):
        raise ConfigError(f"{name} must allow more than nothing; admin.pause stops a channel")
    most = max(math.floor(count), 1)
    return Rate(most, math.ceil(period_ms * most / count))


class Quota(NamedTuple):
    """What a limit allows."""

    calls: Rate | None = None
    tokens: Rate | None = None
    concurrency: int = 0


class Holder(NamedTuple):
    """One process's share of a limit's concurrency, which it renews like a lease."""

    permits: int
    waiting: int
    """Its steps that wait in memory, ahead of all that are suspended."""
    until: int
    tenant: int = 0
    since: int = 0
    """The tenant of that process's next step, if it has one, and since when that has waited."""


def usage_cell(limit: str) -> Cell:
    return Cell.on(stored.LIMITS_CELL, limit)


def _span(rate: Rate) -> int:
    """A little more than the period, since a step starts a moment after it is counted."""
    return rate.period_ms + min(rate.period_ms // 50, _LONGEST_MARGIN_MS)


@dataclass(slots=True)
class Window:
    """What has been taken within the last period."""

    log: list[list[int]] = field(default_factory=list)
    """The time and the amount of each, oldest first."""
    debt: int = 0
    """What was used beyond the limit. It moves into the log, a period's worth at a time."""
    debt_at: int = 0

    @property
    def used(self) -> int:
        return sum(amount for _, amount in self.log) + self.debt

    def move_to(self, now: int, rate: Rate) -> None:
        span = _span(rate)
        if self.debt and now >= self.debt_at:
            periods = (now - self.debt_at) // span
            self.debt = max(self.debt - periods * rate.most, 0)
            self.add(self.debt_at + periods * span, due := min(self.debt, rate.most))
            self.debt, self.debt_at = self.debt - due, self.debt_at + (periods + 1) * span
        self.log = [entry for entry in self.log if entry[1] and entry[0] + span > now]

    def room_at(self, amount: int, rate: Rate, now: int) -> int:
        span, excess = _span(rate), self.used + min(amount, rate.most) - rate.most
        if excess <= 0:
            return now
        for at, taken in self.log:
            if (excess := excess - taken) <= 0:
                return at + span
        return self.debt_at + span * -(-excess // rate.most)

    def add(self, at: int, amount: int) -> None:
        """A long log is shortened by counting an entry as late as its closest neighbour."""
        insort(self.log, [at, amount])
        if len(log := self.log) > _MOST_ENTRIES:
            n = min(range(len(log) - 1), key=lambda n: log[n][1] * (log[n + 1][0] - log[n][0]))
            log[n + 1][1] += log[n][1]
            del log[n]

    def correct(self, taken_at: int, more: int, rate: Rate, now: int) -> None:
        """Corrects an estimate by `more`, which is negative if less was used."""
        if more > 0:
            self.add(now, fits := min(more, max(rate.most - self.used, 0)))
            self.debt_at = self.debt_at if self.debt else now + _span(rate)
            self.debt += more - fits
        elif taken_at + _span(rate) > now:
            for entry in self.log:
                if entry[0] >= taken_at:
                    entry[1], more = max(entry[1] + more, 0), min(entry[1] + more, 0)

    def ends_at(self, rate: Rate) -> int:
        return max(self.room_at(rate.most, rate, 0), 0)


@dataclass(slots=True)
class Usage:
    """One reading of a limit's row, and what has been done to it since. `change` writes that."""

    quota: Quota
    """As its last user declared it, for processes that do not have the application's code."""
    calls: Window = field(default_factory=Window)
    tokens: Window = field(default_factory=Window)
    recent: Window = field(default_factory=Window)
    """The permits of the last second."""
    holders: dict[str, Holder] = field(default_factory=dict)
    held_until: int = 0
    served: int = 0
    """The highest rank that has had a permit."""

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Raises `Refused` if it is damaged."""
        try:
            quota, calls, tokens, recent, holders, held_until, served = cbor.loads(row.body)
            rates = (rate and Rate(*rate) for rate in quota[:2])
            windows = (Window(*window) for window in (calls, tokens, recent))
            shares = {name: Holder(*share) for name, share in holders.items()}
            arguments: list[Any] = [Quota._make([*rates, quota[2]]), *windows, shares]
            return cls(*arguments, *[int(held_until), int(served)])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(Reason.UNDECODABLE, repr(error)) from error

    def move_to(self, now: int) -> None:
        for window, rate in self._windows():
            window.move_to(now, rate)
        self.holders = {name: share for name, share in self.holders.items() if share.until > now}

    def room_at(self, tokens: int, now: int) -> int:
        """When the rates and any hold will allow a step with this estimate."""
        times, quota = [now, self.held_until], self.quota
        if quota.calls:
            times.append(self.calls.room_at(1, quota.calls, now))
        if quota.tokens:
            times.append(self.tokens.room_at(max(tokens, 1), quota.tokens, now))
        return max(times)

    @property
    def free_permits(self) -> int:
        return self.quota.concurrency - sum(share.permits for share in self.holders.values())

    def take(self, tokens: int, now: int) -> None:
        for window, _ in self._windows():
            window.add(now, tokens if window is self.tokens else 1)

    def change(self, limit: str, expect: int = ABSENT, *, now: int) -> Change:
        """Returns the write of the limit's row, which is pruned once nothing in it counts."""
        ends = [window.ends_at(rate) for window, rate in self._windows()]
        until = max([now, self.held_until, *ends, *(s.until for s in self.holders.values())])
        windows = [[w.log, w.debt, w.debt_at] for w in (self.calls, self.tokens, self.recent)]
        body = [self.quota, *windows, self.holders, self.held_until, self.served]
        return Change([usage_cell(limit).put(body, min(until + _KEPT_MS, 2**52), expect)])

    def _windows(self) -> list[tuple[Window, Rate]]:
        quota, recently = self.quota, _RECENTLY if self.quota.concurrency else None
        pairs = (self.calls, quota.calls), (self.tokens, quota.tokens), (self.recent, recently)
        return [(window, rate) for window, rate in pairs if rate]
