"""Sums up a value in a few bytes, which are the same in every process and on every Python.

Data counts by value, and so does an object of the application's own, by its attributes. A *live*
object counts by its class: one that can be closed, and a library's that is not data.
"""

import copyreg
import dataclasses
import hashlib
import inspect
import marshal
import sys
import sysconfig
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from email.message import Message
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

from msgspec import Raw
from msgspec.msgpack import Encoder, Ext

from handoff_mq.state.allowlist import Custom, registered_base
from handoff_mq.state.compare import is_same
from handoff_mq.state.exception_parts import message_of
from handoff_mq.state.forms import MAX_DEPTH, form_of
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, opened
from handoff_mq.steps.snapshots import Snapshot

DIGEST_BYTES = 12
FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial, type)

_BLOCK = 8
"""A list longer than this is summed up in blocks of this many items."""
_MOST_KEPT_LISTS, _MOST_KEPT_ITEMS = 4, 4096

_encode = Encoder(order="deterministic").encode
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SCALARS = (NoneType, bool, int, float, str, bytes)
_CLOSERS = ("close", "aclose", "__exit__", "__aexit__")
_OF_COLLECTIONS = ("builtins", "collections", "collections.abc", "array")
_BODIES = ("_content", "body", "json", "data", "_data", "params")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _HoldsALiveObject(Exception):
    """Raised inside a library's object, such as an agent, to make the whole of it count as live."""


@dataclasses.dataclass(eq=False)
class Digester:
    """Digests the values of one attempt's calls."""

    salt: str
    """Goes into each digest, so that nobody can look one up in a table of likely values."""
    home: str
    """The handler's package, which is the application's own even if it is installed."""
    customs: Mapping[type, Custom]
    undoable: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The values of the steps that have an undo, by their ids. Such a value counts even where a
    lambda captures it, since the step gives another if it is undone and made again."""
    callee: str = "step"
    """The kind of call. An object counts as shared only among the calls of one kind."""
    _kept: dict[int, tuple[Snapshot, bytes]] = dataclasses.field(default_factory=dict)
    """The whole blocks of the last few long lists and their sums, by the id of the first item."""

    def digest(self, value: Any, live: list[object] | None = None) -> bytes:
        """Returns no bytes if the value cannot be read. Its live objects are added to `live`."""
        live = [] if live is None else live
        try:
            if type(value) in (list, tuple) and len(value) > _BLOCK:
                tree = _tagged("blocks", self._sums_of_blocks(value[:], live))
            else:
                tree = _Walk(self, live).tree(value, 0)
            return hashlib.sha256(_encode([self.salt, tree])).digest()[:DIGEST_BYTES]
        except Exception:  # an odd argument must not keep its step from running
            return b""

    def _sums_of_blocks(self, items: Sequence[Any], live: list[object]) -> bytes:
        """Reads only the blocks that are new since it last saw this list, such as a history."""

        def sums(start: int, end: int) -> bytes:
            blocks = (items[at : at + _BLOCK] for at in range(start, end, _BLOCK))
            return b"".join(_tagged(_Walk(self, live).tree(block, 0)).data for block in blocks)

        known, summed = self._kept.get(id(items[0]), (Snapshot(), b""))
        if not known.is_start_of(items):
            known, summed = Snapshot(), b""
        start, end = len(known.items), min(len(items) // _BLOCK * _BLOCK, _MOST_KEPT_ITEMS)
        if start < end and (longer := known.plus(items[start:end])):
            start, summed = end, summed + sums(start, end)
            others = [one for one in self._kept.items() if one[0] != id(items[0])]
            self._kept = dict([*others, (id(items[0]), (longer, summed))][-_MOST_KEPT_LISTS:])
        return summed + sums(start, len(items))

    def forget(self) -> None:
        """Lets go of the lists that it has seen, which may hold most of a state."""
        self._kept = {}

    def is_library(self, definition: Any) -> bool:
        """Whether a class or function belongs to an installed package other than the handler's."""
        package = (getattr(definition, "__module__", None) or "").partition(".")[0]
        return package != self.home and _is_installed(package)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Returns the attributes of an object of the application's own, and otherwise None."""
        cls = type(value)
        if self.is_library(cls) and cls.__name__ not in ("SimpleNamespace", "Namespace"):
            return None
        if issubclass(cls, (*_SCALARS, *_CONTAINERS, Enum, BaseException, type)) or _row_key(value):
            return None
        if registered_base(cls, self.customs):
            return None
        if layout := layout_of(cls):
            values, _, others = layout.take(value)
            return values | (others or {})
        if any(hasattr(cls, name) for name in _CLOSERS):
            return None
        held = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
        for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]
            with suppress(AttributeError):
                held[name] = object.__getattribute__(value, name)
        return {n: v for n, v in held.items() if type(getattr(cls, n, 0)) is not cached_property}


