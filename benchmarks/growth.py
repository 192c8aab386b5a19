"""What a long history, a long backlog and many handlers cost: `python -m benchmarks.growth`."""

import asyncio
import hashlib
import logging
import statistics
import subprocess
import sys
import time

import httpx

from benchmarks.compare import private_servers
from benchmarks.lineup import OURS
from benchmarks.trial import Trial
from handoff_mq import HandoffMQ
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.records import to_row
from handoff_mq.records.rows import ABSENT, Change, Put
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus
from handoff_mq.store.sources import named_queries
from tests.support import servers

FINISHED = 1_000_000


async def fill(mq):
    """Each has its two records and a short state, written straight to the store."""
    repository = mq._engine.repository()
    now = await repository.now()
    envelope = Envelope("0" * 32, "bench", "old", PayloadRef(bytes(32), 1, 1), now)
    completed = Execution.accepted(envelope, now).changed(status=ExecutionStatus.COMPLETED)
    rows = to_row(Delivery(envelope, DeliveryStatus.DELIVERED, now, 1)), to_row(completed)

    def finished(number):
        handoff_id = hashlib.md5(b"%d" % number).hexdigest()
        own = {"id": handoff_id, "due_at": now - (FINISHED - number) // 3}  # 3,000 a second
        puts = [
            Put(row._replace(body=row.body.replace(b"0" * 32, handoff_id.encode()), **own), ABSENT)
            for row in rows
        ]
        return Change(puts, {(handoff_id, "sent:" + "0" * 64): b"\xf6"})

    for first in range(0, FINISHED, 10_000):
        batch = [finished(number) for number in range(first, first + 10_000)]
        await repository.ask(lambda store, batch=batch: store.write(batch))


async def rows_read_by_a_claim(mq, namespace):
    await asyncio.gather(*map(mq.channel(f"c{time.monotonic_ns()}").send, range(100)))
    [queue] = (await mq._engine.repository().store.heads("live/delivery/pending/c")).due
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = $1"
    async with mq._engine.repository().store._pool.connection() as db, db.transaction():
        before = await db.fetchval(read, f"{namespace}_records")
        await db.fetch(
            named_queries("postgres", namespace)["claim"],
            [queue],
            ["done/delivery/discarded/c/"],
            [100],
            2,
            0,
            True,
        )
        return await db.fetchval(read, f"{namespace}_records") - before


async def slowest_page(mq):
    handoff = await mq.channel("late").send(0, key="k", ttl=0)
    await handoff.status()
    transport, times = httpx.ASGITransport(mq.console()), []
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        lists = "/handoffs", "/handoffs?status=unfinished", "/waits", "/workers", "/dead-letters"
        for path in ("/", "/search?key=k", f"/handoffs/{handoff.id}?state", *lists):
            began = time.perf_counter()
            assert (await client.get(path, follow_redirects=True)).status_code == 200
            times.append(time.perf_counter() - began)
    return max(times)


def status_seconds(trial):
    options, began = ["--store", trial.store, "--namespace", trial.name], time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "handoff_mq", "status", *options])
    return time.perf_counter() - began


def history(entry, urls):
    entry = entry._replace(count=5000)
    with Trial(entry, urls, 20_000) as full:
        mq = HandoffMQ(full.store, namespace=full.name)
        if entry.store == "postgres":
            before = asyncio.run(rows_read_by_a_claim(mq, full.name))
        asyncio.run(fill(mq))
        if entry.store == "postgres":
            after = asyncio.run(rows_read_by_a_claim(mq, full.name))
            print(
                f"a claim of 100 reads {before} rows at first, and {after} with a million finished"
            )
            servers.sql(full.store, "VACUUM ANALYZE")  # as autovacuum would have, along the way
            servers.sql(full.store, "CHECKPOINT")
        page = asyncio.run(slowest_page(mq))
        status = statistics.median(status_seconds(full) for _ in range(3))
        print(f"{entry.store}: status {status:.2f} s, slowest page {page:.2f} s")
        with Trial(entry, urls | {"redis": urls["redis"][:-1] + "1"}, 20_000) as empty:
            full.start(), empty.start()
            ratios = [full.end_to_end()["rate"] / empty.end_to_end()["rate"] for _ in range(3)]
        print(f"{entry.store}: {statistics.median(ratios):.0%} of the rate with a million finished")


def backlog(entry, urls):
    with Trial(entry, urls, 70_000) as trial:
        trial.start()
        first, long, last = (trial.drain(count)["drain"] for count in (5000, 50_000, 5000))
        share, megabytes = 2 * long / (first + last), trial.memory()["memory"]
    print(
        f"{entry.store}: {share:.0%} of the drain rate at 10 times the backlog; {megabytes:.0f} MB"
    )


def slow_handlers(urls):
    def rate(workers, concurrency, seconds, count):
        entry = OURS["postgres"]._replace(variant=f"slow {concurrency} {seconds}", count=count)
        with Trial(entry, urls) as trial:
            trial.start(workers)
            return trial.drain()["drain"], trial.memory()["memory"]

    drained, megabytes = rate(1, 1000, 3, 1000)
    print(
        f"1,000 handlers of 3 s end in {1000 / drained:.1f} s in one worker of {megabytes:.0f} MB"
    )
    one, four = rate(1, 10, 0.1, 500)[0], rate(4, 10, 0.1, 2000)[0]
    print(f"with a 100 ms handler, 4 workers do {four / one:.1f} times the work of one")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # one handoff expires on purpose, for the console to show
    with private_servers() as addresses:
        slow_handlers(addresses)
        for name in sys.argv[1:] or ("postgres", "redis", "sqlite"):
            backlog(OURS[name], addresses)
            history(OURS[name], addresses)
