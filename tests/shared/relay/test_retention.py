import asyncio
import random

import pytest

from handoff_mq import Reject, current
from tests.support import inside, servers
from tests.support.waiting import result, until, until_status


async def test_pruning_takes_only_what_is_finished_and_takes_it_whole(mq):
    channel, idle = mq.channel("c"), mq.channel("nobody")
    large = random.Random(0).randbytes(100_000)

    @channel.consumer(backoff="1h")
    async def handle(state, ctx):
        await ctx.step("s", int)
        if ctx.key != "completed":
            raise (RuntimeError if ctx.key == "retrying" else Reject)

    @idle.publisher(key=lambda key: key)
    async def publish(key):
        await current().step("s", int)
        return 1 / 0 if key == "abandoned" else large

    handoffs = {
        key: await channel.send(large, key=key)
        for key in ("completed", "discarded", "dead", "retrying")
    }
    handoffs["delayed"] = await channel.send(large, delay="1h")
    handoffs["expired"] = await channel.send(large, ttl=0)
    await publish("published")
    with pytest.raises(ZeroDivisionError):
        await publish("abandoned")
    await mq.drain()
    await mq.admin.discard(handoffs["discarded"].id)
    names = await inside.part_names(mq, handoffs["completed"])
    handoffs |= {key: idle.handoff(key) for key in ("published", "abandoned")}

    assert await mq.admin.prune() == 0
    assert await mq.admin.prune(older_than=0) == 3
    gone = {key for key, handoff in handoffs.items() if not any(await inside.records(mq, handoff))}
    assert gone == {"completed", "discarded", "abandoned"}
    for key, handoff in handoffs.items():
        parts = [await inside.part(mq, handoff, name) for name in names]
        assert parts.count(None) == (len(names) if key in gone else 0)
    assert await inside.part(mq, handoffs["abandoned"], "publisher-journal:1") is None
    assert await inside.part(mq, handoffs["completed"], "consumer-journal:1") is None


async def test_pruning_leaves_the_store_empty(mq, store_url, namespace):
    parents, children = mq.channel("parents"), mq.channel("children")
    large, is_pruned, stragglers = random.Random(0).randbytes(100_000), asyncio.Event(), []

    async def send_late():
        await is_pruned.wait()
        await children.send("late", key="late")

    @parents.consumer
    async def parent(state, ctx):
        await ctx.step("s", bytes, 3)
        await ctx.checkpoint(state + b"more")
        ctx.send_on_complete(children, state)
        stragglers.append(asyncio.create_task(send_late()))
        return state

    children.consumer(lambda state: None)
    await parents.send(large)
    await mq.drain()
    assert servers.contents(store_url, namespace)
    assert await mq.admin.prune(older_than=0) == 2
    assert servers.contents(store_url, namespace) == []

    is_pruned.set()  # this child's parent is gone before the link between them is written
    await asyncio.gather(*stragglers)
    await mq.drain()
    assert await mq.admin.prune(older_than=0) == 1
    assert servers.contents(store_url, namespace) == []


async def test_a_running_publisher_is_not_abandoned(mq):
    channel = mq.channel("c")

    @channel.publisher(key=lambda: "k")
    async def publish():
        return await mq.admin.prune(older_than=0)

    assert await publish() == 0


async def test_a_relay_prunes_by_itself_and_the_key_is_then_forgotten(make_mq):
    mq, calls = make_mq(), []
    channel = mq.channel("c")
    channel.consumer(lambda state: calls.append(state))
    handoff = await channel.send("first", key="k")
    await mq.drain()
    async with make_mq(retention="1ms").running():
        await until_status(handoff, delivery=None, execution=None)
    async with mq.running():
        await result(await channel.send("second", key="k"))
    await until(lambda: calls == ["first", "second"])


async def test_a_child_is_remembered_while_its_parent_may_run_again(mq):
    channel, sent = mq.channel("parent"), []
    mail = mq.sink("mail")(lambda text: sent.append(text))

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        await mail.send("receipt", key=ctx.key)
        assert ctx.attempt > 1

    handoff = await channel.send(0)
    await mq.drain()
    assert await mq.admin.prune(older_than=0) == 0
    await mq.admin.replay(handoff.id)
    await mq.drain()
    assert (sent, await mq.admin.prune(older_than=0)) == (["receipt"], 2)


async def test_a_relay_with_a_shorter_retention_keeps_to_the_senders(make_mq):
    mq, relay = make_mq(retention="30d"), make_mq(retention="1ms")
    await mq.sink("mail")(lambda text: None).send("hi")
    await mq.drain()
    assert [await relay.admin.prune(), await relay.admin.prune(older_than=0)] == [0, 1]
