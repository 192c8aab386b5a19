"""Duplicates, replays, confirms and broker dead letters, in the orders that could go wrong."""

import asyncio
import base64

import cbor2
import pytest

from handoff_mq import Reject, StoreUnavailable
from handoff_mq.brokers.port import DEAD
from handoff_mq.processes.worker import make_inbox
from handoff_mq.records.records import change
from handoff_mq.store.repository import Claim
from tests.support import inside
from tests.support.waiting import result, until


async def claim(mq, handoff):
    """As a relay does before it publishes."""
    queue = (await inside.records(mq, handoff)).delivery.queue
    [sending] = await inside.repository(mq).claim([Claim(queue, queue.at("sending"), 1)], 60_000)
    return sending


async def confirm(mq, sending):
    repository = inside.repository(mq)
    return await repository.write(change(sending, sending.sent(await repository.now(), "message")))


async def test_duplicate_envelopes_run_once(make_mq):
    mq, calls = make_mq(), []
    channel = mq.channel("c")
    channel.consumer(lambda state: calls.append(state))
    envelope = await inside.envelope(mq, await channel.send(1))
    await asyncio.gather(*(inside.deliver(make_mq(), envelope, envelope) for _ in range(4)))
    await mq.drain()
    await inside.deliver(mq, envelope)
    await mq.drain()
    assert calls == [1]


async def test_acceptance_outruns_the_confirm_and_wins(mq):
    handoff = await mq.channel("c").send(1)
    sending = await claim(mq, handoff)
    await inside.deliver(mq, sending.envelope)
    assert not await confirm(mq, sending)
    status = await handoff.status()
    assert (status.delivery, status.execution) == ("delivered", "waiting")


async def test_once_accepted_the_execution_is_the_only_dead_letter(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state: pytest.fail("it ran past its deadline"))
    handoff = await channel.send(1, ttl=0)
    assert (await handoff.status()).delivery == "dead"
    await inside.deliver(mq, await inside.envelope(mq, handoff))
    await mq.drain()
    assert [(d.record, d.reason) for d in await mq.admin.dead_letters()] == [
        ("consumer", "expired")
    ]


async def test_a_lower_generation_is_ignored_everywhere(mq):
    handoff = await mq.channel("c").send(1, ttl=0)
    old = await inside.envelope(mq, handoff)
    await handoff.status()
    await mq.admin.replay(handoff.id, extend="1h")
    await confirm(mq, await claim(mq, handoff))
    await inside.deliver(mq, old)
    await inside.deliver(mq, old, to=DEAD)
    status = await handoff.status()
    assert (status.delivery, status.execution) == ("sent", None)


@pytest.mark.parametrize(
    ("before", "after"),
    [("dead", "waiting"), ("completed", "completed"), ("discarded", "discarded")],
)
async def test_a_higher_generation_revives_only_a_dead_execution(mq, before, after):
    channel = mq.channel("c")

    @channel.consumer
    def handle(state):
        if before != "completed":
            raise Reject

    handoff = await channel.send(1)
    await mq.drain()
    if before == "discarded":
        await mq.admin.discard(handoff.id)
    delivery = (await inside.records(mq, handoff)).delivery
    await inside.deliver(mq, delivery.envelope)
    assert (await handoff.status()).execution == before

    replayed = delivery.envelope._replace(generation=1)
    await inside.rewrite(mq, delivery, envelope=replayed)
    await inside.deliver(mq, replayed)
    assert (await handoff.status()).execution == after


async def test_a_discarded_delivery_is_not_accepted(mq):
    handoff = await mq.channel("c").send(1, ttl=0)
    await handoff.status()
    await mq.admin.discard(handoff.id)
    await inside.deliver(mq, await inside.envelope(mq, handoff))
    assert (await handoff.status()).execution is None


