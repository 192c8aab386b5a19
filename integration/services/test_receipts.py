"""What each service knows of a handoff that runs in the other."""

import asyncio

import aio_pika
import cbor2
import pytest

from handoff_mq import KeyConflict, Reject
from handoff_mq.records.wire import encode_message
from handoff_mq.remote.receipt_receiver import ReceiptReceiver
from handoff_mq.remote.rules.receipt import Receipt
from integration.services.helpers import echoing, transit_of, until_transit_is_empty
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def receipts(monkeypatch):
    """While `receipts.are_lost`, they are collected here instead of being applied."""

    class Lost(list):
        are_lost = True

    lost, apply = Lost(), ReceiptReceiver._apply

    async def maybe(self, batch):
        return (lost.extend(batch) or []) if lost.are_lost else await apply(self, batch)

    monkeypatch.setattr(ReceiptReceiver, "_apply", maybe)
    return lost


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_a_dead_letter_shows_on_both_sides_and_either_replays_it(service, side):
    sender, receiver = service("a"), service("b")

    @receiver.channel("c").consumer
    async def handle(state, ctx):
        if ctx.attempt == 1:
            raise Reject("not yet")
        return state

    async with sender.running(), receiver.running():
        handoff = await sender.channel("c").send(1)
        failed = await failure(handoff)
        assert (failed.reason, "not yet" in failed.detail) == ("rejected", True)
        await until_transit_is_empty(sender)  # so a replay cannot be relying on it
        admin = (sender if side == "sender" else receiver).admin
        assert (await admin.replay(handoff.id)).outcome == "done"
        await until_status(handoff, execution="completed", attempts=2)
        assert await result(handoff) == 1
    assert await sender.admin.dead_letters() == await receiver.admin.dead_letters() == []


async def test_receipts_may_be_lost_repeated_and_reordered(service, receipts, impatient):
    sender, receiver, release = service("a"), service("b"), asyncio.Event()

    @receiver.channel("c").consumer(max_attempts=1)
    async def handle(state, ctx):
        await release.wait()
        if ctx.attempt == 1:
            raise Reject
        return state

    def saw(status):
        return lambda: any(receipt.status == status for receipt in receipts)

    async with sender.running(), receiver.running():
        handoff = await sender.channel("c").send(1)
        await until(saw("running"))
        receipts.are_lost = False
        await until_status(handoff, execution="running", attempts=1)
        receipts.are_lost = True
        release.set()
        await until(saw("dead"))
        receipts.are_lost = False
        await until_status(handoff, execution="dead")
        receipts.are_lost = True
        await receiver.admin.replay(handoff.id)
        await until(saw("completed"))
        receipts.are_lost = False
        await until_status(handoff, execution="completed")
    stale = encode_message([cbor2.dumps(receipt.to_map()) for receipt in reversed(receipts)])
    await inside.give_back(sender, stale)
    assert await result(handoff) == 1


async def test_a_passed_deadline_is_no_proof_that_the_work_did_not_run(
    service, receipts, impatient
):
    sender, receiver = service("a"), service("b")
    calls = echoing(receiver)
    async with sender.running(), receiver.running():
        handoff = await sender.channel("c").send(1, ttl="3s")
        with pytest.raises(TimeoutError):
            await handoff.result(timeout=4)
        receipts.are_lost = False
        assert (await result(handoff), calls) == (1, [1])


async def test_another_services_relay_passes_on_the_brokers_dead_letter(service, amqp, namespace):
    sender, bystander, receiver = service("a"), service("z"), service("b")
    calls = echoing(receiver)
    handoff = await sender.channel("c").send(1, ttl="2s")
    await sender.drain()

    async def is_passed_on():
        queue = await amqp.declare_queue(f"{namespace}.service.a", passive=True)
        return queue.declaration_result.message_count

    async with bystander.running():
        await until(is_passed_on)
    async with sender.running(), receiver.running():
        assert (await failure(handoff)).reason == "expired"

        async def is_confirmed():
            return "receiver first saw it" in (await failure(handoff)).detail

        await until(is_confirmed)
        await sender.admin.replay(handoff.id, extend="1h")
        assert (await result(handoff), calls) == (1, [1])


