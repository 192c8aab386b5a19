import asyncio
import logging
import random
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from handoff_mq import (
    ConfigError,
    KeyConflict,
    SchemaError,
    SerializationError,
    Status,
    TooLarge,
)
from tests.support import inside
from tests.support.waiting import failure, result

NOTHING = Status(None, None, None, None, 0)


@dataclass
class Quote:
    cents: int


async def test_a_state_and_its_result_cross_between_processes(make_mq):
    sender, receiver = make_mq(), make_mq()
    handoff = await sender.channel("c", Quote, result=Quote).send(
        Quote(5), key="k", headers={"a": 1}
    )
    assert await handoff.status() == Status(None, "pending", None, None, 0)
    seen = []

    @receiver.channel("c", Quote, result=Quote).consumer
    async def double(quote, ctx):
        seen.append((ctx.id, ctx.key, ctx.attempt, ctx.deadline, dict(ctx.headers)))
        return Quote(quote.cents * 2)

    await receiver.drain()
    assert await result(handoff) == Quote(10)
    assert seen == [(handoff.id, "k", 1, None, {"a": 1})]
    assert await handoff.status() == Status(None, "delivered", "completed", None, 1)


async def test_a_key_names_one_state(mq):
    channel, seen = mq.channel("c", int), []
    channel.consumer(lambda number: seen.append(number))
    handoffs = await asyncio.gather(*(channel.send(1, key="k") for _ in range(10)))
    assert set(handoffs) == {channel.handoff("k")}
    with pytest.raises(KeyConflict, match="'k'"):
        await channel.send(2, key="k")
    assert await channel.send(2, key="k", keep_first=True) == handoffs[0]
    await mq.drain()
    await channel.send(1, key="k")
    await mq.drain()
    assert seen == [1]


async def test_one_conflict_fails_alone_in_its_batch(mq):
    channel = mq.channel("c", int)
    await channel.send(0, key=3)
    outcomes = await asyncio.gather(
        *(channel.send(1, key=n) for n in range(6)), return_exceptions=True
    )
    assert [isinstance(outcome, KeyConflict) for outcome in outcomes] == [n == 3 for n in range(6)]


async def test_sends_without_a_key_are_all_different(mq):
    channel, seen = mq.channel("c", int), []
    channel.consumer(concurrency=50)(lambda number: seen.append(number))
    await asyncio.gather(*(channel.send(n % 2) for n in range(600)))
    await mq.drain()
    assert sorted(seen) == [0] * 300 + [1] * 300


async def test_awkward_keys_and_headers_arrive(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: (ctx.key, dict(ctx.headers)))
    headers = {"nul\0": b"\xff", "é": None}
    keys = ["nul\0", "ключ 🔑", "x" * 1024, uuid.UUID(int=1)]
    async with mq.running():
        for key in keys:
            assert await result(await channel.send(0, key=key, headers=headers)) == (
                str(key),
                headers,
            )


async def test_a_refused_state_writes_nothing(make_mq, metrics):
    channel = make_mq(max_state_bytes=1000, max_message_bytes=1000).channel("c", list)
    cycle = [1]
    cycle.append({"up": cycle})
    for state, options, error in [
        (cycle, {}, SerializationError),
        ([object()], {}, SerializationError),
        ("text", {}, SchemaError),
        (["x" * 1000], {}, TooLarge),
        ([], {"headers": {"h": "x" * 1000}}, TooLarge),
        ([], {"headers": {"h": "\ud800"}}, ConfigError),
        ([], {"ttl": "soon"}, ConfigError),
        ([], {"deadline": datetime(2030, 1, 1)}, ConfigError),
    ]:
        with pytest.raises(error):
            await channel.send(state, key="k", **options)
        assert await channel.handoff("k").status() == NOTHING
    assert metrics["serialization_error_count"] == 4


