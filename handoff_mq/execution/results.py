"""Keeps the reason why a result could not be stored, for whoever asks for the result."""

from collections.abc import Sequence
from typing import Any

from handoff_mq.errors import HandoffError, SchemaError, SerializationError, TooLarge
from handoff_mq.model.names import printable


def store_error(error: SerializationError | TooLarge) -> Sequence[Any]:
    if isinstance(error, TooLarge):
        return "too_large", error.size, error.limit
    kind = "schema" if isinstance(error, SchemaError) else "serialization"
    path = error.path.replace("state", "result", 1)
    return kind, printable(error.problem, 1000), printable(path, 1000)


def restore_error(stored: Sequence[Any]) -> HandoffError:
    kind, first, second = stored
    if kind == "too_large":
        return TooLarge("result", first, second, "max_state_bytes")
    return (SchemaError if kind == "schema" else SerializationError)(first, second)
