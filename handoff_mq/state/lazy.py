"""A part of a state that is decoded only if it is used."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

from handoff_mq.errors import SchemaError, SerializationError
from handoff_mq.state.faults import Fault, Mismatch

T = TypeVar("T")

_opening = threading.RLock()


class Lazy(Generic[T]):
    """Wraps a large part of a state that a receiver may never look at.

    Its bytes are verified with the rest. They are decoded on the first `get()`, and if that
    never comes they pass on to the next handoff as they are.
    """

    __slots__ = ("_encoded", "_open", "_value")

    def __init__(self, value: T) -> None:
        self._value = value
        self._encoded: bytes | None = None
        self._open: Callable[[bytes], Any] | None = None

    def get(self) -> T:
        """The value, which is decoded at the first call."""
        try:
            return opened(self)
        except Fault as fault:
            error = SchemaError if isinstance(fault, Mismatch) else SerializationError
            raise error(fault.problem, fault.path.replace("state", "lazy", 1)) from fault

    def __repr__(self) -> str:
        if self._encoded is None:
            return f"Lazy({self._value!r})"
        return f"Lazy(<{len(self._encoded):,} bytes>)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lazy) and bool(self.get() == other.get())

    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        inner = handler.generate_schema(next(iter(get_args(source)), Any))
        return core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, Lazy) else Lazy(validate(value)),
            inner,
            serialization=core_schema.plain_serializer_function_ser_schema(Lazy.get),
        )


def sealed(encoded: bytes, open_: Callable[[bytes], Any]) -> Lazy[Any]:
    """A `Lazy` that holds only bytes, and decodes them with `open_` on first use."""
    lazy: Lazy[Any] = Lazy(None)
    lazy._encoded, lazy._open = encoded, open_
    return lazy


def sealed_bytes(lazy: Lazy[Any]) -> bytes | None:
    """The bytes of a `Lazy`, or None once it is open, since its value may then have changed."""
    return lazy._encoded


def opened(lazy: Lazy[T]) -> T:
    with _opening:
        if lazy._encoded is not None and lazy._open is not None:
            lazy._value = lazy._open(lazy._encoded)
            lazy._encoded = lazy._open = None
        return lazy._value


def check_when_open(lazy: Lazy[Any], check: Callable[[Any], None]) -> None:
    """Checks the value now if it is decoded, and otherwise when it is decoded."""
    open_ = lazy._open
    if open_ is None:
        check(lazy._value)
        return

    def open_and_check(encoded: bytes) -> Any:
        value = open_(encoded)
        check(value)
        return value

    lazy._open = open_and_check
