"""All the types that one application has declared, and the schemas made from them."""

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, GenericAlias, ModuleType, UnionType
from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.state.allowlist import AllowList, Declarations, LoadOrder, OpenList, StepList
from handoff_mq.state.hints import classes_in, return_hint
from handoff_mq.state.packages import Packages
from handoff_mq.state.schema import Schema
from handoff_mq.state.signal_types import SignalType


class Catalog:
    """Makes the schemas of one application's channels and steps, which share its declarations.

    `types` holds classes, annotations, modules and the names of modules.
    """

    def __init__(self, types: Iterable[Any] | ModuleType) -> None:
        given = [types] if isinstance(types, ModuleType | str) else list(types)
        modules = [t for t in given if isinstance(t, ModuleType | str)]
        self.declarations = Declarations(Packages(getattr(m, "__name__", m) for m in modules))
        self.customs = self.declarations.customs
        self._types = tuple(t for t in given if not isinstance(t, ModuleType | str))
        self._declared: list[Any] = []
        self._by_classes: dict[frozenset[type], AllowList] = {}
        self._steps: dict[object, tuple[StepList, Schema]] = {}
        self._loaded = LoadOrder()
        self._recent_signal_type = lru_cache(maxsize=512, typed=True)(self._signal_type)

    def schema(self, hint: Any, version: int = 1, *, partial: bool = False) -> Schema:
        hint = _checked(hint)
        self._declared.append(hint)
        allowed = AllowList(lambda: (hint, *self._types), self.declarations)
        return Schema(hint, allowed, version, partial=partial)

    def _signal_type(self, hint: Any) -> SignalType:
        """Beyond what the type reaches, a signal may hold any class that its reader has loaded."""
        known = AllowList(lambda: (hint, *self._declared, *self._types), self.declarations)
        return SignalType(hint, OpenList(known, may_import_sdks=True))

    def signal_type(self, hint: Any) -> SignalType:
        return self._recent_signal_type(_checked(hint))

    def step_schema(self, fn: Callable[..., Any], arguments: Iterable[Any] = ()) -> Schema:
        """The schema for a step's value, which may hold any class that a fresh process has.

        Call this before the function runs, since it notes which classes are loaded by then. A class
        that the function's annotation or a channel's type reaches keeps its usual name.
        """
        classes = frozenset(classes_in(return_hint(fn)))
        inner = inspect.unwrap(getattr(fn, "func", fn))
        code = getattr(inner, "__code__", None)
        # The code object is no use as a key, since equal bodies in two modules compare equal.
        place = (code.co_filename, code.co_firstlineno) if isinstance(code, CodeType) else None
        if (classes, place) not in self._steps:
            allowed = StepList(self._reaching(classes), self._loaded)
            self._steps[classes, place] = allowed, Schema(Any, allowed)
        allowed, schema = self._steps[classes, place]
        allowed.allow_arguments(value for value in arguments if issubclass(type(value), type))
        return schema

    def _reaching(self, classes: frozenset[type]) -> AllowList:
        if classes not in self._by_classes:
            self._by_classes[classes] = AllowList(
                lambda: (*classes, *self._declared, *self._types), self.declarations
            )
        return self._by_classes[classes]


def _checked(hint: Any) -> Any:
    hint = Any if hint is None else hint
    is_from_typing = type(hint).__module__.startswith("typing")
    if not (isinstance(hint, type | GenericAlias | UnionType) or is_from_typing):
        raise ConfigError(f"a type must be a class or an annotation, not {hint!r:.80}")
    return hint
