"""`Limit` and `RetryAfter`, by which an application describes a provider's limits.

A `RetryAfter` that names a limit holds that limit, on its way out of a step, a handler or a sink.
"""

import asyncio
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.limits.limiter import Done, Limiter, Permit
from handoff_mq.limits.rules.usage import Quota
from handoff_mq.records.durations import Duration, describe, to_ms
from handoff_mq.records.names import shown
from handoff_mq.state.exception_parts import walk_group


class Limit:
    """Get one from `HandoffMQ.limit`, and pass it to `ctx.step` as `uses`."""

    def __init__(self, name: str, quota: Quota, limiter: Callable[[], Limiter]) -> None:
        self.name = name
        self._quota = quota
        self._limiter = limiter

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"

    def tokens(self, estimate: float, actual: Callable[[Any], float | None] | None = None) -> "Use":
        """For `uses`: take `estimate` tokens, and settle with `actual(value)` when the step ends.

        If `actual` returns None, the estimate stands.
        """
        if (rate := self._quota.tokens) is None:
            raise ConfigError(f"the limit {self.name!r} counts no tokens; declare it with tokens=")
        if (count := token_count(estimate, "an estimate")) > rate.most:
            raise ConfigError(
                f"a step that needs {count:,} tokens could never start, "
                f"since the limit {self.name!r} allows {rate}"
            )
        if actual is not None and not callable(actual):
            raise ConfigError("actual must be a function of the step's value")
        return Use(self, count, actual)


class Use(NamedTuple):
    """What one step takes of a limit."""

    limit: Limit
    estimate: int = 0
    actual: Callable[[Any], float | None] | None = None

    @staticmethod
    def of(uses: object) -> "Use":
        if not isinstance(uses, Limit | Use):
            raise ConfigError(
                f"uses takes one limit, or limit.tokens(...), not {type(uses).__name__}; "
                "to give your function a keyword of that name, wrap it in a partial"
            )
        return uses if isinstance(uses, Use) else Use(uses)

    @property
    def quota(self) -> Quota:
        return self.limit._quota

    @property
    def limiter(self) -> Limiter:
        return self.limit._limiter()

    def request(self, permit: Permit) -> None:
        self.limiter.request(self.limit.name, self.quota, permit)

    def release(self, permit: Permit, used: int | None) -> Done | None:
        return self.limiter.release(self.limit.name, self.quota, permit, used)

    def hold(self, until: int) -> Done:
        return self.limiter.hold(self.limit.name, self.quota, until)


def token_count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 2**53:
        raise ConfigError(f"{what} must be a number of tokens from 0 up, not {shown(value)}")
    return math.ceil(float(value))


class RetryAfter(HandoffError):
    """Raise this when a provider says to come back later. The retry then uses no attempt.

    With a `limit`, every worker holds that limit's steps for as long. It also says that the
    provider did not act, so a sink's call or a `repeat=False` step may be made again.
    """

    limit: Limit | None = None  # a recorded error comes back without it

    def __init__(self, duration: Duration, limit: Limit | None = None) -> None:
        if limit is not None and not isinstance(limit, Limit):
            raise ConfigError(f"RetryAfter takes a limit from mq.limit, not {shown(limit)}")
        self.seconds = to_ms(duration, "the duration of RetryAfter") / 1000
        self.limit = limit
        self._has_held = False
        super().__init__(f"try again in {describe(self.seconds * 1000)}")


def hold(error: RetryAfter, now: int) -> Done | None:
    """Holds the error's limit, but only once, though the error passes a step and its handler."""
    if error.limit is None or error._has_held:
        return None
    error._has_held = True
    return Use(error.limit).hold(now + round(error.seconds * 1000))


def delay_ms(error: BaseException) -> int | None:
    """Returns the delay of a `RetryAfter`, or of a group of nothing else, and otherwise None."""
    members = [one for one in walk_group(error) if not isinstance(one, BaseExceptionGroup)]
    asked = [one.seconds for one in members if isinstance(one, RetryAfter)]
    return round(1000 * max(asked)) if asked and len(asked) == len(members) else None


async def hold_limits(error: BaseException, now: int) -> None:
    for one in walk_group(error):
        if isinstance(one, RetryAfter) and (written := hold(one, now)):
            await asyncio.wrap_future(written)
