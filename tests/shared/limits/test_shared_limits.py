"""`mq.limit` and `RetryAfter`."""

import asyncio
import time
from collections import Counter

import pytest

from handoff_mq import ConfigError, Context, RetryAfter, current
from handoff_mq.testing import Sandbox
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


def calling(mq, uses, name="c", **options):
    """A channel whose handler makes one step, and the states for which that step has run."""
    channel, called = mq.channel(name), []

    @channel.consumer(**options)
    async def handle(state, ctx):
        async def call():
            called.append(state)
            return state

        return await ctx.step("call", call, uses=uses(state))

    return channel, called


async def test_a_rate_holds_across_workers_from_def_and_async_def(make_mq):
    workers, times = [make_mq(), make_mq()], []
    limits = [one.limit("api", rate="20/s") for one in workers]
    channels = [one.channel("c") for one in workers]

    @channels[0].consumer
    async def handle(state, ctx):
        await ctx.step("call", lambda: times.append(time.monotonic()), uses=limits[0])

    @channels[1].consumer
    def handle_blocking(state, ctx):
        ctx.step("call", lambda: times.append(time.monotonic()), uses=limits[1])

    async with workers[0].running(), workers[1].running():
        began = time.monotonic()
        await asyncio.gather(*[result(await channels[0].send(n)) for n in range(61)])
    assert len(times) == 61
    assert all(at - began >= number // 20 for number, at in enumerate(sorted(times)))


async def test_concurrency_holds_across_workers_and_comes_back_after_errors_and_cancels(make_mq):
    workers, counts = [make_mq(), make_mq()], Counter()

    async def call(number):
        counts["now"] += 1
        counts["most"] = max(counts["most"], counts["now"])
        try:
            await asyncio.sleep(60 if number % 3 == 0 else 0.02)
            return 1 / (number % 3 - 1)
        finally:
            counts["now"] -= 1

    for mq in workers:
        channel, limit = mq.channel("c"), mq.limit("gpu", concurrency=3)

        @channel.consumer
        async def handle(number, ctx, limit=limit):
            try:
                async with asyncio.timeout(0.2 if number % 3 == 0 else None):
                    return await ctx.step("call", call, number, uses=limit, repeat=True)
            except (TimeoutError, ZeroDivisionError):
                return 0

    async with workers[0].running(), workers[1].running():
        results = await asyncio.gather(*[result(await channel.send(n)) for n in range(30)])
    assert (results, counts["most"]) == ([0, 0, 1] * 10, 3)


async def test_a_permit_that_comes_while_the_loop_is_held_up_stays_with_its_step(mq):
    channel, limit, counts = mq.channel("c"), mq.limit("gpu", concurrency=1), Counter()
    loop = asyncio.get_running_loop()

    async def call():
        counts["now"] += 1
        counts["most"] = max(counts["most"], counts["now"])
        await asyncio.sleep(0.2)
        counts["now"] -= 1
        loop.call_soon(loop.call_soon, time.sleep, 0.4)  # just after the permit is given back

    @channel.consumer
    async def handle(number, ctx):
        await ctx.step("call", call, uses=limit)

    sent = [await channel.send(number) for number in range(3)]
    async with mq.running():
        await asyncio.gather(*map(result, sent))
    assert counts["most"] == 1


async def test_a_long_wait_suspends_says_why_and_keeps_its_place(mq, store_url):
    limit = mq.limit("api", rate="2/h")
    channel, called = calling(mq, lambda state: limit if state >= 0 else None, concurrency=1)
    with Sandbox(mq, store=store_url) as sandbox:
        sent = []
        for state in (0, 1, 2, 3, 4, 5, 6, -1):
            sent.append(await channel.send(state))
            await sandbox.drain()
        assert called == [0, 1, -1]
        assert ((status := await sent[2].status()).execution, status.attempts) == ("suspended", 0)
        assert (await mq.admin.show(sent[2].id))["why"] == "waiting for the limit 'api'"
        assert [(wait.kind, wait.name) for wait in await sent[2].waits()] == [("limit", "api")]
        [group] = (await mq.admin.status()).channels[0].waits
        assert str(group).startswith("5 waiting for the limit 'api'")
        await sent[2].cancel()
        sandbox.advance("1h")
        await sandbox.drain()
        assert called[3:] == [3, 4]
        await sandbox.drain(through_waits=True)
        assert (called[5:], await inside.leftovers(mq)) == ([5, 6], [])


async def test_tenants_take_turns_at_a_limit_too(mq, store_url):
    limit = mq.limit("api", rate="2/h")
    channel, called = calling(mq, lambda _: limit)
    with Sandbox(mq, store=store_url) as sandbox:
        for tenant, count in (("noisy", 40), ("quiet", 1)):
            await asyncio.gather(*(channel.send(tenant, tenant=tenant) for _ in range(count)))
            await sandbox.drain()
        sandbox.advance("1h")
        await sandbox.drain()
    assert Counter(called) == {"noisy": 3, "quiet": 1}


async def test_a_replayed_step_costs_nothing_and_one_that_waits_has_not_started(mq, store_url):
    limit, channel, called = mq.limit("api", rate="1/h"), mq.channel("c"), []

    @channel.consumer(backoff=0)
    def handle(state, ctx):
        ctx.step("first", called.append, "first", uses=limit)
        if ctx.attempt == 1:
            raise ConnectionError
        called.append("between")
        ctx.step("second", called.append, "second", uses=limit, repeat=False)

    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain()
        assert called == ["first", "between"]
        await sandbox.drain(through_waits=True)
        await result(handoff)
    assert called == ["first", "between", "between", "second"]


async def test_parallel_steps_finish_before_their_handler_suspends(mq, store_url):
    limit, channel, called = mq.limit("api", rate="2/h"), mq.channel("c"), []

    async def call(number):
        await asyncio.sleep(0.2)
        called.append(number)
        return number

    @channel.consumer
    async def handle(state, ctx):
        return await asyncio.gather(*(ctx.step(f"s{n}", call, n, uses=limit) for n in range(5)))

    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain()
        assert len(called) == 2
        await sandbox.drain(through_waits=True)
        assert await result(handoff) == sorted(called) == [0, 1, 2, 3, 4]


async def test_a_low_estimate_is_paid_back_and_a_high_one_refunded(mq, store_url):
    limit = mq.limit("llm", tokens="1000/h")
    channel, called = calling(mq, lambda s: limit.tokens(s[0], actual=lambda value: value[1]))
    with Sandbox(mq, store=store_url) as sandbox:
        for state in [(900, 10)] * 5 + [(10, 3450), (100, 100)]:
            await channel.send(state)
            await sandbox.drain()
        for _ in range(3):
            assert len(called) == 6
            sandbox.advance("61m")
            await sandbox.drain()
        assert len(called) == 7


async def test_a_mistake_in_actual_does_not_lose_the_value(mq, caplog):
    limit = mq.limit("llm", tokens="1000/h")
    channel, called = calling(mq, lambda _: limit.tokens(1, actual=lambda value: value.usage))
    handoff = await channel.send("reply")
    await mq.drain()
    assert (await result(handoff), called) == ("reply", ["reply"])
    assert "the limit llm keeps an estimate, as actual failed: AttributeError" in caplog.text


async def test_a_step_that_cannot_suspend_shows_its_limit_and_may_not_wait_for_itself(mq):
    limit, channel, release = mq.limit("gpu", concurrency=1), mq.channel("c"), asyncio.Event()
    holding = []

    @channel.consumer
    async def handle(state, ctx):
        async def inner():
            holding.append(state)
            await release.wait()

        async def outer():
            await ctx.step("inner", inner, uses=limit)

        try:
            await ctx.step("outer", outer, uses=limit if state == "twice" else None)
        except ConfigError as error:
            return str(error)

    async with mq.running():
        assert "could wait for ever" in await result(await channel.send("twice"))
        await channel.send("first")
        await until(lambda: holding)
        second = await channel.send("second")
        await until(second.waits)
        assert "waiting for the limit 'gpu'" in (await mq.admin.show(second.id))["why"]
        release.set()
        await result(second)


async def test_retry_after_uses_no_attempt_and_holds_the_limit_for_everyone(mq, store_url):
    limit, channel, calls = mq.limit("llm"), mq.channel("c"), []

    def call(state):
        calls.append(state)
        if state == "refused" and calls.count(state) < 4:
            raise RetryAfter("10m", limit=limit)

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("call", call, state, uses=limit, repeat=False))

    with Sandbox(mq, store=store_url) as sandbox:
        refused = await channel.send("refused")
        await sandbox.drain()
        other = await channel.send("other")
        sandbox.advance("9m")
        await sandbox.drain()
        assert (calls, (await other.status()).execution) == (["refused"], "suspended")
        assert "RetryAfter: try again in 10m" in (await mq.admin.show(refused.id))["why"]
        await sandbox.drain(through_waits=True)
        assert Counter(calls) == {"refused": 4, "other": 1}
        assert (await until_status(refused, execution="completed")).attempts == 1


@pytest.mark.parametrize("kind", ["consumer", "sink"])
async def test_retry_after_ends_after_100_times_and_a_replay_starts_again(mq, kind):
    calls = []

    def refuse(state):
        if len(calls) < 103:
            calls.append(state)
            raise RetryAfter(0)

    to = mq.sink("s", max_attempts=1)(refuse) if kind == "sink" else mq.channel("c")
    if kind == "consumer":
        to.consumer(max_attempts=1)(refuse)
    handoff = await to.send(0)
    await mq.drain()
    assert ("put off 100 times" in (await failure(handoff)).detail, len(calls)) == (True, 101)
    await mq.admin.replay(handoff.id)
    await mq.drain()
    assert await result(handoff) is None


async def test_a_publisher_inside_a_step_may_not_wait_for_that_step(mq):
    limit, channel = mq.limit("gpu", concurrency=1), mq.channel("c")

    @mq.channel("d").publisher(key=lambda: "k")
    async def publish():
        return await current(Context).step("inner", lambda: 1, uses=limit)

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        await ctx.step("outer", publish, uses=limit)

    handoff = await channel.send(1)
    await mq.drain()
    assert "could wait for ever" in (await failure(handoff)).detail
