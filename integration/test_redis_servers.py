"""The Redis store and transit on the URLs, users, failovers and full servers that people have."""

import asyncio
import random
import socket
import traceback
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest
from redis.exceptions import RedisError, ResponseError

from handoff_mq import ConfigError, HandoffMQ, StoreUnavailable
from handoff_mq.payloads.packed import Role
from handoff_mq.remote.transit.port import Location
from handoff_mq.remote.transit.redis import RedisTransit
from integration import servers
from integration.chaos.proxy import Proxy
from integration.conftest import require
from integration.servers.process import free_port
from integration.servers.redises import Sentinel, TlsRedis
from tests.support.servers import redis
from tests.support.waiting import result, until

pytestmark = [pytest.mark.stores("redis"), pytest.mark.embedded]

MINIMAL = (
    "+evalsha +script|load +select +time +get +set +del +unlink +hget +hmget +hkeys "
    "+hset +hdel +hstrlen +sadd +smembers +zadd +zrem +zscore +zrange +zcount"
)


@pytest.fixture(scope="module")
def places():
    with require(lambda: TlsRedis("--unixsocket", "redis.sock")) as server:
        yield {
            "plain": f"127.0.0.1:{server.port}",
            "tls": f"127.0.0.1:{server.tls_port}",
            "ca": f"ssl_ca_certs={server.certificate}",
            "socket": server.folder / "redis.sock",
        }


@asynccontextmanager
async def closing(thing):
    try:
        yield thing
    finally:
        await thing.close()


async def hands_off(url, namespace):
    async with closing(HandoffMQ(url, namespace=namespace)) as mq:
        (channel := mq.channel("c")).consumer(lambda number: number + 1)
        async with mq.running():
            assert await result(await channel.send(1)) == 2
    async with closing(RedisTransit(url, namespace)) as transit:
        await transit.put({("a", "b"): b"copy"})
        assert await transit.get([(("a", "b"), 10)]) == [b"copy"]


async def refusal(url, namespace="refused"):
    with pytest.raises(ConfigError) as raised:
        async with closing(HandoffMQ(url, namespace=namespace)) as mq:
            await mq.channel("c").send(1)
    printed = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in printed and "redis.exceptions" not in printed
    [line] = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize(
    "url",
    [
        "redis+ssl://{tls}?{ca}",
        "REDIS+TLS://{tls}/1?{ca}&ssl_cert_reqs=CERT_REQUIRED",
        "redis://{tls}?ssl=True&ssl_cert_reqs=ssl.CERT_NONE",
        "valkeys://{tls}?{ca}",
        "valkey://{plain}?family=0&max_connections=1&decode_responses=true&protocol=2",
        "redis+asyncio://{plain}?ssl=false&health_check_interval=30&retry_on_timeout=true",
        "redis://{plain}?client_name=my-app&encoding=latin-1",
        "unix://{socket}?db=2",
        "redis+unix://{socket}",
        "redis+socket://{socket}?virtual_host=3",
    ],
)
async def test_a_url_that_works(url, places, namespace):
    await hands_off(url.format(**places), namespace)


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("rediss://:hunter2@{tls}", "certificate check"),
        ("rediss://{tls}?ssl_ca_certs=missing.pem", "ssl_ca_certs"),
        ("rediss://{tls}?ssl=false", "ssl"),
        ("rediss://{tls}?ssl_cert_reqs=perhaps", "ssl_cert_reqs"),
        ("redis://{plain}?{ca}", "ssl_ca_certs"),
        ("redis://{plain}?family=6", "family"),
        ("redis://{plain}?max_connections=0", "max_connections"),
        ("redis://{plain}?client_name=my%20app", "client_name"),
        ("redis://{plain}?client_name=caf%C3%A9", "client_name"),
        ("redis://{plain}?encoding=foo", "encoding"),
        ("redis://{plain}?encoding=utf-16", "encoding"),
        ("redis+sentinel://{plain}/main", "not a sentinel"),
        ("redis://{plain}?colour=hunter2", "colour"),
        ("redis://nobody:hunter2@{plain}", "password"),
        ("redis://:hunter2/x@{plain}", "percent-encode"),
        ("redis://:1?hunter2@{plain}", "percent-encode"),
        ("redis://{plain}/99", "no such database"),
        ("redis+cluster://{plain}", "Cluster"),
        ("redis+sentinel://{plain}", "/service"),
        ("unix://{socket}?socket_keepalive=true", "socket_keepalive"),
    ],
)
async def test_a_url_that_is_refused(url, named, places):
    assert named in await refusal(url.format(**places))


