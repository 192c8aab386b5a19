"""A server that has no connection to spare, or that has ended ours, costs running work nothing."""

import asyncio
import math
import threading
from contextlib import asynccontextmanager

import pytest

from handoff_mq import StoreUnavailable, current
from handoff_mq.concurrency import bridge
from handoff_mq.store import connections, lifeline
from tests.support import inside
from tests.support.servers import sql
from tests.support.waiting import result, until, until_status

pytestmark = pytest.mark.embedded

LEASE_MS = 2000


class LimitedPostgres:
    """A role with a connection limit. The tests' own role stays free to watch."""

    def __init__(self, url, name):
        self._admin, self._name = url, name
        self.url = url.replace("test:", f"{name}:")
        sql(url, f"CREATE ROLE {name} LOGIN PASSWORD 'secret' IN ROLE test")

    def allow(self, count):
        sql(self._admin, f"ALTER ROLE {self._name} CONNECTION LIMIT {count}")

    def end(self, ids):
        for pid in ids:
            sql(self._admin, f"SELECT pg_terminate_backend({pid}, 5000)")

    def id_of(self, connection):
        return connection.get_server_pid()

    def pool_of(self, store):
        return store._pool._connections

    def close(self):
        """The role goes with the server."""


class LimitedRedis:
    """`maxclients`, changed through a connection that is already open."""

    def __init__(self, url, _name):
        from redis import from_url

        self.url = url
        self._admin = from_url(url, decode_responses=True, single_connection_client=True)

    def allow(self, count):
        self._admin.config_set("maxclients", count + 1)

    def end(self, ids):
        for port in ids:
            self._admin.client_kill_filter(addr=f"127.0.0.1:{port}")

    def id_of(self, connection):
        return connection._writer.get_extra_info("sockname")[1]

    def pool_of(self, store):
        return store._redis.connection_pool.connections

    def close(self):
        self.allow(1000)
        self._admin.close()


@pytest.fixture
def server(store, store_url, namespace):
    limited = {"postgres": LimitedPostgres, "redis": LimitedRedis}[store](store_url, namespace)
    connections._server.cache_clear()  # forget that an earlier test found it full
    yield limited
    limited.close()


@pytest.fixture
def mq(make_mq, server):
    return make_mq(store=server.url, lease=LEASE_MS / 1000)


async def keepers_connections(mq, server):
    async def ids():
        pool = server.pool_of(mq._engine._lifeline._own())
        return {server.id_of(one) for one in pool._open if pool._driver.is_usable(one)}

    return await asyncio.wrap_future(bridge.submit(ids()))


@asynccontextmanager
async def keeper_cut_off(mq, server):
    """The server ends the lease thread's connections, and gives out no new ones."""
    server.allow(0)
    server.end(await keepers_connections(mq, server))
    await until(lambda: "cannot renew leases" in (mq._engine.leases.problem or ""))
    yield
    server.allow(100)


async def outlives_two_leases(mq, handoff, kind):
    """Waits until the lease has been renewed that far, and checks that it never ran out."""
    first = getattr(await inside.records(mq, handoff), kind)

    async def is_renewed():
        now = getattr(await inside.records(mq, handoff), kind)
        assert (now.status, now.token) == ("running", first.token)
        assert now.due_at > mq._engine.clock.now()
        return now.due_at > first.due_at + 2 * LEASE_MS

    await until(is_renewed)


@pytest.mark.parametrize("blocking", [False, True])
async def test_running_work_keeps_its_lease_and_no_more_is_claimed(mq, server, caplog, blocking):
    channel, runs, go = mq.channel("c"), [], threading.Event()

    def handle_blocking(state, ctx):
        runs.append(state)
        go.wait(45)
        mq.channel(f"after-{state}").send_sync(state, key=state)
        return ctx.step("recorded", lambda: state)

    async def handle(state, ctx):
        runs.append(state)
        await until(go.is_set)
        return await ctx.step("recorded", lambda: state)

    channel.consumer(handle_blocking if blocking else handle)
    async with inside.serving(mq) as worker:
        await worker.until_ready()
        first = await channel.send("first")
        await until(lambda: runs)
        async with keeper_cut_off(mq, server):
            second = await channel.send("second")
            await outlives_two_leases(mq, first, "consumer")
            assert "cannot renew leases" in await worker.problem()
            assert not await channel.readiness()
            assert "cannot renew leases" in repr(await mq.admin.status())
            assert worker.worker.why_stuck() is None  # a restart would not help
            go.set()
            assert await result(first) == "first"
            assert (await second.status()).execution == "waiting"
            assert mq._engine.unreachable_at() == -math.inf
        assert await result(second) == "second"
        await until(channel.readiness)
    assert runs == ["first", "second"]
    assert sum("no new work is claimed" in message for message in caplog.messages) == 1


