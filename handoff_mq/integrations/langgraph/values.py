"""Stores a graph's values so that they read back exactly, and prepares them for a digest."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Send
from pydantic import BaseModel

from handoff_mq.context.attempt import Attempt
from handoff_mq.errors import SerializationError
from handoff_mq.records.status import Reason, Refused

Path = Sequence[int | str]
"""Positions in lists and dicts, and names of attributes."""

_OURS = "handoff_mq"
_SCALARS = (str, int, float, bytes, type(None))


class Values:
    """Stores a value so that it reads back as it was, or else ends the handoff.

    LangGraph's serializer turns a tuple into a list, and a `Counter` or a model whose class it
    cannot import into a dict. So we add where the tuples were, and each part that it has changed.
    Our own codec stores what it cannot, and a channel's class, so that migrations reach that.
    """

    def __init__(self, serde: SerializerProtocol, attempt: Attempt) -> None:
        self._serde = serde
        self._progress = attempt.progress
        self._schema = attempt.route.signal_type(None).schema
        self._channel = attempt.route.name

    def pack(self, value: Any, what: str) -> list[Any]:
        try:
            return self._pack(value)
        except SerializationError as error:
            detail = f"{what} cannot be stored, so a replay would not have it: {error}"
            self._progress.doom(Refused(Reason.HANDLER_FAILED, detail))

    def _pack(self, value: Any) -> list[Any]:
        losses: list[tuple[Path, Any]] = [((), value)]
        with suppress(TypeError, ValueError):
            packed = [*self._serde.dumps_typed(value)]
            is_plain = _survey(value, (), packed)
            losses = [] if is_plain else list(self._losses(value, self.unpack(packed), ()))
        if all(path for path, _ in losses):
            return packed + [{"at": path, "is": self._pack(part)} for path, part in losses]
        data = self._schema.encode(value, 2**31, self._channel).data
        return [_OURS, self._serde.dumps_typed(data)]  # which may encrypt it

    def _losses(self, value: Any, copy: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """The outermost parts that have not read back, or would lose their versions."""
        mine, theirs = dict(_members(value)), dict(_members(copy))
        if _is_scalar(value):
            is_kept = _is_scalar(copy) and (value == copy or value != value)
        elif isinstance(value, dict):
            is_kept = type(copy) is (dict if _is_the_frameworks(type(value)) else type(value))
            is_kept = is_kept and list(value) == list(copy)
        else:
            is_kept = type(value) is type(copy) and mine.keys() == theirs.keys()
            is_kept = is_kept and (not isinstance(value, set | frozenset) or value == copy)
        if not is_kept or self._schema.versions.mark(type(value), self._channel):
            yield path, value
            return
        for at, member in mine.items():
            yield from self._losses(member, theirs[at], (*path, at))

    def unpack(self, packed: Sequence[Any]) -> Any:
        kind, data, *mends = packed
        if kind == _OURS:
            return self._schema.decode(self._serde.loads_typed(tuple(data)), self._schema.version)
        value = self._serde.loads_typed((kind, data))
        for mend in mends:
            if isinstance(mend, dict):
                value = _changed_at(value, mend["at"], lambda _, m=mend: self.unpack(m["is"]))
            else:
                value = _changed_at(value, mend, lambda v: tuple(v) if type(v) is list else v)
        return value


def _is_scalar(value: Any) -> bool:
    """Subclasses count too, as a message's text is of one and may read back as a plain `str`."""
    return isinstance(value, _SCALARS) and not isinstance(value, Enum)


def _survey(value: Any, path: Path, tuples: list[Any]) -> bool:
    """Returns whether a value is so plain that it needs no reading back, as most checkpoints are.

    It adds the path of each tuple in the value to `tuples`, with the inner ones first.
    """
    cls: type = type(value)
    is_plain = cls in (list, tuple, Send) or _is_a_stock_message(cls) or _is_scalar(value)
    is_plain = is_plain or (cls is dict and all(map(_is_scalar, value)))
    for at, member in _members(value):
        kind: type = type(member)  # a conversation's many messages are passed over here
        if not (kind in _SCALARS or (_is_a_stock_message(kind) and _artifact(member) is None)):
            is_plain &= _survey(member, (*path, at), tuples)
    if cls is tuple:
        tuples.append(path)
    return is_plain


@lru_cache(maxsize=1024)
def _is_a_stock_message(cls: type) -> bool:
    return issubclass(cls, BaseMessage) and _is_the_frameworks(cls)


def _is_the_frameworks(cls: type) -> bool:
    return cls.__module__.startswith(("langchain_core.", "langgraph."))


def _artifact(message: BaseMessage) -> Any:
    """Reads it without `getattr`, which is slow for a model that lacks the attribute."""
    return (message.__pydantic_extra__ or {}).get("artifact", message.__dict__.get("artifact"))


def _members(value: Any) -> Iterable[tuple[int | str, Any]]:
    if isinstance(value, dict):
        return enumerate(value.values())
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, BaseMessage):  # the rest of it is JSON, and there are many of them
        return [("artifact", _artifact(value))]
    if isinstance(value, BaseModel):
        return vars(value).items()
    if isinstance(value, Send):
        return [("arg", value.arg)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _changed_at(value: Any, path: Path, change: Callable[..., Any]) -> Any:
    """Applies `change` at a path, unless that leads nowhere, as after a change to a class."""
    if not path:
        return change(value)
    at, rest = path[0], path[1:]
    if isinstance(at, str):
        if hasattr(value, at):
            object.__setattr__(value, at, _changed_at(getattr(value, at), rest, change))
    elif isinstance(value, dict | list) and at < len(value):
        key: Any = list(value)[at] if isinstance(value, dict) else at
        value[key] = _changed_at(value[key], rest, change)
    elif isinstance(value, tuple) and at < len(value):
        members = _changed_at(list(value), path, change)
        return getattr(value, "_make", tuple)(members)
    return value


def without_ids(value: Any) -> Any:
    """Removes the ids of messages before a digest, as LangGraph gives them new ones in place."""
    if isinstance(value, BaseMessage):
        return value.model_copy(update={"id": None})
    if isinstance(value, Command):
        return dataclasses.replace(value, update=without_ids(value.update))
    if type(value) is dict:
        is_message = "content" in value and "role" in value
        return {k: without_ids(v) for k, v in value.items() if not (is_message and k == "id")}
    return list(map(without_ids, value)) if type(value) in (list, tuple) else value
