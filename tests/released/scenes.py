"""Leaves work in every state, and dumps it. `record.py` runs this under the released code."""

import asyncio
import json
import lzma
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import aio_pika

from handoff_mq import HandoffMQ
from integration import servers
from tests.released import agency_scenes, anonymity, dumps
from tests.released.releases import Release
from tests.released.shop import (
    NEVER,
    RETENTION,
    SCENARIOS,
    SIGNING_KEY,
    SOON,
    WORKER,
    Book,
    Shop,
    order,
)
from tests.support.apps import App
from tests.support.servers import redis
from tests.support.waiting import failure, result, until, until_status

PUBLISHER = """
asyncio.run(shop.place("interrupted"))
"""


class Site:
    """One store, with a shop here to send from and real processes to kill."""

    def __init__(self, app, mq):
        self.app, self.shop = app, Shop(mq, app.folder)

    @asynccontextmanager
    async def worker(self, *channels, flags=(), troubled=True):
        """A worker for these channels, which is killed at the end of the block."""
        serves = {"SHOP_SERVES": " ".join(channels)} | ({"SHOP_TROUBLED": "1"} if troubled else {})
        process = await self.app.worker(*flags, **serves)
        yield
        process.kill()
        process.wait()

    @asynccontextmanager
    async def relay(self):
        process = self.app.start("relay")
        await until(lambda: "relay ready" in self.app.output(process))
        yield
        process.terminate()
        process.wait()

    async def until_stalled(self, *keys, times=1):
        await until(lambda: all(self.shop.book.stalls()[key] >= times for key in keys))


@asynccontextmanager
async def site(folder, **settings):
    settings |= {"namespace": dumps.NAMESPACE, "retention": RETENTION}
    mq = HandoffMQ(**settings)
    with App(folder, **settings) as app:
        app.configure(lease="3s")
        for name, source in (("app", ""), ("publisher", PUBLISHER)):
            app.write(
                f"from tests.released import anonymity\nanonymity.hide()\n{WORKER}{source}", name
            )
        yield Site(app, mq)
    await mq.close()


async def plain(store, rabbit, folder, **settings):
    async with site(folder, store=store, **settings) as here:
        shop = here.shop
        await _leave_at_rest(here)
        await _leave_mismatched(here)
        await _leave_half_way(here)
        async with here.relay():
            await until_status(await shop.send("orders", "waiting"), execution="waiting")
        await shop.send("orders", "pending", ttl=NEVER, headers={"tenant": "acme"})
        await shop.send("orders", "pending, chunked")
        await shop.send("orders", "delayed", delay=SOON)
        await shop.send("orders", "delayed for decades", delay=NEVER)
        await shop.send("orders", "expiring", ttl=SOON)
        await shop.emails.send(order("pending email"), key="pending email")
    return {"store": dumps.dump(store), "scenarios": [*SCENARIOS]}


async def signed(store, rabbit, folder):
    return await plain(store, rabbit, folder, signing_keys=SIGNING_KEY)


async def _leave_at_rest(here):
    shop = here.shop
    async with here.worker("orders", "emails"):
        for key in ("done", "done, chunked"):
            await result(await shop.send("orders", key))
        await shop.place("published")
        await result(shop.handoff("orders", "published"))
        await result(await shop.emails.send(order("emailed"), key="emailed"))
        for key in ("dead", "discarded"):
            await failure(await shop.send("orders", key))
        await shop.mq.admin.discard(shop.handoff("orders", "discarded").id)
        await failure(await shop.send("orders", "expired", ttl=0))
        await until_status(
            await shop.emails.send(order("unknown"), key="unknown"), delivery="unknown"
        )
        retrying = await shop.send("orders", "retrying")
        await until_status(retrying, execution="waiting", attempts=1)


async def _leave_mismatched(here):
    """A later release may not see the mismatch in this one's record, so it dies here."""
    async with here.worker("mismatch"):
        handoff = await here.shop.send("mismatch")
        await here.until_stalled("mismatch")
    async with here.worker("mismatch", troubled=False):
        assert (await failure(handoff)).reason == "step_mismatch"


