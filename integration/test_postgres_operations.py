"""PostgreSQL as it is run: several roles, old snapshots, and a pooler with nothing to spare."""

import asyncio
from contextlib import AsyncExitStack, closing

import asyncpg
import psycopg2
import pytest
from psycopg2.pool import SimpleConnectionPool

from handoff_mq import ConfigError, TransactionError
from handoff_mq.records.queues import Phase
from handoff_mq.records.rows import ABSENT, Change, Put, Row
from handoff_mq.store.port import Take
from handoff_mq.store.postgres import bookmarks
from integration import servers
from integration.conftest import require
from tests.released.checks import each_release
from tests.released.releases import RELEASES
from tests.support import inside
from tests.support.callers import Kind
from tests.support.servers import names_in, sql
from tests.support.waiting import result, until

pytestmark = [pytest.mark.embedded, pytest.mark.stores("postgres")]


@pytest.fixture
async def db(store_url):
    connection = await asyncpg.connect(store_url)
    yield connection
    await connection.close()


@pytest.fixture
def role(db, store_url, namespace):
    async def create(suffix, *statements):
        name = f"{namespace}{suffix}"
        await db.execute(";".join([f"CREATE ROLE {name} LOGIN PASSWORD 'secret'", *statements]))
        return store_url.replace("test:", f"{name}:")

    return create


async def faults(mq):
    return {c.subject: f"{c.finding}; {c.fix}" for c in await mq.admin.doctor() if not c.ok}


async def test_a_second_role_does_not_silently_get_a_second_store(make_mq, role, namespace, caplog):
    a, b = f"{namespace}a", f"{namespace}b"
    first = make_mq(store=await role("a", f"CREATE SCHEMA AUTHORIZATION {a}"))
    url = await role("b", f"CREATE SCHEMA AUTHORIZATION {b}")
    await first.channel("c").send(1)
    with pytest.raises(ConfigError, match=f"schema {a},.* schema {b}; .*schema={a}"):
        await make_mq(store=url).admin.migrate()
    assert a in (await faults(make_mq(store=url)))["schema"]

    chosen = make_mq(store=f"{url}?options=-csearch_path%3D{b}")
    await chosen.channel("c").send(1)
    assert await faults(chosen) == {} and not caplog.records

    await make_mq(store=url).channel("c").send(1)
    assert f"separate store in the schema {b}" in caplog.text
    assert f"tables in the schema {b}" in (await faults(first))["schema"]


@pytest.mark.parametrize("has_its_own_store", [True, False])
async def test_a_second_role_that_names_the_schema_writes_there(
    make_mq, role, db, namespace, has_its_own_store
):
    a, b = f"{namespace}a", f"{namespace}b"
    owners = await role("a", f"CREATE SCHEMA AUTHORIZATION {a}")
    url = await role("b", f"CREATE SCHEMA AUTHORIZATION {b}", f"GRANT USAGE ON SCHEMA {a} TO {b}")
    await make_mq(store=owners).admin.migrate()
    await db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {a} TO {b}")
    if has_its_own_store:
        await make_mq(store=f"{url}?schema={b}").admin.migrate()
    shared = f"{url}?schema={a}&pgbouncer=true"  # so that every write goes through the function
    handoff = await make_mq(store=shared).channel("c").send(1)
    assert await db.fetchval(f"SELECT kind FROM {a}.{namespace}_records WHERE id = $1", handoff.id)


