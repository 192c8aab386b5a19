"""A SQLAlchemy session or connection, blocking or async, on SQLite or PostgreSQL."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sqlalchemy import Connection, CursorResult
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from handoff_mq.concurrency.threads import Caller
from handoff_mq.errors import TransactionError
from handoff_mq.outbox.access import OwnStore
from handoff_mq.outbox.transactions import refusals
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.outbox.transactions.postgres import join_postgres
from handoff_mq.outbox.transactions.sqlite import join_sqlite

Run = Callable[[Callable[[Connection], Any]], Awaitable[Any]]


async def join(own: OwnStore, tx: Any, caller: Caller) -> Joined:
    run = runner(tx, caller)
    dialect, proxy = await run(lambda connection: (connection.dialect, connection.connection))
    if dialect.name == "sqlite":
        return await join_sqlite(
            own, proxy.driver_connection, lambda work: run(lambda c: work(c.exec_driver_sql))
        )
    if dialect.name != "postgresql":
        raise refusals.other_database(own, f"a {dialect.name} database")
    # Under AUTOCOMMIT, SQLAlchemy still reports a transaction. Only the driver knows.
    if proxy.dbapi_connection.autocommit:
        raise refusals.autocommits("use another isolation level than AUTOCOMMIT")

    def fetch(sql: str, arguments: Sequence[Any]) -> Awaitable[Any]:
        """Goes through SQLAlchemy, which on asyncpg begins a transaction only with a statement."""
        return run(lambda c: _rows(c.exec_driver_sql(sql, [tuple(arguments)])))

    dollars = dialect.paramstyle == "numeric_dollar"
    return await join_postgres(own, proxy.driver_connection, fetch, dollars=dollars)


def _rows(result: CursorResult[Any]) -> Sequence[Any]:
    return result.fetchall() if result.returns_rows else []


def runner(tx: Any, caller: Caller) -> Run:
    if isinstance(tx, Connection | Session | scoped_session):
        return lambda work: caller.call(lambda: work(_connection(tx)))
    if module := sys.modules.get("sqlalchemy.ext.asyncio"):
        held = tx() if isinstance(tx, module.async_scoped_session) else tx
        if isinstance(held, module.AsyncConnection | module.AsyncSession):
            refusals.require_awaited(tx, caller)
            return lambda work: held.run_sync(lambda blocking: work(_connection(blocking)))
    raise refusals.not_a_connection(tx, "pass a session or a connection")


def _connection(tx: Connection | Session | scoped_session[Any]) -> Connection:
    try:
        connection = tx if isinstance(tx, Connection) else tx.connection()
    except UnboundExecutionError:
        problem = "the session has no single engine; pass one of its connections"
        raise TransactionError(problem) from None
    if not connection.in_transaction():
        connection.begin()  # as its next statement would
    return connection
