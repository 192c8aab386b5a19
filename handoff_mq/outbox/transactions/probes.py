"""Finds out whether some code has left writes uncommitted in a connection that `tx=` knows."""

import sqlite3
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

from handoff_mq.concurrency.threads import INLINE, Caller
from handoff_mq.outbox.transactions import library_of

_WRITTEN = """
    SELECT txid_current_if_assigned() || '/' || CASE WHEN txid_current_if_assigned() IS NOT NULL
        THEN (SELECT coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del), 0)
              FROM pg_catalog.pg_stat_xact_user_tables) END
"""
"""The transaction's id and how many rows it has written, or null if it has written nothing."""
_CONNECTIONS = (
    *("Connection", "AsyncConnection", "connection", "PoolConnectionProxy"),
    *("Session", "AsyncSession", "Pipeline"),
)
_IN_TRANSACTION = 2
"""In both psycopgs. One that has failed will never commit."""


def _is_connection(cls: type) -> bool:
    """As against a pool, an engine or a cursor."""
    names = {base.__name__ for base in cls.__mro__ if library_of(base)}
    return not names.isdisjoint(_CONNECTIONS)


@lru_cache(maxsize=1024)
def _way_to_a_connection(cls: Any) -> Callable[[Any], Any] | None:
    if _is_connection(cls):
        return lambda connection: connection
    if hasattr(cls, "_sa_class_manager"):
        return lambda row: (state := vars(row)["_sa_instance_state"]).async_session or state.session
    if cls.__name__ == "scoped_session" and library_of(cls):
        return lambda scoped: scoped()
    if cls.__module__.startswith("flask_sqlalchemy.") and cls.__name__ == "SQLAlchemy":
        return lambda db: db.session()
    return None


def connections_among(values: Iterable[Any]) -> list[Any]:
    """With the sessions behind SQLAlchemy's rows and registries."""
    found = {}
    for value in values:
        cls: Any = type(value)
        if way := _way_to_a_connection(cls):
            with suppress(RuntimeError):  # Flask has no session outside its context
                connection = way(value)
                found[id(connection)] = connection
    return [connection for connection in found.values() if connection is not None]


def djangos() -> list[Any]:
    """The calling thread's connections that are inside `atomic()`."""
    if (db := sys.modules.get("django.db")) is None:
        return []
    with suppress(Exception):  # Django is imported, and not set up
        return [one for one in db.connections.all(initialized_only=True) if one.in_atomic_block]
    return []


def is_open(tx: Any) -> bool:
    """Whether it is in a transaction. It asks the database nothing, and works from any thread."""
    with suppress(Exception):  # it has been closed
        match library_of(type(tx)):
            case "django":
                return bool(tx.in_atomic_block)
            case "sqlite":
                return bool(tx.in_transaction)
            case "asyncpg":
                return bool(tx.is_in_transaction())
            case "sqlalchemy":
                return bool(tx.in_transaction())
            case "redis":
                return bool(tx.command_stack)
            case _:
                return bool(tx.info.transaction_status == _IN_TRANSACTION)
    return False


async def mark(tx: Any, caller: Caller) -> object:
    """Differs after any write. None where there is certainly none that is uncommitted."""
    match library_of(type(tx)):
        case "sqlite":
            return await caller.call(lambda: _changes(tx))
        case _ if not is_open(tx):
            return None
        case "django":
            return await mark(tx.connection, caller)
        case "redis":
            return len(tx.command_stack)
        case "sqlalchemy":
            return await _sqlalchemy_mark(tx, caller)
        case "asyncpg":
            return await tx.fetchval(_WRITTEN) if caller is INLINE else None
    if not hasattr(tx, "__aenter__"):
        return await caller.call(lambda: _first_value(tx))
    if caller is not INLINE:
        return None
    async with tx.cursor() as cursor:
        await cursor.execute(_WRITTEN, prepare=False)
        return _only_value(await cursor.fetchone())


async def has_written(tx: Any, caller: Caller, before: object) -> bool:
    """Whether it holds uncommitted writes that were made since it had the mark `before`."""
    if not is_open(tx) or (after := await mark(tx, caller)) in (None, before):
        return False
    if library_of(type(tx)) == "sqlalchemy" and isinstance(after, int) and before is None:
        return await _sqlalchemy_holds_lock(tx, caller)
    driver = tx.connection if library_of(type(tx)) == "django" else tx
    if not isinstance(driver, sqlite3.Connection):
        return True

    def is_uncommitted() -> bool:
        """With `autocommit=False` it is always in a transaction. Only its own thread may ask."""
        return getattr(driver, "autocommit", None) is not False or _is_locked(driver.execute)

    return await caller.call(is_uncommitted)


def _changes(driver: Any) -> int | None:
    """SQLite counts all that a connection has ever written."""
    with suppress(sqlite3.ProgrammingError):  # it has been closed
        return int(driver.total_changes)
    return None


def _is_locked(execute: Any) -> bool:
    """Where SQLite's count cannot tell: a connection with uncommitted writes holds the lock."""
    if not (file := execute("PRAGMA database_list").fetchall()[0][2]):
        return True
    with closing(sqlite3.connect(file, timeout=0)) as other:
        try:
            other.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def _first_value(tx: Any) -> object:
    options = {"prepare": False} if library_of(type(tx)) == "psycopg" else {}
    with tx.cursor() as cursor:
        cursor.execute(_WRITTEN, **options)
        return _only_value(cursor.fetchone())


def _only_value(row: Any) -> object:
    """Whatever kind of row the connection makes."""
    return next(iter(row.values() if isinstance(row, dict) else row))


async def _sqlalchemy_mark(tx: Any, caller: Caller) -> object:
    from handoff_mq.outbox.transactions.sqlalchemy import runner

    if any(getattr(tx, name, ()) for name in ("new", "dirty", "deleted")):
        return object()  # they have not reached the database, and so cannot be counted
    if hasattr(tx, "run_sync") and caller is not INLINE:
        return None

    def read(connection: Any) -> object:
        if connection.dialect.name == "postgresql":
            is_alone = connection.connection.dbapi_connection.autocommit
            return None if is_alone else connection.exec_driver_sql(_WRITTEN).scalar()
        driver = connection.connection.driver_connection
        is_sqlite = connection.dialect.name == "sqlite"
        return _changes(driver) if is_sqlite and driver.in_transaction else None

    return await runner(tx, caller)(read)


async def _sqlalchemy_holds_lock(tx: Any, caller: Caller) -> bool:
    from handoff_mq.outbox.transactions.sqlalchemy import runner

    return bool(await runner(tx, caller)(lambda one: _is_locked(one.exec_driver_sql)))
