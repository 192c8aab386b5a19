"""The Lua scripts, and the arguments and replies that they speak."""

from collections.abc import Sequence
from typing import Any

from handoff_mq.records.rows import Change, Row
from handoff_mq.store.sources import source

Argument = str | bytes | int


def key_prefix(namespace: str) -> str:
    return f"{{{namespace}}}:"


def script(name: str, *, when_full: bool = True, folder: str = "redis") -> str:
    """A script's whole text. Without `when_full`, a Redis that is out of memory refuses it."""
    shebang = "#!lua flags=allow-oom" if when_full else "#!lua"
    return f"{shebang}\n{source('redis', 'common.lua')}\n{source(folder, f'{name}.lua')}"


def change_arguments(changes: Sequence[Change]) -> list[Argument]:
    """Flatten changes into the order in which `apply_change` in `common.lua` reads them."""
    arguments: list[Argument] = []
    for puts, parts, drops, erase in changes:
        arguments += (len(puts), len(drops), len(parts), erase or "")
        for row, expect in puts:
            expires_at = "" if row.expires_at is None else row.expires_at
            member = f"{row.id}:{row.kind}"
            arguments += (member, expect, row.queue, row.due_at, expires_at, row.token, row.body)
        for key in drops:
            arguments += key
        for key, data in parts.items():
            arguments += (*key, data)
    return arguments


def as_rows(reply: list[Any]) -> list[Row]:
    rows = []
    for member, queue, due_at, expires_at, token, body in reply:
        id_, kind = member.decode().split(":")
        expiry = int(expires_at) if expires_at else None
        rows.append(Row(id_, kind, queue.decode(), int(due_at), expiry, int(token), body))
    return rows
