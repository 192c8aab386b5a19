"""Decodes an old state as plain data for a migration, and gives the result today's classes."""

import copy
from collections import Counter, abc, deque
from collections.abc import Collection
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from handoff_mq.state import hints
from handoff_mq.state.allowlist import AllowList
from handoff_mq.state.checks import check_for
from handoff_mq.state.compare import is_same
from handoff_mq.state.decoder import assemble
from handoff_mq.state.exception_parts import is_client_error
from handoff_mq.state.exceptions import StateDecoder
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.forms import form_of
from handoff_mq.state.layouts.layout import Absent, Contents, Layout
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.lazy import Lazy, opened

_FORMS_WITH_INSTANCES = frozenset({"namespace", "exception", "pandas.frame", "pandas.series"})
"""The forms whose parts may hold instances, which a migration is given as dicts."""


class Fields(dict[str, Any]):
    """An instance as a dict of its fields.

    It remembers its class, so that the `AIMessage` in a `list[BaseMessage]` is one again
    afterwards. A dict that a migration builds anew takes its class from the annotation.
    """

    def __init__(
        self, name: str, contents: Contents, at_default: Collection[str], absent: Absent
    ) -> None:
        super().__init__(contents.values)
        self.class_name = name
        self.absent = absent
        self.attributes = contents.attributes
        self._unset = {name: self[name] for name in contents.unset}
        self._defaults = {name: copy.deepcopy(self[name]) for name in at_default}

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # A frozen instance may have been a key, or a member of a set.

    def copy(self) -> "Fields":
        duplicate = dict.__new__(Fields)
        vars(duplicate).update(vars(self))
        duplicate.update(self)
        return duplicate

    def __or__(self, changes: Any) -> Any:
        duplicate = self.copy()
        duplicate.update(changes)
        return duplicate

    @property
    def unset(self) -> list[str]:
        return [name for name, value in self._unset.items() if self.get(name) is value]

    @property
    def at_default(self) -> list[str]:
        return [n for n, value in self._defaults.items() if n in self and _equal(self[n], value)]


def _equal(a: Any, b: Any) -> bool:
    return is_same(dict(a), dict(b)) if type(a) is type(b) is Fields else is_same(a, b)


class PlainDecoder(StateDecoder):
    """Decodes instances as `Fields`, so it needs none of the classes that wrote the state."""

    migrates = False

    def __init__(self, allowed: AllowList) -> None:
        super().__init__(allowed)
        self.class_names: Counter[str] = Counter()

    def layout_named(self, name: str) -> None:
        return None

    def make_instance(
        self, name: Any, contents: Contents, at_default: Collection[str], absent: Absent
    ) -> Any:
        self.class_names[name] += 1
        return Fields(name, contents, at_default, absent)

    def enum_member(self, name: str, member: str | None, value: list[Any]) -> Any:
        try:
            return super().enum_member(name, member, value)
        except Mismatch:
            return value[0] if value else member

    def custom_value(self, name: str, encoded: Any) -> Any:
        known = self.allowed.find(name) in self.allowed.customs
        return super().custom_value(name, encoded) if known else encoded


