"""Today's code opens the stores that each release wrote, and finishes the work in them."""

import pytest

from handoff_mq import KeyConflict
from tests.released.checks import assert_undamaged, each_release, finish, open_sample
from tests.released.shop import RETENTION, SCENARIOS, SIGNING_KEY, Bill, Shop, order
from tests.support.waiting import failure, result, until_status

# By key: how the publisher, the delivery and the execution stand, the reason, and the attempts.
ORDERS = {
    "done": (None, "delivered", "completed", None, 1),
    "done, chunked": (None, "delivered", "completed", None, 1),
    "published": ("completed", "delivered", "completed", None, 1),
    "interrupted": ("running", None, None, None, 0),
    "pending": (None, "pending", None, None, 0),
    "pending, chunked": (None, "pending", None, None, 0),
    "delayed": (None, "pending", None, None, 0),
    "delayed for decades": (None, "pending", None, None, 0),
    "waiting": (None, "delivered", "waiting", None, 0),
    "retrying": (None, "delivered", "waiting", None, 1),
    "dead": (None, "delivered", "dead", "rejected", 1),
    "discarded": (None, "delivered", "discarded", "rejected", 1),
    "expired": (None, "dead", None, "expired", 0),
    "expiring": (None, "dead", None, "expired", 0),
}
EMAILS = {
    "emailed": "delivered",
    "pending email": "pending",
    "unknown": "unknown",
    "calling": "sending",
}
SUSPECTS = ["suspect 1", "suspect 2"]


each_scene = pytest.mark.parametrize("scene", ["plain", "signed"])


def open_shop(release, scene, make_mq, store_url, namespace, folder):
    """A shop on the sample, and the scenarios that are half-way in it."""
    sample = open_sample(release, scene, store_url, namespace, folder)
    mq = make_mq(retention=RETENTION, signing_keys=[SIGNING_KEY] if scene == "signed" else None)
    return Shop(mq, folder), [SCENARIOS[name] for name in sample["scenarios"]]


def bill(key):
    return Bill(key, ["quote", "acme"] if key == "pending" else ["quote"], order(key).notes)


@each_release
@each_scene
async def test_a_released_store_reads_as_it_was_left(
    release, scene, make_mq, store_url, namespace, tmp_path
):
    shop, scenarios = open_shop(release, scene, make_mq, store_url, namespace, tmp_path)
    admin = shop.mq.admin
    for key, expected in ORDERS.items():
        now = await shop.handoff("orders", key).status()
        assert (now.publisher, now.delivery, now.execution, now.reason, now.attempts) == expected
    assert {key: (await shop.emails.handoff(key).status()).delivery for key in EMAILS} == EMAILS
    for key in ("done", "done, chunked", "published"):
        assert await result(shop.handoff("orders", key)) == bill(key)
    assert "out of stock" in (await failure(shop.handoff("orders", "dead"))).detail
    letters = {letter.key: letter.reason for letter in await admin.dead_letters()}
    died = {one.name: one.dies_as for one in scenarios if one.name == "mismatch"}
    assert letters == {"dead": "rejected", "expired": "expired", "expiring": "expired"} | died
    assert [letter.key for letter in await admin.unknown_deliveries()] == ["unknown"]

    channels = {channel.name: channel for channel in (await admin.status()).channels}
    assert channels["suspects"].executions == {"running": 1, "waiting": 1}
    for name in (scenario.name for scenario in scenarios):
        assert channels[name].executions == {"dead" if name in died else "running": 1}
    charging = (await admin.show(shop.handoff("charging").id))["execution"]["steps"]
    assert [(s["name"], s["recorded"]) for s in charging] == [("quote", True), ("charge", False)]
    report = await admin.show(shop.handoff("chunked_checkpoints").id, state=True)
    assert [saved["number"] for saved in report["execution"]["checkpoints"]] == [1, 2, 3]
    assert "state" in report

    for key in ("done", "done, chunked", "pending", "pending, chunked", "dead", "discarded"):
        assert await shop.send("orders", key) == shop.handoff("orders", key)
        with pytest.raises(KeyConflict):
            await shop.orders.send(order("another"), key=key)
    assert await shop.place("published") == order("published")
    assert shop.book.paid("published") == ["draft", "quote"]


@each_release
@each_scene
async def test_the_work_in_a_released_store_is_finished_and_nothing_is_paid_twice(
    release, scene, make_mq, store_url, namespace, tmp_path
):
    shop, scenarios = open_shop(release, scene, make_mq, store_url, namespace, tmp_path)
    admin, unfinished = shop.mq.admin, {"discarded", "delayed for decades"}
    async with shop.mq.running():
        assert await shop.place("interrupted") == order("interrupted")
        for key, extend in (("dead", None), ("expired", "1h"), ("expiring", "1h")):
            await failure(dead := shop.handoff("orders", key))
            assert (await admin.replay(dead.id, extend=extend)).outcome == "done"
        for key in ("unknown", "calling"):
            await until_status(email := shop.emails.handoff(key), delivery="unknown")
            assert shop.book.paid(key) == []
            assert (await admin.resolve(email.id, delivered=False)).outcome == "done"
        for scenario in scenarios:
            await finish(shop, scenario)
        for key in SUSPECTS:
            assert (await result(shop.handoff("suspects", key))).lines == SCENARIOS["steps"].lines
        for key in ORDERS.keys() - unfinished:
            assert await result(shop.handoff("orders", key)) == bill(key)
    await shop.mq.drain()

    paid = {key: ["quote"] for key in ORDERS} | {key: ["email"] for key in EMAILS}
    paid |= {"published": ["draft", "quote"], "interrupted": ["draft", "quote"]}
    paid |= {key: sorted(SCENARIOS["steps"].paid) for key in SUSPECTS}
    paid |= {scenario.name: sorted(scenario.paid) for scenario in scenarios}
    paid["delayed for decades"] = []
    assert {key: shop.book.paid(key) for key in paid} == paid
    await assert_undamaged(shop.mq, paid)

    assert await admin.prune(older_than=0) >= len(paid) - 1
    assert [key for key in paid if await admin.find(key)] == ["delayed for decades"]
