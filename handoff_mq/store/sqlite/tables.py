"""One namespace's tables, on a connection of ours or of the caller's. Never commits."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from handoff_mq.records.rows import ABSENT, Change, Put, Row, rows_of
from handoff_mq.store.port import check_versions
from handoff_mq.store.sources import named_queries, source

Execute = Callable[[str, Any], Any]
"""Runs a statement with parameters, and returns something with `fetchall` and `rowcount`."""


class Tables:
    """Reads and writes one namespace's tables through whichever connection it is given.

    It never commits, so the same code serves the store and an application's own transaction.
    """

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.sql = named_queries("sqlite", namespace)

    def exists(self, execute: Execute) -> bool:
        return bool(execute(self.sql["has_schema"], ()).fetchall())

    def check_format(self, execute: Execute) -> None:
        found = [version for (version,) in execute(self.sql["versions"], ()).fetchall()]
        check_versions(found, f"the SQLite namespace {self.namespace!r}")

    def create(self, execute: Execute) -> None:
        run_script(execute, source("sqlite", "schema.sql", self.namespace))

    def apply(self, execute: Execute, change: Change) -> bool:
        """Apply a change if its guards hold. The connection must already hold the write lock.

        A single put is guarded by its own statement. Several are all checked first, so that a
        refused change writes nothing.
        """
        if len(change.puts) > 1 and not all(self._holds(execute, put) for put in change.puts):
            return False
        for row, expect in change.puts:
            if expect == ABSENT:
                written = execute(self.sql["insert"], tuple(row))
            else:
                written = execute(self.sql["update"], (*row, expect))
            if not written.rowcount:
                return False
        for key in change.drops:
            execute(self.sql["drop_part"], key)
        for key, data in change.parts.items():
            execute(self.sql["put_part"], (*key, data))
        if change.erase:
            self.erase(execute, [change.erase])
        return True

    def erase(self, execute: Execute, ids: Sequence[str]) -> None:
        for statement in ("erase_records", "erase_parts"):
            execute(self.sql[statement], (json.dumps(ids),))

    def _holds(self, execute: Execute, put: Put) -> bool:
        found = execute(self.sql["token"], (put.row.id, put.row.kind)).fetchall()
        return put.expect == (found[0][0] if found else ABSENT)

    def read(self, execute: Execute, ids: Sequence[str]) -> list[Row]:
        return as_rows(execute(self.sql["read"], (json.dumps(list(ids)),)))

    def load(self, execute: Execute, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        found = execute(self.sql["load"], (json.dumps(list(parts)),)).fetchall()
        return [
            data if data is None or type(data) is bytes else _as_bytes(data) for (data,) in found
        ]


def as_rows(cursor: Any) -> list[Row]:
    rows = rows_of(cursor.fetchall())
    return [r if type(r.body) is bytes else r._replace(body=_as_bytes(r.body)) for r in rows]


def _as_bytes(value: object) -> bytes:
    """SQLite lets any column hold any type, and an edit by hand easily turns a blob into text."""
    return value if type(value) is bytes else str(value).encode(errors="replace")


def run_script(execute: Execute, script: str) -> None:
    """Run statements one by one, because `executescript` would commit the open transaction."""
    for statement in script.split(";"):
        if statement.strip():
            execute(statement, ())
