"""Asks, signals and cancels between services that each have a store."""

import asyncio
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from handoff_mq import HandoffFailed, Reject, SchemaError
from handoff_mq.waits import steering
from integration.services.helpers import is_published, until_transit_is_empty
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status

pytestmark = pytest.mark.stores("sqlite")


@dataclass
class Decision:
    note: str


@pytest.fixture
def pair(service):
    """The sender and the receiver, whose handler waits for an approval."""
    a, b = service("a"), service("b")

    @b.channel("c").consumer
    async def handle(state, ctx):
        decision = await ctx.wait("approval", Decision, timeout="1h", prompt={"about": state})
        return len(decision.note)

    return a, b


async def test_an_ask(service):
    a, b = service("a"), service("b")
    parents, remote = a.channel("parents"), a.channel("remote")

    @b.channel("remote").consumer
    async def work(how, ctx):
        await ctx.sleep("work", "1h" if how == "hang" else "400ms")
        if how == "reject":
            raise Reject
        return how

    @parents.consumer
    async def join(state, ctx):
        found = await ctx.ask_all("all", remote, ["fine", "reject"], return_exceptions=True)
        with pytest.raises(TimeoutError):
            await ctx.ask("slow", remote, "hang", timeout="1s")
        return [one.reason if isinstance(one, HandoffFailed) else one for one in found]

    async def is_cancelled(mq):
        return "cancelled" in (await mq.admin.status()).channels[-1].executions

    async with a.running(), b.running():
        assert await result(await parents.send(0)) == ["fine", "rejected"]
        await until(lambda: is_cancelled(b))
        await until(lambda: is_cancelled(a))


async def test_the_sender_sees_the_wait_and_answers_it(pair):
    a, b = pair
    async with a.running(), b.running():
        handoff = await a.channel("c").send("refund")
        await until_status(handoff, execution="suspended")
        [wait] = await handoff.waits()
        assert (wait.name, wait.prompt) == ("approval", {"about": "refund"})
        assert (await a.admin.signal(handoff.id, "approval", "3")).outcome == "refused"
        with pytest.raises(SchemaError, match="takes Decision"):
            await handoff.signal("approval", "no Decision")
        with patch("handoff_mq.handoff.require_fit"):  # as if only the receiver could tell
            assert await handoff.signal("approval", "no Decision")
        await until(handoff.waits)
        assert await handoff.signal("approval", Decision("x" * 1_000_000))
        assert await handoff.signal("approval", Decision("second")) is False
        assert await result(handoff) == 1_000_000
        await until_transit_is_empty(a)


async def test_an_answer_to_the_wait_that_the_sender_saw_does_not_answer_a_newer_one(service):
    a, b, amounts = service("a"), service("b"), [40]
    b.channel("c").consumer(lambda _, ctx: ctx.wait("approval", bool, prompt=amounts[-1]))

    async def answer(mq):
        [wait] = (await mq.admin.show(handoff.id))["waits"]
        return await mq.admin.signal(handoff.id, "approval", "true", seen=wait["stamp"])

    async with a.running(), b.running():
        handoff = await a.channel("c").send(0)
        await until_status(handoff, execution="suspended")
    amounts.append(5555)
    await answer(b)
    async with b.running():
        await until(b.admin.dead_letters)
        await b.admin.replay(handoff.id, rerun_steps=["approval"])
        await until(lambda: has_asked(b, handoff, 5555))
    assert await has_asked(a, handoff, 40)
    await answer(a)
    async with a.running(), b.running():
        await until(lambda: has_asked(a, handoff, 5555))
        assert (await answer(a)).outcome == "done" and await result(handoff) is True


async def has_asked(mq, handoff, prompt):
    return [wait["prompt"] for wait in (await mq.admin.show(handoff.id))["waits"]] == [prompt]


async def test_the_receivers_store_decides_between_two_signals(pair):
    a, b = pair
    async with a.running(), b.running():
        handoff = await a.channel("c").send(0)
        await until_status(handoff, execution="suspended")
        theirs = b.admin.signal(handoff.id, "approval", '{"note": "ab"}')
        repair, has_won = await asyncio.gather(theirs, handoff.signal("approval", Decision("a")))
        assert has_won is (repair.outcome != "done")
        assert await result(handoff) == (1 if has_won else 2)


async def test_signals_that_come_early_or_while_everything_is_down(pair, monkeypatch):
    a, b = pair
    channel = a.channel("c")
    assert await channel.handoff("unsent").signal("approval", Decision("1"), early=True)
    handoffs = [await channel.send(0, key=key) for key in ("unsent", "unaccepted", "suspended")]
    assert await handoffs[1].signal("approval", Decision("22"))
    async with a.running(), b.running():
        await until_status(handoffs[2], execution="suspended")
    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0.1)
    assert await handoffs[2].signal("approval", Decision("333"))
    async with a.running(), b.running():
        assert [await result(handoff) for handoff in handoffs] == [1, 2, 3]


async def test_a_cancel_reaches_the_chain_over_there(service):
    a, b = service("a"), service("b")
    there, onward, channel = b.channel("c"), b.channel("onward"), a.channel("c")

    @there.consumer
    async def handle(waits, ctx):
        await onward.send(0, key=ctx.key, delay="1h")
        if waits:
            await asyncio.Future()

    async with a.running(), b.running():
        running, ended = (
            await channel.send(True, key="running"),
            await channel.send(False, key="ended"),
        )
        await result(ended)
        await until_status(onward.handoff("running"), delivery="pending")
        assert await running.cancel("enough", chain=True) is True
        assert await ended.cancel(chain=True) is False
        error = await failure(running)
        assert (error.reason, error.detail) == ("cancelled", "enough")
        for key in ("running", "ended"):
            await until_status(onward.handoff(key), execution="cancelled")
    assert await a.admin.dead_letters() == await b.admin.dead_letters() == []


async def test_a_cancel_that_arrives_before_its_handoff(service, monkeypatch):
    a, b, ran = service("a"), service("b"), []
    there, channel = b.channel("c"), a.channel("c")
    there.consumer(ran.append)
    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0.1)
    assert await there.handoff("cancelled there").cancel(early=True)
    async with inside.serving(a):
        handoffs = [
            await channel.send(key, key=key) for key in ("in the broker", "cancelled there")
        ]
        await until(lambda: is_published(a, handoffs[0], 1))
        assert await handoffs[0].cancel()
        await a.drain()
        async with b.running():
            for handoff in handoffs:
                await until_status(handoff, execution="cancelled")
    assert ran == []
    assert await a.admin.dead_letters() == await b.admin.dead_letters() == []


async def test_a_service_signals_and_cancels_its_own_handoffs(service, monkeypatch):
    a = service("a")
    channel = a.channel("c")
    channel.consumer(lambda state, ctx: ctx.wait("go"))
    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0.1)
    signalled, cancelled = await channel.send(0), await channel.send(1)
    assert await signalled.signal("go", 1)
    async with inside.serving(a, consumers=False):
        await until(lambda: is_published(a, cancelled, 1))
        assert await cancelled.cancel()
    async with a.running():
        assert await result(signalled) == 1
        await until_status(cancelled, execution="cancelled")
