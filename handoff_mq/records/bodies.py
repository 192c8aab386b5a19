"""A record's body: its encoded envelope and a map of its other fields, in MessagePack.

The class of a record declares the stored fields, by their names and types. The map leaves out
those that are at their defaults, and those that the row itself holds.
"""

from collections.abc import Mapping
from types import GenericAlias
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import astuple

from handoff_mq.records.delivery import Delivery
from handoff_mq.records.execution import Execution
from handoff_mq.records.status import Reason, Refused

R = TypeVar("R", Delivery, Execution)


def _plain(value: object) -> object:
    """For a read-only map, and for a name that an application gave as a subclass of `str`."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"a record cannot hold a {type(value).__name__}")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


class Body(Generic[R]):
    """Reads and writes the bodies of one class of record: its fields from `first` on."""

    def __init__(self, cls: type[R], first: str) -> None:
        self._start = cls.__struct_fields__.index(first)
        fields = [(f.name, f.type, f.default) for f in msgspec.structs.fields(cls)[self._start :]]
        self._fields: Any = msgspec.defstruct(
            cls.__name__, fields, omit_defaults=True, forbid_unknown_fields=True, gc=False
        )
        shape = GenericAlias(tuple, (bytes, self._fields))
        self._decode = msgspec.msgpack.Decoder(shape, strict=False).decode

    def write(self, record: R) -> bytes:
        return _encode((record.envelope.encode(), self._fields(*astuple(record)[self._start :])))

    def is_same(self, old: R, new: R) -> bool:
        start = self._start
        return old.envelope is new.envelope and astuple(old)[start:] == astuple(new)[start:]

    def read(self, data: bytes) -> tuple[bytes, tuple[Any, ...]]:
        """The encoded envelope and the other fields. Raises `Refused` if the body is damaged."""
        try:
            envelope, fields = self._decode(data)
        except (msgspec.DecodeError, ValueError) as error:
            raise Refused(Reason.UNDECODABLE, f"the stored record is damaged: {error}") from error
        return envelope, astuple(fields)


DELIVERY = Body(Delivery, "sink")
EXECUTION = Body(Execution, "reason")
