"""What a suspended execution waits for, in a form that needs none of the application's code."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from handoff_mq.records import stored
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.names import derive_id
from handoff_mq.records.wire import ArrayLayout

_NEVER = 200_000_000_000_000
"""Thousands of years. Added to the present, it keeps a queue in the order of suspension."""


class WaitKind(StrEnum):
    """What a wait is for. The values are stored."""

    SIGNAL = "signal"
    SLEEP = "sleep"
    ASK = "ask"
    LIMIT = "limit"
    """A step waits for a permit. It has no entry in the journal."""


class Awaited(NamedTuple):
    """One open wait. The journal has it as it began, and the execution as it now stands."""

    name: str
    kind: str
    since: int
    until: int | None = None
    prompt: Sequence[Any] = ()
    """The SHA-256 and size of the part that holds its prompt and its type."""
    set_aside: int = 0
    """The token of a signal that did not fit, and that another may therefore replace."""
    problem: str = ""
    """What was wrong with that signal."""
    channel: str = ""
    """Of the children that it asked; or the name of the limit."""
    prefix: str = ""
    """How their keys begin."""
    children: int = 0
    ended: int = 0
    """How many of the first children are known to have ended, so that no look reads them again."""
    fails_fast: bool = False
    """Whether one child's failure ends the wait."""
    timeout: int = 0
    """How long the children were given, which starts again for one that is replayed."""
    tokens: int = 0
    """The step's estimate."""
    rank: int = 0
    """Its place among all that wait for the limit. The lowest goes first."""
    wake_at: int = 0
    """When an `asyncio.timeout` or the like around it runs out."""

    @property
    def label(self) -> str:
        """What people know it by."""
        return self.channel if self.kind == WaitKind.LIMIT else self.name

    @property
    def stamp(self) -> str:
        """Tells this wait from an earlier or a later one of the same name."""
        return derive_id("", self.name, str(self.since), *map(str, self.prompt))[:16]

    def is_for_limit(self, limit: str) -> bool:
        return self.kind == WaitKind.LIMIT and self.channel == limit

    def child_key(self, index: int) -> str:
        return f"{self.prefix}/{index}"

    def child_ids(self, start: int = 0, most: int | None = None) -> list[str]:
        indexes = range(self.children)[start:][:most]
        return [derive_id(self.channel, self.child_key(index)) for index in indexes]

    def is_due(self, now: int) -> bool:
        return self.until is not None and now >= self.until


WAIT = ArrayLayout(Awaited, stored.WAIT)


def wake_time(waits: Iterable[Awaited], now: int) -> int:
    """When a worker takes the execution up again, unless something wakes it sooner."""
    times = [at for wait in waits for at in (wait.until, wait.wake_at or None) if at is not None]
    return min(times, default=now + _NEVER)


def is_never(due_at: int) -> bool:
    return due_at >= _NEVER


def is_well_formed(array: object) -> bool:
    """For a wait that another service reports."""
    if type(array) is not list or len(array) < len(stored.WAIT):
        return False
    wait = WAIT.read(array)
    texts = wait.name, wait.kind, wait.problem, wait.channel, wait.prefix
    numbers = wait.since, wait.until or 0, wait.children, wait.ended, wait.timeout
    return (
        all(type(text) is str for text in texts)
        and all(type(number) is int and 0 <= number <= LAST_MOMENT for number in numbers)
        and type(wait.prompt) is list
        and [*map(type, wait.prompt)] in ([], [bytes, int])
    )
