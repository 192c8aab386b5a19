"""What the integrations read from a model provider: the tokens of a call, and a refusal.

Each SDK and framework wraps a provider's answer in errors of its own. So a refusal is read from
an error together with its causes, by what they hold, and no SDK is imported.
"""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from handoff_mq.limits.limit import Use
from handoff_mq.state.exception_parts import message_of
from handoff_mq.steps.causes import causes

log = logging.getLogger("handoff_mq")

_CHARACTERS_PER_TOKEN = 4
_LONGEST_SECONDS = 86_400
_DAILY_QUOTA_SECONDS = 3600
"""The wait for a daily quota. No answer says when the day ends, and the quota may be raised."""

_STATUS_PATHS = (
    *("status_code", "code", "response.status_code"),
    *("response.ResponseMetadata.HTTPStatusCode", "litellm_provider_origin_status"),
)
_HEADER_PATHS = (
    *("headers", "response.headers"),
    *("response.ResponseMetadata.HTTPHeaders", "litellm_response_headers"),
)
_CODE_PATHS = ("code", "type", "status", "provider_error_code", "response.Error.Code")
_BODY_PATHS = ("body", "details")
_CACHE_READ_PATHS = (
    *("cache_read_tokens", "input_token_details.cache_read"),
    "input_tokens_details.cached_tokens",
)

_NAMES = (
    "rate_?limit_?(?:exceeded|error)|too_?many_?requests|resource_?exhausted|throttling_?exception"
    "|overloaded_?error|server_is_overloaded"
)
_NAME = re.compile(f"(?:model)?(?:{_NAMES})(?:error|exception)?", re.IGNORECASE)
"""Matches a refusal's class or error code. An error inside a stream has no status to go by."""
_QUOTED_NAME = re.compile(rf"(?:\b(?:code|type|status)\W{{1,6}}|^)(?:{_NAMES})\b", re.I | re.M)
"""Matches the same names inside a message, which may be all that a framework has kept."""
_BUSY = re.compile("overloaded|rate limit", re.IGNORECASE)
"""Marks a 500 or 503 as a refusal. Gemini has no 529, and LiteLLM makes a stream's error a 500."""
_LASTING = re.compile(
    "insufficient_quota|billing_hard_limit|credit_balance_exhausted|exceeded_current_quota_error"
    r"|(?:spend|organization_usage)_limit_exceeded|Request too large|OverDeploymentTpm|limit: 0\b"
)
"""These come as a 429 too, but no wait mends them: no credit, or a call above the whole quota."""
_DAILY = re.compile(r"per[ _-]?day|daily", re.IGNORECASE)
_DELAY = re.compile(
    r"(?:retryDelay\W+|(?:try again|retry) (?:in|after) )((?:[\d.]+ ?(?:ms|[hms]))+)", re.IGNORECASE
)
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Refusal(NamedTuple):
    """A provider has said to come back later: it is at a rate limit, or overloaded."""

    error: BaseException
    """The innermost error, which is the same whatever is wrapped around it later."""
    seconds: float | None
    """None if it did not say when."""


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
    """Counts a reply's tokens, less the cached ones that every framework counts as input.

    None if the provider did not say. A streamed reply is wrapped in its last event.
    """
    for usage in _found([reply], ("usage", "usage_metadata", "response.usage")):
        if total := sum(_found([usage], ("input_tokens", "output_tokens"))):
            return max(int(total - next(_found([usage], _CACHE_READ_PATHS), 0)), 0)
    return None


def refusals(error: BaseException) -> list[Refusal]:
    """Finds the refusals behind an error. A group, as from fallback models, may have several."""
    behind = causes(error)
    members = [one for e in behind if isinstance(e, BaseExceptionGroup) for one in e.exceptions]
    chains = [causes(one) for one in members] or [behind]
    return [
        Refusal(chain[-1], _seconds_asked(chain))
        for chain in chains
        if not any(isinstance(one, BaseExceptionGroup) for one in chain)  # its members count
        if _is_refusal(chain)
    ]


def _is_refusal(chain: list[BaseException]) -> bool:
    text = _text_of(chain)
    if _LASTING.search(text):
        return False
    statuses = {
        int(one) for one in _found(chain, _STATUS_PATHS) if re.fullmatch(r"\d{3}", str(one))
    }
    if statuses & {429, 529} or (statuses & {500, 503} and _BUSY.search(text)):
        return True
    classes = [cls.__name__ for error in chain for cls in type(error).__mro__]
    if any(_NAME.fullmatch(str(name)) for name in (*classes, *_found(chain, _CODE_PATHS))):
        return True
    # The answer to a bad request may quote the prompt.
    return not any(400 <= one < 500 for one in statuses) and bool(_QUOTED_NAME.search(text))


def _seconds_asked(chain: list[BaseException]) -> float | None:
    text = _text_of(chain)
    seconds = next((one for one in _delays(chain, text) if math.isfinite(one)), None)
    # Gemini names a quota "...PerDay...", and still gives the delay until the next minute.
    if "PerDay" in text or (seconds is None and _DAILY.search(text)):
        seconds = max(seconds or 0, _DAILY_QUOTA_SECONDS)
    return None if seconds is None else min(max(seconds, 0), _LONGEST_SECONDS)


def _delays(chain: list[BaseException], text: str) -> Iterator[float]:
    """Yields each delay that the errors ask for, in seconds, with those from headers first."""
    for given in _found(chain, _HEADER_PATHS):
        pairs = given.items() if hasattr(given, "items") else ()
        headers = {str(name).lower(): str(value) for name, value in pairs}
        with suppress(KeyError, ValueError):
            yield float(headers["retry-after-ms"]) / 1000
        with suppress(KeyError, ValueError):
            yield float(headers["retry-after"])
        with suppress(KeyError, ValueError, TypeError):
            yield (
                parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)
            ).total_seconds()
    for seconds in _found(chain, ("retry_after",)):
        with suppress(ValueError, TypeError):
            yield float(seconds)
    for delay in _DELAY.findall(text):
        with suppress(ValueError):
            parts = re.findall(r"([\d.]+) ?(ms|[hms])", delay.lower())
            yield sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)


def _text_of(chain: list[BaseException]) -> str:
    """All that the errors say. LiteLLM and the Agents SDK put a body only in their message."""
    names = [type(error).__name__ for error in chain]
    held = map(str, _found(chain, (*_CODE_PATHS, *_BODY_PATHS)))
    return "\n".join([*names, *map(message_of, chain), *held])


def _found(holders: list[Any], paths: tuple[str, ...]) -> Iterator[Any]:
    """The values at these dotted paths, through attributes and keys alike."""
    for holder in holders:
        for path in paths:
            value = holder
            for name in path.split("."):
                value = (
                    value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
                )
            if value is not None:
                yield value
