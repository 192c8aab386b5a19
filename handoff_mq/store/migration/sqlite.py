"""The migration on SQLite. Each step is one transaction, under the write lock."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from handoff_mq.records.rows import Row
from handoff_mq.store.migration import format_1
from handoff_mq.store.port import OlderFormat
from handoff_mq.store.sources import named_queries
from handoff_mq.store.sqlite.database import Database
from handoff_mq.store.sqlite.tables import Execute, Tables, as_rows, run_script

T = TypeVar("T")


class _Steps:
    """The steps, on a connection that holds the write lock."""

    def __init__(self, tables: Tables, execute: Execute) -> None:
        self._tables = tables
        self._execute = execute
        self._sql = named_queries("migration", tables.namespace, "sqlite.sql")
        self._is_fenced = bool(execute(self._sql["is_fenced"], ()).fetchall())
        self._is_untouched = not self._is_fenced and execute(self._sql["is_old"], ()).fetchall()

    def heartbeats(self) -> list[Row]:
        if not self._is_untouched:
            return []
        [(now,)] = self._execute(self._tables.sql["now"], ()).fetchall()
        return as_rows(self._execute(self._sql["heartbeats"], (format_1.HEARTBEATS, now)))

    def fence(self, older: OlderFormat) -> int:
        if self._is_untouched:
            attached = [name for (name,) in self._execute(self._sql["attached"], ()).fetchall()]
            format_1.require_nothing_attached(older, attached)
            run_script(self._execute, self._sql["set_aside"])
            self._tables.create(self._execute)
        elif not self._is_fenced:
            return 0
        return int(self._execute(self._sql["count"], ()).fetchall()[0][0])

    def move(self) -> int:
        if not self._is_fenced:
            return 0
        rows = as_rows(self._execute(self._sql["take"], (format_1.BATCH,)))
        for row in rows:
            self._tables.apply(self._execute, format_1.convert(row))
        return len(rows)

    def finish(self) -> None:
        run_script(self._execute, self._sql["finish"])


class SqliteMigration:
    """On a connection of its own."""

    def __init__(self, path: Path, namespace: str) -> None:
        self._database = Database(path)
        self._tables = Tables(namespace)

    async def _run(self, step: Callable[[_Steps], T]) -> T:
        return await self._database.write(lambda db: step(_Steps(self._tables, db.execute)))

    async def heartbeats(self) -> list[Row]:
        return await self._run(_Steps.heartbeats)

    async def fence(self, older: OlderFormat) -> int:
        return await self._run(lambda steps: steps.fence(older))

    async def move(self) -> int:
        return await self._run(_Steps.move)

    async def finish(self) -> None:
        await self._run(_Steps.finish)

    async def close(self) -> None:
        await self._database.close()


def migrate_in_transaction(tables: Tables, execute: Execute, older: OlderFormat) -> None:
    """All of it in an application's transaction, whose lock keeps our own connections out.

    That lock also keeps a worker from renewing its heartbeat, so any heartbeat counts as live.
    """
    untouched = _Steps(tables, execute)
    if heartbeats := untouched.heartbeats():
        raise format_1.in_use(older, heartbeats[0])
    untouched.fence(older)
    fenced = _Steps(tables, execute)
    while fenced.move():
        pass
    fenced.finish()
