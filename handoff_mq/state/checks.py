"""Compiles an annotation into a function that checks a value and never changes it."""

import re
import sys
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from itertools import repeat
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin

import typing_extensions

from handoff_mq.state import hints
from handoff_mq.state.class_names import generic_origin
from handoff_mq.state.compare import is_same
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.layouts.layout import Layout
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, check_when_open
from handoff_mq.state.packages import Packages

Check = Callable[[Any], None]

_WIDER: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_NUMBER_FORMATS = ("allow_inf_nan", "max_digits", "decimal_places")


def anything(_value: Any) -> None:
    """The check for `Any`."""


def check_for(hint: Any, packages: Packages) -> Check:
    return _Compiler(packages, enum_values=False).compile(hint)


@lru_cache(maxsize=4096)
def field_checks(layout: Layout, packages: Packages) -> list[tuple[str, tuple[type, ...], Check]]:
    """For each field that needs a check: its name, the classes that always pass, and the check."""
    compiler = _Compiler(packages, enum_values=layout.holds_enum_values)
    checks = {name: compiler.compile(field.hint) for name, field in layout.fields.items()}
    return [(n, _passing_classes(c), c) for n, c in checks.items() if c is not anything]


def _passing_classes(check: Check) -> tuple[type, ...]:
    """The classes whose instances pass a check, so that it need not be called for them."""
    return (object,) if check is anything else getattr(check, "classes", ())


def check_fields(layout: Layout, values: dict[str, Any], packages: Packages) -> None:
    """Raises `Fault` for a field that does not fit its annotation, unless it is at its default.

    `name: str = None` is common, and pydantic does not check defaults either.
    """
    for name, passing, check in field_checks(layout, packages):
        if name in values and not isinstance(values[name], passing):
            try:
                check(values[name])
            except Fault as fault:
                if not (name in layout.defaults and is_same(values[name], layout.defaults[name])):
                    raise fault.at_field(name) from None


