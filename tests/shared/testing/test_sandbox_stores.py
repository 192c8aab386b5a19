from handoff_mq.store import make_store
from handoff_mq.testing import Sandbox
from tests.support.waiting import failure, result


async def test_a_sandbox_on_a_store_of_ones_own_moves_time_crashes_and_leaves_nothing(
    mq, store_url
):
    ran = []

    @(channel := mq.channel("c")).consumer
    async def handle(state, ctx):
        await ctx.step("pay", ran.append, state)
        await ctx.sleep("nap", "1h")
        return state

    real = await channel.send("real")
    with Sandbox(mq, store=store_url) as sandbox:
        settings = mq._engine.settings
        sandbox.duplicate_deliveries(), sandbox.crash_at("pay", "after"), sandbox.advance("1d")
        late, handoff = await channel.send("late", ttl="1m"), await channel.send("ok")
        sandbox.advance("2m")
        await sandbox.drain(through_waits=True)
        assert [letter.id for letter in await mq.admin.dead_letters()] == [late.id]
        assert (await failure(late)).reason == "expired" and await result(handoff) == "ok"
        assert ran == ["ok"] and sandbox.sent(channel) == ["late", "ok"]
    assert [one.id for one in await mq.admin.handoffs()] == [real.id]
    store = make_store(settings)
    await store.open()
    assert (await store.heads("")).due == {}
    await store.close()
