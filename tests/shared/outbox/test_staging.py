"""A staged send is neither lost nor doubled, wherever it was staged."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support.transaction_contract import collecting
from tests.support.waiting import result


async def sent_by(mq, handler):
    """What arrives from a handler whose first attempt fails at its end, if not before."""
    channel, (onward, got) = mq.channel("first"), collecting(mq)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        await handler(state, ctx, lambda value, **more: ctx.send_on_complete(onward, value, **more))
        assert ctx.attempt > 1

    handoff = await channel.send(0)
    await mq.drain()
    await result(handoff)
    return sorted(got)


async def test_before_a_checkpoint_inside_a_step(mq):
    async def handler(start, ctx, stage):
        async def rows():
            for row in range(start, 5):
                assert (row, ctx.attempt) != (3, 1)
                stage(row)
                await ctx.checkpoint(row + 1)

        await ctx.step("rows", rows)

    assert await sent_by(mq, handler) == [0, 1, 2, 3, 4]


async def test_from_a_steps_own_thread_pool(mq):
    async def handler(_, ctx, stage):
        with ThreadPoolExecutor() as pool:
            await ctx.step("fan out", lambda: list(pool.map(stage, range(3))))

    assert await sent_by(mq, handler) == [0, 1, 2]


async def test_from_a_task_that_outlives_its_step(mq):
    async def handler(_, ctx, stage):
        tasks, may_stage = [], asyncio.Event()

        async def later():
            await may_stage.wait()
            stage("late")

        async def start(attempt):
            tasks.append(asyncio.create_task(later()))

        await ctx.step(f"start {ctx.attempt}", start, ctx.attempt)
        may_stage.set()
        await tasks[0]

    assert await sent_by(mq, handler) == ["late"]


async def test_by_two_steps_of_which_one_fails(mq):
    async def handler(_, ctx, stage):
        async def fails():
            stage("shared", key="k")
            stage("its own")
            await ctx.step("inner", stage_shared)
            raise LookupError

        async def stage_shared():
            stage("shared", key="k")

        with suppress(LookupError):
            await ctx.step("outer", fails)

    assert await sent_by(mq, handler) == ["shared"]


async def test_again_under_its_key_by_a_later_attempt(mq):
    async def handler(_, ctx, stage):
        stage(f"attempt {ctx.attempt}", key="k")
        await ctx.checkpoint(1)

    assert await sent_by(mq, handler) == ["attempt 2"]
