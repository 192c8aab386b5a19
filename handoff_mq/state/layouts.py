"""How to take an instance's own state, and to put it back without running its class's code."""

import copy
import copyreg
import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from enum import Enum
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple

from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.hints import class_hints

NO_DEFAULT: Any = object()
_CONSTANT_FACTORIES = (list, dict, set, tuple, frozenset)
_set = object.__setattr__


class Field(NamedTuple):
    hint: Any
    default: Any = NO_DEFAULT
    """A constant. What a factory would make anew on each load is no default to us."""
    optional: bool = False
    """An instance may lack it altogether."""


class Contents(NamedTuple):
    values: dict[str, Any]
    """Fields, private attributes and a model's extras."""
    unset: Collection[str] = ()
    """Names that are not in a model's `model_fields_set`."""
    attributes: dict[str, Any] | None = None
    """Whatever else was assigned to the instance."""


class Layout(ABC):
    takes_extras = False
    holds_enum_values = False

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.fields = self._read_fields()
        self.names = tuple(self.fields)
        self.defaults = {
            n: f.default for n, f in self.fields.items() if f.default is not NO_DEFAULT
        }

    @abstractmethod
    def _read_fields(self) -> dict[str, Field]: ...

    @abstractmethod
    def take(self, instance: Any) -> Contents: ...

    @abstractmethod
    def make(self, contents: Contents) -> Any: ...

    def fit(self, contents: Contents, at_default: Collection[str]) -> Contents:
        """Adapt what another version of the class wrote, as far as that changes no meaning."""
        if contents.attributes and (clash := contents.attributes.keys() & self.fields.keys()):
            raise Mismatch("it is a field here, and was a stray attribute").at_field(min(clash))
        if tuple(contents.values) == self.names:
            return contents
        given, values, unset = dict(contents.values), {}, set(contents.unset)
        for name, field in self.fields.items():
            if name in given:
                values[name] = given.pop(name)
            elif field.default is not NO_DEFAULT:
                values[name] = copy.deepcopy(field.default)
                unset.add(name)
            elif not field.optional:
                raise Mismatch("the field is missing and has no constant default").at_field(name)
        for name, value in given.items():
            if name in at_default:
                continue
            if not self.takes_extras:
                raise Mismatch(f"{self.cls.__name__} has no such field").at_field(name)
            values[name] = value
        return Contents(values, unset, contents.attributes)

    def _attributes(self, held: dict[str, Any]) -> dict[str, Any] | None:
        """Undeclared attributes, less caches: those would make equal states differ."""
        return {
            name: value
            for name, value in held.items()
            if name not in self.fields
            and not name.startswith(("__pydantic_", "__orig_class__"))
            and not isinstance(getattr(self.cls, name, None), cached_property)
        } or None


def _constant(default: Any, factory: Any, missing: Any) -> Any:
    if any(factory is constant for constant in _CONSTANT_FACTORIES):
        return factory()
    return NO_DEFAULT if default is missing else default


def _pydantic_field(info: Any) -> Field:
    from pydantic_core import PydanticUndefined

    hint = Annotated[(info.annotation, *info.metadata)] if info.metadata else info.annotation
    return Field(hint, _constant(info.default, info.default_factory, PydanticUndefined))


