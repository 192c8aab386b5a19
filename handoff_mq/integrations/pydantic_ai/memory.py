"""What a pydantic-ai run holds in memory besides `deps`, and a replay would not have."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel
from pydantic_ai import RunContext

from handoff_mq.errors import Reject


def parts_of(*wholes: Any) -> list[Any]:
    """The capabilities in capabilities, or the toolsets in toolsets."""
    found: list[Any] = []
    for whole in filter(None, wholes):
        whole.apply(found.append)
    return found


def generated_fields(value: Any) -> Iterator[tuple[object, str]]:
    """Each field that a `default_factory` may have filled, such as an id, with its owner."""
    factories: dict[str, object] = {}
    if isinstance(value, BaseModel):
        fields, given = type(value).model_fields, value.model_fields_set
        factories = {n: None if n in given else f.default_factory for n, f in fields.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):  # its default may be a `pydantic.Field`
            factories[field.name] = getattr(field.default, "default_factory", field.default_factory)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from generated_fields(item)
    for name, factory in factories.items():
        if factory in (None, dataclasses.MISSING, list, dict, set, tuple):
            yield from generated_fields(getattr(value, name, None))
        else:
            yield value, name


@contextmanager
def history_unchanged(ctx: RunContext[Any]) -> Iterator[None]:
    """Put it around a tool. `ctx` must be the tool's own."""

    def contents() -> list[object]:
        return [getattr(part, "content", part) for one in ctx.messages for part in one.parts]

    messages, before = ctx.messages, contents()
    ctx.messages = messages.copy()  # the run may go on while a cancelled tool finishes
    try:
        yield
        if contents() != before:
            raise Reject(
                f"the tool {ctx.tool_name!r} has changed ctx.messages, which a replay could not "
                "do again; change the history in a ProcessHistory, or add to it with ctx.enqueue"
            )
    finally:
        ctx.messages = messages
