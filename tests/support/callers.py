"""Every kind of caller's transaction, behind one interface, so that one suite covers them all.

`async with kind.begin() as t` commits unless it raises. A blocking library runs on one thread.
"""

import asyncio
import contextvars
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from urllib.parse import urlsplit

import pytest

from tests.support import servers

SQLITE_KINDS = [
    *("sqlite3", "django", "connection+pysqlite", "session+pysqlite"),
    *("async_connection+aiosqlite", "async_session+aiosqlite"),
]
POSTGRES_KINDS = [
    *("asyncpg", "psycopg", "async_psycopg", "django", "connection+psycopg", "session+psycopg"),
    *("async_connection+asyncpg", "async_session+asyncpg", "async_session+psycopg", "psycopg2"),
]


class Rollback(Exception):
    pass


class Transaction:
    def __init__(self, kind, tx, execute, savepoint):
        self.kind, self.tx, self._execute, self._savepoint = kind, tx, execute, savepoint

    async def send(self, channel, state, **options):
        send = channel.send if self.kind.is_async else channel.send_sync
        return await self.kind.call(lambda: send(state, tx=self.tx, **options))

    async def steer(self, handoff, method, *arguments, **options):
        steer = getattr(handoff, method if self.kind.is_async else f"{method}_sync")
        return await self.kind.call(lambda: steer(*arguments, tx=self.tx, **options))

    async def complete(self, value=None):
        from handoff_mq import Context, SyncContext, current

        context = current(Context if self.kind.is_async else SyncContext)
        await self.kind.call(lambda: context.complete(value, tx=self.tx))

    async def insert(self, name):
        await self.kind.call(lambda: self.execute(name))

    def execute(self, name):
        """The insert, for code that is already on the connection's thread."""
        return self._execute(self.kind.table, name)

    def savepoint(self):
        return self.kind.enter(self._savepoint)


class Kind:
    def __init__(self, name, url, table):
        self.name, self.url, self.table = name, url, table
        self.is_async = name.startswith("async")
        self._thread = ThreadPoolExecutor(1)

    async def call(self, fn):
        if self.is_async:
            value = fn()
            return await value if inspect.isawaitable(value) else value
        return await asyncio.wrap_future(self._thread.submit(contextvars.copy_context().run, fn))

    @asynccontextmanager
    async def enter(self, make):
        manager = await self.call(lambda: [make()])
        async with AsyncExitStack() as stack:
            if self.is_async:
                yield await stack.enter_async_context(manager[0])
                return
            entered = await self.call(manager[0].__enter__)
            stack.push_async_exit(lambda *error: self.call(lambda: manager[0].__exit__(*error)))
            yield entered

    @asynccontextmanager
    async def begin(self):
        name, _, driver = self.name.partition("+")
        async with self.enter(lambda: globals()[f"_{name}"](self.url, driver)) as parts:
            yield Transaction(self, *parts)

    def create_table(self):
        if not self.url.startswith("redis"):
            servers.sql(self.url, f"CREATE TABLE {self.table} (name text)")

    def rows(self):
        if self.url.startswith("redis"):
            return servers.redis(self.url, "LRANGE", self.table, 0, -1)
        return [name for (name,) in servers.sql(self.url, f"SELECT name FROM {self.table}")]


def kinds(*names):
    """A `kind` fixture, on the store's database."""

    @pytest.fixture(params=names)
    def kind(self, request, store_url, namespace):
        kind = Kind(request.param, store_url, f"business_{namespace}")
        kind.create_table()
        return kind

    return kind


def _path(url):
    return url.removeprefix("sqlite:///")


def _sql(execute):
    return lambda table, name: execute(f"INSERT INTO {table} VALUES ('{name}')")


@contextmanager
def _savepoint(execute):
    execute("SAVEPOINT s")
    try:
        yield
    except BaseException:
        execute("ROLLBACK TO s")
        raise


@contextmanager
def _sqlite3(url, _):
    with closing(sqlite3.connect(_path(url), timeout=30)) as connection, connection:
        connection.row_factory = lambda cursor, row: {"unusual": row}
        yield connection, _sql(connection.execute), lambda: _savepoint(connection.execute)


@asynccontextmanager
async def _asyncpg(url, _):
    import asyncpg

    async with (
        asyncpg.create_pool(url, min_size=1, statement_cache_size=0) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        yield connection, _sql(connection.execute), connection.transaction


@contextmanager
def _psycopg(url, _):
    import psycopg

    with psycopg.connect(url, row_factory=psycopg.rows.dict_row) as connection:
        yield connection, _sql(connection.execute), lambda: _savepoint(connection.execute)


@contextmanager
def _psycopg2(url, _):
    import psycopg2.extras

    connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    with closing(connection), connection, connection.cursor() as cursor:
        yield connection, _sql(cursor.execute), lambda: _savepoint(cursor.execute)


@asynccontextmanager
async def _async_psycopg(url, _):
    import psycopg

    async with (
        await psycopg.AsyncConnection.connect(url, autocommit=True) as connection,
        connection.transaction(),
    ):
        yield connection, _sql(connection.execute), connection.transaction


def _engine(url, driver, create):
    from sqlalchemy import NullPool

    options = {"connect_args": {"timeout": 30}} if url.startswith("sqlite") else {}
    return create(url.replace(":", f"+{driver}:", 1), poolclass=NullPool, **options)


def _alchemy(tx):
    from sqlalchemy import text

    return tx, _sql(lambda statement: tx.execute(text(statement))), tx.begin_nested


@contextmanager
def _connection(url, driver):
    from sqlalchemy import create_engine

    with _engine(url, driver, create_engine).connect() as connection:  # commit as you go
        yield _alchemy(connection)
        connection.commit()


@contextmanager
def _session(url, driver):
    from sqlalchemy import create_engine
    from sqlalchemy.orm import Session

    with Session(_engine(url, driver, create_engine)) as session, session.begin():
        yield _alchemy(session)


@asynccontextmanager
async def _async_connection(url, driver):
    from sqlalchemy.ext.asyncio import create_async_engine

    async with _engine(url, driver, create_async_engine).begin() as connection:
        yield _alchemy(connection)


@asynccontextmanager
async def _async_session(url, driver):
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    async with AsyncSession(_engine(url, driver, create_async_engine)) as session, session.begin():
        yield _alchemy(session)


def django_database(url):
    if url.startswith("sqlite"):
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": _path(url),
            "OPTIONS": {"timeout": 30},
        }
    parts = urlsplit(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }


@contextmanager
def django_connection(url):
    """Points this thread's `django.db.connection` at the URL."""
    import django
    from django.conf import settings
    from django.db import connection, connections
    from django.db.utils import ConnectionHandler

    if not settings.configured:
        settings.configure()
        django.setup()
    connections["default"] = ConnectionHandler({"default": django_database(url)})["default"]
    with closing(connection):
        yield connection


@contextmanager
def _django(url, _):
    from django.db.transaction import atomic

    with django_connection(url) as connection, atomic():
        yield connection, _sql(lambda statement: connection.cursor().execute(statement)), atomic


@contextmanager
def _pipeline(url, _):
    import redis

    with redis.from_url(url, decode_responses=True) as client, client.pipeline() as pipeline:
        yield pipeline, pipeline.rpush, None
        pipeline.execute()


@asynccontextmanager
async def _async_pipeline(url, _):
    import redis.asyncio

    async with redis.asyncio.from_url(url) as client, client.pipeline() as pipeline:
        yield pipeline, pipeline.rpush, None
        await pipeline.execute()
