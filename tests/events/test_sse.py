import asyncio
import json

import httpx
from fastapi import FastAPI

from handoff_mq import Context
from handoff_mq.integrations import sse
from handoff_mq.testing import Sandbox
from tests.support.docs import python_blocks


def frames(text):
    blocks = [dict(line.split(": ", 1) for line in b.splitlines()) for b in text.split("\n\n") if b]
    return [(b["id"], b["event"], json.loads(b["data"])["value"]) for b in blocks if "id" in b]


async def test_a_browser_can_follow_and_reconnect(mq, monkeypatch):
    channel, site = mq.channel("c"), FastAPI()
    monkeypatch.setattr(sse, "_KEEP_ALIVE_SECONDS", 0.05)
    site.get("/{key}")(lambda key: sse.EventStream(channel.handoff(key)))

    @channel.consumer
    async def handle(state, ctx):
        ctx.emit("two\n\nlines")
        await asyncio.sleep(0.3)
        ctx.emit({"bytes": b"\xff", "nan": float("nan")})

    client = httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://localhost")
    async with mq.running():
        await channel.send(0, key="k")
        whole = await client.get("/k")
    assert (
        whole.headers["content-type"].startswith("text/event-stream") and ": waiting" in whole.text
    )
    found = frames(whole.text)
    assert [frame[1:] for frame in found] == [
        ("data", "two\n\nlines"),
        ("data", {"bytes": "_w==", "nan": None}),
        ("end", "completed"),
    ]
    resumed = [await client.get("/k", headers={"Last-Event-ID": at}) for at, _, _ in found]
    assert [frames(answer.text) for answer in resumed] == [found[1:], found[2:], []]
    assert resumed[-1].status_code == 204
    assert (await client.get("/k", headers={"Last-Event-ID": "x"})).status_code == 400


async def test_the_examples_of_the_page(mq):
    names = {"reports": mq.channel("reports"), "Context": Context, "app": FastAPI()}
    names["draft"] = lambda topic, say: say("a draft")
    with Sandbox(mq) as sandbox:
        for block in python_blocks("docs/events.md"):
            exec(block, names)
        sandbox.crash_at("draft")
        await names["reports"].send("tides", key="k")
        await sandbox.drain()
        assert await names["follow"]("k") == ["reading about tides", "a draft"]
