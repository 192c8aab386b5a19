"""What counts of a library's object that is plainly data, though a state could not hold it."""

from collections.abc import Collection, Mapping
from email.message import Message
from typing import Any

_OF_COLLECTIONS = ("builtins", "collections", "collections.abc", "array")
_BODIES = ("_content", "body", "json", "data", "_data", "params")


def contents(value: Any) -> Any:
    """None for any other object."""
    cls = type(value)
    if cls.__module__ in _OF_COLLECTIONS and issubclass(cls, Collection):
        return dict(value) if issubclass(cls, Mapping) else list(map(_plain, value))
    if cls is slice:
        return [value.start, value.stop, value.step]
    if cls.__module__ == "numpy" and hasattr(cls, "tolist"):
        return [value.tolist()]
    if issubclass(cls, Message):  # sending it makes up a boundary, which its type then holds
        headers = [[k, str(v)] for k, v in value.items() if k.lower() != "content-type"]
        return [headers, value.get_payload()]
    if cls.__name__ in ("Request", "PreparedRequest") and not issubclass(cls, Mapping):
        held = vars(value)
        url = held.get("url") or held.get("_full_url")
        return url and [held.get("method"), str(url), *map(held.get, _BODIES)]
    return None


def _plain(item: Any) -> Any:
    """An item of a `UserString` is another."""
    return str(item) if type(item).__name__ == "UserString" else item
