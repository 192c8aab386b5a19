"""A server that is known to lose acknowledged writes is refused, or made to keep them."""

import asyncio
import os

import psycopg
import pytest
from redis import from_url

from handoff_mq import ConfigError, StoreUnavailable
from integration import servers
from integration.conftest import require
from integration.servers.process import Server
from tests.support.servers import redis, sql
from tests.support.waiting import result, until

pytestmark = [pytest.mark.embedded, pytest.mark.stores("sqlite")]

NO_CONFIG, NO_INFO = ("--rename-command", "CONFIG", ""), ("--rename-command", "INFO", "")


@pytest.mark.parametrize(
    ("options", "risk"),
    [
        (("--appendonly", "no"), "set appendonly yes"),
        (("--appendonly", "no", *NO_CONFIG), "set appendonly yes"),
        (("--appendonly", "no", *NO_INFO), "set appendonly yes"),
        (("--appendfsync", "everysec"), "appendfsync is everysec"),
        (("--no-appendfsync-on-rewrite", "yes"), "during a rewrite"),
        (("--maxmemory-policy", "allkeys-lru"), "can evict"),
    ],
)
async def test_a_redis_that_can_lose_data_is_refused_unless_allowed(make_mq, options, risk, caplog):
    with require(lambda: servers.Redis(*options)) as server:
        refused = make_mq(store=server.url)
        for channel in refused.channel("first"), refused.channel("second"):
            with pytest.raises(ConfigError, match=f"{risk}.*allow_data_loss=True"):
                await channel.send(1)
        assert redis(server.url, "DBSIZE") == 0
        allowed = make_mq(store=server.url, allow_data_loss=True)
        assert (await (await allowed.channel("c").send(1)).status()).delivery == "pending"
        await allowed.close()
    assert not caplog.messages


@pytest.mark.parametrize(
    "options", [NO_CONFIG, (*NO_CONFIG, *NO_INFO), ("--maxmemory-policy", "volatile-lru")]
)
async def test_a_redis_that_is_not_known_to_lose_data_is_used(make_mq, options):
    with require(lambda: servers.Redis(*options)) as server:
        mq = make_mq(store=server.url)
        assert (await (await mq.channel("c").send(1)).status()).delivery == "pending"
        await mq.close()


async def test_a_redis_that_is_loading_its_file_is_waited_for(make_mq):
    slowly = "--key-load-delay", "4000", "--loading-process-events-interval-bytes", "1024"
    with require(lambda: servers.Redis(*slowly, *NO_CONFIG)) as server:
        for number in range(500):
            redis(server.url, "SET", number, os.urandom(100))
        redis(server.url, "BGREWRITEAOF")  # it answers more often while it loads a snapshot
        await until(lambda: not redis(server.url, "INFO")["aof_rewrite_in_progress"])
        server.kill()
        starting = asyncio.create_task(asyncio.to_thread(server.start))
        await until(lambda: Server.is_ready(server))  # its port is open
        mq = make_mq(store=server.url)
        assert (await (await mq.channel("c").send(1)).status()).delivery == "pending"
        await starting
        await mq.close()


@pytest.mark.parametrize("kind", ["redis", "postgres"])
async def test_a_server_that_comes_back_lossy_is_an_outage_until_it_is_mended(make_mq, kind):
    def come_back(is_sound):
        if kind == "redis":
            redis(server.url, "CONFIG", "SET", "appendfsync", "always" if is_sound else "no")
            return redis(server.url, "CLIENT", "KILL", "TYPE", "normal")
        sql(server.url, f"ALTER SYSTEM SET fsync = {is_sound}")
        server.kill()
        return server.start()

    with require(servers.Redis if kind == "redis" else servers.Postgres) as server:
        mq, begun, go_on = make_mq(store=server.url), asyncio.Event(), asyncio.Event()
        channel = mq.channel("c")

        @channel.consumer(max_attempts=1)
        async def handle(state, ctx):
            begun.set()
            await go_on.wait()
            return await ctx.step("double", lambda: 2 * state)

        async with mq.running():
            handoff = await channel.send(1)
            await begun.wait()
            await asyncio.to_thread(come_back, False)
            go_on.set()
            with pytest.raises(StoreUnavailable, match=r"power cut.*allow_data_loss=True"):
                await channel.send(2)
            await asyncio.to_thread(come_back, True)
            assert await result(handoff) == 2
        await mq.close()