async def outage(url):
    """The transit has the store's client, and fails without the seconds that a send waits."""
    with pytest.raises(StoreUnavailable) as raised:
        async with closing(RedisTransit(url, "n")) as transit:
            await transit.names("a")
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("rediss://:hunter2@{plain}?socket_connect_timeout=1", "URL asks for TLS"),
        ("redis+ssl://:hunter2@{plain}?socket_connect_timeout=1", "write redis:// with no +ssl"),
        ("rediss+sentinel://{plain}/main", "URL asks for TLS"),
        ("redis://{tls}", "write rediss://"),
        ("redis+sentinel://{tls}/main", "write rediss://"),
    ],
)
async def test_a_tls_mismatch_that_looks_like_an_outage(url, named, places):
    assert named in await outage(url.format(**places))


async def test_a_plain_answer_to_the_tls_handshake_is_refused():
    # A Redis with no room for another client says so without waiting for a command.
    with require(servers.Redis) as server, socket.socket() as only_client:
        only_client.connect(("127.0.0.1", server.port))
        only_client.sendall(b"CONFIG SET maxclients 1\r\n")
        assert only_client.recv(5) == b"+OK\r\n"
        line = await refusal(f"redis+ssl://:hunter2@127.0.0.1:{server.port}")
        assert "does not speak TLS" in line and "write redis://" in line


async def test_tls_is_not_blamed_for_a_closed_port_or_a_server_that_has_answered():
    with require(servers.Redis) as server:
        async with closing(RedisTransit(f"{server.url}?socket_timeout=1", "n")) as transit:
            await transit.names("a")
            redis(server.url, "CLIENT", "PAUSE", 30_000, "WRITE")
            with pytest.raises(StoreUnavailable, match="Timeout") as raised:
                await transit.put({("a", "b"): b"copy"})
            server.kill()
        assert "TLS" not in str(raised.value) + await outage(server.url)


async def test_a_replica_points_to_the_primary():
    with require(lambda: servers.Redis("--replicaof", "127.0.0.1", free_port())) as replica:
        async with closing(HandoffMQ(replica.url)) as mq:
            with pytest.raises(StoreUnavailable, match="use the primary"):
                await mq.channel("c").send(1)


async def test_a_sentinel_that_is_down_hides_no_refusal():
    with require(servers.Redis) as primary, Sentinel(primary) as up:
        base = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{up.port}"
        assert "password" in await refusal(f"{base}/main?sentinel_password=hunter2")
        assert "password" in await refusal(f"{base}/main")
        assert "'mian'" in await refusal(f"{base}/mian?sentinel_password=watchword")
        url = f"{base}/main?sentinel_password=watchword"
        async with closing(RedisTransit(url, "n")) as transit:
            await transit.names("a")
            redis(up.url, "SENTINEL", "REMOVE", "main")
            primary.kill()
            for _ in range(2):  # The first call may only find that its connection is lost.
                with pytest.raises(StoreUnavailable) as raised:
                    await transit.names("a")
            assert "'main'" in str(raised.value)


async def test_a_sentinel_taken_for_a_server_points_to_its_scheme(app):
    with require(servers.Redis) as primary, Sentinel(primary) as sentinel:
        for url in (sentinel.url, f"{sentinel.url}/2"):
            assert "redis+sentinel://" in await refusal(url)
        done = await app.command("doctor", "--store", sentinel.url)
        assert done.returncode and "redis+sentinel://" in done.stdout + done.stderr


async def test_a_cluster_is_refused():
    options = ("--cluster-enabled", "yes", "--cluster-port", free_port())
    with require(lambda: servers.Redis(*options)) as server:
        assert "Cluster is not supported" in await refusal(server.url)
        assert "Cluster is not supported" in await refusal(f"{server.url}?db=1")
        redis(server.url, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: "cluster_state:ok" in redis(server.url, "CLUSTER", "INFO"))
        assert "Cluster is not supported" in await refusal(server.url)


def user(url, namespace, rules):
    keys = f"~{{{namespace}}}:*"
    redis(url, "ACL", "SETUSER", namespace, "reset", "on", ">hunter2", keys, *rules.split())
    return url.replace("//", f"//{namespace}:hunter2@")


@pytest.mark.parametrize("rules", ["+@all -@dangerous &*", "+@all -config", MINIMAL])
async def test_a_limited_user_runs(rules, app, store_url, namespace, caplog):
    url = user(store_url, namespace, rules)
    await hands_off(url, namespace)
    assert not caplog.messages
    done = await app.command("doctor", "--store", url)
    assert done.returncode == 0 and "cannot tell" in done.stdout


@pytest.mark.parametrize("command", ["zadd", "evalsha", "time"])
async def test_a_user_who_lacks_what_we_need_writes_nothing(command, app, store_url, namespace):
    url = user(store_url, namespace, f"+@all -{command}")
    assert command in (await refusal(url, namespace)).lower()
    done = await app.command("doctor", "--store", url)
    assert done.returncode == 1 and command in done.stdout.lower()
    assert not redis(store_url, "KEYS", f"{{{namespace}}}*")


@contextmanager
def replicated():
    with (
        require(lambda: servers.Redis("--repl-diskless-sync-delay", "0")) as old,
        servers.Redis("--replicaof", "127.0.0.1", old.port) as new,
    ):
        yield old, new


