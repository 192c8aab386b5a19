"""Stores an exception, and makes it again in another process for the same `except` to catch.

A record is a CBOR map, and a reader ignores the keys and kinds that it does not know.

    classes   the names of the class and of its bases, nearest first
    message   `str(error)` in UTF-8
    values    `[kind, key, data]` for each argument, attribute, note, cause and pydantic detail;
              `data` is in the format of a state, or null for a text that equals the message
    lost      `[kind, key]` for each value that was cut short or left out
    title     the `message` of an exception group, in UTF-8
    members   the records of a group's exceptions

A state carries a client's error as such a record too, since a record leaves out what is live.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from handoff_mq.errors import SerializationError
from handoff_mq.records import cbor
from handoff_mq.records.names import printable
from handoff_mq.records.status import Refused
from handoff_mq.state import exception_parts, http_parts
from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.class_names import STAND_IN, dotted, find_class, name_of, subclasses
from handoff_mq.state.decoder import Decoder
from handoff_mq.state.encoder import Encoder
from handoff_mq.state.exception_parts import (
    ADVICE,
    RAISED_AGAIN,
    Parts,
    Shown,
    is_client_error,
    make,
    message_of,
    with_stored_message,
)
from handoff_mq.state.exception_writer import MAX_BYTES, MAX_NESTING, TRIES, Limits, RecordWriter
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import BY_NAME
from handoff_mq.state.versions import Versions

_NOT_RESTORED = "Not restored in full:"


def store_exception(
    error: BaseException, versions: Versions | None = None, home: str | None = None
) -> bytes:
    """Makes an error's record, and never raises.

    What cannot be stored in 64 KiB is cut or left out, and the record says so.
    """
    for limits in TRIES:
        writer = RecordWriter(limits, versions, home)
        if len(data := writer.write_or_summarise(error)) <= MAX_BYTES:
            return data
    return writer.summarise(error)


def restore_exception(data: bytes, versions: Versions | None = None) -> BaseException:
    """Makes an error again from its record.

    It imports no module that the record names, and runs no `__init__` or `__new__` in Python.
    The class's `__str__` runs, to check the message. If that needs something which was not stored,
    the error is of a subclass with the same name that gives the stored message. Raises
    `SerializationError` if `data` is not a record.
    """
    error = _restore(data, 0, versions)
    _add_note(error, RAISED_AGAIN)
    return error


def name_of_stored(data: bytes) -> str:
    """One line for operators, such as "RateLimitError: Too many requests"."""
    record = _parse(data)
    message = record.message
    if record.members:
        message += ": " + ", ".join(dict.fromkeys(_parse(one).name for one in record.members))
    message = " ".join(message.split())
    return printable(f"{record.name}: {message}" if message else record.name, 300)


class _Record(NamedTuple):
    """An error's record, with its text decoded and its values still as bytes."""

    classes: list[str]
    message: str
    values: dict[tuple[str, Any], bytes | None]
    lost: dict[tuple[str, Any], None]
    title: str
    members: list[bytes]

    @property
    def name(self) -> str:
        return dotted(self.classes[0]).rpartition(".")[2]


