"""Durations as people write them, and as the integer milliseconds we compute with."""

import math
import re
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING

from handoff_mq.errors import ConfigError
from handoff_mq.records.names import shown

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Duration = float | timedelta | str
"""Seconds, a `timedelta`, or text such as `"90s"`, `"1h 30m"` or `"PT5M"`."""

_LONGEST_MS = 100 * 366 * 86_400_000
_UNITS = {
    spelling: ms
    for ms, spellings in {
        1: "ms msec msecs millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
        604_800_000: "w wk week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:\s*,)?(?:\s+and)?\s*")
_MONTHS_OR_MINUTES = re.compile(rf"\s*({_NUMBER})\s*M(?![A-Za-z])")
_MOST_DAYS = _LONGEST_MS // _UNITS["d"]


def to_ms(value: Duration, name: str, *, positive: bool = False) -> int:
    """Convert a duration. `name` is the setting or argument that an error should blame."""
    ms = _parse(value)
    if ms is None or not 0 <= ms <= _LONGEST_MS:
        raise ConfigError(
            f"{name} must be a duration from 0 to 100 years, such as '90s', '1h 30m', '30d' "
            f"or 'PT5M', not {shown(value)}"
        )
    if positive and ms == 0:
        raise ConfigError(f"{name} must be longer than zero")
    if isinstance(value, str) and (match := _MONTHS_OR_MINUTES.match(value)):
        raise ConfigError(
            f"{name} is {shown(value)}, whose M could mean months or minutes; "
            f"write '{float(match[1]) * 30:g}d' for months, or '{match[1]}m' for minutes"
        )
    return math.ceil(round(ms, 6))


def age_to_ms(value: Duration, name: str, *, positive: bool = False) -> int:
    """Convert an age past which work is removed. A number that could count days needs a unit."""
    ms = to_ms(value, name, positive=positive)
    if re.fullmatch(_NUMBER, str(value).strip()) and 0 < ms / 1000 <= _MOST_DAYS:
        number = f"{ms / 1000:g}"
        raise ConfigError(
            f"{name} is {number}, which needs a unit; "
            f"write '{number}d' for days, or '{number}s' for seconds"
        )
    return ms


def _parse(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value / timedelta(milliseconds=1)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value * 1000
    if not isinstance(value, str):
        return None
    text = value.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text) * 1000
    if text.startswith("p"):
        try:
            return _iso_8601().validate_python(text.upper()) / timedelta(milliseconds=1)
        except ValueError:
            return None
    terms = _TERM.findall(text)
    if not terms or _TERM.sub("", text) or any(unit not in _UNITS for _, unit in terms):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in terms)


@cache
def _iso_8601() -> "TypeAdapter[timedelta]":
    from pydantic import TypeAdapter  # it is slow to import

    return TypeAdapter(timedelta)


def describe(ms: float) -> str:
    """A duration for people: `250ms`, `1.5s`, `3m`, `2.1h`."""
    for unit in ("d", "h", "m", "s"):
        if abs(ms) >= _UNITS[unit]:
            return f"{ms / _UNITS[unit]:.1f}".removesuffix(".0") + unit
    return f"{ms:.0f}ms"


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def from_datetime(moment: datetime, name: str) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigError(f"{name} must be a datetime with a time zone, not {shown(moment)}")
    return min((moment - _EPOCH) // timedelta(milliseconds=1), LAST_MOMENT)


def to_datetime(ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=ms)


LAST_MOMENT = 253_402_300_799_000
"""The end of the year 9999, where `datetime` stops."""
