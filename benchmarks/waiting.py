"""`python -m benchmarks.waiting [STORE...]`: suspended handoffs, joins, and a signal's latency."""

import asyncio
import multiprocessing
import random
import statistics
import sys
import time
from pathlib import Path

from benchmarks import stores
from benchmarks.trial import busy_seconds
from handoff_mq import HandoffMQ

CROWD, DRAINED, ROUNDS, SIGNALS = 100_000, 5000, 7, 100


def declare(url, namespace):
    mq = HandoffMQ(url, namespace=namespace)
    channel, leaves = mq.channel("c"), mq.channel("leaves")
    leaves.consumer(concurrency=256)(echo)

    @channel.consumer(concurrency=256)
    async def handle(state, ctx):
        if state == "wait":
            await ctx.wait("approval", timeout="3d")
        elif isinstance(state, int):
            joins.append(state)
            await ctx.ask_all("all", leaves, range(state))
        return time.time()

    return mq, channel


joins = []


async def echo(number):
    return number


async def send(channel, state, count):
    for at in range(0, count, 1000):
        await asyncio.gather(*(channel.send(state) for _ in range(min(count - at, 1000))))


async def fill(url, status):
    """A namespace that is named after the status of all its handoffs."""
    mq, channel = declare(url, status)
    for _ in range(CROWD // 5000):
        await send(channel, "wait" if status == "suspended" else "plain", 5000)
        await mq.drain()
    assert (await mq.admin.status()).channels[0].executions == {status: CROWD}


async def drain(url, namespace):
    """Handoffs a second, and the process's peak in MB."""
    mq, channel = declare(url, namespace)
    await send(channel, "plain", DRAINED)
    began = time.perf_counter()
    await mq.drain()
    rate = DRAINED / (time.perf_counter() - began)
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return rate, int(peak.split()[1]) / 1024


async def join(url):
    """For each size: the seconds, the machine's CPU seconds, and the most calls of the parent."""
    mq, channel = declare(url, "joins")
    found = {100: [], 1000: []}
    async with mq.running():
        for size in [*found] * ROUNDS:
            joins.clear()
            began, busy = time.time(), busy_seconds()
            ended = await (await channel.send(size)).result()
            found[size].append((ended - began, busy_seconds() - busy, len(joins)))
    return {size: (*medians(runs)[:2], max(run[2] for run in runs)) for size, runs in found.items()}


def serve(url):
    declare(url, "latency")[0].run_sync()


async def pause():
    """Of a random length. A fixed one would always meet the worker's poll at the same point."""
    await asyncio.sleep(random.uniform(0.03, 0.08))


async def latency(url):
    """Median ms until a handler in another process goes on: after a send, and after a signal."""
    _, channel = declare(url, "latency")
    found = []
    for _ in range(SIGNALS):
        waiting = await channel.send("wait")
        while (await waiting.status()).execution != "suspended":
            await asyncio.sleep(0.01)
        await pause()
        began = time.time()
        plain = await (await channel.send("plain")).result() - began
        await pause()
        began = time.time()
        await waiting.signal("approval")
        found.append((1000 * plain, 1000 * (await waiting.result() - began)))
    return medians(found)


def medians(runs):
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def run(work, *arguments):
    return asyncio.run(work(*arguments))


def in_a_fresh_process(work, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, (work, *arguments))


def measure(name, url):
    for size, (seconds, cpu, calls) in in_a_fresh_process(join, url).items():
        print(
            f"{name}: a join of {size:,}: {seconds:.3f} s, {cpu:.3f} CPU s, {calls} calls at most"
        )
    worker = multiprocessing.get_context("spawn").Process(target=serve, args=(url,))
    worker.start()
    try:
        plain, signal = in_a_fresh_process(latency, url)
    finally:
        worker.kill()
    print(f"{name}: {plain:.1f} ms after a send, {signal:.1f} ms after a signal", flush=True)
    for status in ("completed", "suspended"):
        in_a_fresh_process(fill, url, status)
    runs = {"none": [], "completed": [], "suspended": []}
    for number in range(ROUNDS):
        for beside, found in runs.items():
            namespace = f"empty{number}" if beside == "none" else beside
            found.append(in_a_fresh_process(drain, url, namespace))
    for beside, found in runs.items():
        rate, peak = medians(found)
        print(f"{name}: beside {beside}: {rate:,.0f}/s and {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    for store in sys.argv[1:] or stores.NAMES:
        with stores.store(store) as (store_url, _):
            measure(store, store_url)
