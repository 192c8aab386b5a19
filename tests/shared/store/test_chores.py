"""A damaged chore holds up no other."""

import cbor2
import pytest

from handoff_mq.limits.rules import tickets
from handoff_mq.ordering.rules import lines
from handoff_mq.records.rows import Change
from handoff_mq.waits.rules import nudges
from tests.support import inside

QUEUES = {
    "nudge": nudges.NUDGES,
    "departure": lines.DEPARTURES,
    "vacancy": lines.vacancies("c"),
    "ticket": tickets.queue_of("llm"),
}


@pytest.mark.parametrize("body", [b"\xff", cbor2.dumps([1, "two", None])], ids=["bytes", "types"])
@pytest.mark.parametrize("kind", QUEUES)
async def test_it_is_dropped_and_the_work_goes_on(mq, caplog, kind, body):
    channel, llm = mq.channel("c", order_by=str), mq.limit("llm", concurrency=1)

    @channel.consumer(per_tenant=1)
    async def handle(state, ctx):
        return await ctx.step("call", str, state, uses=llm)

    put = tickets.Ticket("", 0).inserted(QUEUES[kind], 0)
    await mq._engine.repository().write(Change([put._replace(row=put.row._replace(body=body))]))
    sent = [await channel.send(7, tenant="acme") for _ in range(2)]
    await mq.drain()
    assert [await handoff.result(0) for handoff in sent] == ["7", "7"]
    assert "dropping the damaged" in caplog.text and await inside.leftovers(mq) == []
