"""Tells, without a walk in Python, that the start of a list is exactly as it was.

An agent gives each step its whole history, which only grows at the end. So a digest need not read
again the items that it has read before, provided that nothing in them has changed.
"""

import gc
from collections.abc import Sequence
from enum import Enum
from operator import is_
from types import NoneType
from typing import Any, NamedTuple

from handoff_mq.state.forms import form_of
from handoff_mq.state.layouts.models import layout_of

_SCALARS = frozenset({NoneType, bool, int, float, str, bytes})


class Snapshot(NamedTuple):
    """Some items of plain data, models and dataclasses, with all that they held at one moment."""

    items: Sequence[Any] = ()
    holders: Sequence[Any] = ()
    """Each container and instance among the items, or inside them."""
    held: Sequence[Any] = ()
    """What those referred to. It is compared by identity, since `==` takes 1 for True."""
    mutables: Sequence[Any] = ()
    copies: Sequence[Any] = ()
    """Shallow copies of the lists, sets and dicts, since `held` lacks their lengths and keys."""

    def is_start_of(self, items: Sequence[Any]) -> bool:
        return (
            _are_identical(self.items, items[: len(self.items)])
            and _are_identical(self.held, gc.get_referents(*self.holders))
            and self.mutables == self.copies
        )

    def plus(self, items: Sequence[Any]) -> "Snapshot | None":
        """Adds items. Returns None if they hold something that could change without our seeing."""
        found, queue = dict[int, Any](), list(items)
        for one in queue:
            if (cls := type(one)) in _SCALARS or id(one) in found:
                continue
            if cls in (list, dict, set, tuple, frozenset):
                queue += gc.get_referents(one)
            elif (layout := layout_of(cls)) and layout.is_from_first_release:
                queue += [getattr(one, "__dict__", None), *gc.get_referents(one)]
            elif issubclass(cls, type | Enum) or (form_of(cls) and _is_hashed_by_value(one)):
                continue  # an instance's class, or a constant such as a time
            else:
                return None
            found[id(one)] = one
        holders = list(found.values())
        mutables = [one for one in holders if type(one) in (list, dict, set)]
        added = items, holders, gc.get_referents(*holders), mutables, [m.copy() for m in mutables]
        return Snapshot(*([*old, *new] for old, new in zip(self, added, strict=True)))


def _is_hashed_by_value(value: Any) -> bool:
    """Asks the value and not its class, since a row of a NumPy array has a hash only if frozen."""
    try:
        hash(value)
    except Exception:
        return False
    cls: Any = type(value)
    return cls.__hash__ is not object.__hash__


def _are_identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))
