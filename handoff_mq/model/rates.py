"""Rates as people write them: `500/min`, `90k per minute`, `5/10s`."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from handoff_mq.errors import ConfigError
from handoff_mq.model.durations import describe, to_ms
from handoff_mq.model.names import shown

_COUNT = r"[0-9]{1,3}(?:[, ][0-9]{3})+|[0-9][0-9_]{0,18}(?:\.[0-9]{1,6})?"
_RATE = re.compile(rf"({_COUNT})\s*((?a:[km])?)\s*(?:/|\sper\s)\s*(\S.*)", re.IGNORECASE)
_THOUSANDS_OR_FRACTION = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_MULTIPLES = {"": 1, "k": 1000, "m": 1_000_000}


class Rate(NamedTuple):
    """At most so many in any one period."""

    most: int
    period_ms: int

    def __str__(self) -> str:
        return f"{self.most:,} in {describe(self.period_ms)}"


def parse_rate(text: object, name: str) -> Rate:
    """A fraction moves the period, so `0.5/s` is one in 2 s, and `2.5/s` is two in 0.8 s."""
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