def counts(cls: type, name: str, value: Any) -> bool:
    """Whether an attribute is part of its object's value.

    A field at its default is not, so that adding a field changes no digest.
    """
    if layout := layout_of(cls):
        if name in layout.defaults and is_same(layout.defaults[name], value):
            return False
        if not getattr(getattr(cls, "__dataclass_fields__", {}).get(name), "compare", True):
            return False
    return not name.startswith("_") or name.lstrip("_") in made_from(cls)


@lru_cache(maxsize=4096)
def made_from(cls: type) -> dict[str, bool]:
    """Returns the parameters of a class's constructor, each with whether it is required."""
    try:
        parameters = inspect.signature(cls).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in parameters}


def is_immutable(value: Any) -> bool:
    """Whether it compares by value and has a hash, which only data that cannot change should."""
    cls: Any = type(value)
    if cls in _SCALARS or issubclass(cls, Enum):
        return True
    if cls.__eq__ is object.__eq__ or callable(value):
        return False
    if issubclass(cls, tuple | frozenset):
        return all(map(is_immutable, value))
    try:
        hash(value)
    except Exception:
        return False
    return True


def name_of(definition: Any) -> str:
    """Returns the name of a function or class without its module, so that it may be moved."""
    is_named = issubclass(type(definition), FUNCTIONS) and type(definition) is not partial
    name: str = (definition if is_named else type(definition)).__qualname__
    return name.rpartition("<locals>.")[2]


