import asyncio
from datetime import UTC, datetime

from handoff_mq import Reject, current
from tests.support import inside
from tests.support.waiting import failure, result


def rejecting(mq, name="c", **options):
    """A channel whose handler rejects until `calls` says that it is mended."""
    channel, calls = mq.channel(name, **options), []

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("costly", calls.append, "step")
        if "mended" not in calls:
            raise Reject("broken")
        calls.append(state)

    return channel, calls


async def test_replay_keeps_steps_and_is_safe_twice_and_at_once(make_mq):
    mq = make_mq()
    channel, calls = rejecting(mq)
    handoff = await channel.send("ran")
    await mq.drain()
    calls.append("mended")
    assert (await mq.admin.replay(handoff.id, dry_run=True)).outcome == "possible"
    assert (await handoff.status()).execution == "dead"

    repairs = await asyncio.gather(*(make_mq().admin.replay(handoff.id) for _ in range(4)))
    assert sorted(repair.outcome for repair in repairs) == ["done", "skipped", "skipped", "skipped"]
    await mq.drain()
    assert (await mq.admin.replay(handoff.id)).outcome == "skipped"
    await mq.drain()
    assert calls == ["step", "mended", "ran"]


async def test_replay_renews_a_deadline_only_when_asked(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.deadline)
    handoff = await channel.send(0, ttl=0)
    await mq.drain()
    refused = await mq.admin.replay(handoff.id)
    assert refused.outcome == "refused" and "--extend" in refused.detail
    await mq.admin.replay(handoff.id, extend="1h")
    await mq.drain()
    assert 3000 < (await result(handoff) - datetime.now(UTC)).total_seconds() <= 3600


async def test_a_discarded_handoff_stays_failed(mq):
    channel, _ = rejecting(mq)
    handoff = await channel.send(0, key="k")
    await mq.drain()
    assert [(await mq.admin.discard(handoff.id)).outcome for _ in range(2)] == ["done", "skipped"]
    assert (await mq.admin.replay(handoff.id)).outcome == "skipped"
    await channel.send(0, key="k")
    assert ((await failure(handoff)).reason, await mq.admin.dead_letters()) == ("rejected", [])


async def test_dead_letters_are_filtered_by_channel_reason_and_age(mq):
    (first, _), (second, _) = rejecting(mq, "first"), rejecting(mq, "second")
    await first.send(0, key="rejected")
    await first.send(0, key="expired", ttl=0)
    old = await second.send(0, key="old")
    await mq.drain()
    record = (await inside.records(mq, old)).consumer
    await inside.rewrite(mq, record, due_at=record.due_at - 7_200_000)

    async def keys(**filters):
        return sorted(letter.key for letter in await mq.admin.dead_letters(**filters))

    assert await keys() == ["expired", "old", "rejected"]
    assert await keys(channel="first") == await keys(newer_than="1h") == ["expired", "rejected"]
    assert await keys(reason="rejected") == ["old", "rejected"]
    assert await keys(reason="rejected", older_than="1h") == ["old"]
    assert await keys(older_than=datetime(2000, 1, 1, tzinfo=UTC)) == []


async def test_rolling_back_drops_what_was_recorded_since_but_not_what_must_not_repeat(mq):
    channel, onward, calls, got = mq.channel("c", int), mq.channel("next"), [], []
    onward.consumer(lambda state: got.append(state))

    def work(name):
        calls.append(name)
        current().send_on_complete(onward, f"{name} of attempt {current().attempt}")

    @channel.consumer
    async def handle(start, ctx):
        for stage in range(start, 2):
            await ctx.step(f"plain {stage}", work, f"plain {stage}")
            await ctx.step(f"once {stage}", work, f"once {stage}", repeat=False)
            ctx.send_on_complete(onward, f"loose {stage} of attempt {ctx.attempt}")
            await ctx.checkpoint(stage + 1)
        if ctx.attempt < 3:
            raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    assert "it keeps start, 1, 2" in (await mq.admin.replay(handoff.id, from_checkpoint=7)).detail
    for checkpoint, repeated in (("start", ["plain 0", "plain 1"]), (1, ["plain 1"])):
        calls.clear()
        assert (await mq.admin.replay(handoff.id, from_checkpoint=checkpoint)).outcome == "done"
        await mq.drain()
        assert calls == repeated
    assert sorted(got) == [
        "loose 0 of attempt 2",
        "loose 1 of attempt 3",
        "once 0 of attempt 1",
        "once 1 of attempt 1",
        "plain 0 of attempt 2",
        "plain 1 of attempt 3",
    ]
