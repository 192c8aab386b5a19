"""`python -m benchmarks.contenders MODULE ROLE` runs one process of a contender."""

import asyncio
import importlib
import inspect
import json
import os
import sys
import time

import uvloop

from benchmarks.contenders import times


async def produce(module):
    """Takes an order from each line of standard input, and answers when it has been sent."""
    with open(os.environ["BENCH_STATE"]) as file:
        messages = json.load(file)

    async def one_sender(numbers, first, began, gap):
        for number in numbers:
            if gap:
                await asyncio.sleep(began + (number - first) * gap - time.monotonic())
            times[2 * number] = time.monotonic()
            await send({"number": number, "messages": messages})

    async with module.sender() as send:
        while line := await asyncio.to_thread(sys.stdin.readline):
            first, count, gap = json.loads(line)
            order = iter(range(first, first + count)), first, time.monotonic(), gap
            await asyncio.gather(*(one_sender(*order) for _ in range(16)))
            print("sent", flush=True)


module, role = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}"), sys.argv[2]
if role == "daemons":
    print(*module.DAEMONS)
elif inspect.isawaitable(
    work := produce(module) if role == "producer" else getattr(module, role)()
):
    uvloop.run(work)
