"""How a class is named in a state, and how a name leads back to a class that is loaded."""

import ast
import builtins
import sys
import typing
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

STAND_IN = "__handoff_stand_in__"
"""Marks a subclass that was made to stand in for its parent, and has its parent's name."""
_PACKAGE = "handoff_mq"


class NameParts(NamedTuple):
    """The parts of a stored class name. In a bare name, the first two are empty."""

    module: str
    outer: str
    """The classes or functions that the class is nested in, with a trailing dot."""
    bare: str


def qualified(cls: type) -> str:
    """The full name, as in "shop.orders::Order", or "shop.orders:Order.:Line" if it is nested."""
    return f"{cls.__module__}:{cls.__qualname__.removesuffix(cls.__name__)}:{cls.__name__}"


def split(name: str) -> NameParts:
    """Splits a qualified or bare name. Any type arguments stay with the bare part."""
    head, bracket, arguments = name.partition("[")
    module, _, rest = head.partition(":") if ":" in head else ("", "", f":{head}")
    outer, _, bare = rest.partition(":")
    return NameParts(module, outer, bare + bracket + arguments)


def is_secret(cls: type) -> bool:
    """Whether the class or a base is named like pydantic's `SecretStr`. It is never stored."""
    return any(base.__name__.lstrip("_").startswith("Secret") for base in cls.__mro__)


def generic_origin(cls: type) -> type:
    """`Box` for the class that pydantic makes for `Box[int]`; any other class is its own."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def in_module(module: str, qualname: str) -> type | None:
    """Looks a class up in a loaded module. It avoids `getattr`, which may import something."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = namespace(found).get(part)
    return found if issubclass(type(found), type) else own_class(module, qualname)


def own_class(module: str, name: str) -> type | None:
    """Finds a class of handoff_mq by its name, wherever it now lives. None for any other module.

    Stored data outlives a release, and the next one may file its classes elsewhere. If several of
    ours have the name, only the public one is found.
    """
    if module.partition(".")[0] != _PACKAGE:
        return None
    ours = [key for key in sys.modules.copy() if key.partition(".")[0] == _PACKAGE]
    held = {key: namespace(sys.modules.get(key)).get(name) for key in ours}
    classes = {key: cls for key, cls in held.items() if issubclass(type(cls), type)}
    defined = [cls for key, cls in classes.items() if cls.__module__ == key]
    return classes.get(_PACKAGE) or (defined[0] if len(defined) == 1 else None)


def is_importable(cls: type) -> bool:
    """Whether importing its module defines it, as against running some function."""
    origin = generic_origin(cls)
    return in_module(origin.__module__, origin.__qualname__) is origin


def namespace(owner: Any) -> Any:
    """The `__dict__` of an object, read in a way that does not make a lazy module load itself."""
    if issubclass(type(owner), type):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}


def subclasses(root: type) -> Iterator[type]:
    """Yields a class and all below it, depth first and in the order of their definition."""
    pending, seen = [root], set()
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            yield cls
            pending += reversed(type.__subclasses__(cls))


def parametrised(origin: Any, name: str, find: Callable[[str], type | None]) -> type | None:
    """The class called `name`, such as "Box[list[Order]]", which pydantic makes only on demand.

    If its arguments cannot be found, `origin` stands in. Pydantic counts their instances as equal.
    """
    if not getattr(origin, "__pydantic_generic_metadata__", {}).get("parameters"):
        return None
    if loaded := [cls for cls in origin.__subclasses__() if cls.__name__ == name]:
        return loaded[-1]  # type: ignore[no-any-return]
    try:
        arguments = ast.parse(f"_[{name.partition('[')[2][:1000]}", mode="eval").body
        return origin[_evaluate(typing.cast(ast.Subscript, arguments).slice, find)]  # type: ignore[no-any-return]
    except Exception:  # Pydantic has its own errors for arguments that it cannot use.
        return origin  # type: ignore[no-any-return]


_type_variable: Callable[[str], Any] = lru_cache(typing.TypeVar)


def _evaluate(node: ast.expr, find: Callable[[str], type | None]) -> Any:
    match node:
        case ast.UnaryOp(ast.Invert(), ast.Name(name)) | ast.Name("TypeVar" as name):
            return _type_variable(name)
        case ast.Name("NoneType") | ast.Constant(None):
            return None
        case ast.Name(name) | ast.Attribute(attr=name):
            standard = vars(builtins).get(name)
            found = standard if isinstance(standard, type) else find(name)
            return found or getattr(typing, name)
        case ast.Constant(value) if value is ...:
            return ...
        case ast.Subscript(ast.Name("Literal"), choices):
            return typing.Literal[ast.literal_eval(choices)]
        case ast.Subscript(generic, arguments):
            return _evaluate(generic, find)[_evaluate(arguments, find)]
        case ast.Tuple(items):
            return tuple(_evaluate(item, find) for item in items)
        case ast.BinOp(left, ast.BitOr(), right):
            return _evaluate(left, find) | _evaluate(right, find)
    raise ValueError("not a type")


def stands_in_for(cls: type, parent: type) -> bool:
    return STAND_IN in vars(cls) and cls.__base__ is parent


def name_of(cls: type) -> str:
    """A name such as "shop.errors:Declined". A script's class has two modules, joined by "|"."""
    return f"{'|'.join(_modules(cls))}:{cls.__qualname__}"


def dotted(name: str) -> str:
    """Shows what `name_of` gave as it would be imported, such as "shop.errors.Declined"."""
    return name.rpartition("|")[2].replace(":", ".")


def find_class(name: str, root: type = object) -> type | None:
    """Imports nothing. Of several classes that a function made under one name, takes the newest."""
    joined, _, qualname = name.partition(":")
    modules = joined.split("|")
    for module in modules:
        if (found := in_module(module, qualname)) and issubclass(found, root):
            return found
    newest = None
    for cls in subclasses(root):
        if cls.__qualname__ == qualname and STAND_IN not in vars(cls):
            newest = cls if set(modules) & set(_modules(cls)) else newest
    return newest


def _modules(cls: type) -> list[str]:
    """The names of a class's module. A script has two, as another process may import it by name."""
    if cls.__module__ not in ("__main__", "__mp_main__"):
        return [str(cls.__module__)]
    main = namespace(sys.modules.get(cls.__module__))
    if spec := main.get("__spec__"):
        return ["__main__", spec.name]
    return ["__main__", Path(main.get("__file__") or "__main__").stem]
