"""`handoff.cancel`, wherever the handoff is."""

import asyncio
import threading

import pytest

from handoff_mq import HandoffFailed, Reject
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


async def statuses(mq, handoff):
    return [one.status for one in await mq.admin.chain(handoff.id)]


async def test_it_never_starts_wherever_it_was(mq):
    channel, ran = mq.channel("c"), []
    sink = mq.sink("s")(ran.append)
    channel.consumer(ran.append)
    accepted = await channel.send("accepted")
    await inside.deliver(mq, await inside.envelope(mq, accepted))
    unsent = [channel.handoff("unsent"), sink.handoff("unsent")]
    handoffs = [accepted, await channel.send("pending"), await sink.send("mail"), *unsent]
    for handoff in handoffs:
        assert await handoff.cancel("changed my mind", early=handoff in unsent) is True
        assert await handoff.cancel() is False
    await channel.send("late", key="unsent")
    await sink.send("late", key="unsent")
    await inside.deliver(mq, await inside.envelope(mq, handoffs[1]))
    await mq.drain()
    assert ran == []
    for handoff in handoffs:
        error = await failure(handoff)
        assert (error.reason, error.detail) == ("cancelled", "changed my mind")
        assert await handoff.signal("go") is False
        assert (await mq.admin.replay(handoff.id)).outcome == "skipped"
    assert [(await handoff.status()).execution for handoff in handoffs[:2]] == ["cancelled"] * 2
    assert await mq.admin.dead_letters() == []
    await asyncio.sleep(0.01)
    assert await mq.admin.prune(older_than=0) == 5


async def test_a_key_that_was_cancelled_stops_a_staged_send_and_a_publisher(mq):
    first, second = mq.channel("first"), mq.channel("second")
    first.consumer(lambda state, ctx: ctx.send_on_complete(second, 1, key="k"))
    assert await asyncio.to_thread(second.handoff("k").cancel_sync, early=True)
    handoff = await first.send(0)
    await mq.drain()
    await result(handoff)
    assert await mq.admin.dead_letters() == []

    @second.publisher(key=lambda: "k")
    async def publish():
        raise AssertionError

    with pytest.raises(HandoffFailed, match="cancelled"):
        await publish()


async def test_what_has_ended_stays_as_it_is(mq):
    channel = mq.channel("c")

    @channel.consumer
    def handle(how):
        if how == "dead":
            raise Reject

    handoffs = [await channel.send(how) for how in ("completed", "dead")]
    await mq.drain()
    assert [await handoff.cancel() for handoff in handoffs] == [False, False]
    assert [(await handoff.status()).execution for handoff in handoffs] == ["completed", "dead"]


async def test_a_running_handler_is_interrupted_and_sends_nothing(make_mq):
    mq, seen = make_mq(lease="10m"), []
    channel, onward = mq.channel("c"), mq.channel("onward")

    @channel.consumer
    async def handle(state, ctx):
        ctx.send_on_complete(onward, state)
        try:
            seen.append("began")
            await ctx.step("long", asyncio.sleep, 600)
        except asyncio.CancelledError:
            seen.append("interrupted")
        return "swallowed"

    async with mq.running():
        handoff = await channel.send(0, key="k")
        await until(lambda: seen)
        assert await make_mq().channel("c").handoff("k").cancel("enough")
        assert (await failure(handoff)).detail == "enough"
    assert seen == ["began", "interrupted"]
    assert await statuses(mq, handoff) == ["cancelled"]


@pytest.mark.parametrize("lease", ["1s", "10m"])
async def test_a_step_that_must_not_repeat_finishes_first(make_mq, lease):
    mq, seen, gate = make_mq(lease=lease), [], asyncio.Event()
    channel = mq.channel("c")

    async def charge(ctx):
        seen.append("charging")
        await gate.wait()
        await ctx.step("receipt", seen.append, "charged", repeat=False)

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("charge", charge, ctx, repeat=False)
        seen.append("went on")

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: seen)
        assert await handoff.cancel()
        await until(lambda: any(lease.record.cancel for lease in mq._engine.leases._leases))
        await asyncio.sleep(1.2 if lease == "1s" else 0)  # it goes on renewing its lease
        assert (await mq.admin.show(handoff.id))["execution"]["cancelling"]
        gate.set()
        assert (await failure(handoff)).reason == "cancelled"
    assert seen == ["charging", "charged"]
    steps = (await mq.admin.show(handoff.id))["execution"]["steps"]
    assert [(step["name"], step["recorded"]) for step in steps] == [
        ("receipt", True),
        ("charge", True),
    ]


