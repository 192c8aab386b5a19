"""A producer: sends its half of the chains, evenly over the run, in every way there is."""

import asyncio
import sys
from contextlib import suppress

from integration.chaos import books
from integration.chaos.agents import business, channels
from integration.chaos.pacing import work_through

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
    chains, book = range(number, count, 2), f"acknowledged-{number}"
    await work_through(chains, book, send, lambda chain: began + seconds * chain / count, 8)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
