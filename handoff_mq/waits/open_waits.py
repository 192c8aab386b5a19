"""Shows callers what a handoff is waiting for, and checks that their answer fits the wait."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import HandoffFailed, SchemaError
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records.durations import LAST_MOMENT, to_datetime
from handoff_mq.records.records import Records, has_ended
from handoff_mq.records.status import Refused
from handoff_mq.state.outline import outline
from handoff_mq.state.schema import Schema
from handoff_mq.state.signal_types import SignalType, find_type, is_json_shaped, tree_of, violation
from handoff_mq.store.repository import Repository
from handoff_mq.waits import prompts
from handoff_mq.waits.prompts import Prompt
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.signals import Signals


@dataclass(frozen=True, slots=True)
class OpenWait:
    """One call of `ctx.wait`, `ctx.sleep`, `ctx.ask` or `ctx.ask_all` that has not ended."""

    name: str
    kind: str
    """`signal`, `sleep` or `ask`; or `limit`, for a step that waits for the limit of that name."""
    prompt: Any
    """Plain data, if this process does not have its classes."""
    since: datetime
    until: datetime | None


async def unanswered(repository: Repository, payloads: Payloads, records: Records) -> list[Awaited]:
    """Returns the open waits, less those whose signal has come but has yet to be seen."""
    execution = records.consumer or records.publisher
    if execution is None or has_ended(execution) or execution.status == "completed":
        return []
    signals, waits = Signals(Direct(repository, BRIEF), payloads), []
    for wait in execution.waits:
        is_signal = wait.kind == WaitKind.SIGNAL
        signal = await signals.read(execution.envelope.id, wait.name) if is_signal else None
        if signal is None or signal.token == wait.set_aside:
            waits.append(wait)
    return waits


async def open_waits(
    repository: Repository, payloads: Payloads, records: Records, schema: Schema
) -> list[OpenWait]:
    if records.decisive is None:
        return []
    found, envelope = [], records.decisive.envelope
    try:
        for wait in await unanswered(repository, payloads, records):
            data = (await prompts.read(repository.load, payloads, envelope, wait)).value
            prompt = None if data is None else decode_or_outline(schema, data)
            found.append(OpenWait(wait.label, wait.kind, prompt, *times_of(wait)))
    except Refused as damage:
        raise HandoffFailed(damage.reason, damage.detail) from damage
    return found


def times_of(wait: Awaited) -> tuple[datetime, datetime | None]:
    until = None if wait.until is None else to_datetime(min(wait.until, LAST_MOMENT))
    return to_datetime(wait.since), until


def decode_or_outline(schema: Schema, data: bytes) -> Any:
    """Decodes a value that is only shown, as plain data if this process lacks its classes."""
    try:
        return schema.decode(data, schema.version)
    except Refused:
        return outline(data)


def require_fit(
    name: str, prompt: Prompt, data: bytes, cls: type, signal_type: Callable[[Any], SignalType]
) -> None:
    """Raises `SchemaError` unless the wait takes `data`, which encodes an instance of `cls`.

    A process that has the wait's classes reads the value just as the worker will. Any other goes by
    the type's JSON schema. So does one whose type has another schema, as when the wait adds
    constraints, and it reads only what that schema cannot judge.
    """
    hint, tree = find_type(prompt.type_path), tree_of(data)
    expected = hint and signal_type(hint)
    if expected and (expected.json_schema == prompt.json_schema or not is_json_shaped(tree)):
        problem = _unreadable(expected, data)
    else:
        problem = _off_schema(prompt, tree, cls)
    if problem:
        path, _, problem = problem.partition(": ")
        raise SchemaError(f"{problem}, and the wait {name!r} takes {prompt.type_name}", path)


def _unreadable(expected: SignalType, data: bytes) -> str | None:
    try:
        expected.read(data, is_json=False)
    except Refused as misfit:
        return misfit.detail
    return None


def _off_schema(prompt: Prompt, tree: Any, cls: type) -> str | None:
    if is_json_shaped(tree):
        return violation(prompt.json_schema, tree)
    is_instance = isinstance(tree, tuple) and tree[0] == "object"
    named = set(re.findall(r"\w+", f"{prompt.type_name} {prompt.json_schema}"))
    is_named = any(base.__name__.partition("[")[0] in named for base in cls.__mro__[:-1])
    is_foreign = is_instance and prompt.json_schema not in ("", "{}") and not is_named
    return f"value: it is a {cls.__name__}" if is_foreign else None
