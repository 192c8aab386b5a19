"""Tests whether two states are the same in type as well as in value, as the read-back requires."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import chain
from typing import Any

from handoff_mq.state.allowlist import Custom, registered_base
from handoff_mq.state.class_names import generic_origin, stands_in_for
from handoff_mq.state.exception_parts import is_client_error, public_message
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import form_of
from handoff_mq.state.layouts.layout import Layout
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, opened, sealed_bytes

_BY_VALUE = frozenset({type(None), bool, int, str, bytes})
_are_simple = frozenset({type(None), int, str, bytes}).issuperset
"""No value of one of these equals a value of another, so `==` tells their types apart too."""


def is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) in _BY_VALUE:
        return bool(a == b)
    if type(a) in (list, dict) and not (a and b):
        return not a and not b
    try:
        Comparison({}).require_same(a, b)
    except Fault:
        return False
    return True


class Comparison:
    """Compares a value with its copy more strictly than `==` does.

    Types, the order of keys and the sign of zero must all match, and NaN matches NaN.
    """

    def __init__(self, customs: Mapping[type, Custom]) -> None:
        self._customs = customs

    def require_same(self, a: Any, b: Any) -> None:
        """Raises `Fault` at the first difference."""
        cls = type(a)
        if type(b) is not cls and not stands_in_for(type(b), cls):
            self._require_same_generic(cls, type(b))
        if cls in _BY_VALUE:
            _require(a == b)
        elif cls is dict:
            self._mappings(a, b)
        elif cls is list or cls is tuple:
            self._sequences(a, b)
        elif cls is float:
            same_sign = math.copysign(1, a) == math.copysign(1, b)
            _require((a == b and same_sign) or (math.isnan(a) and math.isnan(b)))
        elif custom := self._customs.get(cls):
            self._customised(custom, a, b)
        elif (layout := layout_of(cls)) and layout.is_from_first_release:
            self._instances(layout, a, b)
        elif isinstance(a, Enum):
            _require(a == b)
        elif cls is set or cls is frozenset:
            self._sets(a, b)
        elif cls is Lazy:
            self._lazies(a, b)
        elif form := form_of(cls):
            if form.name == "exception" and is_client_error(cls):  # It loses its live parts.
                _require(public_message(a) == public_message(b))
            else:
                self._sequences(form.split(a), form.split(b))
        elif base := registered_base(cls, self._customs):
            self._customised(self._customs[base], a, b)
        elif layout:
            self._instances(layout, a, b)
        else:
            _require(a is b)

    def _require_same_generic(self, cls: type, other: type) -> None:
        """Pydantic may make `Box[T]` more than once, and two such classes differ in nothing."""
        if (generic_origin(cls), cls.__name__) == (generic_origin(other), other.__name__):
            return
        problem = f"{cls.__name__} reads back as {other.__name__}"
        if (base := registered_base(cls, self._customs)) and base is not cls:
            problem += (
                f"; it is a subclass of the registered {base.__name__}, so register the subclass "
                "too, or have that decoder return it"
            )
        raise Fault(problem)

    def _sequences(self, a: Sequence[Any], b: Sequence[Any]) -> None:
        _require(len(a) == len(b))
        for index, item in enumerate(a):
            try:
                if type(item) is not str or type(b[index]) is not str or item != b[index]:
                    self.require_same(item, b[index])
            except Fault as fault:
                raise fault.at_item(index) from None

    def _mappings(self, a: dict[Any, Any], b: dict[Any, Any], *, fields: bool = False) -> None:
        if _are_simple(map(type, chain(a, b, a.values(), b.values()))) and a == b and [*a] == [*b]:
            return
        _require(len(a) == len(b))
        for (key, value), (other_key, other) in zip(a.items(), b.items(), strict=True):
            try:
                if type(key) is not str or key != other_key:
                    self.require_same(key, other_key)
                if type(value) is not str or type(other) is not str or value != other:
                    self.require_same(value, other)
            except Fault as fault:
                raise (fault.at_field(key) if fields else fault.at_item(key)) from None

    def _instances(self, layout: Layout, a: Any, b: Any) -> None:
        first, second = layout.take(a), layout.take(b)
        self._mappings(first.values, second.values, fields=True)
        _require(first.unset == second.unset)
        if first.attributes or second.attributes:
            self._mappings(first.attributes or {}, second.attributes or {}, fields=True)

    def _sets(self, a: Any, b: Any) -> None:
        _require(len(a) == len(b))
        equal_in_b = {item: item for item in b}
        unmatched = [item for item in b if item not in a]  # These are NaN, or hashed by identity.
        for item in a:
            if item in equal_in_b:
                self.require_same(item, equal_in_b[item])
            else:
                _require(any(is_same(item, other) for other in unmatched))

    def _lazies(self, a: Lazy[Any], b: Lazy[Any]) -> None:
        if sealed_bytes(a) is None:
            self.require_same(opened(a), opened(b))
        else:
            _require(sealed_bytes(a) == sealed_bytes(b))

    def _customised(self, custom: Custom, a: Any, b: Any) -> None:
        """Compares two values of a registered class by what its `encode` gives, and then by `==`.

        Only the class's own equality can tell that `encode` left something out.
        """
        self.require_same(custom.encode(a), custom.encode(b))
        has_equality = any("__eq__" in vars(base) for base in type(a).__mro__[:-1])
        if has_equality and (a == a) is True:
            _require((a == b) is True)


def _require(same: bool) -> None:
    if not same:
        raise Fault("it does not read back as it was written")