class _Compiler:
    """Turns annotations into checks, including annotations that refer to themselves.

    An instance of a class is checked by `isinstance` alone, because decoding checked its fields.
    """

    def __init__(self, packages: Packages, *, enum_values: bool) -> None:
        self._packages = packages
        self._enum_values = enum_values
        self._recursive: dict[Any, Check] = {}

    def compile(self, hint: Any) -> Check:
        origin = get_origin(hint)
        if origin is Annotated:
            return self._annotated(hint)
        if hints.is_alias(origin or hint):
            return self._compile_once(origin or hint, lambda: self.compile(hints.peel(hint)))
        if (inner := hints.peel(hint)) is not hint:
            return self.compile(inner)
        if hints.is_union(hint):
            return self._union(hint)
        if origin in (Literal, typing_extensions.Literal):
            return self._one_of(get_args(hint))
        if hints.is_typed_dict(hint) and self._packages.has(origin or hint):
            return _is_a((dict,))
        if hints.is_typed_dict(hint):
            return self._compile_once(origin or hint, lambda: self._typed_dict(origin or hint))
        cls = origin or hint
        if cls is Any or not isinstance(cls, type) or typing_extensions.is_protocol(cls):
            return anything
        return self._instance(cls, get_args(hint))

    def _compile_once(self, key: Any, build: Callable[[], Check]) -> Check:
        """Stores a forwarding check first, so that a recursive annotation finds itself there."""
        if key not in self._recursive:
            self._recursive[key] = lambda value: self._recursive[key](value)
            self._recursive[key] = build()
        return self._recursive[key]

    def _annotated(self, hint: Any) -> Check:
        inner, *metadata = get_args(hint)
        if any(type(item).__name__ == "SkipValidation" for item in metadata):
            return anything
        check, constraint = self.compile(inner), constraint_check(metadata)
        return _both(check, constraint) if constraint else check

    def _instance(self, cls: type, arguments: tuple[Any, ...]) -> Check:
        if issubclass(cls, Enum) and self._enum_values:
            return _either(cls.__name__, [_is_a((cls,)), self._one_of(tuple(cls))])
        if cls.__module__.startswith("pydantic.") and _is_pydantic_marker(cls):
            return validation_check(cls)
        # An unparametrised instance of a generic model passes as a `Box[int]`.
        is_instance = _is_a(_WIDER.get(cls, (generic_origin(cls),)))
        if not arguments or ((layout := layout_of(cls)) and layout.is_from_first_release):
            return is_instance
        if cls is Lazy:
            inner = self.compile(arguments[0])
            return _both(is_instance, lambda lazy: check_when_open(lazy, inner))
        if cls is re.Pattern:
            source = self.compile(arguments[0])
            return _both(is_instance, lambda pattern: source(pattern.pattern))
        if cls is tuple and arguments[-1] is not ...:
            return _both(is_instance, _positions([self.compile(a) for a in arguments]))
        if issubclass(cls, abc.Mapping):
            key, value = (*arguments, Any)[:2]
            return _both(is_instance, _entries(self.compile(key), self.compile(value)))
        if issubclass(cls, abc.Iterable) and cls.__module__ != "numpy":
            return _both(is_instance, _items(self.compile(arguments[0])))
        return is_instance

    def _union(self, hint: Any) -> Check:
        members = get_args(hint)
        checks = [self.compile(member) for member in members]
        if anything in checks:
            return anything
        if all(hasattr(check, "classes") for check in checks):
            return _is_a(tuple(cls for check in checks for cls in _passing_classes(check)))
        names = (getattr(hints.bare(member), "__name__", "another type") for member in members)
        return _either(" or ".join(dict.fromkeys(names)), checks)

    def _one_of(self, choices: tuple[Any, ...]) -> Check:
        if self._enum_values:
            choices += tuple(choice.value for choice in choices if isinstance(choice, Enum))
        problem = f"expected one of {', '.join(map(repr, choices))[:200]}"

        def check(value: Any) -> None:
            for choice in choices:
                if type(value) is type(choice) and value == choice:
                    return
            raise Mismatch(problem)

        return check

    def _typed_dict(self, cls: Any) -> Check:
        declared = hints.class_hints(cls)
        checks = {name: self.compile(hint) for name, hint in declared.items()}
        required = frozenset(n for n, hint in declared.items() if _is_required(cls, n, hint))
        extra_items = getattr(cls, "__extra_items__", typing_extensions.NoExtraItems)
        if extra_items is not typing_extensions.NoExtraItems:
            extra: Check | None = self.compile(extra_items)
        else:
            is_open = getattr(cls, "__pydantic_config__", {}).get("extra") == "allow"
            extra = anything if is_open else None

        passing = {name: _passing_classes(check) for name, check in checks.items()}

        def check(value: Any) -> None:
            if type(value) is dict and len(value) == len(passing):
                for key, item in value.items():
                    if not isinstance(item, passing.get(key, ())):
                        break
                else:
                    return
            if not isinstance(value, dict):
                raise Mismatch(f"expected {cls.__name__}, found {type(value).__name__}")
            if not value.keys() >= required:
                missing = min(required - value.keys())
                raise Mismatch(f"{cls.__name__} requires this key").at_item(missing)
            for key, item in value.items():
                check_item = checks.get(key, extra)
                if check_item is None:
                    raise Mismatch(f"{cls.__name__} has no such key").at_item(key)
                try:
                    check_item(item)
                except Fault as fault:
                    raise fault.at_item(key) from None

        return check


def _is_required(cls: Any, name: str, hint: Any) -> bool:
    """Whether a `TypedDict` requires a key.

    The annotation is read first, because `__required_keys__` cannot see the qualifiers in
    annotations that were written as strings.
    """
    while get_origin(hint) not in (Required, NotRequired):
        if get_origin(hint) not in (Annotated, typing_extensions.ReadOnly):
            return name in cls.__required_keys__
        hint = get_args(hint)[0]
    return get_origin(hint) is Required


def _is_pydantic_marker(cls: type) -> bool:
    """Classes such as `EmailStr` and `AwareDatetime` describe a value without being its class."""
    return cls.__bases__ == (object,) and cls.__init__ is object.__init__  # type: ignore[misc]


def _is_a(classes: tuple[type, ...]) -> Check:
    expected = " or ".join(cls.__name__ for cls in classes[: 1 if classes[0] in _WIDER else None])

    def check(value: Any) -> None:
        if not isinstance(value, classes) and not _is_numpy_number(value, classes):
            raise Mismatch(f"expected {expected}, found {type(value).__name__}")

    vars(check)["classes"] = classes
    return check


