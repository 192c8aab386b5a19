"""The life of three handoffs of one order key and one tenant, whose steps share a limit."""

from contextlib import suppress

from handoff_mq import HandoffMQ, Reject, RetryAfter
from handoff_mq.brokers import make_transport
from handoff_mq.limits import limiter
from handoff_mq.store import make_store
from tests.crashes.effects import Effects
from tests.support import inside
from tests.support.waiting import result, until


class OrderedLife:
    def __init__(self, folder, settings, fatal):
        self.folder, self.effects = folder, Effects(folder / "effects", fatal)
        self.mq = HandoffMQ(**settings, lease=1)
        self.limit = self.mq.limit("llm", concurrency=1)
        self.channel = self.mq.channel("c", order_by=lambda number: "one key")
        self.channel.consumer(per_tenant=1, max_attempts=1)(self.handle)
        ours, limiter.LONG_WAIT_MS = self.mq._engine.settings, 100
        self.effects.watch({type(make_store(ours))}, type(make_transport(ours, None)), None)

    async def handle(self, number, ctx):
        await ctx.step("call", self.effects.happened, f"run {number}", uses=self.limit)
        if number == 1:
            raise Reject
        if number == 0:  # so that the next one suspends
            with suppress(RetryAfter):
                await ctx.step("refused", self.be_refused)

    def be_refused(self):
        raise RetryAfter("1s", self.limit)

    async def is_blocked_or_discarded(self, handoff):
        is_blocked = any("/blocked/" in queue for queue in await inside.leftovers(self.mq))
        return is_blocked or (await handoff.status()).execution == "discarded"

    async def live(self):
        sent = [await self.channel.send(number, key=number, tenant="t") for number in range(3)]
        async with self.mq.running():
            await until(lambda: self.is_blocked_or_discarded(sent[1]))
            await self.mq.admin.discard(sent[1].id)
            await result(sent[-1])
        (self.folder / "ending").write_text("done")
