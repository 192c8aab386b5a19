"""A failed check never reaches the handler, never stops the worker, and keeps the bytes."""

import base64
import hashlib
import random
from dataclasses import dataclass

import pytest

from handoff_mq.payloads.packed import Packed
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.records import to_row
from handoff_mq.records.rows import Change, Put
from tests.support import inside
from tests.support.waiting import failure, result

LARGE = random.Random(1).randbytes(100_000)


async def refusal(mq, channel, handoff):
    seen = []
    channel.consumer(lambda state: seen.append(state))
    async with mq.running():
        failed = await failure(handoff)
        await result(await channel.send(b"sound"))
    assert (seen, (await handoff.status()).attempts) == ([b"sound"], 0)
    return failed


@pytest.mark.parametrize("state", [b"small", LARGE], ids=["whole", "chunked"])
@pytest.mark.parametrize(
    ("how", "reason"),
    [
        (inside.flip, "checksum_mismatch"),
        (lambda data: data[:-2], "checksum_mismatch"),
        (lambda data: None, "checkpoint_missing"),
    ],
    ids=["flipped", "truncated", "deleted"],
)
async def test_damaged_state(mq, metrics, state, how, reason):
    channel = mq.channel("c", bytes)
    handoff = await channel.send(state)
    await inside.damage(mq, handoff, how)
    assert (await refusal(mq, channel, handoff)).reason == reason
    assert metrics["state_checksum_mismatch_count"] == (reason == "checksum_mismatch")


async def test_a_dead_letter_shows_its_damaged_bytes(mq, metrics):
    channel = mq.channel("c", bytes)
    handoff = await channel.send(b"small")
    await inside.damage(mq, handoff, lambda data: data[:3])
    assert "3 of 6 bytes" in str(await refusal(mq, channel, handoff))
    assert base64.b64decode((await mq.admin.show(handoff.id, state=True))["bytes_base64"]) == b"Esm"
    assert metrics["truncated_payload_count"] == 1


async def test_an_oversize_state_is_refused_before_loading(make_mq):
    sender, receiver = make_mq(), make_mq(max_state_bytes=1000)
    handoff = await sender.channel("c").send(b"x" * 1001)
    await inside.damage(sender, handoff, lambda data: None)  # a load would say "missing"
    assert (await refusal(receiver, receiver.channel("c"), handoff)).reason == "oversize"


async def test_an_oversize_envelope(make_mq):
    receiver = make_mq(max_message_bytes=1000)
    handoff = await make_mq().channel("c").send(b"", headers={"h": "x" * 1000})
    assert (await refusal(receiver, receiver.channel("c"), handoff)).reason == "oversize"


async def test_a_state_of_another_type(make_mq):
    @dataclass
    class Unknown:
        pass

    receiver = make_mq()
    handoff = await make_mq().channel("c", Unknown).send(Unknown())
    failed = await refusal(receiver, receiver.channel("c", bytes), handoff)
    assert failed.reason == "schema_mismatch" and "Unknown" in str(failed)


async def test_bytes_that_match_their_checksum_but_are_no_state(mq, monkeypatch):
    channel, junk = mq.channel("c", bytes), b"\xff\xfe"
    packed = Packed(PayloadRef(hashlib.sha256(junk).digest(), 2, 1), junk, {})
    with monkeypatch.context() as patch:
        patch.setattr(mq._engine.payloads, "pack_here", lambda *_: packed)
        handoff = channel.send_sync(b"")
    assert (await refusal(mq, channel, handoff)).reason == "undecodable"


async def test_a_damaged_record(mq):
    channel = mq.channel("c", bytes)
    handoff = await channel.send(b"")
    row = to_row((await inside.records(mq, handoff)).delivery)
    await inside.repository(mq).write(Change([Put(row._replace(body=b"\x81\x01"), row.token)]))
    await mq.drain()
    assert (await refusal(mq, channel, handoff)).reason == "undecodable"
    assert await inside.part(mq, handoff, "damaged:delivery") == b"\x81\x01"


@pytest.mark.parametrize(
    ("how", "reason"),
    [(inside.flip, "checksum_mismatch"), (lambda data: None, "checkpoint_missing")],
)
async def test_a_damaged_step_record_is_not_run_again(mq, how, reason):
    channel, calls = mq.channel("c"), []

    @channel.consumer(backoff="1h")
    async def handle(state, ctx):
        await ctx.step("costly", calls.append, 1)
        raise RuntimeError

    handoff = await channel.send(0)
    await mq.drain()
    await inside.damage(mq, handoff, how, name="consumer-journal:1")
    await inside.rewrite(mq, (await inside.records(mq, handoff)).consumer, due_at=0)
    await mq.drain()
    assert ((await failure(handoff)).reason, calls) == (reason, [1])
    assert (await mq.admin.replay(handoff.id)).outcome == "refused"
    assert (await mq.admin.replay(handoff.id, from_checkpoint="start")).outcome == "done"
    await mq.drain()
    assert calls == [1, 1]
