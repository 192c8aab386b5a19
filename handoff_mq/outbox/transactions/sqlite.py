"""A transaction on SQLite: a `sqlite3` connection, or another library's wrapper around one."""

import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from handoff_mq.concurrency.threads import Caller
from handoff_mq.outbox.access import OwnStore
from handoff_mq.outbox.transactions import refusals
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.records.rows import Change, PartKey, Row
from handoff_mq.store.migration.sqlite import migrate_in_transaction
from handoff_mq.store.port import OlderFormat
from handoff_mq.store.sqlite.tables import Execute, Tables, as_rows

Run = Callable[[Callable[[Execute], Any]], Awaitable[Any]]
"""Calls a function with a way to execute statements, wherever the connection can be used."""


class JoinedSqlite(Joined):
    """Runs the store's own statements on the caller's connection."""

    def __init__(self, own: OwnStore, run: Run) -> None:
        super().__init__(own)
        self._tables = Tables(own.settings.namespace)
        self._run = run

    async def _apply(self, change: Change) -> bool:
        return bool(await self._locked(lambda execute: self._tables.apply(execute, change)))

    def _locked(self, work: Callable[[Execute], Any]) -> Awaitable[Any]:
        def run(execute: Execute) -> Any:
            self._lock(execute)
            return work(execute)

        return self._run(run)

    def _lock(self, execute: Execute) -> None:
        """Write before reading: a transaction that has read cannot wait for the write lock."""
        try:
            execute(self._tables.sql["lock"], ())
        except Exception as error:  # each library wraps the driver's error in one of its own
            if "no such table" not in str(error):
                raise
            # Our own connection could not create it while the caller holds the lock.
            self._tables.create(execute)
        try:
            self._tables.check_format(execute)
        except OlderFormat as older:  # Nor could it migrate the store.
            migrate_in_transaction(self._tables, execute, older)

    async def rows(self, ids: Sequence[str]) -> list[Row]:
        return list(await self._locked(lambda execute: self._tables.read(execute, ids)))

    async def _newest(self, queue: str) -> list[Row]:
        newest = self._tables.sql["newest"]
        return list(await self._locked(lambda execute: as_rows(execute(newest, (queue, 1)))))

    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]:
        return list(await self._locked(lambda execute: self._tables.load(execute, keys)))


async def join_sqlite(own: OwnStore, driver: Any, run: Run) -> Joined:
    refusals.require_store(own, "sqlite")

    def begin(execute: Execute) -> None:
        autocommit = getattr(driver, "autocommit", None)  # Python 3.12 and later
        if not driver.in_transaction and (autocommit is True or driver.isolation_level is None):
            raise refusals.autocommits("begin a transaction first")
        file, ours = (
            execute("PRAGMA database_list", ()).fetchall()[0][2],
            own.settings.sqlite_path,
        )
        if not (file and ours.exists() and Path(file).samefile(ours)):
            raise refusals.other_database(own, file or "a database in memory")
        if not driver.in_transaction:
            execute("BEGIN IMMEDIATE", ())  # as the driver would for a write, but not for DDL

    await run(begin)
    return JoinedSqlite(own, run)


async def join(own: OwnStore, tx: Any, caller: Caller) -> Joined:
    if not isinstance(tx, sqlite3.Connection):
        raise refusals.not_a_connection(tx, "pass its connection")

    def with_cursor(work: Callable[[Execute], Any]) -> Any:
        cursor = sqlite3.Cursor(tx)  # which ignores the connection's row factory
        theirs, tx.text_factory = tx.text_factory, str
        try:
            return work(cursor.execute)
        finally:
            tx.text_factory = theirs
            cursor.close()

    return await join_sqlite(own, tx, lambda work: caller.call(lambda: with_cursor(work)))
