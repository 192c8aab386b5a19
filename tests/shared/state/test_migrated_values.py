"""A channel's migrations reach its class in every stored value, and older workers leave those."""

from dataclasses import dataclass, make_dataclass
from typing import Any, TypedDict

import pytest

from handoff_mq import HandoffFailed, Lazy, current
from tests.support.waiting import failure, result


@dataclass
class Order:
    total: int
    """Dollars in version 1, and cents in version 2, so that no check can notice a skip."""


@dataclass
class Rush(Order):
    pass


@dataclass
class Basket:
    held: Any


@dataclass
class Edit:
    orders: list[Order] | None


class Declined(Exception):
    pass


def orders_of(mq, version, name="orders", cls=Order, **options):
    channel = mq.channel(name, cls, version=version, **options)
    if version == 2:
        channel.migration(from_version=1)(lambda old: old | {"total": old["total"] * 100})
    return channel


async def across_a_deploy(make_mq, handler, *, before=None, after=None, sent=None, **options):
    """The handler's value, if version 1 runs it and version 2 replays it."""

    def release(version):
        channel = orders_of(mq := make_mq(), version, **options)

        @channel.consumer(max_attempts=1)
        async def handle(order, ctx):
            value = await handler(order, ctx)
            await ctx.wait("deployed")
            return value

        return mq, channel

    old, channel = release(1)
    handoff = await channel.send(sent or Order(40), key="k")
    await old.drain()
    if before:
        await before(old, handoff)
        await old.drain()
    new, channel = release(2)
    if after:
        await after(new, channel.handoff("k"))
    await channel.handoff("k").signal("deployed")
    await new.drain()
    return await result(channel.handoff("k"))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda order: order, lambda order: order),
        (lambda order: [order], lambda held: held[0]),
        (lambda order: {"a": (1, order)}, lambda held: held["a"][1]),
        (Basket, lambda held: held.held),
        (lambda order: Basket(Lazy([order])), lambda held: held.held.get()[0]),
        (lambda order: [Rush(order.total)], lambda held: held[0]),
    ],
    ids=["alone", "list", "dict", "class", "lazy", "subclass"],
)
async def test_a_steps_value_is_migrated_once_however_deep(make_mq, wrap, unwrap):
    async def handler(order, ctx):
        return unwrap(await ctx.step("half", lambda: wrap(Order(order.total // 2)))).total

    assert await across_a_deploy(make_mq, handler) == 2000


async def test_a_steps_changes_to_its_arguments_are_migrated(make_mq):
    def fill(parts, basket, rush):
        parts.append(Order(1))
        basket.held, rush.total = [Order(2)], 3

    async def handler(order, ctx):
        await ctx.step("fill", fill, parts := [], basket := Basket(None), rush := Rush(0))
        return parts[0].total, basket.held[0].total, rush.total

    assert await across_a_deploy(make_mq, handler) == (100, 200, 300)


async def test_an_order_in_a_recorded_error_is_migrated(make_mq):
    def decline():
        raise Declined([Order(5)])

    async def handler(order, ctx):
        try:
            await ctx.step("pay", decline)
        except Declined as declined:
            return declined.args[0][0].total

    assert await across_a_deploy(make_mq, handler) == 500


async def test_a_step_that_returns_the_channels_typed_dict_is_migrated(make_mq):
    class Cart(TypedDict):
        total: int

    async def handler(cart, ctx):
        half = await ctx.step("half", lambda: {"total": 20})
        return half, await ctx.step("other", lambda: {"count": 1})

    ended = await across_a_deploy(make_mq, handler, cls=Cart, sent={"total": 40})
    assert ended == ({"total": 2000}, {"count": 1})


@pytest.mark.parametrize(
    "given",
    [
        {"before": lambda mq, handoff: handoff.signal("edit", Edit([Order(3)]))},
        {"after": lambda mq, handoff: handoff.signal("edit", Edit([Order(300)]))},
        {"before": lambda mq, handoff: handoff.signal("edit", {"orders": [{"total": 3}]})},
        {"before": lambda mq, one: mq.admin.signal(one.id, "edit", '{"orders": [{"total": 3}]}')},
        {"after": lambda mq, one: mq.admin.signal(one.id, "edit", '{"orders": [{"total": 3}]}')},
    ],
    ids=["old code", "new code", "a dict", "an operator before", "an operator after"],
)
async def test_a_signal_is_migrated_from_the_version_that_gave_it(make_mq, given):
    async def handler(order, ctx):
        return (await ctx.wait("edit", Edit)).orders[0].total

    async def early(mq, handoff):
        await given["after"](mq, handoff)
        await mq.drain()

    assert (
        await across_a_deploy(make_mq, handler, **given | {"after": given.get("after") and early})
        == 300
    )


async def test_a_result_a_prompt_and_an_event_are_read_as_todays_class(make_mq):
    channel = orders_of(old := make_mq(), 1, result=list[Order])

    @channel.consumer
    async def handle(order, ctx):
        ctx.emit([order])
        await ctx.wait("approval", prompt={"order": order})
        return [order]

    await channel.send(Order(4), key="k")
    await old.drain()
    handoff = orders_of(make_mq(), 2, result=list[Order]).handoff("k")
    assert (await handoff.waits())[0].prompt == {"order": Order(400)}
    await handoff.signal("approval")
    await old.drain()
    assert await result(handoff) == [Order(400)]
    assert [event.value async for event in handoff.events()] == [[Order(400)], "completed"]


async def test_a_renamed_class_is_migrated_in_the_result_of_a_channel_of_another_type(make_mq):
    def release(version, cls):
        mq = make_mq()
        orders, pricing = mq.channel("orders", cls, version=version), mq.channel("p", result=cls)
        pricing.consumer(lambda _: cls(2))

        @orders.consumer
        async def handle(order, ctx):
            priced = await ctx.ask("price", pricing, None)
            await ctx.wait("deployed")
            return repr(priced)

        return mq, orders

    old, orders = release(1, Order)
    handoff = await orders.send(Order(1))
    await old.drain()
    new, orders = release(2, make_dataclass("Purchase", [("cents", int)]))
    orders.migration(from_version=1)(lambda old: {"cents": old["total"] * 100})
    await handoff.signal("deployed")
    await new.drain()
    assert await result(handoff) == "Purchase(cents=200)"


async def test_a_handoffs_own_channel_decides_for_a_class_that_two_have(make_mq):
    def release(version):
        orders_of(mq := make_mq(), version)
        audit = mq.channel("audit", Order, result=Order)
        audit.consumer(lambda order: order)
        return mq, audit

    old, audit = release(1)
    await audit.send(Order(4), key="k")
    await old.drain()
    assert await result(release(2)[1].handoff("k")) == Order(4)


async def test_an_older_reader_is_refused_a_newer_result(make_mq):
    channel = orders_of(new := make_mq(), 2, result=Order)
    channel.consumer(lambda order: order)
    await channel.send(Order(400), key="k")
    await new.drain()
    with pytest.raises(HandoffFailed, match="at version 2, and this code knows 1"):
        await orders_of(make_mq(), 1, result=Order).handoff("k").result()


async def test_a_value_with_no_migration_is_a_dead_letter_that_replays_once_it_has_one(make_mq):
    def release(version, cls=Order):
        mq = make_mq()
        channel = orders_of(mq, version) if cls else mq.channel("orders", Order, version=version)
        jobs = mq.channel("jobs")

        @jobs.consumer
        async def handle(_, ctx):
            [order] = await ctx.step("load", lambda: [Order(4)])
            await ctx.wait("deployed")
            return channel.name, order.total

        return mq, jobs

    old, jobs = release(1)
    handoff = await jobs.send(None)
    await old.drain()
    await handoff.signal("deployed")
    await release(2, None)[0].drain()
    assert "no migration from version 1" in (await failure(handoff)).detail
    await old.admin.replay(handoff.id)
    await release(2)[0].drain()
    assert await result(handoff) == ("orders", 400)


@pytest.mark.parametrize("newer", ["step", "other path", "signal", "result"])
async def test_an_older_worker_leaves_a_newer_record_to_a_newer_one(make_mq, newer):
    def release(version):
        orders = orders_of(mq := make_mq(), version)
        pricing = orders_of(mq, version, "pricing", result=Order)
        if version == 2:
            pricing.consumer(lambda order: order)

        @orders.consumer(max_attempts=1)
        async def handle(order, ctx):
            if newer == "result":
                return (await ctx.ask("price", pricing, order)).total
            if newer == "other path" and version == 2:
                await ctx.sleep("added", 0)
            [kept] = await ctx.step("keep", lambda: [order])
            return (await ctx.wait("edit", Order | None) or kept).total

        return mq, orders

    (old, old_orders), (new, new_orders) = release(1), release(2)
    handoff = await old_orders.send(Order(4), key="k")
    await (old if newer in ("signal", "result") else new).drain()
    if newer == "result":
        await new.admin.pause("orders")
        await new.drain()
        await new.admin.resume("orders")
    else:
        await new_orders.handoff("k").signal("edit", Order(400) if newer == "signal" else None)
    await old.drain()
    assert ((await handoff.status()).execution, (await handoff.status()).attempts) == ("waiting", 0)
    async with old.running():
        assert "knows version 2" in (await old.admin.show(handoff.id))["why"]
    await new.drain()
    assert await result(handoff) == 400


async def test_sends_of_two_versions_keep_their_order(make_mq):
    old, new, ran = make_mq(), make_mq(), []
    senders = [orders_of(mq, n, order_by=lambda _: "one") for n, mq in ((1, old), (2, new))]
    senders[1].consumer(lambda order: ran.append(order.total))
    for n in range(6):
        await senders[n % 2].send(Order(n * 100 if n % 2 else n))
    await new.drain()
    assert ran == [0, 100, 200, 300, 400, 500]


async def test_an_older_publisher_leaves_a_newer_ones_call_to_it(make_mq):
    failures = [ConnectionError()]

    def publisher(version):
        @orders_of(make_mq(), version).publisher(key=lambda: "k")
        async def publish():
            [order] = await current().step("load", lambda: [Order(400)])
            if failures:
                raise failures.pop()
            return order

        return publish

    with pytest.raises(ConnectionError):
        await publisher(2)()
    with pytest.raises(HandoffFailed, match="records of version 2"):
        await publisher(1)()
    assert await publisher(2)() == Order(400)
