"""Takes credentials out of an error's text, before it is stored and sent on in a notice.

Text has no structure to go by, so a credential is known by what stands in front of it, or by the
prefix that its issuer gives it. Every repetition is bounded or anchored, as a text may be huge.
"""

import re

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
"""Unlike a word of a sentence, or a name in a traceback's line of code."""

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


def without_credentials(text: str) -> str:
    """A URL loses its whole query, as it does in a step's record."""
    for rule in _RULES:
        text = rule.sub(rf"\1{_HIDDEN}", text)
    return text
