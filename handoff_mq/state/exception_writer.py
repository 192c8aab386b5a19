"""Writes the record of an error, whose keys `exceptions.py` describes.

One rule bounds its size: a record that is too large is written again under tighter limits.
"""

import builtins
from collections.abc import Sized
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, AnyStr, NamedTuple

import cbor2

from handoff_mq.state import http_parts
from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.class_names import STAND_IN, name_of
from handoff_mq.state.encoder import Encoder
from handoff_mq.state.exception_parts import Shown, message_of, parts_of, walk_group
from handoff_mq.state.faults import Fault
from handoff_mq.state.http_parts import redact, secrets_of
from handoff_mq.state.versions import Versions

MAX_BYTES = 64 * 1024
MAX_NESTING = 12
"""How deep causes, groups and errors in attributes may lie inside each other."""
_MAX_VALUES = 300
_MAX_GROUP_WALK = 100_000
_OUTER_MESSAGE = 8000
"""The characters of the outermost error's message that are kept under any limits."""


class Limits(NamedTuple):
    """What one try at a record may keep."""

    size: int
    """A value that is longer is cut or left out."""
    members: int
    """The errors in one group."""
    held: int
    """The errors in all the causes, arguments and attributes."""


TRIES = (
    *(Limits(size, 120, 120) for size in (MAX_BYTES, 16_000, 4000, 1000)),
    *(Limits(1000, members, 12) for members in (120, 60, 30)),
    *(Limits(250, 30, 12), Limits(250, 8, 4), Limits(60, 1, 0)),
)
"""Long values give way first, then held errors, and then a group's members."""


class RecordWriter:
    """Writes the record of one exception, and of those that it holds.

    Given `versions` and `home`, it marks the instances of channels' classes, as `Encoder` does.
    """

    def __init__(
        self, limits: Limits, versions: Versions | None = None, home: str | None = None
    ) -> None:
        self.limits, self.errors_left = limits, limits.held
        self.allowed, self.home = LoadedClasses(versions), home
        self._parents: list[int] = []
        """The ids of the errors that are being written, from the outermost inwards."""
        self._secrets: dict[str, str] = {}

    def write_or_summarise(self, error: BaseException) -> bytes:
        try:
            return self.write(error)
        except Exception:
            return self.summarise(error)

    def summarise(self, error: BaseException) -> bytes:
        """A record of only the class, which `except` needs, and the message."""
        message = _utf8(redact(message_of(error), self._secrets), _OUTER_MESSAGE)
        lost = [("attributes", 0)]
        return cbor2.dumps({"classes": _class_names(error), "message": message, "lost": lost})

    def write(self, error: BaseException) -> bytes:
        if id(error) in self._parents or len(self._parents) > MAX_NESTING:
            raise Fault("it holds itself, or lies inside too many other errors")
        self._parents.append(id(error))
        try:
            return cbor2.dumps(self.record_of(error))
        finally:
            self._parents.pop()

    def record_of(self, error: BaseException) -> dict[str, Any]:
        self._secrets |= secrets_of(error)
        message = redact(message_of(error), self._secrets)
        length = max(self.limits.size, _OUTER_MESSAGE if len(self._parents) == 1 else 0)
        record: dict[str, Any] = {"classes": _class_names(error), "message": _utf8(message, length)}
        values, lost = [], []
        if isinstance(error, BaseExceptionGroup):
            members = self._members(error)
            record["title"] = _utf8(redact(error.message, self._secrets), self.limits.size)
            record["members"] = [self.write_or_summarise(member) for member in members]
            lost += [("members", 0)] if members is not error.exceptions else []
        parts = (part for part in parts_of(error, message) if _is_recorded(error, *part[:2]))
        for kind, key, found in islice(parts, _MAX_VALUES):
            value = redact(found, self._secrets)
            try:
                is_message = type(value) is str and value == message
                values.append([kind, key, None if is_message else self._encode(value)])
            except Exception:
                lost.append((kind, key))
                if (short := _substitute(kind, value, message)) is not None:
                    encoder = Encoder(self.allowed, 2**31)
                    values.append([kind, key, encoder.encode(_cut(short, self.limits.size))])
        lost += [part[:2] for part in islice(parts, 1)]
        return record | {"values": values, "lost": lost}

    def _encode(self, value: Any) -> bytes:
        if type(value) in (str, bytes, list, tuple, dict, set) and len(value) > self.limits.size:
            raise Fault("it is too large")
        return _ValueEncoder(self).encode(value)

    def _members(self, group: BaseExceptionGroup[Any]) -> Any:
        """Flattens a group that is too large or deep, and keeps an error of each class first."""
        tree = list(islice(walk_group(group), 1, _MAX_GROUP_WALK))
        if len(tree) <= self.limits.members and len(self._parents) < MAX_NESTING - 2:
            return group.exceptions
        leaves = [error for error in tree if not isinstance(error, BaseExceptionGroup)]
        firsts = {type(leaf): at for at, leaf in reversed(list(enumerate(leaves)))}
        chosen = dict.fromkeys([*sorted(firsts.values()), *range(len(leaves))])
        return [leaves[at] for at in sorted(islice(chosen, self.limits.members))]


