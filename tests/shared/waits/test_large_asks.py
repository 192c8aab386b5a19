"""`ask_all` has a limit."""

import itertools

import pytest

from handoff_mq import ConfigError
from tests.support.waiting import result, until


async def test_an_endless_ask_is_refused_and_sends_nothing(mq):
    parent, child, states = mq.channel("parent"), mq.channel("child"), itertools.count()

    @parent.consumer
    def ask(_, ctx):
        with pytest.raises(ConfigError, match="at most 100,000 states"):
            ctx.ask_all("all", child, states)

    handoff = await parent.send(0)
    await mq.drain()
    await result(handoff)
    assert next(states) == 100_001
    assert len(await mq.admin.chain(handoff.id)) == 1


@pytest.mark.exhaustive
async def test_the_largest_ask_is_sent(mq):
    parent, child = mq.channel("parent"), mq.channel("child")
    parent.consumer(lambda _, ctx: ctx.ask_all("all", child, range(100_000)))
    handoff = await parent.send(0)
    async with mq.running():
        assert [wait.name for wait in await until(handoff.waits)] == ["all"]
