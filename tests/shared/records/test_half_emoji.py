"""A lone surrogate in an application's text breaks nothing that shows it."""

import json
from dataclasses import dataclass

import httpx
import pytest

from handoff_mq import Reject
from handoff_mq.integrations.sse import EventStream
from tests.support.waiting import failure

HIGH, LOW = "\ud83d", "\ude00"


@dataclass
class Delta:
    text: str
    score: float = float("nan")


def browser(app):
    transport = httpx.ASGITransport(app, client=("127.0.0.1", 1))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


async def streamed(mq, *values):
    channel = mq.channel("c")
    channel.consumer(lambda _, ctx: [ctx.emit(value) for value in values] and None)
    handoff = await channel.send(0)
    await mq.drain()
    lines = (await browser(EventStream(handoff)).get("/")).content.decode().splitlines()
    *said, end = [json.loads(line[6:])["value"] for line in lines if line.startswith("data: ")]
    assert end == "completed"
    return said


async def test_the_halves_join_up_in_a_browser(mq):
    said = "".join(await streamed(mq, f"blå\\{HIGH}", f"{LOW}\n"))
    assert said.encode("utf-16", "surrogatepass").decode("utf-16") == "blå\\😀\n"


async def test_no_value_stops_a_stream(mq):
    said = await streamed(mq, Delta(HIGH), {HIGH: (LOW, b"\xff")}, {frozenset([1]): 2})
    assert said == [{"text": HIGH, "score": None}, {HIGH: [LOW, "_w=="]}, {"frozenset({1})": 2}]


@pytest.mark.parametrize("keys", [[], ["zH8qv1X0mT4kLw7bN2cR9sJ5dF3gY6uPaE0iO1xVtQ4="]])
async def test_operators_can_read_a_handoff_that_is_full_of_them(make_mq, app, keys, caplog):
    mq = make_mq(encryption_keys=keys)
    channel = mq.channel("c")

    def fail():
        raise ValueError(HIGH)

    @channel.consumer
    def handle(state, ctx):
        ctx.emit(ctx.step("echo", lambda: state))
        with pytest.raises(ValueError):
            ctx.step("fail", fail)
        raise Reject(ctx.wait("go", Delta, prompt=state).text)

    dead, waiting, cancelled = [await channel.send({HIGH: LOW}) for _ in range(3)]
    await mq.drain()
    assert await dead.signal("go", Delta(HIGH))
    assert await cancelled.cancel(HIGH)
    await mq.drain()
    assert (await failure(dead)).reason == "rejected"
    assert "\\ud83d" in (await failure(dead)).detail
    assert (await failure(cancelled)).detail == "\\ud83d"
    assert HIGH not in caplog.text

    pages = [f"/handoffs/{one.id}" for one in (dead, waiting, cancelled)]
    for page in ("/", "/dead-letters", *pages):
        assert (await browser(mq.console()).get(page)).status_code == 200
    if not keys:
        for words in (["dlq", "list"], *(["show", one.id, "--state"] for one in (dead, waiting))):
            done = await app.command(*words)
            assert done.returncode == 0 and "\\ud83d" in done.stdout, done.stderr
