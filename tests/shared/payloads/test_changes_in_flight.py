"""An erase, a new key, a new order or a new version also holds for what is already running."""

import asyncio
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, KeyConflict
from tests.support import raw
from tests.support.histories import KEY, NEW_KEY
from tests.support.waiting import result


@pytest.mark.parametrize("suspends", [False, True])
async def test_an_erase_stops_a_send_that_a_running_handler_has_only_in_memory(mq, suspends):
    mails, erased = [], asyncio.Event()
    jobs, mail = mq.channel("jobs"), mq.sink("mail")(mails.append)

    @jobs.consumer
    async def campaign(_, ctx):
        for who in ("Ada", "Grace"):
            ctx.send_on_complete(mail, f"Dear {who}", subject=who)
        await erased.wait()
        if suspends:
            await ctx.wait("go")

    handoff = await jobs.send(0)
    draining = asyncio.create_task(mq.drain())
    async with asyncio.timeout(20):
        while not (await mq.admin.erase("Ada", dry_run=True)).staged_sends:
            await asyncio.sleep(0.01)
    assert (await mq.admin.erase("Ada")).held_by == [handoff.id]
    erased.set()
    await draining
    if suspends:
        await handoff.signal("go"), await mq.drain()
    assert mails == ["Dear Grace"]
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


@pytest.mark.parametrize("given", [{"subject": "Ada"}, {"keep_first": True}])
async def test_an_erase_names_each_handoff_that_shared_a_child_by_its_key(mq, given):
    jobs, profiles = mq.channel("jobs"), mq.channel("profiles")

    @jobs.consumer
    async def look_up(_, ctx):
        await profiles.send("Ada has asthma", key="cached", **given)

    await profiles.send("Ada has asthma", key="cached", subject="Ada")
    parents = [await jobs.send(0), await jobs.send(1, subject="Grace")]
    await jobs.send(2, subject="Ada"), await mq.drain()
    assert (await mq.admin.erase("Ada")).held_by == sorted(parent.id for parent in parents)


async def test_a_running_sender_writes_nothing_plain_once_encryption_is_on(make_mq):
    await (channel := make_mq().channel("c")).send("plain")
    await make_mq(encryption_keys=[KEY]).channel("c").send("encrypted")
    sends = await asyncio.gather(*map(channel.send, "abc"), return_exceptions=True)
    assert [isinstance(one, ConfigError) for one in sends] == [True] * 3


@pytest.mark.parametrize("used", ["edits", "another"])
async def test_a_running_sender_cannot_overtake_the_first_ordered_send(make_mq, used):
    plain = {name: mq.channel(name) for mq in [make_mq()] for name in ("edits", "another")}
    await plain[used].send(0)
    await make_mq().channel("edits", order_by=lambda _: "doc").send(1)
    with pytest.raises(ConfigError, match="order_by"):
        await plain["edits"].send(2)


@pytest.mark.parametrize("keys", [[], [NEW_KEY]])
async def test_a_sender_without_the_signing_key_is_refused_until_signing_is_stopped(
    app, make_mq, keys
):
    await make_mq(signing_keys=[KEY]).channel("c").send("signed", key="k")
    channel = (mq := make_mq(signing_keys=keys)).channel("c")
    publish = channel.publisher(key=lambda: "p")(lambda: "value")
    for write in (
        lambda: channel.send("unsigned"),
        lambda: asyncio.to_thread(publish),
        lambda: channel.handoff("k").signal("go"),
    ):
        with pytest.raises(ConfigError, match="signing_keys"):
            await write()
    assert len(await mq.admin.handoffs()) == 1
    assert "may now write" in str(await app.command("stop-signing"))
    await channel.send("unsigned")
    assert not await mq.admin.stop_signing()


async def test_each_stage_of_a_signing_keys_rotation_may_send(make_mq):
    for keys in ([KEY], [KEY, NEW_KEY], [KEY], [NEW_KEY, KEY], [KEY, NEW_KEY], [NEW_KEY]):
        await make_mq(signing_keys=keys).channel("c").send(0)
    with pytest.raises(ConfigError, match="signing_keys"):
        await make_mq(signing_keys=[KEY]).channel("c").send(0)


@dataclass
class Order:
    total: int


async def test_a_known_keys_state_is_compared_after_its_migration(make_mq):
    await make_mq().channel("orders", Order).send(Order(40), key="k")
    orders = (mq := make_mq()).channel("orders", Order, version=2)
    orders.migration(from_version=1)(lambda old: old | {"total": old["total"] * 100})
    orders.consumer(lambda order: order.total)
    handoff = await orders.send(Order(4000), key="k")
    with pytest.raises(KeyConflict, match="state"):
        await orders.send(Order(40), key="k")
    with pytest.raises(KeyConflict, match="tenant"):
        await orders.send(Order(4000), key="k", tenant="other")
    await mq.drain()
    assert await result(handoff) == 4000
