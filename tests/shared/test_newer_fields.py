"""A record keeps the fields that a later release gave it, whatever this release does with it."""

import cbor2
import pytest

from handoff_mq import Reject
from handoff_mq.model.envelope import Envelope
from tests.support import future, inside
from tests.support.waiting import failure, result


def add_fields(first, trailer):
    first |= {"tenant": "acme", "token": 0}
    trailer |= {"order": [1, {"after": b"x"}], "failures": 99}


async def assert_has_fields(mq, handoff, kind):
    first, trailer = future.maps((await future.row(mq, handoff, kind)).body)
    assert (first["tenant"], first["token"]) == ("acme", 0)
    trailer.pop("starts", None)
    assert trailer == {"order": [1, {"after": b"x"}], "failures": 99}
    return first


async def test_fields_outlive_relaying_retries_and_repairs(mq):
    channel, calls = mq.channel("c"), []

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        calls.append(state)
        await ctx.checkpoint(state + 1)
        if len(calls) < 3:
            raise RuntimeError
        return state

    def lengthen(first, trailer):
        add_fields(first, trailer)
        first["history"].append([5, "woken", "by a signal", {"by": "ann"}])
        first["checkpoints"][0][1].append("key 7")
        first["checkpoints"][0].append("more")

    handoff = await channel.send(0)
    await future.amend(mq, handoff, "delivery", add_fields)
    await mq.drain()
    await future.amend(mq, handoff, "consumer", lengthen)
    for _ in range(2):
        assert (await mq.admin.replay(handoff.id)).outcome == "done"
        await mq.drain()

    assert (await result(handoff), calls) == (2, [0, 1, 2])
    await assert_has_fields(mq, handoff, "delivery")
    first = await assert_has_fields(mq, handoff, "consumer")
    assert [5, "woken", "by a signal", {"by": "ann"}] in first["history"]
    assert [(saved[1][4:], saved[4:]) for saved in first["checkpoints"]] == [
        (["key 7"], ["more"]),
        ([], []),
        ([], []),
    ]
    history = (await mq.admin.show(handoff.id))["execution"]["history"]
    assert ("woken", "by a signal") in [(event["what"], event["detail"]) for event in history]


async def test_an_envelopes_fields_outlive_expiry_and_a_replay_that_signs_it_again(make_mq):
    mq = make_mq(signing_keys=["key" * 16])
    (channel := mq.channel("c")).consumer(lambda state: state)
    handoff = await channel.send("ran", ttl=0)

    def grow(first, trailer):
        add_fields(first, trailer)
        fields = cbor2.loads(first["envelope"]) | {"order_key": "k", "unknown": 1}
        fields["checkpoint"].append("zstd")
        first["envelope"] = mq._engine.payloads.signer.sign(Envelope.from_map(fields)).encode()

    await future.amend(mq, handoff, "delivery", grow)
    assert (await failure(handoff)).reason == "expired"
    await mq.admin.replay(handoff.id, extend="1h")
    await mq.drain()

    assert await result(handoff) == "ran"
    await assert_has_fields(mq, handoff, "delivery")
    first, _ = future.maps((await future.row(mq, handoff, "consumer")).body)
    fields = cbor2.loads(first["envelope"])
    assert (fields["order_key"], fields["unknown"], fields["checkpoint"][3:]) == ("k", 1, ["zstd"])
    assert fields["generation"] == 1


@pytest.mark.parametrize(
    ("in_first", "in_trailer"),
    [("over_budget", None), ("rejected", "over_budget"), ("expired", "over_budget")],
)
async def test_an_unknown_reason_is_shown_and_kept(mq, in_first, in_trailer):
    @(channel := mq.channel("c")).consumer
    def handle(state):
        raise Reject("no")

    def give_reason(first, trailer):
        first["reason"] = in_first
        trailer |= {"reason": in_trailer} if in_trailer else {}

    discarded, replayed = await channel.send(1), await channel.send(2)
    await mq.drain()
    for handoff in (discarded, replayed):
        await future.amend(mq, handoff, "consumer", give_reason)
    assert [letter.reason.value for letter in await mq.admin.dead_letters()] == ["over_budget"] * 2

    await mq.admin.discard(discarded.id)
    assert (await failure(discarded)).reason == "over_budget"
    first, trailer = future.maps((await future.row(mq, discarded, "consumer")).body)
    assert (first["reason"], trailer.get("reason")) == (in_first, in_trailer)

    await mq.admin.replay(replayed.id)
    first, trailer = future.maps((await future.row(mq, replayed, "consumer")).body)
    assert ("reason" in first, trailer) == (False, {})


async def test_bytes_after_a_record_that_make_no_trailer_are_kept(mq):
    (channel := mq.channel("c")).consumer(lambda state: state)
    handoff = await channel.send("ran")
    body = (await future.row(mq, handoff, "delivery")).body
    await future.rewrite(mq, handoff, "delivery", body=body + b"\xa1\xff")
    await mq.drain()
    assert await result(handoff) == "ran"
    assert (await future.row(mq, handoff, "delivery")).body.endswith(b"\xa1\xff")


@pytest.mark.parametrize(
    "damage",
    [{7: "key"}, {"history": ["garbage"]}, {"history": [[1]]}, {"reason": 3}, {"envelope": b"\1"}],
    ids=str,
)
async def test_damage_beside_new_fields_is_still_found(mq, damage):
    def spoil(first, trailer):
        add_fields(first, trailer)
        first |= damage

    handoff = await mq.channel("c").send(0)
    await future.amend(mq, handoff, "delivery", spoil)
    body = (await future.row(mq, handoff, "delivery")).body
    assert (await failure(handoff)).reason == "undecodable"
    assert await inside.part(mq, handoff, "damaged:delivery") == body
