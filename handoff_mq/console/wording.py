"""Where a message names a command or a flag, the console names its own control, and links to it."""

import re
import shlex
from urllib.parse import urlencode

from handoff_mq.admin.alerts import Alert

_PHRASES = {
    '--extend DURATION, extend= in Python, or "New deadline in" in the console': (
        '"New deadline in"'
    ),
    "--from-checkpoint start": '"Start from: the beginning"',
    "--from-checkpoint": '"Start from" on its page',
    "add --rerun-step NAME": 'tick "Run it again" for that step on its page',
    "give false, or leave it out": 'press "Refuse", or clear the reason to approve',
    "give true to approve, or false to refuse; a reason goes in --reason": (
        'press "Approve" or "Refuse"'
    ),
    "; for a later wait, add --early": "",
    "handoff-mq status says why": "the list of workers says why",
    "then run handoff-mq resolve. handoff-mq unknown lists them": "then mark or resend each one",
    "Run handoff-mq dlq list, fix": "Look at them, fix",
}
_REPLAY = re.compile(r"`handoff-mq dlq replay \w+ --(?:accept-changes|rerun-step ('.*?'|[^\s`]+))`")
"""A whole command, as a dead letter's detail advises it. The step's name is quoted for a shell."""
_DEAD = (
    *("handoff_dead_letters", "handoff_unknown_deliveries", "stale_task_rejection_rate"),
    *("state_checksum_mismatch_count", "truncated_payload_count", "no_readable_checkpoint_count"),
    "handoff_held_by_dead_letters",
)
_WORKERS = ("handoff_stuck_workers", "handoff_workers_below_min_consumers")


def for_console(message: str) -> str:
    for phrase, ours in _PHRASES.items():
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
