"""The layouts of pydantic models, dataclasses and named tuples, and which one a class has."""

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Collection
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any

from handoff_mq.state.faults import Fault
from handoff_mq.state.hints import class_hints
from handoff_mq.state.layouts import layout
from handoff_mq.state.layouts.layout import Contents, Field, Layout, PlainLayout, constant_default
from handoff_mq.state.layouts.other_classes import other_layout
from handoff_mq.state.packages import SDKS

_EXTRA = "\0extra"
_set = object.__setattr__


def _pydantic_field(info: Any) -> Field:
    from pydantic_core import PydanticUndefined

    hint = Annotated[(info.annotation, *info.metadata)] if info.metadata else info.annotation
    return Field(hint, constant_default(info.default, info.default_factory, PydanticUndefined))


class _Model(Layout):
    """The layout of a pydantic model, with its private attributes and extras. No validator runs."""

    is_from_first_release = True

    def read_fields(self) -> dict[str, Field]:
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
            default = constant_default(private.default, private.default_factory, PydanticUndefined)
            fields[name] = Field(hints.get(name, Any), default, private.default_factory is None)
        return fields

    def take(self, instance: Any) -> Contents:
        values, attributes = instance.__dict__, None
        for slot in self._slots:
            if hasattr(instance, slot):
                raise Fault("a model's own __slots__ cannot be stored").at_field(slot)
        if tuple(values) != self._public:
            attributes = self.undeclared_attributes(values)
            values = {name: values[name] for name in self._public if name in values}
        for more in (instance.__pydantic_private__, instance.__pydantic_extra__):
            if more:
                if clash := more.keys() & values.keys():
                    more = self._renamed(more, clash)
                values = values | more
        return Contents(values, values.keys() - instance.__pydantic_fields_set__, attributes)

    def _renamed(self, extras: dict[str, Any], clash: Collection[str]) -> dict[str, Any]:
        """Renames extras that have a field's name. Only an SDK's model may have such extras."""
        if not SDKS.has(self.cls):
            raise Fault("an extra has the name of a field; rename one").at_field(min(clash))
        return {name + _EXTRA if name in clash else name: item for name, item in extras.items()}

    def make(self, contents: Contents) -> Any:
        values, unset, attributes = contents
        instance = object.__new__(self.cls)
        fields_set = values.keys() - unset if unset else set(values)
        private = extras = None
        if self._private:
            private = {name: values.pop(name) for name in self._private if name in values}
            fields_set -= private.keys()
        if self.takes_extras:
            names = [name for name in values if name not in self.fields]
            extras = {name.removesuffix(_EXTRA): values.pop(name) for name in names}
        _set(instance, "__dict__", values | attributes if attributes else values)
        _set(instance, "__pydantic_fields_set__", fields_set)
        if not self._is_root:
            _set(instance, "__pydantic_extra__", extras)
        if private is not None or not self._is_root:
            _set(instance, "__pydantic_private__", private)
        return instance


class _Dataclass(PlainLayout):
    """The layout of a standard or pydantic dataclass. Its `__post_init__` does not run."""

    is_from_first_release = True

    def read_fields(self) -> dict[str, Field]:
        hints = class_hints(self.cls)
        validated = getattr(self.cls, "__pydantic_fields__", {})
        fields = {}
        for field in dataclasses.fields(self.cls):
            if field.name in validated:
                fields[field.name] = _pydantic_field(validated[field.name])
                continue
            default = constant_default(field.default, field.default_factory, dataclasses.MISSING)
            optional = not field.init and field.default_factory is dataclasses.MISSING
            fields[field.name] = Field(hints[field.name], default, optional)
        return fields


class _NamedTuple(Layout):
    """The layout of a named tuple, which is refused if it has attributes besides its fields."""

    is_from_first_release = True

    def read_fields(self) -> dict[str, Field]:
        hints, defaults = class_hints(self.cls), self.cls._field_defaults
        names = self.cls._fields
        return {n: Field(hints.get(n, Any), defaults.get(n, layout.NO_DEFAULT)) for n in names}

    def take(self, instance: Any) -> Contents:
        if self.undeclared_attributes(getattr(instance, "__dict__", {})):
            raise Fault("a named tuple with attributes besides its fields cannot be stored")
        return Contents(dict(zip(self.names, instance, strict=True)))

    def make(self, contents: Contents) -> Any:
        return tuple.__new__(self.cls, contents.values.values())


def _layout_of(cls: type) -> Layout | None:
    """None for a class whose instances cannot be taken apart into fields."""
    if issubclass(cls, Enum | BaseException):
        return None
    pydantic = sys.modules.get("pydantic.main")
    if pydantic and issubclass(cls, pydantic.BaseModel) and cls is not pydantic.BaseModel:
        return _Model(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return _NamedTuple(cls)
    return other_layout(cls)


layout_of: Callable[[type], Layout | None] = lru_cache(maxsize=16_384)(_layout_of)
