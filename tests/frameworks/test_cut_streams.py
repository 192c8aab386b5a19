"""An agent's stream that meets a limit says so to its readers, and the agent goes on."""

import httpx
import pytest

from handoff_mq.events import rules as events
from handoff_mq.integrations.runs import Run
from handoff_mq.integrations.sse import EventStream
from tests.support.waiting import result


async def streaming(mq, parts, failures=0):
    channel, tries = mq.channel("c"), []

    @channel.consumer(backoff=0)
    async def handle(_):
        run = await Run.begin("agent")

        async def reply():
            for part in parts:
                run.emit(part)
            tries.append(1)
            if len(tries) <= failures:
                raise ConnectionError

        return await run.step("model", reply)

    handoff = await channel.send(None)
    await mq.drain()
    await result(handoff)
    return handoff


async def heard(handoff):
    return [e.value if e.kind == "data" else e.kind async for e in handoff.events()]


async def test_an_event_that_is_too_large_leaves_a_mark_in_its_place(mq):
    handoff = await streaming(mq, ["intro", "x" * 70_000, "conclusion"])
    assert await heard(handoff) == ["intro", "cut", "conclusion", "end"]
    browser = httpx.AsyncClient(transport=httpx.ASGITransport(EventStream(handoff)))
    assert "event: cut\n" in (await browser.get("http://localhost/")).text
    report = await mq.admin.show(handoff.id, state=True)
    assert report["events"]["last"][1] == {"step": "agent#1/model", "cut": True}


@pytest.mark.parametrize(("limit", "most"), [("MOST_EVENTS", 1), ("MOST_BYTES", 150)])
async def test_a_full_stream_has_one_mark_for_each_try(mq, monkeypatch, limit, most):
    monkeypatch.setattr(events, limit, most)
    handoff = await streaming(mq, [part := "x" * 100] * 5, failures=1)
    assert await heard(handoff) == [part, "cut", "retract", "cut", "end"]
