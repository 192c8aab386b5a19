"""Races, timeouts and branches that are still open: a replay finds them as they were."""

import asyncio
from contextlib import suppress

import pytest

from handoff_mq import current
from handoff_mq.testing import Sandbox
from tests.support.two_ways import Gate, answer, both_ways, consume, ending, fail_first, start
from tests.support.waiting import result, until, until_status


async def within(how, seconds, awaitable):
    if how == "wait_for":
        return await asyncio.wait_for(awaitable, seconds)
    async with asyncio.timeout(seconds):
        if how == "timeout":
            return await awaitable
        async with asyncio.TaskGroup() as group:
            task = group.create_task(awaitable)
        return task.result()


@both_ways
@pytest.mark.parametrize("race", ["as_completed", "wait and cancel"])
async def test_a_race_has_the_same_winner_after_a_wait(mq, way, race):
    channel, quoted, bought = mq.channel("c"), [], []

    async def quote(airline):
        quoted.append(airline)
        await until(lambda: airline == "fast" or bought)
        return airline

    async def fly(_, ctx):
        quotes = [asyncio.create_task(ctx.step(one, quote, one)) for one in ("slow", "fast")]
        if race == "as_completed":
            first = await next(iter(asyncio.as_completed(quotes)))
        else:
            [won], [lost] = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
            first, _ = won.result(), lost.cancel()
        await ctx.step(f"buy {first}", bought.append, first, repeat=False)
        await ctx.wait("go")
        return first

    async def in_own_loop(state):
        return await fly(state, current())

    channel.consumer(fly if way == "async def" else lambda state: asyncio.run(in_own_loop(state)))
    handoff = await channel.send(0)
    await mq.drain()
    await answer(mq, handoff)
    assert (await ending(handoff), bought, sorted(quoted)) == ("fast", ["fast"], ["fast", "slow"])


async def test_only_the_step_that_failed_runs_again_in_a_retry_of_many_branches(mq):
    calls = []

    async def read(name):
        calls.append(name)
        if calls.count("a") == 1 and name == "a":
            await until(lambda: {"b again", "c"} <= set(calls))
            raise ConnectionError

    async def handle(_, ctx):
        async def branch(name):
            await ctx.step(name, read, name)
            await ctx.step(f"{name} again", read, f"{name} again")

        await asyncio.gather(*map(branch, "abc"))

    assert await ending(await start(mq, "async def", handle)) is None
    assert sorted(calls) == ["a", "a", "a again", "b", "b again", "c", "c again"]


async def test_a_sibling_that_goes_on_does_not_make_an_error_stand(mq):
    calls = []

    async def handle(_, ctx):
        async def sibling():
            await ctx.step("outlast it", lambda: until(failing.done))
            await ctx.step("sibling", calls.append, "sibling")

        failing = asyncio.create_task(ctx.step("flaky", lambda: 1 / (ctx.attempt - 1)))
        await asyncio.create_task(sibling())
        return await failing

    assert (await ending(await start(mq, "async def", handle)), calls) == (1, ["sibling"])


async def test_a_handler_that_returns_waits_for_the_steps_that_it_has_not_cancelled(mq):
    billed, returned = [], []
    (bills := mq.channel("bills")).consumer(billed.append)

    async def trip(_, ctx):
        async def book(what):
            if what == "car":
                raise LookupError
            await until(lambda: returned and what == "hotel")
            ctx.send_on_complete(bills, what)

        unwanted = asyncio.create_task(ctx.step("boat", book, "boat"))
        try:
            await asyncio.gather(*(ctx.step(what, book, what) for what in ("hotel", "car")))
        except LookupError:
            returned.append(unwanted.cancel())
            return "no car"

    assert (await ending(await start(mq, "async def", trip)), billed) == ("no car", ["hotel"])


@pytest.mark.parametrize("then", ["returns", "waits"])
async def test_cancelling_an_ask_cancels_its_child(mq, then):
    paid, gate = [], Gate()

    async def research(is_slow, ctx):
        await ctx.step("search", gate.wait if is_slow else lambda: until(lambda: gate.is_reached))
        await ctx.step("model", paid.append, is_slow)

    async def plan(_, ctx):
        asks = [asyncio.create_task(ctx.ask(f"{n}", helpers, n)) for n in (False, True)]
        _, [loser] = await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        if then == "waits":
            await ctx.wait("go")

    async def children():
        return sorted(one.status for one in (await mq.admin.chain(handoff.id))[1:])

    async def have_ended():
        return await children() == ["cancelled", "completed"]

    helpers = consume(mq, "async def", research, "helpers")
    handoff = await consume(mq, "async def", plan).send(0)
    async with mq.running(grace=0):
        await until(have_ended)
        gate.open()
        await handoff.signal("go")
        await result(handoff)
    assert (paid, await children()) == ([False], ["cancelled", "completed"])


@pytest.mark.parametrize("how", ["timeout", "wait_for", "around a task group"])
@pytest.mark.parametrize("replayed_by", ["a retry", "a wake"])
async def test_a_replay_raises_the_timeout_of_a_step_at_once(mq, how, replayed_by):
    calls = []

    async def book(what):
        calls.append(what)
        if calls == ["plane"]:
            await asyncio.Future()
        return what

    async def trip(_, ctx):
        try:
            booked = await within(how, 3600 if calls else 0.1, ctx.step("plane", book, "plane"))
        except TimeoutError:
            booked = await ctx.step("train", book, "train", repeat=False)
        await ctx.wait("go") if replayed_by == "a wake" else fail_first(ctx)
        return booked

    handoff = await start(mq, "async def", trip)
    if replayed_by == "a wake":
        await answer(mq, handoff)
    assert (await ending(handoff), calls) == ("train", ["plane", "train"])


async def test_a_timeout_that_fails_the_attempt_is_forgotten(mq):
    async def handle(_, ctx):
        async def call():
            return "answered" if ctx.attempt > 1 else await asyncio.Future()

        return await within("timeout", 0.05 if ctx.attempt == 1 else 60, ctx.step("call", call))

    assert await ending(await start(mq, "async def", handle)) == "answered"


@pytest.mark.parametrize("how", ["timeout", "wait_for"])
@pytest.mark.parametrize("answered", ["in time", "late", "never"])
async def test_a_timeout_around_a_wait_is_honoured_across_a_suspension(
    mq, store_url, how, answered
):
    async def offer(_, ctx):
        with suppress(TimeoutError):
            return await within(how, 3600, ctx.wait("go"))
        return "lapsed"

    channel = consume(mq, "async def", offer)
    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain()
        assert (await handoff.status()).execution == "suspended"
        sandbox.advance("59m" if answered == "in time" else "61m")
        if answered != "never":
            await handoff.signal("go", "sold")
        await sandbox.drain()
        assert await ending(handoff) == ("sold" if answered == "in time" else "lapsed")


async def test_a_branch_that_waits_for_someone_elses_lock_still_does_its_work(mq):
    mails, smtp, other = [], asyncio.Lock(), mq.channel("other")
    other.consumer(lambda _, ctx: ctx.wait("never"))

    async def handle(_, ctx):
        async def mail():
            async with smtp:
                await ctx.step("mail", mails.append, "sent")

        await asyncio.gather(ctx.wait("go"), mail())

    channel = consume(mq, "async def", handle)
    async with mq.running():
        async with smtp:
            await until((handoff := await channel.send(0)).waits)
            await until_status(await other.send(0), execution="suspended")
        await until_status(handoff, execution="suspended")
    assert mails == ["sent"]
