"""Takes an exception apart into a record of bounded size. `exceptions.py` describes the record."""

import builtins
from collections.abc import Sized
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, AnyStr

import cbor2

from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.class_names import STAND_IN, name_of
from handoff_mq.state.encoder import Encoder
from handoff_mq.state.exception_parts import http_parts, reading
from handoff_mq.state.exception_parts.reading import MAX_VALUES, Place, message_of, walk_group
from handoff_mq.state.faults import Fault
from handoff_mq.state.versions import Versions

MAX_NESTING = 12
"""How deep causes, groups and errors in attributes may lie inside each other."""
_MAX_ERRORS = 500
_MAX_GROUP_WALK = 100_000
_SMALL_VALUE = 200
_LEAST_ROOM = 500
"""An error is given at least this many bytes, or is left out."""


class Shown(str):
    """Text that takes the place of an exception's argument which could not be stored.

    Its `repr` has no quotes, so the restored error's message reads as the original did.
    """

    __slots__ = ()
    __repr__ = str.__str__


class ExceptionWriter:
    """Writes the record of one exception and of those it holds, within a number of bytes.

    That number is called `room` throughout. Small values are given their share of it first.
    """

    def __init__(self, versions: Versions | None = None, home: str | None = None) -> None:
        """Given both, it stamps the instances of channels' classes, as `Encoder` does."""
        self.versions, self.home = versions, home
        self._parents: list[int] = []
        """The ids of the errors that are being written, from the outermost inwards."""
        self._errors_left = _MAX_ERRORS
        self._secrets: dict[str, str] = {}

    def write_or_summarise(self, error: BaseException, room: int) -> bytes:
        """Writes the record. If that fails, writes the class and message, which `except` needs."""
        try:
            return self.write(error, room)
        except Exception:
            record = _minimal_record(error, self.redact(message_of(error)), room)
            return cbor2.dumps(record | {"lost": [("attributes", 0)]})

    def write(self, error: BaseException, room: int) -> bytes:
        self._errors_left -= 1
        if id(error) in self._parents or len(self._parents) > MAX_NESTING or self._errors_left < 0:
            raise Fault("it holds itself, or too many other errors")
        self._parents.append(id(error))
        try:
            return self._write(error, room)
        finally:
            self._parents.pop()

    def _write(self, error: BaseException, room: int) -> bytes:
        self.find_secrets(error)
        message = self.redact(message_of(error))
        record = _minimal_record(error, message, room)
        lost: list[Place] = []
        if isinstance(error, BaseExceptionGroup):
            record["title"] = _encoded(error.message, room // 16)
            share = (room - len(cbor2.dumps(record))) * 7 // 8
            record["members"] = self._members(error, share, lost)
        found = reading.values_of(error, message)
        values = {p: self.redact(v) for p, v in islice(found, MAX_VALUES)}
        lost += [place for place, _ in islice(found, 1)]
        room -= len(cbor2.dumps(record))
        return cbor2.dumps(record | self._fit(values, message, room, lost))

    def _fit(
        self, values: dict[Place, Any], message: str, room: int, lost: list[Place]
    ) -> dict[str, Any]:
        """Takes the small values, then the larger plain ones, and shares out what room is left."""
        room -= 40
        stored: dict[Place, bytes | None] = {}

        def keep(place: Place, data: bytes | None) -> None:
            nonlocal room
            size = len(cbor2.dumps([*place, data]))
            if size <= room:
                stored[place], room = data, room - size

        for is_small in (True, False):
            for place, value in values.items():
                if place in stored:
                    continue
                if type(value) is str and value == message:
                    keep(place, None)
                    continue
                with suppress(Exception):  # The loop below tries this value again.
                    keep(place, _encode(value, _SMALL_VALUE if is_small else room // 2, self))
        rest = [place for place in values if place not in stored]
        for done, place in enumerate(rest):
            value, share = values[place], room // (len(rest) - done) - 60
            with suppress(Exception):  # A value that fails is listed as lost just below.
                keep(place, _encode(value, share, self, is_rich=True))
            if place not in stored:
                lost.append(place)
                kind, _ = place
                if (short := _shortened(kind, value, message, share - 20)) is not None:
                    keep(place, _encode(short, share, self))
        while lost and len(cbor2.dumps(lost)) > room + 20:
            lost.pop()
        kept = [[*place, stored[place]] for place in values if place in stored]
        return {"values": kept, "lost": lost}

    def _members(self, group: BaseExceptionGroup[Any], room: int, lost: list[Place]) -> list[bytes]:
        """A group that is too large is flattened, and keeps an error of each class first."""
        members, most = list(group.exceptions), max(1, room // _LEAST_ROOM)
        sizes = [len(list(islice(walk_group(one), most + 1))) for one in members[: most + 1]]
        if sum(sizes) > most or len(self._parents) >= MAX_NESTING - 2:
            tree = islice(walk_group(group), _MAX_GROUP_WALK)
            leaves = [error for error in tree if not isinstance(error, BaseExceptionGroup)]
            firsts = {type(leaf): at for at, leaf in reversed(list(enumerate(leaves)))}
            chosen = list(dict.fromkeys([*sorted(firsts.values()), *range(len(leaves))]))[:most]
            members, sizes = [leaves[at] for at in sorted(chosen)], [1] * len(chosen)
            lost.append(("members", 0))
        written = []
        for done, member in enumerate(members):
            share = room * sizes[done] // sum(sizes[done:]) - 3
            written.append(self.write_or_summarise(member, share))
            room -= len(written[-1]) + 3
        return written

    def find_secrets(self, error: BaseException | None) -> None:
        """Collects the secrets in the URLs of an error and its causes, whose text it may quote."""
        for _ in range(MAX_NESTING):
            if error is None:
                return
            for value in islice(vars(error).values(), MAX_VALUES):
                self._secrets |= http_parts.secrets_in_url(value)
            error = error.__cause__ or error.__context__

    def redact(self, value: Any) -> Any:
        """Removes from a text the secrets that `find_secrets` has collected."""
        if type(value) is str:
            for secret, public in self._secrets.items():
                value = value.replace(secret, public)
        return value


class _ValueEncoder(Encoder):
    """Adds exceptions, requests and responses to what the codec stores, if it `is_rich`."""

    def __init__(self, limit: int, writer: ExceptionWriter, is_rich: bool) -> None:
        super().__init__(LoadedClasses(writer.versions), limit, writer.home)
        self._writer = writer if is_rich else None

    def tagged_tree(self, value: Any, cls: type, depth: int) -> Any:
        room = self.limit - self.size - 20
        if issubclass(cls, BaseException):
            if self._writer is None or room < _LEAST_ROOM:
                raise Fault("there is no room for another error")
            data = self._writer.write(value, room if depth == 1 else max(_LEAST_ROOM, room // 4))
            self.size += len(data) + 12
            return self.tag("error", data)
        if cls is Shown:
            raise Fault("it stands for a value that could not be stored")
        if issubclass(cls, Future) and value.done():  # Tenacity's `RetryError` holds one.
            public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            outcome = [value.exception(), None if value.exception() else value.result(), public]
            return self.tag("future", name_of(cls), self.to_tree(outcome, depth))
        if self._writer and (parts := http_parts.split(value)):
            if "body" in parts:
                while parts["headers"] and len(cbor2.dumps(parts["headers"])) > room // 2:
                    parts["headers"].remove(max(parts["headers"], key=lambda pair: len(pair[1])))
                parts["body"] = _cut(parts["body"], room - len(cbor2.dumps(parts | {"body": b""})))
            return self.tag("http", self.to_tree(parts, depth))
        return super().tagged_tree(value, cls, depth)


def _encode(value: Any, limit: int, writer: ExceptionWriter, *, is_rich: bool = False) -> bytes:
    is_long = type(value) in (str, bytes, list, tuple, dict, set) and len(value) > limit
    if is_long or len(data := _ValueEncoder(limit, writer, is_rich).encode(value)) > limit:
        raise Fault("it is too large")
    return data


def _minimal_record(error: BaseException, message: str, room: int) -> dict[str, Any]:
    """The least that a record holds: the class with its bases, and the message."""
    names = []
    for cls in type(error).__mro__:
        if issubclass(cls, BaseException) and STAND_IN not in vars(cls):
            names.append(name_of(cls)[:500].encode(errors="replace").decode())
            if cls.__module__ == "builtins" and cls.__name__ in vars(builtins):
                break
    while len(names) > 2 and len(cbor2.dumps(names)) > room // 2:
        del names[-2]
    return {"classes": names, "message": _encoded(message, room // 3)}


def _shortened(kind: str, value: Any, message: str, room: int) -> str | bytes | None:
    """A short substitute for a value that cannot be stored, or None if it gets no substitute.

    An object's `repr` or `str` is used only if the error's message already shows it, since it could
    hold a secret.
    """
    if room < 40:
        return None
    if type(value) is bytes:
        return _cut(value, room)
    if type(value) is not str:
        if kind not in ("argument", "input"):
            return None
        shown = f"<{type(value).__name__}>"
        with suppress(Exception):  # If it cannot be printed, the name of its type stands in.
            if not isinstance(value, Sized) or len(value) <= len(message):
                shown = next(text for text in (repr(value), str(value)) if text and text in message)
        value = shown
    return _encoded(value, room).decode(errors="surrogatepass")


def _encoded(text: str, room: int) -> bytes:
    """Encodes text as UTF-8 with any lone surrogates. A long text is cut in the middle."""
    limit = room
    while len(data := _cut(text, limit).encode(errors="surrogatepass")) > room and limit > 0:
        limit = limit * 3 // 4
    return data


def _cut(text: AnyStr, limit: int) -> AnyStr:
    if len(text) <= limit:
        return text
    half = max(0, limit - 12) // 2
    mark = " [cut] " if isinstance(text, str) else b" [cut] "
    return text[:half] + mark + text[len(text) - half :]
