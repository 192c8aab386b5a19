"""What only one kind of server does."""

import asyncio
import time

import pytest

from handoff_mq import ConfigError
from handoff_mq.records.rows import ABSENT, Change, Put, Row
from handoff_mq.store.postgres.pool import PostgresPool
from handoff_mq.store.sources import named_queries
from integration import servers
from integration.conftest import require
from tests.support import inside
from tests.support.servers import redis, sql
from tests.support.waiting import result, until

on_postgres = pytest.mark.stores("postgres")


@pytest.mark.embedded
async def test_a_wrong_password_is_a_mistake_and_not_an_outage(app, make_mq, store, store_url):
    if store == "redis":
        redis(store_url, "ACL", "SETUSER", "test", "on", ">secret", "~*", "&*", "+@all")
    wrong = store_url.replace("test:secret@", "").replace("//", "//test:hunter2@")
    with pytest.raises(ConfigError, match="refused"):
        await make_mq(store=wrong).channel("c").send(1)
    done = await app.command("relay", "--store", wrong)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "refused" in line and "hunter2" not in line


@on_postgres
async def test_an_idle_worker_makes_at_most_two_statements_a_second(mq, monkeypatch):
    for number in range(30):
        (channel := mq.channel(f"c{number}")).consumer(lambda state: state)
    statements, connection = [], PostgresPool.connection
    async with mq.running():
        await result(await channel.send(1))
        counters = mq._engine.counters
        await until(lambda: not (counters.has_news or counters.is_writing))
        await asyncio.sleep(1)
        monkeypatch.setattr(
            PostgresPool, "connection", lambda p: statements.append(1) or connection(p)
        )
        began = asyncio.get_running_loop().time()
        await asyncio.sleep(5)
        assert 0 < len(statements) <= 2 * (asyncio.get_running_loop().time() - began)


@on_postgres
@pytest.mark.embedded
async def test_the_printed_schema_serves_a_role_that_cannot_create(
    app, make_mq, store_url, namespace
):
    sql(store_url, (await app.command("migrate", "--sql")).stdout)
    tables = ", ".join(f"{namespace}_{name}" for name in ("schema", "records", "parts"))
    sql(store_url, f"CREATE ROLE {namespace} LOGIN PASSWORD 'secret'")
    sql(store_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {namespace}")
    mq = make_mq(store=store_url.replace("test:", f"{namespace}:"))
    (channel := mq.channel("c")).consumer(lambda state: state + 1)
    async with mq.running():
        assert await result(await channel.send(1)) == 2


@on_postgres
@pytest.mark.embedded
async def test_a_claim_reads_no_finished_rows(mq, namespace):
    """`benchmarks/growth.py` does the same with a million."""
    store = inside.repository(mq).store
    await mq.admin.migrate()

    async def rows_read(batch):
        rows = [Row(f"{batch}{n}", "consumer", "live/a", n, None, 1, b"") for n in range(50)]
        await store.write([Change([Put(row, ABSENT)]) for row in rows])
        query = named_queries("postgres", namespace)["claim"]
        read = (
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = $1"
        )
        async with store._pool.connection() as db, db.transaction():
            before = await db.fetchval(read, f"{namespace}_records")
            assert len(await db.fetch(query, ["live/a"], ["live/b"], [50], 2, 1000, True)) == 50
            return await db.fetchval(read, f"{namespace}_records") - before

    with_none = await rows_read("first")
    await store._pool.fetch(
        f"INSERT INTO {namespace}_records SELECT md5(n::text), 'consumer', 'done/a', n,"
        " NULL, 1, '', 2"
        " FROM generate_series(1, 50000) AS n"
    )
    assert await rows_read("second") == with_none <= 150


@pytest.mark.stores("pgbouncer")
@pytest.mark.embedded
async def test_handoffs_run_behind_pgbouncer(mq):
    (channel := mq.channel("c")).consumer(lambda state, ctx: ctx.step("double", lambda: state * 2))
    async with mq.running():
        handoffs = await asyncio.gather(*map(channel.send, range(50)))
        assert [await result(handoff) for handoff in handoffs] == list(range(0, 100, 2))
    assert (await mq.admin.status()).channels[0].executions == {"completed": 50}


@pytest.mark.stores("sqlite")
async def test_doctor_names_each_fault_with_its_fix(app, make_mq, amqp, namespace, monkeypatch):
    await amqp.declare_queue(f"{namespace}.channel.c", durable=True)
    with require(lambda: servers.Redis("--appendonly", "no")) as server:
        mq = make_mq(store=server.url, allow_data_loss=True)
        await mq.channel("c").send(1)
        done = await app.command("doctor", "--store", server.url)
        monkeypatch.setattr("time.time", lambda real=time.time: real() + 600)
        faults = {check.subject: check.fix for check in await mq.admin.doctor() if not check.ok}
        monkeypatch.undo()
        await mq.close()
    assert faults.keys() == {"durability", "clock", "queues"} and all(faults.values())
    assert (done.returncode, done.stderr) == (1, "") and "Fix: set appendonly yes" in done.stdout
    [store, *_] = await app.json("doctor", "--store", server.url)
    assert (store["ok"], store["fix"]) == (False, "start the store, or correct its address")
