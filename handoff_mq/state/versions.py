"""Lets a channel's migrations reach its class wherever that is stored.

A state has its version beside it. In any other value, such as a step's value, a signal or a result,
each instance of a channel's class has a **version mark**: the versions that its writer declared.
"""

import sys
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Protocol, get_args, get_origin

from handoff_mq.state import hints
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.layouts.models import layout_of

VERSION_MARK = "$versions"
"""Begins a mark, so that encoded bytes can be searched for one."""


class Newer(Mismatch):
    """A value is of a later version than this code knows."""

    def __init__(self, found: int, known: int, versions: Mapping[str, int]) -> None:
        super().__init__(f"it is at version {found}, and this code knows {known}")
        self.versions = versions


class Versioned(Protocol):
    """What is needed here of a channel's `Schema`, which is built on this module."""

    hint: Any
    version: int
    customs: dict[type, Any]

    def migrate(self, tree: Any, version: int, allowed: Any) -> Any: ...

    def upgrade(self, plain: Any, version: int) -> Any: ...


class Versions:
    """The states' schemas of one application's channels and sinks."""

    def __init__(self) -> None:
        self._states: dict[str, Versioned] = {}
        self._by_class: defaultdict[type, dict[str, int]] = defaultdict(dict)

    def declare(self, channel: str, state: Versioned) -> None:
        self._states[channel] = state
        for cls in _classes(state.hint):
            self._by_class[cls][channel] = state.version

    def mark(self, cls: type, home: str) -> list[Any] | None:
        """The mark for an instance in a handoff to `home`, or None if no channel has its class."""
        versions: dict[str, int] = {}
        for base in cls.__mro__:
            for channel, version in self._by_class.get(base, {}).items():
                if _is_marked(cls, base, self._states[channel].customs):
                    versions[channel] = version
        return [VERSION_MARK, versions, home if home in versions else None] if versions else None

    def outdated(self, mark: Any) -> tuple[Versioned, int] | None:
        """The schema that must migrate an instance, and from which version. Raises `Newer`.

        If several channels have its class, the handoff's own decides, or else the first whose
        version has changed.
        """
        match mark:
            case [_, dict(versions), home, *_] if all(type(v) is int for v in versions.values()):
                for channel in [home] if home else versions:
                    version, state = versions[channel], self._states.get(channel)
                    if state and version > state.version:
                        raise Newer(version, state.version, versions)
                    if state and version < state.version:
                        return state, version
                return None
        raise Fault("the versions of an instance are malformed")


def _members(hint: Any) -> list[Any]:
    hint = hints.bare(hint)
    return list(map(hints.bare, get_args(hint))) if hints.is_union(hint) else [hint]


def _classes(hint: Any) -> list[type]:
    return [cls for one in _members(hint) if isinstance(cls := get_origin(one) or one, type)]


def _is_marked(cls: type, declared: type, customs: Container[type]) -> bool:
    """Whether a channel of `declared` marks `cls`. One of `str`, `dict` or `object` does not."""
    is_standard = declared.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and not (declared in customs or layout_of(declared)):
        return False
    return bool(layout_of(cls)) or any(base in customs for base in cls.__mro__)


def upgrade_json(state: Versioned, version: int, hint: Any, data: Any) -> Any:
    """Migrates each dict that stands where the annotation has the channel's class or a subclass."""
    if type(data) not in (list, dict):
        return data
    hint = min(_members(hint), key=partial(_misfit, state, data))
    cls, arguments = get_origin(hint) or hint, get_args(hint)
    inside = partial(upgrade_json, state, version)
    if isinstance(cls, type) and _has_fields(cls):
        fields = hints.class_hints(cls)
        if type(data) is list:  # the JSON form of a named tuple
            if not (issubclass(cls, tuple) and len(data) <= len(fields) and _is_own(state, cls)):
                return data
            data = dict(zip(fields, data, strict=False))
        if _is_own(state, cls):
            return state.upgrade(data, version)
        return {key: inside(fields.get(key, Any), item) for key, item in data.items()}
    if not arguments:
        return data
    if type(data) is dict:
        return {key: inside(arguments[-1], item) for key, item in data.items()}
    each = arguments if len(arguments) == len(data) and ... not in arguments else None
    return list(map(inside, each or repeat(arguments[0]), data))


def _has_fields(cls: type) -> bool:
    return bool(layout_of(cls)) or hints.is_typed_dict(cls)


def _is_own(state: Versioned, cls: type) -> bool:
    return any(
        own is cls or (own in cls.__mro__ and _is_marked(cls, own, ()))
        for own in _classes(state.hint)
    )


def _misfit(state: Versioned, data: Any, member: Any) -> int:
    """Ranks a union's members for JSON data. The channel's class may have had other fields."""
    if not isinstance(cls := get_origin(member) or member, type):
        return 2
    if type(data) is list:
        return 0 if cls is not str and issubclass(cls, Sequence | set | frozenset) else 2
    if not _has_fields(cls):
        return 1 if issubclass(cls, Mapping) else 2
    if data.keys() <= hints.class_hints(cls).keys():
        return 0
    return 1 if _is_own(state, cls) else 2
