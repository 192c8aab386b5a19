"""Order and tenants between services that each have a store."""

import asyncio

import pytest

from handoff_mq import Reject
from tests.support.waiting import failure, result, until

pytestmark = pytest.mark.stores("sqlite")


async def test_order_is_per_sender_and_still_one_at_a_time(service):
    senders, receiver, done, busy = [service("a"), service("b")], service("r"), [], []
    channels = [one.channel("c", order_by=lambda state: "one key") for one in senders]

    @receiver.channel("c").consumer(backoff="10ms")
    async def handle(state, ctx):
        busy.append(state)
        await asyncio.sleep(0.02)
        is_alone = busy == [state]
        busy.remove(state)
        if state[1] == 2 and ctx.attempt == 1:
            raise ConnectionError
        done.append((*state, is_alone, ctx.tenant))

    sent = [await channels[at].send((at, n), tenant="t") for n in range(6) for at in (0, 1)]
    async with senders[0].running(), senders[1].running(), receiver.running():
        await asyncio.gather(*map(result, sent))
    for at in (0, 1):
        assert [one for one in done if one[0] == at] == [(at, n, True, "t") for n in range(6)]


@pytest.mark.parametrize("where", ["sender", "receiver"])
async def test_a_dead_head_holds_the_senders_line_until_either_side_replays_it(service, where):
    sender, receiver, done = service("a"), service("r"), []
    channel = sender.channel("c", order_by=lambda state: "one key")

    @receiver.channel("c").consumer
    def handle(number, ctx):
        if number == 0 and ctx.attempt == 1:
            raise Reject
        done.append(number)

    async def is_blocked():
        return (await sender.admin.status()).channels[0].signals["handoff_held_by_dead_letters"]

    head, follower = await channel.send(0), await channel.send(1)
    async with sender.running(), receiver.running():
        await failure(head)
        await until(is_blocked)
        await (sender if where == "sender" else receiver).admin.replay(head.id)
        await result(follower)
    assert done == [0, 1]
