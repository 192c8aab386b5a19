"""Keeps a node that starts again from paying twice for a request that has changed.

A call with no record is new, unless a record of its kind has not been reached. A model's request
that differs from that record only in dates and times takes it. Any other is a `step_mismatch`.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from handoff_mq.concurrency.clock import GRACE
from handoff_mq.concurrency.tasks import poll_pauses

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CLOCK = re.compile(
    r"(?<![\w.-])(?:\d{4}-\d\d-\d\d(?:T\d\d:[\d:.]+)?|\d{4}/\d\d/\d\d|\d\d?[/.]\d\d?[/.]\d{4}"
    r"|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?|[12]\d{9}\.\d+"
    rf"|{_MONTH} +{_DAY}\b|{_DAY} {_MONTH}\b"
    r"|(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b)"
)


def without_clock(prompts: Any, known: dict[int, bytes]) -> bytes:
    """Sums up a model's prompts without their dates and times.

    The search is slow, and each request repeats the conversation. So `known` keeps the sum of each
    message, by the hash of its text.
    """
    sums = []
    for prompt in prompts:
        for text in map(repr, prompt if type(prompt) is list else [prompt]):
            if (key := hash(text)) not in known:
                timeless = _CLOCK.sub("", text.replace(r"\n", " "))
                known[key] = hashlib.sha256(timeless.encode(errors="replace")).digest()
            sums.append(known[key])
        sums.append(b"\n")
    return b"".join(sums)


@dataclass(eq=False)
class Request:
    """What one call asks for, as digests by which it is matched to a record."""

    label: str
    """Names the model or tool in a message."""
    stem: str
    """The digest of the whole request."""
    key: str
    """The key of its record, which is the stem and how often that has come."""
    kind: str
    """All models are of one kind. Each tool and each class of retriever is another."""
    shape: str
    """The digest of a model's request without its dates and times."""
    has_twin: bool = False
    """Whether a different request had the same shape at the same time."""
    has_ended: bool = False


class Likeness(NamedTuple):
    """What a record says of its request. The order is stored."""

    kind: str
    shape: str
    """Empty if the request had a twin, since a replay could not tell the two apart."""
    beside: list[str]
    """The calls of its kind that had begun and had no value, so that a replay may make them."""


class Requests:
    """Matches the requests of one try at a node to the records of its earlier tries."""

    def __init__(
        self,
        records: dict[str, Likeness],
        spare: set[str],
        accepted: set[str],
        refuse: Callable[[Request], NoReturn],
    ) -> None:
        """The `spare` records have no value, and need not be reached.

        The `accepted` ones may answer a changed request, as after `--accept-changes`.
        """
        self._unreached = records
        self._spare = spare
        self._accepted = accepted
        self._refuse = refuse
        self._known = {*records, *(key for one in records.values() for key in one.beside)}
        self._taken: set[str] = set()
        self._open: dict[Request, None] = {}

    def admit(self, call: Request) -> None:
        """Registers a call, and gives it the key of a record that differs only in its dates."""
        if call.key in self._taken:  # so the record has gone to a call that only looked like it
            self._refuse(call)
        if call.key not in self._known and (shape := call.shape):
            for key, record in self._unreached.copy().items():
                if record.shape == shape and self._take(call, key):
                    break
        self._unreached.pop(call.key, None)
        twins = [one for one in self._open.copy() if one.shape == call.shape and not one.has_ended]
        for twin in twins:
            if twin.stem != call.stem:
                twin.has_twin = call.has_twin = True
        self._open[call] = None

    def _take(self, call: Request, key: str) -> bool:
        if is_free := bool(self._unreached.pop(key, None)):
            call.key = key
            self._taken.add(key)
        return is_free

    def likeness(self, call: Request) -> Likeness:
        beside = [one.key for one in self._open.copy() if one.kind == call.kind and one is not call]
        return Likeness(call.kind, "" if call.has_twin else call.shape, beside)

    def has_value(self, call: Request) -> None:
        self._open.pop(call, None)

    def pauses(self, call: Request) -> Iterator[float]:
        """Yields the seconds to sleep before a call with no record may be made.

        Concurrent calls may start in any order, so another gets time to reach the record that this
        one has not matched.
        """
        deadline, pauses = time.monotonic() + GRACE, poll_pauses()
        while call.key not in self._known and (key := self._first_unreached(call.kind)):
            if time.monotonic() < deadline:
                yield next(pauses)
            elif key in self._accepted:
                self._take(call, key)
            else:
                self._refuse(call)

    def _first_unreached(self, kind: str) -> str:
        records = self._unreached.copy().items()
        return next((k for k, one in records if one.kind == kind and k not in self._spare), "")
