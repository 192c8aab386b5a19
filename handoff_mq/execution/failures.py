"""Describing an application's exception, whatever is in it."""

import traceback
from collections import defaultdict
from collections.abc import Callable
from types import TracebackType

from handoff_mq.concurrency.spawning import TaskExited
from handoff_mq.errors import NotDelivered, Reject
from handoff_mq.execution.credentials import without_credentials
from handoff_mq.execution.postponing import delay_ms
from handoff_mq.model.endings import How, Outcome
from handoff_mq.model.history import MAX_DETAIL
from handoff_mq.model.names import printable
from handoff_mq.model.status import Refused
from handoff_mq.state.exception_parts import walk_group

_MOST_KINDS = 5
"""How many kinds of error a group's summary names. The rest are only counted."""
_ROOM_FOR_MESSAGES = 150
"""Characters that the kinds in a group share, so that one long message hides no other's name."""
_LONGEST_LISTED = 400
_LONGEST_SEARCHED = 50_000
"""For credentials. It is far more than is kept, so that no cut hides one from the search."""

Errors = list[BaseException]
Kinds = dict[str, Errors]
"""The errors in a group, by the label that they share."""


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Refused):
        return Outcome(How.REFUSED, error.detail, error.reason)
    if (delay := delay_ms(error)) is not None:
        return Outcome(How.POSTPONED, describe(error), delay_ms=delay)
    how = How.NOT_DELIVERED if isinstance(error, NotDelivered) else How.FAILED
    return Outcome(How.REJECTED if isinstance(error, Reject) else how, describe(error))


def describe(error: BaseException) -> str:
    """For the record in the store: one line that says what happened, then the traceback."""
    summary = _summarize_group(error) if isinstance(error, BaseExceptionGroup) else _line(error)
    trace = without_credentials(printable(_traceback(error), _LONGEST_SEARCHED))
    return f"{printable(summary, 500)}\n\n{printable(trace, MAX_DETAIL - 700)}"


def headline(detail: str) -> str:
    """What a list of dead letters shows of a record's detail."""
    return _cut(detail.partition("\n")[0], _LONGEST_LISTED)


def locate(error: BaseException) -> str:
    """For logs and spans: where it was raised, but not its text, which may quote the state."""
    if not isinstance(error, BaseExceptionGroup):
        return _name_and_place(error)
    return _enumerate(error, _kinds(error, _name_and_place), lambda _: "")


def _line(error: BaseException) -> str:
    cls, message = type(error), _message(error)
    module = "" if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}."
    return f"{module}{cls.__qualname__}{': ' if message else ''}{message}"


def _summarize_group(group: BaseExceptionGroup[BaseException]) -> str:
    kinds = _kinds(group, lambda error: type(error).__name__)
    room = _ROOM_FOR_MESSAGES // min(len(kinds), _MOST_KINDS)

    def messages(errors: Errors) -> str:
        distinct = " | ".join(filter(None, dict.fromkeys(map(_message, errors))))
        return f": {_cut(distinct, room)}" if distinct else ""

    return _enumerate(group, kinds, messages)


def _kinds(group: BaseException, label: Callable[[BaseException], str]) -> Kinds:
    kinds = defaultdict(list)
    for error in walk_group(group):
        if not isinstance(error, BaseExceptionGroup):
            kinds[label(error)].append(error)
    return kinds


def _enumerate(group: BaseException, kinds: Kinds, about: Callable[[Errors], str]) -> str:
    """Reads like `ExceptionGroup: 19 x RateLimited: slow down; KeyError: 'price'`."""
    parts = [
        f"{f'{len(errors)} x ' if len(errors) > 1 else ''}{label}{about(errors)}"
        for label, errors in list(kinds.items())[:_MOST_KINDS]
    ]
    if rest := sum(map(len, list(kinds.values())[_MOST_KINDS:])):
        parts.append(f"and {rest} more")
    return f"{type(group).__name__}: {'; '.join(parts)}"


def _message(error: BaseException) -> str:
    """The first line of its text that says anything."""
    try:
        text = str(error)
    except Exception as failure:
        return f"<its __str__ raised {type(failure).__name__}>"
    line = next(iter(text.strip().splitlines()), "")
    return without_credentials(printable(line, _LONGEST_SEARCHED))


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except Exception as failure:
        # Python trusts an error's attributes, such as its notes or a SyntaxError's source line.
        stack = "".join(traceback.format_tb(frames))
        return f"{stack}The error itself cannot be printed: {_line(failure)}"


def _is_ours(frames: TracebackType) -> bool:
    return str(frames.tb_frame.f_globals.get("__name__")).startswith("handoff_mq.")


def _name_and_place(error: BaseException) -> str:
    origin = error.__cause__ if isinstance(error, TaskExited) else None
    frames = traceback.extract_tb((origin or error).__traceback__)
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"
