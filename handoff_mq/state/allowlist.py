"""The classes that a stored value may hold. A payload can name one of these, and nothing else.

`AllowList` serves a state, `OpenList` a signal or the inside of an SDK's object, `StepList` a
step's value, and `LoadedClasses` a recorded error.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from handoff_mq.state import class_names
from handoff_mq.state.class_names import (
    generic_origin,
    is_importable,
    namespace,
    qualified,
    split,
    subclasses,
)
from handoff_mq.state.faults import Mismatch
from handoff_mq.state.layouts.models import layout_of
from handoff_mq.state.packages import Packages
from handoff_mq.state.reach import Reach, survey
from handoff_mq.state.versions import Versions


class Custom(NamedTuple):
    """An encode and decode pair that the application registered for one class."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


@dataclass(eq=False)
class Declarations:
    """What an application has declared about its classes. All of its channels share this."""

    packages: Packages = field(default_factory=Packages)
    customs: dict[type, Custom] = field(default_factory=dict)
    versions: Versions = field(default_factory=Versions)
    audit: Callable[[type], None] | None = None
    """A sandbox's check of each class that is stored although no annotation names it."""


class AllowList:
    """Turns a class into its stored name and back, and refuses a class that is not allowed.

    It allows the classes that some annotations reach, their loaded subclasses, the registered
    classes, and the classes of the listed packages.
    """

    def __init__(self, roots: Callable[[], Iterable[Any]], declarations: Declarations) -> None:
        self.declarations = declarations
        self.customs = declarations.customs
        self.packages = declarations.packages
        self._roots = roots
        self._survey = Reach({}, {}, ())
        self._unreached: set[type] = set()
        self._found: dict[str, type] = {}

    @cached_property
    def opened(self) -> "AllowList":
        """The wider list that applies inside an SDK's object, such as a reply's parsed output."""
        return OpenList(self)

    def name_of(self, cls: type) -> str:
        """The name to store for a class. Raises `Mismatch` if the class is not allowed."""
        name = self._survey.names.get(cls) or self.reached_name(cls)
        if name is None and self.packages.has(cls):
            self.require_findable(cls)
        # Of two parametrised classes that print alike, the survey keeps one, so the origin counts.
        elif name is None and generic_origin(cls) not in self._survey.names:
            raise Mismatch(_unreached(cls))
        if self.declarations.audit:
            self.audit(cls)
        return name or qualified(cls)

    def require_findable(self, cls: type) -> None:
        """Raises if a fresh process would not have this class, which no annotation reaches."""
        if not is_importable(cls):
            raise Mismatch(made_at_run_time(cls))

    def check_exception(self, cls: type) -> None:
        """An exception may be of any class that the receiver has loaded."""
        self.audit(cls)

    def audit(self, cls: type) -> None:
        """Runs the sandbox's check, if there is one, on a class that no annotation names."""
        if self.declarations.audit and cls not in self._survey.declared:
            self.declarations.audit(cls)

    def reached_name(self, cls: type) -> str | None:
        """The name of the class if the annotations reach it, and otherwise None."""
        if cls not in self._survey.names and (cls not in self._unreached or cls in self.customs):
            self._survey_again()
            if cls not in self._survey.names and is_importable(cls) and self.packages.has(cls):
                self._unreached.add(cls)
        return self._survey.names.get(cls)

    def find(self, name: str) -> type | None:
        """The allowed class that has this stored name, or None."""
        if cls := self._survey.classes.get(name) or self._found.get(name):
            return cls
        self._survey_again()
        module, outer, bare = split(name)
        cls = self._survey.classes.get(name)
        if cls is None and (ours := class_names.own_class(module, outer + bare)):
            cls = self._survey.classes.get(qualified(ours))
        if cls is None and "[" in bare:
            origin = self.find(name.partition("[")[0])
            cls = origin and class_names.parametrised(origin, bare, self.type_argument)
        elif cls is None:
            cls = self._listed(module, outer + bare) if module else self._load_lazily(bare)
        if cls:
            self._found[name] = cls
        return cls or self._if_moved(module, self._survey.classes.get(bare))

    def _if_moved(self, module: str, same_name: type | None) -> type | None:
        """Takes a class of the same name for one that has moved, unless it has left an SDK."""
        is_sdks = self.packages.package_of(module) is not None
        return None if is_sdks and same_name and not self.packages.has(same_name) else same_name

    def require(self, name: str) -> type:
        if cls := self.find(name):
            return cls
        package = self.packages.package_of(split(name).module)
        advice = "if it was renamed, raise the channel's version and add a migration"
        if package and package not in sys.modules:
            advice = f"import {package} at the top of the application, or list it in types="
        raise Mismatch(f"no single class named {name[:200]!r} is allowed here; {advice}")

    def _listed(self, module: str, qualname: str) -> type | None:
        self.packages.load(module, may_be_first=False)
        cls = class_names.in_module(module, qualname)
        return cls if cls and self.packages.has(cls) and _is_stored_by_name(cls) else None

    def _survey_again(self) -> None:
        """Runs after every failed lookup, since a subclass may have been loaded meanwhile."""
        self._survey = survey([*self._roots()], self.customs)

    def _load_lazily(self, bare: str) -> type | None:
        """Finds an SDK's subclass that the sender had, but that the SDK loads on first use."""
        modules = {cls.__module__ for cls in self._survey.declared if self.packages.has(cls)}
        parents = {m.rsplit(".", n)[0] for m in modules for n in range(m.count(".") + 1)}
        for parent in sorted(filter(self.packages.package_of, parents), key=len, reverse=True):
            if not bare.startswith("_") and _module_has_class(parent, bare):
                self._survey_again()
                return self._survey.classes.get(bare)
        return None

    def type_argument(self, bare: str) -> type | None:
        return self._survey.classes.get(bare) or _loaded_by_bare_name(bare, self.packages)