def in_step(old):
    return until(lambda: "'online'" in str(redis(old.url, "INFO", "replication")))


class MovingProxy(Proxy):
    def move_to(self, server):
        """Connections that are open stay where they are."""
        self._target = server.port


async def test_an_idle_process_follows_the_address_to_a_new_primary():
    with replicated() as (old, new):
        async with (
            MovingProxy(old) as proxy,
            closing(HandoffMQ(proxy.url)) as mq,
            closing(HandoffMQ(new.url)) as sender,
            closing(RedisTransit(proxy.url, "n")) as transit,
        ):
            mq.channel("c").consumer(lambda number: number + 1)
            async with mq.running():
                await asyncio.gather(in_step(old), transit.names("a"))
                redis(new.url, "REPLICAOF", "NO", "ONE")
                redis(old.url, "REPLICAOF", "127.0.0.1", free_port())
                proxy.move_to(new)
                assert await result(await sender.channel("c").send(1)) == 2
                await until(lambda: redis(new.url, "PUBSUB", "CHANNELS"))
            redis(new.url, "HSET", "{n}:transit:a", "b", "copy")
            with pytest.raises(StoreUnavailable):  # rather than "there is no such copy"
                await transit.get([(("a", "b"), 10)])
            assert await transit.get([(("a", "b"), 10)]) == [b"copy"]


def is_ready(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz", timeout=10):
        return True
    return False


async def test_a_process_is_ready_only_while_it_can_write(app):
    def ready():
        return asyncio.to_thread(is_ready, port)

    port = free_port()
    with replicated() as (old, new):
        async with MovingProxy(old) as proxy:
            app.start("relay", "--store", proxy.url, "--metrics-port", str(port))
            await until(ready)
            redis(new.url, "REPLICAOF", "NO", "ONE")
            redis(old.url, "REPLICAOF", "127.0.0.1", new.port)
            assert not await ready()
            proxy.move_to(new)
            await until(ready)


async def test_a_sentinel_is_followed():
    def fails_over():
        with suppress(ResponseError):  # until it has seen the replica
            return redis(sentinel.url, "SENTINEL", "FAILOVER", "main")

    def listens_on_the_new_primary():
        with suppress(RedisError):  # the sentinel disconnects every client as it promotes
            return redis(new.url, "PUBSUB", "CHANNELS", "*wake:2")

    with replicated() as (old, new):
        await in_step(old)
        with Sentinel(old) as sentinel:
            base = f"redis+sentinel://127.0.0.1:{sentinel.port}"
            assert "password" in await refusal(f"{base}/main?sentinel_password=hunter2")
            assert "'other'" in await refusal(f"{base}/other?sentinel_password=watchword")
            url = f"{base}/main/2?sentinel_password=watchword"
            url = url.replace("//", f"//127.0.0.1:{free_port()},")  # The first one is down.
            async with closing(HandoffMQ(url)) as mq:
                (channel := mq.channel("c")).consumer(lambda number: number + 1)
                async with mq.running():
                    assert await result(await channel.send(1)) == 2
                    await until(fails_over)
                    await until(listens_on_the_new_primary)
                    old.kill()
                    assert await result(await channel.send(2)) == 3
            await hands_off(url, "later")


async def test_a_full_redis_drains_while_it_refuses_sends(app):
    async def keep_sending():
        with pytest.raises(StoreUnavailable, match="is full"):
            await channel.send(-1)

    with require(servers.Redis) as server:
        async with closing(HandoffMQ(server.url)) as mq:
            (channel := mq.channel("c")).consumer(lambda n: random.Random(n).randbytes(50_000))
            backlog = [await channel.send(number) for number in range(30)]
            redis(server.url, "SET", "ballast", "x" * 30_000_000)
            used = redis(server.url, "INFO")["used_memory"]
            for share, named in ((1.05, "nearly full"), (0.5, "is full")):
                redis(server.url, "CONFIG", "SET", "maxmemory", int(used * share))
                done = await app.command("doctor", "--store", server.url)
                assert done.returncode == 1 and named in done.stdout
            sending = asyncio.gather(*(keep_sending() for _ in range(10)))
            async with mq.running():
                assert [len(await result(handoff)) for handoff in backlog] == [50_000] * 30
            await sending


async def test_a_full_transit_takes_results_and_no_new_states():
    sent, returned = (Location.of("a", "id", role, b"sum") for role in (Role.SENT, Role.RESULT))
    with require(lambda: servers.Redis("--maxmemory", "1")) as server:
        async with closing(RedisTransit(server.url, "n")) as transit:
            with pytest.raises(StoreUnavailable, match="is full"):
                await transit.put({sent: b"state"})
            await transit.put({returned: b"result"})
            assert await transit.get([(sent, 10), (returned, 10)]) == [None, b"result"]
