"""Checks at the caller that a value from code fits the wait that it is for."""

import re
from collections.abc import Callable
from typing import Any

from handoff_mq.errors import SchemaError
from handoff_mq.model.status import Refused
from handoff_mq.state.signal_types import SignalType, find_type, is_json_shaped, tree_of, violation
from handoff_mq.steering.prompts import Prompt


def require_fit(
    name: str, prompt: Prompt, data: bytes, cls: type, signal_type: Callable[[Any], SignalType]
) -> None:
    """`data` encodes an instance of `cls`.

    A process that has the wait's classes reads the value just as the worker will. Any other goes
    by the type's JSON schema. So does one whose type has another schema, as when the wait adds
    constraints, and it reads only what that schema cannot judge.
    """
    hint, tree = find_type(prompt.type_path), tree_of(data)
    expected = hint and signal_type(hint)
    if expected and (expected.json_schema == prompt.json_schema or not is_json_shaped(tree)):
        problem = _unreadable(expected, data)
    else:
        problem = _off_schema(prompt, tree, cls)
    if problem:
        path, _, problem = problem.partition(": ")
        raise SchemaError(f"{problem}, and the wait {name!r} takes {prompt.type_name}", path)


def _unreadable(expected: SignalType, data: bytes) -> str | None:
    try:
        expected.read(data, is_json=False)
    except Refused as misfit:
        return misfit.detail
    return None


def _off_schema(prompt: Prompt, tree: Any, cls: type) -> str | None:
    if is_json_shaped(tree):
        return violation(prompt.json_schema, tree)
    is_instance = isinstance(tree, tuple) and tree[0] == "object"
    named = set(re.findall(r"\w+", f"{prompt.type_name} {prompt.json_schema}"))
    is_named = any(base.__name__.partition("[")[0] in named for base in cls.__mro__[:-1])
    is_foreign = is_instance and prompt.json_schema not in ("", "{}") and not is_named
    return f"value: it is a {cls.__name__}" if is_foreign else None
