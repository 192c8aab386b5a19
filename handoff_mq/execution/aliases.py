"""A step may return an object that it was given, such as the order that it picked from a list.

The handler may then change it under either name. So a replay returns that object, and no copy.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from handoff_mq.execution.digests import is_immutable
from handoff_mq.execution.fingerprint import Call


def found(call: Call, value: Any) -> list[list[Any]]:
    """Of the value and its items, among the members and theirs. A place of None is the whole."""
    if is_immutable(value) or not (given := _given(call)):
        return []
    parts = [value, *_items(value)]
    aliases, returned = [], set(map(id, parts))
    for name, member in given.items():
        if id(member) in returned or not returned.isdisjoint(map(id, _items(member))):
            places = {id(one): at for at, one in [(None, member), *enumerate(_items(member))]}
            aliases += [
                [at - 1 if at else None, name, places[id(part)]]
                for at, part in enumerate(parts)
                if id(part) in places and not is_immutable(part)
            ]
    return aliases[:1] if aliases and aliases[0][0] is None else aliases


def restored(call: Call, aliases: Sequence[Sequence[Any]], value: Any) -> Any:
    """Each part is replaced only by an equal one, as the record may be answering by name."""
    digest, given = call.digester.digest, _given(call)
    held = {name: list(_items(member)) for name, member in given.items()}
    parts = list(_items(value))
    for at, name, place in aliases:
        if name in given and (place or 0) < max(len(held[name]), place is None):
            own = given[name] if place is None else held[name][place]
            if at is None:
                return own if digest(own) == digest(value) else value
            parts[at] = own if digest(own) == digest(parts[at]) else parts[at]
    if type(value) is dict:
        return dict(zip(value, parts, strict=True))
    return type(value)(parts) if type(value) in (list, tuple) else value


def _given(call: Call) -> dict[str, Any]:
    members = {name: one.value for name, one in call.members.items()}
    return {name: v for name, v in members.items() if not is_immutable(v)} | call.objects


def _items(value: Any) -> Iterable[Any]:
    return value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