class OpenList(AllowList):
    """Allows any loaded class that the codec can take apart.

    A class that the `known` list reaches is stored under the name which that list gives it.
    """

    def __init__(self, known: AllowList, *, may_import_sdks: bool = False) -> None:
        super().__init__(tuple, known.declarations)
        self._known = known
        self._may_import_sdks = may_import_sdks
        self._named: dict[type, str] = {}

    @property
    def opened(self) -> AllowList:
        return self

    def name_of(self, cls: type) -> str:
        if self.declarations.audit:
            self.audit(cls)
        if (name := self._named.get(cls)) is None:
            if (name := self._known.reached_name(cls)) is None:
                self.require_findable(cls)
                self._found[name := qualified(cls)] = cls
            if is_importable(cls):  # A function may make a new class each time that it runs.
                self._named[cls] = name
        return name

    def audit(self, cls: type) -> None:
        self._known.reached_name(cls)
        self._known.audit(cls)

    def find(self, name: str) -> type | None:
        if cls := self._found.get(name):
            return cls
        module, outer, bare = split(name)
        if module and "[" in bare:
            origin = self.find(name.partition("[")[0])
            cls = origin and class_names.parametrised(origin, bare, self._known.type_argument)
        elif module:
            self.packages.load(module, may_be_first=self._may_import_sdks)
            cls = class_names.in_module(module, outer + bare) or _made_by_a_function(name)
        cls = cls or self._known.find(name)
        cls = cls or self._if_moved(module, _loaded_by_bare_name(bare, self.packages))
        if cls is None or not (cls in self.customs or _is_stored_by_name(cls)):
            return None
        self._found[name] = cls
        return cls

    def require(self, name: str) -> type:
        if cls := self.find(name):
            return cls
        raise Mismatch(
            f"no single class named {name[:200]!r} is loaded; import its module at the top of the "
            "application, and if it was renamed, keep the old name there as an alias"
        )


class LoadOrder:
    """The modules and classes of this process, in the order in which we first saw them."""

    def __init__(self) -> None:
        self.modules: dict[str, int] = {}
        self.classes: dict[int, type] = {}

    def update(self) -> tuple[int, int]:
        """Notes what has been loaded since, and returns the counts of modules and of classes."""
        for name in sys.modules.keys() - self.modules.keys():
            self.modules[name] = len(self.modules)
        self.classes.update((id(cls), cls) for cls in subclasses(object))
        return len(self.modules), len(self.classes)


