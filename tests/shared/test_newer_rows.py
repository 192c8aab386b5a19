"""Rows that only a later release understands are left alone, and hold nothing else up."""

import asyncio
import logging

import pytest

from handoff_mq import HandoffError, KeyConflict, Reject
from handoff_mq.maintenance import expiry
from handoff_mq.model.names import new_id
from tests.support import future, inside
from tests.support.waiting import PATIENCE, result, until, until_status
from tests.test_console import client

NEEDS_AN_ABILITY = "v64_0000000001"
RECORD_QUEUES = [
    "live/consumer/suspended/c/v1",
    "done/consumer/cancelled/c/",
    "cold/consumer/completed/c/",
    "live/consumer/waiting/c/tenant-7",
    "live/consumer/waiting/c/v1/more",
    f"live/consumer/waiting/c/{NEEDS_AN_ABILITY}",
    f"live/consumer/running/c/{NEEDS_AN_ABILITY}-alone",
    f"dead/consumer/dead/c/{NEEDS_AN_ABILITY}",
    f"done/consumer/completed/c/{NEEDS_AN_ABILITY}",
    "live/delivery/held/c/",
    "live/delivery/pending/s/ordered",
    f"live/delivery/sending/s/{NEEDS_AN_ABILITY}",
    f"live/delivery/unknown/s/{NEEDS_AN_ABILITY}",
    "live/publisher/suspended/c/",
]
OTHER_QUEUES = [
    "live/signal/pending/c/",
    "dead/signal/dead/c/",
    "done/signal/completed/c/",
    "live/errand/pending//wake",
    "live/process/counted//v2",
    "live/timer",
]


def echoing(mq):
    (channel := mq.channel("c")).consumer(lambda state: state)
    return channel


async def drain(mq):
    await asyncio.wait_for(mq.drain(), PATIENCE)


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("is_readable", [True, False])
async def test_nothing_touches_them_and_nothing_stops(mq, caplog, is_readable):
    channel, sunk = echoing(mq), []
    mq.sink("s")(lambda state: sunk.append(state))
    handoffs = [await channel.send(queue, key=queue) for queue in RECORD_QUEUES]
    await drain(mq)
    rows, envelopes = [], [await inside.envelope(mq, handoff) for handoff in handoffs]
    for handoff, queue in zip(handoffs, RECORD_QUEUES, strict=True):
        kind = queue.split("/")[1]
        body = (await future.row(mq, handoff, "delivery")).body if is_readable else b"\xff"
        if kind == "publisher":
            rows += await future.add(mq, [handoff.id], queue, expires_at=1, body=body)
        else:
            changes = {"queue": queue, "due_at": 1, "expires_at": 1, "body": body}
            rows.append(await future.rewrite(mq, handoff, kind, **changes))
    for queue in OTHER_QUEUES:
        rows += await future.add(mq, [new_id()], queue, expires_at=1)

    async with mq.running():
        wakeups = inside.repository(mq).wakeups
        wakeups.hear(" ".join(["other", "committed", *RECORD_QUEUES, *OTHER_QUEUES]))
        await inside.deliver(mq, *envelopes)
        await inside.deliver(mq, *envelopes, to="dead")
        assert await result(await channel.send("ordinary")) == "ordinary"
    await drain(mq)
    assert await mq.admin.prune(older_than=0) == 1
    for handoff in handoffs:
        await handoff.status()
        assert (await mq.admin.show(handoff.id, state=True))["id"] == handoff.id
        assert [found.id for found in await mq.admin.find(handoff.id)] == [handoff.id]
        assert await inside.repository(mq).ask(lambda s, h=handoff: s.part_names(h.id, "sent:"))
    [status] = [one for one in (await mq.admin.status()).channels if one.name == "c"]
    assert (status.executions["suspended"], status.deliveries["held"]) == (1, 1)
    letters = [*await mq.admin.dead_letters(), *await mq.admin.unknown_deliveries()]
    assert ["a newer release" in letter.detail for letter in letters] == [True, True]
    async with client(mq.console()) as browser:
        for page in ("/", "/dead-letters", *(f"/handoffs/{h.id}?state" for h in handoffs)):
            assert (await browser.get(page)).status_code == 200, page

    assert [await future.rows_in(mq, row.queue) for row in rows] == [[row] for row in rows]
    assert (sunk, errors(caplog)) == ([], [])


async def test_their_passed_deadlines_hide_no_other(mq, monkeypatch):
    monkeypatch.setattr(expiry, "_BATCH", 5)
    await future.add(mq, [new_id() for _ in range(70)], "live/signal/pending/c/", expires_at=1)
    async with mq.running():
        late = await mq.channel("nobody").send(0, ttl=0.3)
        [letter] = await until(mq.admin.dead_letters)
    assert (letter.id, letter.reason) == (late.id, "expired")


