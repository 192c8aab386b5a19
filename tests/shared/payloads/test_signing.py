"""Signing on a shared store."""

import hashlib

import cbor2
import pytest

from handoff_mq import HandoffFailed, Reject
from handoff_mq.payloads.packed import Role, head_name
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.rows import Change
from tests.support import inside
from tests.support.waiting import failure, result

FORGED = cbor2.dumps("forged")


def receiving(mq):
    channel, decoded = mq.channel("c", str), []
    channel.invariant(decoded.append)
    channel.consumer(lambda state: state.upper())
    return decoded


async def plant(mq, handoff, role, signature=b""):
    checkpoint = PayloadRef(hashlib.sha256(FORGED).digest(), len(FORGED), 1, signature)
    await inside.repository(mq).write(
        Change([], {(handoff.id, head_name(role, checkpoint)): FORGED})
    )
    return checkpoint


async def test_keys_rotate_while_work_is_under_way(make_mq):
    sender, receiver = (
        make_mq(signing_keys=["old" * 16, "new" * 16]),
        make_mq(signing_keys=["new" * 16, b"old" * 16]),
    )
    receiving(receiver)
    handoff = await sender.channel("c").send("a", ttl="1h", headers={"z": 0.5, "a": None})
    await receiver.drain()
    assert await result(handoff) == "A"


@pytest.mark.parametrize("keys", [[], ["another" * 16]])
async def test_what_is_not_signed_with_our_keys_is_never_decoded(make_mq, keys):
    sender, receiver = make_mq(signing_keys=keys), make_mq(signing_keys=["ours" * 16])
    decoded = receiving(receiver)
    handoff = await sender.channel("c").send("a")
    await receiver.drain()
    assert ((await failure(handoff)).reason, decoded) == ("bad_signature", [])
    assert "state" not in await receiver.admin.show(handoff.id, state=True)
    assert (await receiver.admin.replay(handoff.id)).outcome == "refused"


async def test_a_stored_state_cannot_be_swapped_along_with_its_hash(make_mq):
    mq = make_mq(signing_keys=["k" * 16])
    decoded = receiving(mq)
    handoff = await make_mq(signing_keys=["k" * 16]).channel("c").send("a")
    delivery = (await inside.records(mq, handoff)).delivery
    forged = delivery.envelope._replace(checkpoint=await plant(mq, handoff, Role.SENT))
    await inside.rewrite(mq, delivery, envelope=forged)
    assert "state" not in await mq.admin.show(handoff.id, state=True)
    await mq.drain()
    assert ((await failure(handoff)).reason, decoded) == ("bad_signature", [])


async def test_a_forged_message_is_kept_and_spares_the_real_handoff(make_mq):
    mq = make_mq(signing_keys=["k" * 16])
    receiving(mq)
    handoff = await make_mq(signing_keys=["k" * 16]).channel("c").send("a", ttl="1h")
    real = await inside.envelope(mq, handoff)
    changes = [{"deadline": 1}, {"generation": 9}, {"signature": b""}, {"unknown": {"new": 1}}]
    await inside.deliver(mq, *(real._replace(**change) for change in changes))
    assert [letter.reason for letter in await mq.admin.dead_letters()] == ["bad_signature"] * 4
    await mq.drain()
    assert await result(handoff) == "A"


@pytest.mark.parametrize("target", ["nothing", "checkpoint", "step", "result"])
async def test_what_a_handler_records_is_signed_too(make_mq, target):
    mq, seen = make_mq(signing_keys=["k" * 16]), []
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        seen.append((state, await ctx.step("s", lambda: "genuine")))
        if state == "sent":
            await ctx.checkpoint("saved")
            raise Reject
        return "done"

    handoff = await channel.send("sent")
    await mq.drain()
    assert (await make_mq().admin.replay(handoff.id)).outcome == "done"  # which needs no keys
    execution = (await inside.records(mq, handoff)).consumer
    [saved] = execution.checkpoints
    if target == "checkpoint":
        forged = await plant(mq, handoff, Role.SAVED, saved.checkpoint.signature)
        await inside.rewrite(mq, execution, checkpoints=[saved._replace(checkpoint=forged)])
    if target == "step":

        def forge(part):
            body = part[64:].replace(b"genuine", b"forgery")
            return hashlib.sha256(body).digest() + part[32:64] + body

        await inside.damage(mq, handoff, forge, name="consumer-journal:1")
    await mq.drain()
    if target == "result":
        execution = (await inside.records(mq, handoff)).consumer
        await inside.rewrite(mq, execution, result=await plant(mq, handoff, Role.RESULT))
    if target == "nothing":
        assert await result(handoff) == "done"
    else:
        assert (await failure(handoff)).reason == "bad_signature"
    assert seen[1:] == ([("saved", "genuine")] if target in ("nothing", "result") else [])


async def test_a_new_deadline_is_signed_and_so_needs_the_keys(make_mq):
    mq = make_mq(signing_keys=["k" * 16])
    receiving(mq)
    handoff = await make_mq(signing_keys=["k" * 16]).channel("c").send("a", ttl=0)
    with pytest.raises(HandoffFailed, match="expired"):
        await result(handoff)
    assert "signing_keys" in (await make_mq().admin.replay(handoff.id, extend="1h")).detail
    await mq.admin.replay(handoff.id, extend="1h")
    await mq.drain()
    assert await result(handoff) == "A"
