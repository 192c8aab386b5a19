"""A handler that waits in memory holds no place or permit, and that time is not held against it."""

import asyncio
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from handoff_mq import current
from handoff_mq.ordering import tenant_places
from tests.support.waiting import failure, result, until


class Gauge(Counter):
    @contextmanager
    def working(self):
        self["now"] += 1
        self["most"] = max(self["most"], self["now"])
        try:
            yield
        finally:
            self["now"] -= 1

    async def work(self, seconds=0.05):
        with self.working():
            await asyncio.sleep(seconds)

    def work_blocking(self, seconds=0.05):
        with self.working():
            time.sleep(seconds)


def delegating(channel, gauge, how, uses=None, **options):
    """Each `whole` has a step that works, waits for two `part`s, and works again."""

    async def tool(name):
        await gauge.work()
        if how == "ask":
            await asyncio.gather(*(current().ask(f"{name} {n}", channel, "part") for n in "ab"))
        else:
            parts = [await channel.send("part", key=f"{name} {n}") for n in "ab"]
            await asyncio.gather(*(part.result() for part in parts))
        await gauge.work()

    async def handle(task, ctx):
        call = (gauge.work,) if task == "part" else (tool, task)
        await ctx.step("tool", *call, uses=uses, repeat=how != "ask")

    def blocking_tool(name):
        gauge.work_blocking()
        current().ask_all(name, channel, ["part"] * 2)
        gauge.work_blocking()

    def handle_blocking(task, ctx):
        call = (gauge.work_blocking,) if task == "part" else (blocking_tool, task)
        ctx.step("tool", *call, uses=uses)

    channel.consumer(max_attempts=1, **options)(handle_blocking if how == "def" else handle)


@pytest.mark.parametrize("how", ["ask", "result", "def"])
@pytest.mark.parametrize("bound", ["per_tenant", "limit"])
async def test_tools_that_ask_other_agents_end_and_keep_to_their_bound(make_mq, bound, how):
    workers, gauge = [make_mq(), make_mq()], Gauge()
    for mq in workers:
        uses = {"uses": mq.limit("llm", concurrency=2)}
        delegating(
            channel := mq.channel("c"), gauge, how, **uses if bound == "limit" else {bound: 2}
        )
    sent = [await channel.send(f"whole {n}", tenant="acme") for n in range(4)]
    async with workers[0].running(), workers[1].running():
        await asyncio.gather(*map(result, sent))
    assert 1 <= gauge["most"] <= 2


async def test_a_step_that_takes_its_place_back_is_not_counted_again(mq):
    channel, once = mq.channel("c"), mq.limit("llm", rate="1/day", concurrency=1)

    @channel.consumer(max_attempts=1)
    async def handle(_, ctx):
        await ctx.step("tool", ctx.sleep, "pause", 0.6, uses=once)

    async with mq.running():
        await result(await channel.send(0))


async def test_a_step_keeps_its_permit_while_another_of_its_tasks_is_busy(mq):
    channel, llm, gauge = mq.channel("c"), mq.limit("llm", concurrency=1), Gauge()

    async def call_unless_stopped():
        stop = asyncio.create_task(current().wait("stop"))
        await gauge.work(1)
        stop.cancel()

    @channel.consumer(max_attempts=1)
    async def handle(_, ctx):
        await ctx.step("call", call_unless_stopped, uses=llm)

    async with mq.running():
        await asyncio.gather(*[result(await channel.send(n)) for n in range(2)])
    assert gauge["most"] == 1


async def test_a_step_keeps_its_permit_while_a_def_step_inside_it_works(mq):
    channel, llm, gauge = mq.channel("c"), mq.limit("llm", concurrency=1), Gauge()

    async def call():
        stop = asyncio.create_task(current().wait("stop"))
        await current().step("work", gauge.work_blocking, 1)
        stop.cancel()

    @channel.consumer(max_attempts=1)
    async def handle(_, ctx):
        await ctx.step("call", call, uses=llm)

    async with mq.running():
        await asyncio.gather(*[result(await channel.send(n)) for n in range(2)])
    assert gauge["most"] == 1


