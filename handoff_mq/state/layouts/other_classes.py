"""Layouts for attrs classes, msgspec structs, and subclasses of the built-in types."""

import sys
from typing import Any

import typing_extensions

from handoff_mq.state.class_names import is_secret
from handoff_mq.state.faults import Fault, Mismatch
from handoff_mq.state.forms import form_of
from handoff_mq.state.hints import class_hints
from handoff_mq.state.layouts.layout import Contents, Field, Layout, PlainLayout, constant_default
from handoff_mq.state.packages import SDKS

_VALUE = "__value__"
_IMMUTABLE_TYPE = 1 << 8  # A class that is written in C has this flag.
_COPIES: dict[type, Any] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
    list: list.copy,
    dict: lambda mapping: dict(dict.items(mapping)),
}


def _default_of(declared: Any, missing: Any) -> Any:
    """Both attrs and msgspec declare a default either as a value or as a wrapped factory."""
    factory = getattr(declared, "factory", None)
    return constant_default(missing if factory else declared, factory, missing)


class _Attrs(PlainLayout):
    """The layout of an attrs class. Its converters and validators do not run."""

    def read_fields(self) -> dict[str, Field]:
        attr, hints, fields = sys.modules["attr"], class_hints(self.cls), {}
        for one in self.cls.__attrs_attrs__:
            optional = not (one.init or getattr(one.default, "factory", None))
            default = _default_of(one.default, attr.NOTHING)
            fields[one.name] = Field(hints.get(one.name, Any), default, optional)
        return fields


class _Struct(Layout):
    """The layout of a msgspec struct."""

    def read_fields(self) -> dict[str, Field]:
        missing, hints = sys.modules["msgspec"].NODEFAULT, class_hints(self.cls)
        names = self.cls.__struct_fields__
        defaults = dict(zip(reversed(names), reversed(self.cls.__struct_defaults__), strict=False))
        return {
            name: Field(hints.get(name, Any), _default_of(defaults.get(name, missing), missing))
            for name in names
        }

    def take(self, instance: Any) -> Contents:
        values = {name: getattr(instance, name) for name in self.names}
        return Contents(values, (), self.undeclared_attributes(getattr(instance, "__dict__", {})))

    def make(self, contents: Contents) -> Any:
        """A struct cannot be made without its `__post_init__`, so what that sets is undone."""
        try:
            instance = self.cls(**contents.values)
        except Exception as error:
            raise Mismatch(f"making a {self.cls.__name__} raised {type(error).__name__}") from error
        for name, value in contents.values.items():
            sys.modules["msgspec"].structs.force_setattr(instance, name, value)
        if contents.attributes:
            vars(instance).update(contents.attributes)
        return instance


class _SdkValue(PlainLayout):
    """An SDK's plain class that compares by value, such as LangGraph's `Send`."""

    def read_fields(self) -> dict[str, Field]:
        return {}


class _BuiltIn(PlainLayout):
    """A subclass of `str`, `dict` or the like: its plain value, and any attributes."""

    def read_fields(self) -> dict[str, Field]:
        self._base: Any = next(base for base in self.cls.__mro__ if base in _COPIES)
        return {_VALUE: Field(Any)}

    def take(self, instance: Any) -> Contents:
        attributes = self.undeclared_attributes(self.all_attributes(instance))
        return Contents({_VALUE: _COPIES[self._base](instance)}, (), attributes)

    def make(self, contents: Contents) -> Any:
        value = contents.values[_VALUE]
        if type(value) is not self._base:
            raise Mismatch(f"expected {self._base.__name__}, found {type(value).__name__}")
        instance: Any = self._base.__new__(self.cls, value)
        if type(value) in (list, dict):
            self._base.__init__(instance, value)
        return self.set_attributes(instance, contents.attributes or {})


class _SdkContainer(Layout):
    """The layout of an SDK's list or dict that has live parts.

    It stores only the arguments that the class's `__reduce__` gives for making it again.
    """

    def read_fields(self) -> dict[str, Field]:
        return {_VALUE: Field(Any)}

    def take(self, instance: Any) -> Contents:
        maker, arguments, *more = instance.__reduce_ex__(4)
        if maker is not self.cls or any(more):
            raise Fault(f"{self.cls.__name__} cannot be stored exactly; convert it first")
        return Contents({_VALUE: list(arguments)})

    def make(self, contents: Contents) -> Any:
        return self.cls(*contents.values[_VALUE])


def other_layout(cls: type) -> Layout | None:
    """The layout of a class that is not a model, dataclass or named tuple, if it has one."""
    if form_of(cls) or is_secret(cls):
        return None
    if "attr" in sys.modules and "__attrs_attrs__" in vars(cls):
        return _Attrs(cls)
    if (msgspec := sys.modules.get("msgspec")) and issubclass(cls, msgspec.Struct):
        return _Struct(cls)
    # A base that is written in C may hold more than we would see.
    in_c = [base for base in cls.__mro__[:-1] if base.__flags__ & _IMMUTABLE_TYPE]
    is_built_in = len(in_c) == 1 and in_c[0] in _COPIES and in_c[0] is not cls
    if is_built_in and not typing_extensions.is_typeddict(cls):
        remakes_itself = SDKS.has(cls) and vars(cls).keys() & {"__reduce__", "__reduce_ex__"}
        return _SdkContainer(cls) if remakes_itself else _BuiltIn(cls)
    is_value = not in_c and "__eq__" in vars(cls) and SDKS.has(cls)
    return _SdkValue(cls) if is_value else None
