"""`sys.exit` in anything that a handler or sink starts fails an attempt, and ends no worker."""

import asyncio

import pytest

from tests.support import inside
from tests.support.waiting import failure, result, until

APPLICATION = """
    import argparse

    def leave(how):
        if how == "interrupt":
            raise KeyboardInterrupt("in place of SystemExit")
        sys.exit(3) if how == "exit" else argparse.ArgumentParser().parse_args(["--bad"])

    async def tool(how):
        await asyncio.sleep(0)
        leave(how)

    async def work(state):
        place, how = state
        if place == "create_task":
            await asyncio.create_task(tool(how))
        elif place == "gather":
            await asyncio.gather(tool(how), asyncio.sleep(0))
        elif place == "TaskGroup":
            async with asyncio.TaskGroup() as group:
                group.create_task(tool(how))
        elif place == "to_thread":
            await asyncio.to_thread(leave, how)
        elif place == "gathered to_thread":
            await asyncio.gather(asyncio.to_thread(leave, how))
        else:
            loop, task = asyncio.get_running_loop(), asyncio.create_task(asyncio.sleep(0))
            await task
            return [type(loop).__module__.partition(".")[0], type(task).__name__]

    mq.channel("c").consumer(max_attempts=2, backoff=0)(work)
    mq.sink("s", idempotent=True, max_attempts=2, backoff=0)(work)

    class OwnTask(asyncio.Task):
        pass

    async def main():
        if sys.argv[1] == "own factory":
            asyncio.get_running_loop().set_task_factory(
                lambda loop, work, **options: OwnTask(work, loop=loop, **options)
            )
        async with mq.running():
            note("running")
            await asyncio.sleep(100)

    if sys.argv[1] == "uvloop":
        import uvloop
        uvloop.run(main())
    else:
        asyncio.run(main())
"""
PLACES = ("create_task", "gather", "TaskGroup", "to_thread", "gathered to_thread")


@pytest.mark.parametrize(
    ("setting", "classes"),
    [
        ("asyncio", ["asyncio", "Task"]),
        ("uvloop", ["uvloop", "Task"]),
        ("own factory", ["asyncio", "OwnTask"]),
    ],
)
async def test_an_exit_in_a_task_uses_an_attempt_and_spares_the_worker(app, mq, setting, classes):
    app.write(APPLICATION)
    worker = app.python("app.py", setting)
    await until(app.notes)
    channel, sink = mq.channel("c"), mq.sink("s")(print)
    handoffs = [
        await to.send([place, how])
        for to in (channel, sink)
        for place in PLACES
        for how in ("exit", "argparse", "interrupt")
    ]
    for handoff, error in zip(handoffs, await asyncio.gather(*map(failure, handoffs)), strict=True):
        assert (error.reason, (await handoff.status()).attempts) == ("handler_failed", 2)
        assert "SystemExit" in (await inside.records(mq, handoff)).decisive.detail
    assert await result(await channel.send(["nowhere", ""])) == classes
    assert worker.poll() is None