class Rebuilder:
    """Gives plain data the classes that an annotation asks for."""

    def __init__(self, allowed: AllowList, old_class_names: Counter[str]) -> None:
        self._allowed = allowed
        self._not_seen_again = old_class_names.copy()
        self._built_anew: set[type] = set()

    def rebuild_whole(self, state: Any, hint: Any) -> Any:
        """Rebuilds a whole state, and refuses it if the class of a new dict is ambiguous.

        That is so when an instance of a subclass has gone from the state and the migration built a
        new dict where its base is expected, since the dict could stand for either class.
        """
        rebuilt = self.rebuild(state, hint)
        for old in map(self._allowed.find, +self._not_seen_again):
            for cls in self._built_anew:
                if old and old is not cls and _is_subclass(old, cls):
                    raise _ambiguous(cls, old)
        return rebuilt

    def rebuild(self, value: Any, hint: Any) -> Any:
        hint = hints.bare(hint)
        if hints.is_union(hint):
            return self._first_fit(value, get_args(hint))
        cls, arguments = get_origin(hint) or hint, get_args(hint)
        if isinstance(value, dict):
            return self._mapping(value, cls, arguments)
        if type(value) in (list, tuple, set, frozenset, deque):
            return self._collection(value, cls, arguments)
        if isinstance(value, Lazy):
            return Lazy(self.rebuild(opened(value), arguments[0] if arguments else Any))
        # A client's error was stored as a record, so it holds no dicts to rebuild.
        form = None if is_client_error(type(value)) else form_of(type(value))
        if form and form.name in _FORMS_WITH_INSTANCES and type(value) not in self._allowed.customs:
            return form.join(*self.rebuild(list(form.split(value)), Any))
        if cls is Literal:
            members = [choice for choice in arguments if isinstance(choice, Enum)]
        else:
            members = list(cls) if isinstance(cls, type) and issubclass(cls, Enum) else []
        raw = value.value if isinstance(value, Enum) else value
        return next((member for member in members if is_same(member.value, raw)), value)

    def _first_fit(self, value: Any, members: tuple[Any, ...]) -> Any:
        if isinstance(value, Fields) and (known := self._allowed.find(value.class_name)):
            named = [m for m in members if _is_subclass(known, hints.bare(m))]
            members = tuple(named) or members
        faults = []
        fits: list[Any] = []
        for member in members:
            try:
                rebuilt = self.rebuild(value, member)
                check_for(member, self._allowed.packages)(rebuilt)
            except Fault as fault:
                faults.append(fault)
            else:
                if type(value) is not dict or not layout_of(type(rebuilt)):
                    return fits[0] if fits else rebuilt
                fits.append(rebuilt)
        if len(fits) > 1:
            raise _ambiguous(type(fits[0]), type(fits[1]))
        if fits:
            return fits[0]
        raise max(faults, key=lambda fault: len(fault.steps))

    def _mapping(self, value: dict[Any, Any], cls: Any, arguments: tuple[Any, ...]) -> Any:
        layout = layout_of(cls) if isinstance(cls, type) else None
        wants_mapping = hints.is_typed_dict(cls) or _is_subclass(cls, abc.Mapping)
        if isinstance(value, Fields) and not wants_mapping:
            self._not_seen_again[value.class_name] -= 1
            known = self._allowed.find(value.class_name)
            if layout is None or _is_subclass(known, cls):
                layout = layout_of(self._allowed.require(value.class_name))
        elif layout:
            self._built_anew.add(cls)
        if layout:
            return self._instance(value, layout)
        declared = hints.class_hints(cls) if hints.is_typed_dict(cls) else {}
        key_hint, item_hint = arguments if wants_mapping and len(arguments) == 2 else (Any, Any)
        rebuilt = {} if isinstance(value, Fields) else copy.copy(value)
        rebuilt.clear()
        for key, item in value.items():
            try:
                new_item = self.rebuild(item, declared.get(key, item_hint))
                rebuilt[self.rebuild(key, key_hint)] = new_item
            except Fault as fault:
                raise fault.at_item(key) from None
        return rebuilt

    def _instance(self, value: dict[Any, Any], layout: Layout) -> Any:
        allowed, values = self._allowed, {}
        is_listed = allowed.packages.has(layout.cls)
        self._allowed = allowed.opened if is_listed else allowed
        try:
            for name, item in value.items():
                rebuilt = self._field(item, str(name), layout, is_checked=not is_listed)
                keep_raw = layout.holds_enum_values and isinstance(rebuilt, Enum)
                values[str(name)] = item if keep_raw else rebuilt
            if not isinstance(value, Fields):
                return assemble(layout, Contents(values), (), {}, allowed.packages)
            contents = Contents(values, value.unset, self.rebuild(value.attributes, Any))
            return assemble(layout, contents, value.at_default, value.absent, allowed.packages)
        finally:
            self._allowed = allowed

    def _field(self, item: Any, name: str, layout: Layout, *, is_checked: bool) -> Any:
        field = layout.fields.get(name)
        try:
            return self.rebuild(item, field.hint if field else Any)
        except Fault as fault:
            if is_checked or field is None:
                raise fault.at_field(name) from None
        return self.rebuild(item, Any)  # An SDK's value need not fit the SDK's annotation.

    def _collection(self, value: Any, cls: Any, arguments: tuple[Any, ...]) -> Any:
        positional = cls is tuple and len(arguments) == len(value) and ... not in arguments
        items = []
        for index, item in enumerate(value):
            try:
                hint = arguments[index if positional else 0] if arguments else Any
                items.append(self.rebuild(item, hint))
            except Fault as fault:
                raise fault.at_item(index) from None
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)


def _ambiguous(one: type, other: type) -> Mismatch:
    return Mismatch(
        f"the migration built a new dict, which could be a {one.__name__} or a {other.__name__}; "
        "change the old one in place or with `old | {...}`, or build an instance"
    )


def _is_subclass(cls: Any, parent: Any) -> bool:
    parent = get_origin(parent) or parent
    if not (isinstance(cls, type) and isinstance(parent, type)):
        return False
    return parent in cls.__mro__ or (parent is abc.Mapping and issubclass(cls, parent))