async def test_a_setting_that_changes_under_open_connections_is_noticed(make_mq):
    async def is_refused():
        try:
            return not await channel.send(1)
        except StoreUnavailable as error:
            return "fsync off" in str(error)

    with require(servers.Postgres) as server:
        channel = (mq := make_mq(store=server.url)).channel("c")
        await channel.send(1)
        sql(server.url, "ALTER SYSTEM SET fsync = off")
        sql(server.url, "SELECT pg_reload_conf()")
        await until(is_refused)
        await mq.close()


async def test_workers_commands_and_pipelines_refuse_such_a_redis_too(app, make_mq):
    app.write('mq.channel("c").consumer(lambda state: state)')
    with require(lambda: servers.Redis("--appendonly", "no")) as server:
        app.configure(store=server.url)
        for command in ("worker", "app:mq"), ("relay",), ("migrate",):
            done = await app.command(*command)
            assert done.returncode == 1 and "HANDOFF_MQ_ALLOW_DATA_LOSS" in done.stderr
        channel = make_mq(store=server.url).channel("c")
        with from_url(server.url) as client, client.pipeline() as pipeline:
            with pytest.raises(ConfigError, match="allow_data_loss"):
                await asyncio.to_thread(channel.send_sync, 1, tx=pipeline)
            pipeline.execute()
        assert redis(server.url, "DBSIZE") == 0
        app.configure(allow_data_loss="Yes")
        assert (await app.command("migrate")).returncode == 0
        faults = [c.subject for c in await make_mq(store=server.url).admin.doctor() if not c.ok]
        assert faults == ["durability"]


async def test_a_postgres_that_never_syncs_is_refused_unless_allowed(make_mq):
    with require(lambda: servers.Postgres("fsync=off")) as server:
        allowed = make_mq(store=server.url, allow_data_loss=True)
        await allowed.channel("c").send(1)
        channel = make_mq(store=server.url).channel("c")
        with pytest.raises(ConfigError, match=r"fsync off.*allow_data_loss=True"):
            await channel.send(2)
        with psycopg.connect(server.url) as tx, pytest.raises(ConfigError, match="fsync off"):
            await asyncio.to_thread(channel.send_sync, 2, tx=tx)
        await allowed.close()


NOTE_EACH_COMMIT = """
CREATE TABLE {0}_seen (queue text, setting text);
CREATE FUNCTION {0}_note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO {0}_seen VALUES (NEW.queue, current_setting('synchronous_commit'));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER note AFTER INSERT OR UPDATE ON {0}_records
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {0}_note()
"""


@pytest.mark.parametrize("way", ["postgres_server", "pgbouncer_server"])
@pytest.mark.parametrize(("setting", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_our_commits_wait_for_the_disk_and_keep_a_stronger_setting(
    request, make_mq, postgres_server, namespace, way, setting, used
):
    sql(postgres_server.url, f"CREATE DATABASE {namespace}")
    sql(postgres_server.url, f"ALTER DATABASE {namespace} SET synchronous_commit = {setting}")
    url = request.getfixturevalue(way).url.removesuffix("postgres") + namespace
    mq = make_mq(store=url, lease="1s")
    await mq.admin.migrate()
    sql(url, NOTE_EACH_COMMIT.format(namespace))
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("outlast a renewal", asyncio.sleep, 0.5)
        await ctx.sleep("be claimed again", "1s")
        return state

    async with mq.running():
        assert await result(await channel.send(1)) == 1
    # The claim of a nudge does not wait for the disk, since losing it only repeats the nudge.
    settings = f"SELECT DISTINCT setting FROM {namespace}_seen WHERE queue NOT LIKE '%/nudge/%'"
    assert sql(url, settings) == [(used,)]
    assert {sql(url, "SHOW synchronous_commit")[0] for _ in range(6)} == {(setting,)}
    assert all(check.ok for check in await mq.admin.doctor() if check.subject == "durability")
