"""Processes of a release and of today's code share a store, as they do during an upgrade."""

import asyncio

import pytest

from handoff_mq.maintenance import waking
from handoff_mq.model import order
from tests.released.checks import assert_undamaged, each_release, finish
from tests.released.shop import SCENARIOS, SIGNING_KEY, Bill, Shop
from tests.released.upgrade import DIRECTIONS, old_and_new, payers, take_half_way
from tests.support.histories import KEY, history
from tests.support.waiting import failure, result, until, until_status


@each_release
@pytest.mark.parametrize(("first", "second"), DIRECTIONS)
async def test_each_finishes_what_the_other_began(release, first, second, app, make_mq):
    """The first one's worker has no relay, so all its work comes through the second one's."""
    shop = Shop(make_mq(signing_keys=[SIGNING_KEY]), app.folder)
    scenarios = [one for one in SCENARIOS.values() if one.runs_on(first, second)]
    with old_and_new(release, app, signing_keys=SIGNING_KEY) as apps:
        relay = apps[second].start("relay")
        await take_half_way(apps[first], shop, scenarios, "--no-relay")
        await apps[second].worker("--no-relay")
        for scenario in scenarios:
            await finish(shop, scenario)
        await shop.mq.admin.replay((dead := shop.handoff("orders", "dead")).id)
        assert await result(dead) == Bill("dead", ["quote"])
        paid = {scenario.name: sorted(scenario.paid) for scenario in scenarios} | {
            "dead": ["quote"]
        }
        await _until_finished(shop, paid)
        assert relay.poll() is None
    assert {key: shop.book.paid(key) for key in paid} == paid
    assert payers(release, shop.book, "steps", "quote") == [first]
    assert payers(release, shop.book, "steps", "ship") == [second]
    await assert_undamaged(shop.mq, paid)


@each_release
async def test_both_work_at_once_and_released_commands_repair_what_todays_code_wrote(
    release, app, mq
):
    shop = Shop(mq, app.folder)
    scenarios = [one for one in SCENARIOS.values() if one.runs_on("new", "new")]
    dying = {scenario.name: scenario for scenario in scenarios if scenario.dies_as}
    with old_and_new(release, app) as apps:
        old = apps["old"]
        await take_half_way(app, shop, scenarios)
        workers = await asyncio.gather(
            app.worker(SHOP_SERVES=" ".join([*SCENARIOS, "emails", "suspects"])),
            old.worker(SHOP_SERVES="orders invoices emails suspects"),
        )
        for name, scenario in dying.items():
            assert (await failure(shop.handoff(name))).reason == scenario.dies_as

        letters = {letter["key"]: letter for letter in await old.json("dlq", "list")}
        assert letters.keys() == {"dead", *dying}
        assert "out of stock" in letters["dead"]["detail"]
        steps = {step for scenario in dying.values() for step in scenario.rerun_steps}
        repairs = await old.json("dlq", "replay", "--all", *(f"--rerun-step={s}" for s in steps))
        assert [repair["outcome"] for repair in repairs] == ["done"] * len(letters)
        for scenario in dying.values():
            if "old" not in scenario.finished_by:  # the release cannot remove what it died of
                await finish(shop, scenario)

        # Both serve this channel, so they contend for its rows.
        shared = [f"shared {n}" for n in range(40)]
        for sent in await asyncio.gather(*(shop.send("suspects", key) for key in shared)):
            assert (await result(sent)).lines == SCENARIOS["steps"].lines
        for scenario in scenarios:
            assert await result(shop.handoff(scenario.name)) == scenario.bill
        paid = {scenario.name: sorted(scenario.paid) for scenario in scenarios} | {
            "dead": ["quote"]
        }
        paid |= {key: sorted(SCENARIOS["steps"].paid) for key in shared}
        await _until_finished(shop, paid)
        assert {key: shop.book.paid(key) for key in paid} == paid
        assert payers(release, shop.book, "checkpoints", "invoice") == ["old", "old"]

        seen_by_old = {one["name"]: one for one in (await old.json("status"))["channels"]}
        for channel in (await mq.admin.status()).channels:
            assert seen_by_old[channel.name]["executions"] == channel.executions
        assert seen_by_old["suspects"]["workers"] == 2
        assert (await shop.channels["suspects"].readiness()).workers == 2
        await assert_undamaged(mq, paid)

        assert (await old.json("prune", "--older-than", "0"))["pruned"] >= len(paid)
        assert [key for key in paid if await mq.admin.find(key)] == []
        assert [worker.poll() for worker in workers] == [None, None]


