"""The type that a wait expects, and how a signal from code or from an operator is read as it."""

import json
import math
import operator
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, reduce
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from handoff_mq.errors import SerializationError, TooLarge
from handoff_mq.records.names import printable
from handoff_mq.records.status import Reason, Refused, TooNew
from handoff_mq.state import hints
from handoff_mq.state.allowlist import AllowList
from handoff_mq.state.checks import is_pydantic_note, limits_in
from handoff_mq.state.class_names import in_module, name_of
from handoff_mq.state.decoder import parse
from handoff_mq.state.faults import Fault
from handoff_mq.state.migration import Rebuilder
from handoff_mq.state.schema import Schema

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_ANY_SIZE = 2**31
_UNION, _LITERAL, _LIMITED, _ELLIPSIS = "union", "literal", "limited", "..."
_BOUNDS = (bool, int, float, str, Decimal, date, datetime, time, timedelta)

Upgrade = Callable[[Any, Any], Any]
"""Takes an annotation, and JSON data that older code would have read as that."""


class SignalType:
    """Holds a signal to the same contract as a state."""

    def __init__(self, hint: Any, allowed: AllowList) -> None:
        self.schema = Schema(hint, allowed)
        self.name = "" if hint is Any else hint.__name__ if isinstance(hint, type) else str(hint)
        self._allowed = allowed

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any] | None":
        """Pydantic's adapter, or None for a class that only we can store, such as attrs'."""
        from pydantic import PydanticUserError, TypeAdapter  # it is slow to import

        try:
            adapter = TypeAdapter(self.schema.hint)
            adapter.json_schema()
        except PydanticUserError:
            return None
        return adapter

    @cached_property
    def json_schema(self) -> str:
        """The type as JSON Schema, for the command and the console, which lack its classes."""
        return json.dumps(self._adapter.json_schema()) if self.name and self._adapter else ""

    @cached_property
    def path(self) -> Any:
        """The type as plain data, from which `find_type` makes it again."""
        return _path_of(self.schema.hint) if self.name else ""

    def read(self, data: bytes, *, is_json: bool, upgrade: Upgrade | None = None) -> Any:
        """Raises `Refused` if the value is neither of the type, nor the JSON form of one."""
        try:
            old = upgrade and (json.loads(data) if is_json else tree_of(data))
            if upgrade and is_json_shaped(old):
                from pydantic_core import to_jsonable_python

                # A migration may add a value of any standard type.
                if (new := upgrade(self.schema.hint, deepcopy(old))) != old:
                    return self._from_json(json.dumps(new, default=to_jsonable_python).encode())
            return self._from_json(data) if is_json else self._from_code(data)
        except TooNew:
            raise
        except Refused as refusal:
            problem = refusal.detail
        except Fault as fault:
            problem = f"{fault.path}: {fault.problem}"
        except (SerializationError, TooLarge) as error:
            problem = str(error)
        raise Refused(Reason.SCHEMA_MISMATCH, problem.replace("state", "value", 1))

    def _from_code(self, data: bytes) -> Any:
        try:
            value = self.schema.decode(data, self.schema.version)
        except Refused:
            if not is_json_shaped(value := tree_of(data)):
                raise
        else:
            # A class's validators ran when the instance was made. Nobody has run the wait's own.
            if _has_notes(self.schema.hint, set()) and (adapter := self._adapter):
                return self._checked(_validated(lambda: adapter.validate_python(value)))
            return value
        # The schema is stricter than pydantic, which would take "no" for False.
        if problem := violation(self.json_schema, value):
            raise Refused(Reason.SCHEMA_MISMATCH, problem)
        return self._from_json(json.dumps(value).encode())

    def _from_json(self, data: bytes) -> Any:
        if (adapter := self._adapter) is None:
            rebuilder = Rebuilder(self._allowed, Counter())
            return self._checked(rebuilder.rebuild(json.loads(data), self.schema.hint))
        return self._checked(_validated(lambda: _read_json(adapter, data)))

    def _checked(self, value: Any) -> Any:
        return self.schema.decode(self.schema.encode(value, _ANY_SIZE).data, self.schema.version)


def _read_json(adapter: "TypeAdapter[Any]", data: bytes) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_json(data)
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid" or error.errors()[0]["loc"]:
            raise
    # Pydantic's parser refuses half an emoji, which JSON allows.
    return adapter.validate_python(json.loads(data), strict=False)


def _validated(validate: Callable[[], Any]) -> Any:
    """Whatever a validator raises refuses the value, so that no answer can fail the handler."""
    from pydantic import ValidationError

    try:
        return validate()
    except ValidationError as error:
        first = error.errors()[0]
        problem, path = first["msg"], ".".join(["state", *map(str, first["loc"])])
    except Exception as error:
        problem, path = f"its validator raised {error!r}", "state"
    raise SerializationError(problem, path)


