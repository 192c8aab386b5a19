"""The life of two handoffs that ask into each other's order key."""

from handoff_mq import HandoffMQ
from handoff_mq.brokers import make_transport
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support.waiting import result, until


class CycleLife:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1)
        self.channel = self.mq.channel("c", order_by=lambda accounts: accounts[0])
        self.channel.consumer(self.handle)
        ours = self.mq._engine.settings
        self.effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def handle(self, accounts, ctx):
        if accounts[1:]:
            await ctx.ask("credit", self.channel, accounts[1:])

    async def live(self):
        sent = [await self.channel.send(accounts, key=accounts) for accounts in ("ab", "ba")]
        async with self.mq.running():
            await until(self.mq.admin.dead_letters)
            [letter] = await self.mq.admin.dead_letters()
            await self.mq.admin.replay(letter.id)
            for handoff in sent:
                await result(handoff)
        (self.folder / "ending").write_text(letter.reason)