class StepList(OpenList):
    """Allows in a step's value only the classes that a retry in a fresh process would have.

    A retry runs the handler up to a recorded step, but does not run the step's function. So it has
    the classes that were loaded before that function first ran, and those in its arguments.
    """

    def __init__(self, known: AllowList, loaded: LoadOrder) -> None:
        super().__init__(known, may_import_sdks=True)
        self._loaded = loaded
        self._module_count, self._class_count = loaded.update()
        self._independent: set[str] = set()
        """Classes that the function did not make or import.

        They go by name, since a handler may make a class anew for each handoff.
        """

    def allow_arguments(self, classes: Iterable[type]) -> None:
        """Allows classes that the handler passes to the function, such as a reply's schema."""
        if new := [cls for cls in classes if qualified(cls) not in self._independent]:
            self._independent.update(map(qualified, [*new, *survey(new, ()).declared]))

    def audit(self, cls: type) -> None:
        """Does nothing, because `require_findable` already refuses all that a sandbox would."""

    def check_exception(self, cls: type) -> None:
        self.require_findable(cls)

    def require_findable(self, cls: type) -> None:
        cls = generic_origin(cls)
        if qualified(cls) in self._independent:
            return None
        if not is_importable(cls):
            return self._require_made_earlier(cls)
        is_early = self._loaded.modules.get(cls.__module__, self._module_count) < self._module_count
        if not (is_early or self.packages.has(cls)):
            raise Mismatch(
                f"{cls.__module__} was first imported by this step, so a retry in a fresh process "
                f"would not have {cls.__name__}; import it at the top, or list it in types="
            )

    def _require_made_earlier(self, cls: type) -> None:
        name = qualified(cls)
        earlier = islice(self._loaded.classes.copy().values(), self._class_count)
        if not any(one.__name__ == cls.__name__ and qualified(one) == name for one in earlier):
            raise Mismatch(made_at_run_time(cls))
        self._independent.add(name)


class LoadedClasses(AllowList):
    """Lets the codec store the enums, dataclasses and models of any loaded class."""

    def __init__(self, versions: Versions | None = None) -> None:
        super().__init__(tuple, Declarations(versions=versions or Versions()))
        self._by_name: dict[str, type | None] = {}

    @property
    def opened(self) -> AllowList:
        return self

    def name_of(self, cls: type) -> str:
        return class_names.name_of(cls)

    def find(self, name: str) -> type | None:
        if name not in self._by_name:
            self._by_name[name] = class_names.find_class(name)
        return self._by_name[name]


def _unreached(cls: type) -> str:
    advice = "name it in one, or pass it in HandoffMQ(types=...)"
    if (layout := layout_of(cls)) and not layout.is_from_first_release:
        advice += "; or convert it, or use mq.register_type"
    return f"no annotation reaches the class {cls.__qualname__}; {advice}"


def made_at_run_time(cls: type) -> str:
    return (
        f"the class {generic_origin(cls).__name__} is made by a function, so a fresh process would "
        "not have it; define it at the top of a module, or convert the value to a dict or tuple"
    )


def registered_base(cls: type, customs: Collection[type]) -> type | None:
    return next((base for base in cls.__mro__ if base in customs), None)


def _is_stored_by_name(cls: type) -> bool:
    return issubclass(cls, Enum) or layout_of(cls) is not None


def _loaded_by_bare_name(bare: str, packages: Packages) -> type | None:
    """The only loaded class of that name, or None. The application's come before a library's."""
    found = [c for c in subclasses(object) if c.__name__ == bare]
    found = [cls for cls in found if _is_stored_by_name(cls) or issubclass(cls, dict)]
    own = [cls for cls in found if not packages.has(cls) and not _is_installed(cls)]
    candidates = {qualified(cls): cls for cls in own or found}
    return candidates.popitem()[1] if len(candidates) == 1 else None


def _is_installed(cls: type) -> bool:
    file = namespace(sys.modules.get(cls.__module__)).get("__file__") or ""
    return "-packages" in file or cls.__module__.partition(".")[0] in sys.stdlib_module_names


def _made_by_a_function(name: str) -> type | None:
    """The newest class of that name, since a function makes another each time that it runs."""
    bare = split(name).bare
    found = [c for c in subclasses(object) if c.__name__ == bare]
    return next((cls for cls in reversed(found) if qualified(cls) == name), None)


def _module_has_class(module: str, name: str) -> bool:
    """Whether a module has the class, which it may import on being asked."""
    try:
        return isinstance(getattr(sys.modules.get(module), name, None), type)
    except ImportError:
        return False
