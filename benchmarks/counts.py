"""`python -m benchmarks.counts [--profile] [STORE]...`: what one handoff costs, in counts.

Unlike times, these hardly change from run to run. The sender, relay and worker share this process.
"""

import argparse
import asyncio
import sys
import tempfile
import threading
import uuid
from collections import Counter
from contextlib import ExitStack

import uvloop

from benchmarks.trial import conversation, empty_store
from benchmarks.workloads import Conversation
from handoff_mq import HandoffMQ
from handoff_mq.records.queues import Queue
from handoff_mq.store import make_store
from integration import servers

HANDOFFS, SENDERS = 4000, 16
STORE_CALLS = ("write", "claim", "renew", "read", "load", "scan", "heads", "count", "announce")


class Calls:
    """Python and C calls on every thread, as `cProfile` counts them."""

    def __init__(self):
        self.by_function, self.is_counting = Counter(), False
        threading.setprofile(self._see)

    def _see(self, frame, event, function):
        if self.is_counting and event == "call":
            code = frame.f_code
            self.by_function[f"{code.co_filename.rpartition('/')[2]}:{code.co_qualname}"] += 1
        elif self.is_counting and event == "c_call":
            self.by_function[f"{function.__qualname__} in {frame.f_code.co_qualname}"] += 1

    async def during(self, work):
        self.by_function, self.is_counting = Counter(), True
        sys.setprofile(self._see)
        await work
        sys.setprofile(None)
        self.is_counting = False
        return self.by_function


class Traffic:
    """What is asked of any store of one class."""

    def __init__(self, patches, cls):
        self.counts = Counter()
        for name in STORE_CALLS:
            patches.callback(setattr, cls, name, getattr(cls, name))
            setattr(cls, name, self._counting(name, getattr(cls, name)))

    def _counting(self, name, method):
        async def call(store, *arguments, **options):
            reply = await method(store, *arguments, **options)
            rows = len(reply) if name == "claim" else 0
            if name == "write":
                queues = [put.row.queue for change in arguments[0] for put in change.puts]
                rows = sum(not Queue.named(queue).is_transient for queue in queues)
            is_lazy = name == "claim" and not arguments[-1] and "Postgres" in type(store).__name__
            self.counts.update(trips=1, rows=rows, syncs=bool(rows) and not is_lazy)
            return reply

        return call


async def measure(calls, url, broker):
    mq = HandoffMQ(url, broker, namespace=f"c{uuid.uuid4().hex[:10]}")
    channel, messages = mq.channel("bench", Conversation), conversation(1024)
    syncs_at_start = []

    @channel.consumer(concurrency=256)
    async def handle(state):
        if state["number"] < 0:
            syncs_at_start.append(traffic.counts["syncs"])

    async def send_all(count):
        async def sender(numbers):
            for number in numbers:
                await channel.send({"number": number, "messages": messages})

        numbers = iter(range(count))
        await asyncio.gather(*(sender(numbers) for _ in range(SENDERS)))

    with ExitStack() as patches:
        traffic = Traffic(patches, type(make_store(mq._engine.settings)))
        await send_all(SENDERS)
        await mq.drain()
        traffic.counts.clear()
        sending = await calls.during(send_all(HANDOFFS))
        handling = await calls.during(mq.drain())
        trips, rows = traffic.counts["trips"], traffic.counts["rows"]
        async with mq.running():
            await asyncio.sleep(0.5)
            traffic.counts.clear()
            await (await channel.send({"number": -1, "messages": messages})).result(30)
    await mq.close()
    syncs = syncs_at_start[0] + (broker != "embedded")
    return sending, handling, trips / HANDOFFS, rows / HANDOFFS, syncs


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("stores", nargs="*", default=["postgres", "redis", "sqlite"])
    parser.add_argument("--profile", action="store_true", help="list the commonest calls")
    options, calls = parser.parse_args(), Calls()
    print("| | Calls to send | Calls to relay and handle | Round trips | Rows written | Syncs |")
    print("|---" * 6 + "|")
    for kind in options.stores:
        with ExitStack() as stack:
            url, broker = None, "embedded"
            if kind != "sqlite":
                server = servers.Postgres if kind == "postgres" else servers.Redis
                url = stack.enter_context(server()).url
                broker = stack.enter_context(servers.RabbitMQ()).url
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            url = stack.enter_context(empty_store(kind, url, "counts", folder))
            *phases, trips, rows, syncs = uvloop.run(measure(calls, url, broker))
        totals = " | ".join(f"{phase.total() / HANDOFFS:.0f}" for phase in phases)
        print(f"| {kind} | {totals} | {trips:.2f} | {rows:.1f} | {syncs} |")
        for phase in phases if options.profile else ():
            common = [(f, n / HANDOFFS) for f, n in phase.most_common() if n > HANDOFFS / 3]
            print("; ".join(f"{count:.1f} {name}" for name, count in common), file=sys.stderr)


if __name__ == "__main__":
    main()
