"""Callers' transactions on PostgreSQL and Redis."""

import asyncio

import asyncpg
import psycopg
import pytest
import redis
from psycopg_pool import ConnectionPool
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from handoff_mq import TransactionError
from tests.support import inside
from tests.support.callers import POSTGRES_KINDS, Kind, kinds
from tests.support.transaction_contract import (
    SqlTransactionContract,
    TransactionContract,
    collecting,
)
from tests.support.waiting import result, until

pytestmark = pytest.mark.embedded
on_postgres, on_redis = pytest.mark.stores("postgres"), pytest.mark.stores("redis")


@on_postgres
class TestPostgres(SqlTransactionContract):
    kind = kinds(*POSTGRES_KINDS)


@pytest.mark.stores("pgbouncer")
class TestBehindPgBouncer(SqlTransactionContract):
    kind = kinds("asyncpg", "psycopg")


@on_redis
class TestRedis(TransactionContract):
    kind = kinds("pipeline", "async_pipeline")


@on_postgres
async def test_what_cannot_be_joined_on_postgres(mq, store_url, redis_server):
    channel = mq.channel("c")
    autocommit = create_async_engine(
        store_url.replace(":", "+asyncpg:", 1), isolation_level="AUTOCOMMIT"
    )
    async with (
        asyncpg.create_pool(store_url, min_size=1) as pool,
        pool.acquire() as idle,
        autocommit.begin() as pretending,
    ):
        for tx, cause in [
            (pool, "Pool: a pool"),
            (idle, "commit by itself"),
            (pretending, "commit by itself"),
            (psycopg.connect(store_url, autocommit=True), "commit by itself"),
            (ConnectionPool(store_url, open=False), "a pool"),
            (autocommit, "AsyncEngine"),
            (create_engine("sqlite://").connect(), "sqlite database, which is not the store's"),
            (redis.from_url(redis_server.url).pipeline(), "redis database"),
        ]:
            with pytest.raises(TransactionError, match=cause):
                await channel.send(1, key="k", tx=tx)
    await autocommit.dispose()
    with psycopg.connect(store_url.removesuffix("postgres") + "template1") as elsewhere:
        with pytest.raises(TransactionError, match=r"template1 .* not the store's"):
            await channel.send(1, key="k", tx=elsewhere)
        assert elsewhere.execute("SELECT 1").fetchone() == (1,)
    assert (await channel.handoff("k").status()).delivery is None


@on_postgres
async def test_the_callers_search_path_and_isolation_do_not_matter(mq, store_url):
    with psycopg.connect(store_url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SET search_path = pg_catalog")
        connection.execute("SELECT 1")  # a snapshot from before our schema exists
        handoff = await mq.channel("c").send(1, tx=connection)
    assert (await handoff.status()).delivery == "pending"


@on_postgres
async def test_one_handlers_open_transaction_stalls_no_neighbours_lease(
    make_mq, store_url, namespace
):
    mq, kind, release, calls = (
        make_mq(lease="2s"),
        Kind("asyncpg", store_url, ""),
        asyncio.Event(),
        [],
    )
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state):
        if state == "locks":
            async with kind.begin() as t:
                await t.complete()
                calls.append(state)
                await release.wait()
        else:
            calls.append(state)
            await release.wait()

    async with mq.running():
        locks, neighbour = await channel.send("locks"), await channel.send("neighbour")
        await until(lambda: len(calls) == 2)
        first_end = (await inside.records(mq, neighbour)).consumer.due_at

        async def is_renewed():
            return (await inside.records(mq, neighbour)).consumer.due_at > first_end + 3000

        await until(is_renewed)
        release.set()
        await result(locks), await result(neighbour)
    assert sorted(calls) == ["locks", "neighbour"]


@on_postgres
async def test_an_uncommitted_key_holds_up_only_its_own_duplicate(mq, store_url):
    channel, got = collecting(mq)
    async with Kind("asyncpg", store_url, "").begin() as t:
        await t.send(channel, "same", key="k")
        duplicate = asyncio.create_task(channel.send("same", key="k"))
        await asyncio.gather(*(channel.send(number) for number in range(5)))
        assert not duplicate.done()
    await duplicate
    await mq.drain()
    assert sorted(map(str, got)) == [*"01234", "same"]


@on_postgres
async def test_pruning_spares_a_handoff_that_is_not_committed_yet(mq, store_url):
    channel, got = collecting(mq)
    with pytest.raises(ZeroDivisionError):
        channel.publisher(key=lambda: "k")(lambda: 1 / 0)()  # leaves an abandoned call
    async with Kind("asyncpg", store_url, "").begin() as t:
        await t.send(channel, "state", key="k")
        assert await mq.admin.prune(older_than=0) == 0
    await mq.drain()
    assert got == ["state"]


@on_redis
async def test_what_cannot_be_joined_on_redis(mq, store_url):
    channel, client = mq.channel("c"), redis.from_url(store_url)
    watching = client.pipeline()
    watching.watch("key")
    for tx, cause in [
        (client, "pipeline"),
        (client.pipeline(transaction=False), "commit by itself"),
        (watching, r"multi\(\)"),
        (redis.from_url(store_url[:-1] + "5").pipeline(), "another Redis"),
    ]:
        with pytest.raises(TransactionError, match=cause):
            await channel.send(1, key="k", tx=tx)
    assert (await channel.handoff("k").status()).delivery is None


