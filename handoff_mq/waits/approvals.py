"""How a person's answer to a yes-or-no wait is read.

An approval is a wait that takes True, False, or text. Text refuses, and is the reason. So the text
"yes" would do the opposite of what was meant, and is never stored.
"""

import json
import re
from enum import StrEnum
from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.records.names import shown

_AGENTS_APPROVAL = re.compile(r"#\d+/(.*/)?approval-")
_WORDS = dict.fromkeys(("true", "yes", "y", "approve"), True)
_WORDS |= dict.fromkeys(("false", "no", "n", "refuse"), False)
_NO_REASON = re.compile(
    r"\W*(?:true|yes|yep|yeah|ok|okay|sure|approved?|lgtm|go ahead)\b.*"
    r"|\W*(?:y|t|1|on|go|fine|proceed|allow(?:ed)?|accept(?:ed)?|confirm(?:ed)?|granted)\W*"
    r"|\s*\{.*\}\s*",
    re.IGNORECASE | re.DOTALL,
)
"""Text that may be meant as consent, or is an answer of another form that was left as JSON."""


class Question(StrEnum):
    """The kinds of wait that a person can answer with a button."""

    YES_OR_NO = "yes_or_no"
    APPROVAL = "approval"


_ADVICE = {
    Question.APPROVAL: "give true to approve, or false to refuse; a reason goes in --reason",
    Question.YES_OR_NO: "give true or false",
    None: """the value must be JSON, such as true, false, "some text" or {"approved": true}""",
}


def question_of(name: str, schema: dict[str, Any] | None) -> Question | None:
    """An agent's approval is known by its name too: before it is reached, and if stored as bool."""
    choices = [schema, *schema.get("anyOf", ())] if schema else []
    types = [choice.get("type") for choice in choices if not {"enum", "const"} & choice.keys()]
    if _AGENTS_APPROVAL.search(name) or ("boolean" in types and "string" in types):
        return Question.APPROVAL
    return Question.YES_OR_NO if types == ["boolean"] else None


def may_be_consent(value: object) -> bool:
    return isinstance(value, str) and bool(_NO_REASON.fullmatch(value))


def misread(name: str, text: object) -> ConfigError:
    if text == {}:
        return ConfigError(f"{name!r} is an approval, and {{}} is no answer: give true or false")
    return ConfigError(
        f"{name!r} is an approval, so the text {shown(text, 80)} would refuse it, as a reason. "
        'To approve, give the boolean true. To refuse, give false, or text such as "No: ..."'
    )


def read_answer(question: Question | None, typed: str, reason: str) -> Any:
    """What an operator has typed: JSON, or for an approval also a bare word such as `yes`."""
    typed, reason = typed.removeprefix("\ufeff").strip(), reason.strip()
    if not (typed or reason):
        advice = (
            "an approval needs an answer: " * (question is Question.APPROVAL) + _ADVICE[question]
        )
        raise ConfigError(f"the answer is empty; {advice}")
    value: Any = _WORDS.get(typed.lower()) if question is Question.APPROVAL else None
    if value is None and typed:
        value = _from_json(typed, question)
    if reason:
        if question is not Question.APPROVAL:
            raise ConfigError("this wait is no approval, so it takes no reason")
        if value is not False:
            raise ConfigError("a reason goes only with a refusal: give false, or leave it out")
        return f"No: {reason}" if may_be_consent(reason) else reason
    # Every field of a framework's class for consent has a default, so {} would approve.
    if question is Question.APPROVAL and value in (None, {}):
        raise ConfigError(f"an approval needs an answer: {_ADVICE[question]}")
    return value


def _from_json(text: str, question: Question | None) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except ValueError as error:
        if question is None:
            raise ConfigError(f"{_ADVICE[None]}: {error}") from None
        raise ConfigError(f"the value is no answer, and not JSON: {_ADVICE[question]}") from None
