"""A transaction on PostgreSQL, whichever library holds it."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from handoff_mq.concurrency.clock import ticks
from handoff_mq.model.rows import ABSENT, Change, PartKey, Row
from handoff_mq.outbox.access import OwnStore
from handoff_mq.outbox.transactions import refusals
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.outbox.transactions.postgres_home import Fetch, find_home
from handoff_mq.storage.postgres.arguments import array, write_arguments
from handoff_mq.storage.sources import named_queries

_homes: WeakKeyDictionary[Any, dict[tuple[str, str], str]] = WeakKeyDictionary()
"""For each connection that has been checked: the store that it reaches, and our schema there."""


class JoinedPostgres(Joined):
    """Runs the store's own statements through the caller's driver."""

    def __init__(self, own: OwnStore, fetch: Fetch, sql: dict[str, str]) -> None:
        super().__init__(own)
        self._fetch = fetch
        self._sql = sql

    async def now(self) -> int:
        clock = self._repository.clock
        if clock.needs_reading:  # not by a connection of ours, as a pooler may have none left
            asked_at = ticks()
            [(now,)] = await self._fetch(self._sql["now"], ())
            clock.observe(now, asked_at)
        return clock.now()

    async def _apply(self, change: Change) -> bool:
        if len(change.puts) == len(change.parts) == 1:
            [(row, expect)], [((_, name), data)] = change.puts, change.parts.items()
            if expect == ABSENT:
                values = [row.id, str(row.kind), row.queue, row.due_at, row.expires_at, row.token]
                values += row.body, name, data
                return bool(await self._fetch(self._sql["write_send"], values))
        [(refused,)] = await self._fetch(self._sql["write"], write_arguments([change], None))
        return not refused

    async def rows(self, ids: Sequence[str]) -> list[Row]:
        return await self._rows("read", array(ids))

    async def _newest(self, queue: str) -> list[Row]:
        return await self._rows("newest", queue, 1)

    async def _rows(self, query: str, *arguments: object) -> list[Row]:
        rows = await self._fetch(self._sql[query], arguments)
        return [Row._make((*tuple(row)[:-1], bytes(row[-1]))) for row in rows]

    async def load(self, keys: Sequence[PartKey], size: int) -> list[bytes | None]:
        ids, names = [id_ for id_, _ in keys], [name for _, name in keys]
        rows = await self._fetch(self._sql["load"], [array(ids), array(names)])
        return [None if data is None else bytes(data) for (data,) in rows]


async def join_postgres(own: OwnStore, driver: object, fetch: Fetch, *, dollars: bool) -> Joined:
    """`driver` is the underlying connection. `dollars`: it takes `$1` rather than `%s`."""
    refusals.require_store(own, "postgres")
    namespace = own.settings.namespace
    known, store = _homes.setdefault(driver, {}), (own.settings.store, namespace)
    if (schema := known.get(store)) is None:
        schema, is_committed = await find_home(own, driver, fetch)
        if is_committed:
            known[store] = schema
    return JoinedPostgres(own, fetch, _statements(namespace, schema, dollars))


@cache
def _statements(namespace: str, schema: str, dollars: bool) -> dict[str, str]:
    """With our schema spelt out, as the caller's search path may be another."""
    statements = {}
    for name in ("now", "write", "write_send", "read", "newest", "load"):
        sql = named_queries("postgres", namespace)[name].replace(
            f'"{namespace}_', f'{schema}."{namespace}_'
        )
        statements[name] = sql if dollars else re.sub(r"\$\d+", "%s", sql.replace("%", "%%"))
    return statements
