import asyncio
import threading
import time

import pytest

from handoff_mq import LeaseLost
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


@pytest.mark.parametrize("wait", ["await asyncio.sleep", "time.sleep"])
async def test_a_handler_that_outlasts_its_lease_and_the_brokers_timeout_runs_once(app, mq, wait):
    app.write(f"""
        @mq.channel("c").consumer
        async def handle(state, ctx):
            note(ctx.attempt)
            {wait}(6.5)
    """)
    app.configure(lease="2s")
    await asyncio.gather(app.worker(), app.worker())
    await result(await mq.channel("c").send(0))
    assert app.notes() == [1]


async def test_a_handler_that_loses_its_lease_is_cancelled_and_records_nothing(make_mq):
    mq, events = make_mq(lease="500ms"), []
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        try:
            events.append("started")
            await asyncio.Future()
        except asyncio.CancelledError:
            with pytest.raises(LeaseLost):
                await ctx.checkpoint(1)
            with pytest.raises(LeaseLost):
                await ctx.step("s", events.append, "stepped")
            events.append("cancelled")

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: events)
        running = (await inside.records(mq, handoff)).consumer
        await inside.rewrite(mq, running, token=7, due_at=2**50)
        await until(lambda: "cancelled" in events)
    after = (await inside.records(mq, handoff)).consumer
    assert (events, after.token, after.status) == (["started", "cancelled"], 7, "running")


async def test_a_thread_past_its_timeout_keeps_its_slot_and_records_nothing(mq):
    channel, release, events = mq.channel("c"), threading.Event(), []

    @channel.consumer(timeout="1s", max_attempts=1, concurrency=1)
    def handle(state, ctx):
        if state == "stuck":
            release.wait(60)
            with pytest.raises(LeaseLost):
                ctx.checkpoint("late")
            time.sleep(0.05)
        events.append(state)

    async with mq.running():
        assert "timeout" in str(await failure(await channel.send("stuck")))
        following = await channel.send("next")
        await until_status(following, execution="waiting")
        release.set()
        await result(following)
    assert events == ["stuck", "next"]
