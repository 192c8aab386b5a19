"""A faster `_replace`, for the wide named tuples that every handoff copies several times."""

from typing import Any, TypeVar

C = TypeVar("C", bound=type[tuple[Any, ...]])


def quick_replace(cls: C) -> C:
    places = {name: place for place, name in enumerate(vars(cls)["_fields"])}

    def replace(self: tuple[Any, ...], /, **changes: Any) -> tuple[Any, ...]:
        values = list(self)
        for name, value in changes.items():
            values[places[name]] = value
        return tuple.__new__(cls, values)

    setattr(cls, "_replace", replace)  # noqa: B010 - mypy does not know that it has one
    return cls
