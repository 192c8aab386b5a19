"""The address moves to a new primary, while old connections stay on the demoted server."""

import asyncio
import socket

import asyncpg
import pytest

from handoff_mq import StoreUnavailable
from handoff_mq.store.postgres.store import PostgresStore
from integration import servers
from integration.chaos.proxy import Proxy
from integration.conftest import require
from integration.servers.process import free_port
from tests.support.waiting import result, until

pytestmark = [pytest.mark.stores("postgres"), pytest.mark.embedded]


@pytest.fixture(scope="module")
def primary():
    with require(lambda: servers.Postgres("shared_buffers=16MB")) as server:
        yield server


@pytest.fixture
async def store_url(primary, store):
    yield primary.url
    await set_read_only(primary, "off")


async def ask(server, *statements):
    writable = {"default_transaction_read_only": "off"}
    db = await asyncpg.connect(server.url, server_settings=writable)
    try:
        return [await db.fetchval(statement) for statement in statements][-1]
    finally:
        await db.close()


async def set_read_only(server, value):
    change = f"ALTER SYSTEM SET default_transaction_read_only = {value}"
    await ask(server, change, "SELECT pg_reload_conf()")
    applied = "SELECT setting FROM pg_file_settings WHERE name = 'default_transaction_read_only'"
    assert await ask(server, applied) == value


async def readiness(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
    reply = await reader.read()
    writer.close()
    return reply.decode().splitlines()[-1]


ECHO = """
    @mq.channel("c").consumer
    def handle(state):
        note(state)
        if state == "slow":
            wait_for_file("moved")
        return state
"""


@pytest.mark.parametrize("is_busy", [False, True])
async def test_running_processes_follow_the_address(app, make_mq, primary, is_busy):
    app.write(ECHO)
    async with Proxy(primary) as address:
        app.configure(store=address.url)
        mq = make_mq(store=address.url)
        channel = mq.channel("c")
        await app.worker()
        first = await channel.send("slow" if is_busy else "quick")
        await (until(app.notes) if is_busy else result(first))
        listeners = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
        await until(lambda: ask(primary, listeners))
        with servers.Standby(primary, "shared_buffers=16MB") as successor:
            await ask(successor, "SELECT pg_promote()")
            address.move_to(successor)
            await set_read_only(primary, "on")
            app.touch("moved")
            await until(lambda: ask(successor, listeners), seconds=10)
            await result(first)
            assert await result(await channel.send("after")) == "after"
            assert len(app.notes()) == 2
            await mq.close()


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_a_server_that_stays_read_only_is_named_and_waited_out(app, mq, primary, is_pooled):
    app.write(ECHO)
    port = free_port()
    with require(lambda: servers.PgBouncer(primary)) as pooler:
        app.configure(store=pooler.url if is_pooled else primary.url)
        worker = await app.worker("--metrics-host", "127.0.0.1", "--metrics-port", str(port))

        async def says(words):
            return words in await readiness(port)

        await until(lambda: says("ready"))
        await set_read_only(primary, "on")
        await until(lambda: says("read-only"), seconds=10)
        await until(lambda: "read-only" in app.output(worker))
        assert not await says("ready")
        await set_read_only(primary, "off")
        await until(lambda: says("ready"), seconds=10)
        assert await result(await mq.channel("c").send(1)) == 1
        assert "Traceback" not in app.output(worker)


async def test_a_write_that_is_refused_leaves_the_demoted_server(make_mq, primary):
    async with Proxy(primary) as address:
        mq = make_mq(store=address.url)
        channel = mq.channel("c")
        await channel.send(1)
        with servers.Standby(primary, "shared_buffers=16MB") as successor:
            await ask(successor, "SELECT pg_promote()")
            address.move_to(successor)
            await set_read_only(primary, "on")
            sent = await channel.send(2)
            assert await sent.status()
            await mq.close()


async def test_of_several_hosts_the_writable_one_is_chosen(primary, namespace):
    with (
        servers.Standby(primary, "shared_buffers=16MB") as standby,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        ports = [free_port(), standby.port, primary.port]
        hosts = [f"127.0.0.1:{port}" for port in ports]
        for rest in (
            f"{','.join(hosts)}/postgres",
            f"{','.join(hosts)}/postgres?target_session_attrs=read-write",
            f"{','.join(hosts)}/postgres?target_session_attrs=any",
            f"/postgres?host={'&host='.join(hosts)}",
            f"/postgres?host=127.0.0.1,127.0.0.1&port={standby.port},{primary.port}",
            f"127.0.0.1:{silent.getsockname()[1]},{hosts[2]}/postgres?connect_timeout=2",
        ):
            store = PostgresStore(f"postgresql://test:secret@{rest}", namespace)
            [(port,)] = await store._pool.fetch("SELECT inet_server_port()")
            await store.close()
            assert port == primary.port, rest
        with pytest.raises(StoreUnavailable, match="read-only"):
            await PostgresStore(standby.url, namespace).now()
