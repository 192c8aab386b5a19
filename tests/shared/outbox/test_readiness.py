import asyncio

import pytest

from handoff_mq import ReceiverNotReady
from tests.support.waiting import result, until


async def test_readiness_tells_its_four_states_apart(make_mq):
    worker, sender, release = make_mq(), make_mq().channel("c"), asyncio.Event()

    @worker.channel("c").consumer(concurrency=2)
    async def handle(state):
        await release.wait()

    async def becomes(state):
        async def is_so():
            return (await sender.readiness()).state == state

        await until(is_so)

    assert (await sender.readiness()).state == "nobody"
    async with worker.running():
        await becomes("ready")
        ready = await sender.readiness()
        assert (bool(ready), ready.workers, ready.free_slots, ready.versions) == (True, 1, 2, (1,))
        assert (await make_mq().channel("c", version=2).readiness()).state == "incompatible"
        assert (await make_mq().channel("other").readiness()).state == "nobody"
        await sender.send(1, require_ready=True)
        await sender.send(2)
        await becomes("busy")
        with pytest.raises(ReceiverNotReady, match="busy"):
            await sender.send(3, require_ready=True)
        release.set()
        await becomes("ready")
    assert not await sender.readiness()


async def test_require_ready_refuses_or_waits(make_mq):
    worker, sender = make_mq(), make_mq().channel("c")
    worker.channel("c").consumer(lambda state: state)
    for patience in (True, "50ms"):
        with pytest.raises(ReceiverNotReady, match="no worker"):
            await sender.send(1, key="k", require_ready=patience)
    assert (await sender.handoff("k").status()).delivery is None

    waiting = asyncio.create_task(sender.send(1, require_ready="1m"))
    async with worker.running():
        assert await result(await waiting) == 1


async def test_a_send_to_nobody_waits_and_counts_as_a_cold_start(make_mq, metrics):
    worker = make_mq()
    worker.channel("c").consumer(lambda state: state)
    early = await make_mq().channel("c").send(1)
    assert metrics["receiver_cold_start_miss_count"] == 1
    async with worker.running():
        assert await result(early) == 1
        await make_mq().channel("c").send(2, require_ready="1m")
    assert metrics["receiver_cold_start_miss_count"] == 1