async def test_sizes_near_a_limit_are_warned_of_and_counted(make_mq, metrics, caplog):
    channel = make_mq(max_state_bytes=1000, max_message_bytes=2000).channel("c", str)
    with caplog.at_level(logging.WARNING):
        await channel.send("x" * 880)
        assert metrics["handoff_payload_size_near_limit"] == 0
        await channel.send("x" * 900)
        await channel.send("", headers={"h": "x" * 1700})
    assert metrics["handoff_payload_size_near_limit"] == 2
    assert "the state takes 903 of its 1000 bytes" in caplog.text
    assert "the envelope takes" in caplog.text


async def test_a_deadline_is_fixed_by_the_send(mq):
    channel = mq.channel("c", ttl="1h")
    channel.consumer(lambda state, ctx: ctx.deadline)
    moment = datetime(2999, 1, 1, tzinfo=UTC)
    async with mq.running():
        assert await result(await channel.send(0, deadline=moment)) == moment
        for options, minutes in (({}, 60), ({"ttl": timedelta(minutes=5)}, 5)):
            handoff = await channel.send(0, **options)
            sent_at = (await mq.admin.show(handoff.id))["sent_at"]
            assert await result(handoff) == sent_at + timedelta(minutes=minutes)


async def test_result_times_out_and_says_where_the_handoff_is(mq):
    channel = mq.channel("c")
    with pytest.raises(TimeoutError, match="not in the store"):
        await channel.handoff("unsent").result(timeout=0)
    with pytest.raises(TimeoutError, match="delivery is pending"):
        await (await channel.send(1)).result(timeout="20ms")


@pytest.mark.parametrize(
    ("value", "error"),
    [(object(), SerializationError), ("x" * 2000, TooLarge)],
    ids=["type", "size"],
)
async def test_a_value_that_no_declaration_asks_for_need_not_be_storable(make_mq, value, error):
    mq = make_mq(max_state_bytes=1000)
    channel = mq.channel("c")
    channel.consumer(lambda state: value)
    handoff = await channel.send(1)
    await mq.drain()
    assert await handoff.status() == Status(None, "delivered", "completed", None, 1)
    with pytest.raises(error, match="result"):
        await handoff.result()


async def test_sending_again_repairs_damaged_bytes(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state: len(state))
    states = {"small": "x", "chunked": [uuid.UUID(int=n * 7919).hex for n in range(5000)]}
    for key, state in states.items():
        handoff = await channel.send(state, key=key)
        await inside.damage(mq, handoff)
        await mq.drain()
        assert (await failure(handoff)).reason == "checksum_mismatch"
        await channel.send(state, key=key)
        assert (await mq.admin.replay(handoff.id)).outcome == "done"
        await mq.drain()
        assert await result(handoff) == len(state)


def test_the_blocking_twins_need_no_event_loop(mq):
    channel = mq.channel("c", int, result=int)
    channel.consumer(lambda number: number + 1)
    handoff = channel.send_sync(1)
    assert handoff.status_sync().delivery == "pending"
    assert channel.readiness_sync().state == "nobody"
    mq.drain_sync()
    mq.close_sync()
    assert handoff.result_sync(timeout=5) == 2


def test_one_mq_serves_threads_and_successive_event_loops(mq):
    channel, seen = mq.channel("c", int), []
    channel.consumer(lambda number: seen.append(number))

    async def from_threads():
        await asyncio.gather(
            *(asyncio.to_thread(channel.send_sync, n) for n in range(4)),
            *(asyncio.to_thread(asyncio.run, channel.send(n)) for n in range(4, 8)),
        )
        channel.send_sync(8)

    asyncio.run(from_threads())
    asyncio.run(channel.send(9))
    asyncio.run(mq.drain())
    assert sorted(seen) == list(range(10))


async def test_a_state_too_large_for_one_statement_is_written_whole_or_not_at_all(mq):
    channel, state = mq.channel("c"), random.Random(0).randbytes(40 << 20)
    channel.consumer(lambda received: received == state)
    await channel.send(0, key="taken")
    with pytest.raises(KeyConflict):
        await channel.send(state, key="taken")
    handoff = await channel.send(state)
    *_, last_chunk = await inside.part_names(mq, handoff)
    assert await inside.part(mq, channel.handoff("taken"), last_chunk) is None
    await mq.drain()
    assert await result(handoff) is True