@on_redis
@pytest.mark.parametrize("taken_over", [False, True])
async def test_a_lost_lease_fails_the_whole_exec_and_a_renewal_does_not(
    make_mq, store_url, namespace, taken_over
):
    mq, client, outcomes = make_mq(lease="1s"), redis.from_url(store_url), []
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        with pytest.raises(TransactionError, match="must come first"):
            await ctx.complete(tx=client.pipeline().incr("early"))
        pipeline = client.pipeline()
        await ctx.complete(tx=pipeline)
        pipeline.incr(namespace)
        before = (await inside.records(mq, ctx)).consumer

        async def is_renewed():
            return (await inside.records(mq, ctx)).consumer.due_at > before.due_at

        await until(is_renewed)
        if taken_over:
            await inside.rewrite(mq, before, token=7, due_at=2**50)
        try:
            outcomes.append(pipeline.execute()[-1])
        except redis.WatchError:
            outcomes.append("refused")

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: outcomes)
    expected = (["refused"], None, "running") if taken_over else ([1], b"1", "completed")
    assert (outcomes, client.get(namespace), (await handoff.status()).execution) == expected


@on_redis
async def test_a_key_conflict_found_at_exec_is_a_dead_letter_with_the_refused_state(mq, store_url):
    channel, got = collecting(mq)
    async with Kind("pipeline", store_url, "").begin() as t:
        await t.send(channel, "loser", key="contested")
        await t.send(channel, "same", key="agreed")
        await t.send(channel, "yielding", key="contested", keep_first=True)
        await channel.send("winner", key="contested")
        await channel.send("same", key="agreed")
    await mq.drain()
    [letter] = await mq.admin.dead_letters()
    assert (sorted(got), letter.reason) == (["same", "winner"], "key_conflict")
    assert (await mq.admin.show(letter.id, state=True))["state"] == "loser"


@on_redis
@pytest.mark.parametrize("label", ["tenant", "subject"])
async def test_another_owner_found_at_exec_is_a_dead_letter(mq, store_url, label):
    channel, got = collecting(mq)
    async with Kind("pipeline", store_url, "").begin() as t:
        for who in ("a", "a", "b", None):
            await t.send(channel, "same", key="k", **{label: who})
    await mq.drain()
    reasons = [letter.reason for letter in await mq.admin.dead_letters()]
    assert (got, reasons) == (["same"], ["key_conflict"] * 2)


@on_redis
async def test_a_signal_that_loses_before_exec_fails_the_whole_pipeline(mq, store_url):
    handoff = await mq.channel("c").send(0)
    with redis.Redis.from_url(store_url) as client, client.pipeline() as pipeline:
        pipeline.set(f"approved:{handoff.id}", 1)
        assert handoff.signal_sync("go", "mine", tx=pipeline)
        with pytest.raises(TransactionError, match="only one signal"):
            handoff.signal_sync("other", tx=pipeline)
        assert await handoff.signal("go", "theirs")
        with pytest.raises(redis.WatchError):
            pipeline.execute()
        assert client.get(f"approved:{handoff.id}") is None


@on_postgres
async def test_a_signal_in_an_open_transaction_holds_off_the_timeout_and_nothing_else(
    mq, store_url
):
    channel = mq.channel("c")
    channel.consumer(lambda timeout, ctx: ctx.wait("go", timeout=timeout))
    async with mq.running(), asyncpg.create_pool(store_url, min_size=1) as pool:
        held, other = await channel.send("3s"), await channel.send(None)
        await until(held.waits)
        async with pool.acquire() as connection, connection.transaction():
            assert await held.signal("go", "in time", tx=connection)
            await asyncio.sleep(3.2)
            assert await other.signal("go", 1)
            assert await result(other) == 1
        assert await result(held) == "in time"


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "async_session+asyncpg"])
@on_postgres
async def test_open_transactions_on_two_order_keys_in_opposite_orders(mq, store_url, driver):
    await _in_opposite_orders(mq, driver, store_url)


@on_redis
async def test_pipelines_on_two_order_keys_in_opposite_orders(mq, store_url):
    await _in_opposite_orders(mq, "async_pipeline", store_url)


async def _in_opposite_orders(mq, driver, url):
    """Neither blocks the other, nor a send or a completion beside them."""
    channel, got = mq.channel("c", order_by=lambda state: state[0]), []
    channel.consumer(got.append)
    async with mq.running(), Kind(driver, url, "").begin() as late:
        await late.send(channel, "a late")
        async with Kind(driver, url, "").begin() as early:
            await early.send(channel, "b early")
            await late.send(channel, "b late")
            await early.send(channel, "a early")
        await result(await channel.send("a alone"))
        await until(lambda: "b early" in got)
    await mq.drain()
    assert [state for state in got if state[0] == "a"] == ["a early", "a alone", "a late"]
    assert [state for state in got if state[0] == "b"] == ["b early", "b late"]
