"""Order and turns, whatever RabbitMQ does to the messages."""

import asyncio

import pytest

from handoff_mq.inbox import intake
from handoff_mq.relay import lost_messages
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


def chat(mq):
    return mq.channel("chat", order_by=lambda state: state[0])


async def test_a_deleted_queue_and_a_head_that_expires_in_the_broker(make_mq, amqp, monkeypatch):
    monkeypatch.setattr(lost_messages, "SUSPECT_AFTER_MS", 300)
    monkeypatch.setattr(lost_messages, "_CHECK_SECONDS", 0.1)
    relay, worker, done = make_mq(), make_mq(), []
    channel = chat(relay)
    chat(worker).consumer(lambda state: done.append(state))
    async with relay.running():
        expiring = await channel.send(("a", 0), ttl="1s")
        sent = [await channel.send(("a", number)) for number in range(1, 4)]
        assert (await failure(expiring)).reason == "expired"
        others = [await channel.send(("b", number)) for number in range(4, 6)]
        await until_status(others[0], delivery="sent")
        await amqp.queue_delete(f"{relay._engine.settings.namespace}.channel.chat")
        async with inside.serving(worker, relay=False):
            await result(sent[-1]), await result(others[-1])
    assert [n for _, n in sorted(done, key=lambda state: state[0])] == [1, 2, 3, 4, 5]


@pytest.mark.stores("redis")
@pytest.mark.parametrize("by", ["tenant", "conversation"])
async def test_a_flood_does_not_hide_others_in_the_broker(make_mq, monkeypatch, by):
    monkeypatch.setattr(intake, "LONG_INBOX", 100)
    relay, worker, release = make_mq(), make_mq(), asyncio.Event()
    channel = chat(relay) if by == "conversation" else relay.channel("chat")

    @worker.channel("chat").consumer(concurrency=2, per_tenant=1 if by == "tenant" else None)
    async def handle(state):
        if state[0] == "noisy":
            await release.wait()

    def send(name, number):
        return channel.send((name, number), tenant=name if by == "tenant" else None)

    await asyncio.gather(*(send("noisy", number) for number in range(4000)))
    await relay.drain()
    async with relay.running(), worker.running(grace=0):
        await result(await send("quiet", 0))
        await until(lambda: worker.admin.handoffs(status="running"))
