"""Checks that a caller's connection reaches the store, and finds our schema there.

Callers may hold every connection that a pooler has, and each would then wait for ever for a second
one. So a connection that logged in just as we would is asked by itself.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

from handoff_mq.errors import StoreUnavailable
from handoff_mq.outbox.access import OwnStore
from handoff_mq.outbox.transactions import refusals
from handoff_mq.storage.port import check_version, require_durable
from handoff_mq.storage.postgres.homes import chosen_schemas, durability
from handoff_mq.storage.postgres.urls import parse
from handoff_mq.storage.sources import named_queries, source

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
    [(fsync,)] = await fetch(sql["fsync"], ())
    require_durable(durability(fsync), allow_data_loss=own.settings.allow_data_loss)

    homes = {bare: Home(quoted, done) for quoted, bare, done in await fetch(sql["homes"], ())}
    chosen = chosen_schemas(url)
    if not homes and not chosen and has_our_path:
        # Tables that the caller makes hold up every other process until it commits, so our own
        # connection has the first try.
        try:
            async with asyncio.timeout(_OWN_CONNECTION_SECONDS):
                await own.repository.reach()
        except (TimeoutError, StoreUnavailable):
            return await _create(namespace, fetch)
    ours = [homes[name] for name in chosen or homes if name in homes]
    if len(ours) != 1:
        return await _ask_the_store(own, fetch)
    await _check_version(namespace, ours[0].schema, fetch)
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


async def _create(namespace: str, fetch: Fetch) -> Home:
    sql = named_queries("postgres", namespace)
    await fetch(sql["lock_schema"], ())
    if not await fetch(sql["homes"], ()):
        # One statement, since some drivers take no more at a time.
        script = source("postgres", "schema.sql", namespace)
        await fetch(f"DO $do$ BEGIN EXECUTE $script${script}$script$; END $do$", ())
    [(schema, _, is_committed), *_] = await fetch(sql["homes"], ())
    await _check_version(namespace, schema, fetch)
    return Home(schema, is_committed)


async def _check_version(namespace: str, schema: str, fetch: Fetch) -> None:
    query = named_queries("postgres", namespace)["version"].replace("FROM ", f"FROM {schema}.")
    [(version,)] = await fetch(query, ())
    check_version(version, f"the PostgreSQL namespace {namespace!r}")
