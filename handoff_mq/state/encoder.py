"""Converts a state to a tree of values that CBOR keeps exactly, and writes that tree."""

import io
from collections.abc import Iterable
from enum import Enum, Flag
from typing import Any, NamedTuple, NoReturn

import cbor2

from handoff_mq.state.allowlist import AllowList, registered_base
from handoff_mq.state.class_names import is_secret
from handoff_mq.state.compare import is_same
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import BY_NAME, MAX_DEPTH, SCALARS, TAG, form_of
from handoff_mq.state.layouts.layout import Layout
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, opened, sealed_bytes

_NUMBERS = frozenset({type(None), bool, int, float})
_LARGE = 2048
_LIVE_MODULES = frozenset(
    {"socket", "ssl", "_thread", "threading", "asyncio", "_asyncio", "sqlite3", "subprocess"}
)
_LIVE_NAMES = ("client", "connection", "session", "pool", "engine", "lock", "generator", "redis")


class OverLimit(Fault):
    """A state is too large or too deeply nested, perhaps because it contains itself.

    The error collects the containers that it passes through, so that a cycle can be recognised.
    """

    def __init__(self, problem: str, size: int | None = None) -> None:
        super().__init__(problem)
        self.size = size
        """This is set only if it was the size limit that stopped the walk."""
        self._containers: list[tuple[int, int]] = []

    def add_container(self, container: object) -> None:
        self._containers.append((id(container), len(self.steps)))

    def as_cycle_if_any(self) -> "OverLimit":
        seen = set()
        for identity, depth in reversed(self._containers):
            if identity in seen:
                cycle = OverLimit("it contains itself; break the cycle, with an id for instance")
                cycle.steps = self.steps[depth:]
                return cycle
            seen.add(identity)
        return self


class _Converted(NamedTuple):
    """The tree of a value that was already walked, with its size and the depth it was met at."""

    value: object
    """It is kept alive so that no other object gets its id."""
    tree: Any
    size: int
    depth: int


