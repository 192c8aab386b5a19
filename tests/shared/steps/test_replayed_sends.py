"""A send with no key is known by its place, and not by its content."""

import itertools
from contextlib import suppress

import pytest

from tests.support.two_ways import answer, both_ways, ending, fail_first, replayed, start


def mailbox(mq):
    mails = []
    return mq.sink("mail")(mails.append), mails


@both_ways
async def test_a_step_that_runs_again_leaves_the_mails_that_it_has_sent(mq, way):
    (mail, mails), wordings = mailbox(mq), itertools.count()

    async def reply():
        await mail.send(f"wording {next(wordings)}")
        await mail.send(f"wording {(last := next(wordings))}")
        if last == 1:
            raise ConnectionError

    async def handle(_, ctx):
        await ctx.step("reply", reply)

    assert await ending(await start(mq, way, handle)) is None
    assert (sorted(mails), next(wordings)) == (["wording 0", "wording 1"], 4)


@both_ways
async def test_equal_sends_from_different_places_are_all_sent(mq, way):
    mail, mails = mailbox(mq)

    def twice(number):
        mail.send_sync("hello"), mail.send_sync("hello")

    async def handle(_, ctx):
        for number in range(2):
            await ctx.step(f"greet {number}", twice, number)
            ctx.send_on_complete(mail, "hello")
            ctx.send_on_complete(mail, "hello")
        fail_first(ctx)

    assert (await ending(await start(mq, way, handle)), mails) == (None, ["hello"] * 8)


@both_ways
@pytest.mark.parametrize("is_reworded", [False, True])
async def test_a_send_staged_above_a_loop_of_checkpoints_is_sent_once(mq, way, is_reworded):
    mail, mails = mailbox(mq)

    async def migrate(row, ctx):
        ctx.send_on_complete(mail, ctx.attempt if is_reworded else 2)
        while row < 3:
            await ctx.checkpoint(row := row + 1)
            fail_first(ctx)

    assert (await ending(await start(mq, way, migrate)), mails) == (None, [2])


@both_ways
async def test_a_send_staged_inside_a_loop_of_checkpoints_is_sent_for_each_round(mq, way):
    mail, mails = mailbox(mq)

    async def migrate(row, ctx):
        while row < 3:
            ctx.send_on_complete(mail, row)
            await ctx.checkpoint(row := row + 1)
            fail_first(ctx)

    assert (await ending(await start(mq, way, migrate)), sorted(mails)) == (None, [0, 1, 2])


@both_ways
async def test_a_send_that_may_or_may_not_be_a_repeat_is_left_to_an_operator(mq, way):
    mail, mails = mailbox(mq)

    async def migrate(row, ctx):
        ctx.send_on_complete(mail, row)
        await ctx.checkpoint(row + 1)
        fail_first(ctx)

    handoff = await start(mq, way, migrate)
    assert (await ending(handoff), mails) == ("step_mismatch", [])
    [letter] = await mq.admin.dead_letters()
    assert "Give the send a key" in letter.detail and "--accept-changes" in letter.detail
    await replayed(mq, handoff, accept_changes=True)
    assert await ending(handoff) is None and {0, 1} <= set(mails)


@both_ways
async def test_a_send_staged_again_after_a_wait_replaces_the_first(mq, way):
    (mail, mails), wordings = mailbox(mq), itertools.count()

    async def handle(_, ctx):
        ctx.send_on_complete(mail, next(wordings))
        await ctx.step("work", int)
        await ctx.wait("go")

    await answer(mq, await start(mq, way, handle))
    assert mails == [1]


@both_ways
async def test_a_step_that_is_called_with_other_arguments_after_an_error_sends_anew(mq, way):
    mail, mails = mailbox(mq)

    def offer(who):
        mail.send_sync(f"an offer for {who}")
        if who == "ann":
            raise LookupError("she has left")

    async def handle(_, ctx):
        for who in ("ann", "bob"):
            with suppress(LookupError):
                await ctx.step("offer", offer, who)
        fail_first(ctx)

    assert await ending(await start(mq, way, handle)) is None
    assert sorted(mails) == ["an offer for ann", "an offer for bob"]