@each_release
@pytest.mark.parametrize("by", ["the owner", "a superuser"])
async def test_a_migration_keeps_the_schema_the_owner_and_the_grants(
    release, by, old, make_mq, role, db, namespace, store_url
):
    a, b = f"{namespace}a", f"{namespace}b"
    owners = await role("a", f"CREATE SCHEMA AUTHORIZATION {a}")
    url = await role("b", f"CREATE SCHEMA AUTHORIZATION {b}", f"GRANT USAGE ON SCHEMA {a} TO {b}")
    (older := old(release, owners)).write('mq.channel("c").send_sync(1, key="old")')
    assert await older.exit_code(older.python("app.py")) == 0
    await db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {a} TO {b}")
    shared = f"{url}?schema={a}&pgbouncer=true"  # so that every write goes through the function

    with pytest.raises(ConfigError, match=r"may not migrate it.*run handoff-mq migrate as the"):
        await make_mq(store=shared).channel("c").send(1)
    assert await db.fetchval(f"SELECT array_agg(version) FROM {a}.{namespace}_schema") == [1]
    superusers = f"{store_url}?options=-csearch_path%3Dpublic,{a}"
    assert await make_mq(store=owners if by == "the owner" else superusers).admin.migrate() == 2

    for key, mq in ("old", make_mq(store=shared)), ("new", make_mq(store=owners)):
        (channel := mq.channel("c")).consumer(lambda state: state + 1)
        async with mq.running():
            assert await result(await channel.send(1, key=key)) == 2
    homes = f"SELECT schemaname, tableowner FROM pg_tables WHERE tablename LIKE '{namespace}%'"
    assert list(map(tuple, await db.fetch(homes))) == [(a, a)] * 3


async def test_a_migration_grants_nothing_new_and_drops_nothing_in_silence(
    old, make_mq, role, db, namespace
):
    a, b = f"{namespace}a", f"{namespace}b"
    owners = await role("a", f"CREATE SCHEMA AUTHORIZATION {a}")
    await role("b")
    (older := old(RELEASES[-1], owners)).write('mq.channel("c").send_sync(1)')
    assert await older.exit_code(older.python("app.py")) == 0
    table, function = f"{a}.{namespace}_records", f"{a}.{namespace}_write"
    await db.execute(
        f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC; GRANT SELECT (queue) ON {table} TO {b};"
        f"ALTER DEFAULT PRIVILEGES FOR ROLE {a} GRANT SELECT ON TABLES TO {b};"
        f"CREATE PUBLICATION {a} FOR TABLE {table}; ALTER TABLE {table} ENABLE ROW LEVEL SECURITY"
    )
    with pytest.raises(ConfigError, match=f"publication {a}, row security, .* column queue; drop"):
        await make_mq(store=owners).admin.migrate()
    await db.execute(
        f"DROP PUBLICATION {a}; REVOKE SELECT (queue) ON {table} FROM {b};"
        f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY"
    )
    await make_mq(store=owners).channel("c").send(2)
    assert not await db.fetchval(
        f"SELECT has_table_privilege('{b}', '{table}', 'SELECT')"
        f" OR has_function_privilege('{b}', '{function}'::regproc, 'EXECUTE')"
    )


async def test_a_migration_does_not_wait_out_an_autovacuum(old, make_mq, namespace):
    with require(lambda: servers.Postgres("autovacuum_naptime=1")) as server:
        (older := old(RELEASES[-1], server.url)).write('mq.channel("c").send_sync(1, key="old")')
        assert await older.exit_code(older.python("app.py")) == 0
        table = f"{namespace}_records"
        sql(
            server.url,
            f"ALTER TABLE {table} SET (autovacuum_vacuum_cost_delay = 100,"
            f" autovacuum_vacuum_cost_limit = 1); INSERT INTO {table}"
            " SELECT n, 'dead', '', 0, 0, 1, '' FROM generate_series(1, 100000) AS n;"
            f"DELETE FROM {table} WHERE kind = 'dead'",
        )
        vacuums = f"SELECT 1 FROM pg_stat_progress_vacuum WHERE relid = '{table}'::regclass"
        await until(lambda: sql(server.url, vacuums))
        mq = make_mq(store=server.url)
        assert (await mq.channel("c").handoff("old").status()).delivery == "pending"
        await mq.close()


async def test_doctor_names_the_grants_that_make_a_role_work(mq, make_mq, role, db, namespace):
    await mq.admin.migrate()
    limited = make_mq(store=await role("r"))
    await db.execute(f"REVOKE EXECUTE ON FUNCTION {namespace}_write FROM PUBLIC")
    await db.execute((await faults(limited))["permissions"].split("; ", 1)[1])
    assert await faults(limited) == {}
    (channel := limited.channel("c")).consumer(lambda state: state + 1)
    async with limited.running():
        assert await result(await channel.send(1)) == 2


