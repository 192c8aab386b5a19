"""Migrations reach a channel's class however it is stored: registered, or through a plain base."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, NamedTuple

import pytest

from tests.support.waiting import result


class Money:
    def __init__(self, total):
        self.total = total

    def __eq__(self, other):
        return self.total == other.total


class Event:
    pass


@dataclass
class Paid(Event):
    total: int


class Label(str):
    pass


CASES = {
    "registered": (Money, Money, lambda old: Money(old.total * 100), lambda new: new.total),
    "standard": (Fraction, Fraction, lambda old: old * 100, int),
    "base": (Event, Paid, lambda old: old | {"total": old["total"] * 100}, lambda new: new.total),
}


@pytest.mark.parametrize("case", CASES)
async def test_step_values_and_signals_are_migrated_once(make_mq, case):
    cls, make, migrate, total = CASES[case]

    def release(version):
        mq = make_mq()
        channel = mq.channel("orders", cls, version=version)
        mq.register_type(Money, encode=lambda money: money.total, decode=Money)
        mq.register_type(Fraction, encode=str, decode=Fraction)
        if version == 2:
            channel.migration(from_version=1)(migrate)

        @channel.consumer(max_attempts=1)
        async def handle(state, ctx):
            whole = await ctx.step("whole", lambda: make(2))
            [nested] = await ctx.step("nested", lambda: [make(3)])
            [signalled] = await ctx.wait("edit", list[cls])
            await ctx.wait("deployed")
            return [total(one) for one in (state, whole, nested, signalled)]

        return mq, channel

    old, channel = release(1)
    await (await channel.send(make(1), key="k")).signal("edit", [make(4)])
    await old.drain()
    new, channel = release(2)
    await channel.handoff("k").signal("deployed")
    await new.drain()
    assert await result(channel.handoff("k")) == [100, 200, 300, 400]


async def test_a_channel_of_text_does_not_migrate_each_subclass_of_str(make_mq):
    def release(version):
        mq = make_mq()
        texts = mq.channel("texts", str, version=version)
        if version == 2:
            texts.migration(from_version=1)(str.upper)
        channel = mq.channel("jobs", int)

        @channel.consumer(max_attempts=1)
        async def handle(state, ctx):
            [label] = await ctx.step("label", lambda: [Label("a")])
            await ctx.wait("deployed")
            return str(label)

        return mq, channel

    old, channel = release(1)
    await channel.send(1, key="k")
    await old.drain()
    new, channel = release(2)
    await channel.handoff("k").signal("deployed")
    await new.drain()
    assert await result(channel.handoff("k")) == "a"


@dataclass
class Rush(Paid):
    pass


@dataclass
class Tip:
    total: int
    waiter: str


class Row(NamedTuple):
    total: int


@pytest.mark.parametrize(
    ("declared", "awaited", "answer", "total"),
    [
        (Paid | None, Paid, '{"total": 6}', 600),
        (Annotated[Paid, "note"], Paid, '{"total": 6}', 600),
        (Paid, Rush, '{"total": 6}', 600),
        (Event, Paid, '{"total": 6}', 600),
        (Paid | Row, Row, "[6]", 600),
        (Paid, str | Paid, '{"total": 6}', 600),
        (Paid, Paid | Tip, '{"total": 6}', 600),
        (Paid, Paid | Tip, '{"total": 6, "waiter": "Ada"}', 6),
    ],
)
async def test_an_operators_json_is_migrated_where_it_stands_for_the_channels_class(
    make_mq, declared, awaited, answer, total
):
    def release(version):
        channel = (mq := make_mq()).channel("orders", declared, version=version)
        if version == 2:
            channel.migration(from_version=1)(lambda old: old | {"total": old["total"] * 100})

        @channel.consumer(max_attempts=1)
        async def handle(state, ctx):
            edited = await ctx.wait("edit", awaited)
            await ctx.wait("deployed")
            return edited.total

        return mq, channel

    old, channel = release(1)
    handoff = await channel.send(Paid(1), key="k")
    await old.drain(), await old.admin.signal(handoff.id, "edit", answer), await old.drain()
    new, channel = release(2)
    await channel.handoff("k").signal("deployed")
    await new.drain()
    assert await result(channel.handoff("k")) == total
