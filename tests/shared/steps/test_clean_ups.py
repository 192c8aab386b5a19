"""A cancel reaches the handler as `CancelledError`, and its `finally` and `except` steps run."""

import asyncio
from contextlib import suppress

import pytest

from handoff_mq.worker import winding_up
from tests.support.two_ways import Gate, both_ways, consume, ending, replayed, start, written_as
from tests.support.waiting import failure, until


def rental(did, release=None):
    async def rent(card, ctx):
        await ctx.step(f"hold {card}", did.append, f"hold {card}")
        try:
            await ctx.wait(f"return {card}")
            await ctx.step(f"charge {card}", did.append, f"charge {card}")
        finally:
            await ctx.step(f"release {card}", release or did.append, f"release {card}")

    return rent


async def cancelled(mq, handoff):
    assert await handoff.cancel("the customer left")
    await mq.drain()
    return await ending(handoff)


@both_ways
@pytest.mark.parametrize("was", ["suspended", "woken"])
async def test_a_handler_that_no_worker_has_is_called_to_clean_up(mq, way, was):
    handoff = await start(mq, way, rental(did := []))
    if was == "woken":
        await handoff.signal("return 0")
    assert did == ["hold 0"]
    assert (await cancelled(mq, handoff), did) == ("cancelled", ["hold 0", "release 0"])
    assert (await failure(handoff)).detail == "the customer left"
    assert await mq.admin.dead_letters() == []


@both_ways
async def test_a_running_handler_cleans_up_and_starts_nothing_else(mq, way):
    did, gate = [], Gate()
    (onward := mq.channel("onward")).consumer(did.append)

    async def handle(_, ctx):
        ctx.send_on_complete(onward, "staged")
        try:
            await ctx.step("work", gate.wait)
            await ctx.step("more", did.append, "more", repeat=False)
        except asyncio.CancelledError:
            await ctx.step("except", did.append, "except", repeat=False)
            raise
        finally:
            await ctx.step("finally", did.append, "finally")

    channel = consume(mq, way, handle)
    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: gate.is_reached)
        assert await handoff.cancel()
        if way == "def":  # a thread cannot be interrupted
            gate.open()
        assert (await failure(handoff)).reason == "cancelled"
    await mq.drain()
    assert did == ["except", "finally"]


async def test_a_handler_whose_worker_crashed_is_called_to_clean_up(app, mq):
    app.write("""
        def work(way):
            note([way, "work"])
            wait_for_file("never")

        @mq.channel("def").consumer
        def blocking(way, ctx):
            ctx.step("hold", note, [way, "hold"])
            try:
                ctx.step("work", work, way)
            finally:
                ctx.step("release", note, [way, "release"])

        @mq.channel("async").consumer
        async def awaiting(way, ctx):
            await ctx.step("hold", note, [way, "hold"])
            try:
                await ctx.step("work", work, way)
            finally:
                await ctx.step("release", note, [way, "release"])
    """)
    worker = await app.worker()
    handoffs = {way: await mq.channel(way).send(way) for way in ("def", "async")}
    await until(lambda: len(app.notes()) == 4)
    worker.kill()
    assert all(await asyncio.gather(*(handoff.cancel() for handoff in handoffs.values())))
    await app.worker()
    for way, handoff in handoffs.items():
        assert (await failure(handoff)).reason == "cancelled"
        assert [what for who, what in app.notes() if who == way] == ["hold", "work", "release"]


@both_ways
async def test_a_handler_that_was_stopped_with_its_worker_is_called_to_clean_up(mq, way):
    did, gate = [], Gate()

    async def handle(_, ctx):
        await ctx.step("hold", did.append, "hold")
        try:
            await ctx.step("work", gate.wait)
        finally:
            await ctx.step("release", did.append, "release")

    handoff = await consume(mq, way, handle).send(0)
    async with mq.running(grace=0):
        await until(lambda: gate.is_reached)
    gate.open()
    assert did == ["hold"]
    assert (await cancelled(mq, handoff), did) == ("cancelled", ["hold", "release"])


@pytest.mark.parametrize("under", ["gather", "a task group"])
@pytest.mark.parametrize("was", ["suspended", "running"])
async def test_each_branch_cleans_up(mq, under, was):
    did, gate = [], Gate()
    rent = rental(did)

    async def handle(_, ctx):
        branches = [rent(card, ctx) for card in "ab"]
        if was == "running":
            branches.append(ctx.step("work", gate.wait))
        try:
            if under == "gather":
                await asyncio.gather(*branches)
            else:
                async with asyncio.TaskGroup() as group:
                    [group.create_task(branch) for branch in branches]
        finally:
            await ctx.step("close", did.append, "close")

    async def is_ready():
        return len(await handoff.waits()) == 2 and (await handoff.status()).execution == was

    handoff = await consume(mq, "async def", handle).send(0)
    async with mq.running():
        await until(is_ready)
        assert await handoff.cancel()
        assert (await failure(handoff)).reason == "cancelled"
    assert sorted(did) == ["close", "hold a", "hold b", "release a", "release b"]
    assert under == "gather" or did[-1] == "close"


