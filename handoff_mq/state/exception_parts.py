"""Takes an exception apart, and makes it again from its parts without running its constructor.

An exception that a state holds is carried whole or refused, by `split` and `join`. Its parts are
ordinary values of the state, so the state's size limit, allowed classes and registered encoders
apply to them. `exceptions.py` keeps the same parts in the record of an error that a step raised.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from handoff_mq.state import http_parts
from handoff_mq.state.class_names import STAND_IN, dotted, find_class, name_of, stands_in_for
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.http_parts import redact, secrets_of

RAISED_AGAIN = "This error was raised again from a step's record; the step did not run again."
ADVICE = "store str(error), or give its class an encode and decode pair with mq.register_type"
_CLIENTS = frozenset(
    {"aiohttp", "httpcore", "httpcore2", "httpx", "httpx2", "requests", "urllib", "urllib3"}
    | {"anthropic", "botocore", "google", "litellm", "openai", "tenacity"}
)

Parts = defaultdict[str, dict[Any, Any]]
"""An exception's values by kind and key, as in `parts["attribute"]["status_code"]`."""


class Shown(str):
    """Text that takes the place of an exception's argument which could not be stored.

    Its `repr` has no quotes, so the restored error's message reads as the original did.
    """

    __slots__ = ()
    __repr__ = str.__str__


def is_client_error(cls: type) -> bool:
    """Whether an HTTP client, a model SDK or tenacity raises it. It may then hold live objects."""
    return issubclass(cls, BaseException) and cls.__module__.partition(".")[0] in _CLIENTS


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"  # A traceback says the same.


def public_message(error: BaseException) -> str:
    return str(redact(message_of(error), secrets_of(error)))


def walk_group(error: BaseException) -> Iterator[BaseException]:
    """An error and, if it is a group, all that lies inside it, depth first and in order."""
    pending = [error]
    while pending:
        yield (error := pending.pop())
        if isinstance(error, BaseExceptionGroup):
            pending += reversed(error.exceptions)


def parts_of(error: Any, message: str) -> Iterator[tuple[str, Any, Any]]:
    """The kind, key and value of all that an error holds, apart from the members of a group."""
    for name, slot in _slots_of(type(error)).items():
        with suppress(AttributeError):  # The slot is empty.
            # An empty built-in field reads as None, and setting it so would change the message.
            value = slot.__get__(error)
            if value is not None or slot.__objclass__.__module__ != "builtins":
                yield "attribute", name, value
    if error.__cause__ is not None:
        yield "cause", 0, error.__cause__
    arguments = vars(BaseException)["args"].__get__(error)  # A subclass may hide `args`.
    yield from (("argument", at, value) for at, value in enumerate(arguments))
    for name, value in list(vars(error).items()):
        if name == "__notes__" and type(value) is list:
            # Without our note, an error that a step raised again has the bytes of the first.
            yield from (("note", at, note) for at, note in enumerate(value) if note != RAISED_AGAIN)
        else:
            yield "attribute", name, value
    if _is_validation_error(type(error)):
        yield "title", 0, error.title
        for at, detail in enumerate(error.errors()):
            yield "detail", at, [detail["type"], detail["loc"], detail["msg"], "url" in detail]
            if "ctx" in detail:
                yield "context", at, detail["ctx"]
            if "input_value=" in message:  # A model can ask to keep its input out of errors.
                yield "input", at, detail["input"]


def make(cls: Any, parts: Parts, title: Any, members: list[Any], hides_input: bool) -> Any:
    """Makes an error from what `parts_of` gave, and from a group's `title` and `members`.

    It avoids the class's own `__new__` and `__init__`, which may want any arguments, and its
    `__setattr__`, which a frozen class forbids.
    """
    arguments = tuple(parts["argument"].values())
    if issubclass(cls, BaseExceptionGroup):
        error = BaseExceptionGroup.__new__(cls, title, members)
    elif _is_validation_error(cls):
        error = _validation_error(cls, parts, hides_input)
    else:
        base = cls
        while type(vars(base).get("__new__")) is not BuiltinFunctionType:
            base = base.__base__
        error = base.__new__(cls, *(() if base.__module__ == "builtins" else arguments))
    if arguments or not members:
        BaseException.__init__(error, *arguments)
    slots = _slots_of(cls)
    for name, value in parts["attribute"].items():
        if name in slots:
            with suppress(AttributeError):  # It is read-only, and `__new__` has set it.
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value
    for cause in parts["cause"].values():
        vars(BaseException)["__cause__"].__set__(error, cause)
    return error


