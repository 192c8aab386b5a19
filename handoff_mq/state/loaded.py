"""Finds a class again by its stored name, among the classes that this process has loaded."""

import sys
from pathlib import Path

from handoff_mq.state.allowlist import AllowList, Declarations
from handoff_mq.state.class_names import in_module, namespace, subclasses
from handoff_mq.state.versions import Versions

STAND_IN = "__handoff_stand_in__"
"""Marks a subclass that was made to stand in for its parent, and has its parent's name."""


def stands_in_for(cls: type, parent: type) -> bool:
    return STAND_IN in vars(cls) and cls.__base__ is parent


def name_of(cls: type) -> str:
    """A name such as "shop.errors:Declined". A script's class has two modules, joined by "|"."""
    return f"{'|'.join(_modules(cls))}:{cls.__qualname__}"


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


class LoadedClasses(AllowList):
    """Lets the codec store the enums, dataclasses and models of any loaded class."""

    def __init__(self, versions: Versions | None = None) -> None:
        super().__init__(tuple, Declarations(versions=versions or Versions()))
        self._by_name: dict[str, type | None] = {}

    @property
    def opened(self) -> AllowList:
        return self

    def name_of(self, cls: type) -> str:
        return name_of(cls)

    def find(self, name: str) -> type | None:
        if name not in self._by_name:
            self._by_name[name] = find_class(name)
        return self._by_name[name]


def _modules(cls: type) -> list[str]:
    """The names of a class's module. A script has two, as another process may import it by name."""
    if cls.__module__ not in ("__main__", "__mp_main__"):
        return [str(cls.__module__)]
    main = namespace(sys.modules.get(cls.__module__))
    if spec := main.get("__spec__"):
        return ["__main__", spec.name]
    return ["__main__", Path(main.get("__file__") or "__main__").stem]