async def _leave_half_way(here):
    shop, suspects = here.shop, ["suspect 1", "suspect 2"]
    publisher = here.app.python("publisher.py", SHOP_TROUBLED="1")
    await here.until_stalled("interrupted")
    publisher.kill()
    for key in suspects:
        await shop.send("suspects", key)
    for times in (1, 2):
        async with here.worker("suspects"):
            await here.until_stalled(*suspects, times=times)
    async with here.worker("suspects"):  # one of the two now runs alone, and the other waits
        await until(lambda: 3 in shop.book.stalls().values())
        waiting = min(suspects, key=shop.book.stalls().get)
        await until_status(shop.handoff("suspects", waiting), execution="waiting")
    running = [name for name in SCENARIOS if name != "mismatch"]
    async with here.worker(*running, "emails"):
        await shop.emails.send(order("calling"), key="calling")
        for name in running:
            await shop.send(name)
        await here.until_stalled(*running, "calling")


async def queued(store, rabbit, folder):
    """Messages in RabbitMQ: three envelopes in one, one alone, and one that has expired there."""
    async with site(folder, store=store, broker=rabbit.url) as here:
        packed = [await here.shop.send("orders", f"packed {n}") for n in range(3)]
        async with here.relay():
            for handoff in packed:
                await until_status(handoff, delivery="sent")
            await until_status(await here.shop.send("orders", "alone", ttl=NEVER), delivery="sent")
            expiring = await here.shop.send("invoices", "expired", ttl="5s")
            await until_status(expiring, delivery="sent")
    await _until_queued(rabbit, "dead")
    return {"store": dumps.dump(store), "queues": await dumps.take_queues(rabbit)}


async def services(store, rabbit, folder):
    """A sender and a receiver, each stopped with news for the other."""
    other, transit = dumps.another_store(store), dumps.transit_beside(store, folder)
    shared = {"broker": rabbit.url, "transit": transit, "signing_keys": SIGNING_KEY}
    async with (
        site(folder, store=store, service="sender", **shared) as sender,
        site(folder, store=other, service="receiver", **shared) as receiver,
    ):
        send = sender.shop.send
        async with sender.relay():
            async with receiver.worker("orders"):
                await result(await send("orders", "done"))
                await failure(await send("orders", "dead"))
            answered = await send("orders", "answered, chunked")
            for sent in (
                answered,
                await send("invoices", "unreported"),
                await send("checkpoints"),
                await send("steps"),
            ):
                await until_status(sent, delivery="sent")
        async with receiver.worker("orders", flags=["--no-relay"]):
            await result(receiver.shop.handoff("orders", "answered, chunked"))
        async with receiver.relay():
            await until(lambda: answered.id + ".result" in str(dumps.dump(transit)))
        async with receiver.worker("invoices", "checkpoints", "emails", flags=["--no-relay"]):
            await result(receiver.shop.handoff("invoices", "unreported"))
            await receiver.until_stalled("checkpoints")
        await send("orders", "pending")
    stores = {"store": store, "receiver's store": other, "transit": transit}
    dumped = {name: dumps.dump(url) for name, url in stores.items()}
    return dumped | {"queues": await dumps.take_queues(rabbit)}


async def _until_queued(rabbit, name):
    async with await aio_pika.connect(rabbit.url) as connection:
        channel = await connection.channel()
        queue = await channel.get_queue(f"{dumps.NAMESPACE}.{name}")

        async def has_a_message():
            return (await queue.declare()).message_count

        await until(has_a_message)


async def record(release):
    anonymity.hide()
    with servers.RabbitMQ() as rabbit, servers.Redis() as cache, servers.Postgres() as postgres:
        for kind, server in (("sqlite", None), ("redis", cache), ("postgres", postgres)):
            samples = {}
            for scene in (plain, signed, queued, services, *agency_scenes.SCENES):
                with TemporaryDirectory() as folder:
                    if kind == "redis":
                        redis(store := server.url, "FLUSHALL")
                    else:
                        store = dumps.another_store(
                            server.url if server else f"sqlite:///{folder}/db"
                        )
                    sample = await scene(store, rabbit, Path(folder))
                    book = [[key, what] for key, what, _ in Book(folder).entries()]
                    samples[scene.__name__] = sample | {"book": book}
            text = json.dumps(samples, indent=1)
            anonymity.check(text)
            release.samples(kind).write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    asyncio.run(record(Release(sys.argv[1])))
