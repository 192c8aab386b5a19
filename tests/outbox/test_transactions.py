"""Callers' transactions on SQLite."""

import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from handoff_mq import TransactionError
from handoff_mq.outbox.transactions.sqlite import JoinedSqlite
from tests.support.callers import SQLITE_KINDS, Kind, django_connection
from tests.support.histories import history
from tests.support.transaction_contract import SqlTransactionContract
from tests.support.waiting import failure, result, until


class TestSqlite(SqlTransactionContract):
    @pytest.fixture(params=SQLITE_KINDS)
    def kind(self, request, store_url):
        kind = Kind(request.param, store_url, "business")
        kind.create_table()
        return kind


@pytest.fixture
def path(store_url):
    return store_url.removeprefix("sqlite:///")


def test_what_cannot_be_joined_is_refused_by_cause(mq, store_url, path, tmp_path):
    channel, engine = mq.channel("c"), create_engine(store_url)
    with django_connection(store_url) as outside_atomic:
        for tx, cause in [
            (sqlite3.connect(path, isolation_level=None), "commit by itself"),
            (engine.connect().execution_options(isolation_level="AUTOCOMMIT"), "commit by itself"),
            (outside_atomic, "atomic"),
            (engine, "Engine: a pool, engine"),
            (sessionmaker(engine), "pass a session"),
            (Session(), "no single engine"),
            (AsyncSession(create_async_engine("sqlite+aiosqlite://")), "await"),
            (sqlite3.connect(tmp_path / "other.db"), r"other\.db, which is not the store's"),
            (sqlite3.connect(":memory:"), "in memory"),
            ("a string", "builtins.str"),
        ]:
            with pytest.raises(TransactionError, match=cause):
                channel.send_sync(1, key="k", tx=tx)
    assert channel.handoff("k").status_sync().delivery is None


def test_an_explicit_transaction_on_an_autocommit_connection_is_joined_and_left_open(mq, path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        handoff = mq.channel("c").send_sync(1, tx=connection)
        assert connection.in_transaction
        connection.execute("COMMIT")
    assert handoff.status_sync().delivery == "pending"


async def test_waiting_on_the_handlers_own_transaction_names_the_cause(mq, path):
    channel = mq.channel("c")

    @channel.consumer(max_attempts=1)
    def handle(state, ctx):
        with closing(sqlite3.connect(path, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            ctx.checkpoint(1)

    handoff = await channel.send(0)
    await mq.drain()
    failed = str(await failure(handoff))
    assert "write lock" in failed and "this caller's own" in failed


async def test_waiting_on_someone_elses_transaction_uses_no_attempt(make_mq, path):
    mq, events = make_mq(lease="2s"), []
    channel, other = mq.channel("c"), sqlite3.connect(path, timeout=30, check_same_thread=False)

    @channel.consumer(max_attempts=1)
    def handle(state, ctx):
        if not events:
            other.execute("BEGIN IMMEDIATE")
        try:
            ctx.checkpoint(1)
        finally:
            events.append(ctx.attempt)

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: events)
        repository = mq._engine.repository()
        await until(lambda: repository.troubled_at > 0)
        since = repository.troubled_at
        await until(lambda: repository.troubled_at > since + 1000)
        other.close()
        await result(handoff)
    assert events == [1, 1]


def test_no_callers_library_or_driver_is_imported_unasked(path):
    program = f"""
import sqlite3, sys, handoff_mq
connection = sqlite3.connect({path!r})
handoff_mq.HandoffMQ("sqlite:///" + {path!r}).channel("c").send_sync(1, tx=connection)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "handoff_mq.outbox.transactions.sqlite" in loaded
    assert not loaded & {
        "sqlalchemy",
        "django",
        "psycopg",
        "asyncpg",
        "redis",
        "aio_pika",
        "pydantic",
    }


async def test_a_write_between_a_sends_read_and_its_write_fails_no_transaction(
    mq, store_url, monkeypatch
):
    path, now, tries = store_url.removeprefix("sqlite:///"), JoinedSqlite.now, []

    async def write_meanwhile(self):
        with closing(sqlite3.connect(path, timeout=0)) as other, suppress(sqlite3.OperationalError):
            tries.append(None)
            other.execute(f"CREATE TABLE meanwhile_{len(tries)} (n)")
        return await now(self)

    channel = mq.channel("c", order_by=lambda said: "one key")
    await channel.send(history(8))
    monkeypatch.setattr(JoinedSqlite, "now", write_meanwhile)
    with closing(sqlite3.connect(path, check_same_thread=False)) as tx:
        tx.execute("BEGIN DEFERRED")
        handoff = await channel.send(history(9), tx=tx)
        tx.commit()
    assert tries and (await handoff.status()).delivery == "pending"
