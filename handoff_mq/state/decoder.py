"""Turns stored bytes back into a state, using only the allowed classes."""

from collections.abc import Callable, Collection
from enum import Enum, Flag
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

from handoff_mq.records import cbor
from handoff_mq.records.status import Refused
from handoff_mq.state.allowlist import AllowList
from handoff_mq.state.checks import check_fields
from handoff_mq.state.compare import is_same
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.forms import BY_NAME, MAX_DEPTH, SCALARS, TAG
from handoff_mq.state.layouts.layout import Absent, Contents, Layout
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, sealed
from handoff_mq.state.packages import Packages
from handoff_mq.state.versions import VERSION_MARK


def _as_tuple(content: Any, _immutable: bool) -> tuple[Any, ...]:
    if type(content) is not list or not content or type(content[0]) is not str:
        raise ValueError("a tagged value without a name")
    return tuple(content)


_NONE_ABSENT: Absent = {}
_DECODERS = {**cbor.NO_TAGS, TAG: _as_tuple}
_LACKING_HERE = (ImportError, NotImplementedError, ZoneInfoNotFoundError)
"""The bytes are sound, but this machine lacks a library, a kind of path or a zone."""
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "map": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
}


def parse(data: bytes) -> Any:
    """The stored tree, in which a tagged value is the tuple `(name, *arguments)`."""
    try:
        return cbor.loads(data, _DECODERS)
    except Refused as refusal:
        raise Fault(refusal.detail) from refusal


def assemble(
    layout: Layout,
    contents: Contents,
    at_default: Collection[str],
    absent: Absent,
    packages: Packages,
) -> Any:
    """Makes an instance from its contents. Its fields are checked unless the class is an SDK's."""
    if packages.has(layout.cls):
        instance = layout.make(layout.fit(contents, at_default, absent))
        if absent and hasattr(instance, "__pydantic_fields_set__"):
            instance.__pydantic_fields_set__.update(name for name in absent if absent[name])
        return instance
    contents = layout.fit(contents, at_default)
    check_fields(layout, contents.values, packages)
    return layout.make(contents)