@lru_cache(maxsize=256)
def with_stored_message(cls: Any) -> Any:
    """A subclass of the same name, for an error whose `__str__` needs what was not stored."""

    def stored_message(error: BaseException) -> str:
        return str(vars(error)[STAND_IN]) if STAND_IN in vars(error) else str(cls.__str__(error))

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), {**names, "__str__": stored_message, STAND_IN: True})


def split(error: BaseException) -> Sequence[Any]:
    """What a state stores for an exception. Raises `Fault` unless that makes the same error."""
    cls = type(error)
    # The usual message only shows the arguments, whose size the encoder has yet to bound.
    is_usual = cls.__str__ in (BaseException.__str__, KeyError.__str__)
    try:
        message = "" if is_usual else public_message(error)
        copy = join(*(stored := (name_of(cls), *_contents(error, message))))
    except Fault:
        raise
    except Exception as problem:  # An extension's class may refuse to be made in any way.
        raise Fault(f"{cls.__name__} cannot be made again; {ADVICE}") from problem
    is_same_class = type(copy) is cls or stands_in_for(type(copy), cls)
    if not is_same_class or not (is_usual or message_of(copy) == message):
        raise Fault(f"{cls.__name__} would come back with another class or message; {ADVICE}")
    return stored


def _contents(error: BaseException, message: str) -> Sequence[Any]:
    """The arguments, the attributes, and a map of whatever else this exception has."""
    parts: Parts = defaultdict(dict)
    secrets = secrets_of(error)
    for kind, key, value in parts_of(error, message):
        parts[kind][key] = redact(str(value) if type(value) is Shown else value, secrets)
    arguments, held = list(parts.pop("argument", {}).values()), parts.pop("attribute", {})
    if notes := parts.pop("note", None):
        held["__notes__"] = list(notes.values())
    attributes = dict(sorted(held.items()))  # A restored error has them in another order.
    more: dict[str, Any] = {}
    for name in [name for name in attributes if http_parts.kind_of(attributes[name])]:
        more.setdefault("http", {})[name] = http_parts.split(attributes.pop(name))
    if cause := parts.pop("cause", None):
        more["cause"] = cause[0]
    if isinstance(error, BaseExceptionGroup):
        more["title"], more["members"] = error.message, list(error.exceptions)
        arguments = [] if arguments == [more["title"], more["members"]] else arguments
    return arguments, attributes, more | ({"validation": dict(parts)} if parts else {})


def join(name: str, arguments: Any, attributes: Any, more: Any) -> Any:
    cls = require_class(name)
    if (type(arguments), type(attributes), type(more)) != (list, dict, dict):
        raise TypeError("wrong arguments")
    try:
        parts: Parts = defaultdict(dict, more.get("validation", {}))
        http = {name: http_parts.join(one) for name, one in more.get("http", {}).items()}
        parts["argument"], parts["attribute"] = dict(enumerate(arguments)), attributes | http
        parts["cause"] = {0: more["cause"]} if "cause" in more else {}
        cls = with_stored_message(cls) if STAND_IN in attributes else cls
        return make(cls, parts, more.get("title"), more.get("members", []), not parts["input"])
    except AttributeError as error:
        raise ValueError("not the parts of an exception") from error


def require_class(name: str) -> type:
    if cls := find_class(name, BaseException):
        return cls
    shown = dotted(name)[:200]
    raise Mismatch(f"the exception class {shown} is not loaded here; import its module")


def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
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


def _is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and issubclass(cls, core.ValidationError)


def _validation_error(cls: Any, parts: Parts, hide_input: bool) -> Any:
    """Pydantic's error keeps its details in Rust, so only its own factory can make one."""
    from pydantic_core import PydanticCustomError, ValidationError  # `cls` comes from it.

    build = vars(ValidationError)["from_exception_data"].__get__(None, cls)
    lines, modes = [], ["python", "json"]  # Some messages are worded differently for JSON input.
    for at, (kind, location, message, is_built_in) in parts["detail"].items():
        line = {"type": kind, "loc": location, "input": parts["input"].get(at)}
        if at in parts["context"]:
            line["ctx"] = parts["context"][at]
        fitting: list[str] = []
        with suppress(KeyError, TypeError):  # This pydantic lacks the kind, or wants more context.
            fitting = [m for m in modes if build("", [line], m).errors()[0]["msg"] == message]
        if is_built_in and fitting:
            modes = fitting
        else:
            line["type"] = PydanticCustomError(kind, message, line.get("ctx"))
        lines.append(line)
    return build(parts["title"][0], lines, modes[0], hide_input)
