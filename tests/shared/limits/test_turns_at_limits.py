"""A busy tenant starves no other at a limit, and a limit that is raised counts at once."""

import asyncio

import pytest

from handoff_mq.limits import limiter
from handoff_mq.testing import Sandbox
from tests.support.waiting import result, until


def agents(mq, name, calls, seconds=0.02, **quota):
    channel, llm = mq.channel(name), mq.limit("llm", **quota)

    async def model(tenant):
        calls.append(tenant)
        await asyncio.sleep(seconds)

    @channel.consumer(concurrency=20)
    async def agent(turns, ctx):
        for turn in range(turns):
            await ctx.step(f"turn {turn}", model, ctx.tenant, uses=llm)

    return channel


async def test_a_quiet_tenant_takes_turns_with_a_busy_one_and_not_with_each_of_its_agents(mq):
    channel = agents(mq, "c", calls := [], 0.1, concurrency=1)
    async with mq.running(grace=0):
        await asyncio.gather(*(channel.send(10_000, tenant="busy") for _ in range(8)))
        await until(lambda: len(calls) > 10)
        await result(await channel.send(4, tenant="quiet"))
    since_its_first = calls[calls.index("quiet") :]
    assert since_its_first[:18].count("quiet") == 4  # in the order of asking, it would take 28


@pytest.mark.parametrize("is_suspended", [False, True])
async def test_a_quiet_tenant_in_another_worker_gets_its_turn(make_mq, monkeypatch, is_suspended):
    monkeypatch.setattr(limiter, "LONG_WAIT_MS", 100 if is_suspended else 10**6)
    one, other, calls = make_mq(), make_mq(), []
    busy, quiet = agents(one, "a", calls, concurrency=1), agents(other, "b", calls, concurrency=1)
    async with one.running(grace=0), other.running(grace=0):
        await asyncio.gather(*(busy.send(10_000, tenant="busy") for _ in range(3)))
        await until(lambda: len(calls) > 10)
        await result(await quiet.send(3, tenant="quiet"))


async def test_a_quiet_tenant_waits_one_round_behind_suspended_agents(mq):
    channel = agents(mq, "c", calls := [], 0, rate="6/h")
    with Sandbox(mq) as sandbox:
        await asyncio.gather(*(channel.send(5, tenant="busy") for _ in range(6)))
        await sandbox.drain()
        await channel.send(1, tenant="quiet")
        await sandbox.drain(through_waits=True)
    assert len(calls) == 31 and calls.index("quiet") <= 18


async def test_a_deploy_that_raises_a_limit_wakes_those_that_wait(make_mq):
    old, new, calls = make_mq(), make_mq(), []
    channel = agents(old, "c", calls, rate="2/day")
    sent = [await channel.send(1) for _ in range(5)]
    await old.drain()
    assert len(calls) == 2
    agents(new, "c", calls, rate="100/s")
    await new.drain()
    assert {(await handoff.status()).execution for handoff in sent} == {"completed"}
