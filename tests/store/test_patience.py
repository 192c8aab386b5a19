"""A send that is slow, on a store that is sound, is not taken for a stalled one."""

import asyncio
import time

import pytest

from handoff_mq import StoreUnavailable
from handoff_mq.store import patience
from handoff_mq.store.sqlite.store import SqliteStore


@pytest.fixture
async def channel(mq, monkeypatch):
    """Its sends give up after half a second."""
    await (channel := mq.channel("c")).send("first")
    monkeypatch.setattr(patience, "_LOOK_SECONDS", 0.1)
    return channel


async def test_a_blocked_loop_fails_no_send(channel):
    sending = asyncio.create_task(channel.send(1))
    asyncio.get_running_loop().call_soon(time.sleep, 1)
    assert (await (await sending).status()).delivery == "pending"


async def test_a_send_waits_its_turn_for_as_long_as_others_are_written(channel, monkeypatch):
    async def slowly(store, changes, write=SqliteStore.write):
        await asyncio.sleep(0.1)
        return await write(store, changes)

    monkeypatch.setattr(SqliteStore, "write", slowly)
    monkeypatch.setattr("handoff_mq.concurrency.batcher.MAX_ITEMS", 1)
    sent = await asyncio.gather(*map(channel.send, range(12)))
    assert len({handoff.id for handoff in sent}) == 12


async def test_a_send_that_landed_unanswered_is_not_doubled_by_its_key(mq, channel, monkeypatch):
    is_back = asyncio.Event()

    async def unanswered(store, changes, write=SqliteStore.write):
        applied = await write(store, changes)
        if any(change.parts for change in changes):
            await is_back.wait()
        return applied

    monkeypatch.setattr(SqliteStore, "write", unanswered)
    with pytest.raises(StoreUnavailable) as raised:
        await channel.send("pay")
    is_back.set()
    assert (await channel.handoff(raised.value.key).status()).delivery == "pending"
    await channel.send("pay", key=raised.value.key)
    assert len(await mq.admin.handoffs()) == 2
