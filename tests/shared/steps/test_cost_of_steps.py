"""What steps cost, counted in round trips and in what is read."""

import asyncio

from tests.support import traffic
from tests.support.waiting import result


async def echo(value):
    return value


async def test_parallel_steps_are_recorded_in_a_few_writes(mq, monkeypatch):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        seen.reset()
        steps = (ctx.step(f"s{n}", echo, n, repeat=n % 2) for n in range(100))
        assert await asyncio.gather(*steps) == list(range(100))
        return seen.calls["write"]

    handoff, seen = await channel.send(0), traffic.watch(mq, monkeypatch)
    await mq.drain()
    assert await result(handoff) <= 20
