"""A store or a broker that is down, restarts or loses things. Each test kills a private server."""

import asyncio

import aio_pika
import pytest

from handoff_mq import StoreUnavailable
from handoff_mq.inbox import intake
from handoff_mq.relay import lost_messages
from handoff_mq.worker import slots
from tests.crashes import windows
from tests.crashes.check import survives_each
from tests.support import inside
from tests.support.waiting import result, until, until_status

on_sqlite = pytest.mark.stores("sqlite")


@pytest.fixture
def quick_loss_checks(monkeypatch):
    monkeypatch.setattr(lost_messages, "SUSPECT_AFTER_MS", 500)
    monkeypatch.setattr(lost_messages, "_CHECK_SECONDS", 0.1)


async def depth(amqp, namespace):
    queue = await amqp.declare_queue(f"{namespace}.channel.c", passive=True)
    return queue.declaration_result.message_count


@pytest.mark.embedded
async def test_a_store_outage_fails_a_send_and_costs_a_handler_nothing(app, mq, store_server):
    app.write("""
        @mq.channel("c").consumer(max_attempts=1)
        def handle(state, ctx):
            note(state)
            wait_for_file("down")
            if state == "fails" and first_time():
                raise ConnectionError("as its own driver would")
            return ctx.step("during the outage", lambda: state)
    """)
    channel = mq.channel("c")
    before, fails = await channel.send("before"), await channel.send("fails")
    await app.worker()
    await until(lambda: len(app.notes()) == 2)
    store_server.kill()
    app.touch("down")
    late = app.start("worker", "app:mq")
    with pytest.raises(StoreUnavailable) as raised:
        await channel.send("during")
    assert "secret" not in str(raised.value) + app.output(late)
    await asyncio.to_thread(store_server.start)
    await until(lambda: "worker ready" in app.output(late))
    assert [await result(before), await result(await channel.send("after"))] == ["before", "after"]
    assert await result(fails) == "fails"
    assert sorted(app.notes()) == ["after", "before", "fails", "fails"]


@on_sqlite
async def test_a_handler_lives_through_a_broker_restart_and_sending_goes_on(app, mq, rabbit):
    app.write("""
        @mq.channel("c").consumer
        def handle(state):
            note(state)
            wait_for_file("back")
    """)
    app.configure(lease="5s")
    channel = mq.channel("c")
    await app.worker()
    before = await channel.send("before")
    await until(app.notes)
    await asyncio.to_thread(rabbit.stop)
    during = await channel.send("during")
    await asyncio.to_thread(rabbit.start)
    await until(lambda: len(app.notes()) == 2)
    app.touch("back")
    await result(before), await result(during)
    assert app.notes() == ["before", "during"]


@pytest.mark.stores("sqlite", "redis", "postgres")
async def test_a_deleted_queue_is_refilled_and_a_slow_one_is_not(
    make_mq, amqp, namespace, quick_loss_checks
):
    sender, receiver = make_mq(pack=1), make_mq()
    channel = sender.channel("c")
    receiver.channel("c").consumer(lambda state: state)

    async def publishes():
        found = [(await inside.records(sender, handoff)).delivery for handoff in handoffs]
        return {delivery.attempts for delivery in found}

    async def are_published_again():
        return await publishes() == {2}

    async with sender.running():
        handoffs = [await channel.send(number) for number in range(5)]
        await until_status(handoffs[-1], delivery="sent")
        await asyncio.sleep(1.5)  # three times as long as it takes to be suspected
        assert (await publishes(), await depth(amqp, namespace)) == ({1}, 5)
        await amqp.queue_delete(f"{namespace}.channel.c")
        await until(are_published_again)
        await receiver.drain()
    assert [await result(handoff) for handoff in handoffs] == list(range(5))


@on_sqlite
async def test_a_foreign_message_is_kept_and_only_references_travel(make_mq, amqp, namespace):
    sender, receiver = make_mq(), make_mq()
    receiver.channel("c").consumer(lambda state: len(state))
    handoff = await sender.channel("c").send("confidential" * 100_000)
    await sender.drain()
    queue = await amqp.declare_queue(f"{namespace}.channel.c", passive=True)
    ours = await until(lambda: queue.get(fail=False))
    assert len(ours.body) < 300 and b"confidential" not in ours.body
    await amqp.default_exchange.publish(aio_pika.Message(b'{"task": 1}'), queue.name)
    await ours.nack()
    async with receiver.running():
        [letter] = await until(receiver.admin.dead_letters)
        assert await result(handoff) == 1_200_000
    shown = await receiver.admin.show(letter.id, state=True)
    assert (letter.reason, shown["bytes_base64"]) == ("undecodable", "eyJ0YXNrIjogMX0=")


@on_sqlite
async def test_a_worker_stops_consuming_while_its_inbox_is_long(
    make_mq, amqp, namespace, monkeypatch
):
    monkeypatch.setattr(intake, "LONG_INBOX", 10)
    mq, release = make_mq(pack=1), asyncio.Event()
    channel = mq.channel("c")

    @channel.consumer(concurrency=1)
    async def handle(state):
        await release.wait()

    async def is_busy():
        return (await channel.readiness()).state == "busy"

    async def has_no_consumer():
        queue = await amqp.declare_queue(f"{namespace}.channel.c", passive=True)
        return not queue.declaration_result.consumer_count

    async with mq.running():
        for number in range(20):
            await channel.send(number)
        await until(has_no_consumer)
        last = await channel.send("last")
        await until_status(last, delivery="sent")
        await until(is_busy)
        release.set()
        await result(last)


@on_sqlite
async def test_a_long_inbox_does_not_leave_an_awaited_child_in_the_broker(make_mq, monkeypatch):
    monkeypatch.setattr(intake, "LONG_INBOX", 10)
    monkeypatch.setattr(slots, "_CROWD", 2)
    monkeypatch.setattr(slots, "_STANDSTILL_MS", 600_000)
    mq = make_mq(pack=1)
    channel = mq.channel("c")

    @channel.consumer(concurrency=1)
    async def handle(state):
        if state != "child":
            await (await channel.send("child", key=state)).result()

    parents = [await channel.send(number) for number in range(40)]
    async with mq.running(grace=0):
        await asyncio.gather(*map(result, parents))


@pytest.mark.stores("postgres", exhaustive=("sqlite", "redis"))
async def test_a_kill_in_every_window_around_the_broker(app, store_url, broker_url, namespace):
    await survives_each(
        app, windows.THROUGH_A_BROKER, store=store_url, broker=broker_url, namespace=namespace
    )
