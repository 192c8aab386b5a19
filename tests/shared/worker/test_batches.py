"""Handlers that return together share a write, but only up to the size of a batch."""

import asyncio
import os

import pytest

from handoff_mq import StoreUnavailable
from handoff_mq.concurrency.batcher import MAX_BYTES
from tests.support import inside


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
