"""Handlers that wait for each other through their order keys end as one dead letter."""

import asyncio
from contextlib import suppress

import pytest

from handoff_mq.testing import Sandbox
from tests.support.waiting import failure, result, until


def accounts(mq, name="accounts"):
    return mq.channel(name, order_by=lambda op: op["account"])


async def endings(sent):
    return [(await one.status()).reason or (await one.status()).execution for one in sent]


@pytest.mark.parametrize("ring", ["ab", "abcd"])
async def test_a_cycle_is_one_dead_letter_that_names_it_and_finishes_on_replay(mq, ring):
    channel, done = accounts(mq), []

    @channel.consumer
    async def operate(op, ctx):
        await ctx.step("book", lambda: done.append(ctx.id), undo=lambda _: done.remove(ctx.id))
        if "to" in op:
            return await ctx.ask("credit", channel, {"account": op["to"]})
        return op["account"]

    pairs = list(zip(ring, ring[1:] + ring[0], strict=True))
    sent = [await channel.send({"account": a, "to": b}) for a, b in pairs]
    await mq.drain()
    ended = await endings(sent)
    assert sorted(ended) == ["completed"] * (len(ring) - 1) + ["deadlock"]
    victim = sent[ended.index("deadlock")]
    detail = (await failure(victim)).detail
    assert all(one.id in detail for one in sent) and "is in line behind" in detail

    await mq.admin.replay(victim.id)
    await mq.drain()
    assert [await result(one) for one in sent] == [to for _, to in pairs]
    assert len(done) == len(set(done)) == 2 * len(ring)


async def test_a_cycle_is_found_across_channels_and_through_an_unordered_handoff(mq):
    left, right, middle = accounts(mq, "left"), accounts(mq, "right"), mq.channel("middle")
    plain = {"account": "a"}
    left.consumer(lambda op, ctx: "asks" in op and ctx.ask("on", middle, None))
    middle.consumer(lambda _, ctx: ctx.ask_all("on", right, [{"account": "free"}, plain]))
    right.consumer(lambda op, ctx: "asks" in op and ctx.ask("on", left, plain))
    sent = [await channel.send(plain | {"asks": True}) for channel in (left, right)]
    await mq.drain()
    assert sorted(await endings(sent)) == ["completed", "deadlock"]


async def test_a_long_wait_behind_another_key_is_no_cycle(mq):
    channel = accounts(mq)

    @channel.consumer
    async def operate(op, ctx):
        if "to" in op:
            await ctx.ask("credit", channel, {"account": op["to"]})
        elif "approval" in op:
            await ctx.wait("approval")

    ops = {"account": "c", "approval": 1}, {"account": "b", "to": "c"}, {"account": "a", "to": "b"}
    sent = [await channel.send(op) for op in ops]
    await mq.drain()
    assert await endings(sent) == ["suspended"] * 3
    await sent[0].signal("approval")
    await mq.drain()
    assert await endings(sent) == ["completed"] * 3


async def test_a_cycle_that_a_timeout_will_end_is_left_to_it(mq, store_url):
    channel = accounts(mq)

    @channel.consumer
    async def operate(op, ctx):
        try:
            if "to" in op:
                await ctx.ask("credit", channel, {"account": op["to"]}, timeout=op["timeout"])
        except TimeoutError:
            return "gave up"
        return "done"

    with Sandbox(mq, store=store_url) as sandbox:
        first = await channel.send({"account": "a", "to": "b", "timeout": "1h"})
        second = await channel.send({"account": "b", "to": "a", "timeout": None})
        await sandbox.drain(through_waits=True)
        assert [await result(first), await result(second)] == ["gave up", "done"]


async def test_a_race_that_another_ask_can_win_is_no_cycle(mq):
    channel, people = accounts(mq), mq.channel("people")
    people.consumer(lambda _, ctx: ctx.wait("answer"))

    @channel.consumer
    async def operate(op, ctx):
        if "to" in op:
            asks = [asyncio.ensure_future(ctx.ask("credit", channel, {"account": op["to"]}))]
            if op["account"] == "a":
                asks.append(asyncio.ensure_future(ctx.ask("person", people, None)))
            await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
            for ask in asks:
                ask.cancel()

    sent = [await channel.send({"account": a, "to": b}) for a, b in ("ab", "ba")]
    await mq.drain()
    assert await endings(sent) == ["suspended"] * 2
    [asked] = await mq.admin.handoffs(channel="people")
    await people.handoff(asked.key).signal("answer")
    await mq.drain()
    assert await endings(sent) == ["completed"] * 2


@pytest.mark.parametrize("how", ["result", "result_sync", "ask under a lock"])
async def test_a_cycle_of_handlers_that_wait_in_memory_is_broken_too(mq, how):
    channel = accounts(mq)

    def blocking(op, ctx):
        if "to" in op:
            return channel.send_sync({"account": op["to"]}, key=op["to"]).result_sync()
        return op["account"]

    async def awaiting(op, ctx):
        if "to" not in op:
            return op["account"]
        if how == "result":
            return await (await channel.send({"account": op["to"]}, key=op["to"])).result()
        async with (lock := asyncio.Lock()):
            blocked = asyncio.ensure_future(lock.acquire())
            credited = await ctx.ask("credit", channel, {"account": op["to"]})
            blocked.cancel()
        return credited

    channel.consumer(blocking if how == "result_sync" else awaiting)
    sent = [await channel.send({"account": a, "to": b}) for a, b in ("ab", "ba")]
    async with mq.running():
        await until(mq.admin.dead_letters)
        [letter] = await mq.admin.dead_letters()
        assert letter.reason == "deadlock"
        await result(next(one for one in sent if one.id != letter.id))
        await mq.admin.replay(letter.id)
        assert [await result(one) for one in sent] == ["b", "a"]


@pytest.mark.parametrize("how", ["argument", "asyncio"])
async def test_a_cycle_in_memory_is_left_to_its_timeout(mq, how):
    channel = accounts(mq)

    @channel.consumer
    async def operate(op, ctx):
        if "to" in op:
            child = await channel.send({"account": op["to"]}, key=op["to"])
            with suppress(TimeoutError):
                async with asyncio.timeout(2 if how == "asyncio" else None):
                    await child.result(2 if how == "argument" else None)

    sent = [await channel.send({"account": a, "to": b}) for a, b in ("ab", "ba")]
    async with mq.running():
        assert [await result(one) for one in sent] == [None, None]
