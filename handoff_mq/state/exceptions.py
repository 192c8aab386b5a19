"""Stores an exception, and makes it again in another process for the same `except` to catch.

A record is a CBOR map, and a reader ignores the keys and kinds that it does not know.

    classes   the names of the class and of its bases, nearest first
    message   `str(error)` in UTF-8
    values    `[kind, key, data]` for each argument, attribute, note, cause and pydantic detail;
              `data` is in the format of a state, or null for a text that equals the message
    lost      `[kind, key]` for each value that was cut short or left out
    title     the `message` of an exception group, in UTF-8
    members   the records of a group's exceptions
"""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType
from typing import Any

from handoff_mq.errors import SerializationError
from handoff_mq.model import cbor
from handoff_mq.model.names import printable
from handoff_mq.model.status import Refused
from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.class_names import STAND_IN, find_class, name_of, subclasses
from handoff_mq.state.decoder import Decoder
from handoff_mq.state.exception_parts import http_parts
from handoff_mq.state.exception_parts.reading import is_validation_error, message_of, slots_of
from handoff_mq.state.exception_writer import MAX_NESTING, ExceptionWriter, Shown
from handoff_mq.state.versions import Versions

MAX_BYTES = 64 * 1024
RAISED_AGAIN = "This error was raised again from a step's record; the step did not run again."
NOT_RESTORED = "Not restored in full:"

Values = defaultdict[str, dict[Any, Any]]
"""A record's decoded values, by kind and then by key."""


def store_exception(
    error: BaseException, versions: Versions | None = None, home: str | None = None
) -> bytes:
    """Makes an error's record, and never raises.

    What cannot be stored in `MAX_BYTES` is cut or left out, and the record says so.
    """
    return ExceptionWriter(versions, home).write_or_summarise(error, MAX_BYTES)


def restore_exception(data: bytes, versions: Versions | None = None) -> BaseException:
    """Imports no module that the record names, and runs no `__init__` or `__new__` in Python.

    The class's `__str__` runs, to check the message. If that needs something which was not stored,
    the error is of a subclass with the same name that gives the stored message. Raises
    `SerializationError` if `data` is not a record.
    """
    error = restore_record(data, 0, versions)
    _add_note(error, RAISED_AGAIN)
    return error


def name_of_stored(data: bytes) -> str:
    """One line for operators, such as "RateLimitError: Too many requests"."""
    record = _parse(data)
    name = _bare_class_name(record)
    if record["members"]:
        names = (_bare_class_name(_parse(member)) for member in record["members"])
        record["message"] += ": " + ", ".join(dict.fromkeys(names))
    message = " ".join(record["message"].split())
    return printable(f"{name}: {message}" if message else name, 300)


def _bare_class_name(record: dict[str, Any]) -> str:
    return str(record["classes"][0]).rpartition(":")[2].rpartition(".")[2]


def _parse(data: bytes) -> dict[str, Any]:
    try:
        record = {"values": [], "lost": [], "title": b"", "members": []} | cbor.loads(data)
        for key in ("message", "title"):
            record[key] = record[key].decode(errors="surrogatepass")
        record["values"] = {(kind, key): value for kind, key, value in record["values"]}
        record["lost"] = dict.fromkeys((kind, key) for kind, key in record["lost"])
        record["members"] = list(record["members"])
        if {type(name) for name in record["classes"]} != {str}:
            raise ValueError("it names no class")
    except (Refused, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SerializationError("these bytes are not a stored exception", "error") from error
    return record  # type: ignore[no-any-return]


class _ValueDecoder(Decoder):
    """Adds exceptions, requests and responses to what the codec reads."""

    def __init__(self, nesting: int, versions: Versions | None) -> None:
        super().__init__(LoadedClasses(versions))
        self._nesting = nesting

    def from_tagged(self, node: tuple[Any, ...], depth: int) -> Any:
        match node:
            case ("error", record, *_):
                return restore_record(record, self._nesting + 1, self.allowed.declarations.versions)
            case ("future", name, outcome, *_):
                return _finished_future(name, *self.from_tree(outcome, depth + 1))
            case ("http", parts, *_):
                return http_parts.join(self.from_tree(parts, depth + 1))
        return super().from_tagged(node, depth)


def _finished_future(name: str, error: Any, value: Any, attributes: dict[str, Any]) -> Any:
    future: Any = object.__new__(find_class(name, Future) or Future)
    Future.__init__(future)
    vars(future).update(attributes)
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)
    return future


