import asyncio
import sqlite3
from dataclasses import dataclass

import pytest

from handoff_mq import KeyConflict, current
from handoff_mq.records.records import change
from tests.support import inside
from tests.support.histories import KEY, NEW_KEY
from tests.support.waiting import result

OTHERS = pytest.mark.parametrize(("first", "second"), [("a", "b"), (None, "b"), ("a", None)])
LABELS = pytest.mark.parametrize("label", ["tenant", "subject"])


@OTHERS
@LABELS
async def test_a_known_key_is_refused_to_another_owner(mq, label, first, second):
    for to in (mq.channel("c"), mq.sink("s")(lambda state: None)):
        handoff = await to.send("same", key="k", **{label: first})
        with pytest.raises(KeyConflict, match=f"different {label}"):
            await to.send("same", key="k", **{label: second})
        assert (await to.send("same", key="k", **{label: first})).id == handoff.id
        assert (await to.send("same", key="k", keep_first=True, **{label: second})).id == handoff.id


@LABELS
async def test_each_other_owners_staged_send_is_a_dead_letter(mq, label):
    jobs, onward = mq.channel("jobs"), mq.channel("onward")
    jobs.consumer(lambda _, ctx: ctx.send_on_complete(onward, "same", key="k"))
    for who in "abacb":
        await jobs.send(0, **{label: who}), await mq.drain()
    letters = await mq.admin.dead_letters()
    assert [letter.reason for letter in letters] == ["key_conflict"] * 2
    assert f"different {label}" in letters[0].detail


@LABELS
async def test_one_handler_cannot_stage_a_key_for_two_owners(mq, label):
    jobs, onward = mq.channel("jobs"), mq.channel("onward")

    @jobs.consumer
    async def handle(_, ctx):
        ctx.send_on_complete(onward, "same", key="k", **{label: "a"})
        with pytest.raises(KeyConflict, match=label):
            ctx.send_on_complete(onward, "same", key="k", **{label: "b"})
        return "refused"

    handoff = await jobs.send(0)
    await mq.drain()
    assert await result(handoff) == "refused"


async def test_a_subject_and_arguments_stay_the_same_across_changes_of_keys(make_mq):
    for keys in ([], [KEY], [NEW_KEY, KEY], [NEW_KEY]):
        mq = make_mq(encryption_keys=keys)
        jobs, onward = mq.channel("jobs"), mq.channel("onward")
        jobs.consumer(lambda _, ctx, to=onward: ctx.send_on_complete(to, 0, key="inherited"))
        price = mq.channel("p").publisher(
            key=lambda key, letter: key, subject=lambda key, letter: "Ada"
        )(lambda key, letter: letter)
        for key in ("first", "keyed")[: 1 + bool(keys)]:
            await onward.send(0, key=key, subject="Ada")
            assert await asyncio.to_thread(price, key, "z") == "z"
            with pytest.raises(KeyConflict):
                await onward.send(0, key=key, subject="Grace")
            with pytest.raises(KeyConflict):
                await asyncio.to_thread(price, key, "y")
        if keys:
            await jobs.send(0, subject="Ada"), await mq.drain()
    assert await mq.admin.dead_letters() == []


@dataclass
class Cart:
    items: list[str]


async def test_a_publisher_refuses_other_arguments_and_names_them(mq):
    @mq.channel("c").publisher(key=lambda key, *_, **__: key)
    async def price(key, cart, db, *extras, rush=False):
        return len(cart.items)

    one, other = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
    assert await price("k", Cart(["pen"]), one) == 1
    assert await price("k", Cart(["pen"]), other, rush=False) == 1
    with pytest.raises(KeyConflict, match=r"differs in cart\.items"):
        await price("k", Cart(["pen", "ink"]), one)
    with pytest.raises(KeyConflict, match="differs in rush"):
        await price("k", Cart(["pen"]), one, rush=True)
    with pytest.raises(KeyConflict):
        await price("k", Cart(["pen"]), one, "gift wrap")
    one.close(), other.close()


@LABELS
@pytest.mark.parametrize("keep_first", [False, True])
def test_a_def_publisher_refuses_another_owner_unless_it_keeps_the_first(mq, label, keep_first):
    owners = iter("ab")
    options = {label: lambda: next(owners), "keep_first": keep_first}
    price = mq.channel("c").publisher(key=lambda: "k", **options)(lambda: 1)
    assert price() == 1
    if keep_first:
        assert price() == 1
    else:
        with pytest.raises(KeyConflict, match=label):
            price()


async def test_what_a_publisher_counts_of_its_own_calls_is_no_argument(mq):
    channel, calls = mq.channel("c"), 0

    class Pricer:
        def __init__(self):
            self.calls = 0

        @channel.publisher(key=lambda self, key: key)
        async def price(self, key):
            self.calls += 1
            return self.calls

    @channel.publisher(key=lambda: "no arguments")
    async def count():
        nonlocal calls
        return (calls := calls + 1)

    pricer = Pricer()
    assert [await pricer.price(key) for key in "abb"] == [1, 2, 2]
    assert [await Pricer().price("b"), await count(), await count()] == [2, 1, 1]


@pytest.mark.parametrize("has_steps", [False, True])
async def test_a_failed_call_may_be_corrected_until_it_has_recorded_a_step(mq, has_steps):
    @mq.channel("c").publisher(key=lambda count: "k")
    async def share(count):
        if has_steps:
            await current().step("total", int)
        return 100 // count

    with pytest.raises(ZeroDivisionError):
        await share(0)
    if not has_steps:
        assert [await share(4), await share(4)] == [25, 25]
    with pytest.raises(KeyConflict):
        await share(5)


async def test_a_call_that_was_recorded_without_digests_takes_any_arguments(mq):
    @(channel := mq.channel("c")).publisher(key=lambda count: "k")
    async def price(count):
        return count

    await price(1)
    old = (await inside.repository(mq).read(channel.handoff("k").id)).publisher
    await inside.repository(mq).write(change(old, old.changed(arguments=None)))
    assert await price(2) == 1
