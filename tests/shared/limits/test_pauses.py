"""A paused channel takes sends, lets deadlines run, and starts nothing."""

import asyncio

from handoff_mq.testing import Sandbox
from tests.support.waiting import failure, result, until, until_status


async def test_nothing_starts_in_any_worker_once_pause_has_returned(make_mq):
    worker, operator, started, release = make_mq(), make_mq(), [], asyncio.Event()
    channel, other = worker.channel("c"), worker.channel("other")
    other.consumer(lambda state: state)

    @channel.consumer
    async def handle(state):
        started.append(state)
        await release.wait()

    async with worker.running():
        running = await channel.send("running")
        await until(lambda: started)
        assert [await operator.admin.pause("c"), await operator.admin.pause(" c ")] == [True, False]
        held = [await channel.send("plain"), await channel.send("tenant's", tenant="t")]
        release.set()
        await result(running), await result(await other.send(0))
        for one in held:
            await until_status(one, execution="waiting")
            assert "c has been paused since" in (await operator.admin.show(one.id))["why"]
        assert (started, bool(await channel.readiness())) == (["running"], False)
        assert [await operator.admin.resume("c"), await operator.admin.resume("c")] == [True, False]
        await asyncio.gather(*map(result, held))


async def test_a_pause_is_stored_and_holds_sinks_and_wakings_while_deadlines_run(mq, store_url):
    channel, done = mq.channel("c"), []
    sink = mq.sink("s")(done.append)

    @channel.consumer
    async def handle(state, ctx):
        await ctx.sleep("nap", "1m")
        done.append(state)

    with Sandbox(mq, store=store_url) as sandbox:
        await channel.send("asleep")
        await sandbox.drain()
        await mq.admin.pause(channel), await mq.admin.pause(sink)
        late, _ = await channel.send("late", ttl="1h"), await sink.send("mail")
        await sandbox.drain(through_waits=True)
        sandbox.advance("30d")
        await mq.admin.prune()
        await sandbox.drain()
        status = await mq.admin.status()
        assert (done, (await failure(late)).reason) == ([], "expired")
        assert [one.paused_since is not None for one in status.channels] == [True, True]
        assert "high" not in [alert.severity for alert in status.alerts]
        await mq.admin.resume(channel), await mq.admin.resume(sink)
        await sandbox.drain()
        assert sorted(done) == ["asleep", "mail"]


async def test_the_commands_pause_and_resume_and_point_out_an_unknown_name(app, mq):
    handoff = await mq.channel("refunds").send(0)
    await mq.drain()
    assert (await app.command("pause", "refunds")).stdout == "refunds is now paused\n"
    assert "refunds has been paused since" in (await app.command("status")).stdout
    assert "has been paused since" in (await app.json("show", handoff.id))["why"]
    assert "Its channels are refunds" in (await app.command("resume", "Refunds")).stderr
    assert await app.json("resume", "refunds") == {
        "channel": "refunds",
        "paused": False,
        "changed": True,
    }
