"""Follows a handoff's events, from a cursor until it ends."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Literal

from handoff_mq.concurrency.clock import GLANCE, GRACE, ticks
from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.concurrency.tasks import next_beat
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError, HandoffFailed
from handoff_mq.events.event_log import read_batches
from handoff_mq.events.rules import CURSORS_PER_BATCH, CUT, Emitted, end_cursor
from handoff_mq.outbox.access import Direct
from handoff_mq.records.names import shown
from handoff_mq.records.records import Record, has_ended
from handoff_mq.records.status import Refused
from handoff_mq.state.schema import Schema
from handoff_mq.store.expiry import read_settled
from handoff_mq.store.lookout import Watch
from handoff_mq.waits.lending import Wait, current_slot
from handoff_mq.waits.open_waits import decode_or_outline

_LOOKS_PER_STATUS = 4
_LIVELY_MS = 3000
"""For so long after an event, a reader looks often. Then it joins the slower poll."""


@dataclass(frozen=True, slots=True)
class Event:
    """One of a handoff's events."""

    kind: Literal["data", "retract", "cut", "end"]
    cursor: int
    """Rises from each event to the next. Pass it as `after` to go on from here."""
    value: Any
    """For `data`, what was emitted. For `retract`, the cursor from which on the step's events are
    withdrawn. For `cut`, which marks a gap, None. For `end`, the handoff's status."""
    step: str | None = None
    """None for the handler's own code."""


def parse_cursor(after: int | str | None) -> int:
    text = "0" if after is None else str(after).strip() or "0"
    if not (text.isascii() and text.isdecimal() and len(text) < 18):
        raise ConfigError(f"after takes the cursor of an event, not {shown(after, 80)}")
    return int(text)


async def follow(
    engine: Engine, schema: Schema, handoff_id: str, after: int
) -> AsyncGenerator[Event, None]:
    """Yields the events after a cursor, until the handoff ends.

    Once the record shows the end, it reads the batches once more, so that it misses none.
    """
    number, most = max((after + 1) // CURSORS_PER_BATCH, 1), 1
    record: Record | None = None
    idle_looks, heard_at = 0, ticks()
    key_id = None if engine.payloads.cipher.key_id else b""
    while True:
        if key_id is None and (sent := await _decisive(engine, handoff_id)):
            key_id = sent.envelope.key_id
        load = Direct(engine.repository(), HANDLER).load
        try:
            batches = await read_batches(
                load, engine.payloads, handoff_id, number, most, is_encrypted=key_id
            )
        except Refused as damage:
            raise HandoffFailed(damage.reason, f"its events cannot be read: {damage}") from damage
        for batch in batches:
            for cursor, emitted in enumerate(batch, number * CURSORS_PER_BATCH):
                if cursor > after:
                    yield _event(schema, cursor, emitted)
            number += 1
        if batches:
            idle_looks, heard_at, record = 0, ticks(), None
            if len(batches) == most:  # there may be more
                most *= 2
                continue
        elif record and has_ended(record):
            yield Event("end", max(end_cursor(number - 1), after), record.status)
            return
        else:
            idle_looks += 1
        most = 2
        if ticks() - heard_at > _LIVELY_MS:
            await _until_news(engine, handoff_id, record)
        elif idle_looks != 1 or number > 1:
            # Twice as often as a handler writes. All readers look together, in one round trip.
            await next_beat(GLANCE / 2)
        if idle_looks % _LOOKS_PER_STATUS == 1 or ticks() - heard_at > _LIVELY_MS:
            record = await _decisive(engine, handoff_id)


async def _until_news(engine: Engine, handoff_id: str, record: Record | None) -> None:
    """Waits until the record changes, as it does with each write of events.

    A handler that follows a child lends its slot meanwhile.
    """
    async with Wait(current_slot.get(), result_of=handoff_id) as wait:
        wait.lend(record)
        watch = Watch(handoff_id, record, lambda: False)
        await engine.repository().until_changed(watch, GRACE)


async def _decisive(engine: Engine, handoff_id: str) -> Record | None:
    return (await read_settled(engine.repository(), handoff_id, HANDLER)).decisive


def _event(schema: Schema, cursor: int, emitted: Emitted) -> Event:
    step, data = emitted
    if isinstance(data, int):
        return Event("retract", cursor, data, step or None)
    if data == CUT:
        return Event("cut", cursor, None, step or None)
    return Event("data", cursor, decode_or_outline(schema, data), step or None)
