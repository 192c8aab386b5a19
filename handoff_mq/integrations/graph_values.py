"""A graph's values as we store and compare them."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Send
from pydantic import BaseModel

Path = Sequence[int | str]
"""Positions in lists and dicts, and names of attributes."""


def pack(serde: SerializerProtocol, value: Any) -> list[Any]:
    """LangGraph's serializer turns a tuple into a list, so we add where the tuples were."""
    return [*serde.dumps_typed(value), *_tuples_in(value, ())]


def unpack(serde: SerializerProtocol, packed: Sequence[Any]) -> Any:
    kind, data, *paths = packed
    value = serde.loads_typed((kind, data))
    for path in paths:
        value = _with_tuple_at(value, path)
    return value


def _members(value: Any) -> Iterable[tuple[int | str, Any]]:
    if isinstance(value, dict):
        return enumerate(value.values())
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, BaseMessage):  # the rest of it is JSON, and there are many of them
        return [("artifact", getattr(value, "artifact", None))]
    if isinstance(value, BaseModel):
        return vars(value).items()
    if isinstance(value, Send):
        return [("arg", value.arg)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _tuples_in(value: Any, path: Path) -> Iterator[Path]:
    """The inner ones first."""
    for place, member in _members(value):
        if not isinstance(member, str | int | float | None):
            yield from _tuples_in(member, (*path, place))
    if type(value) is tuple:
        yield path


def _with_tuple_at(value: Any, path: Path) -> Any:
    """A path that leads nowhere, as after a change to a class, changes nothing."""
    if not path:
        return tuple(value) if type(value) is list else value
    place, rest = path[0], path[1:]
    if isinstance(place, str):
        if hasattr(value, place):
            object.__setattr__(value, place, _with_tuple_at(getattr(value, place), rest))
    elif isinstance(value, dict | list) and place < len(value):
        key: Any = list(value)[place] if isinstance(value, dict) else place
        value[key] = _with_tuple_at(value[key], rest)
    elif isinstance(value, tuple) and place < len(value):
        members = _with_tuple_at(list(value), path)
        return getattr(value, "_make", tuple)(members)
    return value


def without_ids(value: Any) -> Any:
    """For a digest. LangGraph gives each message a new id, and does so in place."""
    if isinstance(value, BaseMessage):
        return value.model_copy(update={"id": None})
    if isinstance(value, Command):
        return dataclasses.replace(value, update=without_ids(value.update))
    if type(value) is dict:
        is_message = "content" in value and "role" in value
        return {k: without_ids(v) for k, v in value.items() if not (is_message and k == "id")}
    return list(map(without_ids, value)) if type(value) in (list, tuple) else value