@pytest.mark.parametrize("how", ["open wait", "cancelled wait", "own limit"])
async def test_a_step_starts_only_once_the_step_around_it_has_its_permit_back(mq, how):
    channel, llm, gauge = mq.channel("c"), mq.limit("llm", concurrency=1), Gauge()
    api, lenders = mq.limit("api", concurrency=2), set()

    async def call(number):
        lenders.add(number)
        if how == "own limit":
            return await current().step("work", gauge.work, 0.6, uses=api)
        stop = asyncio.create_task(current().wait("stop"))
        await asyncio.wait([stop], timeout=0.4)
        if how == "cancelled wait":
            stop.cancel()
        await current().step("work", gauge.work, 0.6)
        return stop.cancel()

    async def hog():
        lenders.add(current().key)
        await until(lambda: {0, 1} <= lenders)

    @channel.consumer(max_attempts=1)
    async def handle(number, ctx):
        if number < 0:
            return await ctx.step("hog", hog, uses=api)
        return await ctx.step("call", call, number, uses=llm)

    async with mq.running():
        hogs = [await channel.send(-1) for _ in range(2)]
        await until(lambda: len(lenders) == 2)
        await asyncio.gather(*[result(await channel.send(n)) for n in range(2)], *map(result, hogs))
    assert gauge["most"] == 1


async def test_steps_that_need_each_others_limits_end(mq):
    channel, begun = mq.channel("c"), set()
    limits = [mq.limit(name, concurrency=1) for name in "ab"]

    async def outer(number):
        begun.add(number)
        await until(lambda: len(begun) == 2)
        await current().step("inner", asyncio.sleep, 0, uses=limits[1 - number])

    @channel.consumer(max_attempts=1)
    async def handle(number, ctx):
        await ctx.step("outer", outer, number, uses=limits[number])

    async with mq.running():
        await asyncio.gather(*[result(await channel.send(n)) for n in range(2)])


async def test_a_handler_whose_lock_the_others_need_goes_on_without_a_place(mq, monkeypatch):
    monkeypatch.setattr(tenant_places, "_OVERBOOK_MS", 500)
    channel, lock, begun = mq.channel("c"), asyncio.Lock(), []

    @channel.consumer(per_tenant=1)
    async def handle(number, ctx):
        begun.append(number)
        async with lock:
            if not number:
                await ctx.step("tool", ctx.wait, "go")

    async with mq.running():
        first = await channel.send(0, tenant="acme")
        await until(lambda: begun)
        second = await channel.send(1, tenant="acme")
        await until(lambda: len(begun) == 2)
        await first.signal("go")
        await result(first), await result(second)


async def _in_a_step(ctx, _):
    await ctx.step("tool", ctx.sleep, "pause", 3)


async def _under_a_lock(ctx, _):
    lock = asyncio.Lock()

    async def branch(name):
        async with lock:
            await ctx.sleep(name, 1.5)

    await asyncio.gather(branch("a"), branch("b"))


async def _for_permits(ctx, limit):
    for number in range(4):
        await ctx.step(f"call {number}", asyncio.sleep, 0, uses=limit)


@pytest.mark.parametrize("wait", [_in_a_step, _under_a_lock, _for_permits])
async def test_the_timeout_stands_still_during_a_wait_and_runs_after_it(mq, wait):
    channel, limit, has_waited = mq.channel("c"), mq.limit("llm", rate="1/s"), []

    @channel.consumer(timeout=2, max_attempts=1)
    async def handle(_, ctx):
        await wait(ctx, limit)
        has_waited.append(True)
        await asyncio.Future()

    async with mq.running():
        assert "past its timeout" in (await failure(await channel.send(0))).detail
    assert has_waited


@pytest.mark.parametrize("step_is_first", [True, False])
async def test_the_timeout_runs_while_a_step_works_beside_a_wait(mq, step_is_first):
    channel = mq.channel("c")

    @channel.consumer(timeout=1, max_attempts=1)
    async def handle(_, ctx):
        async def hang():
            await asyncio.sleep(0 if step_is_first else 1)
            await ctx.step("hangs", asyncio.sleep, 1000)

        await asyncio.gather(hang(), ctx.wait("stop"))

    async with mq.running():
        assert "past its timeout" in (await failure(await channel.send(0))).detail


async def test_workers_that_die_while_a_handler_waits_make_no_crash_loop(app, mq):
    app.write("""
        channel = mq.channel("c")

        @channel.consumer
        async def handle(_, ctx):
            note(os.getpid())
            return await ctx.step("tool", ctx.wait, "approval")
    """)
    handoff = await mq.channel("c").send(0)

    async def is_idle():
        execution = (await mq._engine.repository().read(handoff.id)).consumer
        return execution.is_idle

    for _ in range(5):
        worker = await app.worker()
        await until(lambda: worker.pid in app.notes())  # noqa: B023
        await until(is_idle)
        worker.kill()
    await handoff.signal("approval", "given")
    await app.worker()
    assert await result(handoff) == "given"
