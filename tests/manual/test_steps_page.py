"""The examples of docs/steps.md, undoing.md and changing-code.md do what the pages say."""

import asyncio
from collections import Counter

import pytest

from handoff_mq import Context, NotDelivered
from handoff_mq.testing import Sandbox
from tests.support.docs import python_blocks


def run_page(page, **names):
    names |= {"asyncio": asyncio, "Context": Context, "NotDelivered": NotDelivered}
    for block in python_blocks(f"docs/{page}.md"):
        exec(block, names)
    return names


async def test_the_examples_pay_once(mq):
    calls = Counter()

    def provider(fails_for=None, error=ConnectionError, times=1):
        def call(subject, **options):
            calls[subject] += 1
            if subject == fails_for and calls[subject] <= times:
                raise error
            return subject

        return call

    states = {
        "questions": "why",
        "invoices": ["ann", "bo"],
        "research": ["moon", "tides"],
        "trips": "Oslo",
        "forecasts": "Bergen",
    }
    channels = {name: mq.channel(name) for name in states}
    run_page(
        "steps",
        **channels,
        ask_model=provider("tides"),
        charge=provider("bo"),
        book=provider("Grand", NotDelivered),
        confirm=lambda hotel: provider("confirm")("confirm"),
        fetch_forecast=provider("Bergen", times=3),
    )
    with Sandbox(mq, replay=True) as sandbox:
        handoffs = [await channels[name].send(state) for name, state in states.items()]
        await sandbox.drain(through_waits=True)
        results = [await handoff.result(timeout=5) for handoff in handoffs]
        charged = (await mq.admin.show(handoffs[1].id))["execution"]["steps"]
    assert results == ["why", None, ["moon", "tides"], "Station", "the weather in Bergen"]
    assert [step["name"] for step in charged] == ["ann/charge", "bo/charge"]
    repeated = {subject: n for subject, n in calls.items() if n > 1}
    assert repeated == {"tides": 2, "bo": 2, "confirm": 2, "Bergen": 3}


@pytest.fixture
def undoing(mq):
    """The names of docs/undoing.md, and in `done` each call of a provider with its argument."""
    done = []

    def provider(name):
        return lambda subject: done.append(f"{name} {subject}") or name.partition("_")[2]

    names = ("book_flight", "book_hotel", "cancel_flight", "cancel_hotel")
    names += ("rent_machine", "release_machine")
    return run_page("undoing", mq=mq, done=done, **{name: provider(name) for name in names})


@pytest.mark.parametrize(
    ("answer", "reason"), [(True, None), (False, "rejected"), (None, "cancelled")]
)
async def test_a_holiday_that_does_not_complete_is_undone_newest_first(mq, undoing, answer, reason):
    with Sandbox(mq, replay=True) as sandbox:
        handoff = await undoing["holidays"].send("Rome")
        await sandbox.drain()
        assert await (handoff.cancel() if answer is None else handoff.signal("approval", answer))
        await sandbox.drain()
        assert (await handoff.status()).reason == reason
    undone = ["cancel_hotel hotel", "cancel_flight flight"] if reason else []
    assert undoing["done"] == ["book_flight Rome", "book_hotel Rome", *undone]


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_the_machine_is_released_once_and_not_at_the_suspension(mq, undoing, ending):
    with Sandbox(mq, replay=True) as sandbox:
        handoff = await undoing["builds"].send("abc")
        await sandbox.drain()
        assert undoing["done"] == ["rent_machine abc"]
        assert await (handoff.cancel() if ending == "cancelled" else handoff.signal("report", "ok"))
        await sandbox.drain()
        assert (await handoff.status()).execution == ending
    assert undoing["done"] == ["rent_machine abc", "release_machine machine"]


async def test_a_patch_checks_only_the_refunds_that_were_not_waiting_yet(make_mq):
    old, new, checked = make_mq(), make_mq(), []

    @(before := old.channel("refunds")).consumer
    async def refund(order, ctx):
        await ctx.wait("approval", bool)

    await before.send("early", key="early")
    await old.drain()
    refunds = new.channel("refunds")
    run_page("changing-code", refunds=refunds, check_for_fraud=checked.append, pay=str.upper)
    handoffs = [refunds.handoff("early"), await refunds.send("late")]
    async with new.running():
        for handoff in handoffs:
            await handoff.signal("approval", True)
        assert [await handoff.result(timeout=30) for handoff in handoffs] == ["EARLY", "LATE"]
    assert checked == ["late"]
