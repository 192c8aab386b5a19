"""Code on the two sides of a handoff, and on two attempts, need not be the same."""

from dataclasses import make_dataclass

from tests.support.waiting import failure, result, until_status

V1 = make_dataclass("Order", [("dollars", int)])
V2 = make_dataclass("Order", [("cents", int)])
V3 = make_dataclass("Order", [("cents", int), ("currency", str)])


def version_3(mq, *, oldest):
    channel = mq.channel("c", V3, version=3)
    channel.migration(from_version=2)(lambda old: old | {"currency": "USD"})
    if oldest == 1:
        channel.migration(from_version=1)(lambda old: {"cents": old["dollars"] * 100})
    channel.consumer(lambda order: f"{order.cents} {order.currency}")
    return mq


async def test_an_old_version_replays_once_its_migration_exists(make_mq):
    sender = make_mq()
    handoff = await sender.channel("c", V1).send(V1(5))
    await version_3(make_mq(), oldest=2).drain()
    failed = await failure(handoff)
    assert failed.reason == "schema_mismatch" and "no migration from version 1" in str(failed)
    await sender.admin.replay(handoff.id)
    await version_3(make_mq(), oldest=1).drain()
    assert await result(handoff) == "500 USD"


async def test_a_newer_version_waits_for_a_worker_that_can_read_it(make_mq):
    old, sender = make_mq(), make_mq().channel("c", V3, version=3)
    old_channel = old.channel("c", V1)
    old_channel.consumer(lambda order: "by the old worker")
    async with old.running():
        newer = await sender.send(V3(1, "EUR"))
        await until_status(newer, execution="waiting")
        assert await result(await old_channel.send(V1(1))) == "by the old worker"
        assert (await sender.readiness()).state == "incompatible"
    await old.drain()
    assert ((await newer.status()).execution, (await newer.status()).attempts) == ("waiting", 0)
    await version_3(make_mq(), oldest=1).drain()
    assert await result(newer) == "1 EUR"


async def test_a_handlers_checkpoint_is_migrated_and_holds_older_workers_off(make_mq):
    first, middle = make_mq(), make_mq()
    old_channel = first.channel("c", V1)
    old_channel.consumer(lambda order: "rolled back")
    channel = middle.channel("c", V2, version=2)
    channel.migration(from_version=1)(lambda old: {"cents": old["dollars"] * 100})

    @channel.consumer(max_attempts=1)
    async def handle(order, ctx):
        await ctx.checkpoint(V2(order.cents + 1))
        raise RuntimeError

    handoff = await old_channel.send(V1(5))
    await middle.drain()
    await middle.admin.replay(handoff.id)
    await first.drain()
    assert (await handoff.status()).execution == "waiting"
    await version_3(make_mq(), oldest=2).drain()
    assert await result(handoff) == "501 USD"


async def test_the_receiver_checks_its_own_invariants(make_mq):
    receiver = make_mq()
    channel = receiver.channel("c", V1)
    channel.consumer(lambda order: None)

    @channel.invariant
    def is_positive(order):
        return order.dollars > 0

    handoff = await make_mq().channel("c", V1).send(V1(-1))
    await receiver.drain()
    assert "is_positive" in str(await failure(handoff))
