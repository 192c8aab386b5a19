"""A retry that calls its steps with other arguments, in another order or under other names."""

import asyncio
import uuid

import pytest

from handoff_mq import HandoffFailed, current
from tests.support.waiting import failure, result


def payments():
    paid = []

    async def pay(order):
        paid.append(order)
        return order

    return pay, paid


async def run(mq, handler, **options):
    channel = mq.channel("c")
    channel.consumer(backoff=0, **options)(handler)
    handoff = await channel.send(0)
    await mq.drain()
    return handoff


def fail_first(ctx):
    if ctx.attempt == 1:
        raise ConnectionError("429")


async def test_without_strict_steps_other_arguments_get_the_record(mq):
    pay, paid = payments()

    async def handle(state, ctx):
        values = [await ctx.step(f"s{n}", pay, f"secret {uuid.uuid4()}") for n in range(5)]
        await ctx.step("same", pay, order="same")
        fail_first(ctx)
        return values

    assert await result(await run(mq, handle, strict_steps=False)) == paid[:5] and len(paid) == 6


async def test_other_arguments_are_a_dead_letter_that_no_handler_can_catch(mq):
    pay, paid = payments()

    async def handle(state, ctx):
        try:
            await ctx.step("pay", pay, min(ctx.attempt, 2))
        except Exception:
            await ctx.step("pay otherwise", pay, "otherwise")
        fail_first(ctx)

    handoff = await run(mq, handle)
    dead = await failure(handoff)
    assert (dead.reason, paid) == ("step_mismatch", [1]) and "'pay'" in dead.detail
    await mq.admin.replay(handoff.id, rerun_steps=["pay"])
    await mq.drain()
    await result(handoff)
    assert paid == [1, 2]


@pytest.mark.parametrize("written_as", ["arguments", "a lambda"])
async def test_a_reordered_plan_pays_no_order_twice(mq, written_as):
    pay, paid = payments()

    async def handle(state, ctx):
        for n, order in enumerate("AB" if ctx.attempt == 1 else "BA"):
            call = (pay, order) if written_as == "arguments" else (lambda o=order: pay(o),)
            await ctx.step(f"pay-{n}", *call, repeat=False)
            fail_first(ctx)

    dead = await failure(await run(mq, handle))
    assert (dead.reason, paid) == ("step_mismatch", ["A"])
    assert "'pay-0'" in dead.detail


@pytest.mark.parametrize("written_as", ["arguments", "a lambda", "no arguments"])
async def test_a_renamed_step_is_not_paid_again(mq, written_as):
    pay, paid = payments()

    async def pay_a():
        await pay("A")

    async def handle(state, ctx):
        order = "A"
        calls = {"arguments": (pay, order), "a lambda": (lambda: pay(order),)}
        name = "charge" if ctx.attempt == 1 else "charge card"
        await ctx.step(name, *calls.get(written_as, (pay_a,)), repeat=False)
        fail_first(ctx)

    assert ((await failure(await run(mq, handle))).reason, paid) == ("step_mismatch", ["A"])


async def test_a_renamed_step_whose_outcome_is_unknown_holds_up_its_successor(mq):
    pay, paid = payments()

    async def handle(state, ctx):
        if ctx.attempt == 1:
            await ctx.step("charge", lambda: paid.append("perhaps") or 1 / 0, repeat=False)
        await ctx.step("look", pay, "harmless")
        await ctx.step("charge card", pay, "again", repeat=False)

    handoff = await run(mq, handle)
    dead = await failure(handoff)
    assert (dead.reason, paid) == ("step_unknown", ["perhaps", "harmless"])
    assert "'charge'" in dead.detail
    assert "no step 'chrage'" in (await mq.admin.replay(handoff.id, rerun_steps=["chrage"])).detail
    await mq.admin.replay(handoff.id, rerun_steps=["charge"])
    await mq.drain()
    await result(handoff)
    assert paid[2:] == ["again"]


@pytest.mark.parametrize("shape", ["in turn", "in parallel", "in a step", "after a checkpoint"])
async def test_the_same_call_may_be_made_twice_on_purpose(mq, shape):
    remind, reminded = payments()

    def reminder(number):
        return current().step(f"reminder {number}", remind, "Ada", repeat=False)

    async def handle(state, ctx):
        if shape == "in parallel" and ctx.attempt > 1:
            await asyncio.gather(reminder(2), reminder(1))
            return
        if shape == "in a step":
            await ctx.step("outer", lambda: reminder(1))
        elif state == 0:
            await reminder(1)
        if shape == "after a checkpoint":
            await ctx.checkpoint(1)
        fail_first(ctx)
        await reminder(2)

    await result(await run(mq, handle))
    assert reminded == ["Ada", "Ada"]


async def test_a_retry_may_skip_orders_that_are_done(mq):
    pay, paid = payments()

    async def handle(state, ctx):
        for order in [{"id": name} for name in "AB" if name not in paid]:
            await ctx.step(f"pay {order['id']}", lambda: pay(order["id"]), repeat=False)  # noqa: B023
            fail_first(ctx)

    await result(await run(mq, handle))
    assert paid == ["A", "B"]


async def test_a_publisher_is_refused_a_repeat_too(mq):
    pay, paid = payments()

    @mq.channel("c").publisher(key=lambda name: "k", keep_first=True)
    async def publish(name):
        await current().step(name, pay, "A", repeat=False)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await publish("charge")
    for _ in range(2):
        with pytest.raises(HandoffFailed, match="step_mismatch"):
            await publish("charge card")
    assert paid == ["A"]
