"""Finds what a step has changed in its arguments, and makes those changes again in a replay.

A step may also return an object that it was given, such as the order that it picked from a list. We
call that an *alias*. The handler may then change it under either name, so a replay returns that
very object, and no copy.
"""

import copyreg
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from handoff_mq.errors import SerializationError
from handoff_mq.steps.digests import is_immutable
from handoff_mq.steps.fingerprint import Call, Member

_REFILLED = (set, deque, bytearray)


class Mutation(NamedTuple):
    """One member of a call that its step has left otherwise than it found it."""

    member: str
    before: bytes
    after: bytes
    """The member's digests before and after the step."""
    data: bytes
    version: int = 0
    """The channel's version, if the member is of its class and so follows its migrations."""


def changed(call: Call) -> Iterator[tuple[str, Member, Member]]:
    """Yields the name of each member that has changed, with what it was and what it is."""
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
    """Whether a change to the member may be left out if it cannot be stored.

    An attribute of `self`, or a private one, may well be a client that was opened on first use.
    """
    return member.startswith("self.") or "._" in member


def require_restorable(name: str, member: Member) -> None:
    cls = type(member.value)
    if member.owner is None and cls.__module__.partition(".")[0] == "pandas":
        raise SerializationError(f"a {cls.__name__} cannot be changed again in place", name)


def restore(call: Call, change: Mutation, value: Any) -> None:
    """Makes a recorded change again, in the call's own arguments.

    An attribute of `self` that is no part of the fingerprint is left alone if anything else has
    changed it since.
    """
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
    """Makes `target` equal to `source` and returns it, so that all who hold it see the change.

    The same goes for each object inside it. Where `target` cannot change, it returns `source`.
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
    indexes: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for at, item in enumerate(old):
        indexes[digest(item)].append(at)
    found = [same.popleft() if (same := indexes.get(digest(item))) else None for item in new]
    spare = set(range(len(old))).difference(found)
    return [
        old[was] if was is not None else _merged(old[at], item, digest) if at in spare else item
        for at, (was, item) in enumerate(zip(found, new, strict=True))
    ]


def _set(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute past any validator or setter, which ran when the step made the change."""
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


def find_aliases(call: Call, value: Any) -> list[list[Any]]:
    """Finds where the step's value, or an item of it, is one of the call's members or their items.

    Each alias is `[index in the value, member's name, index in the member]`. An index of None
    stands for the whole.
    """
    if is_immutable(value) or not (given := _given(call)):
        return []
    parts = [value, *_items(value)]
    aliases, returned = [], set(map(id, parts))
    for name, member in given.items():
        if id(member) in returned or not returned.isdisjoint(map(id, _items(member))):
            indexes = {id(one): at for at, one in [(None, member), *enumerate(_items(member))]}
            aliases += [
                [at - 1 if at else None, name, indexes[id(part)]]
                for at, part in enumerate(parts)
                if id(part) in indexes and not is_immutable(part)
            ]
    return aliases[:1] if aliases and aliases[0][0] is None else aliases


def restore_aliases(call: Call, aliases: Sequence[Sequence[Any]], value: Any) -> Any:
    """Returns the recorded value with the call's own objects in place of their copies.

    A copy is replaced only by an equal object, since a record that answers by name may have been
    made with other arguments.
    """
    digest, given = call.digester.digest, _given(call)
    held = {name: list(_items(member)) for name, member in given.items()}
    parts = list(_items(value))
    for at, name, index in aliases:
        if name in given and (index or 0) < max(len(held[name]), index is None):
            own = given[name] if index is None else held[name][index]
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
