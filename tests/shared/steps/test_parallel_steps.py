"""Steps that are still open when their handler raises, returns, is cancelled or is stopped."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handoff_mq import ConfigError, LeaseLost, Reject, current
from handoff_mq.steps import finishing
from tests.support.waiting import failure, result, until, until_status


class Work:
    """Paid calls that stay open until the handler has raised, in each way of writing one."""

    def __init__(self):
        self.started, self.finished, self.may_end = [], [], threading.Event()

    async def awaiting(self, name):
        self.started.append(name)
        await until(self.may_end.is_set)
        self.finished.append(name)
        return name

    def blocking(self, name):
        self.started.append(name)
        self.may_end.wait(45)
        self.finished.append(name)
        return name

    def function(self, style):
        return {"async": self.awaiting, "def": self.blocking}.get(style) or (
            lambda name: self.awaiting(name)
        )

    async def fail_once(self, after):
        if not self.may_end.is_set():
            await until(lambda: len(self.started) >= after)
            asyncio.get_running_loop().call_later(0.2, self.may_end.set)
            raise ConnectionError("429")


STYLES = pytest.mark.parametrize("style", ["async", "def", "lambda"])


@STYLES
@pytest.mark.parametrize("repeat", [True, False])
async def test_gathered_steps_are_recorded_although_one_fails(mq, style, repeat):
    channel, work, seen = mq.channel("c"), Work(), []

    @mq.resource
    async def session():
        try:
            yield
        finally:
            seen.append(len(work.finished))

    @channel.consumer(backoff=0)
    async def handle(state, ctx, session):
        paid = [ctx.step(f"s{n}", work.function(style), n, repeat=repeat) for n in range(5)]
        return await asyncio.gather(ctx.step("flaky", work.fail_once, 5), *paid)

    async with mq.running():
        assert await result(await channel.send(0)) == [None, 0, 1, 2, 3, 4]
    assert sorted(work.started) == [0, 1, 2, 3, 4]
    assert seen == [5, 5]  # they finished while the failed attempt's resource was still open


@STYLES
@pytest.mark.parametrize("repeat", [True, False])
async def test_a_task_group_cancels_only_what_can_safely_be_cancelled(mq, style, repeat):
    channel, work = mq.channel("c"), Work()

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        async with asyncio.TaskGroup() as group:
            if ctx.attempt == 1:
                group.create_task(work.fail_once(1))
            paid = group.create_task(ctx.step("paid", work.function(style), "x", repeat=repeat))
        return paid.result()

    async with mq.running():
        assert await result(await channel.send(0)) == "x"
    is_cancelled = repeat and style != "def"
    assert (len(work.started), len(work.finished)) == (1 + is_cancelled, 1)


async def test_a_def_handlers_pool_is_waited_for(mq):
    channel, work, pool = mq.channel("c"), Work(), ThreadPoolExecutor(3)

    @channel.consumer(backoff=0)
    def handle(state, ctx):
        paid = [pool.submit(ctx.step, f"s{n}", work.blocking, n, repeat=False) for n in range(3)]
        if ctx.attempt == 1:
            asyncio.run(until(lambda: len(work.started) == 3))
            threading.Timer(0.2, work.may_end.set).start()
            raise ConnectionError
        return [future.result() for future in paid]

    with pool:
        async with mq.running():
            assert await result(await channel.send(0)) == [0, 1, 2]
    assert len(work.started) == 3


async def test_a_failed_handlers_branches_start_only_the_steps_inside_open_ones(mq):
    channel, work, calls, refused = mq.channel("c"), Work(), [], []

    async def outer():
        await work.awaiting("outer")
        await current().step("inner", calls.append, "inner", repeat=False)

    async def branch(ctx):
        await ctx.step("outer", outer)
        try:
            await ctx.step("next", calls.append, f"next in attempt {ctx.attempt}")
        except LeaseLost:
            refused.append(ctx.attempt)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        await asyncio.gather(work.fail_once(1), branch(ctx))

    async with mq.running():
        await result(await channel.send(0))
    assert (calls, refused) == (["inner", "next in attempt 2"], [1])


@pytest.mark.parametrize(("error", "reason"), [(KeyError, "handler_failed"), (Reject, "rejected")])
async def test_the_timeout_bounds_the_wait_and_does_not_hide_the_error(mq, error, reason):
    channel, events = mq.channel("c"), []

    async def hang():
        try:
            events.append("started")
            await asyncio.Future()
        finally:
            events.append("cancelled")

    async def fail():
        await until(lambda: events)
        raise error("the first trouble")

    @channel.consumer(max_attempts=1, timeout=2)
    async def handle(state, ctx):
        await asyncio.gather(ctx.step("hangs", hang), fail())

    async with mq.running():
        dead = await failure(await channel.send(0))
        assert events == ["started", "cancelled"]
    assert dead.reason == reason and "the first trouble" in dead.detail


async def test_a_stop_cancels_the_steps_that_a_failed_handler_left_open(mq):
    channel, work, raised = mq.channel("c"), Work(), []

    @channel.consumer
    async def handle(state, ctx):
        raised.append(asyncio.create_task(ctx.step("open", work.awaiting, "x")))
        await until(lambda: work.started)
        raised.append(ConnectionError())
        raise raised[-1]

    async with mq.running(grace=0):
        handoff = await channel.send(0)
        await until(lambda: len(raised) == 2)
    assert raised[0].cancelled() and (await handoff.status()).execution == "waiting"


async def test_a_handler_that_returns_waits_only_for_steps_that_it_has_not_cancelled(mq):
    channel, onward, paid, hedge, tasks = mq.channel("c"), mq.channel("next"), Work(), Work(), []

    async def pay():
        current().send_on_complete(onward, await paid.awaiting("paid"), key="k")

    @channel.consumer
    async def handle(state, ctx):
        tasks.append(asyncio.create_task(ctx.step("hedge", hedge.awaiting, "x")))
        tasks.append(asyncio.create_task(ctx.step("pay", pay)))
        await until(lambda: hedge.started)
        tasks[0].cancel()

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: paid.started and tasks[0].cancelled())
        assert (await handoff.status()).execution == "running"
        paid.may_end.set()
        await result(handoff)
    assert (await onward.handoff("k").status()).delivery and not hedge.finished


@STYLES
async def test_a_step_that_must_not_repeat_outlasts_wait_for_and_can_be_awaited_again(mq, style):
    channel, work = mq.channel("c"), Work()

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ctx.step("pay", work.function(style), 7, repeat=False), 0.05)
        work.may_end.set()
        return await ctx.step("pay", work.function(style), 7, repeat=False)

    async with mq.running():
        assert await result(await channel.send(0)) == 7
    assert work.started == [7]


@pytest.mark.parametrize("is_caught", [True, False])
async def test_a_hung_thread_that_the_handler_timed_out_holds_nothing_up(
    mq, monkeypatch, is_caught
):
    monkeypatch.setattr(finishing, "_TIMED_OUT_SECONDS", 0.1)
    channel, onward, hung = mq.channel("c"), mq.channel("next"), Work()

    def call():
        current().send_on_complete(onward, len(hung.started), key=len(hung.started))
        return hung.blocking("hung") if not hung.started else "answer"

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        try:
            async with asyncio.timeout(None) as limit:
                if not hung.started:
                    watch = asyncio.create_task(until(lambda: hung.started))
                    watch.add_done_callback(lambda _: limit.reschedule(0))
                return await ctx.step("call", call)
        except TimeoutError:
            if not is_caught:
                raise
        return await ctx.step("call", call)

    async with mq.running():
        assert await result(await channel.send(0)) == "answer"
    sent = [bool((await onward.handoff(n).status()).delivery) for n in (0, 1)]
    assert sent == [False, True] and not hung.finished
    hung.may_end.set()


async def test_a_publishers_gathered_steps_are_recorded_before_its_caller_hears(mq):
    channel, work = mq.channel("c"), Work()

    @channel.publisher(key=lambda: "k")
    async def publish():
        ctx = current()
        paid = ctx.step("paid", work.awaiting, "x")
        return await asyncio.gather(ctx.step("flaky", work.fail_once, 1), paid)

    with pytest.raises(ConnectionError):
        await publish()
    assert (await publish(), work.started) == ([None, "x"], ["x"])


async def test_a_cancelled_publisher_finishes_the_step_that_must_not_repeat(mq):
    channel, work = mq.channel("c"), Work()

    @channel.publisher(key=lambda: "k")
    async def publish():
        return await current().step("pay", work.awaiting, "x", repeat=False)

    call = asyncio.create_task(publish())
    await until(lambda: work.started)
    call.cancel()
    asyncio.get_running_loop().call_later(0.1, work.may_end.set)
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await publish(), work.started) == ("x", ["x"])


async def test_keywords_pass_to_the_function(mq):
    awaiting, blocking = mq.channel("awaiting"), mq.channel("blocking")

    def greet(greeting="hello", *, name="nobody", fn=None):
        return [greeting, name, fn]

    @awaiting.consumer(max_attempts=1)
    async def handle(state, ctx):
        with pytest.raises(ConfigError, match="uses takes one limit"):
            await ctx.step("reserved", greet, uses=1)
        with pytest.raises(TypeError, match="missing 2 required positional"):
            await ctx.step(name="b", fn=greet)
        return [
            await ctx.step("a", greet, "hi", name="Ada", fn=1, repeat=False),
            await ctx.step("b", greet, name="Ada"),
        ]

    @blocking.consumer(max_attempts=1)
    def handle_blocking(state, ctx):
        return [
            ctx.step("a", greet, "hi", name="Ada", fn=1, repeat=False),
            ctx.step("b", greet, name="Ada"),
        ]

    expected = [["hi", "Ada", 1], ["hello", "Ada", None]]
    async with mq.running():
        for channel in (awaiting, blocking):
            assert await result(await channel.send(0)) == expected


async def test_a_value_that_is_refused_inside_a_group_is_not_paid_for_again(mq):
    channel, calls = mq.channel("c"), []

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("s", lambda: calls.append(1) or threading.Lock()))

    async with mq.running():
        await until_status(await channel.send(0), reason="handler_failed")
    assert calls == [1]
