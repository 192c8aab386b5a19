"""The work that agents do: parallel and fallback steps, joins, approvals, errands and chats."""

import asyncio
import random
import time
from contextlib import suppress

from integration.chaos import books, cases
from integration.chaos.agents import business, mq

channels = {name: mq.channel(name) for name in ("research", "approval", "errand", "profile")}
channels["chat"] = mq.channel("chat", order_by=lambda state: state["case"])
part, favour, archive = mq.channel("part"), mq.channel("favour"), mq.channel("archive")
limits = {
    "seats": mq.limit("seats", concurrency=cases.SEATS),
    "calls": mq.limit("calls", rate=f"{cases.CALLS_A_SECOND}/s"),
}
OPTIONS = {"concurrency": 16, "max_attempts": 12, "backoff": 0.2}


class Call:
    """One call of a handler. A step's value is a new random number each time that it runs."""

    def __init__(self, state, ctx):
        self.case, self._turn, self._ctx = state["case"], state["turn"], ctx
        self._began = self._asked = time.time()

    async def step(self, name, function=None, **options):
        self._asked = time.time()
        value = await self._ctx.step(name, function or self.think, name, **options)
        self.got(name, value)
        return value

    def got(self, name, value):
        books.write("got", self.case, name, value, time.time())

    async def think(self, name):
        books.write("ran", self.case, name, self._began)
        await asyncio.sleep(0.005)
        return random.getrandbits(48)

    async def refuse(self, name):
        raise LookupError(await self.think(name))

    async def stream(self, name):
        value = await self.think(name)
        for number in range(3):
            self._ctx.emit([value, number])
            await asyncio.sleep(0.03)
        return value

    async def occupy(self, name):
        started = time.time()
        try:
            await asyncio.sleep(0.03)
            return await self.think(name)
        finally:
            books.write("used", name, self._asked, started, time.time())

    async def act(self, name):
        books.write("started", self.case, name)
        await asyncio.sleep(0.1)

    async def finish(self):
        async with business.writing("case", self.case, self._turn, self._began, time.time()) as tx:
            await self._ctx.complete(tx=tx)


@channels["research"].consumer(**OPTIONS, per_tenant=12)
async def research(state, ctx):
    call = Call(state, ctx)
    await asyncio.gather(call.step("read"), call.step("search"), call.step("draft", call.stream))
    try:
        await call.step("first choice", call.refuse)
    except LookupError as refusal:
        await call.step("second choice")
        call.got("first choice", str(refusal))  # which stands only once its fallback is recorded
    timeout = 0.5 if call.case % 20 == 3 else None
    answers = await ctx.ask_all(
        "parts", part, cases.parts_of(call.case), timeout=timeout, return_exceptions=bool(timeout)
    )
    books.write("ended", call.case, "parts", [one if type(one) is int else None for one in answers])
    if limit := {0: "seats", 5: "calls"}.get(call.case % 10):
        await call.step(limit, call.occupy, uses=limits[limit])
    if timeout:
        await ctx.sleep("so that all of it is replayed", 0.3)
    await call.finish()


@part.consumer(concurrency=256)
async def answer(number):
    return random.getrandbits(48)


@channels["approval"].consumer(**OPTIONS)
async def approve(state, ctx):
    call, verdict = Call(state, ctx), None
    with suppress(TimeoutError):
        verdict = await ctx.wait("verdict", int, timeout=0.8, prompt=state["secret"])
    books.write("ended", call.case, "verdict", verdict)
    await ctx.sleep("so that all of it is replayed", 0.3)
    await call.finish()


@channels["errand"].consumer(**OPTIONS)
async def run_errand(state, ctx):
    """Before each write that lets something start, it notes that this write is yet to come."""
    call = Call(state, ctx)
    books.write("started", call.case, "handler")
    for name in ("pack", "post"):
        books.write("not yet", call.case, name, time.time())
        await ctx.step(name, call.act, name, repeat=False)
        await asyncio.sleep(0.1)
    books.write("not yet", call.case, "child", time.time())
    await ctx.ask("child", favour, call.case)
    await call.finish()


@favour.consumer(**OPTIONS)
async def do_favour(case):
    books.write("started", case, "child")
    await asyncio.sleep(0.3)


@channels["chat"].consumer(**OPTIONS)
async def reply(state, ctx):
    call = Call(state, ctx)
    books.write("turns", call.case, state["turn"], time.time())
    if state != cases.state_for(call.case, state["turn"]):
        books.write("altered", call.case)
    if (call.case // 5 + state["turn"]) % 16 == 0 and ctx.attempt == 1:
        raise ConnectionError("the model is busy")
    await call.finish()


@channels["profile"].consumer(**OPTIONS)
async def learn(state, ctx):
    ctx.emit(await ctx.step("recall", asyncio.sleep, 0.1, state["secret"]))
    ctx.send_on_complete(archive, state, key=state["case"])
    return state["secret"]


@archive.consumer(**OPTIONS)
async def file_away(state, ctx):
    await ctx.wait("never", prompt=state["secret"])
