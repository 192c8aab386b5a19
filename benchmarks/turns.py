"""`python -m benchmarks.turns [STORE...]`: order keys, tenants and limits.

The store `rabbitmq` is PostgreSQL with that broker, and also measures a flood.
"""

import asyncio
import bisect
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack
from uuid import uuid4

from benchmarks import stores
from benchmarks.waiting import in_a_fresh_process, run
from handoff_mq import HandoffMQ
from integration import servers

ROUNDS, DRAINED, CONVERSATIONS, CROWD, FLOOD = 5, 10_000, 1000, 100_000, 50_000
LIMIT_SECONDS = 20
LIMITS = {
    "200/s": ({"rate": "200/s"}, 50),
    "20/s, most steps suspended": ({"rate": "20/s"}, 200),
    "20,000 tokens/s, estimates 50% too high": ({"tokens": "20k/s"}, 50),
    "8 at once, of 100 ms": ({"concurrency": 8}, 20),
    "8 at once, most steps suspended": ({"concurrency": 8}, 400),
}


def connect(urls, namespace=None):
    return HandoffMQ(*urls, namespace=namespace or f"t{uuid4().hex[:8]}")


async def send(count, one):
    for at in range(0, count, 1000):
        await asyncio.gather(*map(one, range(at, min(at + 1000, count))))


async def nothing(state):
    pass


async def drain_rate(urls, is_ordered, other_keys=0):
    """`other_keys` lines wait beside the backlog, behind heads that are delayed."""
    mq = connect(urls)
    channel = mq.channel("c", order_by=(lambda key: key) if is_ordered else None)
    channel.consumer(concurrency=256)(nothing)
    await send(other_keys, lambda n: channel.send(f"other {n}", delay="1d"))
    await mq.drain()
    await send(DRAINED, lambda n: channel.send(n % CONVERSATIONS))
    began = time.perf_counter()
    await mq.drain()
    return DRAINED / (time.perf_counter() - began)


async def tenant_rate(urls, tenants):
    """Of the first handoffs of a backlog that is in its tenants' lines already."""
    mq, times, enough = connect(urls), [], asyncio.Event()
    channel = mq.channel("c")

    @channel.consumer(concurrency=10)
    async def handle(state):
        times.append(time.perf_counter())
        if len(times) == DRAINED // 2:
            enough.set()

    await mq.admin.pause("c")
    await send(CROWD, lambda n: channel.send(n, tenant=n % tenants))
    async with mq.running():
        repository = mq._engine.repository()
        while any(
            q.kind in ("delivery", "consumer") and not q.place
            for q in (await repository.survey("live")).heads
        ):
            await asyncio.sleep(0.5)
        await mq.admin.resume("c")
        await enough.wait()
    return (len(times) - 1) / (times[-1] - times[0])


async def use_limit(urls, namespace, name, until):
    options, slots = LIMITS[name]
    mq, starts = connect(urls, namespace), []
    limit = mq.limit("api", **options)

    async def call():
        began = time.time()
        await asyncio.sleep(0.1)
        starts.append((began, time.time()))

    @mq.channel("c").consumer(concurrency=slots)
    async def handle(state, ctx):
        uses = limit.tokens(150, actual=lambda _: 100) if "tokens" in options else limit
        await ctx.step("call", call, uses=uses)

    async with mq.running(grace=0):
        await asyncio.sleep(until - time.time())
    return starts


async def fill(urls, namespace, count):
    await send(count, connect(urls, namespace).channel("c").send)


def measure_limit(urls, name):
    """Two workers. Returns the share of the limit that was used, and the most at any time."""
    namespace, options = f"t{uuid4().hex[:8]}", LIMITS[name][0]
    allowed = options.get("concurrency") or (20 if options.get("rate") == "20/s" else 200)
    in_a_fresh_process(fill, urls, namespace, {8: 2400, 20: 1000, 200: 6000}[allowed])
    job = use_limit, urls, namespace, name, time.time() + LIMIT_SECONDS + 5
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        spans = sorted(span for some in pool.starmap(run, [job, job], 1) for span in some)
    starts, first = [began for began, _ in spans], spans[0][0]
    if "concurrency" in options:
        ends = sorted(ended for _, ended in spans)
        most = max(n + 1 - bisect.bisect(ends, at) for n, at in enumerate(starts))
        busy = sum(ended - began for began, ended in spans if began < first + LIMIT_SECONDS)
        return busy / LIMIT_SECONDS / allowed, most, allowed
    most = max(bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts))
    return bisect.bisect(starts, first + LIMIT_SECONDS) / LIMIT_SECONDS / allowed, most, allowed


async def flood(urls, by):
    """The seconds until a quiet handoff runs, and how many of the flood, of 1 s each, ran first."""
    mq, started = connect(urls), []
    channel = mq.channel("c", order_by=(lambda name: name) if by == "conversation" else None)

    @channel.consumer
    async def handle(name):
        started.append(name)
        await asyncio.sleep(name == "noisy")

    def one(name):
        return channel.send(name, tenant=name if by == "tenant" else None)

    await send(FLOOD, lambda _: one("noisy"))
    quiet, began = await one("quiet"), time.perf_counter()
    async with mq.running(grace=0):
        await quiet.result()
        return time.perf_counter() - began, started.index("quiet")


def median_of(*jobs, rounds=ROUNDS):
    runs = [[in_a_fresh_process(*job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def measure(name, urls, parts):
    def say(text):
        print(f"{name}: {text}", flush=True)

    if "order" in parts:
        plain, ordered = median_of((drain_rate, urls, False), (drain_rate, urls, True))
        say(f"unordered {plain:,.0f}/s, ordered {ordered:,.0f}/s, {ordered / plain:.0%}")
    if "crowds" in parts:
        few, many = median_of(*((drain_rate, urls, True, n) for n in (10, CROWD)), rounds=3)
        say(f"beside 10 order keys {few:,.0f}/s, beside {CROWD:,} {many:,.0f}/s")
        few, many = median_of(*((tenant_rate, urls, n) for n in (10, CROWD)), rounds=3)
        say(f"among 10 tenants {few:,.0f}/s, among {CROWD:,} {many:,.0f}/s")
    for limit in LIMITS if "limits" in parts else ():
        used, most, allowed = measure_limit(urls, limit)
        say(f"{limit}: {used:.0%} used, at most {most} of {allowed}")
    for by in ("tenant", "conversation") if "flood" in parts else ():
        seconds, before = in_a_fresh_process(flood, urls, by)
        say(f"behind {FLOOD:,} of one {by}: {seconds:.1f} s, after {before} of them")


if __name__ == "__main__":
    chosen = [word.removeprefix("--") for word in sys.argv[1:] if word.startswith("--")]
    for store in [w for w in sys.argv[1:] if w[0] != "-"] or (*stores.NAMES, "rabbitmq"):
        with ExitStack() as stack:
            has_broker = store == "rabbitmq"
            url, _ = stack.enter_context(stores.store("postgres" if has_broker else store))
            broker = stack.enter_context(servers.RabbitMQ()).url if has_broker else "embedded"
            usual = ["order", "flood"] if has_broker else ["order", "crowds", "limits"]
            measure(store, (url, broker), chosen or usual)
