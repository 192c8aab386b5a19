"""A process that lacks a channel's `order_by` cannot send to it."""

import sqlite3
from contextlib import closing

import pytest

from handoff_mq import ConfigError, current
from handoff_mq.ordering import ordered
from handoff_mq.store import looks
from tests.support import inside
from tests.support.waiting import failure, result

REFUSED = "edits is an ordered channel.*order_by=False"


def edits(mq):
    return mq.channel("edits", order_by=lambda edit: "one document")


@pytest.mark.parametrize("noted_by", ["a send", "a worker"])
async def test_a_send_and_a_publisher_are_refused_and_store_nothing(make_mq, noted_by):
    channel, plain, calls = edits(mq := make_mq()), make_mq().channel("edits"), []
    channel.consumer(calls.append)
    if noted_by == "a send":
        await channel.send(0)
    else:
        async with mq.running():
            pass

    @plain.publisher(key=lambda: "k")
    async def publish():
        calls.append("published")

    for call in (lambda: plain.send(1, key="k"), publish):
        with pytest.raises(ConfigError, match=REFUSED):
            await call()
    with pytest.raises(ConfigError, match=REFUSED):
        plain.send_sync(1, key="k")
    assert (await plain.handoff("k").status()).delivery is None and not calls


@pytest.mark.parametrize("how", ["staged", "asked"])
async def test_a_handler_is_refused_too(make_mq, how):
    await edits(make_mq()).send(0)
    jobs, plain = (mq := make_mq()).channel("jobs"), mq.channel("edits")

    @jobs.consumer(max_attempts=1)
    def handle(state, ctx):
        ctx.send_on_complete(plain, 1) if how == "staged" else ctx.ask("edit", plain, 1)

    handoff = await make_mq().channel("jobs").send(None)
    await mq.drain()
    assert "edits is an ordered channel" in (await failure(handoff)).detail


async def test_a_send_that_a_publisher_stages_is_refused(make_mq):
    await edits(make_mq()).send(0)
    jobs, plain = (mq := make_mq()).channel("jobs"), mq.channel("edits")

    @jobs.publisher(key=lambda: "k")
    async def publish():
        current().send_on_complete(plain, 1)

    with pytest.raises(ConfigError, match=REFUSED):
        await publish()


async def test_a_worker_needs_no_order_by_and_notes_what_was_sent_in_transactions(
    make_mq, tmp_path
):
    settings = {"store": f"sqlite:///{tmp_path}/own.db", "broker": "embedded"}
    worker, ran = make_mq(**settings), []
    worker.channel("edits").consumer(ran.append)
    await worker.admin.migrate()
    with closing(sqlite3.connect(tmp_path / "own.db")) as db:
        with db:
            edits(make_mq(**settings)).send_sync(0, tx=db)
        await worker.drain()
        with pytest.raises(ConfigError, match=REFUSED), db:
            make_mq(**settings).channel("edits").send_sync(1, tx=db)
    assert ran == [0]


async def test_order_by_false_ends_the_order_until_a_function_is_declared_again(make_mq):
    first = await edits(make_mq()).send(0)
    plain = make_mq().channel("edits")
    with pytest.raises(ConfigError, match=REFUSED):
        await plain.send(1)
    await make_mq().channel("edits", order_by=False).send(1)
    (worker := make_mq()).channel("edits").consumer(lambda edit: edit)
    await worker.drain()
    assert await result(first) == 0
    await plain.send(2)
    await make_mq().channel("edits").send(3)
    await edits(make_mq()).send(4)
    with pytest.raises(ConfigError, match=REFUSED):
        await make_mq().channel("edits").send(5)


async def test_a_running_sender_learns_of_a_new_order(make_mq, monkeypatch):
    monkeypatch.setattr(looks, "LOOK_AGAIN_MS", -1)
    plain = make_mq().channel("edits")
    await plain.send(0)
    await edits(make_mq()).send(1)
    with pytest.raises(ConfigError, match=REFUSED):
        await plain.send(2)


async def test_later_sends_do_not_read_the_note(mq, monkeypatch):
    monkeypatch.setattr(looks, "LOOK_AGAIN_MS", 3_600_000)
    channels, reads = [mq.channel("plain"), edits(mq)], []
    for channel in channels:
        await channel.send(0)
    rows = inside.repository(mq).rows

    async def counted(ids, *rest):
        reads.extend(ids)
        return await rows(ids, *rest)

    monkeypatch.setattr(inside.repository(mq), "rows", counted)
    for channel in channels * 5:
        await channel.send(1)
    assert ordered._CELL.id not in reads


async def test_a_handler_that_the_run_would_never_call_is_refused(mq):
    channel = mq.channel("late")
    async with mq.running():
        for register in (channel.consumer, channel.schedule("* * * * *"), mq.sink("mail")):
            with pytest.raises(ConfigError, match="too late for the run"):
                register(lambda state: state)
    channel.consumer(lambda state: state)
    handoff = await channel.send(1)
    await mq.drain()
    assert await result(handoff) == 1
