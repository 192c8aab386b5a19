"""The life of a handoff that has asked and staged for a person, who is erased while it waits."""

import asyncio

from handoff_mq import HandoffMQ
from handoff_mq.brokers import make_transport
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support import raw
from tests.support.waiting import result


class HoldingLife:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1)
        self.digests, self.profiles = self.mq.channel("c"), self.mq.channel("kid")
        self.digests.consumer(self.digest)
        self.profiles.consumer(lambda _: "answer")
        self.mail = self.mq.sink("mail")(lambda _: self.effects.happened("run mail"))
        ours = self.mq._engine.settings
        self.effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def digest(self, _, ctx):
        answer = await ctx.ask("profile", self.profiles, 0, subject="Ada")
        await ctx.step("write", lambda: ctx.send_on_complete(self.mail, "Dear Ada", subject="Ada"))
        await ctx.wait("go")
        return answer

    async def live(self):
        mq, handoff = self.mq, await self.digests.send(0, key="k")
        if not (self.folder / "is erased").exists():
            async with mq.running():
                while (await handoff.status()).execution != "suspended" or "go" not in [
                    wait.name for wait in await handoff.waits()
                ]:
                    await asyncio.sleep(0.05)
            assert (await mq.admin.erase("Ada")).held_by == [handoff.id]
            assert b"Dear Ada" not in await raw.everything(mq)
            await handoff.signal("go"), await mq.drain()
            (self.folder / "is erased").touch()
        answer = await result(handoff)
        await mq.admin.erase("Ada")
        assert not await raw.parts(mq, "answer:")
        (self.folder / "ending").write_text(answer)
