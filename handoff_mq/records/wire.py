"""Broker messages: CBOR arrays of maps, from anywhere and so checked before they are believed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

from handoff_mq.records import cbor
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.status import Reason, Refused
from handoff_mq.records.stored import FORMAT_KEY

A = TypeVar("A", bound=tuple[Any, ...])
T = TypeVar("T")

FORMAT = 1
_WHOLE = range(LAST_MOMENT + 1)


class ArrayLayout(Generic[A]):
    """Reads and writes one class by the given positions, and keeps the elements past them.

    A newer service may add elements, and its signature covers them. They are kept on an instance of
    a subclass, so the usual value carries nothing for them, and comparisons ignore them.
    A copy made with `_replace` is a new value, without them.
    """

    def __init__(self, cls: type[A], fields: tuple[str, ...]) -> None:
        if vars(cls)["_fields"][: len(fields)] != fields:
            raise TypeError(f"{cls.__name__} must begin with its stored fields, {fields}")
        self._cls = cls
        self._count = len(fields)
        self._values = attrgetter(*fields)
        self._longer = type(cls.__name__, (cls,), {"added": ()})

    def read(self, array: Any) -> A:
        """Raises `TypeError` if it is no array, or lacks an element that has no default."""
        if type(array) is not list:
            raise TypeError(f"a {self._cls.__name__} is an array, not {type(array).__name__}")
        if not (added := array[self._count :]):
            return self._cls(*array)
        value = self._longer(*array[: self._count])
        value.added = added
        return value  # type: ignore[no-any-return]

    def write(self, value: A) -> list[Any]:
        if type(value) is self._longer:
            return [*self._values(value), *value.added]  # type: ignore[attr-defined]
        return [*self._values(value)]


def encode_message(encoded_items: Sequence[bytes]) -> bytes:
    count = len(encoded_items)
    head = bytes([0x80 + count]) if count < 24 else b"\x99" + count.to_bytes(2)
    return head + b"".join(encoded_items)


def decode_message(body: bytes, read: Callable[[Any], T]) -> tuple[list[T], Refused | None]:
    """The items that `read` accepts, and what is wrong with the rest, if anything."""
    try:
        items = cbor.loads(body)
        require(type(items) is list and items, "the message is not an array of envelopes")
    except Refused as refusal:
        return [], refusal
    found, fault = [], None
    for item in items:
        try:
            found.append(read(item))
        except Refused as refusal:
            fault = refusal
    return found, fault


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Refused(Reason.UNDECODABLE, problem)


def check_fields(
    item: Any, what: str, types: Mapping[str, type], required: Collection[str]
) -> None:
    if type(item) is not dict or type(item.get(FORMAT_KEY)) is not int:
        require(False, f"the message holds something that is no {what}")
    if item[FORMAT_KEY] != FORMAT:
        require(False, f"the {what} is not in format {FORMAT}; a newer release may read it")
    for name in required:
        if name not in item:
            require(False, f"the {what} lacks {', '.join(n for n in required if n not in item)}")
    for name, value in item.items():
        if name not in types:
            if type(name) is not str:
                require(False, f"the {what} has a field whose name is not text")
        elif type(value) is not types[name] or (type(value) is int and value not in _WHOLE):
            require(False, f"the {what}'s {name} is not a valid {types[name].__name__}")


def check_reference(reference: list[Any]) -> None:
    require(
        [*map(type, reference[:3])] == [bytes, int, int]
        and len(reference[0]) == 32
        and 0 <= reference[1] < 2**53
        and 0 < reference[2] < 2**31,
        "its checkpoint reference is malformed",
    )
