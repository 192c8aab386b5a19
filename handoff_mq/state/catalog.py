"""All the types that one application has declared, and the schemas made from them."""

from collections.abc import Callable, Iterable
from types import GenericAlias, UnionType
from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.state.allowlist import AllowList, Custom
from handoff_mq.state.hints import classes_in, return_hint
from handoff_mq.state.schema import Schema


class Catalog:
    def __init__(self, types: Iterable[Any]) -> None:
        self.customs: dict[type, Custom] = {}
        self._types = tuple(types)
        self._declared: list[Any] = []
        self._by_classes: dict[frozenset[type], Schema] = {}
        self._by_code: dict[object, Schema] = {}

    def schema(self, hint: Any, version: int = 1) -> Schema:
        hint = Any if hint is None else hint
        if not isinstance(hint, type | GenericAlias | UnionType) and not type(
            hint
        ).__module__.startswith("typing"):
            raise ConfigError(f"a type must be a class or an annotation, not {hint!r:.80}")
        self._declared.append(hint)
        return Schema(hint, AllowList(lambda: (hint, *self._types), self.customs), version)

    def step_schema(self, fn: Callable[..., Any]) -> Schema:
        """A step's value may hold what its function's annotation or any channel's type reaches."""
        code = getattr(fn, "__code__", None)
        if code is None or hasattr(fn, "__wrapped__"):  # one decorator's code wraps many functions
            return self._schema_reaching(fn)
        if code not in self._by_code:
            self._by_code[code] = self._schema_reaching(fn)
        return self._by_code[code]

    def _schema_reaching(self, fn: Callable[..., Any]) -> Schema:
        classes = frozenset(classes_in(return_hint(fn)))
        if classes not in self._by_classes:
            allowed = AllowList(lambda: (*classes, *self._declared, *self._types), self.customs)
            self._by_classes[classes] = Schema(Any, allowed)
        return self._by_classes[classes]
