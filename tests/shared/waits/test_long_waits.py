"""Callers that have waited a while in `result()` share one poll, and miss nothing by it."""

import asyncio

import pytest

from handoff_mq import Reject, StoreUnavailable
from tests.support import inside
from tests.support.waiting import failure, result, until


def count_polls(mq, monkeypatch):
    """How many rows each shared poll has asked about."""
    store, sizes = inside.repository(mq).store, []
    tokens = store.tokens

    async def counted(rows):
        sizes.append(len(rows))
        return await tokens(rows)

    monkeypatch.setattr(store, "tokens", counted)
    return sizes


async def test_many_waits_cost_one_question_and_no_reads(mq, monkeypatch):
    polls = count_polls(mq, monkeypatch)
    channel = mq.channel("c", int, result=int)
    handoffs = await asyncio.gather(*map(channel.send, range(50)))
    waits = asyncio.gather(*map(result, handoffs))
    await until(lambda: 50 in polls)
    with monkeypatch.context() as patch:
        patch.setattr(inside.repository(mq).store, "read", None)
        polls.clear()
        await until(lambda: len(polls) >= 2)
    assert set(polls) == {50}
    channel.consumer(lambda number: -number)
    await mq.drain()
    assert await waits == [-number for number in range(50)]


async def test_a_wait_may_begin_before_the_send(mq, monkeypatch):
    polls = count_polls(mq, monkeypatch)
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state):
        raise Reject("no")

    waiting = asyncio.create_task(failure(channel.handoff("late")))
    await until(lambda: polls)
    await channel.send(1, key="late")
    await mq.drain()
    assert (await waiting).reason == "rejected"


async def test_a_wait_on_a_failed_publisher_sees_a_send_of_its_key(mq, monkeypatch):
    polls = count_polls(mq, monkeypatch)
    channel = mq.channel("c")
    channel.consumer(lambda state: state)

    @channel.publisher(key=str)
    async def publish(key):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await publish("k")
    waiting = asyncio.create_task(channel.handoff("k").result())
    await until(lambda: polls)
    await channel.send("fallback", key="k")
    await mq.drain()
    assert await asyncio.wait_for(waiting, 30) == "fallback"


async def test_a_deadline_ends_a_long_wait_with_nothing_else_running(mq):
    handoff = await mq.channel("c").send(1, ttl=2)
    assert (await asyncio.wait_for(failure(handoff), 30)).reason == "expired"


async def test_a_timeout_or_a_cancellation_ends_only_its_own_wait(mq, monkeypatch):
    polls = count_polls(mq, monkeypatch)
    channel = mq.channel("c")
    handoff = await channel.send(1)
    kept, cancelled = (asyncio.create_task(result(handoff)) for _ in range(2))
    await until(lambda: 2 in polls)
    cancelled.cancel()
    with pytest.raises(TimeoutError, match="its delivery is pending"):
        await handoff.result(timeout=1.5)
    channel.consumer(lambda state: "done")
    await mq.drain()
    assert await kept == "done"


@pytest.mark.parametrize("upset", ["outage", "close"])
async def test_a_wait_outlasts_the_end_of_the_poll(mq, monkeypatch, upset):
    polls = count_polls(mq, monkeypatch)
    channel = mq.channel("c")
    waiting = asyncio.create_task((await channel.send(1)).result())
    await until(lambda: polls)

    async def unavailable(rows):
        raise StoreUnavailable("it is down")

    if upset == "outage":
        monkeypatch.setattr(inside.repository(mq).store, "tokens", unavailable)
    else:
        await mq.close()
    channel.consumer(lambda state: "done")
    await mq.drain()
    assert await asyncio.wait_for(waiting, 30) == "done"


async def test_a_loop_that_is_run_by_hand_borrows_the_poll(mq):
    channel = mq.channel("c")
    handoff = await channel.send(1, delay=1.5)
    channel.consumer(lambda state: "done")

    def by_hand():
        loop = asyncio.new_event_loop()
        try:
            return loop.run_until_complete(handoff.result()), asyncio.all_tasks(loop)
        finally:
            loop.close()

    async with mq.running():
        assert await asyncio.wait_for(asyncio.to_thread(by_hand), 30) == ("done", set())