def _parse(data: bytes) -> _Record:
    try:
        stored = cbor.loads(data)
        if {type(name) for name in stored["classes"]} != {str}:
            raise ValueError("it names no class")
        return _Record(
            list(stored["classes"]),
            stored["message"].decode(errors="surrogatepass"),
            {(kind, key): value for kind, key, value in stored.get("values", ())},
            dict.fromkeys((kind, key) for kind, key in stored.get("lost", ())),
            stored.get("title", b"").decode(errors="surrogatepass"),
            list(stored.get("members", ())),
        )
    except (Refused, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SerializationError("these bytes are not a stored exception", "error") from error


def _restore(data: bytes, nesting: int, versions: Versions | None = None) -> BaseException:
    """Makes the error of the nearest class that can be made, and notes whatever differs."""
    if nesting > 2 * MAX_NESTING:
        raise SerializationError("stored exceptions are nested too deeply", "error")
    record = _parse(data)
    parts, message = _decode_values(record, _ValueDecoder(nesting, versions)), record.message
    members = [_restore(member, nesting + 1, versions) for member in record.members]
    contents = parts, record.title, members, "input_value=" not in message
    error, is_own_class = _make_nearest(record.classes, contents) or (Exception(message), False)
    # To give it its message, we first try that as its only argument, and then a subclass.
    if message_of(error) != message and not (members or (is_own_class and parts["argument"])):
        BaseException.__init__(error, message)
    if message_of(error) != message:
        with suppress(Exception):  # If the class allows no subclass, a note gives the message.
            parent: Any = type(error)
            error = make(with_stored_message(parent), *contents)
            vars(error)[STAND_IN] = message
    for note in parts["note"].values():
        _add_note(error, note)
    if message_of(error) != message:
        _add_note(error, f"Its message was: {message}")
    if not is_own_class:
        name = dotted(record.classes[0])
        _add_note(error, f"Its class was {name}, which is not loaded or cannot be made here.")
    if record.lost:
        lost = (str(key if kind == "attribute" else kind) for kind, key in record.lost)
        _add_note(error, f"{_NOT_RESTORED} {', '.join(dict.fromkeys(lost))}.")
    return error


def _make_nearest(names: list[str], contents: Any) -> tuple[BaseException, bool] | None:
    """An error of the first of these classes that can be made, and whether that was the first."""
    for at, name in enumerate(names):
        if cls := find_class(name, BaseException):
            if name in names[at + 1 :]:  # It has taken the name of one of its bases.
                named = [c for c in subclasses(cls) if name_of(c) == name]
                cls = [c for c in named if STAND_IN not in vars(c)][-1]
            with suppress(Exception):  # An extension's class may refuse; then its base is tried.
                return make(cls, *contents), at == 0
    return None


def _decode_values(record: _Record, decoder: Decoder) -> Parts:
    """Decodes a record's values, and adds to its `lost` each that cannot be decoded here."""
    parts: Parts = defaultdict(dict)
    for (kind, key), data in record.values.items():
        try:
            value = record.message if data is None else decoder.decode(data)
        except Exception:  # Its class is not loaded here, or has changed.
            record.lost[kind, key] = None
            if kind != "argument":
                continue
            value = "<not restored>"
        is_shown = (kind, key) in record.lost and kind == "argument" and type(value) is str
        parts[kind][key] = Shown(value) if is_shown else value
    parts["attribute"].pop("__notes__", None)  # It was no list, so no note could be added to it.
    return parts


def _add_note(error: BaseException, note: str) -> None:
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


class _ClientErrorWriter(RecordWriter):
    """Writes a client's error for a state, with nothing cut for its size.

    It does not say which live attributes it left out. A restored copy never had them, and the
    copy must have the same bytes.
    """

    lost_by_others: str | None = None
    """An attribute that was left out of a held error whose class is not a client's."""

    def __init__(self) -> None:
        super().__init__(Limits(size=1 << 30, members=500, held=500))

    def record_of(self, error: BaseException) -> dict[str, Any]:
        record, ours = super().record_of(error), _NOT_RESTORED.encode()
        for kind, key in record["lost"]:
            if kind == "attribute" and not is_client_error(type(error)):
                self.lost_by_others = f"{type(error).__name__}.{key}"
        values = [v for v in record["values"] if v[0] != "note" or ours not in (v[2] or b"")]
        return record | {
            "values": values,
            "lost": [p for p in record["lost"] if p[0] != "attribute"],
        }


def _split_held(error: BaseException) -> Sequence[Any]:
    cls, writer = type(error), _ClientErrorWriter()
    if not is_client_error(cls):
        return exception_parts.split(error)
    try:
        # Restoring can move the message into the arguments. A further copy changes nothing more.
        record = _ClientErrorWriter().write(_restore(writer.write(error), 0))
    except Exception as problem:
        raise Fault(f"{cls.__name__} cannot be made again; {ADVICE}") from problem
    if writer.lost_by_others:
        raise Fault(f"it holds {writer.lost_by_others}, which cannot be stored; {ADVICE}")
    return name_of(cls), record


def _join_held(name: str, *parts: Any) -> Any:
    if [type(part) for part in parts] != [bytes]:
        return exception_parts.join(name, *parts)
    exception_parts.require_class(name)
    try:
        return _restore(parts[0], 0)
    except (AttributeError, SerializationError) as error:
        raise ValueError("not the record of an exception") from error


class StateEncoder(Encoder):
    """Adds the errors of clients, as records, to the exceptions that `Encoder` carries whole."""

    exception_form = Encoder.exception_form._replace(split=_split_held, join=_join_held)


class StateDecoder(Decoder):
    """Reads what `StateEncoder` writes."""

    forms = BY_NAME | {"exception": StateEncoder.exception_form}


class _ValueDecoder(StateDecoder):
    """Adds the errors, finished futures, requests and responses that a record's values hold."""

    def __init__(self, nesting: int, versions: Versions | None) -> None:
        super().__init__(LoadedClasses(versions))
        self._nesting = nesting

    def from_tagged(self, node: tuple[Any, ...], depth: int) -> Any:
        match node:
            case ("error", record, *_):
                return _restore(record, self._nesting + 1, self.allowed.declarations.versions)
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