async def test_a_publisher_keeps_its_lease(mq, server):
    channel, began, go = mq.channel("c"), asyncio.Event(), asyncio.Event()

    @channel.publisher(key=lambda: "k")
    async def publish():
        began.set()
        await go.wait()
        return await current().step("recorded", lambda: "value")

    call = asyncio.create_task(publish())
    await began.wait()
    await until(lambda: mq._engine.leases.problem is None)
    async with keeper_cut_off(mq, server):
        await outlives_two_leases(mq, channel.handoff("k"), "publisher")
        go.set()
        assert await asyncio.wait_for(call, 45) == "value"


async def test_a_worker_with_one_connection_waits_and_one_with_two_works(mq, server, caplog):
    channel, runs = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        runs.append(state)
        await ctx.step("recorded", lambda: state)

    server.allow(1)
    handoffs = await asyncio.gather(*map(channel.send, range(20)))
    async with inside.serving(mq) as worker:
        await until_status(handoffs[-1], execution="waiting")
        await until(lambda: "no new work is claimed" in caplog.text)
        assert "cannot renew leases" in await worker.problem()
        assert not runs and not await channel.readiness()
        server.allow(2)
        await asyncio.gather(*map(result, handoffs))
    assert sorted(runs) == list(range(20))


async def test_a_worker_gives_up_its_spare_connections_for_the_keeper(mq, server):
    (channel := mq.channel("c")).consumer(lambda state: state)
    repository = inside.repository(mq)
    server.allow(4)
    await asyncio.gather(*(repository.ask(lambda store: store.now()) for _ in range(200)))
    async with mq.running():
        assert await result(await channel.send(1)) == 1


async def test_calls_share_the_only_connection_and_none_is_an_outage(mq, server):
    await mq.admin.migrate()
    store = inside.repository(mq).store
    server.allow(0)
    assert len(await asyncio.gather(*(store.now() for _ in range(50)))) == 50
    await store.close()
    with pytest.raises(StoreUnavailable):
        await store.now()


async def test_an_idle_worker_keeps_the_keepers_connection_and_no_spare_ones(
    mq, server, monkeypatch
):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 2)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(lifeline, "_PING_SECONDS", 0.1)
    (channel := mq.channel("c")).consumer(lambda state: state)
    store = inside.repository(mq).store
    async with mq.running():
        await asyncio.gather(*(store.now() for _ in range(50)))
        pool, at_first = server.pool_of(store), await keepers_connections(mq, server)
        most = len(pool._open)
        await until(lambda: len(pool._open) < most)
        assert at_first & await keepers_connections(mq, server)
        server.allow(0)
        assert await result(await channel.send(1)) == 1


async def test_a_connection_that_goes_silent_costs_no_lease(make_mq, server):
    """As when a proxy forgets a connection, and tells neither end."""
    mq = make_mq(store=server.url, lease=2 * LEASE_MS / 1000)
    channel, runs, go = mq.channel("c"), [], asyncio.Event()

    @channel.consumer
    async def handle(state):
        runs.append(state)
        await go.wait()

    async def silence():
        for one in server.pool_of(mq._engine._lifeline._own())._open:
            transport = one._writer.transport if hasattr(one, "_writer") else one._transport
            transport.write = transport.writelines = lambda data: None

    async with mq.running():
        handoff = await channel.send(1)
        await until(lambda: runs)
        await asyncio.wrap_future(bridge.submit(silence()))
        await outlives_two_leases(mq, handoff, "consumer")
        go.set()
        await result(handoff)
    assert len(runs) == 1
