"""On a loop with `asyncio.eager_task_factory`."""

import asyncio
import sys

import anyio
import pytest

from tests.support.waiting import result, until

needs_eager_tasks = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")


def wrapping(loop, work, **options):
    """As a tracing SDK's factory does."""

    async def traced():
        return await work

    return asyncio.eager_task_factory(loop, traced(), **options)


async def task_group():
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep, 0.001)


@needs_eager_tasks
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_steps_waits_and_timeouts_end_and_replay(mq, is_wrapped):
    asyncio.get_running_loop().set_task_factory(
        wrapping if is_wrapped else asyncio.eager_task_factory
    )
    parent, child, ran = mq.channel("parent"), mq.channel("child"), []

    @child.consumer
    async def at_once(n):
        return 2 * n

    async def note(n):
        ran.append(n)
        return n

    async def branch(ctx, n):
        return await ctx.step(f"note-{n}", note, n)

    @parent.consumer
    async def handle(_, ctx):
        noted = await asyncio.gather(branch(ctx, 1), branch(ctx, 2))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.wait("never"), 0.05)
        return [await ctx.ask_all("double", child, noted), await ctx.wait("go")]

    async def is_waiting():
        return [wait.name for wait in await handoff.waits()] == ["go"]

    async with mq.running():
        handoff = await parent.send(0)
        await until(is_waiting)
        assert await handoff.signal("go", 3)
        assert await result(handoff) == [[2, 4], 3]
    assert ran == [1, 2]


@needs_eager_tasks
async def test_the_applications_tasks_stay_eager_and_its_anyio_groups_work(mq):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    channel = mq.channel("c")

    async def nothing():
        pass

    @channel.consumer
    async def handle(_):
        await task_group()
        return asyncio.create_task(nothing()).done()

    async with mq.running():
        assert await result(await channel.send(0)) is True
        assert await handle(0) is True
