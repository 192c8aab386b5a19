"""`python -m benchmarks.tokens [STORE...]`: how long a token takes from a handler to its reader."""

import asyncio
import multiprocessing
import random
import statistics
import sys
import time

from benchmarks import stores
from benchmarks.trial import busy_seconds
from handoff_mq import HandoffMQ

HANDLERS, PER_SECOND, SECONDS = 100, 50, 20


def declare(url):
    mq = HandoffMQ(url, namespace="tokens")
    channel = mq.channel("c")

    @channel.consumer(concurrency=HANDLERS)
    async def talk(state, ctx):
        async def reply():
            began = time.time() + random.random()
            for number in range(PER_SECOND * SECONDS):
                await asyncio.sleep(max(began + number / PER_SECOND - time.time(), 0))
                ctx.emit(repr(time.time()))

        await ctx.step("reply", reply)

    return mq, channel


def serve(url):
    declare(url)[0].run_sync()


async def read(url):
    """Each token's delay in ms, and the cores that the machine used."""
    _, channel = declare(url)

    async def follow(handoff):
        tokens = (event.value async for event in handoff.events() if event.kind == "data")
        return [1000 * (time.time() - float(token)) async for token in tokens]

    while not await channel.readiness():
        await asyncio.sleep(0.1)
    began, busy = time.time(), busy_seconds()
    handoffs = await asyncio.gather(*map(channel.send, range(HANDLERS)))
    delays = [ms for some in await asyncio.gather(*map(follow, handoffs)) for ms in some]
    assert len(delays) == HANDLERS * PER_SECOND * SECONDS
    return delays, (busy_seconds() - busy) / (time.time() - began)


if __name__ == "__main__":
    for name in sys.argv[1:] or stores.NAMES:
        with stores.store(name) as (store_url, _):
            worker = multiprocessing.get_context("spawn").Process(target=serve, args=(store_url,))
            worker.start()
            try:
                found, cores = asyncio.run(read(store_url))
            finally:
                worker.kill()
        p50, p95, p99 = (statistics.quantiles(found, n=100)[at - 1] for at in (50, 95, 99))
        print(f"{name}: p50 {p50:.0f} ms, p95 {p95:.0f} ms, p99 {p99:.0f} ms, {cores:.2f} cores")