async def test_doctor_fails_a_role_that_is_read_only_by_default(make_mq, role, namespace):
    name = f"{namespace}r"
    setting = f"ALTER ROLE {name} SET default_transaction_read_only = on"
    url = await role("r", f"CREATE SCHEMA AUTHORIZATION {name}", setting)
    assert "read_only" in str(await faults(make_mq(store=url)))


async def test_doctor_names_a_prepared_transaction_and_a_standby(make_mq):
    with require(lambda: servers.Postgres("max_prepared_transactions=1")) as server:
        sql(server.url, "BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'forgotten'")
        await pass_transactions(server.url, 20)
        checks = await make_mq(store=server.url).admin.doctor()
        assert any("prepared transaction 'forgotten'" in check.finding for check in checks)
        server.stop()
        (server.folder / "data" / "standby.signal").touch()
        server.start()
        assert "standby" in str(await faults(make_mq(store=server.url)))


@pytest.mark.parametrize("may", ["not create", "nothing", "only read"])
async def test_a_role_without_privileges_ends_a_worker(app, mq, role, namespace, may):
    if may != "not create":
        await mq.admin.migrate()
    grant = f"GRANT pg_read_all_data TO {namespace}r"
    app.configure(store=await role("r", *[grant] * (may == "only read")))
    app.write(
        "from handoff_mq import HandoffMQ\nmq = HandoffMQ()\n"
        "mq.channel('c').consumer(lambda state: state)"
    )
    done = await app.command("worker", "app:mq")
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert done.stderr.count("permission denied") == 1, done.stderr
    done = await app.command("doctor")
    assert done.returncode == 1 and "GRANT" in done.stdout


@pytest.mark.stores("sqlite", "redis", "postgres")
async def test_doctor_creates_no_store(app, store_url, store, tmp_path, namespace):
    if store == "sqlite":
        assert "could create it" in (await app.command("doctor")).stdout
        assert not (tmp_path / "store.db").exists()
        sql(store_url, "CREATE TABLE business (name text)")
    done = await app.command("doctor")
    assert done.returncode == 1 and "no store yet" in done.stdout and "migrate" in done.stdout
    assert not names_in(store_url, namespace)


async def pass_transactions(url, count):
    db = await asyncpg.connect(url)
    await db.execute(
        f"DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
    )
    await db.close()


@pytest.fixture
async def snapshot(mq, store_url):
    """The process id of a report that began before any handoff."""
    await mq.admin.migrate()
    report = await asyncpg.connect(store_url, server_settings={"application_name": "report"})
    await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    await pass_transactions(store_url, 20)
    yield report.get_server_pid()
    await report.close()


async def until_bookmarked(store):
    async def has_bookmarks():
        return await store._bookmarks() is not None

    await until(has_bookmarks)


async def test_doctor_names_an_old_transaction(mq, snapshot):
    found = [c.finding for c in await mq.admin.doctor() if c.subject == "snapshots"]
    assert any(f"pid {snapshot} (application 'report')" in finding for finding in found)


async def test_claims_and_polls_skip_what_an_old_snapshot_keeps(
    mq, snapshot, db, namespace, monkeypatch
):
    store, dead = inside.repository(mq).store, 5000
    await db.execute(
        f"INSERT INTO {namespace}_records SELECT n::text, 'consumer', 'live/a', n, n, 1, '', 2"
        f" FROM generate_series(1, {dead}) AS n; DELETE FROM {namespace}_records"
    )
    await until_bookmarked(store)
    monkeypatch.setattr(bookmarks, "ROUND_MS", 600_000)  # however slow the machine
    entries, fetch = [], store._pool.fetch

    async def counting(query, *arguments):
        read = (
            f"SELECT pg_stat_get_xact_tuples_returned('{namespace}_records_by_queue'::regclass)"
            f" + pg_stat_get_xact_tuples_returned('{namespace}_records_by_expiry'::regclass)"
        )
        async with store._pool.connection() as ours, ours.transaction():
            before = await ours.fetchval(read)
            rows = await ours.fetch(query, *arguments)
            entries.append(await ours.fetchval(read) - before)
        return rows

    monkeypatch.setattr(store._pool, "fetch", counting)
    for number in range(10):
        [(now,)] = await fetch(store._sql["now"])
        row = Row(f"new{number}", "consumer", "live/a", now, None, 1, b"")
        await store.write([Change([Put(row, ABSENT)])])
        assert (await store.heads(Phase.LIVE)).due["live/a"] == now
        assert [r.id for r in await store.claim([Take("live/a", "live/b", 5)], 2, 9999)] == [row.id]
    assert entries[0] >= dead and max(entries[1:]) < 50


