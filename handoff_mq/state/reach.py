"""The classes that some annotations reach, and the name that each is stored under."""

import sys
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any, NamedTuple

from handoff_mq.state.class_names import qualified
from handoff_mq.state.hints import class_hints, classes_in, is_typed_dict
from handoff_mq.state.layouts.layout import Layout
from handoff_mq.state.layouts.models import layout_of


class Reach(NamedTuple):
    """The classes that some annotations reach, by stored name, and the name of each.

    A class is stored under its bare name where that is unambiguous. It can then move between
    modules, and two services can each keep a copy of it.
    """

    classes: dict[str, type]
    names: dict[type, str]
    declared: Collection[type]
    """Those that the annotations name, as against their subclasses that happen to be loaded."""


def survey(roots: Iterable[Any], registered: Collection[type]) -> Reach:
    """Finds and names the classes that the annotations in `roots` reach.

    If it meets a kind of class that the first release could not store, it walks again without those
    kinds. The names from that second walk win, so that an old state keeps its bytes.
    """
    classes: dict[str, type] = {}
    for is_first_release in (False, True):
        walk = _Walk(registered, is_first_release)
        declared = walk.reach(roots, subclasses=False)
        for group in (walk.reach(declared, subclasses=True), declared):
            classes |= _by_name(cls for cls in group if walk.is_stored_by_name(cls))
        if not is_first_release:
            all_declared = frozenset(declared)
            if not walk.saw_later_kind:
                break
    names = {
        cls: cls.__name__ if classes.get(cls.__name__) is cls else qualified(cls)
        for cls in classes.values()
    }
    return Reach(classes, names, all_declared)


def _by_name(group: Iterable[type]) -> dict[str, type]:
    """The classes by qualified name, and also by bare name where no other class shares it.

    If a class was defined twice, as happens in a notebook, the later definition counts.
    """
    classes = {qualified(cls): cls for cls in group}
    by_bare_name: dict[str, list[type]] = {}
    for cls in classes.values():
        by_bare_name.setdefault(cls.__name__, []).append(cls)
    return classes | {name: found[0] for name, found in by_bare_name.items() if len(found) == 1}


class _Walk:
    """Follows annotations through the fields of classes, to every class that they lead to.

    With `is_first_release`, it looks only inside the kinds of class that the first release stored.
    """

    def __init__(self, registered: Collection[type], is_first_release: bool) -> None:
        self.saw_later_kind = False
        self._registered = registered
        self._is_first_release = is_first_release

    def is_stored_by_name(self, cls: type) -> bool:
        return cls in self._registered or issubclass(cls, Enum) or self._layout(cls) is not None

    def reach(self, roots: Iterable[Any], *, subclasses: bool) -> list[type]:
        found: dict[type, None] = {}
        pending = [*roots, *self._registered]
        for hint in pending:
            for cls in classes_in(hint):
                if cls in found or _is_standard(cls):
                    continue
                found[cls] = None
                if is_typed_dict(cls):
                    pending.extend(class_hints(cls).values())
                    continue
                if cls not in self._registered and (layout := self._layout(cls)):
                    pending.extend(field.hint for field in layout.fields.values())
                if subclasses:
                    pending.extend(type.__subclasses__(cls))
        return list(dict.fromkeys([*found, *self._registered]))

    def _layout(self, cls: type) -> Layout | None:
        layout = layout_of(cls)
        if layout is None or layout.is_from_first_release:
            return layout
        self.saw_later_kind = True
        return None if self._is_first_release else layout


def _is_standard(cls: type) -> bool:
    """Whether to skip a standard class, so that `object` does not admit all of its subclasses."""
    if cls.__module__.partition(".")[0] not in sys.stdlib_module_names:
        return False
    layout = layout_of(cls)
    has_layout = layout is not None and layout.is_from_first_release
    return not (has_layout or (issubclass(cls, Enum) and cls.__members__))
