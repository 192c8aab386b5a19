"""A record's body: the map that the first release reads, then a trailer of what was added since.

Both maps leave out the fields that are at their defaults, and an empty trailer is left out.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from operator import attrgetter
from typing import Any

import cbor2

from handoff_mq.events.rules import Stream
from handoff_mq.records import cbor, stored
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.execution import Cancel, Ending, Execution, Saved
from handoff_mq.records.history import Event
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.stored import ENVELOPE_KEY, REASON_KEY
from handoff_mq.records.wire import ArrayLayout
from handoff_mq.waits.rules.awaited import WAIT

_CHECKPOINT = ArrayLayout(PayloadRef, stored.CHECKPOINT)
_EVENT = ArrayLayout(Event, stored.EVENT)
_SAVED = ArrayLayout(Saved, stored.SAVED)
_CANCEL = ArrayLayout(Cancel, stored.CANCEL)
_ENDING = ArrayLayout(Ending, stored.ENDING)
_STREAM = ArrayLayout(Stream, stored.STREAM)
_CHECKPOINT_IN_SAVED = stored.SAVED.index("checkpoint")


def _read_saved(array: list[Any]) -> Saved:
    array[_CHECKPOINT_IN_SAVED] = _CHECKPOINT.read(array[_CHECKPOINT_IN_SAVED])
    return _SAVED.read(array)


def _write_saved(saved: Saved) -> list[Any]:
    array = _SAVED.write(saved)
    array[_CHECKPOINT_IN_SAVED] = _CHECKPOINT.write(saved.checkpoint)
    return array


# The values that are not stored as they are, by their stored keys.
_READERS: dict[str, Callable[[Any], Any]] = {
    REASON_KEY: Reason,
    "history": lambda events: tuple(map(_EVENT.read, events)),
    "refreshed": _CHECKPOINT.read,
    "result": _CHECKPOINT.read,
    "checkpoints": lambda saved: tuple(map(_read_saved, saved)),
    "waits": lambda waits: tuple(map(WAIT.read, waits)),
    "cancel": _CANCEL.read,
    "stream": _STREAM.read,
    "starts": tuple,
    "ending": _ENDING.read,
    "reruns": tuple,
    "awaited": tuple,
}
_WRITERS: dict[str, Callable[[Any], Any]] = {
    "history": lambda events: list(map(_EVENT.write, events)),
    "refreshed": _CHECKPOINT.write,
    "result": _CHECKPOINT.write,
    "checkpoints": lambda saved: list(map(_write_saved, saved)),
    "waits": lambda waits: list(map(WAIT.write, waits)),
    "cancel": _CANCEL.write,
    "ending": _ENDING.write,
    "stream": _STREAM.write,
}


class BodyLayout:
    """Reads and writes the bodies of one class of record."""

    def __init__(self, first: Mapping[str, str], trailer: Mapping[str, str]) -> None:
        self._trailer = trailer
        self._first_count = len(first)
        defaults = Delivery._field_defaults | Execution._field_defaults
        self._usual_trailer = tuple(defaults[name] for name in trailer.values())
        self._fields = {**first, **trailer}
        self._values = attrgetter(*self._fields.values())
        self._written = _WRITERS.keys() & self._fields.keys()
        self._read = _READERS.keys() & self._fields.keys()

    def write(self, record: Delivery | Execution) -> bytes:
        values = self._values(record)
        body = dict(compress(zip(self._fields, values, strict=True), values))
        for key in self._written:
            if key in body:
                body[key] = _WRITERS[key](body[key])
        body[ENVELOPE_KEY] = record.envelope.encode()
        if record.reason or values[self._first_count :] != self._usual_trailer:
            return self._with_trailer(body)
        return cbor2.dumps(body)

    def _with_trailer(self, body: dict[str, Any]) -> bytes:
        trailer = {key: body.pop(key) for key in self._trailer if key in body}
        if (reason := body.get(REASON_KEY)) and reason not in stored.FIRST_REASONS:
            body[REASON_KEY], trailer[REASON_KEY] = stored.STAND_IN_REASON, reason
        return cbor2.dumps(body) + (cbor2.dumps(trailer) if trailer else b"")

    def read(self, data: bytes) -> dict[str, Any]:
        """The record's fields, by their Python names. Raises `Refused` if the body is damaged."""
        body, rest = cbor.loads_first(data)
        try:
            envelope = Envelope.decode(body.pop(ENVELOPE_KEY))
            if not (body or rest):
                return {"envelope": envelope}
            body.update(cbor.loads(rest) if rest else ())
            for key in self._read.intersection(body):
                body[key] = _READERS[key](body[key])
            names = map(self._fields.__getitem__, body)
            return dict(zip(names, body.values(), strict=True), envelope=envelope)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(Reason.UNDECODABLE, f"the stored record is damaged: {error!r}") from error


DELIVERY = BodyLayout(stored.DELIVERY, stored.DELIVERY_TRAILER)
EXECUTION = BodyLayout(stored.EXECUTION, stored.EXECUTION_TRAILER)