async def test_one_key_from_several_senders(service):
    first, same, other, receiver = (service(name) for name in ("a1", "a2", "a3", "b"))
    calls = []
    (own := receiver.channel("c")).consumer(lambda state: calls.append(state) or state)
    async with first.running(), same.running(), other.running(), receiver.running():
        assert await result(await first.channel("c").send("x", key="k")) == "x"
        assert await result(await same.channel("c").send("x", key="k")) == "x"
        assert (await failure(await other.channel("c").send("y", key="k"))).reason == "key_conflict"
        with pytest.raises(KeyConflict):
            await own.send("y", key="k")
        assert await result(await own.send("local")) == "local"
        await until_transit_is_empty(receiver)
    assert calls == ["x", "local"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"retention": "1ms"}, "too_old"),
        ({"max_state_bytes": 3}, "oversize"),
        ({"signing_keys": ["theirs" * 16]}, "bad_signature"),
    ],
)
async def test_a_refusal_reaches_the_sender_who_can_replay_it(service, settings, reason):
    sender = service("a", signing_keys=["shared" * 16, "theirs" * 16])
    strict, fixed = service("b", **settings), service("b")
    refused_calls, calls = echoing(strict), echoing(fixed)
    async with sender.running():
        handoff = await sender.channel("c").send("state")
        async with strict.running():
            assert (await failure(handoff)).reason == reason
        await sender.admin.replay(handoff.id)
        async with fixed.running():
            assert (await result(handoff), refused_calls, calls) == ("state", [], ["state"])


async def test_readiness_crosses_services(service):
    sender, receiver, release = service("a"), service("b"), asyncio.Event()
    channel, newer = sender.channel("c"), service("a").channel("c", version=2)
    receiver.channel("c").consumer(concurrency=1)(lambda state: release.wait())

    async def becomes(state):
        async def holds():
            return (await channel.readiness()).state == state

        await until(holds)

    async with sender.running():
        await becomes("nobody")
        async with receiver.running():
            await channel.send(1, require_ready="30s")
            await becomes("busy")
            assert (await newer.readiness()).state == "incompatible"
            release.set()
            await becomes("ready")
        await becomes("nobody")


async def test_forgeries_change_nothing_and_cannot_point_outside(service, amqp, namespace):
    sender, receiver = service("a"), service("b")
    calls = echoing(receiver)
    handoff = await sender.channel("c").send(1)
    real = await inside.envelope(sender, handoff)
    forged = {
        "service.a": [Receipt(handoff.id, real.checkpoint.sha256, "completed", revision=99)],
        "channel.c": [real._replace(deadline=1), real._replace(sender="../a")],
    }
    await receiver.drain()
    await service("a", store=sender._engine.settings.store + "2").drain()  # declares its queue
    for queue, items in forged.items():
        for item in items:
            body = encode_message([cbor2.dumps(item.to_map())])
            await amqp.default_exchange.publish(aio_pika.Message(body), f"{namespace}.{queue}")
    await receiver.drain()
    async with sender.running(), receiver.running():
        assert (await result(handoff), calls) == (1, [1])
    reasons = [sorted(d.reason for d in await mq.admin.dead_letters()) for mq in (sender, receiver)]
    assert reasons == [["bad_signature"], ["bad_signature", "undecodable"]]


async def test_a_receiver_never_forgets_what_it_would_accept_again(service):
    sender, receiver = service("a"), service("b")
    echoing(receiver)
    await sender.channel("c").send(1)
    await sender.drain(), await receiver.drain()
    assert await receiver.admin.prune(older_than=0) == 0


async def test_a_replay_at_the_receiver_overrules_a_discard_at_the_sender(service, impatient):
    sender, receiver = service("a"), service("b")
    receiver.channel("c").consumer(max_attempts=1)(lambda state, ctx: 1 / (ctx.attempt - 1))
    handoff = await sender.channel("c").send(1)
    await sender.drain(), await receiver.drain(), await sender.drain()
    assert (await sender.admin.discard(handoff.id)).outcome == "done"
    await receiver.admin.replay(handoff.id)
    await receiver.drain()
    async with transit_of(sender) as transit:
        await transit.delete("a", await transit.names("a"))
    async with sender.running(), receiver.running():
        await until_status(handoff, execution="completed")
    assert await result(handoff) == 1