async def test_a_row_committed_behind_the_bookmarks_is_not_missed(mq, make_mq, snapshot, store_url):
    got = []
    (channel := mq.channel("c")).consumer(got.append)
    async with mq.running():
        async with Kind("asyncpg", store_url, "").begin() as t:
            await t.send(make_mq().channel("c"), "late")
            await until_bookmarked(inside.repository(mq).store)
            for number in range(5):
                await result(await channel.send(number))
        await until(lambda: "late" in got)


async def test_drain_sees_a_row_behind_the_bookmarks(mq, snapshot, db, namespace):
    store = inside.repository(mq).store
    await until_bookmarked(store)
    insert = (
        f"INSERT INTO {namespace}_records VALUES ($1, 'consumer', 'live/a', $2, NULL, 1, '', 2)"
    )
    await db.execute(insert, "first", await store.now())
    await store.heads(Phase.LIVE)
    assert len(await store.claim([Take("live/a", "done/a", 5)], 2, 1)) == 1
    await db.execute(insert, "early", 1)
    heads = await store.heads(Phase.LIVE)
    assert heads.due["live/a"] <= heads.now
    await until(lambda: store.claim([Take("live/a", "done/a", 5)], 2, 1))


@pytest.mark.stores("pgbouncer")
@pytest.mark.parametrize(
    ("name", "is_new"),
    [
        *((name, False) for name in ("asyncpg", "psycopg", "django", "async_session+asyncpg")),
        ("psycopg2", True),
        ("asyncpg", True),
    ],
)
async def test_the_first_tx_needs_no_second_connection(mq, make_mq, store_url, name, is_new):
    if not is_new:
        await make_mq().admin.migrate()
    channel, kind = mq.channel("c"), Kind(name, store_url, "")
    async with AsyncExitStack() as others:
        for _ in range(4):  # of the pool's five
            other = await asyncpg.connect(store_url, statement_cache_size=0)
            others.push_async_callback(other.close)
            await others.enter_async_context(other.transaction())
        async with asyncio.timeout(20), kind.begin() as t:
            await t.send(channel, 1, key="k")
            await t.send(channel, 2)
    assert (await channel.handoff("k").status()).delivery == "pending"


@pytest.mark.stores("pgbouncer")
async def test_tables_that_a_caller_rolled_back_are_made_again(mq, store_url):
    channel, held = mq.channel("c"), [psycopg2.connect(store_url) for _ in range(5)]
    for connection in held:
        connection.cursor().execute("SELECT 1")
    for number in range(2):
        await channel.send(number, tx=held[0])
    for connection in held:
        connection.rollback()
    handoff = await channel.send(3, tx=held[0])
    held[0].commit()
    for connection in held:
        connection.close()
    assert (await handoff.status()).delivery == "pending"


async def test_what_cannot_be_joined_of_psycopg2(mq, store_url):
    channel = mq.channel("c")
    with closing(psycopg2.connect(store_url)) as connection:
        connection.autocommit = True
        for tx, cause in [
            (connection, "commit by itself"),
            (connection.cursor(), "pass the connection"),
            (SimpleConnectionPool(0, 1, store_url), "a pool"),
        ]:
            with pytest.raises(TransactionError, match=cause):
                await channel.send(1, tx=tx)
