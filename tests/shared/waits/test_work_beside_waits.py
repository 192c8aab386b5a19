"""Code that works beside a wait is not idle, and code that only keeps a wait company is."""

import asyncio
import socket
from contextlib import suppress

import anyio
import pytest

from handoff_mq import HandoffFailed, current
from handoff_mq.limits import limiter
from handoff_mq.ordering import tenant_places
from handoff_mq.waits import lending
from tests.shared.waits.test_idle_handlers import Gauge
from tests.support.waiting import failure, result, until


async def unless_stopped(work):
    stop = asyncio.create_task(current().wait("stop"))
    try:
        await work()
    finally:
        stop.cancel()


async def race_with_stop(work):
    racers = [asyncio.create_task(current().wait("stop")), asyncio.create_task(work())]
    try:
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for racer in racers:
            racer.cancel()


async def call_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with await anyio.connect_tcp(*server.getsockname()) as stream:
            await stream.receive()


@pytest.mark.parametrize("is_a_step", [False, True])
@pytest.mark.parametrize("stoppable", [unless_stopped, race_with_stop])
async def test_work_beside_a_wait_keeps_its_tenants_place_and_times_out(mq, stoppable, is_a_step):
    channel, gauge = mq.channel("c"), Gauge()

    @channel.consumer(per_tenant=1, timeout=1.5, max_attempts=1)
    async def handle(_, ctx):
        with gauge.working():
            if is_a_step:
                await ctx.step("call", stoppable, call_a_silent_server)
            else:
                await stoppable(call_a_silent_server)

    async with mq.running():
        for handoff in [await channel.send(n, tenant="acme") for n in range(2)]:
            assert "past its timeout" in (await failure(handoff)).detail
    assert gauge["most"] == 1


async def test_a_step_that_polls_until_it_is_stopped_times_out(mq):
    channel = mq.channel("c")

    async def poll():
        await until(lambda: False)

    @channel.consumer(timeout=1, max_attempts=1)
    async def handle(_, ctx):
        await ctx.step("poll", unless_stopped, poll)

    async with mq.running():
        assert "past its timeout" in (await failure(await channel.send(0))).detail


async def _with_a_heartbeat(ask):
    heartbeat = asyncio.create_task(asyncio.sleep(1000))
    await ask("part")
    heartbeat.cancel()


async def _one_at_a_time(ask):
    semaphore = asyncio.Semaphore(1)

    async def branch(name):
        async with semaphore:
            await ask(name)

    await asyncio.gather(branch("a"), branch("b"))


async def _by_polling(ask):
    await until(asyncio.create_task(ask("part")).done)


@pytest.mark.parametrize("tool", [_with_a_heartbeat, _one_at_a_time, _by_polling])
async def test_a_tool_with_other_tasks_lets_its_child_run(mq, monkeypatch, tool):
    monkeypatch.setattr(lending, "_PATIENCE_MS", 500)
    channel, llm = mq.channel("c"), mq.limit("llm", concurrency=1)

    async def call(is_whole):
        if is_whole:
            await tool(lambda name: current().ask(name, channel, False))

    @channel.consumer(per_tenant=1, max_attempts=1)
    async def handle(is_whole, ctx):
        await ctx.step("tool", call, is_whole, uses=llm)

    async with mq.running():
        await result(await channel.send(True, tenant="acme"))


async def test_work_that_lasts_until_a_child_ends_lets_that_child_run(mq, monkeypatch):
    monkeypatch.setattr(lending, "_PATIENCE_MS", 500)
    channel = mq.channel("c")

    @channel.consumer(per_tenant=1, max_attempts=1)
    async def handle(is_whole, ctx):
        if is_whole:
            asking, answered = (
                asyncio.create_task(ctx.ask("part", channel, False)),
                asyncio.Future(),
            )
            asking.add_done_callback(answered.set_result)
            await answered

    async with mq.running():
        await result(await channel.send(True, tenant="acme"))


async def test_a_step_holds_no_permit_while_it_waits_for_its_tenants_place(mq, monkeypatch):
    monkeypatch.setattr(limiter, "LONG_WAIT_MS", 10**6)
    monkeypatch.setattr(tenant_places, "_OVERBOOK_MS", 10**6)
    channel, llm, go = mq.channel("c"), mq.limit("llm", concurrency=1), asyncio.Event()

    @channel.consumer(per_tenant=1, max_attempts=1)
    async def handle(_, ctx):
        async def call():
            await go.wait()
            await ctx.step("call", asyncio.sleep, 0, uses=llm)

        if begun:
            go.set()
            await asyncio.sleep(0.5)
            return await call()
        begun.append(True)
        return await unless_stopped(call)

    begun = []
    async with mq.running():
        await asyncio.gather(*[result(await channel.send(n, tenant="acme")) for n in range(2)])


async def test_the_timeout_stands_still_while_a_step_takes_its_place_at_a_limit_back(mq):
    quick, slow, llm = mq.channel("quick"), mq.channel("slow"), mq.limit("llm", concurrency=1)

    async def tool():
        await slow.send(0)
        await current().wait("go")

    async def long_call():
        await handoff.signal("go")
        await asyncio.sleep(3)

    @quick.consumer(timeout=2, max_attempts=1)
    async def lend(_, ctx):
        await ctx.step("tool", tool, uses=llm)

    @slow.consumer
    async def borrow(_, ctx):
        await ctx.step("call", long_call, uses=llm)

    handoff = await quick.send(0)
    async with mq.running():
        await result(handoff)


async def _follow(other):
    async for _ in other.events():
        pass


async def _race_with_a_sleep(other):
    racers = [asyncio.create_task(other.result()), asyncio.create_task(asyncio.sleep(3))]
    await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    for racer in racers:
        racer.cancel()


@pytest.mark.parametrize(("wait", "deadlocks"), [(_follow, 1), (_race_with_a_sleep, 0)])
async def test_a_cycle_is_broken_only_if_nothing_else_can_end_it(mq, wait, deadlocks):
    channel, begun = mq.channel("c", order_by=lambda keys: keys[0]), set()

    @channel.consumer(max_attempts=1)
    async def handle(keys):
        if len(keys) == 2:
            begun.add(keys)
            await until(lambda: len(begun) == 2)
            await wait(await channel.send(keys[1], key=keys[1]))

    sent = [await channel.send(keys) for keys in ("ab", "ba")]
    async with mq.running():
        for handoff in sent:
            with suppress(HandoffFailed):
                await result(handoff)
    ended = [(await one.status()).reason or (await one.status()).execution for one in sent]
    assert sorted(ended) == ["completed"] * (2 - deadlocks) + ["deadlock"] * deadlocks


async def test_steps_that_each_hold_the_place_that_the_other_has_lent_end(mq):
    channel, asleep = mq.channel("c"), set()
    limits = [mq.limit(name, concurrency=1) for name in "ab"]

    async def inner(number):
        asleep.add(number)
        await current().wait("go")

    async def outer(number):
        await current().step("inner", inner, number, uses=limits[1 - number])

    @channel.consumer(max_attempts=1)
    async def handle(number, ctx):
        await ctx.step("outer", outer, number, uses=limits[number])

    sent = [await channel.send(n) for n in range(2)]
    async with mq.running():
        await until(lambda: len(asleep) == 2)
        await asyncio.gather(*(handoff.signal("go") for handoff in sent))
        await asyncio.gather(*map(result, sent))
