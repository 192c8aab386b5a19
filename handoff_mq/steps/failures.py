"""Describes an application's exception for a record or a log, whatever is in it.

Credentials are taken out of its text, since that is stored, and sent on in notices. Text has no
structure to go by, so a credential is known by what stands in front of it, or by the prefix that
its issuer gives it. Every repetition in the patterns is bounded or anchored, as a text may be huge.
"""

import re
import traceback
from collections import defaultdict
from collections.abc import Callable
from types import TracebackType

from handoff_mq.concurrency.spawning import TaskExited
from handoff_mq.errors import NotDelivered, Reject
from handoff_mq.limits.limit import delay_ms
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.history import MAX_DETAIL
from handoff_mq.records.names import printable
from handoff_mq.records.status import Refused
from handoff_mq.state.exception_parts import walk_group

_HIDDEN = "***"
_QUOTE = r"""\\?["']"""
_IS = rf"(?:{_QUOTE})?(?: ?[:=] ?|(?<=[\"']), ?(?=b?\\?[\"']))"
"""What follows a name in a header, a mapping, a call or a pair."""
_QUOTED = r"""[^"'\\\n]+"""
_HEADER = r"(?:authorization|cookie)"
_NAME = (
    r"(?:(?:api|access|secret|private|subscription|account)[-_ ]?key"
    r"|token|secret|passw(?:or)?d|pwd|signature|credentials?)"
)
_OPAQUE = r"(?=[\w.~+/-]{0,200}\d|[\w~+/-]{20})[\w.~+/=-]{6,}"
"""Matches a token, but not a word of a sentence, or a name in a traceback's line of code."""

_AFTER = (
    (r"(?<=\w)://", r"""[^\s/?#"<>]{1,2000}(?=@)"""),
    (r"""/[^\s/?"<>]{0,500}\?""", r"""[^\s"<>]*[^\s"'<>),.:;\]}\\]"""),
    (r"hooks\.slack\.com/\w+/|/api/webhooks/|/bot(?=\d+:)", r"[\w/:-]+"),
    (rf"(?:{_HEADER}|{_NAME}){_IS}b?{_QUOTE}", _QUOTED),
    (rf"{_HEADER}: ?(?=\w)", r"""[^\n'\\]+"""),
    (rf"{_NAME}{_IS}", _OPAQUE),
    (r"(?:passw(?:or)?d|pwd)=", r"""[^\s"'\\;,)]+"""),
    (r"\b(?:bearer|basic) ", _OPAQUE),
    (r"\b(?-i:[sr]k[-_]|gh[pousr]_|github_pat_|xox[a-z]-|hf_|gsk_|AIza|A[KS]IA|eyJ)", _OPAQUE),
)
"""What stands in front of a credential, and what the credential is made of."""
_RULES = [re.compile(f"({before}){secret}", re.IGNORECASE) for before, secret in _AFTER]


_MOST_KINDS = 5
"""How many kinds of error a group's summary names. The rest are only counted."""
_ROOM_FOR_MESSAGES = 150
"""Characters that the kinds in a group share, so that one long message hides no other's name."""
_LONGEST_LISTED = 400
_LONGEST_SEARCHED = 50_000
"""How many characters are searched for credentials. It is far more than is kept, so that no cut
hides one from the search."""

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
    """Returns the text for the record: one line that says what happened, and then the traceback."""
    summary = _summarize_group(error) if isinstance(error, BaseExceptionGroup) else _line(error)
    trace = _without_credentials(printable(_traceback(error), _LONGEST_SEARCHED))
    return f"{printable(summary, 500)}\n\n{printable(trace, MAX_DETAIL - 700)}"


def headline(detail: str) -> str:
    """Returns what a list of dead letters shows of a record's detail."""
    return _cut(detail.partition("\n")[0], _LONGEST_LISTED)


def locate(error: BaseException) -> str:
    """Says where an error was raised, for logs and spans, but not its text, which may quote a
    state."""
    if not isinstance(error, BaseExceptionGroup):
        return _name_and_location(error)
    return _enumerate(error, _kinds(error, _name_and_location), lambda _: "")


def _without_credentials(text: str) -> str:
    """Hides each credential in a text. A URL loses its whole query, as in a step's record."""
    for rule in _RULES:
        text = rule.sub(rf"\1{_HIDDEN}", text)
    return text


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
    """Returns the first line of the error's text that says anything."""
    try:
        text = str(error)
    except Exception as failure:
        return f"<its __str__ raised {type(failure).__name__}>"
    line = next(iter(text.strip().splitlines()), "")
    return _without_credentials(printable(line, _LONGEST_SEARCHED))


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


def _name_and_location(error: BaseException) -> str:
    origin = error.__cause__ if isinstance(error, TaskExited) else None
    frames = traceback.extract_tb((origin or error).__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}"
