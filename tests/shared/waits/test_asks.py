"""`ctx.ask` and `ctx.ask_all`."""

import asyncio
from collections import Counter

import pytest

from handoff_mq import HandoffFailed, Reject, SchemaError
from handoff_mq.records import records
from handoff_mq.waits import waking
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


async def children(mq, handoff):
    return (await mq.admin.chain(handoff.id))[1:]


async def test_results_come_in_order_from_def_and_async_def(mq):
    doubling, mailed = mq.channel("doubling", int, result=int), []
    doubling.consumer(lambda number, ctx: 2 * number + ctx.headers.get("extra", 0))
    mail = mq.sink("mail")(mailed.append)
    awaiting, blocking = mq.channel("awaiting"), mq.channel("blocking")

    @awaiting.consumer
    async def by_await(count, ctx):
        many = await ctx.ask_all("many", doubling, (n for n in range(count)))
        one = await ctx.ask("one", doubling, 50, headers={"extra": 1}, ttl="1h")
        return [many, one, await ctx.ask_all("none", doubling, []), await ctx.ask("mail", mail, 1)]

    @blocking.consumer
    def by_blocking(count, ctx):
        many = ctx.ask_all("many", doubling, range(count))
        one = ctx.ask("one", doubling, 50, headers={"extra": 1})
        return [many, one, ctx.ask_all("none", doubling, []), ctx.ask("mail", mail, 1)]

    async with mq.running():
        for channel in (awaiting, blocking):
            assert await result(await channel.send(30)) == [list(range(0, 60, 2)), 101, [], None]
    assert mailed == [1, 1]


async def test_a_join_wakes_its_parent_once(mq):
    parents, workers, calls, gate = (
        mq.channel("parents"),
        mq.channel("workers"),
        [],
        asyncio.Event(),
    )

    @workers.consumer(concurrency=7)
    async def work(number):
        await gate.wait()
        return number

    @parents.consumer
    async def join(count, ctx):
        calls.append(ctx.attempt)
        return sum(await ctx.ask_all("all", workers, range(count)))

    async with mq.running():
        await until_status(handoff := await parents.send(150), execution="suspended")
        [wait] = (await mq.admin.show(handoff.id))["waits"]
        assert (wait["channel"], wait["children"], wait["ended"]) == ("workers", 150, 0)
        gate.set()
        assert await result(handoff) == sum(range(150))
    assert calls == [1, 1]


async def test_the_first_failure_raises_and_the_others_carry_on(mq):
    parents, workers, gate = mq.channel("parents"), mq.channel("workers"), asyncio.Event()

    @workers.consumer
    async def work(number):
        if number == 7:
            await until_status(parents.handoff("k"), execution="suspended")
            raise Reject("unlucky")
        await gate.wait()

    @parents.consumer
    async def join(count, ctx):
        try:
            await ctx.ask_all("all", workers, range(count))
        except HandoffFailed as error:
            return [error.reason, error.detail]

    async def have_ended():
        statuses = Counter(child.status for child in await children(mq, handoff))
        return statuses == {"completed": 8, "dead": 1}

    async with mq.running():
        handoff = await parents.send(9, key="k")
        assert await result(handoff) == ["rejected", "handoff_mq.errors.Reject: unlucky"]
        gate.set()
        await until(have_ended)


async def test_failures_and_timeouts_can_take_their_places(mq):
    parents, workers = mq.channel("parents"), mq.channel("workers")

    @workers.consumer
    async def work(how, ctx):
        if how == "reject":
            raise Reject
        return await ctx.wait("never") if how == "hang" else how

    @parents.consumer
    async def join(state, ctx):
        hows = ["fine", "reject", "hang"]
        found = await ctx.ask_all("all", workers, hows, timeout="2s", return_exceptions=True)
        await ctx.sleep("so that it is read again", "300ms")
        return [type(one).__name__ for one in found]

    async with mq.running():
        handoff = await parents.send(0)
        assert await result(handoff) == [
            "str",
            "HandoffFailed",
            "TimeoutError",
        ]
    statuses = {child.status for child in await children(mq, handoff)}
    assert statuses == {"completed", "dead", "cancelled"}


async def test_a_timeout_cancels_a_child_that_holds_the_only_slot(mq):
    channel = mq.channel("c")

    @channel.consumer(concurrency=1)
    async def handle(role, ctx):
        if role == "child":
            await asyncio.Future()
        try:
            await ctx.ask("slow", channel, "child", timeout="1s")
        except TimeoutError as error:
            return str(error)

    async with mq.running():
        handoff = await channel.send("parent")
        assert await result(handoff) == "c did not answer 'slow' within 1s"
    assert [child.status for child in await children(mq, handoff)] == ["cancelled"]


