"""What the integrations read from a model provider: the tokens of a call, and a 429."""

import logging
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from handoff_mq.execution.limits import Use

log = logging.getLogger("handoff_mq")

_CHARACTERS_PER_TOKEN = 4
_LONGEST_SECONDS = 86_400


def metered(use: Use, request: object) -> Use:
    """Fills in what the application has left open: an estimate, and how to read the reply."""
    if (rate := use.quota.tokens) is None:
        return use
    guess = use.estimate or len(str(request)) // _CHARACTERS_PER_TOKEN
    if guess > rate.most:  # an image counts far too high, so this is no ground to refuse the call
        log.warning(
            "a model call seems to need %s tokens, and the limit %s allows %s; it waits for the "
            "whole allowance, unless you give an estimate with limit.tokens(n)",
            f"{guess:,}",
            use.limit.name,
            rate,
        )
    return Use(use.limit, min(guess, rate.most), use.actual or tokens_of)


def tokens_of(reply: object) -> int | None:
    """None if the provider did not say. A streamed reply is wrapped in its last event."""
    for holder in (reply, _field(reply, "response")):
        usage = _field(holder, "usage") or _field(holder, "usage_metadata")
        if total := (_field(usage, "input_tokens") or 0) + (_field(usage, "output_tokens") or 0):
            return int(total)
    return None


def is_rate_limit(error: BaseException) -> bool:
    """OpenAI also answers 429 for an account that is out of credit, which no wait mends."""
    statuses = _field(error, "status_code"), _field(_field(error, "response"), "status_code")
    codes = _field(error, "code"), _field(_field(error, "body"), "code")
    return 429 in (*statuses, codes[0]) and "insufficient_quota" not in codes


def seconds_asked(error: BaseException) -> float | None:
    """What the provider's headers say, if they can be read."""
    headers = _field(error, "headers") or _field(_field(error, "response"), "headers") or {}
    try:
        if text := headers.get("retry-after-ms"):
            seconds = float(text) / 1000
        elif (text := str(headers.get("retry-after") or _field(error, "retry_after")))[0].isdigit():
            seconds = float(text)
        else:
            seconds = (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    except (TypeError, ValueError):
        return None
    return min(max(seconds, 0), _LONGEST_SECONDS) if math.isfinite(seconds) else None


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
