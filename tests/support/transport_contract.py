"""What every transport must do. A subclass's `broker_url` fixture chooses the transport."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from handoff_mq.brokers import make_transport
from handoff_mq.brokers.port import Address, Message, Published
from handoff_mq.concurrency.tasks import cancel, race
from handoff_mq.records.names import new_id
from handoff_mq.settings import Settings
from tests.support.waiting import until

A, B = Address.channel("a"), Address.channel("b")
ARRIVED = {Published.CONFIRMED, Published.RECEIVED}


def message(body, to=A, **more):
    return Message(to, new_id(), body, **more)


class Harness:
    def __init__(self, broker_url, namespace):
        self.received = []
        self.refusals = 0
        self.transport = make_transport(
            Settings.resolve(broker=broker_url, namespace=namespace), self._receive
        )

    async def _receive(self, address, body):
        if self.refusals:
            self.refusals -= 1
            raise OSError("the store failed")
        self.received.append((address, body))

    @asynccontextmanager
    async def consuming(self, address):
        started = asyncio.Event()
        task = asyncio.create_task(self.transport.consume(address, started.set))
        await race(started.wait(), asyncio.shield(task))
        try:
            yield task
        finally:
            await cancel([task])


class TransportContract:
    @pytest.fixture
    async def harness(self, broker_url, namespace):
        harness = Harness(broker_url, namespace)
        yield harness
        await harness.transport.close()

    async def test_a_batch_arrives_whole_at_its_own_addresses(self, harness):
        batch = [message(bytes([n]) * n, to=(A, B)[n % 2]) for n in range(100)]
        await harness.transport.ready()
        async with harness.consuming(A), harness.consuming(B):
            outcomes = await harness.transport.publish(batch)
            await until(lambda: len(harness.received) >= 100)
        assert len(outcomes) == 100 and set(outcomes) <= ARRIVED
        assert sorted(harness.received) == sorted((m.to, m.body) for m in batch)

    async def test_a_message_waits_for_a_consumer(self, harness):
        await harness.transport.publish([message(b"early", ttl_ms=2**50)])

        async def is_somewhere():
            return await harness.transport.depth(A) + len(harness.received) == 1

        await until(is_somewhere)
        async with harness.consuming(A):
            await until(lambda: harness.received)
        assert harness.received == [(A, b"early")]

    async def test_a_message_that_was_not_stored_is_not_taken_for_delivered(self, harness):
        harness.refusals = 1
        async with harness.consuming(A) as consumer:
            [outcome] = await asyncio.gather(
                harness.transport.publish([message(b"kept")]), return_exceptions=True
            )
            if isinstance(outcome, OSError):  # the publisher still has it, and tries again
                await harness.transport.publish([message(b"kept")])
            else:
                with pytest.raises(OSError, match="the store failed"):
                    await consumer
        async with harness.consuming(A):
            await until(lambda: harness.received)
        assert harness.received == [(A, b"kept")]

    async def test_destroying_a_queue_empties_it(self, harness):
        await harness.transport.publish([message(b"x")])
        await harness.transport.destroy([A])
        assert await harness.transport.depth(A) == 0