class _ValueEncoder(Encoder):
    """Adds errors, finished futures, requests and responses to what the codec stores.

    The writer's limits apply inside an error or a response, so its bytes do not count here.
    """

    def __init__(self, writer: RecordWriter) -> None:
        super().__init__(writer.allowed, writer.limits.size, writer.home)
        self._writer = writer

    def tagged_tree(self, value: Any, cls: type, depth: int) -> Any:
        writer = self._writer
        if cls is Shown:
            raise Fault("it stands for a value that could not be stored")
        if issubclass(cls, BaseException):
            if writer.errors_left <= 0:
                raise Fault("it holds too many other errors")
            writer.errors_left -= 1
            self.limit += len(data := writer.write(value))
            return self.tag("error", data)
        if issubclass(cls, Future) and value.done():  # Tenacity's `RetryError` holds one.
            public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            outcome = [value.exception(), None if value.exception() else value.result(), public]
            return self.tag("future", name_of(cls), self.to_tree(outcome, depth))
        if parts := http_parts.split(value):
            if "body" in parts:
                parts["headers"] = [h for h in parts["headers"] if len(h[1]) <= writer.limits.size]
                parts["body"] = _cut(parts["body"], writer.limits.size)
            self.limit += len(cbor2.dumps(parts))
            return self.tag("http", self.to_tree(parts, depth))
        return super().tagged_tree(value, cls, depth)


def _is_recorded(error: BaseException, kind: str, key: Any) -> bool:
    if kind == "attribute":
        return type(key) is str and key.isidentifier() and key != STAND_IN
    return kind != "argument" or not isinstance(error, BaseExceptionGroup)


def _class_names(error: BaseException) -> list[str]:
    """The error's class and its bases, up to the first that every process has."""
    names = []
    for cls in type(error).__mro__:
        if issubclass(cls, BaseException) and STAND_IN not in vars(cls):
            names.append(name_of(cls)[:500].encode(errors="replace").decode())
            if cls.__module__ == "builtins" and cls.__name__ in vars(builtins):
                break
    return names


def _substitute(kind: str, value: Any, message: str) -> Any:
    """The text or bytes to store for a value that cannot be stored whole, or None.

    An object's `repr` or `str` is used only if the error's message already shows it, since it could
    hold a secret.
    """
    if type(value) in (str, bytes):
        return value
    if kind not in ("argument", "input"):
        return None
    with suppress(Exception):  # If it cannot be printed, the name of its type stands in.
        if not isinstance(value, Sized) or len(value) <= len(message):
            return next(text for text in (repr(value), str(value)) if text and text in message)
    return f"<{type(value).__name__}>"


def _utf8(text: str, limit: int) -> bytes:
    return _cut(text, limit).encode(errors="surrogatepass")


def _cut(text: AnyStr, limit: int) -> AnyStr:
    """Takes the middle out of a long text, as its two ends say the most."""
    if len(text) <= limit:
        return text
    mark = " [cut] " if isinstance(text, str) else b" [cut] "
    return text[: limit // 2 - 6] + mark + text[6 - limit // 2 :]
