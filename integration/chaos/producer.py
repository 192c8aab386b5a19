"""A producer: sends its half of the chains, evenly over the run, in every way there is."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path

from integration.chaos import books
from integration.chaos.agents import business, channels

plan = channels["plan"]
ROLLED_BACK_FROM = 10_000_000


class Rollback(Exception):
    pass


@plan.publisher(key=lambda chain: chain)
async def publish(chain):
    return books.state_for(chain)


async def send(chain):
    state = books.state_for(chain)
    if chain % 20 in (4, 5):
        await publish(chain)
    elif chain % 20 in (10, 11):
        with suppress(Rollback):
            async with business.writing("rolled back", chain, "") as tx:
                await plan.send(books.state_for(ROLLED_BACK_FROM + chain), tx=tx)
                raise Rollback
        async with business.writing("order", chain, "") as tx:
            await plan.send(state, key=chain, tx=tx)
    else:
        await plan.send(state, key=chain, ttl=1.5 if chain % 100 in (16, 17) else None)


async def main(number, count, began, seconds):
    book = f"acknowledged-{number}"
    done = {chain for (chain,) in books.read(".", book)}
    waiting = (chain for chain in range(number, count, 2) if chain not in done)

    async def sender():
        gate = -1
        for chain in waiting:
            await asyncio.sleep(began + seconds * chain / count - time.time())
            while chain > gate and chain > (gate := int(Path("gate").read_text())):
                await asyncio.sleep(0.1)
            while True:
                try:
                    await send(chain)
                    break
                except Exception as error:  # ours, or any of the drivers'
                    print(chain, repr(error)[:200])
                    await asyncio.sleep(0.3)
            books.write(book, chain)

    await asyncio.gather(*(sender() for _ in range(8)))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