@both_ways
async def test_a_clean_up_that_fails_is_a_dead_letter_whose_replay_finishes_it(mq, way):
    did, outages = [], [ConnectionError("the bank is down")]

    def release(what):
        if outages:
            raise outages[0]
        did.append(what)

    handoff = await start(mq, way, rental(did, release))
    assert await cancelled(mq, handoff) == "handler_failed"
    detail = (await failure(handoff)).detail
    assert "its clean-up failed" in detail and "the bank is down" in detail
    outages.clear()
    await replayed(mq, handoff)
    assert (await ending(handoff), did) == ("cancelled", ["hold 0", "release 0"])


@both_ways
async def test_a_clean_up_that_never_ends_is_cut_off_as_a_dead_letter(mq, way, monkeypatch):
    monkeypatch.setattr(winding_up, "CLEAN_UP_SECONDS", 0.3)
    gate = Gate()

    async def release(_):
        await gate.wait()

    handoff = await start(mq, way, rental([], release))
    await handoff.cancel()
    async with mq.running():
        dead = await failure(handoff)
        gate.open()
    assert dead.reason == "handler_failed" and "the step 'release 0' took more" in dead.detail


@both_ways
@pytest.mark.parametrize("then", ["returns", "a step", "an ask", "a wait"])
async def test_a_handler_that_swallows_the_cancel_starts_nothing_more(mq, way, then):
    did = []
    (helper := mq.channel("helper")).consumer(did.append)

    async def handle(_, ctx):
        with suppress(asyncio.CancelledError):
            await ctx.wait("go")
        ctx.send_on_complete(helper, "staged")
        if then == "a step":
            await ctx.step("more", did.append, "more")
        elif then != "returns":
            await (ctx.ask("more", helper, "asked") if then == "an ask" else ctx.wait("more"))

    assert (await cancelled(mq, await start(mq, way, handle)), did) == ("cancelled", [])


@both_ways
async def test_a_clean_up_cannot_wait(mq, way):
    did = []
    (helper := mq.channel("helper")).consumer(did.append)

    async def handle(_, ctx):
        try:
            await ctx.wait("go")
        finally:
            await ctx.step("release", did.append, "release")
            await ctx.ask("tell", helper, "asked")

    assert (await cancelled(mq, await start(mq, way, handle)), did) == ("cancelled", ["release"])


@both_ways
async def test_a_payment_of_unknown_outcome_reaches_an_operator_despite_a_cancel(mq, way):
    gate = Gate()

    async def pay():
        await gate.wait()
        raise TimeoutError

    async def handle(_, ctx):
        await ctx.step("pay", pay, repeat=False)

    handoff = await consume(mq, way, handle).send(0)
    async with mq.running():
        await until(lambda: gate.is_reached)
        assert await handoff.cancel()
        gate.open()
        dead = await failure(handoff)
    assert dead.reason == "step_unknown" and "'pay'" in dead.detail and "cancelled" in dead.detail


@both_ways
async def test_a_handoff_that_is_replaced_cleans_up_before_the_next_starts(mq, way):
    did = []
    channel = mq.channel("c", order_by=lambda _: "one key", when_busy="replace")
    channel.consumer(written_as(way, rental(did)))
    old = await channel.send("old")
    await mq.drain()
    await channel.send("new")
    await mq.drain()
    assert (await ending(old), did) == ("cancelled", ["hold old", "release old", "hold new"])


@both_ways
async def test_the_children_of_a_cancelled_parent_clean_up_too(mq, way):
    did = []
    kids = consume(mq, way, rental(did), "kids")

    async def parent(_, ctx):
        try:
            await ctx.ask_all("both", kids, ["a", "b"])
        finally:
            await ctx.step("close", did.append, "close")

    assert await cancelled(mq, handoff := await start(mq, way, parent)) == "cancelled"
    assert sorted(did) == ["close", "hold a", "hold b", "release a", "release b"]
    assert [one.status for one in await mq.admin.chain(handoff.id)] == ["cancelled"] * 3


@both_ways
async def test_an_erase_stops_a_running_handler_with_no_clean_up(mq, way):
    did, gate = [], Gate()

    async def handle(_, ctx):
        try:
            await ctx.step("work", gate.wait)
        finally:
            await ctx.step("release", did.append, "release")

    handoff = await consume(mq, way, handle).send(0, subject="Ada")
    async with mq.running():
        await until(lambda: gate.is_reached)
        await mq.admin.erase("Ada")
        gate.open()
        assert (await failure(handoff)).reason == "cancelled"
    assert did == []
