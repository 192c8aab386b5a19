"""One namespace's tables, on a connection of ours or of the caller's. Never commits."""

import json
from collections.abc import Sequence
from sqlite3 import Cursor

from handoff_mq.model.rows import ABSENT, Change, Put, Row
from handoff_mq.stores.port import SCHEMA_VERSION, check_version
from handoff_mq.stores.sources import named_queries, source


class Tables:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.sql = named_queries("sqlite", namespace)

    def is_current(self, db: Cursor) -> bool:
        if not db.execute(self.sql["has_schema"]).fetchall():
            return False
        [(version,)] = db.execute(self.sql["version"]).fetchall()
        check_version(version, f"the SQLite namespace {self._namespace!r}")
        return bool(version == SCHEMA_VERSION)

    def create(self, db: Cursor) -> None:
        run_script(db, source("sqlite", "schema.sql", self._namespace))

    def apply(self, db: Cursor, change: Change) -> bool:
        """The connection must hold the write lock."""
        if len(change.puts) > 1 and not all(self._holds(db, put) for put in change.puts):
            return False
        for row, expect in change.puts:
            if expect == ABSENT:
                db.execute(self.sql["insert"], row)
            else:
                db.execute(self.sql["update"], (*row, expect))
            if not db.rowcount:
                return False
        if change.drops:
            db.executemany(self.sql["drop_part"], change.drops)
        for key, data in change.parts.items():
            db.execute(self.sql["put_part"], (*key, data))
        if change.erase:
            db.execute(self.sql["erase_records"], (change.erase,))
            db.execute(self.sql["erase_parts"], (change.erase,))
        return True

    def _holds(self, db: Cursor, put: Put) -> bool:
        found = db.execute(self.sql["token"], (put.row.id, put.row.kind)).fetchall()
        return put.expect == (found[0][0] if found else ABSENT)

    def read(self, db: Cursor, ids: Sequence[str]) -> list[Row]:
        return as_rows(db.execute(self.sql["read"], (json.dumps(list(ids)),)))

    def load(self, db: Cursor, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        found = [db.execute(self.sql["load"], key).fetchall() for key in parts]
        return [_as_bytes(rows[0][0]) if rows else None for rows in found]


def as_rows(cursor: Cursor) -> list[Row]:
    return [Row._make((*row[:-1], _as_bytes(row[-1]))) for row in cursor.fetchall()]


def _as_bytes(value: object) -> bytes:
    """SQLite lets any column hold any type, and an edit by hand easily turns a blob into text."""
    return value if type(value) is bytes else str(value).encode(errors="replace")


def run_script(db: Cursor, script: str) -> None:
    # `executescript` would commit the open transaction.
    for statement in script.split(";"):
        if statement.strip():
            db.execute(statement)
