"""Named tuples as arrays. A newer service may add elements, which its signature covers."""

from operator import attrgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])


class ArrayLayout(Generic[T]):
    """Reads and writes one class by the given positions, and keeps the elements past them.

    Those ride on an instance of a subclass, so the usual value carries nothing for them, and
    they take no part in comparisons. A copy made with `_replace` is a new value, without them.
    """

    def __init__(self, cls: type[T], fields: tuple[str, ...]) -> None:
        if vars(cls)["_fields"][: len(fields)] != fields:
            raise TypeError(f"{cls.__name__} must begin with its stored fields, {fields}")
        self._cls = cls
        self._count = len(fields)
        self._values = attrgetter(*fields)
        self._longer = type(cls.__name__, (cls,), {"added": ()})

    def read(self, array: Any) -> T:
        """Raises `TypeError` if it is no array, or lacks an element that has no default."""
        if type(array) is not list:
            raise TypeError(f"a {self._cls.__name__} is an array, not {type(array).__name__}")
        if not (added := array[self._count :]):
            return self._cls(*array)
        value = self._longer(*array[: self._count])
        value.added = added
        return value  # type: ignore[no-any-return]

    def write(self, value: T) -> list[Any]:
        if type(value) is self._longer:
            return [*self._values(value), *value.added]  # type: ignore[attr-defined]
        return [*self._values(value)]