async def _until_finished(shop, keys):
    """Until the handoffs with these keys have ended, and so has all that they sent."""

    async def have_ended():
        for key in keys:
            for found in await shop.mq.admin.find(key):
                family = await shop.mq.admin.chain(found.id)
                if any(one.status not in ("completed", "delivered") for one in family):
                    return False
        return True

    await until(have_ended)


@each_release
async def test_waits_and_cancels_beside_the_released_processes(release, app, mq, monkeypatch):
    """The release relays everything, and runs the children, which then leave no nudge."""
    monkeypatch.setattr(waking, "FIRST_CHECK_MS", 200)
    parents, kids = mq.channel("parents"), mq.channel("kids")
    parents.consumer(lambda _, ctx: [ctx.ask("help", kids, 20), ctx.wait("approval")])
    with old_and_new(release, app) as apps:
        old = apps["old"]
        old.write('mq.channel("kids").consumer(lambda number: time.sleep(0.5) or number + 1)')
        worker = await old.worker()

        async def awaits_approval(handoff):
            is_suspended = (await handoff.status()).execution == "suspended"
            return is_suspended and [wait.name for wait in await handoff.waits()] == ["approval"]

        async with mq.running():
            approved, cancelled = await parents.send(0), await parents.send(0)
            await until(lambda: awaits_approval(approved))
            await until(lambda: awaits_approval(cancelled))
            assert await approved.signal("early") and await cancelled.cancel(chain=True)
        seen = {one["name"]: one["executions"] for one in (await old.json("status"))["channels"]}
        assert seen["parents"] == {"waiting": 1, "discarded": 1}
        assert (await old.json("show", approved.id))["status"] == "waiting"
        assert (await old.json("prune", "--older-than", "0"))["pruned"] == 2
        assert await approved.signal("approval", True)
        async with mq.running():
            assert await result(approved) == [21, True]
        assert worker.poll() is None and "Traceback" not in old.output(worker)
        assert await mq.admin.dead_letters() == []


@each_release
async def test_order_holds_though_a_released_worker_runs_the_handoffs(
    release, app, mq, monkeypatch
):
    """It leaves no departures, and its relay must not ship what waits behind a head."""
    monkeypatch.setattr(order, "_FIRST_CHECK_MS", 200)
    channel = mq.channel("chat", order_by=lambda number: "one key")
    tenants = mq.channel("tenants")
    tenants.consumer(per_tenant=1)(lambda number: number)
    with old_and_new(release, app) as apps:
        old = apps["old"]
        old.write("""
            @mq.channel("chat").consumer
            def handle(number):
                time.sleep(0.2 * (3 - number)), note(number)
        """)
        worker = await old.worker()
        await mq.admin.pause("tenants")
        sent = [await channel.send(n) for n in range(3)]
        sent += [await tenants.send(n, tenant="t") for n in range(3)]
        async with mq.running():
            await result(sent[2])
            seen = {
                one["name"]: one["executions"] for one in (await old.json("status"))["channels"]
            }
            assert (old.notes(), seen["tenants"]) == ([0, 1, 2], {"waiting": 3})
            await old.json("prune", "--older-than", "0")
            assert await mq.admin.resume("tenants")
            assert [await result(one) for one in sent[3:]] == [0, 1, 2]
        assert worker.poll() is None and "Traceback" not in old.output(worker)


@each_release
async def test_a_released_worker_is_not_given_what_it_cannot_read(release, app, make_mq):
    mq, encrypting = make_mq(), make_mq(encryption_keys=[KEY])
    chat = mq.channel("chat", order_by=lambda said: "one key")
    with old_and_new(release, app) as apps:
        old = apps["old"]
        old.write("mq.channel('chat').consumer(lambda said: len(said))")
        worker = await old.worker()
        async with mq.running():
            assert await result(await chat.send(history(3))) == 3  # as it shares nothing
        held = [await (channel := encrypting.channel("chat")).send(history(2))]
        held.append(await make_mq().channel("chat").send([1, 2], subject="Ada"))
        for handoff in held:
            await until_status(handoff, execution="waiting")
        assert await result(await make_mq().channel("chat").send([])) == 0
        channel.consumer(lambda said: -len(said))
        async with encrypting.running():
            assert [await result(channel.handoff(one.key)) for one in held] == [-2, -2]
        assert worker.poll() is None and "Traceback" not in old.output(worker)
