"""How a process that sends keeps abreast of the faults, and goes on after it was killed."""

import asyncio
import time
from pathlib import Path

from integration.chaos import books


async def work_through(numbers, book, send, due_at, at_once):
    """Sends each number that is not in the book, once it is due and the rig has let it through."""
    done = {number for (number,) in books.read(".", book)}
    waiting = (number for number in numbers if number not in done)

    async def sender():
        gate = -1
        for number in waiting:
            await asyncio.sleep(due_at(number) - time.time())
            while number > gate and number > (gate := int(Path("gate").read_text())):
                await asyncio.sleep(0.1)
            while True:
                try:
                    await send(number)
                    break
                except Exception as error:  # ours, or any of the drivers'
                    print(number, repr(error)[:200], flush=True)
                    await asyncio.sleep(0.3)
            books.write(book, number)

    await asyncio.gather(*(sender() for _ in range(at_once)))