@pytest.mark.parametrize("timeout", [None, "1500ms"])
async def test_replaying_the_child_and_then_the_parent(mq, timeout):
    parents, workers, runs = mq.channel("parents"), mq.channel("workers"), []
    parents.consumer(max_attempts=1)(lambda _, ctx: ctx.ask("help", workers, 0, timeout=timeout))

    @workers.consumer
    async def work(state):
        runs.append(state)
        if len(runs) == 1:
            raise Reject
        await asyncio.sleep(0.4)
        return "mended"

    async with mq.running():
        handoff = await parents.send(0)
        assert "rejected" in (await failure(handoff)).detail
        await asyncio.sleep(1.5 if timeout else 0)
        [child] = await children(mq, handoff)
        await mq.admin.replay(child.id)
        await mq.admin.replay(handoff.id, from_checkpoint="start")
        assert await result(handoff) == "mended"
    assert len(runs) == 2


async def test_a_failure_that_was_handled_stands_though_the_child_is_replayed(mq):
    parents, workers, runs = mq.channel("parents"), mq.channel("workers"), []

    @workers.consumer
    def work(state):
        runs.append(state)
        if len(runs) == 1:
            raise Reject
        return "automatic"

    @parents.consumer
    def handle(state, ctx):
        try:
            return ctx.ask("help", workers, 0)
        except HandoffFailed as error:
            return [error.reason, ctx.wait("manual")]

    handoff = await parents.send(0)
    await mq.drain()
    await mq.admin.replay((await children(mq, handoff))[0].id)
    await mq.drain()
    await handoff.signal("manual", "by hand")
    await mq.drain()
    assert await result(handoff) == ["rejected", "by hand"]
    assert len(runs) == 2


async def test_a_child_that_expires_or_is_cancelled_fails_its_parent(mq):
    parents, nobody = mq.channel("parents"), mq.channel("nobody")

    @parents.consumer
    async def handle(ttl, ctx):
        [error] = await ctx.ask_all("help", nobody, [0], ttl=ttl, return_exceptions=True)
        return error.reason

    async with mq.running():
        expiring, cancelled = await parents.send("1s"), await parents.send(None)
        await until_status(cancelled, execution="suspended")
        await mq.admin.cancel((await children(mq, cancelled))[0].id)
        assert [await result(expiring), await result(cancelled)] == ["expired", "cancelled"]


async def test_a_result_is_kept_while_its_parent_lives(mq):
    parents, workers = mq.channel("parents"), mq.channel("workers")
    workers.consumer(lambda state: "kept")
    parents.consumer(lambda _, ctx: [ctx.ask("help", workers, 0), ctx.wait("approval")])
    handoff = await parents.send(0)
    await mq.drain()
    await asyncio.sleep(0.01)
    assert await mq.admin.prune(older_than=0) == 0
    await handoff.signal("approval", True)
    await mq.drain()
    assert await result(handoff) == ["kept", True]
    await asyncio.sleep(0.01)
    assert await mq.admin.prune(older_than=0) == 2
    left = (await inside.repository(mq).survey()).heads
    assert [queue.name for queue in left if not queue.is_transient] == []


async def test_one_bad_state_sends_no_child(mq):
    parents, workers = mq.channel("parents"), mq.channel("workers", int)

    @parents.consumer
    async def handle(state, ctx):
        with pytest.raises(SchemaError):
            await ctx.ask_all("all", workers, [1, "two"])

    handoff = await parents.send(0)
    await mq.drain()
    await result(handoff)
    assert await children(mq, handoff) == []


async def test_other_states_get_the_recorded_children_only_if_the_change_is_accepted(mq):
    parents, workers, calls = mq.channel("parents"), mq.channel("workers"), []
    workers.consumer(lambda number, ctx: ctx.wait("go") or number)
    parents.consumer(lambda _, ctx: ctx.ask_all("all", workers, calls.append(len(calls)) or calls))
    handoff = await parents.send(0)
    await mq.drain()
    [child] = await children(mq, handoff)
    await mq.admin.signal(child.id, "go", "null")
    await mq.drain()
    dead = await failure(handoff)
    assert dead.reason == "step_mismatch" and "the ask 'all'" in dead.detail
    await mq.admin.replay(handoff.id, accept_changes=True)
    await mq.drain()
    assert (await result(handoff), len(await children(mq, handoff))) == ([0], 1)


async def test_a_child_that_leaves_no_nudge_is_found_all_the_same(mq, monkeypatch):
    parents, workers = mq.channel("parents"), mq.channel("workers")
    parents.consumer(lambda _, ctx: ctx.ask("help", workers, 0))
    workers.consumer(lambda _, ctx: ctx.sleep("work", "600ms") or "found")
    real = records.nudges
    monkeypatch.setattr(records, "nudges", lambda a, b: () if b.envelope.is_asked else real(a, b))
    monkeypatch.setattr(waking, "FIRST_CHECK_MS", 200)
    async with mq.running():
        assert await result(await parents.send(0)) == "found"