def restore_record(data: bytes, nesting: int, versions: Versions | None = None) -> BaseException:
    if nesting > 2 * MAX_NESTING:
        raise SerializationError("stored exceptions are nested too deeply", "error")
    record = _parse(data)
    values = _decode_values(record, nesting, versions)
    members = [restore_record(member, nesting + 1, versions) for member in record["members"]]
    hides_input = "input_value=" not in record["message"]

    def make(cls: type) -> BaseException:
        error: BaseException = allocate(cls, values, record["title"], members, hides_input)
        fill(error, values)
        return error

    error: BaseException = Exception(record["message"])
    is_own_class = False
    for at, name in enumerate(record["classes"]):
        if cls := find_class(name, BaseException):
            if name in record["classes"][at + 1 :]:  # It has taken the name of one of its bases.
                named = [c for c in subclasses(cls) if name_of(c) == name]
                cls = [c for c in named if STAND_IN not in vars(c)][-1]
            with suppress(Exception):  # An extension's class may refuse; then its base is tried.
                error, is_own_class = make(cls), at == 0
                break
    keeps_arguments = members or (is_own_class and values["argument"])
    if message_of(error) != record["message"] and not keeps_arguments:
        BaseException.__init__(error, record["message"])
    if message_of(error) != record["message"]:
        with suppress(Exception):  # If the class allows no subclass, a note gives the message.
            parent: Any = type(error)
            error = make(with_stored_message(parent))
            vars(error)[STAND_IN] = record["message"]
    if message_of(error) != record["message"]:
        _add_note(error, f"Its message was: {record['message']}")
    if not is_own_class:
        name = record["classes"][0].rpartition("|")[2].replace(":", ".")
        _add_note(error, f"Its class was {name}, which is not loaded or cannot be made here.")
    if record["lost"]:
        lost = (str(key if kind == "attribute" else kind) for kind, key in record["lost"])
        _add_note(error, f"{NOT_RESTORED} {', '.join(dict.fromkeys(lost))}.")
    return error


def _decode_values(record: dict[str, Any], nesting: int, versions: Versions | None) -> Values:
    values: Values = defaultdict(dict)
    decoder = _ValueDecoder(nesting, versions)
    for (kind, key), data in record["values"].items():
        try:
            value = record["message"] if data is None else decoder.decode(data)
        except Exception:  # Its class is not loaded here, or has changed.
            record["lost"][kind, key] = None
            if kind != "argument":
                continue
            value = "<not restored>"
        is_shown = (kind, key) in record["lost"] and kind == "argument" and type(value) is str
        values[kind][key] = Shown(value) if is_shown else value
    return values


def allocate(cls: Any, values: Values, title: Any, members: list[Any], hides_input: bool) -> Any:
    """Creates an error with the built-in `__new__`, as the class's own may want any arguments."""
    if issubclass(cls, BaseExceptionGroup):
        return BaseExceptionGroup.__new__(cls, title, members)
    arguments = tuple(values["argument"].values())
    if is_validation_error(cls):
        error = _validation_error(cls, values, hides_input)
    else:
        base = cls
        while type(vars(base).get("__new__")) is not BuiltinFunctionType:
            base = base.__base__
        error = base.__new__(cls, *(() if base.__module__ == "builtins" else arguments))
    BaseException.__init__(error, *arguments)
    return error


def fill(error: BaseException, values: Values) -> None:
    """Sets attributes, notes and the cause without `__setattr__`, which a frozen class forbids."""
    slots = slots_of(type(error))
    for name, value in values["attribute"].items():
        if name in slots:
            with suppress(AttributeError):  # It is read-only, and `__new__` has set it.
                slots[name].__set__(error, value)
        elif name != "__notes__":
            vars(error)[name] = value
    for note in values["note"].values():
        _add_note(error, note)
    for cause in values["cause"].values():
        vars(BaseException)["__cause__"].__set__(error, cause)


def _validation_error(cls: Any, values: Values, hide_input: bool) -> Any:
    from pydantic_core import PydanticCustomError, ValidationError  # `cls` comes from it.

    make = vars(ValidationError)["from_exception_data"].__get__(None, cls)
    lines, modes = [], ["python", "json"]  # Some messages are worded differently for JSON input.
    for at, (kind, location, message, is_built_in) in values["detail"].items():
        line = {"type": kind, "loc": location, "input": values["input"].get(at)}
        if at in values["context"]:
            line["ctx"] = values["context"][at]
        fitting: list[str] = []
        with suppress(KeyError, TypeError):  # This pydantic lacks the kind, or wants more context.
            fitting = [m for m in modes if make("", [line], m).errors()[0]["msg"] == message]
        if is_built_in and fitting:
            modes = fitting
        else:
            line["type"] = PydanticCustomError(kind, message, line.get("ctx"))
        lines.append(line)
    return make(values["title"][0], lines, modes[0], hide_input)


@lru_cache(maxsize=256)
def with_stored_message(cls: Any) -> Any:
    """A subclass of the same name, for an error whose `__str__` needs what was not stored."""

    def stored_message(error: BaseException) -> str:
        return str(vars(error)[STAND_IN]) if STAND_IN in vars(error) else str(cls.__str__(error))

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), {**names, "__str__": stored_message, STAND_IN: True})


def _add_note(error: BaseException, note: str) -> None:
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
