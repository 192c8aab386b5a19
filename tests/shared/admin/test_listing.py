import asyncio

import pytest

from handoff_mq import ConfigError, Reject
from handoff_mq.admin import family
from handoff_mq.admin.timeline import time_spent
from handoff_mq.store.repository import Repository
from handoff_mq.testing import Sandbox
from tests.support import raw, traffic
from tests.support.waiting import result, until, until_status


async def keys(mq, **filters):
    return [one.key for one in await mq.admin.handoffs(**filters)]


async def test_each_handoff_is_listed_once_oldest_first_and_says_why(mq, store_url):
    channel, other = mq.channel("c"), mq.channel("renamed")

    @channel.consumer(backoff="2h")
    async def handle(state, ctx):
        if state == "dead":
            raise Reject("no stock")
        if state == "retrying":
            raise ConnectionError("reset")
        if state == "suspended":
            await ctx.wait("approval", timeout="1d")

    with Sandbox(mq, store=store_url) as sandbox:
        order = ["suspended", "retrying", "done", "dead", "delayed", "unserved", "published"]
        for key in order:
            if key == "published":
                await publish(channel)
            else:
                to = other if key == "unserved" else channel
                await to.send(key, key=key, delay="1d" if key == "delayed" else None)
            await sandbox.drain()
            sandbox.advance("1m")
        await channel.send(0, key="unsent")
        found = {one.key: one for one in await mq.admin.handoffs()}
        assert await keys(mq) == [*order, "unsent"]
        assert "the signal 'approval' until" in found["suspended"].why
        assert "next try at" in found["retrying"].why and "reset" in found["retrying"].why
        assert (found["done"].why, found["done"].status) == ("", "completed")
        assert "no stock" in found["dead"].why and "delayed until" in found["delayed"].why
        assert found["unserved"].why == "waiting, and no worker serves renamed"
        assert found["unsent"].why == "waiting for a relay"
        assert await keys(mq, channel="renamed") == ["unserved"]
        assert await keys(mq, status=" Completed") == ["done", "published"]
        assert await keys(mq, status="unfinished", older_than="150s") == [*order[:2], "delayed"]
        assert len(await keys(mq, status="delivered")) == 6
        for size in (1, 3):
            paged = page = await mq.admin.handoffs(limit=size)
            while page := await mq.admin.handoffs(after=page[-1], limit=size):
                paged = paged + page
            assert [one.key for one in paged] == list(found)
        assert await keys(mq, after=found["unserved"].id) == ["published", "unsent"]


async def publish(channel):
    @channel.publisher(key=lambda: "published")
    async def make():
        return 0

    await make()


async def test_a_page_reads_no_more_for_what_has_finished_or_is_in_line(mq, monkeypatch):
    (done := mq.channel("done")).consumer(lambda _: None)
    await asyncio.gather(*(to.send(0) for to in (done, mq.channel("waiting")) for _ in range(150)))
    await mq.drain()
    decode, read = Repository.decode, []
    monkeypatch.setattr(Repository, "decode", lambda s, rows: read.extend(rows) or decode(s, rows))
    assert len(await mq.admin.handoffs(limit=10)) == 10 and len(read) == 20
    first = await mq.admin.handoffs(limit=200)
    rest = await mq.admin.handoffs(after=first[-1].cursor, limit=200)
    assert len({one.id for one in first + rest}) == len(first + rest) == 300


async def test_a_page_of_suspended_handoffs_reads_only_a_page(mq, monkeypatch):
    @(channel := mq.channel("c")).consumer
    async def wait(n, ctx):
        await ctx.wait("approval", timeout=10_000 - n if n % 2 else None)

    handoffs = await asyncio.gather(*map(channel.send, range(200)))
    await mq.drain()
    seen, paged = traffic.watch(mq, monkeypatch), []
    while page := await mq.admin.handoffs(
        status="suspended", limit=10, after=(paged or [None])[-1]
    ):
        assert seen.items_read < 100
        paged += page
        seen.reset()
    assert len(paged) == 200 and [one.cursor for one in paged] == sorted({o.cursor for o in paged})
    await asyncio.gather(*(one.signal("approval") for one in handoffs[:100]))
    await asyncio.gather(*(one.cancel() for one in handoffs[100:]))
    assert await raw.parts(mq, "label:suspended:") == {}


