"""Tenants take turns in a channel, and `per_tenant` caps each."""

import asyncio
from collections import Counter

import pytest

from handoff_mq import ConfigError
from handoff_mq.ordering.rules import tenants as turns
from handoff_mq.testing import Sandbox
from handoff_mq.worker.dealer import Dealer
from tests.support import inside
from tests.support.waiting import failure, result, until


async def flood(channel, tenant, count):
    return await asyncio.gather(*(channel.send((tenant, n), tenant=tenant) for n in range(count)))


async def lined_up(mq, name="c"):
    """So that what has arrived by the first turn does not depend on timing."""
    await mq.admin.pause(name)
    await mq.drain()
    await mq.admin.resume(name)


async def test_a_quiet_tenant_does_not_wait_behind_a_noisy_one(mq):
    channel, done = mq.channel("c"), []
    channel.consumer(concurrency=1)(done.append)
    await flood(channel, "noisy", 300), await flood(channel, "quiet", 3)
    await lined_up(mq)
    await mq.drain()
    assert Counter(tenant for tenant, _ in done[:8])["quiet"] == 3
    assert sorted(done) == [("noisy", n) for n in range(300)] + [("quiet", n) for n in range(3)]
    assert await inside.leftovers(mq) == []


async def test_many_tenants_and_work_with_none_all_get_turns(mq):
    channel, done = mq.channel("c"), []
    channel.consumer(concurrency=3)(done.append)
    for tenant in (None, "a", "b", "c", 4):
        await flood(channel, tenant, 60)
    await lined_up(mq)
    await mq.drain()
    early = Counter(tenant for tenant, _ in done[:80])
    assert len(done) == 300
    assert early.pop(None) >= 15
    assert len(early) == 4
    assert max(early.values()) - min(early.values()) <= 4


@pytest.mark.parametrize(("tenants", "slots"), [(4, 3), (5, 4), (3, 5)])
async def test_slots_that_come_free_together_favour_no_tenant(mq, monkeypatch, tenants, slots):
    channel, done, call = mq.channel("c"), [], Dealer._call

    async def call_when_all_are_free(dealer, rotation, places):
        await until(lambda: dealer._admission.places("c") == slots)
        await asyncio.sleep(turns.LONGEST_LEAD_MS / 1000)
        await call(dealer, rotation, slots)

    channel.consumer(concurrency=slots)(done.append)
    for tenant in range(tenants):
        await flood(channel, tenant, 30)
    await lined_up(mq)
    monkeypatch.setattr(Dealer, "_call", call_when_all_are_free)
    await mq.drain()
    early = Counter(tenant for tenant, _ in done[:60])
    assert len(early) == tenants and max(early.values()) - min(early.values()) <= 2


async def test_per_tenant_holds_across_workers_and_through_retries(make_mq):
    workers, running, most = [make_mq(), make_mq()], Counter(), Counter()

    async def handle(state, ctx):
        running[ctx.tenant] += 1
        most[ctx.tenant] = max(most[ctx.tenant], running[ctx.tenant])
        await asyncio.sleep(0.03)
        running[ctx.tenant] -= 1
        if state[1] % 5 == 0 and ctx.attempt == 1:
            raise ConnectionError

    channels = [one.channel("c") for one in workers]
    for channel in channels:
        channel.consumer(per_tenant=2, backoff=0)(handle)
    sent = [one for tenant in ("a", "b", None) for one in await flood(channels[0], tenant, 25)]
    async with workers[0].running(), workers[1].running():
        await asyncio.gather(*map(result, sent))
    assert (most["a"], most["b"]) == (2, 2)
    assert most[None] > 2
    await workers[0].drain()
    assert await inside.leftovers(workers[0]) == []


async def test_a_tenant_is_inherited_and_a_suspended_parent_gives_up_its_place(mq):
    channel, seen = mq.channel("c"), {}

    @channel.consumer(per_tenant=1)
    def handle(state, ctx):
        seen[state] = ctx.tenant
        if state == "root":
            ctx.ask("child", channel, "asked")
            ctx.ask("other", channel, "asked for another", tenant="other")
            channel.send_sync("sent", key="sent")
            ctx.send_on_complete(channel, "staged", new_chain=True)

    handoff = await channel.send("root", tenant=7)
    await mq.drain()
    assert seen == dict.fromkeys(("root", "asked", "sent", "staged"), "7") | {
        "asked for another": "other"
    }
    assert (await mq.admin.show(handoff.id))["tenant"] == "7"


async def test_one_that_waits_for_its_tenant_says_so_and_can_be_cancelled(mq):
    channel, done, release = mq.channel("c"), [], asyncio.Event()

    @channel.consumer(per_tenant=1)
    async def handle(state):
        done.append(state)
        await release.wait()

    async with mq.running():
        await channel.send(0, tenant="acme")
        await until(lambda: done)
        doomed, last = [await channel.send(n, tenant="acme") for n in (1, 2)]

        async def says_so():
            why = (await mq.admin.show(last.id))["why"]
            return "'acme', which has 2 waiting and 1 running, all that per_tenant" in why

        await until(says_so)
        assert await doomed.cancel()
        release.set()
        await result(last)
    assert done == [0, 2]


async def test_tenants_and_order_work_together_in_a_sandbox(mq, store_url):
    channel, done = mq.channel("c", order_by=lambda state: state[0]), []

    @channel.consumer(per_tenant=1)
    async def handle(state, ctx):
        await ctx.step("work", asyncio.sleep, 0)
        await ctx.sleep("nap", "1h")
        done.append(state)

    with Sandbox(mq, store=store_url) as sandbox:
        sandbox.crash_at("work")
        late = await channel.send(("z", 0), tenant="t", ttl="30m")
        for number in range(3):
            await channel.send(("a", number), tenant="t"), await channel.send(("b", number))
        await sandbox.drain(through_waits=True)
        assert (await failure(late)).reason == "expired"
    assert sorted(done, key=lambda state: state[0]) == [(k, n) for k in "ab" for n in range(3)]


async def test_a_wrong_tenant_or_cap_is_refused(mq):
    channel = mq.channel("c")
    for tenant in ("", 1.5, True):
        with pytest.raises(ConfigError, match="a tenant"):
            await channel.send(0, tenant=tenant)
    with pytest.raises(ConfigError, match="per_tenant"):
        channel.consumer(per_tenant=0)