async def test_broker_dead_letters_are_judged_per_envelope(mq):
    channel, sent = mq.channel("c"), {}
    for key, ttl in (("accepted", None), ("late", 0), ("fresh", "1h")):
        sent[key] = await claim(mq, await channel.send(1, key=key, ttl=ttl))
        await confirm(mq, sent[key])
    await inside.deliver(mq, sent["accepted"].envelope)
    await inside.deliver(mq, *(delivery.envelope for delivery in sent.values()), to=DEAD)
    deliveries = [(await inside.records(mq, channel.handoff(key))).delivery for key in sent]
    assert [(d.status, d.reason) for d in deliveries] == [
        ("delivered", None),
        ("dead", "expired"),
        ("pending", None),
    ]


async def test_an_envelope_with_no_delivery_never_runs(mq):
    channel, calls = mq.channel("c"), []
    channel.consumer(lambda state: calls.append(state))
    handoff = await channel.send(1, key="k")
    envelope = await inside.envelope(mq, handoff)
    await mq.drain()
    assert await mq.admin.prune(older_than=0) == 1

    await inside.deliver(mq, envelope._replace(sent_at=1))  # a late copy, from before `retention`
    assert await mq.admin.dead_letters() == []
    await inside.deliver(mq, envelope)
    await mq.drain()
    [letter] = await mq.admin.dead_letters()
    assert (calls, letter.reason, (await handoff.status()).execution) == (
        [1],
        "checkpoint_missing",
        None,
    )
    assert "service and transit" in letter.detail


async def test_garbled_messages_become_dead_letters_with_their_bytes(make_mq):
    mq = make_mq(max_message_bytes=5000)
    channel = mq.channel("c")
    channel.consumer(lambda state: state)
    handoff = await channel.send("the sound one")
    sound = (await inside.envelope(mq, handoff)).to_map()
    bodies = [b"", b"hello", b'{"json": 1}', b"\x9b" + b"\xff" * 8, b"\x81" * 2000, b"x" * 50_000]
    bodies += [
        cbor2.dumps([sound | odd])
        for odd in ({"format": 2}, {"sent_at": 2**70}, {"checkpoint": []}, {"channel": "a/b"})
    ]
    bodies.append(cbor2.dumps([5, sound]))
    for body in bodies * 2:
        await make_inbox(mq._engine).receive("c", body)
    letters = await mq.admin.dead_letters()
    kept = {
        base64.b64decode((await mq.admin.show(d.id, state=True))["bytes_base64"]): d.reason
        for d in letters
    }
    assert kept == {body: "oversize" if len(body) > 5000 else "undecodable" for body in bodies}
    assert (await handoff.status()).execution == "waiting"
    await mq.drain()
    assert await result(handoff) == "the sound one"


async def test_a_dead_relays_claim_is_taken_over(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state: state)
    handoff = await channel.send(1)
    await inside.rewrite(mq, await claim(mq, handoff), due_at=0)
    await mq.drain()
    assert await result(handoff) == 1


async def test_a_write_whose_reply_is_lost_counts_once(mq, monkeypatch):
    channel, onward, got = mq.channel("c"), mq.channel("next"), []
    onward.consumer(lambda state: got.append(state))
    store_class, lost = type(inside.repository(mq).store), set()
    write = store_class.write

    async def forgetful(self, changes):
        applied = await write(self, changes)
        tokens = {(put.row.token, put.row.queue) for one in changes for put in one.puts}
        if not tokens <= lost:
            lost.update(tokens)
            raise StoreUnavailable("the reply was lost")
        return applied

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("s", got.append, "step", repeat=False)
        await ctx.checkpoint(2)
        ctx.send_on_complete(onward, "onward")
        return ctx.attempt

    monkeypatch.setattr(store_class, "write", forgetful)
    async with mq.running():
        assert await result(await channel.send(1)) == 1
        await until(lambda: len(got) == 2)
    await mq.drain()
    assert got == ["step", "onward"]
