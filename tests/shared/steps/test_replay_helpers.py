"""`ctx.now`, `ctx.uuid`, `ctx.scope` and `ctx.patched`: each is the same in every replay."""

import asyncio
from datetime import timedelta

import pytest

from handoff_mq.testing import Sandbox
from handoff_mq.worker import handler_runner
from tests.support.two_ways import answer, both_ways, consume, ending, fail_first, start
from tests.support.waiting import result, until


async def step_names(mq, handoff):
    return [step["name"] for step in (await mq.admin.show(handoff.id))["execution"]["steps"]]


@both_ways
async def test_now_is_the_time_of_the_send_or_the_last_record_in_every_replay(mq, store_url, way):
    calls = []

    async def handle(_, ctx):
        calls.append(times := [ctx.now()])
        await ctx.step("work", int)
        times.append(ctx.now())
        await ctx.wait("go", prompt=ctx.now())
        times.append(ctx.now())
        fail_first(ctx)

    channel = consume(mq, way, handle)
    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        sandbox.advance("1h")
        await sandbox.drain()
        sandbox.advance("1h")
        await answer(mq, handoff)
        assert await ending(handoff) is None
    first, second, third = calls
    assert (first, second) == (third[:2], third) and third[0].utcoffset() is not None
    assert [round((time - third[0]) / timedelta(hours=1)) for time in third] == [0, 1, 2]


async def test_now_in_one_branch_does_not_follow_the_records_of_another(mq):
    seen = []

    async def handle(_, ctx):
        async def branch(name, seconds):
            await ctx.step(name, asyncio.sleep, seconds)
            await both.wait()
            return ctx.now()

        both = asyncio.Barrier(2)
        seen.append(await asyncio.gather(branch("slow", 0.05), branch("quick", 0)))
        fail_first(ctx)

    assert await ending(await start(mq, "async def", handle)) is None
    assert seen[0] == seen[1] and seen[0][0] > seen[0][1]


@both_ways
async def test_a_uuid_is_the_same_in_a_replay_and_differs_by_name_scope_and_handoff(mq, way):
    seen = []

    async def handle(_, ctx):
        with ctx.scope("order"):
            scoped = ctx.uuid("a")
        seen.append((ctx.uuid("a"), ctx.uuid("b"), scoped))
        assert await ctx.step("inside", lambda: ctx.uuid("a")) == ctx.uuid("a")
        fail_first(ctx)

    channel = consume(mq, way, handle)
    for _ in range(2):
        handoff = await channel.send(0)
        await mq.drain()
        assert await ending(handoff) is None
    assert seen[::2] == seen[1::2] and len({*seen[0], *seen[2]}) == 6
    assert {one.version for one in seen[0]} == {4}


@both_ways
async def test_a_scope_puts_its_name_before_those_of_steps_asks_and_waits(mq, way):
    (double := mq.channel("double")).consumer(lambda number: 2 * number)

    async def handle(_, ctx):
        found = []
        for order in (1, 2):
            with ctx.scope(order), ctx.scope("refund"):
                found.append(await ctx.step("look", str, order))
                found.append(await ctx.ask("help", double, order))
                found.append(await ctx.wait("go"))
        return [*found, await ctx.step("look", str, 3)]

    handoff = await start(mq, way, handle)
    await answer(mq, handoff, "1/refund/go", "a")
    await answer(mq, handoff, "2/refund/go", "b")
    assert await ending(handoff) == ["1", 2, "a", "2", 4, "b", "3"]
    scoped = [f"{order}/refund/{name}" for order in (1, 2) for name in ("look", "help", "go")]
    assert await step_names(mq, handoff) == [*scoped, "look"]


async def test_branches_keep_their_own_scopes(mq):
    async def handle(_, ctx):
        async def branch(name):
            with ctx.scope(name):
                await both.wait()
                await ctx.step("work", str, name)

        both = asyncio.Barrier(2)
        await asyncio.gather(branch("a"), branch("b"))

    assert sorted(await step_names(mq, await start(mq, "async def", handle))) == [
        "a/work",
        "b/work",
    ]


def releases(did):
    async def old(_, ctx):
        await ctx.wait("before")
        await ctx.wait("after")
        return "old"

    async def new(_, ctx):
        await ctx.wait("before")
        if is_patched := await ctx.patched("check"):
            await ctx.step("check", did.append, "check")
        await ctx.wait("after")
        return [is_patched, await ctx.patched("check")]

    return old, new


@both_ways
@pytest.mark.parametrize("had_got", ["nowhere", "not so far", "further"])
async def test_a_patch_holds_unless_the_handoff_had_passed_it(make_mq, way, had_got):
    old, new = releases(did := [])
    handoff = await consume(before := make_mq(), way, old).send(0)
    if had_got == "further":
        await handoff.signal("before")
    if had_got != "nowhere":
        await before.drain()
    consume(mq := make_mq(), way, new)
    if had_got != "further":
        await answer(mq, handoff, "before")
    await answer(mq, handoff, "after")
    is_patched = had_got != "further"
    assert (await ending(handoff), did) == ([is_patched] * 2, ["check"] * is_patched)


@both_ways
async def test_a_worker_that_does_not_know_a_patch_hands_the_work_back(make_mq, way, monkeypatch):
    monkeypatch.setattr(handler_runner, "_FOR_NEWER_CODE_MS", 200)
    old, new = releases(did := [])
    handoff = await start(mq := make_mq(), way, new, max_attempts=1)
    await answer(mq, handoff, "before")
    await handoff.signal("after")

    async def was_handed_back():
        history = (await mq.admin.show(handoff.id))["execution"]["history"]
        return any("patch: check" in event["detail"] for event in history)

    consume(outdated := make_mq(), way, old, max_attempts=1)
    async with outdated.running():
        await until(was_handed_back)
    async with mq.running():
        assert (await result(handoff), did) == ([True, True], ["check"])


async def test_a_parameter_named_c_gets_the_context_only_if_it_has_no_default(mq):
    async def awaiting(state, c=3):
        return c

    handlers = [awaiting, lambda state, c=3: c, lambda state, c: c.key]
    for name, handler in zip("xyz", handlers, strict=True):
        (channel := mq.channel(name)).consumer(handler)
        handoff = await channel.send(0, key="k")
        await mq.drain()
        assert await ending(handoff) == ("k" if name == "z" else 3)
