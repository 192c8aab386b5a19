"""The store port on one SQLite file, shared safely by the processes of one machine."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from sqlite3 import Cursor, connect

from handoff_mq.concurrency.threads import offload
from handoff_mq.errors import StoreBusy
from handoff_mq.records.rows import ABSENT, Change, Row
from handoff_mq.store.port import Finding, Heads, Held, Label, RowKey, Take
from handoff_mq.store.sqlite.database import Database
from handoff_mq.store.sqlite.tables import Tables, as_rows, run_script


class SqliteStore:
    """Keeps rows and parts in two tables of one file. Each write is one transaction.

    It has two connections, so that reads go on while a write waits for the lock. SQLite has no
    announcements, so other processes find work by polling often, which is cheap.
    """

    idle_poll, busy_poll = 0.025, 0.01

    def __init__(self, path: Path, namespace: str) -> None:
        self._path = path
        self._reader, self._writer = Database(path), Database(path)
        self._tables = Tables(namespace)
        self._sql = self._tables.sql

    async def exists(self) -> bool:
        if not await offload(lambda: os.path.exists(self._path)):  # Connecting would create it.
            return False
        return await self._reader.read(lambda db: self._tables.exists(db.execute))

    async def open(self) -> None:
        if not await self._reader.read(lambda db: self._tables.exists(db.execute)):
            await self._writer.write(lambda db: self._tables.create(db.execute))
        await self._reader.read(lambda db: self._tables.check_format(db.execute))

    async def now(self) -> int:
        """Avoids the file, which a caller's transaction may have locked even against readers."""
        with closing(connect(":memory:")) as scratch:
            return self._now(scratch.cursor())

    def _now(self, db: Cursor) -> int:
        return self._number(db, "now")

    def _number(self, db: Cursor, query: str, *arguments: object) -> int:
        [(number,)] = db.execute(self._sql[query], arguments).fetchall()
        return int(number)

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        def work(db: Cursor) -> list[bool]:
            if self._apply_together(db, changes):
                return [True] * len(changes)
            return [self._tables.apply(db.execute, change) for change in changes]

        return await self._writer.write(work)

    def _apply_together(self, db: Cursor, changes: Sequence[Change]) -> bool:
        """Nearly always every guard holds, and a few statements do. If not, this writes nothing."""
        if len(changes) < 2:
            return False
        puts = [put for change in changes for put in change.puts]
        updates = [(*row, expect) for row, expect in puts if expect != ABSENT]
        inserts = [row for row, expect in puts if expect == ABSENT]
        written = db.executemany(self._sql["update"], updates).rowcount
        if written + db.executemany(self._sql["insert"], inserts).rowcount < len(puts):
            # A savepoint would copy each changed page to a temporary file, in every batch.
            db.execute("ROLLBACK")
            db.execute("BEGIN IMMEDIATE")
            return False
        parts = [(*key, change.parts[key]) for change in changes for key in change.parts]
        if removals := [change for change in changes if change.drops or change.erase]:
            db.executemany(self._sql["drop_part"], [key for one in removals for key in one.drops])
        db.executemany(self._sql["put_part"], parts)
        if removals and (erased := [one.erase for one in removals if one.erase]):
            self._tables.erase(db.execute, erased)
        return True

    async def claim(
        self, takes: Sequence[Take], token: int, lease_ms: int, durable: bool = True
    ) -> list[Row]:
        def work(db: Cursor) -> list[Row]:
            common = {"now": self._now(db), "lease": lease_ms, "token": token}
            return [
                row
                for take in takes
                for row in as_rows(db.execute(self._sql["claim"], common | take._asdict()))
            ]

        return await self._writer.write(work)

    async def renew(self, held: Sequence[Held], lease_ms: int) -> list[bool]:
        def work(db: Cursor) -> list[bool]:
            until = self._now(db) + lease_ms
            return [db.execute(self._sql["renew"], (*one, until)).rowcount > 0 for one in held]

        return await self._writer.write(work)

    async def tokens(self, rows: Sequence[RowKey]) -> list[int]:
        query = self._sql["tokens"], (json.dumps(rows),)
        return await self._reader.read(lambda db: [token for (token,) in db.execute(*query)])

    async def read(self, ids: Sequence[str]) -> list[Row]:
        return await self._reader.read(lambda db: self._tables.read(db.execute, ids))

    async def scan(
        self, queue: str, limit: int, *, due_by: int, after: tuple[int, str] = (-1, "")
    ) -> list[Row]:
        arguments = (queue, *after, due_by, limit)
        return await self._reader.read(lambda db: self._rows(db, "scan", *arguments))

    async def newest(self, queue: str, limit: int) -> list[Row]:
        return await self._reader.read(lambda db: self._rows(db, "newest", queue, limit))

    async def overdue(self, limit: int) -> list[Row]:
        return await self._reader.read(lambda db: self._rows(db, "overdue", self._now(db), limit))

    def _rows(self, db: Cursor, query: str, *arguments: object) -> list[Row]:
        return as_rows(db.execute(self._sql[query], arguments))

    async def heads(self, prefix: str) -> Heads:
        def work(db: Cursor) -> Heads:
            due = dict(db.execute(self._sql["heads"], {"prefix": prefix}).fetchall())
            next_expiry = due.pop(None)
            return Heads(self._now(db), due, next_expiry)

        return await self._reader.read(work)

    async def count(self, queues: Sequence[str], *, due_by: int, most: int) -> list[int]:
        return await self._reader.read(
            lambda db: [self._number(db, "count", queue, due_by, most) for queue in queues]
        )

    async def part_names(self, handoff_id: str, prefix: str) -> list[str]:
        sql, arguments = self._sql["part_names"], (handoff_id, prefix)
        return await self._reader.read(lambda db: [name for (name,) in db.execute(sql, arguments)])

    async def labelled(self, prefix: str, before: Label, limit: int) -> list[Label]:
        query = self._sql["labelled"], (prefix, *before, limit)
        return await self._reader.read(lambda db: list(map(Label._make, db.execute(*query))))

    async def load(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        self._writer.checkpoint_meanwhile()  # using what it loads keeps the caller from writing
        return await self._reader.read(lambda db: self._tables.load(db.execute, parts))

    async def announce(self, message: str) -> None:
        """There is nobody to tell: other processes find the work by polling."""

    async def listen(self, hear: Callable[[str], None]) -> None:
        """See `announce`."""

    async def inspect(self) -> list[Finding]:
        """Durability is set per connection, by us, so there is no setting to get wrong."""
        return []

    async def examine(self) -> list[Finding]:
        return []

    async def purge(self) -> None:
        """Deleted bytes are zeroed in the file, but stay in its log until that is emptied."""

        def empty_log(db: Cursor) -> None:
            [(is_busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if is_busy:
                raise StoreBusy("an open transaction keeps deleted data in SQLite's files")

        await self._writer.read(empty_log)

    async def destroy(self) -> None:
        await self._writer.write(lambda db: run_script(db.execute, self._sql["destroy"]))

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()
