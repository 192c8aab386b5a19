"""The transport contract, and what only RabbitMQ does. CI runs all but the kills on 3.10 too."""

import asyncio

import aio_pika
import pytest

from handoff_mq import ConfigError
from handoff_mq.brokers.port import DEAD, Address, Published
from handoff_mq.errors import BrokerUnavailable
from tests.support.transport_contract import A, Harness, TransportContract, message
from tests.support.waiting import until


class TestRabbitMQ(TransportContract):
    async def test_messages_are_persistent_and_carry_their_ttl(
        self, harness, broker_url, namespace
    ):
        sent = message(b"body", ttl_ms=60_001, headers={"idempotency-key": "k"})
        assert await harness.transport.publish([sent]) == [Published.CONFIRMED]
        async with await aio_pika.connect(broker_url) as connection:
            channel = await (await connection.channel()).get_underlay_channel()
            properties = (await channel.basic_get(f"{namespace}.channel.a")).header.properties
        assert (properties.delivery_mode, properties.expiration) == (2, "60001")
        assert (properties.message_id, properties.headers["idempotency-key"]) == (sent.id, "k")

    async def test_an_expired_message_goes_to_the_dead_letter_queue(self, harness):
        await harness.transport.publish([message(b"late", ttl_ms=-5)])
        async with harness.consuming(DEAD):
            await until(lambda: harness.received)
        assert harness.received == [(DEAD, b"late")]

    async def test_a_message_too_large_for_the_broker_fails_alone(self, harness):
        batch = [message(b"before"), message(b"x" * 1_100_000), message(b"after")]
        assert await harness.transport.publish(batch) == [
            Published.CONFIRMED,
            Published.TOO_LARGE,
            Published.CONFIRMED,
        ]

    async def test_a_deleted_queue_is_noticed_and_declared_again(self, harness):
        await harness.transport.publish([message(b"first")])
        async with harness.consuming(A) as consumer:
            await until(lambda: harness.received)
            await harness.transport.destroy([A])
            with pytest.raises(BrokerUnavailable):
                await consumer
        assert await harness.transport.publish([message(b"returned")]) == [Published.FAILED]
        assert await harness.transport.publish([message(b"second")]) == [Published.CONFIRMED]

    async def test_a_queue_that_is_being_declared_by_both_ends_takes_the_message(self, harness):
        async def publish(to, after):
            await asyncio.sleep(after)
            return await harness.transport.publish([message(b"first", to)])

        for number in range(40):
            to = Address.channel(f"new{number}")
            _, outcomes = await asyncio.gather(
                harness.transport.depth(to), publish(to, number % 5 * 0.001)
            )
            assert outcomes == [Published.CONFIRMED]

    async def test_confirmed_messages_survive_a_killed_broker(self, harness, rabbit):
        await harness.transport.publish([message(b"before")])
        # The broker saves a new queue's own record on a timer, and a clean stop forces that.
        await asyncio.to_thread(rabbit.stop)
        await asyncio.to_thread(rabbit.start)
        async with harness.consuming(DEAD) as consumer:
            await asyncio.to_thread(rabbit.kill)
            with pytest.raises(BrokerUnavailable):
                await consumer
        assert await harness.transport.publish([message(b"during")]) == [Published.FAILED]
        await asyncio.to_thread(rabbit.start)

        async def publishes():
            return await harness.transport.publish([message(b"after")]) == [Published.CONFIRMED]

        await until(publishes)
        async with harness.consuming(A):
            await until(lambda: {body for _, body in harness.received} == {b"before", b"after"})

    async def test_a_queue_that_was_new_when_the_broker_was_killed_works_again(
        self, harness, rabbit
    ):
        await harness.transport.publish([message(b"before")])
        rabbit.kill()
        await asyncio.to_thread(rabbit.start)

        async def publishes():
            return await harness.transport.publish([message(b"after")]) == [Published.CONFIRMED]

        await until(publishes)
        async with harness.consuming(A):
            await until(lambda: (A, b"after") in harness.received)

    async def test_a_connection_that_is_closed_at_once_is_an_outage(self, namespace):
        async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1") as server:
            url = f"amqp://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
            with pytest.raises(BrokerUnavailable):
                await Harness(url, namespace).transport.depth(A)

    async def test_mistakes_are_told_apart_from_outages(self, broker_url, namespace):
        async with await aio_pika.connect(broker_url) as connection:
            await (await connection.channel()).declare_queue(f"{namespace}.channel.a", durable=True)
        for url, cause in (
            (broker_url.replace(":guest@", ":hunter2@"), "ACCESS_REFUSED"),
            (broker_url + "nowhere", "nowhere"),
            (broker_url, "inequivalent arg"),
        ):
            transport = Harness(url, namespace).transport
            with pytest.raises(ConfigError, match=cause) as raised:
                await transport.depth(A)
            assert "hunter2" not in str(raised.value)
            await transport.close()
