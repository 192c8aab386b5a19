import asyncio
import threading

import pytest

from handoff_mq import (
    ConfigError,
    Context,
    KeyConflict,
    NotDelivered,
    Reject,
    Status,
    StoreUnavailable,
    SyncContext,
    current,
)
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


async def test_failures_are_retried_and_then_dead(mq):
    channel, attempts = mq.channel("c"), []

    @channel.consumer(max_attempts=3, backoff="10ms")
    async def fail(state, ctx):
        attempts.append(ctx.attempt)
        raise ValueError("no \0 luck \ud800" + "!" * 100_000)

    async with mq.running():
        failed = await failure(handoff := await channel.send(0))
    assert attempts == [1, 2, 3]
    assert failed.reason == "handler_failed" and "ValueError: no \\x00 luck" in str(failed)
    assert await handoff.status() == Status(None, "delivered", "dead", "handler_failed", 3)


async def test_a_retry_waits_in_the_store_and_outlives_its_worker(make_mq):
    first, second = make_mq(), make_mq()
    channel = first.channel("c")
    channel.consumer(backoff="1h")(lambda state: 1 / 0)
    handoff = await channel.send(0)
    await first.drain()
    waiting = (await inside.records(first, handoff)).consumer
    assert 3_600_000 <= waiting.due_at - waiting.history[-1].at <= 4_500_000

    await inside.rewrite(first, waiting, due_at=0)
    second.channel("c").consumer(lambda state, ctx: ctx.attempt)
    await second.drain()
    assert await result(handoff) == 2


async def test_reject_skips_the_retries(mq):
    channel = mq.channel("c")

    @channel.consumer
    def refuse(state):
        raise Reject("out of stock")

    handoff = await channel.send(0)
    await mq.drain()
    assert "out of stock" in str(await failure(handoff))
    assert await handoff.status() == Status(None, "delivered", "dead", "rejected", 1)


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, StopIteration])
@pytest.mark.parametrize("flavour", ["def", "async def"])
async def test_no_exception_stops_the_worker(mq, error, flavour):
    channel = mq.channel("c")

    def blocking(state):
        if state == "bad":
            raise error

    async def awaiting(state):
        blocking(state)

    channel.consumer(max_attempts=1)(blocking if flavour == "def" else awaiting)
    async with mq.running():
        assert (await failure(await channel.send("bad"))).reason == "handler_failed"
        assert await result(await channel.send("good")) is None


async def test_an_outage_met_by_a_handler_uses_no_attempt(mq, monkeypatch):
    channel, calls, store_class = mq.channel("c"), [], type(inside.repository(mq).store)

    async def fail(*_, **__):
        raise StoreUnavailable("it is down")

    @channel.consumer(max_attempts=1)
    def handle(state, ctx):
        calls.append(ctx.attempt)
        if len(calls) == 1:
            with monkeypatch.context() as outage:
                outage.setattr(store_class, "read", fail)
                channel.handoff("other").status_sync()

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: len(calls) == 2)
        await result(handoff)
    assert calls == [1, 1]


async def test_the_outage_of_a_second_store_is_the_handlers_own_failure(mq):
    channel = mq.channel("c")

    @channel.consumer(max_attempts=2, backoff=0)
    async def handle(state):
        raise StoreUnavailable("another store is down")

    async with mq.running():
        status = await until_status(await channel.send(0), reason="handler_failed")
    assert status.attempts == 2


async def test_a_worker_claims_only_what_it_has_slots_for(mq):
    channel, running, release = mq.channel("c"), [], threading.Event()

    @channel.consumer(concurrency=3)
    def hold(state):
        running.append(threading.get_ident())
        release.wait(60)

    handoffs = [await channel.send(n) for n in range(8)]
    async with mq.running():
        await until(lambda: len(running) == 3)
        for handoff in handoffs:
            await until_status(handoff, delivery="delivered")
        statuses = [(await handoff.status()).execution for handoff in handoffs]
        release.set()
        await asyncio.gather(*map(result, handoffs))
    assert sorted(statuses) == ["running"] * 3 + ["waiting"] * 5
    assert len({*running[:3], threading.get_ident()}) == 4


