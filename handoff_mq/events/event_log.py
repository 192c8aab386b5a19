"""Reads the batches of events that a handoff has stored."""

from bisect import bisect_left

from handoff_mq.events import rules as events
from handoff_mq.events.rules import CURSORS_PER_BATCH, Emitted, Stream
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.records.envelope import Envelope

_USUAL_BYTES = 512
_MOST_PER_READ = 256


async def read_batches(
    load: Load,
    payloads: Payloads,
    handoff_id: str,
    first: int,
    most: int,
    *,
    trusting: bool = False,
    is_encrypted: object = False,
) -> list[list[Emitted]]:
    """Reads batches from the number `first`, as far as they go. A damaged one raises `Refused`."""
    keys = [events.batch_key(handoff_id, first + at) for at in range(min(most, _MOST_PER_READ))]
    batches = []
    for key, part in zip(keys, await load(keys, len(keys) * _USUAL_BYTES), strict=True):
        if part is None:
            break
        stored = payloads.unseal(key, part, trusting=trusting, is_encrypted=is_encrypted)
        batches.append([Emitted(step, data) for step, data, *_added_later in stored])
    return batches


async def standing(
    load: Load, payloads: Payloads, envelope: Envelope, stream: Stream, step: str, first: int
) -> list[tuple[int, bytes]]:
    """Returns a step's events from the cursor `first` on that no retraction has withdrawn."""
    found: list[tuple[int, bytes]] = []
    for start in range(first // CURSORS_PER_BATCH, stream.batches + 1, _MOST_PER_READ):
        most = stream.batches + 1 - start
        batches = await read_batches(
            load, payloads, envelope.id, start, most, is_encrypted=envelope.key_id
        )
        for number, batch in enumerate(batches, start):
            for cursor, (whose, data) in enumerate(batch, number * CURSORS_PER_BATCH):
                if whose == step and cursor >= first:
                    if isinstance(data, bytes):
                        found.append((cursor, data))
                    else:
                        del found[bisect_left(found, (data, b"")) :]
    return found


async def summarize(load: Load, payloads: Payloads, handoff_id: str) -> Stream | None:
    """Makes the summary again, for a record that has lost it. A damaged batch raises `Refused`."""
    batches: list[list[Emitted]] = []
    while more := await read_batches(
        load, payloads, handoff_id, len(batches) + 1, len(batches) + 1
    ):
        batches += more
    return events.summary(batches) if batches else None