class _Walk:
    """Turns one value into a tree that MessagePack can write."""

    def __init__(self, digester: Digester, live: list[object]) -> None:
        self._digester = digester
        self._live = live
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._in_library = 0

    def tree(self, value: Any, depth: int) -> Any:
        cls = type(value)  # and not `isinstance`, which a lazy proxy answers by running its code
        if value is None or cls is bool or cls is float or cls is bytes:
            return value
        if cls is str or cls is int or cls in _CONTAINERS:
            with suppress(ValueError, TypeError, OverflowError, RecursionError):
                if cls in _CONTAINERS:
                    marshal.dumps(value)  # it fails unless all in it is of Python's own types
                return Raw(_encode(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, _tagged("again")  # for a cycle
            tree = self._walk(value, cls, depth + 1) if depth < MAX_DEPTH else _tagged("deep")
            self._seen[id(value)] = value, tree
        return self._seen[id(value)][1]

    def _walk(self, value: Any, cls: type, depth: int) -> Any:
        if base := registered_base(cls, self._digester.customs):
            encoded = self._digester.customs[base].encode(value)
            return _tagged(base.__name__, self.tree(encoded, depth))
        if issubclass(cls, Enum):
            return _tagged(cls.__name__, str(value.name))
        if issubclass(cls, str):
            return _tagged("text", str.encode(value, errors="surrogatepass"))
        if issubclass(cls, int | float | bytes):
            return _tagged("number", value.hex() if hasattr(value, "hex") else hex(value))
        if issubclass(cls, dict):
            if cls is not dict:
                return self.tree(dict(dict.items(value)), depth)
            if all(type(key) is str for key in value):  # as if it had been written in one go
                with suppress(UnicodeError):
                    return Raw(_encode({k: self.tree(v, depth) for k, v in list(value.items())}))
            pairs = ([self.tree(k, depth), self.tree(v, depth)] for k, v in list(value.items()))
            return _tagged("map", *sorted(map(_encode, pairs)))
        if issubclass(cls, set | frozenset):
            return _tagged("set", *sorted(_encode(self.tree(item, depth)) for item in value))
        if issubclass(cls, list | tuple) and (cls in _CONTAINERS or not hasattr(cls, "_fields")):
            return Raw(_encode([self.tree(item, depth) for item in value]))
        if cls is partial:
            return _tagged("partial", self.tree([value.func, value.args, value.keywords], depth))
        if issubclass(cls, FUNCTIONS):
            return _tagged("function", name_of(value), self.tree(_captured_by(value), depth))
        if issubclass(cls, BaseException):  # all that its record is sure to keep
            return _tagged(cls.__name__, self.tree(message_of(value), depth))
        if cls is Lazy:
            return self.tree(opened(value), depth)
        if (held := self._digester.attributes(value)) is not None:
            return self._object(cls, held, depth)
        if form := form_of(cls):
            with suppress(Exception):  # as for an array of objects
                return _tagged(form.name, self.tree(list(form.split(value)), depth))
        if (data := _contents(value)) is not None:
            return _tagged(cls.__name__, self.tree(data, depth))
        if key := _row_key(value):
            return _tagged(cls.__name__, self.tree(key, depth))
        return self._library_object(value, cls, depth)

    def _object(self, cls: type, held: dict[str, Any], depth: int) -> Any:
        fields = {name: self.tree(v, depth) for name, v in held.items() if counts(cls, name, v)}
        return _tagged(cls.__name__, fields)

    def _library_object(self, value: Any, cls: Any, depth: int) -> Any:
        if layout := layout_of(cls):
            self._in_library += 1
            try:
                with suppress(_HoldsALiveObject):
                    return self._object(cls, layout.take(value).values, depth)
            finally:
                self._in_library -= 1
        elif is_immutable(value) and " at 0x" not in (text := repr(value)):  # such as an ObjectId
            return _tagged(cls.__name__, self.tree(text, depth))
        if self._in_library:
            raise _HoldsALiveObject
        self._live.append(value)
        return _tagged("live", name_of(value))


def _contents(value: Any) -> Any:
    """Returns what counts of a library's object that is plainly data, though no state could hold
    it.

    It returns None for any other object.
    """
    cls = type(value)
    if cls.__module__ in _OF_COLLECTIONS and issubclass(cls, Collection):
        return dict(value) if issubclass(cls, Mapping) else list(map(_plain, value))
    if cls is slice:
        return [value.start, value.stop, value.step]
    if cls.__module__ == "numpy" and hasattr(cls, "tolist"):
        return [value.tolist()]
    if issubclass(cls, Message):  # sending it makes up a boundary, which its type then holds
        headers = [[k, str(v)] for k, v in value.items() if k.lower() != "content-type"]
        return [headers, value.get_payload()]
    if cls.__name__ in ("Request", "PreparedRequest") and not issubclass(cls, Mapping):
        held = vars(value)
        url = held.get("url") or held.get("_full_url")
        return url and [held.get("method"), str(url), *map(held.get, _BODIES)]
    return None


def _plain(item: Any) -> Any:
    """Turns a `UserString` into text, since each of its items is another `UserString`."""
    return str(item) if type(item).__name__ == "UserString" else item


def _captured_by(fn: Any) -> dict[str, Any]:
    """Returns the immutable variables that a lambda has captured."""
    found = {}
    if type(fn) is FunctionType and fn.__name__ == "<lambda>":
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if is_immutable(value)}


def _tagged(*parts: Any) -> Ext:
    return Ext(0, hashlib.sha256(_encode(parts)).digest())


def _row_key(value: Any) -> list[Any] | None:
    """A row of SQLAlchemy or Django counts by its primary key, as reading more may run a query."""
    cls = type(value)
    if hasattr(cls, "_sa_class_manager"):
        state = vars(value)["_sa_instance_state"]
        unsaved = {n: v for n, v in vars(value).items() if n in state.mapper.column_attrs}
        return [state.identity or unsaved]
    return [value.pk] if type(getattr(cls, "_meta", None)).__name__ == "Options" else None


@lru_cache(maxsize=4096)
def _is_installed(package: str) -> bool:
    if package == "handoff_mq" or package in sys.stdlib_module_names:
        return True
    module = None if package == "__main__" else sys.modules.get(package)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path
