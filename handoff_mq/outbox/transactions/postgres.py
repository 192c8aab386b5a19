"""A transaction on PostgreSQL, whichever library holds it.

At its first use we check that the connection reaches the store, and find our schema there.

Callers may hold every connection that a pooler has, and each would then wait for ever for a second
one. So a connection that logged in just as we would is asked by itself.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

from handoff_mq.concurrency.clock import ticks
from handoff_mq.errors import StoreUnavailable
from handoff_mq.outbox.access import OwnStore
from handoff_mq.outbox.transactions import refusals
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.records import stored
from handoff_mq.records.rows import ABSENT, Change, PartKey, Row
from handoff_mq.store.port import Durability, OlderFormat, check_versions
from handoff_mq.store.postgres.arguments import array, write_arguments
from handoff_mq.store.postgres.homes import FSYNC, chosen_schemas, durability
from handoff_mq.store.postgres.urls import parse
from handoff_mq.store.sources import named_queries, source

Fetch = Callable[[str, Sequence[Any]], Awaitable[Sequence[Sequence[Any]]]]

_OWN_CONNECTION_SECONDS = 3


class Home(NamedTuple):
    """The schema that has our tables."""

    schema: str
    is_committed: bool
    """False if the tables may yet vanish with the caller's transaction."""


async def find_home(own: OwnStore, driver: Any, fetch: Fetch) -> Home:
    url, namespace = own.settings.store, own.settings.namespace
    sql = named_queries("postgres", namespace)
    if not _has_our_login(driver, url):
        return await _ask_the_store(own, fetch)
    [(has_our_role, has_our_path)] = await fetch(sql["has_default_session"], ())
    if not has_our_role:
        return await _ask_the_store(own, fetch)
    if not own.settings.allow_data_loss:
        [(fsync,)] = await fetch(FSYNC, ())
        Durability().require(durability(fsync))

    homes = {bare: Home(quoted, done) for quoted, bare, done in await fetch(sql["homes"], ())}
    chosen = chosen_schemas(url)
    if not homes and not chosen and has_our_path:
        # Tables that the caller makes hold up every other process until it commits, so our own
        # connection has the first try.
        try:
            async with asyncio.timeout(_OWN_CONNECTION_SECONDS):
                await own.repository.reach()
        except (TimeoutError, StoreUnavailable):
            return await _create(own, fetch)
    ours = [homes[name] for name in chosen or homes if name in homes]
    if len(ours) != 1:
        return await _ask_the_store(own, fetch)
    await _check_format(own, ours[0].schema, fetch)
    return ours[0]


def _has_our_login(driver: Any, url: str) -> bool:
    """Whether the connection was made to the URL's host, port and database, as its user."""
    if info := getattr(driver, "info", None):
        address, database, user = (info.host, info.port), info.dbname, info.user
    else:  # asyncpg has no public way to ask
        address, database, user = driver._addr, driver._params.database, driver._params.user
    if len(parse(url).dsns) > 1:  # several hosts, of which only a connection can tell the primary
        return False
    ours = urlsplit(url)
    login = (ours.hostname, ours.port or 5432), unquote(ours.path[1:]), unquote(ours.username or "")
    return login == (address, database, user)


async def _ask_the_store(own: OwnStore, fetch: Fetch) -> Home:
    ours, schema = await own.repository.ask(lambda store: cast(Any, store).location())
    [(theirs,)] = await fetch(named_queries("postgres", own.settings.namespace)["identity"], ())
    if theirs != ours:
        raise refusals.other_database(own, f"the database {theirs}")
    return Home(schema, is_committed=True)


async def _create(own: OwnStore, fetch: Fetch) -> Home:
    namespace = own.settings.namespace
    sql = named_queries("postgres", namespace)
    await fetch(sql["lock_schema"], ())
    if not await fetch(sql["homes"], ()):
        # One statement, since some drivers take no more at a time.
        script = source("postgres", "schema.sql", namespace)
        await fetch(f"DO $do$ BEGIN EXECUTE $script${script}$script$; END $do$", ())
    [(schema, _, is_committed), *_] = await fetch(sql["homes"], ())
    await _check_format(own, schema, fetch)
    return Home(schema, is_committed)


async def _check_format(own: OwnStore, schema: str, fetch: Fetch) -> None:
    namespace = own.settings.namespace
    query = named_queries("postgres", namespace)["versions"].replace("FROM ", f"FROM {schema}.")
    [(versions,)] = await fetch(query, ())
    try:
        check_versions(versions, f"the PostgreSQL namespace {namespace!r}")
    except OlderFormat:
        await own.repository.reach()  # which migrates it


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
        if values := _as_plain_send(change):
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


def _as_plain_send(change: Change) -> list[Any] | None:
    """The arguments of `write_send`, if the change is one new row with one part and any labels."""
    if len(change.puts) != 1 or change.drops or change.puts[0].expect != ABSENT:
        return None
    row = change.puts[0].row
    labels = [name for _, name in change.parts if name.startswith(stored.LABEL_PART)]
    if len(change.parts) != len(labels) + 1:
        return None
    [(name, data)] = [
        (name, data) for (_, name), data in change.parts.items() if name not in labels
    ]
    return [row.id, str(row.kind), *row[2:], name, data, array(labels)]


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
