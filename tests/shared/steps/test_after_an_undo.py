"""What a replay or a discard does with a handoff whose steps have been undone, or nearly."""

import pytest

from handoff_mq import Reject, current
from tests.support.waiting import failure, result


@pytest.mark.parametrize("how", ["argument", "text", "asked inside"])
async def test_a_step_that_was_undone_gets_a_new_idempotency_key(mq, how):
    channel, bookings, kept, is_mended = mq.channel("c"), {}, [], []

    def book(key=None):
        key = str(key or current().uuid("flight"))
        bookings.setdefault(key, "booked")
        return key

    @channel.consumer
    async def handle(_, ctx):
        kept.append(ctx.uuid("quote"))
        await ctx.step("quote", str, kept[-1])
        given = {"argument": [ctx.uuid("flight")], "text": [f"trip-{ctx.uuid('flight')}"]}
        key = await ctx.step(
            "book", book, *given.get(how, ()), undo=lambda key: bookings.update({key: "cancelled"})
        )
        await ctx.sleep("a while", 0.01)
        if len(is_mended) < 2:
            raise Reject("no hotel")
        return key

    async with mq.running():
        handoff = await channel.send(1)
        for _ in range(2):
            await failure(handoff)
            is_mended.append(True)
            await mq.admin.replay(handoff.id)
        assert bookings[await result(handoff)] == "booked"
    assert list(bookings.values()) == ["cancelled", "cancelled", "booked"]
    assert len(set(kept)) == 1


@pytest.mark.parametrize("repeat", [True, False])
async def test_a_discard_gives_up_only_the_undo_that_has_failed(mq, repeat):
    channel, undone = mq.channel("c"), []

    def take_back(name):
        if name in ("b", "d"):
            raise ConnectionError(name)
        undone.append(name)

    @channel.consumer
    async def handle(_, ctx):
        for name in "abcde":
            await ctx.step(name, str, name, undo=take_back, repeat=repeat)
        raise Reject("no")

    handoff = await channel.send(1)
    for so_far in ("e", "ec"):
        await mq.drain()
        assert ((await failure(handoff)).reason, "".join(undone)) == ("undo_failed", so_far)
        await mq.admin.discard(handoff.id)
    await mq.drain()
    assert ((await mq.admin.show(handoff.id))["status"], "".join(undone)) == ("discarded", "eca")
