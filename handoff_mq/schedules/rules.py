"""The instants of a schedule. cronsim reads the expression, and changes clocks as Debian's cron."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from itertools import takewhile
from typing import Literal, NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from handoff_mq.errors import ConfigError
from handoff_mq.records.durations import from_datetime, to_datetime
from handoff_mq.records.names import shown

Missed = Literal["latest", "skip", "all"]

LATE_MS = 60_000
"""An instant that is further in the past than this has been missed."""
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_SPANS = (
    ("days", 7),
    ("months", 12),
    ("days", 31),
    ("hours", 24),
    ("minutes", 60),
    ("seconds", 60),
)
"""Of the fields, from the last."""


class Cron(NamedTuple):
    """An expression in a time zone. Its instants are in the store's milliseconds."""

    expression: str
    zone: tzinfo

    @classmethod
    def parse(cls, text: str, tz: str | tzinfo) -> Self:
        from cronsim import CronSim, CronSimError

        if not isinstance(text, str):
            raise ConfigError(
                f'schedule takes a cron expression like "0 3 * * *", not {shown(text)}'
            )
        expression = " ".join(text.lower().split())
        expression = _NICKNAMES.get(expression, expression)
        try:
            next(CronSim(expression, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            problem = str(error).lower() or "it never comes"
            fields = "minute, hour, day of the month, month and day of the week"
            raise ConfigError(f"cron {text!r}: {problem}; its fields are {fields}") from None
        for field, (unit, span) in zip(reversed(expression.split()), _SPANS, strict=False):
            if any(int(step) > span for step in re.findall(r"/(\d+)", field)):
                raise ConfigError(
                    f"cron {text!r}: a step starts again after {span} {unit}, so {field} would "
                    "come too often; list the times, in several schedules if need be"
                )
        return cls(expression, tz if isinstance(tz, tzinfo) else _zone(tz))

    def __str__(self) -> str:
        return f"{self.expression} in {self.zone}"

    def local(self, instant: int) -> datetime:
        return to_datetime(instant).astimezone(self.zone)

    def after(self, start: int) -> Iterator[int]:
        from cronsim import CronSim

        instants = (from_datetime(at, "") for at in CronSim(self.expression, self.local(start)))
        # From inside a repeated hour, it also gives that hour's first occurrence.
        return (instant for instant in instants if instant > start)

    def first_due(self, last: int, now: int, missed: Missed) -> int | None:
        """The next instant to send, of those after `last` that have come."""

        def since(start: int) -> Iterator[int]:
            return takewhile(lambda instant: instant <= now, self.after(max(start, last)))

        if missed == "all":
            return next(since(last), None)
        found, window = next(since(now - LATE_MS), None), LATE_MS
        while found is None and missed == "latest" and now - window > last:
            window *= 2  # so that a long outage is not walked instant by instant
            found = max(since(now - window), default=None)
        return found


def _zone(name: object) -> tzinfo:
    wanted = str(name).strip().lower()
    if wanted == "utc":
        return UTC
    if found := next((zone for zone in available_timezones() if zone.lower() == wanted), None):
        return ZoneInfo(found)
    raise ConfigError(f"tz takes a time zone of this machine, like Europe/Oslo, not {shown(name)}")
