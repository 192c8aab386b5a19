"""What tells one pydantic-ai run from another: its prompt, its history, and whom it is for."""

import uuid
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

from pydantic_ai import ModelMessage

from handoff_mq.context.attempt import Attempt
from handoff_mq.steps import scopes
from handoff_mq.steps.digests import Digester, counts

_NAMING = (str, int, uuid.UUID, Enum, PurePath)
_DEEPEST = 3
_CONTENT = ("part_kind", "tool_name", "args", "content")

_first_seen: dict[int, object] = {}
"""The identity of each object in `deps`, by its id. Its tools may have changed it since."""
_ids_given: weakref.WeakKeyDictionary[Attempt, Counter[bytes]] = weakref.WeakKeyDictionary()


def inputs_of(
    digester: Digester, prompt: object, messages: Sequence[ModelMessage], deps: object
) -> tuple[object, ...]:
    """Lists a run's inputs, without the times and ids of messages, which a replay makes anew."""
    history = [[getattr(p, name, None) for name in _CONTENT] for m in messages for p in m.parts]
    rest = [history, _identity(digester, deps, _DEEPEST)]
    return (prompt, len(messages), rest) if any(rest) else (prompt, 0)


def run_id_for(attempt: Attempt, inputs: tuple[object, ...]) -> str:
    """Makes a run's id, which is the same in every replay, in whichever order the runs start."""
    record, step = attempt.lease.record, attempt.steps.current()
    where = step.call.name if step else scopes.current(attempt).prefix
    key = attempt.digester.digest([record.latest.sha256, where, inputs])
    given = _ids_given.setdefault(attempt, Counter())
    given[key] += 1
    name = f"{record.envelope.id} {attempt.route.name} {key.hex()} {given[key]}"
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def _identity(digester: Digester, value: Any, depth: int) -> object:
    """Picks the text, integers and ids out of `deps`, as only these say whom a run is for."""
    if isinstance(value, _NAMING):
        return value
    if id(value) in _first_seen:
        return _first_seen[id(value)]
    parts: Mapping[Any, Any] = {}
    if isinstance(value, dict):
        parts = value
    elif isinstance(value, tuple):
        parts = dict(enumerate(value))
    elif held := digester.attributes(value):
        parts = {name: part for name, part in held.items() if counts(type(value), name, part)}
    found = {key: _identity(digester, part, depth - 1) for key, part in parts.items() if depth}
    identity = {key: part for key, part in found.items() if part is not None} or None
    with suppress(TypeError):  # it cannot be referred to weakly
        if parts and depth == _DEEPEST:
            weakref.finalize(value, _first_seen.pop, id(value), None)
            _first_seen[id(value)] = identity
    return identity