def _is_numpy_number(value: Any, classes: tuple[type, ...]) -> bool:
    """Whether it is a NumPy number, such as a `float32` score, that counts as one of `classes`."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic) or value.dtype.kind not in "biufc":
        return False
    return isinstance(value.item(), classes)


def _both(first: Check, second: Check) -> Check:
    if second is anything:
        return first

    def check(value: Any) -> None:
        first(value)
        second(value)

    return check


def _either(expected: str, checks: list[Check]) -> Check:
    """A check that passes whatever one of `checks` passes.

    If none does, it raises the fault of the member that got furthest into the value, since that is
    most likely the member that was meant.
    """

    def check(value: Any) -> None:
        faults = []
        for member in checks:
            try:
                return member(value)
            except Fault as fault:
                faults.append(fault)
        best = max(faults, key=lambda f: (len(f.steps), not f.problem.startswith("expected")))
        if best.steps or not best.problem.startswith("expected"):
            raise best
        raise Mismatch(f"expected {expected[:200]}, found {type(value).__name__}")

    return check


def _items(check_item: Check) -> Check:
    passing = _passing_classes(check_item)

    def check(items: Any) -> None:
        if isinstance(items, range):
            items = items[:1]
        if passing and all(map(isinstance, items, repeat(passing))):
            return
        for index, item in enumerate(items):
            try:
                check_item(item)
            except Fault as fault:
                raise fault.at_item(index) from None

    return anything if check_item is anything else check


def _positions(checks: list[Check]) -> Check:
    def check(items: Any) -> None:
        if len(items) != len(checks):
            raise Mismatch(f"expected {len(checks)} items, found {len(items)}")
        for index, (check_item, item) in enumerate(zip(checks, items, strict=True)):
            try:
                check_item(item)
            except Fault as fault:
                raise fault.at_item(index) from None

    return check


def _entries(check_key: Check, check_value: Check) -> Check:
    def check(mapping: Any) -> None:
        for key, value in mapping.items():
            try:
                check_key(key)
                check_value(value)
            except Fault as fault:
                raise fault.at_item(key) from None

    return check


def constraint_check(metadata: Iterable[Any]) -> Check | None:
    """The check for the constraints in an `Annotated`, or None if it has none.

    A constraint, such as `Field(ge=0)`, is checked without any validator that transforms.
    Some classes get their own validator, as they do in a model. Only those allow for rounding,
    for a float as the bound of a `Decimal`, or for a naive time as that of an aware one.
    """
    if not (found := list(limits_in(metadata))):
        return None
    from pydantic import Field

    names = {name for one in found if type(one) is dict for name in one}
    own: dict[type, Any] = {c: c for c in (float, Decimal, datetime, *[str] * ("pattern" in names))}

    @cache  # made at first use, since a float's validator refuses a bound such as a date
    def check_as(cls: Any) -> Check:
        left_out = () if cls in (float, Decimal) else _NUMBER_FORMATS
        limits = [
            Field(**{n: one[n] for n in one if n not in left_out}) if type(one) is dict else one
            for one in found
        ]
        may_be_infinite = cls is Decimal and names.isdisjoint(_NUMBER_FORMATS)
        infinity = [Field(allow_inf_nan=True)] * may_be_infinite
        return validation_check(Annotated[(cls, *infinity, *limits)], skip_none=True)

    return lambda value: check_as(own.get(type(value), Any))(value)


def validation_check(hint: Any, *, skip_none: bool = False) -> Check:
    """A check that lets pydantic validate a value, and discards the converted result."""
    from pydantic import TypeAdapter, ValidationError

    validate = TypeAdapter(hint).validator.validate_python

    def check(value: Any) -> None:
        if value is None and skip_none:
            return
        try:
            validate(value)
        except ValidationError as error:
            raise Mismatch(error.errors()[0]["msg"]) from None
        except TypeError:
            raise Mismatch(f"its constraint does not apply to {type(value).__name__}") from None

    return check


def is_pydantic_note(item: object) -> bool:
    """Whether an argument of `Annotated` is one of pydantic's constraints or validators."""
    return type(item).__module__.partition(".")[0] in ("pydantic", "annotated_types")


def limits_in(metadata: Iterable[Any]) -> Iterator[Any]:
    """Each constraint in an `Annotated`: a predicate, or a dict of `Field`'s arguments."""
    for item in metadata:
        if not is_pydantic_note(item):
            continue
        # Pydantic matches a pattern before it changes the case, so the result need not match.
        recases = getattr(item, "to_upper", None) or getattr(item, "to_lower", None)
        if type(item).__name__ == "FieldInfo":
            yield from limits_in(item.metadata)
        elif type(item).__name__ in ("Predicate", "Not"):
            yield item
        elif found := {
            name: getattr(item, name)
            for name in _LIMITS + _NUMBER_FORMATS
            if getattr(item, name, None) is not None and not (name == "pattern" and recases)
        }:
            yield found