async def test_a_hung_handler_names_its_worker_and_raises_an_alert(make_mq, store_url):
    mq, release = make_mq(lease="1h"), asyncio.Event()
    channel, bounded = mq.channel("c"), mq.channel("bounded")

    async def hang(_):
        await release.wait()

    channel.consumer(concurrency=1)(hang), bounded.consumer(timeout="1h")(hang)

    async def whys():
        return [one.why for one in await mq.admin.handoffs(channel="c")]

    async def is_reported():
        return "running since" in (await whys())[0] and "free slot" in (await whys())[1]

    async def alerts():
        found = (await mq.admin.status()).alerts
        return [alert.channel for alert in found if alert.name == "handoff_slow_handlers"]

    with Sandbox(mq, store=store_url) as sandbox:
        async with mq.running(grace=0):
            await until_status(hung := await channel.send(0), execution="running")
            await channel.send(0), await bounded.send(0)
            await until(is_reported)
            assert "in process" in (await whys())[0] and not await alerts()
            sandbox.advance("6m")
            assert await until(alerts) == ["c"]
            assert time_spent(await mq.admin.show(hung.id))["running"] > 360
            release.set()


async def test_due_work_that_no_worker_serves_is_an_alert(mq, store_url):
    with Sandbox(mq, store=store_url) as sandbox:
        await mq.channel("old-name").send(0), await mq.channel("later").send(0, delay="1d")
        await sandbox.drain()
        sandbox.advance("6m")
        [alert] = (await mq.admin.status()).alerts
        assert "handoff_unserved_seconds on old-name is 6m, above 1m" in str(alert)


async def test_a_report_tells_queue_time_from_run_time_and_has_the_values(mq, store_url):
    @(channel := mq.channel("c")).consumer(backoff="1m")
    async def handle(state, ctx):
        await ctx.step("think", lambda: sandbox.advance("5s") or {"idea": 1})
        await ctx.checkpoint("later")
        if ctx.attempt == 1:
            raise ConnectionError
        await ctx.sleep("nap", "1h")
        return [7]

    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send("sent")
        sandbox.advance("10m")
        await sandbox.drain(through_waits=True)
        assert await result(handoff) == [7]
        report = await mq.admin.show(handoff.id, state=True)
        assert "result" not in await mq.admin.show(handoff.id)
    assert [(span["kind"], span["outcome"]) for span in report["spans"]] == [
        *(("queued", ""), ("running", "failed"), ("backoff", "")),
        *(("running", "suspended"), ("suspended", ""), ("running", "completed")),
    ]
    spent = time_spent(report)
    assert spent["queued"] >= 600 and 5 <= spent["running"] < 300 and spent["suspended"] > 3000
    assert (report["state"], report["state_is"]) == ("later", "of checkpoint 2")
    assert (report["sent"], report["result"]) == ({"state": "sent"}, [7])
    assert report["execution"]["steps"][0]["value"] == {"idea": 1}


async def test_a_chain_says_where_it_is_cut(mq, monkeypatch):
    parents, kids = mq.channel("parents"), mq.channel("kids")
    parents.consumer(lambda _, ctx: [ctx.send_on_complete(kids, n) for n in range(4)])
    handoff = await parents.send(0)
    await mq.drain()
    assert not any(one.hides_children for one in await mq.admin.chain(handoff.id))
    monkeypatch.setattr(family, "MOST", 3)
    assert [one.hides_children for one in await mq.admin.chain(handoff.id)] == [True, *[False] * 3]


async def test_only_a_whole_id_finds_a_handoff(mq):
    handoff = await mq.channel("c").send(0)
    assert [one.id for one in await mq.admin.find(f" {handoff.id.upper()} ")] == [handoff.id]
    assert await mq.admin.find(f"retry-of-{handoff.id}") == []


async def test_the_command_lists_in_pages(app, mq):
    channel = mq.channel("c")
    ids = {(await channel.send(0, key=f"order-{n}")).id for n in range(3)}
    first = await app.command("list", "--status", "PENDING", "--channel", "c", "--limit", "2")
    assert first.stdout.count("waiting for a relay") == 2
    [last] = await app.json("list", "--after", first.stderr.split()[-1])
    assert {one for one in ids if one not in first.stdout} == {last["id"]}
    assert "No handoff matches" in (await app.command("list", "--older-than", "1h")).stdout
    refused = await app.command("list", "--status", "stuck")
    assert refused.returncode == 2 and "unfinished, pending" in refused.stderr
    with pytest.raises(ConfigError, match="cursor"):
        await mq.admin.handoffs(after="page 2")
