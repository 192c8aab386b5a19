"""The life of a handoff that asks, sleeps, times out, is approved, and is at last cancelled."""

import asyncio
import json

from handoff_mq import HandoffMQ
from handoff_mq.brokers import make_transport
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support.waiting import until, until_status


class WaitingLife:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1)
        self.parents, self.kids = self.mq.channel("c"), self.mq.channel("kid")
        self.parents.consumer(self.parent)
        self.kids.consumer(self.kid)
        self.handoff, ours = self.parents.handoff("k"), self.mq._engine.settings
        self.effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def parent(self, state, ctx):
        seen = [await ctx.ask_all("both", self.kids, [1, 2])]
        await ctx.sleep("nap", "400ms")
        try:
            await ctx.wait("never", timeout="400ms")
        except TimeoutError:
            seen.append(await ctx.wait("approval", bool))
        await ctx.step("pay", self.effects.happened, "run pay")
        (self.folder / "experience").write_text(json.dumps(seen))
        await ctx.ask("stuck", self.kids, None)

    async def kid(self, number):
        await until_status(self.handoff, execution="suspended")
        # A join that has ended before its first nudge is looked at would put no nudge off.
        await until(lambda: self.effects.has("chore nudge"))
        if number is None:
            self.is_stuck.set()
            await asyncio.Future()
        return 10 * number

    async def is_waiting_for_approval(self):
        is_suspended = (await self.handoff.status()).execution == "suspended"
        return is_suspended and [wait.name for wait in await self.handoff.waits()] == ["approval"]

    async def approve(self):
        await until(self.is_waiting_for_approval)
        assert await self.handoff.signal("approval", True)

    async def cancel(self):
        await self.is_stuck.wait()
        await self.handoff.cancel(chain=True)

    async def has_ended(self):
        family = sorted(one.status for one in await self.mq.admin.chain(self.handoff.id))
        return family == ["cancelled", "cancelled", "completed", "completed"]

    async def live(self):
        self.is_stuck = asyncio.Event()
        await self.parents.send(0, key="k")
        async with self.mq.running(), asyncio.TaskGroup() as operator:
            tasks = [operator.create_task(self.approve()), operator.create_task(self.cancel())]
            await until(self.has_ended)
            for task in tasks:
                task.cancel()
        (self.folder / "ending").write_text("cancelled")
