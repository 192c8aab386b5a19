"""Plays a script against any context: a real one, or the oracle's, which records nothing.

Each call is given what the calls before it returned. So a wrong answer shows in a later effect.
"""

import asyncio
import zlib
from collections import defaultdict
from contextlib import suppress

from handoff_mq import HandoffFailed, Reject

HANG_SECONDS = 20
worlds = {}
"""By the key that the steps' functions are given."""


class Declined(Exception):
    pass


class World:
    """All that is outside one handoff. It logs effects, and what the handler has received."""

    def __init__(self, key, script):
        worlds[key] = self
        self.key, self.script, self.root = key, script, script.root
        self.log = []
        self.received = {}
        self.open_orders = defaultdict(lambda: [0, 1, 2])
        self.on_record = self.cancel = None

    def act(self, id, value):
        self.log.append(("effect", id, value))
        return mix(id, value)

    async def until_received(self, id):
        """And until the code that has received it has had its turns."""
        async with asyncio.timeout(HANG_SECONDS):
            while id and id not in self.received:
                await asyncio.sleep(0.001)
        for _ in range(20 if id else 0):
            await asyncio.sleep(0)

    async def receive(self, id, *, may_fail=True):
        if id not in self.received:
            self.received[id] = None
            self.log.append(("received", id, None))
            if self.on_record:
                await self.on_record(may_fail)


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


def act(key, id, value, outcome="answers", after=""):
    if outcome == "declines":
        raise Declined(id)
    return [key, id, worlds[key].act(id, value)]


async def act_later(key, id, value, outcome="answers", after=""):
    await asyncio.sleep(value % 3 / 1000)
    if outcome == "cancels":
        await worlds[key].cancel()
    if outcome in ("hangs", "cancels"):
        await asyncio.sleep(HANG_SECONDS)
    await worlds[key].until_received(after)
    return act(key, id, value, outcome)


def close_order(key, id, order):
    worlds[key].open_orders[id].remove(order)
    worlds[key].act(f"{id}/{order}", order)


def take_back(done):
    key, id, value = done
    worlds[key].act(f"undo {id}", value)


async def answer(state, ctx):
    """The handler of an ask's child."""
    with suppress(Declined):
        return (await ctx.step("answer", act, *state))[2]
    raise Reject("declined")


class Play:
    """One call of a generated handler."""

    def __init__(self, ctx, world, child):
        self._ctx, self._world, self._child = ctx, world, child

    async def run(self):
        try:
            return await self._play(self._world.root, 0, "")
        except asyncio.CancelledError:
            for name in ("tidy", "tidy more"):
                await self._ctx.step(name, act, self._world.key, name, 0)
                await self._world.receive(name, may_fail=False)
            raise

    async def _play(self, node, value, round):
        plays = [lambda c=child: self._play(c, value, round) for child in node.children]
        match node.kind:
            case "sequence":
                for child in node.children:
                    value = await self._play(child, value, round)
                return value
            case "loop":
                for number in range(2):
                    with self._ctx.scope(f"{node.name} {number}"):
                        value = await self._play(node.children[0], value, f"{round}{number}:")
                return mix(value, node.argument)
            case "patch":
                return await plays[0]() if await self._ctx.patched("new") else value
            case "gather":
                return mix(*await asyncio.gather(*(play() for play in plays)))
            case "group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(play()) for play in plays]
                return mix(*(task.result() for task in tasks))
            case "race" | "order":
                return await _race(plays, until_all=node.kind == "order")
            case "timeout":
                return await asyncio.wait_for(plays[0](), 0.03)
            case "try":
                try:
                    return await plays[0]()
                except (Declined, HandoffFailed, TimeoutError):
                    await self._world.receive(
                        f"{round}error of {next(n.id for n in node.walk() if n.id)}"
                    )
                    return await plays[1]()
            case "reject":
                raise Reject("as planned")
            case "shrinking":
                return await self._close_orders(node, round + node.id) or value
        value = await self._call(node, round, mix(value, node.argument))
        await self._world.receive(round + node.id)
        return value

    async def _close_orders(self, node, id):
        """Reads the open ones outside any step, so each replay finds fewer."""
        for order in list(self._world.open_orders[id]):
            await self._ctx.step(f"{node.id} {order}", close_order, self._world.key, id, order)
            await self._world.receive(f"{id}/{order}")

    async def _call(self, node, round, value):
        ctx, key, id = self._ctx, self._world.key, round + node.id
        outcome, after = node.outcome, node.after and round + node.after
        match node.kind:
            case "sleep":
                return await ctx.sleep(node.name, "1h") or value
            case "ask":
                self._world.log.append(("begun", id, value))
                return await ctx.ask(node.name, self._child, [key, id, value, outcome])
            case "wait" | "expiring wait":
                timeout = None if node.kind == "wait" else "1h"
                prompt = [id, value, outcome, after]
                return await ctx.wait(node.name, int, prompt=prompt, timeout=timeout)
            case "drift":  # as a price that is read outside a step
                value += id in self._world.received
        self._world.log.append(("begun", id, value))
        options = {"repeat": node.repeat, "undo": take_back if node.has_undo else None}
        if node.style == "lambda":
            call = [lambda: act_later(key, id, value, outcome, after)]
        else:
            call = [act if node.style == "def" else act_later, key, id, value, outcome, after]
        return (await ctx.step(node.name, *call, **options))[2]


async def _race(plays, *, until_all):
    """The winner's place counts, as well as the values."""
    tasks = [asyncio.create_task(play()) for play in plays]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners = [(at, task.result()) for at, task in enumerate(tasks) if task in done]
        return mix(winners, [await task for task in tasks] if until_all else None)
    finally:
        for task in tasks:
            task.cancel()
