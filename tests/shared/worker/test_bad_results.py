"""A channel that declares a result completes only with one that is stored."""

import sqlite3
from contextlib import closing

import pytest

from handoff_mq import HandoffFailed
from tests.support.waiting import failure, result


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "object cannot be stored"),
        (5, "result: "),
        (None, "result: "),
        ("x" * 2000, "max_state_bytes"),
    ],
    ids=["unserialisable", "wrong type", "nothing", "too large"],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_bad_result_sends_nothing_and_replays_with_its_steps(make_mq, value, cause, kind):
    mq, calls, values = make_mq(max_state_bytes=1000), [], [value]
    jobs, onward = mq.channel("jobs", result=str), mq.channel("onward")
    onward.consumer(calls.append)

    def blocking(state, ctx):
        ctx.step("research", lambda: calls.append("research"), undo=lambda _: calls.append("undo"))
        ctx.send_on_complete(onward, "sent")
        return values[-1]

    async def awaiting(state, ctx):
        await ctx.step(
            "research", lambda: calls.append("research"), undo=lambda _: calls.append("undo")
        )
        ctx.send_on_complete(onward, "sent")
        return values[-1]

    jobs.consumer(blocking if kind == "def" else awaiting)
    handoff = await jobs.send(1)
    await mq.drain()
    failed = await failure(handoff)
    assert failed.reason == "bad_result" and cause in failed.detail
    assert (calls, (await handoff.status()).attempts) == (["research"], 1)

    values.append("mended")
    assert (await mq.admin.replay(handoff.id)).outcome == "done"
    await mq.drain()
    assert (await result(handoff), calls) == ("mended", ["research", "sent"])


async def test_a_parent_goes_on_once_its_childs_bad_result_is_mended(mq):
    parents, children, values = mq.channel("parents"), mq.channel("children", result=str), [5]
    children.consumer(lambda state: values[-1])
    parents.consumer(max_attempts=1)(lambda state, ctx: ctx.ask("child", children, state))
    handoff = await parents.send(1)
    await mq.drain()
    assert "bad_result" in (await failure(handoff)).detail
    values.append("mended")
    for channel in ("children", "parents"):
        [letter] = await mq.admin.dead_letters(channel=channel)
        await mq.admin.replay(letter.id)
    await mq.drain()
    assert await result(handoff) == "mended"


@pytest.mark.parametrize("is_caught", [False, True])
async def test_a_bad_result_in_a_transaction_rolls_that_back(make_mq, tmp_path, is_caught):
    path = tmp_path / "own.db"
    mq = make_mq(store=f"sqlite:///{path}", broker="embedded")
    jobs, onward = mq.channel("jobs", result=str | None), mq.channel("onward")

    @jobs.consumer
    def handle(state, ctx):
        ctx.send_on_complete(onward, "sent", key="k")
        try:
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("INSERT INTO paid VALUES (1)")
                ctx.complete(5, tx=db)
        except HandoffFailed:
            if not is_caught:
                raise

    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE paid (n)")
        handoff = await jobs.send(1)
        await mq.drain()
        assert (await failure(handoff)).reason == "bad_result"
        assert db.execute("SELECT * FROM paid").fetchall() == []
    assert (await onward.handoff("k").status()).delivery is None