@pytest.mark.parametrize("then", ["return", "raise", "step", "wait", "checkpoint"])
async def test_a_cancel_that_the_handler_has_not_heard_of_still_wins(mq, then):
    channel, charged, has_ended = mq.channel("c"), [], threading.Event()

    @channel.consumer
    def handle(state, ctx):
        try:
            assert channel.handoff("k").cancel_sync()
            if then == "raise":
                raise Reject
            if then == "checkpoint":
                ctx.checkpoint(1)
            if then == "wait":
                ctx.wait("go")
            if then != "return":
                ctx.step("charge", charged.append, 1, repeat=False)
        finally:
            has_ended.set()

    async with mq.running():
        assert (await failure(await channel.send(0, key="k"))).reason == "cancelled"
        await until(has_ended.is_set)
    assert charged == []


@pytest.mark.parametrize("within", ["the handler", "a step", "a step that must finish"])
@pytest.mark.parametrize("then", ["ask", "ask_all", "charge"])
async def test_the_write_that_meets_a_cancel_starts_nothing(mq, then, within):
    channel, favours, charged, ended = mq.channel("c"), mq.channel("favours"), [], []
    favours.consumer(lambda state: state)

    def work(ctx):
        assert channel.handoff("k").cancel_sync()
        if then == "charge":
            ctx.step("charge", charged.append, 1, repeat=False)
        else:
            getattr(ctx, then)("favour", favours, [1])

    @channel.consumer
    def handle(state, ctx):
        try:
            if within == "the handler":
                work(ctx)
            else:
                ctx.step("outer", lambda: work(ctx), repeat=within == "a step")
        except BaseException as error:
            ended.append(type(error))
            raise

    async with mq.running():
        handoff = await channel.send(0, key="k")
        assert (await failure(handoff)).reason == "cancelled"
        await until(lambda: ended)
    children = (await mq.admin.chain(handoff.id))[1:]
    assert len(children + charged) == (within == "a step that must finish")
    assert ended == [asyncio.CancelledError]


async def test_a_sinks_call_cannot_be_taken_back(mq):
    began, gate = asyncio.Event(), asyncio.Event()

    @mq.sink("s")
    async def sink(value):
        began.set()
        await gate.wait()

    async with mq.running():
        handoff = await sink.send(0)
        await until(began.is_set)
        assert await handoff.cancel() is False
        gate.set()
        await result(handoff)


@pytest.mark.parametrize("chain", [False, True])
async def test_asked_children_follow_and_a_chain_takes_the_rest(mq, chain):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(name, ctx):
        if len(name) < 3:
            await channel.send(f"{name}s", key=f"{name}s")
            await ctx.ask("help", channel, f"{name}a")
        await ctx.wait("never")

    root = await channel.send("r")
    await mq.drain()
    assert await statuses(mq, root) == ["suspended"] * 7
    assert await root.cancel(chain=chain)
    assert (await statuses(mq, root)).count("cancelled") == (7 if chain else 3)


async def test_a_chain_is_cancelled_though_its_root_has_ended(mq):
    channel, ran = mq.channel("c"), []

    @channel.consumer
    def handle(hop, ctx):
        ran.append(hop)
        ctx.send_on_complete(channel, hop + 1, delay="1h" if hop == 2 else None)

    root = await channel.send(0)
    await mq.drain()
    assert await root.cancel(chain=True) is False
    assert await statuses(mq, root) == ["completed"] * 3 + ["cancelled"]


async def test_a_descendant_that_is_sent_after_the_cancel_never_starts(mq):
    root, leaves, ran = mq.channel("root"), mq.channel("leaves"), []
    leaves.consumer(ran.append)
    sink, sent = mq.sink("s")(ran.append), []

    @root.consumer
    def handle(state, ctx):
        root.handoff("k").cancel_sync(chain=True)
        sent.extend(to.send_sync("late", key="k") for to in (leaves, sink))

    async with mq.running():
        handoff = await root.send(0, key="k")
        await until(lambda: len(sent) == 2)
        assert [(await failure(one)).reason for one in (handoff, *sent)] == ["cancelled"] * 3
    assert ran == []
    assert (await until_status(sent[0], execution="cancelled")).attempts == 0


async def test_a_cancel_that_comes_between_the_claim_and_the_handler_counts_no_attempt(mq):
    channel, ran = mq.channel("c"), []

    @mq.resource
    async def slow():
        await channel.handoff("k").cancel()
        await asyncio.sleep(60)
        yield

    @channel.consumer
    async def handle(state, slow):
        ran.append(state)

    async with mq.running():
        handoff = await channel.send(0, key="k")
        assert (await until_status(handoff, execution="cancelled")).attempts == 0
    assert ran == []
