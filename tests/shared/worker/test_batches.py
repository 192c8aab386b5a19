"""Handlers that return together share a write, but only up to the size of a batch."""

import asyncio
import os

import pytest

from handoff_mq import StoreUnavailable
from handoff_mq.concurrency.batcher import MAX_BYTES
from handoff_mq.worker import dispatcher
from handoff_mq.worker.admission import Admission
from tests.support import inside
from tests.support.waiting import result, until_status


@pytest.mark.parametrize("failing", [None, 1], ids=["whole", "one write fails"])
async def test_large_onward_sends_are_not_written_as_one(mq, monkeypatch, failing):
    channel, onward = mq.channel("c", int), mq.channel("onward", bytes)
    together, calls, sizes = asyncio.Barrier(6), [], []
    store = inside.repository(mq).store
    write = store.write

    async def measured(changes):
        if (size := sum(change.size for change in changes)) > 1 << 20:
            sizes.append(size)
            if len(sizes) - 1 == failing:
                raise StoreUnavailable("it is down")
        return await write(changes)

    @channel.consumer
    async def handle(number, ctx):
        calls.append(number)
        ctx.send_on_complete(onward, os.urandom(MAX_BYTES // 3))
        await together.wait()

    monkeypatch.setattr(store, "write", measured)
    await asyncio.gather(*map(channel.send, range(6)))
    await mq.drain()
    assert len(sizes) >= 3 and max(sizes) <= MAX_BYTES
    assert sorted(calls) == list(range(6))
    first, second = (await mq.admin.status()).channels
    assert first.executions == {"completed": 6} and sum(second.deliveries.values()) == 6


async def test_a_backlog_for_quick_handlers_starts_as_it_arrives(mq, monkeypatch):
    monkeypatch.setattr(dispatcher, "GLANCE", 60)
    channel, claimed, admit = mq.channel("c"), [], Admission.admit_in_order

    def note_claims(self, queue, records, too_large):
        claimed.extend(records)
        return admit(self, queue, records, too_large)

    @channel.consumer(concurrency=64)
    async def handle(number):
        return number

    async with mq.running():
        await result(await channel.send(-1))
        monkeypatch.setattr(Admission, "admit_in_order", note_claims)
        sent = await asyncio.gather(*map(channel.send, range(400)))
        assert await asyncio.gather(*map(result, sent)) == list(range(400))
    assert len(claimed) < 64


async def test_a_backlog_for_slow_handlers_is_stored_all_the_same(mq):
    channel, go_on = mq.channel("c"), asyncio.Event()

    @channel.consumer(concurrency=64)
    async def handle(_):
        await go_on.wait()

    async with mq.running():
        sent = await asyncio.gather(*map(channel.send, range(200)))
        for handoff in sent:
            await until_status(handoff, delivery="delivered")
        go_on.set()
        await asyncio.gather(*map(result, sent))
