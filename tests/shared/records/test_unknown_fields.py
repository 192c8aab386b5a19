"""An envelope keeps the fields that a newer service gave it. In a record, one is damage."""

import cbor2
import pytest

from handoff_mq.records.envelope import Envelope
from tests.support import inside, tampering
from tests.support.waiting import failure, result


async def test_an_envelopes_fields_outlive_expiry_and_a_replay_that_signs_it_again(make_mq):
    mq = make_mq(signing_keys=["key" * 16])
    (channel := mq.channel("c")).consumer(lambda state: state)
    handoff = await channel.send("ran", ttl=0)

    def grow(first):
        fields = cbor2.loads(first["envelope"]) | {"order_key": "k", "unknown": 1}
        fields["checkpoint"].append("zstd")
        first["envelope"] = mq._engine.payloads.signer.sign(Envelope.from_map(fields)).encode()

    await tampering.amend(mq, handoff, "delivery", grow)
    assert (await failure(handoff)).reason == "expired"
    await mq.admin.replay(handoff.id, extend="1h")
    await mq.drain()

    assert await result(handoff) == "ran"
    first = tampering.fields((await tampering.row(mq, handoff, "consumer")).body)
    fields = cbor2.loads(first["envelope"])
    assert (fields["order_key"], fields["unknown"], fields["checkpoint"][3:]) == ("k", 1, ["zstd"])
    assert fields["generation"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        {7: "key"},
        {"new": 1},
        {"history": ["garbage"]},
        {"history": [[1]]},
        {"reason": 3},
        {"attempts": "many"},
        {"envelope": b"\1"},
    ],
    ids=str,
)
async def test_a_record_that_cannot_be_read_is_a_dead_letter_that_keeps_its_bytes(mq, damage):
    handoff = await mq.channel("c").send(0)
    await tampering.amend(mq, handoff, "delivery", lambda first: first.update(damage))
    body = (await tampering.row(mq, handoff, "delivery")).body
    assert (await failure(handoff)).reason == "undecodable"
    assert await inside.part(mq, handoff, "damaged:delivery") == body