class _Model(Layout):
    def _read_fields(self) -> dict[str, Field]:
        from pydantic_core import PydanticUndefined

        cls = self.cls
        if not cls.__pydantic_complete__:
            cls.model_rebuild(raise_errors=False)
        self.takes_extras = cls.model_config.get("extra") == "allow"
        self.holds_enum_values = cls.model_config.get("use_enum_values", False)
        fields = {name: _pydantic_field(info) for name, info in cls.model_fields.items()}
        self._public = tuple(fields)
        self._is_root = cls.__pydantic_root_model__
        slots = copyreg._slotnames(cls)  # type: ignore[attr-defined]
        self._slots = [name for name in slots if not name.startswith("__pydantic_")]
        self._private = tuple(cls.__private_attributes__)
        hints = class_hints(cls) if self._private else {}
        for name, private in cls.__private_attributes__.items():
            default = _constant(private.default, private.default_factory, PydanticUndefined)
            fields[name] = Field(hints.get(name, Any), default, private.default_factory is None)
        return fields

    def take(self, instance: Any) -> Contents:
        values, attributes = instance.__dict__, None
        for slot in self._slots:
            if hasattr(instance, slot):
                raise Fault("a model's own __slots__ cannot be stored").at_field(slot)
        if tuple(values) != self._public:
            attributes = self._attributes(values)
            values = {name: values[name] for name in self._public if name in values}
        for more in (instance.__pydantic_private__, instance.__pydantic_extra__):
            if more:
                if clash := more.keys() & values.keys():
                    raise Fault("an extra has the name of a field").at_field(min(clash))
                values = values | more
        return Contents(values, values.keys() - instance.__pydantic_fields_set__, attributes)

    def make(self, contents: Contents) -> Any:
        values, unset, attributes = contents
        instance = object.__new__(self.cls)
        fields_set = values.keys() - unset if unset else set(values)
        private = extras = None
        if self._private:
            private = {name: values.pop(name) for name in self._private if name in values}
            fields_set -= private.keys()
        if self.takes_extras:
            extras = {name: values.pop(name) for name in list(values) if name not in self.fields}
        _set(instance, "__dict__", values | attributes if attributes else values)
        _set(instance, "__pydantic_fields_set__", fields_set)
        if not self._is_root:
            _set(instance, "__pydantic_extra__", extras)
        if private is not None or not self._is_root:
            _set(instance, "__pydantic_private__", private)
        return instance


class _Dataclass(Layout):
    def _read_fields(self) -> dict[str, Field]:
        self._slots = frozenset(copyreg._slotnames(self.cls))  # type: ignore[attr-defined]
        hints = class_hints(self.cls)
        validated = getattr(self.cls, "__pydantic_fields__", {})
        fields = {}
        for field in dataclasses.fields(self.cls):
            if field.name in validated:
                fields[field.name] = _pydantic_field(validated[field.name])
                continue
            default = _constant(field.default, field.default_factory, dataclasses.MISSING)
            optional = not field.init and field.default_factory is dataclasses.MISSING
            fields[field.name] = Field(hints[field.name], default, optional)
        return fields

    def take(self, instance: Any) -> Contents:
        held = getattr(instance, "__dict__", {})
        if self._slots:
            held = held | {
                n: getattr(instance, n) for n in sorted(self._slots) if hasattr(instance, n)
            }
        if tuple(held) == self.names:
            return Contents(held)
        values = {
            name: held[name] if name in held else getattr(instance, name)
            for name in self.names
            if name in held or hasattr(instance, name)
        }
        return Contents(values, (), self._attributes(held))

    def make(self, contents: Contents) -> Any:
        try:
            instance = object.__new__(self.cls)
        except TypeError as error:
            raise Fault(f"{self.cls.__name__} cannot be rebuilt from its fields") from error
        for name, value in (contents.values | (contents.attributes or {})).items():
            if name in self._slots:
                _set(instance, name, value)
            elif hasattr(instance, "__dict__"):
                instance.__dict__[name] = value
            else:
                raise Mismatch(f"{self.cls.__name__} has no such attribute").at_field(name)
        return instance


class _NamedTuple(Layout):
    def _read_fields(self) -> dict[str, Field]:
        hints, defaults = class_hints(self.cls), self.cls._field_defaults
        return {n: Field(hints.get(n, Any), defaults.get(n, NO_DEFAULT)) for n in self.cls._fields}

    def take(self, instance: Any) -> Contents:
        if self._attributes(getattr(instance, "__dict__", {})):
            raise Fault("a named tuple with attributes besides its fields cannot be stored")
        return Contents(dict(zip(self.names, instance, strict=True)))

    def make(self, contents: Contents) -> Any:
        return tuple.__new__(self.cls, contents.values.values())


def _layout_of(cls: type) -> Layout | None:
    """None for a class that is not a pydantic model, a dataclass or a named tuple."""
    if issubclass(cls, Enum):
        return None
    pydantic = sys.modules.get("pydantic.main")
    if pydantic and issubclass(cls, pydantic.BaseModel) and cls is not pydantic.BaseModel:
        return _Model(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return _NamedTuple(cls)
    return None


layout_of: Callable[[type], Layout | None] = lru_cache(maxsize=4096)(_layout_of)
