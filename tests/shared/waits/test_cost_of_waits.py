"""What waits cost as they grow in number, counted in round trips, rows and bytes."""

import asyncio

from handoff_mq import SchemaError
from tests.support import traffic
from tests.support.waiting import result


async def test_a_gather_of_asks_is_not_written_again_for_each_that_ends(mq, monkeypatch):
    seen = traffic.watch(mq, monkeypatch)
    parents, children = mq.channel("parents"), mq.channel("children")

    @children.consumer
    async def child(n):
        return n

    @parents.consumer
    async def parent(count, ctx):
        return await asyncio.gather(*(ctx.ask(f"ask {n}", children, n) for n in range(count)))

    handoff = await parents.send(500)
    await mq.drain()
    assert await result(handoff) == list(range(500))
    assert seen.bytes_written < 500 * 10_000  # the open waits alone would make 500 * 17,000


async def test_a_crowd_of_waits_returns_in_the_order_in_which_they_ended(mq):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        async def hear(n):
            heard.append(await ctx.wait(f"w{n}"))

        heard = []
        await asyncio.gather(*map(hear, range(40)))
        return heard

    handoff = await channel.send(0)
    await mq.drain()
    for n in reversed(range(40)):
        await handoff.signal(f"w{n}", n)
        await asyncio.sleep(0.003)  # the store's clock counts milliseconds
    await mq.drain()
    assert await result(handoff) == list(reversed(range(40)))


async def test_a_wait_that_begins_amid_a_crowd_returns_when_its_signal_came(mq):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        async def hear(*names):
            for name in names:
                heard.append(await ctx.wait(f"w{name}"))

        heard = []
        await asyncio.gather(hear(0, 3), *(hear(n) for n in range(1, 40) if n != 3))
        return heard

    handoff = await channel.send(0)
    await mq.drain()
    for n in range(40):
        await handoff.signal(f"w{n}", n)
        await asyncio.sleep(0.003)
    await mq.drain()
    assert await result(handoff) == list(range(40))


async def test_a_failure_that_ends_no_wait_has_no_sibling_read(mq, monkeypatch):
    seen = traffic.watch(mq, monkeypatch)
    parents, children = mq.channel("parents"), mq.channel("children")
    parents.consumer(
        lambda _, ctx: ctx.ask_all("all", children, range(200), return_exceptions=True)
    )
    handoff = await parents.send(0)
    await mq.drain()
    *_, last = [one.id for one in await mq.admin.chain(handoff.id) if one.id != handoff.id]
    await mq.admin.cancel(last)
    seen.reset()
    await mq.drain()
    assert seen.items_read < 100


async def test_signals_that_come_together_share_their_reads_and_writes(mq, monkeypatch):
    seen = traffic.watch(mq, monkeypatch)

    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        return await asyncio.gather(*(ctx.wait(f"w{n}", int) for n in range(100)))

    handoff = await channel.send(0)
    await mq.drain()
    seen.reset()
    offers = [("w0", "no number"), *((f"w{n % 100}", n) for n in range(200))]
    misfit, *won = await asyncio.gather(
        *(handoff.signal(*offer) for offer in offers), return_exceptions=True
    )
    assert isinstance(misfit, SchemaError) and won == [True] * 100 + [False] * 100
    assert seen.round_trips < 30
    await mq.drain()
    assert await result(handoff) == list(range(100))


async def test_waits_that_time_out_together_share_their_writes(mq, monkeypatch):
    seen = traffic.watch(mq, monkeypatch)

    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        waits = (ctx.wait(f"w{n}", timeout=0) for n in range(200))
        return {type(one).__name__ for one in await asyncio.gather(*waits, return_exceptions=True)}

    handoff = await channel.send(0)
    await mq.drain()
    assert await result(handoff) == {"TimeoutError"}
    assert seen.calls["write"] < 120


async def test_a_wake_takes_no_more_round_trips_for_past_signals_and_children(mq, monkeypatch):
    seen = traffic.watch(mq, monkeypatch)
    parents, children = mq.channel("parents"), mq.channel("children")
    children.consumer(lambda n: str(n) * (40_000 if n % 4 == 0 else 1))

    @parents.consumer
    async def parent(turns, ctx):
        heard = [await ctx.ask(f"ask {n}", children, await ctx.wait(f"{n}")) for n in range(turns)]
        await ctx.wait("last")
        return [text[0] for text in heard]

    trips = []
    for turns in (2, 30):
        handoff = await parents.send(turns)
        await asyncio.gather(*(handoff.signal(f"{n}", n) for n in range(turns)))
        await mq.drain()
        await handoff.signal("last")
        seen.reset()
        await mq.drain()
        trips.append(seen.calls["load"] + seen.calls["read"])
        assert await result(handoff) == [str(n)[0] for n in range(turns)]
    assert trips[1] <= trips[0] + 5