async def test_a_row_of_a_new_kind_keeps_its_handoff_from_pruning_only(mq):
    channel = echoing(mq)
    signalled, plain = await channel.send("signalled"), await channel.send("plain")
    [signal] = await future.add(mq, [signalled.id], "live/signal/pending/c/")
    await drain(mq)
    assert await mq.admin.prune(older_than=0) == 1
    assert (await result(signalled), (await plain.status()).delivery) == ("signalled", None)
    assert await future.rows_in(mq, signal.queue) == [signal]


async def test_a_record_waits_for_a_worker_with_the_ability_that_it_needs(make_mq):
    mq, calls = make_mq(), []

    def serve(mq):
        @(channel := mq.channel("c")).consumer
        def handle(state):
            calls.append(state)
            if len(calls) < 3:
                raise Reject("not yet")
            return state

        return channel

    handoff = await serve(mq).send("ran")
    await drain(mq)
    await mq.admin.replay(handoff.id)
    await inside.rewrite(mq, (await inside.records(mq, handoff)).consumer, needs=64)
    queue = (await future.row(mq, handoff, "consumer")).queue
    assert queue == f"live/consumer/waiting/c/{NEEDS_AN_ABILITY}"

    async def is_counted():
        [status] = (await mq.admin.status()).channels
        return status.signals["handoff_waiting_for_newer_worker"] == 1

    with future.abilities(63):
        async with mq.running():
            await until(is_counted)
        await drain(mq)
        assert calls == ["ran"]

    with future.abilities(127):
        serve(newer := make_mq())
        await drain(newer)
        await until_status(handoff, execution="dead")
        assert (await future.row(mq, handoff, "consumer")).queue.endswith(NEEDS_AN_ABILITY)
        await newer.admin.replay(handoff.id)
        await drain(newer)
        assert await result(handoff) == "ran"


async def test_a_duplicate_settles_the_delivery_of_a_newer_execution(mq):
    handoff = await echoing(mq).send(0)
    [row] = await future.add(mq, [handoff.id], "live/consumer/suspended/c/v1")
    await drain(mq)
    status = await handoff.status()
    assert (status.delivery, status.execution) == ("delivered", "suspended")
    assert await future.rows_in(mq, row.queue) == [row]


async def test_sending_its_key_again(mq):
    channel = mq.channel("c")
    handoff = await channel.send("first", key="k")
    await future.rewrite(mq, handoff, "delivery", queue="live/delivery/held/c/")
    assert await channel.send("first", key="k") == handoff
    with pytest.raises(KeyConflict):
        await channel.send("second", key="k")
    row = await future.rewrite(mq, handoff, "delivery", body=b"\xff")
    with pytest.raises(HandoffError, match="a newer release is needed"):
        await channel.send("first", key="k")
    assert await future.rows_in(mq, row.queue) == [row]


async def test_a_publisher_does_not_take_over_a_newer_call(mq):
    channel, calls = mq.channel("c"), []

    @channel.publisher(key=lambda: "k")
    async def publish():
        calls.append(1)

    queue = f"live/publisher/running/c/{NEEDS_AN_ABILITY}"
    [row] = await future.add(mq, [channel.handoff("k").id], queue)
    with pytest.raises(HandoffError, match="a newer release is needed"):
        await publish()
    assert (calls, await future.rows_in(mq, queue)) == ([], [row])


async def test_the_commands_say_who_wrote_it(app, mq):
    handoff = await mq.channel("c").send(0)
    await future.add(mq, [handoff.id], f"dead/consumer/dead/c/{NEEDS_AN_ABILITY}")
    await future.add(mq, [new_id()], "dead/signal/dead/c/")
    assert "a newer release" in (await app.command("show", handoff.id)).stdout
    assert [letter["id"] for letter in await app.json("dlq", "list")] == [handoff.id]
    [channel] = (await app.json("status"))["channels"]
    assert channel["executions"] == {"dead": 1}


@pytest.mark.parametrize(
    "queue", ["live/consumer/suspended/c/v1", f"dead/consumer/dead/c/{NEEDS_AN_ABILITY}"]
)
async def test_repairs_are_refused(mq, queue):
    handoff, admin = await mq.channel("c").send(0), mq.admin
    [row] = await future.add(mq, [handoff.id], queue)
    for repair in (
        await admin.replay(handoff.id),
        await admin.discard(handoff.id),
        await admin.resolve(handoff.id, delivered=True),
    ):
        assert (repair.outcome, "a newer release is needed" in repair.detail) == ("refused", True)
    async with client(mq.console()) as browser:
        assert "a newer release" in (await browser.get(f"/handoffs/{handoff.id}")).text
    assert await future.rows_in(mq, queue) == [row]


@pytest.mark.parametrize(
    "queue", ["done/consumer/cancelled/c/", f"done/consumer/completed/c/{NEEDS_AN_ABILITY}"]
)
async def test_the_result_of_one_that_has_ended_asks_for_a_newer_release(mq, queue):
    handoff = await mq.channel("c").send(0)
    await future.add(mq, [handoff.id], queue)
    with pytest.raises(HandoffError, match="a newer release is needed"):
        await result(handoff)
