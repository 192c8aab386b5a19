"""The life of two people's encrypted conversations, of which one is pruned in part and erased."""

from handoff_mq import HandoffMQ, Reject
from handoff_mq.brokers import make_transport
from handoff_mq.payloads import pools
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support import raw
from tests.support.histories import KEY, found_in, history
from tests.support.waiting import failure, result


class ErasingLife:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1, encryption_keys=[KEY])
        self.chat = self.mq.channel("c", order_by=lambda state: state[0])
        self.onward = self.mq.channel("onward")
        self.chat.consumer(self.reply)
        self.onward.consumer(self.refuse)
        ours, pools.PIN_MS = self.mq._engine.settings, -1000
        self.effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def reply(self, state, ctx):
        said = await ctx.step("think", lambda: self.effects.happened("run think") or [*state, 1])
        ctx.send_on_complete(self.onward, said, key=ctx.key)

    async def refuse(self, state):
        raise Reject

    @staticmethod
    def state(who, turns):
        return [who, f"{who}'s secret state.", *history(turns)]

    async def state_of(self, key):
        return (await self.mq.admin.show(self.onward.handoff(key).id, state=True)).get("state")

    async def live(self):
        turns, admin = [("Ada", 3), ("Ada", 4), ("Grace", 3)], self.mq.admin
        if not (self.folder / "has run").exists():
            for who, count in turns:
                await self.chat.send(self.state(who, count), key=f"{who} {count}", subject=who)
            async with self.mq.running():
                for who, count in turns:
                    await result(self.chat.handoff(f"{who} {count}"))
                    await failure(self.onward.handoff(f"{who} {count}"))
            (self.folder / "has run").touch()
        if not (self.folder / "is pruned").exists():
            await admin.prune(older_than=0)
            for who, count in turns:
                assert await self.state_of(f"{who} {count}") == [*self.state(who, count), 1]
            (self.folder / "is pruned").touch()
        await admin.erase("Ada")
        assert not found_in(await raw.everything(self.mq, with_keys=True), "Ada")
        assert await self.state_of("Grace 3") == [*self.state("Grace", 3), 1]
        await admin.erase("Grace"), await self.mq.drain(), await admin.prune(older_than=0)
        assert not await raw.leftovers(self.mq)
        (self.folder / "ending").write_text("done")
