"""A handler whose replay is dear stays in memory for its signals, within bounds."""

import asyncio
from collections import Counter
from unittest.mock import patch

import pytest

from handoff_mq.waits import lingering, waits
from tests.support.waiting import result, until, until_status

LONG = 40

for_ever = patch.multiple(lingering, _MS_FOR_A_RECORD=10**6, _LONGEST_MS=10**6)
"""With this, a handler is never suspended because its time is up."""


def chatting(mq, turns=1, *, is_blocking=False, ttl=None, work=int, **options):
    """Its state is how many steps come before the first wait. Also returns the calls by key."""
    channel, calls = mq.channel("chats", int, result=list[int], ttl=ttl), Counter()

    async def chat(steps, ctx):
        calls[ctx.key] += 1
        for number in range(steps):
            await ctx.step(f"step {number}", int)
        heard = []
        for turn in range(turns):
            heard.append(await ctx.wait(f"turn {turn}", int))
            await ctx.step(f"answer {turn}", work)
        return heard

    def blocking_chat(steps, ctx):
        calls[ctx.key] += 1
        for number in range(steps):
            ctx.step(f"step {number}", int)
        return [ctx.wait(f"turn {turn}", int) for turn in range(turns)]

    channel.consumer(**options)(blocking_chat if is_blocking else chat)
    return channel, calls


async def comes_to(handoff, turn):
    async def is_waiting():
        return [wait.name for wait in await handoff.waits()] == [f"turn {turn}"]

    await until(is_waiting)
    await asyncio.sleep(0.05)  # so that a handler which does not linger fails the test


async def talk(handoff, turns):
    for turn in range(turns):
        await comes_to(handoff, turn)
        await handoff.signal(f"turn {turn}", turn)
    assert await result(handoff) == list(range(turns))


@pytest.mark.parametrize("is_blocking", [False, True])
@for_ever
async def test_a_long_chat_is_not_replayed_for_its_signals(mq, is_blocking):
    channel, calls = chatting(mq, 5, is_blocking=is_blocking)
    async with mq.running():
        await talk(await channel.send(LONG, key="chat"), 5)
    assert calls == {"chat": 1}


@for_ever
async def test_a_signal_reaches_it_without_a_poll(mq, monkeypatch):
    monkeypatch.setattr(waits, "poll_pauses", lambda: iter(lambda: 3600, None))
    channel, calls = chatting(mq, 3)
    async with mq.running():
        await talk(await channel.send(LONG, key="chat"), 3)
    assert calls == {"chat": 1}


@for_ever
async def test_it_does_not_begin_with_a_burst_of_looks(mq, monkeypatch):
    pauses, pause = [], waits.wait_for

    async def noting(event, seconds):
        pauses.append(seconds)
        await pause(event, seconds)

    monkeypatch.setattr(waits, "wait_for", noting)
    channel, _ = chatting(mq)
    async with mq.running():
        await talk(await channel.send(LONG), 1)
    assert set(pauses) == {waits.POLL}


@for_ever
async def test_each_turn_has_the_whole_timeout(mq):
    async def work():
        await asyncio.sleep(0.5)

    channel, calls = chatting(mq, 5, work=work, timeout=2, max_attempts=1)
    async with mq.running():
        await talk(await channel.send(LONG, key="chat"), 5)
    assert calls == {"chat": 1}


async def test_it_is_suspended_when_its_time_is_up(mq, monkeypatch):
    monkeypatch.setattr(lingering, "_LONGEST_MS", 300)
    channel, calls = chatting(mq)
    async with mq.running():
        await until_status(handoff := await channel.send(LONG, key="chat"), execution="suspended")
        await talk(handoff, 1)
    assert calls == {"chat": 2}


@pytest.mark.parametrize(("steps", "ttl"), [(3, None), (LONG, "1h")])
@for_ever
async def test_a_short_replay_or_a_deadline_is_suspended_at_once(mq, steps, ttl):
    channel, _ = chatting(mq, ttl=ttl)
    async with mq.running():
        await until_status(await channel.send(steps), execution="suspended")


@for_ever
async def test_records_before_a_checkpoint_do_not_count(mq):
    channel = mq.channel("chats", int)

    @channel.consumer
    async def chat(steps, ctx):
        for number in range(steps):
            await ctx.step(f"step {number}", int)
        await ctx.checkpoint(0)
        await ctx.wait("go")

    async with mq.running():
        await until_status(await channel.send(LONG), execution="suspended")


@for_ever
async def test_a_handler_with_resources_is_suspended_at_once(mq):
    channel = mq.channel("chats", int)

    @mq.resource
    async def session():
        yield "open"

    @channel.consumer
    async def chat(steps, ctx, session):
        for number in range(steps):
            await ctx.step(f"step {number}", int)
        await ctx.wait("go")

    async with mq.running():
        await until_status(await channel.send(LONG), execution="suspended")


@for_ever
async def test_drain_does_not_wait_for_it(mq):
    channel, _ = chatting(mq)
    handoff = await channel.send(LONG)
    await asyncio.wait_for(mq.drain(), 30)
    assert (await handoff.status()).execution == "suspended"


@for_ever
async def test_a_shutdown_suspends_it(mq):
    channel, _ = chatting(mq)
    async with mq.running():
        await comes_to(handoff := await channel.send(LONG), 0)
    assert (await handoff.status()).execution == "suspended"


@for_ever
async def test_a_pause_suspends_it_before_a_signal_can_wake_it(mq):
    channel, calls = chatting(mq)
    async with mq.running():
        await comes_to(handoff := await channel.send(LONG), 0)
        await mq.admin.pause("chats")
        await handoff.signal("turn 0", 1)
        await until_status(handoff, execution="waiting")
        await mq.admin.resume("chats")
        await result(handoff)
    assert calls == {handoff.key: 2}


@for_ever
async def test_a_cancel_reaches_it(mq):
    channel, _ = chatting(mq)
    async with mq.running():
        await comes_to(handoff := await channel.send(LONG), 0)
        await handoff.cancel()
        await until_status(handoff, execution="cancelled")


@for_ever
async def test_only_so_many_linger_and_they_hold_no_slot(mq, monkeypatch):
    monkeypatch.setattr(lingering, "_MOST_HANDLERS", 2)
    channel, calls = chatting(mq, concurrency=1)
    async with mq.running():
        handoffs = [await channel.send(LONG, key=key) for key in "abc"]
        for handoff in handoffs:
            await comes_to(handoff, 0)

        async def statuses():
            return sorted([(await handoff.status()).execution for handoff in handoffs])

        async def is_one_suspended():
            return await statuses() == ["running", "running", "suspended"]

        await until(is_one_suspended)
        for handoff in handoffs:
            await talk(handoff, 1)
    assert sorted(calls.values()) == [1, 1, 2]
