"""What steps cost, counted in round trips and in what is read."""

import asyncio
import hashlib

import pytest

from handoff_mq import Reject
from tests.support import inside, traffic
from tests.support.waiting import failure, result


async def echo(value):
    return value


async def test_parallel_steps_are_recorded_in_a_few_writes(mq, monkeypatch):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        seen.reset()
        steps = (ctx.step(f"s{n}", echo, n, repeat=n % 2) for n in range(100))
        assert await asyncio.gather(*steps) == list(range(100))
        return seen.calls["write"]

    handoff, seen = await channel.send(0), traffic.watch(mq, monkeypatch)
    await mq.drain()
    assert await result(handoff) <= 20


def text(n, size=40_000):
    return hashlib.shake_128(b"%d" % n).hexdigest(size // 2)


async def chat(mq, turns, *, before=None):
    """A handoff that has had so many turns, each with a checkpoint, and now waits for `next`."""

    @(channel := mq.channel(f"chat-{turns}")).consumer
    async def handle(turn, ctx):
        found = [await before(ctx)] if before else []
        while turn < turns:
            await ctx.step(
                f"turn {turn}", text, turn, 40_000 if turn % 5 == 4 else 10, repeat=False
            )
            await ctx.checkpoint(turn := turn + 1)
        await ctx.wait("next")
        return found

    handoff = await channel.send(0)
    await mq.drain()
    return handoff


async def wake(mq, handoff, seen=None):
    await handoff.signal("next")
    if seen:
        seen.reset()
    await mq.drain()


async def test_a_wake_reads_no_more_for_what_came_before_its_checkpoint(mq, monkeypatch):
    seen, costs = traffic.watch(mq, monkeypatch), []
    for turns in (10, 150):
        await wake(mq, handoff := await chat(mq, turns), seen)
        costs.append((seen.calls["load"], seen.bytes_read))
        await result(handoff)
    (few_loads, few_bytes), (loads, size) = costs
    assert loads <= few_loads + 2 and size < few_bytes + 10_000


async def test_a_record_from_before_the_checkpoint_still_answers_its_call(mq, monkeypatch):
    calls = []

    async def set_up(ctx):
        with pytest.raises(ZeroDivisionError):
            await ctx.step("fails", lambda: calls.append("fails") or 1 / 0)
        await ctx.sleep("nap", 0)
        return [await ctx.step(f"set up {n}", lambda: calls.append(n) or 7) for n in range(100)]  # noqa: B023

    handoff = await chat(mq, 3, before=set_up)
    await wake(mq, handoff, seen := traffic.watch(mq, monkeypatch))
    assert seen.calls["load"] < 20
    assert await result(handoff) == [[7] * 100] and calls == ["fails", *range(100)]


@pytest.mark.parametrize("how", [inside.flip, lambda _: None])
async def test_a_damaged_index_only_has_the_whole_journal_read(mq, how):
    calls = []
    handoff = await chat(mq, 3, before=lambda ctx: ctx.step("once", lambda: calls.append(1) or 7))
    await inside.damage(mq, handoff, how, name="consumer-archive:0")
    await wake(mq, handoff)
    assert await result(handoff) == [7] and calls == [1]


async def test_an_archived_step_that_is_lost_does_not_run_again(mq):
    calls = []
    handoff = await chat(mq, 3, before=lambda ctx: ctx.step("once", lambda: calls.append(1)))
    await inside.damage(mq, handoff, lambda _: None, name="consumer-journal:1")
    await wake(mq, handoff)
    assert (await failure(handoff)).reason == "checkpoint_missing" and calls == [1]


async def test_a_patch_is_false_on_the_way_to_an_archived_step(mq):
    answers = []

    async def set_up(ctx):
        if answers:
            answers.append(await ctx.patched("new"))
        answers.append(await ctx.step("old", echo, "old"))

    await wake(mq, handoff := await chat(mq, 1, before=set_up))
    await result(handoff)
    assert answers == ["old", False, "old"]


async def test_large_values_are_replayed_in_a_few_reads(mq, monkeypatch):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        values = [await ctx.step(f"s{n}", text, n) for n in range(30)]
        await ctx.wait("next")
        return values == [text(n) for n in range(30)]

    handoff = await channel.send(0)
    await mq.drain()
    await wake(mq, handoff, seen := traffic.watch(mq, monkeypatch))
    assert seen.calls["load"] < 12 and await result(handoff)


async def test_a_permit_is_given_back_without_a_read(mq, monkeypatch):
    limit = mq.limit("model", concurrency=2)

    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        seen.reset()
        for n in range(30):
            await ctx.step(f"s{n}", echo, n, uses=limit)
        return seen.calls["read"]

    handoff, seen = await channel.send(0), traffic.watch(mq, monkeypatch)
    await mq.drain()
    assert await result(handoff) < 50  # one for each permit, and not two


async def test_an_operator_can_give_up_archived_steps(mq):
    calls = []

    @(channel := mq.channel("c")).consumer
    async def handle(turn, ctx):
        while turn < 3:
            await ctx.step(f"turn {turn}", calls.append, turn)
            await ctx.checkpoint(turn := turn + 1)
        if len(calls) == 3:
            raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    await mq.admin.replay(handoff.id, from_checkpoint=1)
    await mq.drain()
    await result(handoff)
    assert calls == [0, 1, 2, 1, 2]
