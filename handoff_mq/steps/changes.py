"""Finds what a step has changed in its arguments, and makes those changes again in place.

A step may return an object that it was given, such as the order that it picked from a list.

The handler may then change it under either name. So a replay returns that object, and no copy.
"""

import copyreg
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from handoff_mq.errors import SerializationError
from handoff_mq.steps.digests import is_immutable
from handoff_mq.steps.fingerprint import Call, Member

_REFILLED = (set, deque, bytearray)


class Change(NamedTuple):
    """One member of a call that its step has left otherwise than it found it."""

    member: str
    before: bytes
    after: bytes
    """Digests."""
    data: bytes
    version: int = 0
    """The channel's, if the member is of the channel's own class and so follows its migrations."""


def changed(call: Call) -> Iterator[tuple[str, Member, Member]]:
    """The name of each member that is not as it was, with what it was and what it is."""
    now = {n: m for n, m in call.members.items() if m.owner is None and not is_immutable(m.value)}
    for name, owner in call.objects.items():
        for attribute, value in (call.digester.attributes(owner) or {}).items():
            now[f"{name}.{attribute}"] = Member(value, b"", False, owner)
    for name, member in now.items():
        was = call.members.get(name) or Member(None, b"", False, member.owner)
        if member.value is was.value and (was.digest == b"" or is_immutable(was.value)):
            continue
        if (digest := call.digester.digest(member.value)) != was.digest:
            yield name, was, member._replace(digest=digest)


def is_incidental(member: str) -> bool:
    """Whether it may well be a client that was opened on first use, and need not be stored."""
    return member.startswith("self.") or "._" in member


def require_restorable(name: str, member: Member) -> None:
    cls = type(member.value)
    if member.owner is None and cls.__module__.partition(".")[0] == "pandas":
        raise SerializationError(f"a {cls.__name__} cannot be changed again in place", name)


def restore(call: Call, change: Change, value: Any) -> None:
    """An attribute that does not count is left alone if anything else has changed it since."""
    argument, _, attribute = change.member.partition(".")
    member, digest = call.members.get(change.member), call.digester.digest
    if not attribute:
        if member:
            _merged(call.objects.get(argument, member.value), value, digest)
    elif (owner := call.objects.get(argument)) is not None:
        current = (call.digester.attributes(owner) or {}).get(attribute)
        if argument != "self" or not member or member.counts or digest(current) == change.before:
            _set(owner, attribute, _merged(current, value, digest))


def _merged(target: Any, source: Any, digest: Callable[[Any], bytes]) -> Any:
    """`target` made equal to `source`, so that all who hold it or a part of it see the change.

    Or `source` itself, where `target` cannot change.
    """
    if type(target) is not type(source) or is_immutable(source):
        return source
    if isinstance(source, tuple):
        pairs = zip(target, source, strict=False)
        kept = [_merged(old, new, digest) is old or old == new for old, new in pairs]
        return target if all(kept) and len(target) == len(source) else source
    if isinstance(source, dict):
        items = {key: _merged(target.get(key), item, digest) for key, item in source.items()}
        target.clear()
        target.update(items)
    elif isinstance(source, list):
        target[:] = _merged_items(target, source, digest)
    elif isinstance(source, _REFILLED):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(source)
    elif type(source).__module__ == "numpy" and target.shape == source.shape:
        target[...] = source
    elif type(source).__module__.partition(".")[0] in ("numpy", "pandas"):
        return source
    else:
        slots = copyreg._slotnames(type(source))  # type: ignore[attr-defined]
        fields = getattr(source, "__struct_fields__", ())
        for name in (*getattr(source, "__dict__", ()), *slots, *fields):
            if hasattr(source, name):
                part = _merged(getattr(target, name, None), getattr(source, name), digest)
                _set(target, name, part)
    return target


def _merged_items(old: list[Any], new: list[Any], digest: Callable[[Any], bytes]) -> list[Any]:
    """An item that has only moved stays the same object, and so does one that changed in place."""
    places: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for at, item in enumerate(old):
        places[digest(item)].append(at)
    found = [same.popleft() if (same := places.get(digest(item))) else None for item in new]
    spare = set(range(len(old))).difference(found)
    return [
        old[was] if was is not None else _merged(old[at], item, digest) if at in spare else item
        for at, (was, item) in enumerate(zip(found, new, strict=True))
    ]


def _set(owner: Any, name: str, value: Any) -> None:
    """Past any validator or setter, which ran when the step made the change."""
    cls = type(owner)
    if getattr(owner, name, _set) is value:
        return None
    fields = getattr(cls, "__pydantic_fields__", None) if hasattr(cls, "model_fields") else None
    is_kept_apart = fields is not None and name not in fields and not name.startswith("__")
    if is_kept_apart or hasattr(cls, "__struct_fields__"):  # a model's extra or private attribute
        return setattr(owner, name, value)
    object.__setattr__(owner, name, value)
    if fields and name in fields:
        owner.__pydantic_fields_set__.add(name)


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
