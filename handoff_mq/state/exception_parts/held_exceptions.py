"""Exceptions that a state or a step's value holds, as against those that a step raises.

Such an exception is carried whole or refused. Its arguments and attributes are ordinary values of
the state, so the state's own size limit, allowed classes and registered encoders apply to them.

The error of an HTTP client, a model SDK or tenacity holds secrets or live objects. It is carried as
the record that a step would keep of it, which leaves those out.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cbor2

from handoff_mq.errors import SerializationError
from handoff_mq.state import exceptions
from handoff_mq.state.class_names import STAND_IN, find_class, name_of, stands_in_for
from handoff_mq.state.exception_parts import http_parts
from handoff_mq.state.exception_parts.reading import message_of, slot_values, validation_values
from handoff_mq.state.exception_writer import ExceptionWriter, Shown
from handoff_mq.state.faults import Fault, Mismatch

_CLIENTS = frozenset(
    {"aiohttp", "httpcore", "httpcore2", "httpx", "httpx2", "requests", "urllib", "urllib3"}
    | {"anthropic", "botocore", "google", "litellm", "openai", "tenacity"}
)
_UNLIMITED_ROOM = 1 << 30
"""More than any state may take, so that a client's error is never cut for its size."""
_ADVICE = "store str(error), or give its class an encode and decode pair with mq.register_type"


def split(error: BaseException) -> Sequence[Any]:
    """The parts to store for an exception. Raises `Fault` unless they make the same error again."""
    cls, writer = type(error), ExceptionWriter()
    writer.find_secrets(error)
    name = name_of(cls)
    # The usual message only shows the arguments, whose size the encoder has yet to bound.
    is_usual = cls.__str__ in (BaseException.__str__, KeyError.__str__)
    message = "" if is_usual else writer.redact(message_of(error))
    try:
        if _is_client_error(cls):
            parts: Sequence[Any] = (name, _record(error))
        else:
            parts = (name, *_contents(error, message, writer))
        copy = join(*parts)
    except Fault:
        raise
    except Exception as problem:  # An extension's class may refuse to be made in any way.
        raise Fault(f"{cls.__name__} cannot be made again; {_ADVICE}") from problem
    # A client's message may need a live part. A subclass then stands in, and gives that message.
    is_same_class = type(copy) is cls or stands_in_for(type(copy), cls)
    if not is_same_class or not (is_usual or message_of(copy) == message):
        raise Fault(f"{cls.__name__} would come back with another class or message; {_ADVICE}")
    return parts


def join(name: str, *parts: Any) -> BaseException:
    cls = find_class(name, BaseException)
    if cls is None:
        shown = name.rpartition("|")[2].replace(":", ".")[:200]
        raise Mismatch(f"the exception class {shown} is not loaded here; import its module")
    try:
        match parts:
            case (bytes(record),):
                return exceptions.restore_record(record, 0)
            case (list(arguments), dict(attributes), dict(more)):
                return _from_contents(cls, arguments, attributes, more)
    except (AttributeError, SerializationError) as error:
        raise ValueError("not the parts of an exception") from error
    raise TypeError("wrong arguments")


def _is_client_error(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _CLIENTS


def _contents(error: Any, message: str, writer: ExceptionWriter) -> Sequence[Any]:
    """The arguments, the attributes, and a map of whatever else this exception has."""
    arguments = vars(BaseException)["args"].__get__(error)  # A subclass may hide `args`.
    # Sorting and dropping the note give an error that a step raised again its original bytes.
    held = dict(sorted((dict(slot_values(error)) | vars(error)).items()))
    _drop_replay_note(held)
    attributes = {n: writer.redact(v) for n, v in held.items() if not http_parts.kind_of(v)}
    more: dict[str, Any] = {}
    if http := {n: http_parts.split(v) for n, v in held.items() if n not in attributes}:
        more["http"] = http
    if error.__cause__ is not None:
        more["cause"] = error.__cause__
    if isinstance(error, BaseExceptionGroup):
        more["title"], more["members"] = error.message, list(error.exceptions)
        if arguments == (more["title"], more["members"]):
            arguments = ()
    for (kind, at), value in validation_values(error, message):
        more.setdefault("validation", {}).setdefault(kind, {})[at] = value
    texts = (str(a) if type(a) is Shown else a for a in arguments)
    return [writer.redact(argument) for argument in texts], attributes, more


def _drop_replay_note(attributes: dict[str, Any]) -> None:
    notes = attributes.get("__notes__")
    if type(notes) is list and exceptions.RAISED_AGAIN in notes:
        attributes["__notes__"] = [note for note in notes if note != exceptions.RAISED_AGAIN]
        if not attributes["__notes__"]:
            del attributes["__notes__"]


def _from_contents(
    cls: type, arguments: list[Any], attributes: dict[str, Any], more: dict[str, Any]
) -> BaseException:
    values: exceptions.Values = defaultdict(dict, more.get("validation", {}))
    values["argument"] = dict(enumerate(arguments))
    http = {name: http_parts.join(parts) for name, parts in more.get("http", {}).items()}
    values["attribute"] = attributes | http
    if "cause" in more:
        values["cause"] = {0: more["cause"]}
    if STAND_IN in attributes:
        cls = exceptions.with_stored_message(cls)
    members, hides_input = more.get("members", []), not values["input"]
    error: BaseException = exceptions.allocate(cls, values, more.get("title"), members, hides_input)
    if members and arguments:
        BaseException.__init__(error, *arguments)
    exceptions.fill(error, values)
    if "__notes__" in attributes:
        vars(error)["__notes__"] = attributes["__notes__"]
    return error


class _ClientErrorWriter(ExceptionWriter):
    """Writes the same record for an error and for the copy that is made from that record."""

    lost_by_others: str | None = None
    """An attribute that was left out of a held error whose class is not a client's."""

    def write(self, error: BaseException, room: int) -> bytes:
        """Writes the record without the list of lost attributes, and without our own notes.

        A restored copy never had the live attributes, so its record could not list them as lost.
        """
        record = cbor2.loads(super().write(error, room))
        for kind, key in record["lost"]:
            if kind == "attribute" and not _is_client_error(type(error)):
                self.lost_by_others = f"{type(error).__name__}.{key}"
        record["lost"] = [[kind, key] for kind, key in record["lost"] if kind != "attribute"]
        record["values"] = [value for value in record["values"] if not _is_our_note(*value)]
        return cbor2.dumps(record)


def _is_our_note(kind: str, _key: Any, data: bytes | None) -> bool:
    """Whether a value is a note that was added when the error was made from a record."""
    notes = (exceptions.RAISED_AGAIN.encode(), exceptions.NOT_RESTORED.encode())
    return kind == "note" and data is not None and any(note in data for note in notes)


def _record(error: BaseException) -> bytes:
    """The record of a client's error, which is the same as the record of its restored copy.

    Restoring an error can move its message into its arguments. So this returns the record of a
    copy, which a further copy does not change.
    """
    writer = _ClientErrorWriter()
    record = writer.write(error, _UNLIMITED_ROOM)
    if writer.lost_by_others:
        raise Fault(f"it holds {writer.lost_by_others}, which cannot be stored; {_ADVICE}")
    return _ClientErrorWriter().write(exceptions.restore_record(record, 0), _UNLIMITED_ROOM)
