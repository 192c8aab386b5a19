"""`ctx.emit` and `handoff.events`."""

import asyncio
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, HandoffFailed, Reject, SerializationError, TooLarge, current
from handoff_mq.events import rules as limits
from tests.support import inside, tampering
from tests.support.waiting import until


@dataclass
class Progress:
    done: int


async def collect(handoff, after=None):
    async with asyncio.timeout(45):
        return [event async for event in handoff.events(after)]


def told(events):
    return [(e.kind, e.step, e.value if e.kind != "retract" else None) for e in events]


def standing(events):
    """What a reader is left with, once it has followed the retractions."""
    kept = []
    for event in events:
        if event.kind == "retract":
            kept = [e for e in kept if e.step != event.step or e.cursor < event.value]
        elif event.kind == "data":
            kept.append(event)
    return [event.value for event in kept]


async def test_a_reader_gets_them_live_in_order_and_can_resume_anywhere(make_mq):
    mq, is_heard = make_mq(), asyncio.Event()
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        ctx.emit(Progress(0))
        await is_heard.wait()
        await ctx.step("talk", lambda: [current().emit(n) for n in range(2500)] and None)
        ctx.emit("last")

    reader, found = make_mq().channel("c").handoff("k"), []
    async with mq.running():
        await channel.send(0, key="k")
        async for event in reader.events():
            found.append(event)
            is_heard.set()
    tokens = [("data", "talk", n) for n in range(2500)]
    ending = [("data", None, "last"), ("end", None, "completed")]
    assert told(found) == [("data", None, Progress(0)), *tokens, *ending]
    cursors = [event.cursor for event in found]
    assert cursors == sorted(set(cursors))
    for at in (0, 1, 999, 1000, 2400, len(found) - 2):
        assert await collect(reader, str(cursors[at])) == found[at + 1 :]
    assert await collect(reader, cursors[-1]) == found[-1:]
    assert await asyncio.to_thread(lambda: list(reader.events_sync(cursors[-3]))) == found[-2:]
    shown = (await mq.admin.show(reader.id, state=True))["events"]
    assert (shown["count"], shown["last"][-1]["value"]) == (2502, "last")


async def test_a_killed_steps_output_is_retracted_and_a_recorded_one_emits_nothing(app, mq):
    app.write("""
        def talk(ctx, word):
            ctx.emit(word)
            if word == "second" and first_time():
                wait_for_file("heard")
                die()

        @mq.channel("c").consumer
        def handle(state, ctx):
            ctx.emit("own")
            for word in ("first", "second"):
                ctx.step(word, talk, ctx, word)
    """)
    handoff, worker = await mq.channel("c").send(0), await app.worker()
    async for event in handoff.events():
        if event.value == "second":
            break
    app.touch("heard")
    await app.exit_code(worker)
    await app.worker()
    found = await collect(handoff)
    assert told(found)[3:] == [
        ("retract", "second", None),
        ("data", "second", "second"),
        ("end", None, "completed"),
    ]
    assert standing(found) == ["own", "first", "second"]


async def test_only_what_runs_again_is_retracted(mq):
    channel, tries = mq.channel("c"), []

    async def flaky(ctx):
        await ctx.step("inner", ctx.emit, "inner")
        tries.append(1)
        ctx.emit(f"try {len(tries)}")
        if len(tries) == 1:
            raise ConnectionError

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        if state == "sent":
            ctx.emit("before the checkpoint")
            await ctx.checkpoint("saved")
        ctx.emit("after it")
        await ctx.step("flaky", flaky, ctx)
        await ctx.wait("go")

    handoff = await channel.send("sent")
    await mq.drain()
    await handoff.signal("go")
    await mq.drain()
    assert standing(await collect(handoff)) == [
        "before the checkpoint",
        "after it",
        "inner",
        "try 2",
    ]


@pytest.mark.parametrize("loss", ["a rollback", "version 0.1.0"])
async def test_the_log_goes_on_where_its_summary_is_lost(mq, loss):
    channel, runs = mq.channel("c"), []

    @channel.consumer
    def handle(state, ctx):
        runs.append(1)
        ctx.step("talk", ctx.emit, "step")
        ctx.emit(len(runs))
        if len(runs) == 1:
            raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    first = await collect(handoff)
    assert first[-1].value == "dead"
    if loss == "version 0.1.0":
        await tampering.amend(mq, handoff, "consumer", lambda fields: fields.pop("stream"))
    await mq.admin.replay(handoff.id, from_checkpoint="start" if loss == "a rollback" else None)
    await mq.drain()
    assert standing(first + await collect(handoff, first[-1].cursor)) == ["step", 2]


async def test_a_worker_that_has_lost_its_lease_emits_nothing(app, mq):
    app.write("""
        @mq.channel("c").consumer
        def handle(state, ctx):
            note(ctx.attempt)
            wait_for_file(f"go {ctx.attempt}")
            try:
                ctx.emit(ctx.attempt)
                time.sleep(0.3)
            finally:
                note("tried")
    """)
    handoff, frozen = await mq.channel("c").send(0), await app.worker()
    await until(app.notes)
    await app.freeze(frozen, lambda: inside.store_is_free(mq))
    await app.worker()
    await until(lambda: 2 in app.notes())
    app.touch("go 1")
    frozen.send_signal(18)
    await until(lambda: "tried" in app.notes())
    app.touch("go 2")
    assert standing(await collect(handoff)) == [2]


async def test_they_end_with_any_outcome_and_go_with_their_handoff(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.emit("asked") or ctx.wait("go"))
    cancelled, expired = await channel.send(0), await channel.send(0, ttl=0)
    await mq.drain()
    await cancelled.cancel()
    assert told(await collect(cancelled)) == [("data", None, "asked"), ("end", None, "cancelled")]
    assert told(await collect(expired)) == [("end", None, "dead")]
    await asyncio.sleep(0.01)
    await mq.admin.prune(older_than=0)
    assert await inside.repository(mq).part_names(cancelled.id, "") == []


async def test_their_number_and_size_are_bounded(mq, monkeypatch):
    channel, errors = mq.channel("c"), []
    monkeypatch.setattr(limits, "MOST_EVENTS", 3)
    monkeypatch.setattr(limits, "MOST_BYTES", 100)

    @channel.consumer
    def handle(state, ctx):
        for value in (object(), "x" * 70_000, "x" * 200, 1, 2, 3, 4):
            try:
                ctx.emit(value)
            except (SerializationError, TooLarge) as error:
                errors.append(str(error))

    handoff = await channel.send(0)
    await mq.drain()
    assert standing(await collect(handoff)) == [1, 2, 3]
    causes = ("object", "the event takes", "stream of events", "can emit 3 events")
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    with pytest.raises(ConfigError, match="cursor"):
        handoff.events("latest")


async def test_a_damaged_batch_is_reported(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.emit(1))
    handoff = await channel.send(0)
    await mq.drain()
    await inside.damage(mq, handoff, name="events:1")
    with pytest.raises(HandoffFailed, match="checksum_mismatch"):
        await collect(handoff)