class Decoder:
    """Decodes a state, and makes instances only of the classes that its list allows.

    It raises `Mismatch` for bytes that other application code could read, and a plain `Fault` for
    bytes that none could. Subclasses override its public methods to add tags or to build other
    values.
    """

    forms = BY_NAME
    migrates = True
    """Whether an instance whose mark is outdated goes through its channel's migrations."""

    def __init__(self, allowed: AllowList) -> None:
        self.allowed = allowed
        self._layouts: dict[tuple[str, AllowList], Layout] = {}

    def decode(self, data: bytes) -> Any:
        return self.from_tree(parse(data), 0)

    def from_tree(self, node: Any, depth: int, *, fields: bool = False) -> Any:
        """Turns a parsed node into its value. It changes the node's lists and dicts in place."""
        cls = type(node)
        if cls in SCALARS:
            return node
        if depth > MAX_DEPTH + 2:  # A time at the last level has its zone and offset below it.
            raise Fault("it is nested too deeply")
        if cls is dict:
            for key, item in node.items():
                if type(key) is not str:
                    raise Fault("a map has a key that is not text")
                if type(item) not in SCALARS:
                    try:
                        node[key] = self.from_tree(item, depth + 1)
                    except Fault as fault:
                        at = fault.at_field if fields else fault.at_item
                        raise at(key) from fault.__cause__
        elif cls is list:
            for index, item in enumerate(node):
                if type(item) not in SCALARS:
                    try:
                        node[index] = self.from_tree(item, depth + 1)
                    except Fault as fault:
                        raise fault.at_item(index) from fault.__cause__
        elif cls is tuple:
            try:
                return self.from_tagged(node, depth)
            except _LACKING_HERE as error:
                raise Mismatch(f"a stored {node[0]!r} cannot be built here: {error}") from error
            except (ArithmeticError, LookupError, OSError, TypeError, ValueError) as error:
                raise Fault(f"a stored {node[0][:40]!r} is malformed") from error
        else:
            raise Fault("it holds a CBOR value that this format does not use")
        return node

    def from_tagged(self, node: tuple[Any, ...], depth: int) -> Any:
        """Turns `(name, *arguments)` into its value. `docs/formats.md` lists the arguments."""
        if node[0] == "object":  # This tag is kept out of the `match` below, for speed.
            _, name, values, at_default, unset = node[:5]
            if not (type(name) is str and type(at_default) is type(unset) is int):
                raise TypeError("wrong arguments")
            allowed, is_marked = self.allowed, len(node) > 7 and self.migrates
            if is_marked and (outdated := allowed.declarations.versions.outdated(node[7])):
                return outdated[0].migrate(node, outdated[1], allowed)
            layout = self.layout_named(name)
            if layout and allowed.packages.has(layout.cls):
                self.allowed = allowed.opened
            try:
                values = self._fields(values, depth)
                attributes = self._fields(node[5], depth) or None if len(node) > 5 else None
            finally:
                self.allowed = allowed
            contents = Contents(values, _unmask(values, unset) if unset else (), attributes)
            defaults = _unmask(values, at_default) if at_default else ()
            absent = self._fields(node[6], depth) if len(node) > 6 else _NONE_ABSENT
            return self.make_instance(layout or name, contents, defaults, absent)
        match node:
            case (name, *items) if name in _COLLECTIONS:
                return _COLLECTIONS[name](self.from_tree(items, depth))
            case ("enum", str(name), str() | None as member, *value):
                return self.enum_member(name, member, self.from_tree(value, depth))
            case ("custom", str(name), encoded, *mark):
                versions = self.allowed.declarations.versions
                if mark and self.migrates and (outdated := versions.outdated(mark[0])):
                    return outdated[0].migrate(node, outdated[1], self.allowed)
                return self.custom_value(name, self.from_tree(encoded, depth + 1))
            case ("str", bytes(text)):
                return text.decode(errors="surrogatepass")
            case ("lazy", bytes(encoded)) if encoded:
                if VERSION_MARK.encode() in encoded:  # or its marks could pass on into a state
                    return Lazy(self.from_tree(parse(encoded), depth + 1))
                return sealed(encoded, self.decode)
        form = self.forms[node[0]]
        arguments = [
            self.from_tree(argument, depth + (type(argument) is tuple)) for argument in node[1:]
        ]
        if tuple(map(type, arguments[: len(form.takes)])) != form.takes:
            raise TypeError("wrong arguments")
        return form.join(*arguments)

    def _fields(self, node: Any, depth: int) -> dict[str, Any]:
        fields = self.from_tree(node, depth, fields=True)
        keys_checked = fields is node
        if type(fields) is not dict or not (keys_checked or all(type(n) is str for n in fields)):
            raise TypeError("fields must be a map with text keys")
        return fields

    def layout_named(self, name: str) -> Layout | None:
        """Finds a class's layout, which must come first: the class decides what it may hold."""
        key = name, self.allowed
        if (layout := self._layouts.get(key)) is None:
            if (layout := layout_of(self.allowed.require(name))) is None:
                raise Mismatch(f"{name} is not a model, dataclass or named tuple here")
            self._layouts[key] = layout
        return layout

    def make_instance(
        self, layout: Any, contents: Contents, at_default: Collection[str], absent: Absent
    ) -> Any:
        """Builds an instance. `layout` is the class's name if `layout_named` returned None."""
        return assemble(layout, contents, at_default, absent, self.allowed.packages)

    def enum_member(self, name: str, member: str | None, value: list[Any]) -> Any:
        cls = self.allowed.require(name)
        if member is None and issubclass(cls, Flag):
            try:
                return cls(value[0])
            except ValueError:
                raise Mismatch(f"{name} has no such combination of flags") from None
        found = cls.__members__.get(member or "") if issubclass(cls, Enum) else None
        if found is None and value and issubclass(cls, Enum) and self.allowed.packages.has(cls):
            return _unknown_member(cls, member, value[0])
        if found is None or (value and not is_same(found.value, value[0])):
            raise Mismatch(f"{name} has no member {member!r:.80} with the stored value")
        return found

    def custom_value(self, name: str, encoded: Any) -> Any:
        custom = self.allowed.customs.get(self.allowed.require(name))
        if custom is None:
            raise Mismatch(f"no decoder is registered for {name}")
        try:
            return custom.decode(encoded)
        except Exception as error:
            raise Mismatch(f"its registered decoder raised {type(error).__name__}") from error


def _unknown_member(cls: Any, name: str | None, value: Any) -> Any:
    """Makes a member of an SDK's enum for a value that is newer than the installed SDK."""
    member = cls._member_type_.__new__(cls, *([] if cls._member_type_ is object else [value]))
    member._name_, member._value_ = name, value
    return member


def _unmask(values: dict[str, Any], mask: int) -> Collection[str]:
    if mask.bit_length() > len(values):
        raise ValueError("a mask is longer than its fields")
    return {name for index, name in enumerate(values) if mask >> index & 1}