class _Output(io.BytesIO):
    """A buffer that raises at the size limit.

    The encoder's own count leaves out keys and numbers, to be quick, so this is the exact check.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if (size := self.tell() + len(data)) > self._limit:
            raise OverLimit("it is too large", size)
        return super().write(data)


class Encoder:
    """Encodes one state without changing it, and raises `Fault` for what cannot be stored.

    It raises `OverLimit` as soon as the state is sure to take more than `limit` bytes.
    Subclasses override `tagged_tree` to store more kinds of value.
    """

    exception_form = BY_NAME["exception"]

    def __init__(self, allowed: AllowList, limit: int, home: str | None = None) -> None:
        """`home` is the channel whose handoff the value belongs to. A state has none."""
        self._allowed = allowed
        self._home = home
        self.limit = limit
        self.size = 0
        """A lower bound on the bytes that the values walked so far will take."""
        self._check_text = False
        self._costly: set[type] = set()
        """The classes that take long to walk even when they are small."""
        self._sdk_class: type | None = None
        """The class of the outermost SDK object that the walk is inside, if there is one."""
        self._large: dict[int, _Converted] = {}
        """The trees of large values by `id`, so that a shared value is walked only once."""
        self.is_plain = True
        """Whether the state was made of nothing but scalars, lists and dicts with text keys."""

    def encode(self, state: Any) -> bytes:
        """The bytes of a state.

        Lone surrogates are too rare to test every string for. So the first pass does not, and if
        CBOR then refuses a string, a second pass finds and tags them.
        """
        try:
            try:
                return self._dumps(self.to_tree(state, 0))
            except UnicodeEncodeError:
                self.size, self._check_text, self._large = 0, True, {}
                return self._dumps(self.to_tree(state, 0))
        except OverLimit as error:
            raise error.as_cycle_if_any() from None

    def _dumps(self, tree: Any) -> bytes:
        output = _Output(self.limit)
        cbor2.dump(tree, output)
        return output.getvalue()

    def _sorted(self, trees: list[Any]) -> list[Any]:
        """Sorts a set's members by their bytes, since their own order differs between processes."""
        keys, size = [], 0
        for tree in trees:
            keys.append(self._dumps(tree))
            if (size := size + len(keys[-1])) > self.limit:
                raise OverLimit("it is too large", size)
        return [trees[at] for at in sorted(range(len(trees)), key=keys.__getitem__)]

    def to_tree(self, value: Any, depth: int) -> Any:
        """The tree for a value. That is the value itself if nothing in it needs a tag."""
        cls = type(value)
        if cls in SCALARS:
            if cls is str or cls is bytes:
                self.size += len(value)
                if self._check_text and cls is str and _has_surrogate(value):
                    return self.tag("str", value.encode(errors="surrogatepass"))
            return value
        try:
            if depth >= MAX_DEPTH:
                raise OverLimit(f"it is nested more than {MAX_DEPTH} levels deep")
            before = self.size
            known = self._large.get(id(value)) if self._large else None
            if known and depth > known.depth:
                known = None  # At this depth, the value may be nested too deeply.
            if known:
                tree, self.size = known.tree, before + known.size
            elif cls is dict:
                tree = self._dict(value, depth + 1)
            elif cls is list:
                tree = self._list(value, depth + 1)
            else:
                tree = self.tagged_tree(value, cls, depth + 1)
            if self.size > self.limit:
                raise OverLimit("it is too large", self.size)
        except OverLimit as error:
            error.add_container(value)
            raise
        if not known and (self.size - before > _LARGE or cls in self._costly):
            self._large[id(value)] = _Converted(value, tree, self.size - before, depth)
        return tree

    def _list(self, items: list[Any], depth: int) -> list[Any]:
        self.size += len(items)
        tree = items
        for index, item in enumerate(items):
            if type(item) in _NUMBERS:
                continue
            try:
                converted = self.to_tree(item, depth)
            except Fault as fault:
                raise fault.at_item(index) from fault.__cause__
            if converted is not item:
                if tree is items:
                    tree = items.copy()
                tree[index] = converted
        return tree

    def _dict(self, mapping: dict[Any, Any], depth: int, *, fields: bool = False) -> Any:
        tree, size, check_text = mapping, len(mapping), self._check_text
        for key in mapping:
            if type(key) is not str or (check_text and _has_surrogate(key)):
                return self._pairs(mapping, depth)
        for key, item in mapping.items():
            cls = type(item)
            if cls is str and not check_text:
                size += len(item)
            elif cls not in _NUMBERS:
                try:
                    converted = self.to_tree(item, depth)
                except Fault as fault:
                    raise (fault.at_field if fields else fault.at_item)(key) from fault.__cause__
                if converted is not item:
                    if tree is mapping:
                        tree = mapping.copy()
                    tree[key] = converted
        self.size += size
        return tree

    def _pairs(self, mapping: dict[Any, Any], depth: int) -> Any:
        self.size += len(mapping)
        flat: list[Any] = []
        for key, item in mapping.items():
            try:
                flat += (self.to_tree(key, depth), self.to_tree(item, depth))
            except Fault as fault:
                raise fault.at_item(key) from fault.__cause__
        return self.tag("map", *flat)

    def tagged_tree(self, value: Any, cls: type, depth: int) -> Any:
        """The tree for a value that is not a scalar, a plain list or a plain dict."""
        if cls in self._allowed.customs:
            return self._custom(cls, value, depth)
        layout = layout_of(cls)
        if layout and layout.is_from_first_release:
            return self._instance(layout, value, depth)
        if isinstance(value, Enum):
            return self._enum(value, depth)
        if cls is tuple:
            return self.tag("tuple", *self._list(list(value), depth))
        if cls is set or cls is frozenset:
            return self.tag(cls.__name__, *self._sorted(self._list(list(value), depth)))
        if cls is Lazy:
            before = self.size
            encoded = sealed_bytes(value) or self._dumps(self.to_tree(opened(value), depth))
            self.size = before + len(encoded)
            return self.tag("lazy", encoded)
        if form := form_of(cls):
            if form.least_size:
                if (size := self.size + form.least_size(value)) > self.limit:
                    raise OverLimit("it is too large", size)
                self._costly.add(cls)
            if form.name == "exception":
                self._allowed.check_exception(cls)
                form = self.exception_form
            # The arguments are not a level of the user's, so they add no depth.
            return self.tag(form.name, *[self.to_tree(a, depth - 1) for a in form.split(value)])
        if base := registered_base(cls, self._allowed.customs):
            return self._custom(base, value, depth)
        return self._instance(layout, value, depth) if layout else _refuse(value, self._sdk_class)

    def _instance(self, layout: Layout, instance: Any, depth: int) -> Any:
        allowed = self._allowed
        name, is_listed = allowed.name_of(layout.cls), allowed.packages.has(layout.cls)
        values, unset, attributes = layout.take(instance)
        absent = layout.absent(instance, values) if is_listed else None
        mark = self._home and allowed.declarations.versions.mark(layout.cls, self._home)
        outer_sdk_class = self._sdk_class
        if is_listed:
            self._allowed, self._sdk_class = allowed.opened, outer_sdk_class or layout.cls
        try:
            defaults = layout.defaults.items()
            at_default = [n for n, d in defaults if n in values and is_same(d, values[n])]
            tree = self._dict(values, depth, fields=True)
            arguments = [name, tree, _mask(values, at_default), _mask(values, unset)]
            if attributes or absent or mark:
                arguments.append(self._dict(attributes or {}, depth, fields=True))
        finally:
            self._allowed, self._sdk_class = allowed, outer_sdk_class
        if absent or mark:
            arguments.append(absent or {})
        if mark:
            arguments.append(mark)
        return self.tag("object", *arguments)

    def _enum(self, member: Enum, depth: int) -> Any:
        name = None if isinstance(member, Flag) else member.name
        value = [self.to_tree(member.value, depth)] if type(member.value) in SCALARS else []
        return self.tag("enum", self._allowed.name_of(type(member)), name, *value)

    def _custom(self, cls: type, value: Any, depth: int) -> Any:
        try:
            encoded = self._allowed.customs[cls].encode(value)
        except Exception as error:
            raise Fault(f"its registered encoder raised {type(error).__name__}") from error
        mark = self._home and self._allowed.declarations.versions.mark(type(value), self._home)
        arguments = [self._allowed.name_of(cls), self.to_tree(encoded, depth)]
        return self.tag("custom", *arguments, *([mark] if mark else []))

    def tag(self, *content: Any) -> cbor2.CBORTag:
        self.is_plain = False
        return cbor2.CBORTag(TAG, list(content))