def _has_notes(hint: Any, seen: set[int]) -> bool:
    """Whether an annotation has constraints or validators that no instance has been through."""
    origin = get_origin(hint) or hint
    if origin is Annotated and any(map(is_pydantic_note, get_args(hint)[1:])):
        return True
    inside = [*get_args(hint)]
    if (hints.is_typed_dict(hint) or hints.is_alias(origin)) and id(origin) not in seen:
        seen.add(id(origin))
        inside += (
            [hints.peel(hint)] if hints.is_alias(origin) else hints.class_hints(origin).values()
        )
    return any(_has_notes(one, seen) for one in inside)


def _path_of(hint: Any) -> Any:
    """Describes a type without its functions, so the result may be wider but never narrower."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None:
        return name_of(hint) if isinstance(hint, type) else _ELLIPSIS if hint is ... else ""
    if origin is Annotated:
        return _path_of_annotated(*arguments)
    if origin is Literal:
        return [_LITERAL, *map(_path_of_choice, arguments)]
    head = _UNION if origin in (Union, UnionType) else _path_of(origin)
    return [head, *map(_path_of, arguments)]


def _path_of_annotated(inner: Any, *notes: Any) -> Any:
    from pydantic_core import to_jsonable_python

    if any(hasattr(note, "__get_pydantic_core_schema__") for note in notes):
        return ""  # it may convert a value of another type
    found = [pair for one in limits_in(notes) if isinstance(one, dict) for pair in one.items()]
    limits = [
        [name, name_of(type(bound)), to_jsonable_python(bound)]
        for name, bound in found
        if type(bound) in _BOUNDS and bound not in (math.inf, -math.inf)
    ]
    return [_LIMITED, _path_of(inner), *limits] if limits else _path_of(inner)


def _find_limited(inner: Any, *limits: Any) -> Any:
    from pydantic import Field, TypeAdapter

    fields = [
        Field(**{name: TypeAdapter(cls).validate_python(bound)})
        for name, path, bound in limits
        if (cls := find_type(path)) in _BOUNDS
    ]
    hint = find_type(inner)
    return Annotated[(hint, *fields)] if hint and fields else hint


def _path_of_choice(choice: Any) -> list[Any]:
    if isinstance(choice, Enum):
        return [choice.name, name_of(type(choice))]
    return [choice] if type(choice) in (str, int, bool, bytes, NoneType) else ["", ""]


def _find_choice(value: Any, enum: str | None = None) -> Any:
    """Raises `KeyError` for a member that this process lacks."""
    return value if enum is None else getattr(find_type(enum), "__members__", {})[value]


def find_type(path: Any) -> Any:
    """Makes a type from its path, or None if one of its classes is not loaded. Imports nothing."""
    if path == name_of(NoneType):
        return NoneType
    if path == _ELLIPSIS:
        return ...
    if isinstance(path, str):
        modules, _, qualname = path.partition(":")
        return next(filter(None, (in_module(one, qualname) for one in modules.split("|"))), None)
    head, *rest = path
    if head == _LIMITED:
        return _find_limited(*rest)
    if head == _LITERAL:
        try:
            return Literal[tuple(_find_choice(*choice) for choice in rest)]
        except KeyError:
            return None
    if not (arguments := tuple(map(find_type, rest))) or None in arguments:
        return None
    if head == _UNION:
        return reduce(operator.or_, arguments)
    return (origin := find_type(head)) and origin[arguments]


def tree_of(data: bytes) -> Any:
    """As `parse`, but text with half an emoji is text like any other."""

    def restored(node: Any) -> Any:
        match node:
            case dict():
                return {key: restored(item) for key, item in node.items()}
            case list():
                return list(map(restored, node))
            case ("str", bytes(text)):
                return text.decode(errors="surrogatepass")
        return node

    return restored(parse(data))


def is_json_shaped(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_json_shaped(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_json_shaped, value))
    return (
        math.isfinite(value) if type(value) is float else type(value) in (str, int, bool, NoneType)
    )


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Makes a class's schema refuse unknown fields, since a signal with a typo cannot be redone."""
    is_class = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | schema if is_class else schema


def violation(json_schema: str, value: Any) -> str | None:
    """Why a JSON value does not fit. A type that has no schema takes any."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    schema = json.loads(json_schema or "{}", object_hook=_closed)
    # An empty registry, or a `$ref` to a URL would be fetched.
    error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
    return error and printable(f"{error.json_path.replace('$', 'value', 1)}: {error.message}", 400)
