"""Today's code takes the messages, copies and receipts that each release left on the way."""

import pytest

from tests.released import dumps
from tests.released.agency import ENCRYPTION_KEY, STORIES, TALK, Agency, Decision, case
from tests.released.checks import (
    assert_undamaged,
    each_release,
    each_release_with_waits,
    open_sample,
)
from tests.released.shop import RETENTION, SCENARIOS, SIGNING_KEY, WORKER, Bill, Shop, order
from tests.support.waiting import failure, result, until

pytestmark = pytest.mark.stores("sqlite", "redis", "postgres")


@each_release
async def test_messages_that_a_release_queued_are_accepted(
    release, make_mq, app, amqp, store_url, namespace, tmp_path
):
    sample = open_sample(release, "queued", store_url, namespace, tmp_path)
    await dumps.load_queues(amqp, sample["queues"], namespace)
    shop, keys = Shop(make_mq(retention=RETENTION), tmp_path), ["alone"]
    keys += [f"packed {n}" for n in range(3)]
    app.configure(retention=RETENTION, lease="30s")
    app.write(WORKER)

    await app.worker("--no-relay")  # a relay would publish again whatever the worker cannot read
    for key in keys:
        assert await result(shop.handoff("orders", key)) == Bill(key, ["quote"])

    expired, returned = (
        shop.handoff("invoices", "expired"),
        await amqp.get_queue(f"{namespace}.dead"),
    )

    async def is_taken_back():
        return not (await returned.declare()).message_count

    assert not await is_taken_back()
    async with shop.mq.running():
        await until(is_taken_back)
        assert (await failure(expired)).reason == "expired"
        await shop.mq.admin.replay(expired.id, extend="1h")
        assert await result(expired) == Bill("expired", ["invoice"])
    assert [shop.book.paid(key) for key in keys] == [["quote"]] * 4
    await assert_undamaged(shop.mq, [*keys, "expired"])


async def open_services(release, scene, amqp, store_url, namespace, folder):
    """Loads all of a sample of two services. Returns the receiver's store and the transit."""
    sample = open_sample(release, scene, store_url, namespace, folder)
    other, transit = dumps.another_store(store_url), dumps.transit_beside(store_url, folder)
    dumps.load(other, sample["receiver's store"], namespace)
    dumps.load(transit, sample["transit"], namespace)
    await dumps.load_queues(amqp, sample["queues"], namespace)
    return other, transit


@each_release
async def test_services_that_a_release_stopped_half_way_finish(
    release, make_mq, amqp, store_url, namespace, tmp_path
):
    other, transit = await open_services(release, "services", amqp, store_url, namespace, tmp_path)
    shared = {"transit": transit, "signing_keys": [SIGNING_KEY], "retention": RETENTION}
    sender = Shop(make_mq(service="sender", **shared), tmp_path, serves=())
    receiver = Shop(make_mq(store=other, service="receiver", **shared), tmp_path)
    bills = {
        ("orders", "done"): Bill("done", ["quote"]),
        ("orders", "answered, chunked"): Bill(
            "answered, chunked", ["quote"], order("chunked").notes
        ),
        ("invoices", "unreported"): Bill("unreported", ["invoice"]),
        ("checkpoints", "checkpoints"): SCENARIOS["checkpoints"].bill,
        ("steps", "steps"): SCENARIOS["steps"].bill,
    }

    # They run in turn, so that neither can ask the other again for what it failed to read.
    async with receiver.mq.running():
        for name in ("checkpoints", "steps"):
            await result(receiver.handoff(name))
    await receiver.mq.drain()
    async with sender.mq.running():
        assert {one: await result(sender.handoff(*one)) for one in bills} == bills
        assert (await failure(dead := sender.handoff("orders", "dead"))).reason == "rejected"
        async with receiver.mq.running():
            assert (await sender.mq.admin.replay(dead.id)).outcome == "done"
            for key in ("dead", "pending"):
                assert await result(await sender.send("orders", key)) == Bill(key, ["quote"])
    await sender.mq.drain()

    paid = {key: ["quote"] for key in ("done", "answered, chunked", "dead", "pending")}
    paid |= {name: sorted(SCENARIOS[name].paid) for name in ("checkpoints", "steps")}
    paid["unreported"] = ["invoice"]
    assert {key: sender.book.paid(key) for key in paid} == paid
    for shop in (sender, receiver):
        await assert_undamaged(shop.mq, paid)


@each_release_with_waits
async def test_a_signal_and_a_cancel_that_a_release_had_yet_to_forward_arrive(
    release, make_mq, amqp, store_url, namespace, tmp_path
):
    other, transit = await open_services(
        release, "agency_services", amqp, store_url, namespace, tmp_path
    )
    shared = {"transit": transit, "signing_keys": [SIGNING_KEY], "retention": RETENTION}
    shared["encryption_keys"] = [ENCRYPTION_KEY]
    sender = Agency(make_mq(service="sender", **shared), tmp_path, serves=())
    receiver = Agency(make_mq(store=other, service="receiver", **shared), tmp_path)
    [wait] = await (unanswered := sender.handoff("approval", "unanswered")).waits()
    assert wait.prompt == case("unanswered")

    async with receiver.mq.running(), sender.mq.running():
        assert await result(sender.handoff("approval")) == STORIES["approval"].result
        assert await unanswered.signal(wait.name, Decision(True, 9))
        assert await result(unanswered) == ["quote", "pay 9"]
        for side in (receiver, sender):
            assert (await failure(side.handoff("chores", "waiting"))).reason == "cancelled"
        assert await sender.handoff("chat", TALK[0]).signal("go")
        assert await result(sender.handoff("chat", TALK[1])) == ["work"]
    booked = [(key, what) for key, what, _ in sender.book.entries()]
    assert booked == [
        ("approval", "quote"),
        ("unanswered", "quote"),
        ("approval", "pay 40"),
        ("unanswered", "pay 9"),
        (TALK[0], "work"),
        (TALK[1], "work"),
    ]
    for side in (receiver, sender):
        assert await side.mq.admin.dead_letters() == []
