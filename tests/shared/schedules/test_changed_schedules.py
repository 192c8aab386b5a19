"""A schedule's expression is changed, and changed back."""

import asyncio
from datetime import UTC, datetime, timedelta

from tests.support.waiting import until


def deploy(make_mq, sent, *times):
    mq = make_mq()
    channel = mq.channel("c", datetime)
    channel.consumer(sent.append)

    def daily(at):
        return at

    for at in times:
        channel.schedule(f"{at.second} {at.minute} {at.hour} * * *")(daily)
    return mq


def soon(*seconds):
    now = datetime.now(UTC).replace(microsecond=0)
    return [now + timedelta(seconds=one) for one in seconds]


async def test_it_does_not_catch_up_on_what_its_replacement_sent(make_mq):
    (old, new), sent = soon(3, 4), []
    await deploy(make_mq, sent, old).drain()
    async with deploy(make_mq, sent, new).running():
        await until(lambda: sent)
    mq = deploy(make_mq, sent, old)
    await mq.drain()
    assert sent == [new]
    [schedule] = (await mq.admin.status()).channels[0].schedules
    assert schedule.next == old + timedelta(days=1)


async def test_a_worker_that_outlives_its_replacement_loses_no_instant(make_mq):
    (old, new), sent = soon(3, 3600), []
    mq = deploy(make_mq, sent, old)
    await mq.drain()
    async with mq.running():
        await asyncio.sleep(0.2)
        await deploy(make_mq, sent, new).drain()
        assert await until(lambda: sent) == [old]


async def test_two_schedules_of_one_function_both_catch_up(make_mq):
    times, sent = soon(3, 4), []
    await deploy(make_mq, sent, *times).drain()
    await until(lambda: datetime.now(UTC) > times[1])
    await deploy(make_mq, sent, *times).drain()
    assert sorted(sent) == times
