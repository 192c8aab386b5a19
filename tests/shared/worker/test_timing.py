"""Deadlines, refreshes, delays and hop limits."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


async def test_the_sender_sees_expired_with_nothing_running(mq):
    handoff = await mq.channel("c", ttl="50ms").send(0)
    assert "outbox" in str(await failure(handoff))


async def test_a_relay_alone_makes_the_dead_letter_wherever_the_handoff_waits(
    mq, broker_url, metrics
):
    async with mq.running():
        handoff = await mq.channel("c").send(0, ttl="3s")
        [letter] = await until(mq.admin.dead_letters)
    assert (letter.id, letter.reason) == (handoff.id, "expired")
    assert ("inbox" if broker_url == "embedded" else "broker") in letter.detail
    assert metrics["stale_task_rejection_count"] == 1


async def test_a_deadline_ends_the_wait_for_a_retry(mq):
    channel = mq.channel("c", ttl="1h")
    channel.consumer(backoff=0, max_attempts=1)(lambda state: 1 / 0)
    handoff = await channel.send(0)
    await mq.drain()
    await mq.admin.replay(handoff.id)
    waiting = (await inside.records(mq, handoff)).consumer
    await inside.rewrite(mq, waiting, envelope=waiting.envelope._replace(deadline=1))
    await mq.drain()
    assert ((await handoff.status()).reason, (await handoff.status()).attempts) == ("expired", 1)


async def test_a_margin_refuses_work_with_too_little_left(mq, metrics):
    channel = mq.channel("c", margin="10m")
    channel.consumer(lambda state: state)
    tight, roomy = await channel.send(0, ttl="9m"), await channel.send(1, ttl="20m")
    await mq.drain()
    assert ("less than the margin" in str(await failure(tight)), await result(roomy)) == (True, 1)
    assert ((await tight.status()).attempts, metrics["handoff_within_margin_count"]) == (0, 1)


async def test_require_fresh_at_the_point_of_use(mq):
    channel, acted = mq.channel("c", ttl="5m"), []

    @channel.consumer
    async def handle(margin, ctx):
        ctx.require_fresh(margin)
        acted.append(margin)

    late = await channel.send("6m")
    await channel.send("1m")
    await mq.drain()
    assert ((await failure(late)).reason, (await late.status()).attempts, acted) == (
        "expired",
        1,
        ["1m"],
    )


async def test_freshness_is_checked_again_after_slow_resources(mq, monkeypatch):
    channel, clock = mq.channel("c", ttl="1h"), mq._engine.clock
    now = clock.now

    @mq.resource
    async def slow():
        monkeypatch.setattr(clock, "now", lambda: now() + 3_600_000)
        yield

    channel.consumer(lambda state, slow: pytest.fail("it started past its deadline"))
    handoff = await channel.send(0)
    await mq.drain()
    assert ((await handoff.status()).reason, (await handoff.status()).attempts) == ("expired", 0)


@pytest.mark.parametrize("skew", [-600, 600])
async def test_a_worker_whose_wall_clock_is_wrong_decides_the_same(app, mq, skew):
    app.write(f"""
        real, real_ns = time.time, time.time_ns
        time.time, time.time_ns = lambda: real() + {skew}, lambda: real_ns() + {skew} * 10**9

        @mq.channel("c", margin="2m").consumer
        def handle(state, ctx):
            ctx.require_fresh("3m")
    """)
    channel = mq.channel("c")
    await app.worker()
    assert await result(await channel.send(0, ttl="5m")) is None
    for ttl, attempts in (("1m", 0), ("170s", 1)):
        await until_status(await channel.send(0, ttl=ttl), reason="expired", attempts=attempts)


async def test_a_stale_state_is_refreshed_and_checkpointed_before_the_handler(mq):
    channel, seen = mq.channel("c", int, ttl="1h", refreshable=True), []
    channel.refresh(lambda price: price + 1)

    @channel.consumer(backoff=0)
    async def handle(price, ctx):
        seen.append((price, ctx.deadline > datetime.now(UTC) + timedelta(minutes=50)))
        assert ctx.attempt == 2

    stale = await channel.send(10, deadline=datetime(2020, 1, 1, tzinfo=UTC))
    assert (await stale.status()).delivery == "pending"
    await mq.drain()
    assert seen == [(11, True), (11, True)]
    history = (await mq.admin.show(stale.id))["execution"]["history"]
    assert [event["what"] for event in history] == ["refreshed", "failed"]


async def test_refreshing_stops_after_three(mq):
    channel, prices = mq.channel("c", int, ttl="1h", refreshable=True), []

    @channel.refresh
    async def again(price):
        return price + 1

    @channel.consumer
    async def handle(price, ctx):
        prices.append(price)
        ctx.require_fresh("2h")

    handoff = await channel.send(0)
    await mq.drain()
    assert prices == [0, 1, 2, 3]
    assert "after 3 refreshes" in str(await failure(handoff))


@pytest.mark.parametrize("progress", ["step", "checkpoint"])
async def test_recorded_work_rules_out_a_refresh(mq, progress):
    channel = mq.channel("c", int, ttl="1h", refreshable=True)
    channel.refresh(lambda price: pytest.fail("it was refreshed"))

    @channel.consumer
    async def handle(price, ctx):
        await (ctx.step("s", int) if progress == "step" else ctx.checkpoint(1))
        ctx.require_fresh("2h")

    handoff = await channel.send(0)
    await mq.drain()
    failed = await failure(handoff)
    assert failed.reason == "expired" and "already recorded" in str(failed)


async def test_a_delay_waits_in_the_store(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state: datetime.now(UTC))
    far = await channel.send(0, delay="1h")
    async with mq.running():
        near = await channel.send(0, delay="300ms")
        started = await result(near)
    await mq.drain()
    assert started - (await mq.admin.show(near.id))["sent_at"] >= timedelta(milliseconds=299)
    assert (await far.status()).delivery == "pending"


async def test_a_loop_of_agents_stops_at_the_hop_limit(make_mq):
    mq, calls = make_mq(max_hops=4), []
    ping, pong = mq.channel("ping"), mq.channel("pong")
    ping.consumer(lambda n, ctx: calls.append(n) or ctx.send_on_complete(pong, n + 1))
    pong.consumer(lambda n, ctx: calls.append(n) or ping.send_sync(n + 1, key=n).key)
    await ping.send(0)
    await mq.drain()
    [letter] = await mq.admin.dead_letters()
    assert (calls, letter.reason) == ([0, 1, 2, 3, 4], "hop_limit")
    assert "ping -> pong -> ping -> pong -> ping -> pong" in letter.detail


async def test_a_timeout_cancels_an_async_handler(mq):
    channel, cancelled = mq.channel("c"), []

    @channel.consumer(timeout="50ms", max_attempts=2, backoff=0)
    async def handle(state, ctx):
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            cancelled.append(ctx.attempt)  # and returning must not count as success

    handoff = await channel.send(0)
    await mq.drain()
    assert "timeout" in str(await failure(handoff))
    assert cancelled == [1, 2]
