"""`status`, `show`, `doctor` and paging, across processes."""

import asyncio
import json

from handoff_mq import Reject
from handoff_mq.admin import monitor
from tests.support.waiting import until


async def test_status_sees_trouble_in_a_process_that_has_exited(app, mq):
    await mq.admin.migrate()
    healthy = await app.command("status", "--check")
    assert (healthy.returncode, "No alerts" in healthy.stdout) == (0, True)
    app.write("""
        channel, cycle = mq.channel("c", min_consumers=2), []
        cycle.append(cycle)
        channel.send_sync(1)
        try:
            channel.send_sync(cycle)
        except SerializationError:
            pass
    """)
    assert await app.exit_code(app.python("app.py")) == 0
    checked = await app.command("status", "--check")
    assert checked.returncode == 1 and "1 pending" in checked.stdout
    assert "Refer to the repeated part" in checked.stdout
    assert {alert["name"] for alert in (await app.json("status"))["alerts"]} == {
        "handoff_workers_below_min_consumers",
        "receiver_cold_start_miss_count",
        "serialization_error_rate",
        "state_cycle_or_depth_count",
    }


async def test_status_watch_shows_what_is_sent_after_it_started(app, mq):
    await mq.admin.migrate()
    watching = app.start("status", "--watch")
    await until(lambda: "Nothing has been sent" in app.output(watching))
    await mq.channel("c").send(1)
    await until(lambda: "1 pending" in app.output(watching))
    assert watching.poll() is None


async def test_show_tells_a_handoffs_whole_story(app, mq):
    first, second = mq.channel("first"), mq.channel("second")

    @first.consumer(backoff=0)
    async def handle(state, ctx):
        await ctx.step("direct", second.send, "sent in a step")
        await ctx.checkpoint({"rows": (1, 2)})
        ctx.send_on_complete(second, "staged", key="staged")
        assert ctx.attempt > 1, "out of \x1b[2Jpaper"

    parent = await first.send(0, key="order 7")
    await mq.drain()
    shown = (await app.command("show", "first", "order 7", "--state")).stdout
    for fact in ("Traceback", r"out of \x1b[2Jpaper", "direct", "checkpoint 2", "$tuple", "child"):
        assert fact in shown
    child = await app.json("show", second.handoff("staged").id)
    assert child["parent"] == parent.id
    chain = await mq.admin.chain(child["id"])
    assert [(one.channel, one.depth) for one in chain] == [("first", 0), ("second", 1)]
    assert len(await mq.admin.chain(parent.id)) == 3
    assert [one.id for one in await mq.admin.find("order 7")] == [parent.id]


async def test_doctor_finds_nothing_wrong_with_sound_servers(app, mq):
    await mq.channel("c").send(1)
    done = await app.command("doctor", "--json")
    assert {"store", "schema", "durability", "clock"} <= {
        c["subject"] for c in json.loads(done.stdout)
    }
    assert done.returncode == 0, done.stdout


async def test_one_process_pages_once_and_again_after_a_failure_or_a_relapse(make_mq, monkeypatch):
    monkeypatch.setattr(monitor, "CHECK_SECONDS", 0.1)
    pages, workers = [], [make_mq(), make_mq()]

    def page(alert):
        if alert.name == "handoff_dead_letters":
            pages.append(alert.channel)
            assert len(pages) > 1, "the pager is down"

    def refuse(state):
        raise Reject

    for worker in workers:
        worker.on_alert(page)
        (channel := worker.channel("c")).consumer(refuse)
    async with workers[0].running(), workers[1].running():
        handoff = await channel.send(0)
        await until(lambda: len(pages) == 2)
        await asyncio.sleep(0.5)
        await worker.admin.discard(handoff.id)
    await worker.drain()
    assert pages == ["c", "c"]
    await channel.send(1)
    await worker.drain()
    assert len(pages) == 3
