"""Reads what an exception holds: its message, arguments, attributes, notes and cause."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from handoff_mq.state.class_names import STAND_IN

MAX_VALUES = 300
"""The most values that the record of one exception keeps."""

Place = tuple[str, Any]
"""Where a value belongs, such as `("attribute", "status_code")` or `("argument", 0)`."""


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"  # A traceback says the same.


def walk_group(error: BaseException) -> Iterator[BaseException]:
    """An error and, if it is a group, all that lies inside it, depth first and in order."""
    pending = [error]
    while pending:
        yield (error := pending.pop())
        if isinstance(error, BaseExceptionGroup):
            pending += reversed(error.exceptions)


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """A class's `__slots__`, and the fields of built-in errors such as `errno`.

    The `obj` of an `AttributeError` is left out. It is whatever lacked the attribute, and so may
    hold anything.
    """
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if base not in (BaseException, BaseExceptionGroup)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType and (base, name) != (AttributeError, "obj")
    }


def is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and issubclass(cls, core.ValidationError)


def slot_values(error: BaseException) -> Iterator[tuple[str, Any]]:
    """The names and values of the slots that are set.

    An empty field of a built-in error reads as None. It is left out, because setting it to None on
    the copy would change the copy's message.
    """
    for name, slot in slots_of(type(error)).items():
        with suppress(AttributeError):  # The slot is empty.
            value = slot.__get__(error)
            if value is not None or slot.__objclass__.__module__ != "builtins":
                yield name, value


def values_of(error: Any, message: str) -> Iterator[tuple[Place, Any]]:
    """Each value that the record of an error should keep, with the place where it belongs."""
    yield from ((("attribute", name), value) for name, value in slot_values(error))
    if error.__cause__ is not None:
        yield ("cause", 0), error.__cause__
    if not isinstance(error, BaseExceptionGroup):
        arguments = vars(BaseException)["args"].__get__(error)  # A subclass may hide `args`.
        for at, value in enumerate(arguments[: MAX_VALUES // 3]):
            yield ("argument", at), value
    for name, value in list(vars(error).items()):
        if name == "__notes__" and type(value) is list:
            yield from ((("note", at), note) for at, note in enumerate(value[:20]))
        elif type(name) is str and name.isidentifier() and name != STAND_IN:
            yield ("attribute", name), value
    yield from validation_values(error, message)


def validation_values(error: Any, message: str) -> Iterator[tuple[Place, Any]]:
    """What pydantic's `ValidationError` holds. Any other error has none of these."""
    if is_validation_error(type(error)):
        yield ("title", 0), error.title
        for at, detail in enumerate(error.errors()):
            yield ("detail", at), [detail["type"], detail["loc"], detail["msg"], "url" in detail]
            if "ctx" in detail:
                yield ("context", at), detail["ctx"]
            if "input_value=" in message:  # A model can ask to keep its input out of errors.
                yield ("input", at), detail["input"]
