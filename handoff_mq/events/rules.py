"""A handoff's events: numbered batches, each one part, and the execution's summary of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from handoff_mq.records import stored
from handoff_mq.records.envelope import NOTHING
from handoff_mq.records.rows import PartKey

MOST_EVENTS, MOST_BYTES, LARGEST_EVENT = 100_000, 16 << 20, 64 << 10

CURSORS_PER_BATCH = 1000
"""A cursor is its batch's number times this, plus its index. The last index is kept for the end."""
OWN_CODE = ""
"""Stands for the step of what a handler emits outside any."""
CUT = b""
"""In place of an encoded value, which is never empty: the step has left events out."""


class Emitted(NamedTuple):
    """One stored event."""

    step: str
    data: bytes | int
    """An encoded value; or, for a retraction, the cursor of the first event that it withdraws."""


class Stream(NamedTuple):
    """An execution's summary of its events. If it is lost, it can be made again from the parts."""

    batches: int = 0
    events: int = 0
    size: int = 0
    unsettled: Mapping[str, int] = NOTHING
    """For each step that has emitted and may run again, the cursor of its first event."""

    def after(self, batch: Sequence[Emitted]) -> tuple["Stream", list[Emitted]]:
        """Returns the summary with one more batch, and the batch with its retractions filled in."""
        number, unsettled, filled = self.batches + 1, dict(self.unsettled), []
        for cursor, (step, data) in enumerate(batch, number * CURSORS_PER_BATCH):
            if isinstance(data, bytes):
                unsettled.setdefault(step, cursor)
            elif data <= unsettled.get(step, cursor):  # or else its first events stand
                data = unsettled.pop(step, cursor)
            filled.append(Emitted(step, data))
        size = self.size + sum(len(data) for _, data in batch if isinstance(data, bytes))
        return Stream(number, self.events + len(batch), size, unsettled), filled

    def settled(self, step: str) -> "Stream":
        """Returns the summary once a step's events stand, since it will not run again."""
        return self._replace(unsettled={s: at for s, at in self.unsettled.items() if s != step})


def batch_key(handoff_id: str, number: int) -> PartKey:
    return handoff_id, f"{stored.EVENTS_PART}{number}"


def end_cursor(batches: int) -> int:
    return (batches + 1) * CURSORS_PER_BATCH - 1


def summary(batches: Iterable[Sequence[Emitted]]) -> Stream:
    stream = Stream()
    for batch in batches:
        stream, _ = stream.after(batch)
    return stream