async def test_steps_are_recorded_once(mq):
    channel, calls = mq.channel("c"), []

    async def work(name):
        calls.append(name)
        return {"made": (name, {1, 2})}

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        values = await asyncio.gather(*(ctx.step(name, work, name) for name in "abc"))
        values.append(await ctx.step("lambda", lambda: work("d")))
        values.append(await ctx.step("none", calls.append, "e"))
        if ctx.attempt < 3:
            raise RuntimeError
        return values

    handoff = await channel.send(0)
    await mq.drain()
    assert await result(handoff) == [*({"made": (name, {1, 2})} for name in "abcd"), None]
    assert sorted(calls) == list("abcde")


async def test_a_def_handler_has_the_same_context_blocking(mq):
    channel, onward, threads, got = mq.channel("c", int), mq.channel("next"), set(), []
    onward.consumer(lambda state: got.append(state))

    def work():
        threads.add(threading.get_ident())
        current().send_on_complete(onward, "from the step")
        return 10

    @channel.consumer(backoff=0)
    def handle(number, ctx):
        assert isinstance(ctx, SyncContext) and isinstance(current(), SyncContext)
        if ctx.attempt == 1:
            threads.add(threading.get_ident())
            ctx.checkpoint(number + ctx.step("work", work))
            raise RuntimeError
        ctx.require_fresh()
        return number + ctx.step("work", work)

    handoff = await channel.send(1)
    await mq.drain()
    assert (await result(handoff), len(threads), got) == (21, 1, ["from the step"])


async def test_current_suits_the_place_where_it_is_called(mq):
    channel = mq.channel("c")

    def tool():
        return current().step("tool", lambda: type(current()).__name__)

    @channel.consumer
    async def handle(state):
        return isinstance(current(), Context), await asyncio.to_thread(tool)

    handoff = await channel.send(0)
    await mq.drain()
    assert await result(handoff) == (True, "SyncContext")
    with pytest.raises(ConfigError, match="outside"):
        current()


async def test_a_step_name_cannot_be_used_twice(mq):
    channel = mq.channel("c")

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        await ctx.step("same", int)
        await ctx.step("same", int)

    handoff = await channel.send(0)
    await mq.drain()
    assert "used twice" in str(await failure(handoff))


async def test_a_step_whose_value_is_refused_is_not_repeated(mq):
    channel, calls = mq.channel("c"), []
    channel.consumer(backoff=0)(
        lambda state, ctx: ctx.step("s", lambda: calls.append(1) or object())
    )
    handoff = await channel.send(0)
    await mq.drain()
    assert "SerializationError" in str(await failure(handoff))
    assert calls == [1]


@pytest.mark.parametrize(
    ("error", "calls_made", "reason"), [(TimeoutError, 1, "step_unknown"), (NotDelivered, 2, None)]
)
async def test_a_step_that_must_not_repeat(mq, error, calls_made, reason):
    channel, calls = mq.channel("c"), []

    def charge():
        calls.append(1)
        if len(calls) == 1:
            raise error

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        try:
            await ctx.step("charge", charge, repeat=False)
        except Exception:
            if ctx.attempt == 1:
                raise  # and later ones try to carry on as if nothing were wrong

    handoff = await channel.send(0)
    await mq.drain()
    assert ((await handoff.status()).reason, len(calls)) == (reason, calls_made)


async def test_a_later_attempt_starts_from_the_last_checkpoint(mq):
    channel, starts = mq.channel("c", list[int]), []

    @channel.consumer(backoff=0)
    async def handle(done, ctx):
        starts.append(list(done))
        await ctx.checkpoint([*done, ctx.attempt], every="1h")
        if ctx.attempt == 2:
            await ctx.checkpoint([9])
        if ctx.attempt < 4:
            raise RuntimeError

    await channel.send([])
    await mq.drain()
    assert starts == [[], [1], [9], [9]]