def _mask(names: Iterable[str], chosen: Any) -> int:
    return sum([1 << index for index, name in enumerate(names) if name in chosen]) if chosen else 0


def _has_surrogate(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return True
    return False


def _is_live(value: Any) -> bool:
    return (
        isinstance(value, io.IOBase)
        or (callable(value) and not isinstance(value, str | bytes | int | float))
        or type(value).__module__.partition(".")[0] in _LIVE_MODULES
        or type(value).__qualname__.lower().endswith(_LIVE_NAMES)
    )


def _refuse(value: Any, sdk_class: type | None) -> NoReturn:
    """Raises a `Fault` that says why a value cannot be stored, and what to send instead."""
    if is_secret(type(value)):
        problem = "is a secret, and state is stored unencrypted"
        advice = "send the secret's name, and look it up in the receiver"
    elif sdk_class:
        problem = f"cannot be stored, so neither can the {sdk_class.__name__} that holds it"
        advice = "store its data instead, such as a page's .data or a run's to_input_list()"
    elif _is_live(value):
        problem = "is a live object, which cannot cross processes"
        advice = "send what is needed to open it, and open it in an @mq.resource"
    else:
        problem = "cannot be stored exactly"
        advice = "convert it, or give it an encode and decode pair with mq.register_type"
    raise Fault(f"{type(value).__qualname__} {problem}; {advice}")
