"""What a suspended execution waits for, in a form that needs none of the application's code."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from handoff_mq.records import stored
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.names import derive_id
from handoff_mq.records.wire import ArrayLayout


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


def wake_time(waits: Iterable[Awaited]) -> int | None:
    """When the first of them times out; None if only news can end them."""
    times = [at for wait in waits for at in (wait.until, wait.wake_at or None) if at is not None]
    return min(times, default=None)


def is_well_formed(array: object) -> bool:
    """For a wait that another service reports. A newer service may have added elements."""
    if type(array) is not list:
        return False
    try:
        wait = msgspec.convert(array[: len(stored.WAIT)], Awaited)
    except msgspec.ValidationError:
        return False
    times = wait.since, wait.until or 0, wait.children, wait.ended, wait.timeout, wait.wake_at
    others = wait.set_aside, wait.tokens, wait.rank, *wait.prompt[1:]
    return (
        [*map(type, wait.prompt)] in ([], [bytes, int])
        and all(0 <= number <= LAST_MOMENT for number in times)
        and all(number.bit_length() < 64 for number in others)
    )
