"""How long each kind of caller waits for a store that does not answer."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from handoff_mq.errors import (
    BrokerUnavailable,
    ConfigError,
    HandoffError,
    RowLocked,
    StoreBusy,
    StoreUnavailable,
    TransactionError,
)

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

log = logging.getLogger("handoff_mq")

_REMIND_SECONDS = 30
_MOST_OVERRUNS = 3


class RetryBudget(NamedTuple):
    """The seconds for which a call is retried while the store is down, and while it is locked."""

    outage: float
    lock: float


BRIEF = RetryBudget(outage=5, lock=5)
"""For an application's call: it would rather hear of an outage than hang."""
HANDLER = RetryBudget(outage=math.inf, lock=5)
"""For a handler's call: an outage passes, but a lock may be the handler's own."""
ENDLESS = RetryBudget(outage=math.inf, lock=math.inf)
NONE = RetryBudget(outage=0, lock=math.nan)
"""One try, with the store's own error."""


class LockTimeout(TransactionError):
    """An open transaction held a lock for longer than the caller would wait."""

    def __init__(self, cause: StoreBusy, seconds: float) -> None:
        super().__init__(
            f"waited {seconds:g} s, but {cause}. If that open transaction is this caller's own, "
            "pass it as tx= or commit it first"
        )


class Overrun(RowLocked):
    """The server cancelled one try for taking too long, and so wrote nothing.

    As with a locked row, one item of a batch may be to blame, and it is tried again alone.
    """


class StatementTimeout(HandoffError):
    """The server will not let a statement finish. It is no outage, so waiting will not help."""


async def with_retries(attempt: Callable[[], Awaitable[T]], budget: RetryBudget) -> T:
    try:
        return await attempt()
    except StoreUnavailable as error:
        return await retry(attempt, error, budget)


async def retry(
    attempt: Callable[[], Awaitable[T]], first: StoreUnavailable, budget: RetryBudget
) -> T:
    """Go on after a first failure, which keeps the cost of retrying off the usual path."""
    from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

    if budget is NONE:
        raise first
    if isinstance(first, Overrun) and budget.outage < math.inf:
        raise StatementTimeout(str(first)) from None
    began = {isinstance(first, StoreBusy): time.monotonic()}
    overruns = int(isinstance(first, Overrun))

    def is_spent(state: "RetryCallState") -> bool:
        nonlocal overruns
        error = state.outcome and state.outcome.exception()
        if isinstance(error, Overrun):  # A short spell of load gets a few tries.
            overruns += 1
            return overruns >= _MOST_OVERRUNS
        locked = isinstance(error, StoreBusy)
        began.pop(not locked, None)
        waited = time.monotonic() - began.setdefault(locked, time.monotonic())
        return waited > (budget.lock if locked else budget.outage)

    async def again() -> T:
        return await attempt()

    try:
        return await AsyncRetrying(
            retry=retry_if_exception_type(StoreUnavailable),
            wait=wait_random_exponential(multiplier=0.02, max=0.5),
            stop=is_spent,
            before_sleep=_log_attempt,
            reraise=True,
        )(again)
    except Overrun as overrun:
        raise StatementTimeout(str(overrun)) from None
    except StoreBusy as busy:
        raise LockTimeout(busy, budget.lock) from busy


async def supervise(job: Callable[[], Awaitable[None]]) -> None:
    """Keep a background job going through anything but a mistake in the settings."""
    from tenacity import AsyncRetrying, retry_if_exception, wait_random

    async def again() -> None:
        await job()

    await AsyncRetrying(
        retry=retry_if_exception(
            lambda e: isinstance(e, Exception) and not isinstance(e, ConfigError)
        ),
        wait=wait_random(0.2, 0.8),
        before_sleep=_log_attempt,
    )(again)


_logged_at: dict[type, float] = {}


def _log_attempt(state: "RetryCallState") -> None:
    if state.outcome is not None and (error := state.outcome.exception()):
        log_failure(error)


def log_failure(error: BaseException) -> None:
    """Log an outage now and then, and anything else every time."""
    if not isinstance(error, StoreUnavailable | BrokerUnavailable):
        log.error("a background job failed and will start again", exc_info=error)
    elif time.monotonic() - _logged_at.get(type(error), -math.inf) > _REMIND_SECONDS:
        _logged_at[type(error)] = time.monotonic()
        log.warning("waiting: %s", error)
