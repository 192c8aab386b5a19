"""The classes that a state may hold. A payload can name one of these, and nothing else."""

import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from handoff_mq.state.faults import Mismatch
from handoff_mq.state.hints import class_hints, classes_in, is_typed_dict
from handoff_mq.state.layouts import layout_of


class Custom(NamedTuple):
    """An encode and decode pair that the application registered for one class."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


class AllowList:
    """What some annotations reach, with their loaded subclasses, and the registered classes.

    A class goes by its bare name where that is unambiguous, so that it can move between
    modules, and two services can each keep a copy.
    """

    def __init__(self, roots: Callable[[], Iterable[Any]], customs: Mapping[type, Custom]) -> None:
        self._roots = roots
        self.customs = customs
        self._classes: dict[str, type] = {}
        self._names: dict[type, str] = {}

    def name_of(self, cls: type) -> str:
        if cls not in self._names:
            self._survey()
            if cls not in self._names:
                raise Mismatch(
                    f"no annotation reaches the class {cls.__qualname__}; "
                    "name it in one, or pass it in HandoffMQ(types=...)"
                )
        return self._names[cls]

    def find(self, name: str) -> type | None:
        if name not in self._classes:
            self._survey()
        return self._classes.get(name) or self._classes.get(name.rpartition(":")[2])

    def require(self, name: str) -> type:
        if cls := self.find(name):
            return cls
        raise Mismatch(f"no single class named {name[:200]!r} is allowed here")

    def _survey(self) -> None:
        """Runs again on every miss, since a subclass may have been loaded since."""
        declared = self._reach(self._roots(), subclasses=False)
        classes: dict[str, type] = {}
        for group in (self._reach(declared, subclasses=True), declared):
            # Of a class that was defined twice, as in a notebook, the later one counts.
            qualified = {_qualified(cls): cls for cls in group if self._is_stored_by_name(cls)}
            by_bare_name: dict[str, list[type]] = {}
            for cls in qualified.values():
                by_bare_name.setdefault(cls.__name__, []).append(cls)
            classes |= qualified
            classes |= {name: found[0] for name, found in by_bare_name.items() if len(found) == 1}
        self._classes = classes
        self._names = {
            cls: cls.__name__ if classes.get(cls.__name__) is cls else _qualified(cls)
            for cls in classes.values()
        }

    def _is_stored_by_name(self, cls: type) -> bool:
        return cls in self.customs or issubclass(cls, Enum) or layout_of(cls) is not None

    def _reach(self, roots: Iterable[Any], *, subclasses: bool) -> list[type]:
        found: dict[type, None] = {}
        pending = [*roots, *self.customs]
        for hint in pending:
            for cls in classes_in(hint):
                if cls in found or _is_standard(cls):
                    continue
                found[cls] = None
                if is_typed_dict(cls):
                    pending.extend(class_hints(cls).values())
                    continue
                if cls not in self.customs and (layout := layout_of(cls)):
                    pending.extend(field.hint for field in layout.fields.values())
                if subclasses:
                    pending.extend(type.__subclasses__(cls))
        return list(dict.fromkeys([*found, *self.customs]))


def _qualified(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__.removesuffix(cls.__name__)}:{cls.__name__}"


def _is_standard(cls: type) -> bool:
    """`object`, `tuple` or `Sequence` in an annotation must not admit everything below it."""
    standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return standard and not (issubclass(cls, Enum) and cls.__members__) and not layout_of(cls)
