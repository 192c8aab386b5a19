"""Reads annotations: evaluates them, removes their wrappers, and lists the classes they name."""

import inspect
import logging
import sys
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

import typing_extensions

log = logging.getLogger("handoff_mq")

_QUALIFIERS = frozenset(
    {typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly}
)


def resolve(annotation: Any, module: str, local: dict[str, Any] | None = None) -> Any:
    """Evaluates one annotation. It becomes `Any` if it names something absent at run time."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    names = vars(sys.modules[module]) if module in sys.modules else {}
    try:
        return typing.get_type_hints(holder, names, local, include_extras=True)["it"]
    except (NameError, AttributeError, TypeError) as error:
        log.debug("an annotation in %s cannot be checked: %s", module, error)
        return Any


def class_hints(cls: type) -> dict[str, Any]:
    return {
        name: resolve(annotation, base.__module__, {base.__name__: base, **_nested(base)})
        for base in reversed(cls.__mro__)
        for name, annotation in typing_extensions.get_annotations(base).items()
    }


def _nested(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if isinstance(value, type)}


def return_hint(fn: Callable[..., Any]) -> Any:
    fn = getattr(fn, "func", fn)  # This unwraps a `functools.partial`.
    if isinstance(fn, type):
        return fn
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    annotation = getattr(fn, "__annotations__", {}).get("return", Any)
    return resolve(annotation, getattr(fn, "__module__", ""))


def is_alias(hint: Any) -> bool:
    return type(hint).__name__ == "TypeAliasType"


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def is_typed_dict(hint: Any) -> bool:
    return typing_extensions.is_typeddict(get_origin(hint) or hint)


def peel(hint: Any) -> Any:
    """Remove one wrapper that says nothing about a value's class. Returns `hint` if it has none."""
    origin = get_origin(hint)
    if hint is None:
        return type(None)
    if origin is Annotated or origin in _QUALIFIERS:
        return get_args(hint)[0]
    if is_alias(alias := origin or hint):
        return resolve(alias.__value__, alias.__module__, {alias.__name__: alias})
    if isinstance(hint, TypeVar):
        return hint.__bound__ or Any
    if isinstance(hint, str | ForwardRef) or hint is object:
        return Any
    return getattr(hint, "__supertype__", hint)


def bare(hint: Any) -> Any:
    """Removes every wrapper that `peel` knows."""
    while (inner := peel(hint)) is not hint:
        hint = inner
    return hint


def classes_in(hint: Any) -> Iterator[type]:
    """Every class that an annotation names, without looking inside the classes."""
    pending, aliases = [hint], set()
    while pending:
        hint = pending.pop()
        origin = get_origin(hint)
        if is_alias(alias := origin or hint):
            pending.extend(get_args(hint))
            if alias in aliases:
                continue
            aliases.add(alias)
        if (inner := peel(hint)) is not hint:
            pending.append(inner)
        elif origin is Literal:
            yield from map(type, get_args(hint))
        else:
            if isinstance(origin or hint, type):
                yield origin or hint
            pending.extend(get_args(hint))
