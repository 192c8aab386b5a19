"""What a handoff is waiting for, as applications and operators are shown it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.errors import HandoffFailed
from handoff_mq.model.durations import LAST_MOMENT, to_datetime
from handoff_mq.model.records import Records, has_ended
from handoff_mq.model.status import Refused
from handoff_mq.model.waits import Awaited, WaitKind
from handoff_mq.outbox.access import Direct
from handoff_mq.state.outline import outline
from handoff_mq.state.schema import Schema
from handoff_mq.steering import prompts
from handoff_mq.steering.signals import Signals
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository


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
    """Leaves out a wait whose signal has come, though no worker may have seen it yet."""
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
    """For what is only shown, to a process that may not have its classes."""
    try:
        return schema.decode(data, schema.version)
    except Refused:
        return outline(data)