async def test_staged_sends_survive_resuming_and_leave_only_on_completion(mq):
    channel, onward, got = mq.channel("c", int), mq.channel("next", str), []
    onward.consumer(lambda state: got.append(state))

    def failing_step():
        current().send_on_complete(onward, "in a step that failed")
        raise RuntimeError

    @channel.consumer(max_attempts=1)
    async def handle(stage, ctx):
        await ctx.step("s", lambda: current().send_on_complete(onward, "in a step"))
        if stage == 0:
            with pytest.raises(RuntimeError):
                await ctx.step("failing", failing_step)
            ctx.send_on_complete(onward, "before the checkpoint")
            await ctx.checkpoint(1)
        ctx.send_on_complete(onward, "after the checkpoint")
        assert stage == 1

    handoff = await channel.send(0)
    await mq.drain()
    assert (got, (await handoff.status()).execution) == ([], "dead")
    await mq.admin.replay(handoff.id)
    await mq.drain()
    assert sorted(got) == ["after the checkpoint", "before the checkpoint", "in a step"]


async def test_a_staged_state_is_encoded_when_it_is_staged(mq):
    channel, onward = mq.channel("c"), mq.channel("next")
    onward.consumer(lambda state: state)

    @channel.consumer
    async def handle(state, ctx):
        ctx.send_on_complete(onward, state, key="k")
        ctx.send_on_complete(onward, state, key="k")
        state.append("changed")
        with pytest.raises(KeyConflict):
            ctx.send_on_complete(onward, state, key="k")

    parent = await channel.send(["as staged"])
    await mq.drain()
    assert await result(onward.handoff("k")) == ["as staged"]
    assert (await mq.admin.show(onward.handoff("k").id))["parent"] == parent.id


async def test_a_staged_send_whose_key_is_taken_keeps_its_state_as_a_dead_letter(mq):
    channel, onward, got = mq.channel("c"), mq.channel("next"), []
    onward.consumer(lambda state: got.append(state))

    @channel.consumer
    async def handle(state, ctx):
        ctx.send_on_complete(onward, "second", key="taken")
        ctx.send_on_complete(onward, "first", key="same")
        ctx.send_on_complete(onward, "new", key="free")

    await onward.send("first", key="taken")
    await onward.send("first", key="same")
    handoff = await channel.send(0)
    await mq.drain()
    assert (await handoff.status()).execution == "completed"
    assert sorted(got) == ["first", "first", "new"]
    [letter] = await mq.admin.dead_letters()
    assert (letter.reason, letter.key) == ("key_conflict", "taken")
    assert (await mq.admin.show(letter.id, state=True))["state"] == "second"
    assert (await mq.admin.replay(letter.id)).outcome == "refused"


async def test_a_keyless_send_needs_a_step_and_is_not_doubled_by_its_rerun(mq):
    channel, onward, got = mq.channel("c"), mq.channel("next"), []
    onward.consumer(lambda state: got.append(state))

    async def notify(attempt):
        await onward.send("tick")
        await onward.send("tick")
        assert attempt == 2

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        with pytest.raises(ConfigError, match="repeated by a retry"):
            await onward.send("outside")
        await ctx.step("notify", notify, ctx.attempt)

    handoff = await channel.send(0)
    await mq.drain()
    assert ((await handoff.status()).execution, got) == ("completed", ["tick", "tick"])


async def test_cancelling_a_worker_hands_its_work_back_without_an_attempt(mq):
    channel, started = mq.channel("c"), asyncio.Event()

    @channel.consumer(max_attempts=1)
    async def handle(state):
        started.set()
        await asyncio.Future()

    handoff = await channel.send(0)
    worker = asyncio.create_task(mq.run())
    await started.wait()
    worker.cancel()
    await asyncio.wait([worker])
    assert worker.cancelled()
    assert await handoff.status() == Status(None, "delivered", "waiting", None, 0)
