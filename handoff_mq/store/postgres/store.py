"""The store port on PostgreSQL 15 and later."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from handoff_mq.errors import ConfigError, StoreUnavailable
from handoff_mq.records.queues import Phase
from handoff_mq.records.rows import NO_PARTS, Change, Row, rows_of
from handoff_mq.store.port import (
    Durability,
    Finding,
    Heads,
    Held,
    Label,
    RowKey,
    Take,
    check_versions,
)
from handoff_mq.store.postgres.arguments import (
    array,
    plain_write,
    runs,
    slices,
    write_arguments,
)
from handoff_mq.store.postgres.bookmarks import START, Bookmarks, SnapshotWatch, old_snapshots
from handoff_mq.store.postgres.homes import FSYNC, SchemaChecks, durability
from handoff_mq.store.postgres.pool import LOCK_WAIT, PostgresPool, UniqueViolationError
from handoff_mq.store.sources import named_queries, source

_LARGE_BYTES = 8 << 20


class PostgresStore:
    """Keeps rows and parts in two tables. Each write is one transaction, so it is applied whole."""

    idle_poll = 1.0

    def __init__(self, url: str, namespace: str, judge: Durability | None = None) -> None:
        self._namespace = namespace
        self._pool = PostgresPool(url, judge)
        self._sql = named_queries("postgres", namespace)
        self._schema = SchemaChecks(url, namespace, self._sql)
        self._snapshots = SnapshotWatch()

    @property
    def busy_poll(self) -> float:
        return 0.025 if self._pool.is_pooled else 0.1

    async def open(self) -> None:
        async with self._pool.connection() as db:
            if not await db.fetchval(self._sql["has_schema"]):
                async with db.transaction(isolation="read_committed"):
                    await self._schema.lock(db)
                    if not await db.fetchval(self._sql["has_schema"]):
                        if other_store := await self._schema.find_other_store(db):
                            raise ConfigError(f"{other_store.problem}; {other_store.fix}")
                        await db.execute(source("postgres", "schema.sql", self._namespace))
                        await db.execute(f"SELECT {self._sql['durably']}")
            found = await db.fetchval(self._sql["versions"])
            check_versions(found, f"the PostgreSQL namespace {self._namespace!r}")

    async def exists(self) -> bool:
        return bool(await self._value("has_schema"))

    async def location(self) -> tuple[str, str]:
        """What tells this database from any other, and the schema that our tables are in."""
        return await self._value("identity"), await self._value("home")

    async def _fetch(self, query: str, *arguments: Any) -> list[Any]:
        return await self._pool.fetch(self._sql[query], *arguments)

    async def _value(self, query: str) -> Any:
        [(value,)] = await self._fetch(query)
        return value

    async def _rows(self, query: str, *arguments: Any) -> list[Row]:
        return rows_of(await self._fetch(query, *arguments))

    async def now(self) -> int:
        return int(await self._value("now"))

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        applied = await self._write_batch(changes)
        if bookmarks := self._snapshots.bookmarks:
            bookmarks.written(put.row for change in changes for put in change.puts)
        return applied

    async def _write_batch(self, changes: Sequence[Change]) -> list[bool]:
        batches = list(runs(changes))
        async with self._pool.connection() as db:
            if len(changes) == 1 and changes[0].size > _LARGE_BYTES:
                return [await self._write_large(db, changes[0])]
            if len(batches) == 1:
                if not self._pool.is_pooled and (applied := await self._write_plain(db, changes)):
                    return applied
                return await self._write(db, changes)
            async with db.transaction():  # An error must mean that nothing was written.
                return [applied for batch in batches for applied in await self._write(db, batch)]

    async def _write(self, db: Any, changes: Sequence[Change]) -> list[bool]:
        arguments = write_arguments(changes, LOCK_WAIT)
        refused = set(await db.fetchval(self._sql["write_durably"], *arguments))
        return [number not in refused for number in range(len(changes))]

    async def _write_plain(self, db: Any, changes: Sequence[Change]) -> list[bool] | None:
        """Write with one plain statement, or return None if these changes need the write function.

        Nearly all changes fit the plain statement, which costs half as much.
        """
        if (statement := plain_write(changes, self._namespace)) is None:
            return None
        try:
            applied = set(await db.fetchval(*statement))
        except UniqueViolationError:
            return None  # Nothing was written. The write function will tell which change clashed.
        return [change.puts[0].row.id in applied for change in changes]

    async def _write_large(self, db: Any, change: Change) -> bool:
        """Write a large state in slices, since the driver makes three copies of what it sends."""
        async with db.transaction():
            [applied] = await self._write(db, [change._replace(parts=NO_PARTS)])
            for some in slices(change) if applied else ():
                await self._write(db, [some])
        return applied

    async def claim(
        self, takes: Sequence[Take], token: int, lease_ms: int, durable: bool = True
    ) -> list[Row]:
        arguments = *zip(*takes, strict=True), token, lease_ms, durable
        if not (bookmarks := await self._bookmarks()):
            return await self._rows("claim", *arguments)
        starts, at = [bookmarks.starts.get(take.source, START) for take in takes], bookmarks.now()
        rows = await self._fetch("claim_from", *arguments, starts)
        bookmarks.claimed(takes, starts, rows, at)
        return [Row._make(fields) for *fields, _source, _old_due_at in rows]

    async def _bookmarks(self) -> Bookmarks | None:
        """This round's bookmarks, or None while there is no old snapshot.

        Only a claim begins a round, so an idle worker never runs the query for old snapshots.
        """
        if self._snapshots.begin_round():
            is_old = self._snapshots.is_old(await self._fetch("horizon"))
            self._snapshots.bookmarks = Bookmarks(await self.now()) if is_old else None
        return self._snapshots.bookmarks

    async def renew(self, held: Sequence[Held], lease_ms: int) -> list[bool]:
        rows = await self._fetch("renew", *zip(*held, strict=True), lease_ms)
        return [holds for holds, _ in rows]

    async def tokens(self, rows: Sequence[RowKey]) -> list[int]:
        found = await self._fetch("tokens", *map(array, zip(*rows, strict=True)))
        return list(found[0][0])

    async def read(self, ids: Sequence[str]) -> list[Row]:
        return await self._rows("read", array(ids))

    async def scan(
        self, queue: str, limit: int, *, due_by: int, after: tuple[int, str] = (-1, "")
    ) -> list[Row]:
        return await self._rows("scan", queue, *after, due_by, limit)

    async def newest(self, queue: str, limit: int) -> list[Row]:
        return await self._rows("newest", queue, limit)

    async def overdue(self, limit: int) -> list[Row]:
        return await self._rows("overdue", limit)

    async def heads(self, prefix: str) -> Heads:
        bookmarks = self._snapshots.current() if prefix == Phase.LIVE else None
        if bookmarks and (bounds := bookmarks.bounds()):
            return bookmarks.merged_with_full_poll(await self._heads("heads_between", *bounds))
        heads = await self._heads("heads", prefix)
        if bookmarks:
            bookmarks.polled(heads)
        return heads

    async def _heads(self, query: str, *arguments: Any) -> Heads:
        [(now, next_expiry, names, times)] = await self._fetch(query, *arguments)
        return Heads(now, dict(zip(names or (), times or (), strict=True)), next_expiry)

    async def count(self, queues: Sequence[str], *, due_by: int, most: int) -> list[int]:
        return [count for (count,) in await self._fetch("count", queues, due_by, most)]

    async def part_names(self, handoff_id: str, prefix: str) -> list[str]:
        return [name for (name,) in await self._fetch("part_names", handoff_id, prefix)]

    async def labelled(self, prefix: str, before: Label, limit: int) -> list[Label]:
        return list(map(Label._make, await self._fetch("labelled", prefix, *before, limit)))

    async def load(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        ids, names = [id_ for id_, _ in parts], [name for _, name in parts]
        return [data for (data,) in await self._fetch("load", array(ids), array(names))]

    async def announce(self, message: str) -> None:
        await self._fetch("announce", message)

    async def listen(self, hear: Callable[[str], None]) -> None:
        if self._pool.is_pooled:
            return  # Through a pooler, LISTEN would succeed and then hear nothing.

        def notified(_db: object, _pid: int, _channel: str, message: str) -> None:
            hear(message)

        async def listen_on(db: Any) -> None:
            closed = asyncio.Event()
            db.add_termination_listener(lambda _: closed.set())
            await db.add_listener(f"{self._namespace}_wake", notified)
            await closed.wait()
            raise StoreUnavailable("PostgreSQL closed the connection that carries wake-ups")

        await self._pool.use_spare(listen_on)

    async def inspect(self) -> list[Finding]:
        async with self._pool.connection() as db:
            findings = durability(await db.fetchval(FSYNC))
            other_store = await self._schema.find_other_store(db)
        return [other_store, *findings] if other_store else findings

    async def examine(self) -> list[Finding]:
        async with self._pool.connection() as db:
            obstacles = await self._schema.obstacles(db)
            return obstacles + old_snapshots(await db.fetch(self._sql["horizon"]))

    async def purge(self) -> None:
        """The server's vacuum and the recycling of its log do this, in their own time."""

    async def destroy(self) -> None:
        async with self._pool.connection() as db:
            await db.execute(f"SET LOCAL lock_timeout = 0; {self._sql['destroy']}")

    async def close(self) -> None:
        await self._pool.close()
