"""A call gives up on a store that has stalled. A send says under which key it may have landed."""

import asyncio
import os
import pickle
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from handoff_mq import HandoffFailed, StoreUnavailable
from tests.support.servers import redis
from tests.support.waiting import result

pytestmark = pytest.mark.embedded


@contextmanager
def frozen(server):
    os.kill(server.pid(), signal.SIGSTOP)
    listing = ["ps", "-o", "pid=", "--ppid", str(server.pid())]
    children = [int(pid) for pid in subprocess.run(listing, capture_output=True).stdout.split()]
    try:
        for pid in children:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in *children, server.pid():
            os.kill(pid, signal.SIGCONT)


def on_a_loop_run_by_hand(work):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.close()


async def test_each_send_to_a_frozen_store_fails_with_a_key_to_repeat_it(make_mq, store_server):
    mq, handled = make_mq(), []
    channel, unconnected = mq.channel("c"), make_mq().channel("c")
    channel.consumer(lambda state: handled.append(state))
    await channel.send("warm"), await asyncio.to_thread(channel.send_sync, "warm")
    with frozen(store_server):
        sends = [
            channel.send(0),
            channel.send(1),
            unconnected.send(2),
            asyncio.to_thread(channel.send_sync, 3),
            asyncio.to_thread(on_a_loop_run_by_hand, channel.send(4)),
            channel.send(5, key="private"),
            channel.send(6, require_ready=True),
        ]
        # The drivers alone would wait for a minute.
        errors = await asyncio.wait_for(asyncio.gather(*sends, return_exceptions=True), 20)
    assert all(isinstance(error, StoreUnavailable) for error in errors)
    assert len({error.key for error in errors}) == len(errors)
    assert all(f"key={error.key!r}" in str(error) for error in errors[:5])
    assert errors[5].key == "private" and "private" not in str(errors[5])
    assert pickle.loads(pickle.dumps(errors[0])).key == errors[0].key
    again = [await channel.send(n, key=error.key) for n, error in enumerate(errors)]
    async with mq.running():
        for handoff in again:
            await result(handoff)
    assert sorted(state for state in handled if state != "warm") == list(range(7))


async def test_a_publisher_gives_up_on_a_frozen_store_before_it_runs(mq, store_server):
    calls = []

    @mq.channel("c").publisher(key=lambda number: number)
    async def publish(number):
        calls.append(number)

    await publish(1)
    with frozen(store_server), pytest.raises(StoreUnavailable):
        await asyncio.wait_for(publish(2), 20)
    await publish(2)
    assert calls == [1, 2]


@pytest.mark.stores("redis")
async def test_a_send_gives_up_on_a_store_that_answers_only_reads(mq, store_url):
    channel = mq.channel("c")
    first = await channel.send("first")
    redis(store_url, "CLIENT", "PAUSE", 60_000, "WRITE")
    try:
        with pytest.raises(StoreUnavailable, match="has not answered for 5 s"):
            await asyncio.wait_for(channel.send("second"), 20)
    finally:
        redis(store_url, "CLIENT", "UNPAUSE")
    assert (await first.status()).delivery == "pending"


async def test_commands_give_up_on_a_frozen_store_as_they_connect(mq, app, store_server):
    handoff = await mq.channel("c").send(1)
    app.write("")
    commands = ("list",), ("show", handoff.id), ("dlq", "list"), ("migrate",)
    with frozen(store_server):
        ended = await asyncio.gather(*(app.command(*words) for words in commands))
    for done in ended:
        assert done.returncode == 1
        assert re.search("unavailable: (TimeoutError|it did not answer a new)", done.stderr)


async def test_a_handle_and_an_operator_give_up_on_a_frozen_store(mq, store_server):
    handoff = await mq.channel("c").send(1)
    with frozen(store_server):
        patient = asyncio.create_task(handoff.result())
        calls = [
            handoff.status(),
            handoff.waits(),
            handoff.result(timeout=1),
            handoff.signal("go", 1),
            handoff.cancel(),
            asyncio.to_thread(handoff.status_sync),
            asyncio.to_thread(handoff.signal_sync, "go", 1),
            mq.admin.status(),
            mq.admin.signal(handoff.id, "go", "1"),
            mq.admin.cancel(handoff.id),
        ]
        errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 20)
    assert [type(error) for error in errors] == [StoreUnavailable] * len(calls)
    assert await handoff.cancel()
    with pytest.raises(HandoffFailed, match="cancelled"):
        await asyncio.wait_for(patient, 20)
