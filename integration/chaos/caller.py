"""The application in front of the agents: it opens cases, signals, cancels, follows and erases."""

import asyncio
import random
import sys
import time

from integration.chaos import books, cases
from integration.chaos.casework import archive, channels, mq
from integration.chaos.pacing import work_through

_readers = set()


async def research(case, channel):
    handoff = await channel.send(cases.state_for(case), key=case, tenant=case % 7)
    if case % 40 == 8 and len(_readers) < 20:
        _readers.add(reader := asyncio.create_task(follow(case, handoff)))
        reader.add_done_callback(_readers.discard)


async def follow(case, handoff):
    heard, cursor = [], None
    while True:
        try:
            async for event in handoff.events(after=cursor):
                if event.kind == "end":
                    return books.write("heard", case, event.value, [one.value for one in heard])
                if event.kind == "data":
                    heard.append(event)
                else:
                    heard = [e for e in heard if e.step != event.step or e.cursor < event.value]
                cursor = event.cursor
        except Exception as error:
            print(case, repr(error)[:200])
            await asyncio.sleep(0.3)


async def approval(case, channel):
    """Signals come before the send, at any time, or in pairs just as the timeout does."""

    async def tell():
        books.write("told", case, value := random.getrandbits(48), None)
        has_won = await channel.handoff(case).signal("verdict", value, early=True)
        books.write("told", case, value, has_won)

    if case % 40 == 2:
        await tell()
    handoff = await channel.send(cases.state_for(case), key=case)
    await asyncio.sleep(random.uniform(0.2, 0.7))
    if case % 10 == 2:
        return await tell()
    for _ in range(10):
        if waits := await handoff.waits():
            at = waits[0].until.timestamp() + random.uniform(-0.05, 0.02)
            await asyncio.sleep(at - time.time())
            break
        await asyncio.sleep(0.4)
    await asyncio.gather(tell(), tell())


async def errand(case, channel):
    """A cancel comes before the send, during its delay, or anywhere in the handler."""

    async def cancel():
        books.write("cancels", case, None, None)
        books.write("cancels", case, await channel.handoff(case).cancel(early=True), time.time())

    if case % 50 == 4:
        await cancel()
    delay = 1 if case % 50 == 14 else 0
    books.write("not yet", case, "handler", time.time() + 0.9 * delay)
    await channel.send(cases.state_for(case), key=case, delay=delay)
    await asyncio.sleep(random.uniform(0, 1.2))
    await cancel()


async def chat(case, channel):
    for turn in range(cases.TURNS):
        await channel.send(cases.state_for(case, turn), key=f"{case}/{turn}")


async def profile(case, channel):
    handoff = await channel.send(cases.state_for(case), key=case, subject=case)
    await asyncio.sleep(random.uniform(0, 0.6))
    while (await mq.admin.erase(case)).unfinished:
        await asyncio.sleep(0.3)
    shown = [await mq.admin.show(one.id, state=True) for one in (handoff, archive.handoff(case))]
    books.write("erased", case, cases.SECRET in repr(shown))


CALLS = {call.__name__: call for call in (research, approval, errand, chat, profile)}


async def open_case(case):
    await CALLS[kind := cases.kind_of(case)](case, channels[kind])


async def main(count, began, seconds):
    numbers = range(count)
    await work_through(numbers, "opened", open_case, lambda n: began + seconds * n / count, 48)
    await asyncio.gather(*_readers)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
