"""Templates and forms. Whatever a template is given, it shows as text.

Where advice names a command or a flag, the console names its own control instead.
"""

import json
import re
import shlex
from datetime import datetime
from enum import StrEnum
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse

from handoff_mq.admin import letters, waiting
from handoff_mq.admin.alerts import Alert, Rule, reading
from handoff_mq.admin.overview import MOST_COUNTED
from handoff_mq.errors import ConfigError
from handoff_mq.records.durations import describe
from handoff_mq.steps.failures import headline
from handoff_mq.waits.approvals import question_of

ROLE = "handoff_mq.role"
"""The key of a signed-in visitor's role, in a request's scope."""
_MOST_FORM_BYTES = 1 << 20

_ALERT_ADVICE = {
    "no_readable_checkpoint_count": (
        'A handler could not resume. Replay it with "Start from" on its page.'
    ),
    "handoff_stuck_workers": (
        "A worker cannot work; the list of workers says why. If a call hung, fix it and restart."
    ),
    "handoff_unknown_deliveries": "Ask the provider, then mark or resend each one.",
    "handoff_dead_letters": "Look at them, fix the cause, then replay or discard.",
}
_APPROVAL_ADVICE = {
    "give false, or leave it out": 'press "Refuse", or clear the reason to approve',
    "give true to approve, or false to refuse; a reason goes in --reason": (
        'press "Approve" or "Refuse"'
    ),
}
_REPLAY = re.compile(r"`handoff-mq dlq replay \w+ --(?:accept-changes|rerun-step ('.*?'|[^\s`]+))`")
"""A whole command, as a dead letter's detail advises it. The step's name is quoted for a shell."""
_DEAD = (
    *("handoff_dead_letters", "handoff_unknown_deliveries", "stale_task_rejection_rate"),
    *("state_checksum_mismatch_count", "truncated_payload_count", "no_readable_checkpoint_count"),
    "handoff_held_by_dead_letters",
)
_WORKERS = ("handoff_stuck_workers", "handoff_workers_below_min_consumers")


class Clearance(StrEnum):
    """What a visitor may do."""

    OPERATOR = "operator"
    READER = "reader"


def advice_of(alert: Alert | Rule) -> str:
    return _ALERT_ADVICE.get(alert.name, alert.advice)


def for_console(message: str) -> str:
    """Reword the advice in an approval's error, or in a dead letter's stored detail."""
    for phrase, ours in _APPROVAL_ADVICE.items():
        message = message.replace(phrase, ours)
    return _REPLAY.sub(_control, message)


def _control(command: re.Match[str]) -> str:
    label = f"Run {_unquoted(command[1])} again" if command[1] else "Accept the changes"
    return f'tick "{label}", and replay'


def _unquoted(name: str) -> str:
    try:
        return " ".join(shlex.split(name))
    except ValueError:  # an application's error may hold any text
        return name


def page_of(alert: Alert) -> str:
    """The list that shows what an alert is about."""
    query = {"channel": alert.channel}
    if alert.name in _DEAD:
        return f"dead-letters?{urlencode(query)}"
    if alert.name in _WORKERS:
        return "workers"
    status = "running" if alert.name == "handoff_slow_handlers" else "unfinished"
    return f"handoffs?{urlencode(query | {'status': status})}"


def _visible(value: object) -> object:
    """Spells out control characters, which could reorder or hide the text around them."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}.{value.microsecond // 1000:03}"
    if not isinstance(value, str) or hasattr(value, "__html__") or value.isprintable():
        return "" if value is None else value
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in value)


def _example(schema: dict[str, Any] | None) -> str:
    """The shape of a value that fits a JSON schema, one level deep."""
    samples = {"boolean": "true", "integer": "0", "number": "0", "string": '"…"', "array": "[…]"}

    def sample(of: object) -> str:
        return samples.get(str(of.get("type")), "…") if isinstance(of, dict) else "…"

    if not (schema and (fields := schema.get("properties"))):
        return sample(schema) if schema else "null"
    return "{" + ", ".join(f'"{name}": {sample(of)}' for name, of in fields.items()) + "}"


_templates = Environment(
    loader=PackageLoader("handoff_mq.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "duration": lambda seconds: "" if seconds is None else describe(seconds * 1000),
    "counted": lambda count: f"{count:,}{'+' * (count >= MOST_COUNTED)}",
    "json": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "exact": _templates.filters["escape"],  # what a form posts back must not be spelled out
    "headline": headline,
    "wait": waiting.describe,
    "for_console": for_console,
    "advice": advice_of,
    "page_of": page_of,
    "reading": lambda alert: reading(alert.name, alert.value),
    "example": _example,
    "question": question_of,
    "etag": letters.etag_of_letter,
}


def root(request: Request) -> str:
    """Where the console is mounted."""
    return str(request.scope.get("root_path", ""))


def render(request: Request, page: str, status: int = 200, **values: Any) -> HTMLResponse:
    template = _templates.get_template(f"{page}.html")
    role = request.scope.get(ROLE)
    values |= {
        "root": root(request),
        "page": page,
        "role": role,
        "may_act": role is not Clearance.READER,
    }
    return HTMLResponse(template.render(values), status)


def explain(request: Request, error: Exception) -> HTMLResponse:
    status = 400 if isinstance(error, ConfigError) else 503
    return render(request, "problem", status, problem=str(error))


async def form(request: Request) -> QueryParams:
    """The posted form's fields, or none if the body is too large to come from one of our forms."""
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > _MOST_FORM_BYTES:
            return QueryParams()
    fields = QueryParams(body)
    if "seen" not in fields:
        return fields
    # It is one of our own forms, and a browser posts each line break as CR LF.
    return QueryParams([(name, text.replace("\r\n", "\n")) for name, text in fields.multi_items()])
