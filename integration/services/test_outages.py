"""Two services as real processes, with each thing that they rely on stopped in turn."""

import asyncio
import random

import pytest

from integration import servers
from integration.conftest import require
from tests.crashes import windows
from tests.crashes.check import survives_each
from tests.support.servers import redis
from tests.support.waiting import result, until

LARGE = random.Random(0).randbytes(5_000_000)


@pytest.fixture
def transit():
    with require(lambda: servers.Redis("--appendonly", "no")) as server:
        yield server


@pytest.mark.stores("postgres")
async def test_nothing_is_lost_or_completed_twice(
    app, make_mq, namespace, store_server, redis_server, transit, rabbit
):
    app.write(f"""
        import redis
        client = redis.from_url({redis_server.url!r})

        @mq.channel("c").consumer(backoff=0.1, max_attempts=100)
        def handle(state, ctx):
            with client.pipeline() as pipeline:
                ctx.complete(state, tx=pipeline)
                pipeline.rpush({namespace!r}, state[0]).execute()
    """)
    app.configure(transit=transit.url, signing_keys="shared" * 16, service="a", lease="2s")
    starts = {
        "sender": lambda: app.start("relay"),
        "receiver": lambda: app.start(
            "worker", "app:mq", HANDOFF_MQ_SERVICE="b", HANDOFF_MQ_STORE=redis_server.url
        ),
    }
    running = {name: start() for name, start in starts.items()}
    channel = make_mq(service="a", transit=transit.url, signing_keys=["shared" * 16]).channel("c")
    sent = []

    async def send(payload):
        state = [len(sent), payload]
        sent.append((await channel.send(state), state))

    await send(b"first")
    await result(sent[0][0])
    for victim in ("sender", "receiver", store_server, redis_server, rabbit, transit, "a wipe"):
        for payload in (*[b"small"] * 5, LARGE):
            await send(payload)
        await until(lambda: redis(transit.url, "DBSIZE"))
        if victim in running:
            running[victim].kill()
            running[victim] = starts[victim]()
        elif victim == "a wipe":
            redis(transit.url, "FLUSHALL")
        else:
            victim.kill()
            await asyncio.to_thread(victim.start)
    for handoff, state in sent:
        assert await result(handoff) == state
    completions = redis(redis_server.url, "LRANGE", namespace, 0, -1)
    assert sorted(map(int, completions)) == list(range(len(sent)))
    await until(lambda: not redis(transit.url, "DBSIZE"))
    assert [process.poll() for process in running.values()] == [None, None]


@pytest.mark.stores("postgres", exhaustive=("sqlite", "redis"))
async def test_a_kill_in_every_window_between_services(
    request, app, store, store_url, broker_url, namespace
):
    """Each store takes a turn as the sender's, and as the receiver's."""
    other = {"sqlite": "redis", "redis": "postgres"}.get(store)
    other_url = request.getfixturevalue(f"{other}_server").url if other else "sqlite:///b.db"
    settings = {"store": store_url, "receiver_store": other_url, "namespace": namespace}
    await survives_each(app, windows.SEPARATE_STORES, broker=broker_url, **settings)
