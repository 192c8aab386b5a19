"""`python -m benchmarks.histories [STORE...]`: what a history takes, and what encryption costs."""

import asyncio
import sqlite3
import statistics
import sys
import time
from contextlib import closing
from uuid import uuid4

import uvloop

from benchmarks import prose, stores
from handoff_mq import HandoffMQ
from handoff_mq.store.sqlite.store import SqliteStore

TURNS, TURN_BYTES, ROUNDS, SENDERS = 50, 20_000, 5, 16
COSTS = {"1 KiB": (1 << 10, 4000), "1 MiB": (1 << 20, 48)}


async def grow(mq, way, turns):
    channel = mq.channel("c", order_by=(lambda _: "one key") if way == "order key" else None)

    @channel.consumer
    async def handle(said, ctx):
        if way == "steps":
            for count in range(len(turns)):
                await ctx.step(f"turn {count}", lambda count=count: turns[: count + 1])
        elif way != "order key" and len(said) < len(turns):
            ctx.send_on_complete(channel, turns[: len(said) + 1])

    for count in range(len(turns)) if way == "order key" else [0]:
        await channel.send(turns[: count + 1])
    await mq.drain()
    await mq.close()


def measure_history(way, turns):
    """The file's pages in use, and the bytes that were written to it, against the final state."""
    written, write = [], SqliteStore.write

    async def counting(store, changes):
        written.extend(c.size + sum(len(put.row.body) for put in c.puts) for c in changes)
        return await write(store, changes)

    with stores.store("sqlite") as (url, _):
        SqliteStore.write = counting
        uvloop.run(grow(HandoffMQ(url), way, turns))
        SqliteStore.write = write
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            names = "page_count", "freelist_count", "page_size"
            pages, free, size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    final = sum(map(len, turns))
    return (pages - free) * size / final, sum(written) / final


async def rate(url, keys, text, count):
    """Sent, and then drained, in one process. Each handler records a step and returns a result."""
    mq = HandoffMQ(url, namespace=f"h{uuid4().hex[:10]}", encryption_keys=keys)
    channel, numbers = mq.channel("c"), iter(range(count))

    async def think():
        return text[:1024]

    @channel.consumer(concurrency=64)
    async def handle(state, ctx):
        return await ctx.step("think", think)

    async def sender():
        for number in numbers:
            await channel.send([number, text])

    await mq.admin.migrate()
    began = time.perf_counter()
    await asyncio.gather(*(sender() for _ in range(SENDERS)))
    await mq.drain()
    seconds = time.perf_counter() - began
    await mq.close()
    return count / seconds


def main():
    text = " ".join(prose.paragraphs(1 << 20))
    turns = [text[at * TURN_BYTES : (at + 1) * TURN_BYTES] for at in range(TURNS)]
    cases = {way: (way, turns) for way in ("chain", "steps", "order key")}
    cases["340 KB through 20 agents"] = "chain", [text[:340_000], *(t[:100] for t in turns[-19:])]
    for name, case in cases.items():
        print("{}: {:.2f} times stored, {:.2f} times written".format(name, *measure_history(*case)))
    for store in sys.argv[1:] or stores.NAMES:
        with stores.store(store) as (url, _):
            for name, (size, count) in COSTS.items():
                runs = [
                    [uvloop.run(rate(url, keys, text[:size], count)) for keys in ([], ["k" * 32])]
                    for _ in range(ROUNDS)
                ]
                plain, encrypted = map(statistics.median, zip(*runs, strict=True))
                said = f"plain {plain:,.0f}/s, encrypted {encrypted:,.0f}/s"
                print(f"{store}, {name}: {said}, {encrypted / plain:.0%}", flush=True)


if __name__ == "__main__":
    main()
