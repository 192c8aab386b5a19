"""Keeps a node that starts again from paying twice for a request that has changed.

A call with no record is new, unless a record of its kind has not been reached. A model's request
that differs from that record only in dates and times takes it. Any other is a `step_mismatch`.
"""

import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.records.status import Reason, Refused

if TYPE_CHECKING:
    from handoff_mq.integrations.langgraph.nodes import Node
    from handoff_mq.integrations.langgraph.notes import Call

_PATIENCE = 5.0
"""Seconds for a call beside the new one to reach its record, as they may start in any order."""

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CLOCK = re.compile(
    r"(?<![\w.-])(?:\d{4}-\d\d-\d\d(?:T\d\d:[\d:.]+)?|\d{4}/\d\d/\d\d|\d\d?[/.]\d\d?[/.]\d{4}"
    r"|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?|[12]\d{9}\.\d+"
    rf"|{_MONTH} +{_DAY}\b|{_DAY} {_MONTH}\b"
    r"|(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b)"
)


def without_clock(request: object) -> str:
    return _CLOCK.sub("", repr(request).replace(r"\n", " "))


class Likeness(NamedTuple):
    """What a record says of its request. The order is stored."""

    kind: str
    """All models are of one kind. Each tool and each class of retriever is another."""
    shape: str
    """Of a model's request without its dates and times, unless a call beside it had the same."""
    beside: list[str]
    """The calls of its kind that had begun and had no value, so that a replay may make them."""


class Requests:
    """Those of one try at a node."""

    def __init__(self, node: "Node", records: dict[str, Likeness], spare: set[str]) -> None:
        """The `spare` records have no value, and need not be reached."""
        self._node = node
        self._unreached = records
        self._spare = spare
        self._known = {*records, *(key for one in records.values() for key in one.beside)}
        self._taken: set[str] = set()
        self._open: dict[Call, None] = {}

    def admit(self, call: "Call") -> None:
        """Gives it the key of the record that it takes, if it takes one."""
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

    def _take(self, call: "Call", key: str) -> bool:
        if is_free := bool(self._unreached.pop(key, None)):
            call.key = key
            self._taken.add(key)
        return is_free

    def likeness(self, call: "Call") -> Likeness:
        beside = [one.key for one in self._open.copy() if one.kind == call.kind and one is not call]
        return Likeness(call.kind, "" if call.has_twin else call.shape, beside)

    def has_value(self, call: "Call") -> None:
        self._open.pop(call, None)

    def pauses(self, call: "Call") -> Iterator[float]:
        """Seconds to sleep before it may be made."""
        deadline, pauses = time.monotonic() + _PATIENCE, poll_pauses()
        while call.key not in self._known and (key := self._first_unreached(call.kind)):
            if time.monotonic() < deadline:
                yield next(pauses)
            elif f"{self._node.name} {key}" in self._node.nodes.thread.log.accepted:
                self._take(call, key)
            else:
                self._refuse(call)

    def _first_unreached(self, kind: str) -> str:
        records = self._unreached.copy().items()
        return next((k for k, one in records if one.kind == kind and k not in self._spare), "")

    def _refuse(self, call: "Call") -> NoReturn:
        attempt = self._node.nodes.run.attempt
        detail = (
            f"the node {self._node.label!r} has started again, and its call of {call.label} is not "
            "the one that is recorded. If the request has a time, an id or something that is read "
            "anew each time, take that from ctx.now(), ctx.uuid(name) or a step, or put the call "
            "in a @task. To go on with the records as they are: "
            f"`handoff-mq dlq replay {attempt.lease.record.envelope.id} --accept-changes`."
        )
        attempt.progress.doom(Refused(Reason.STEP_MISMATCH, detail))
