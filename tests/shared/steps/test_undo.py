"""`ctx.step(..., undo=)`."""

from collections import defaultdict
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, NotDelivered, Reject, current
from handoff_mq.steps import replay
from handoff_mq.testing import Sandbox
from tests.support.two_ways import (
    Gate,
    answer,
    both_ways,
    consume,
    ending,
    fail_first,
    replayed,
    start,
)
from tests.support.waiting import failure, until

LOGS = defaultdict(list)
"""By each test's namespace, since a function at the top of a module can capture nothing."""
THERE_AND_BACK = ["book flight", "book hotel", "cancel hotel", "cancel flight"]


@dataclass
class Booking:
    log: str
    what: str


def book(log, what) -> Booking:
    LOGS[log].append(f"book {what}")
    return Booking(log, what)


def cancel(booking):
    LOGS[booking.log].append(f"cancel {booking.what}")


async def cancel_async(booking):
    cancel(booking)


class Agency:
    def cancel(self, booking):
        cancel(booking)


UNDOS = {
    "a function": cancel,
    "an async function": cancel_async,
    "a lambda": lambda booking: cancel(booking),
    "a method": Agency().cancel,
}
by_name_and_by_replay = pytest.mark.parametrize("undo", ["a function", "a lambda"])


async def book_both(ctx, log, undo="a function", **options):
    for what in ("flight", "hotel"):
        await ctx.step(what, book, log, what, undo=UNDOS.get(undo, undo), **options)


@both_ways
@pytest.mark.parametrize("undo", ["a function", "a lambda", "a method"])
@pytest.mark.parametrize("why", ["cancelled", "rejected", "handler_failed"])
async def test_steps_are_undone_newest_first(mq, namespace, way, undo, why):
    async def trip(_, ctx):
        await book_both(ctx, namespace, undo)
        await ctx.step("needs no undo", int)
        if why == "cancelled":
            await ctx.wait("go")
        raise Reject("no visa") if why == "rejected" else ConnectionError("no visa")

    handoff = await start(mq, way, trip, max_attempts=2)
    if why == "cancelled":
        assert await handoff.cancel("no visa") and LOGS[namespace] == THERE_AND_BACK[:2]
        await mq.drain()
    assert (await ending(handoff), LOGS[namespace]) == (why, THERE_AND_BACK)
    assert "no visa" in (await failure(handoff)).detail
    assert len(await mq.admin.dead_letters()) == (why != "cancelled")


@both_ways
@pytest.mark.parametrize("undo", UNDOS)
async def test_the_steps_of_a_handoff_that_expires_are_undone(mq, store_url, namespace, way, undo):
    async def trip(_, ctx):
        ctx.require_fresh()
        await book_both(ctx, namespace, undo)
        await ctx.wait("go")

    channel = consume(mq, way, trip)
    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0, ttl="1h")
        await sandbox.drain()
        sandbox.advance("2h")
        await sandbox.drain()
        assert (await ending(handoff), LOGS[namespace]) == ("expired", THERE_AND_BACK)


@both_ways
@pytest.mark.parametrize("undo", ["a function", "a lambda", "a method"])
@pytest.mark.parametrize("reason", ["step_unknown", "step_mismatch"])
async def test_any_other_dead_letter_is_undone_when_it_is_discarded(
    mq, namespace, way, undo, reason
):
    charges = []

    async def trip(_, ctx):
        await book_both(ctx, namespace, undo)
        if reason == "step_unknown":
            await ctx.step("charge", lambda: charges.append(1) or 1 / 0, repeat=False)
        await ctx.step("charge", charges.append, ctx.attempt)
        fail_first(ctx)

    handoff = await start(mq, way, trip)
    assert (await ending(handoff), LOGS[namespace]) == (reason, THERE_AND_BACK[:2])
    assert (await mq.admin.discard(handoff.id)).outcome == "done"
    await mq.drain()
    assert ((await handoff.status()).execution, LOGS[namespace]) == ("discarded", THERE_AND_BACK)
    assert (charges, await mq.admin.dead_letters()) == ([1], [])


@both_ways
async def test_nothing_is_undone_by_a_retry_a_wait_or_a_completion(mq, namespace, way):
    async def trip(_, ctx):
        await book_both(ctx, namespace)
        fail_first(ctx)
        await ctx.wait("go")

    await answer(mq, handoff := await start(mq, way, trip))
    assert (await ending(handoff), LOGS[namespace]) == (None, THERE_AND_BACK[:2])


@both_ways
@by_name_and_by_replay
async def test_a_step_that_failed_is_not_undone_and_nothing_is_undone_twice(
    mq, namespace, way, undo
):
    def refuse():
        raise Reject

    async def trip(_, ctx):
        await book_both(ctx, namespace, undo)
        await ctx.step("car", refuse, undo=UNDOS[undo])

    handoff = await start(mq, way, trip)
    assert await ending(handoff) == "rejected"
    await mq.admin.discard(handoff.id)
    await mq.drain()
    assert ((await handoff.status()).execution, LOGS[namespace]) == ("discarded", THERE_AND_BACK)


@both_ways
@by_name_and_by_replay
@pytest.mark.parametrize("has_waited", [False, True])
async def test_a_replay_makes_an_undone_step_again(mq, namespace, way, undo, has_waited):
    verdicts, kept = [Reject, Reject], []

    async def trip(_, ctx):
        await ctx.step("has no undo", kept.append, 1)
        await book_both(ctx, namespace, undo, repeat=False)
        answered = has_waited and await ctx.wait("go")
        if verdicts:
            raise verdicts[0]
        return answered

    handoff = await start(mq, way, trip)
    if has_waited:
        await answer(mq, handoff, "go", True)
    for times in (1, 2):
        assert (await ending(handoff), LOGS[namespace]) == ("rejected", THERE_AND_BACK * times)
        verdicts.pop()
        await replayed(mq, handoff)
    assert (await ending(handoff), kept) == (has_waited, [1])
    assert LOGS[namespace] == THERE_AND_BACK * 2 + THERE_AND_BACK[:2]


@both_ways
async def test_a_step_that_is_made_again_after_its_undo_sends_anew(mq, way):
    mails, verdicts = [], [Reject]
    mail = mq.sink("mail")(mails.append)

    async def trip(_, ctx):
        tell, retract = lambda: mail.send_sync("on") and None, lambda _: mail.send_sync("off")
        await ctx.step("tell", tell, undo=retract)
        if verdicts:
            raise Reject

    handoff = await start(mq, way, trip)
    verdicts.clear()
    await replayed(mq, handoff)
    assert (await ending(handoff), sorted(mails)) == (None, ["off", "on", "on"])


@both_ways
@pytest.mark.parametrize("why", ["cancelled", "rejected"])
@pytest.mark.parametrize("then", ["replay", "discard"])
async def test_a_failed_undo_is_a_dead_letter_for_an_operator(
    mq, namespace, way, why, then, monkeypatch
):
    monkeypatch.setattr(replay, "PATIENCE_MS", 200)
    closed = {"hotel"}

    def try_to_cancel(booking):
        if booking.what in closed:
            raise ConnectionError("the desk is closed")
        cancel(booking)

    async def trip(_, ctx):
        await book_both(ctx, namespace, try_to_cancel)
        await ctx.step("car", book, namespace, "car", undo=cancel)
        if why == "cancelled":
            await ctx.wait("go")
        raise Reject

    handoff = await start(mq, way, trip)
    await handoff.cancel()
    await mq.drain()
    dead, before = await failure(handoff), ["book flight", "book hotel", "book car", "cancel car"]
    assert (dead.reason, LOGS[namespace]) == ("undo_failed", before)
    assert "'hotel'" in dead.detail and "the desk is closed" in dead.detail
    closed.clear()
    if then == "replay":
        await replayed(mq, handoff)
        assert (await ending(handoff), LOGS[namespace]) == (why, before + THERE_AND_BACK[2:])
    else:
        await mq.admin.discard(handoff.id)
        await mq.drain()
        assert (await handoff.status()).execution == "discarded"
        assert LOGS[namespace] == [*before, "cancel flight"]  # only the one that failed is given up


@both_ways
async def test_an_undo_gets_as_many_tries_as_its_step(mq, namespace, way):
    refusals = [NotDelivered("busy")] * 2

    def try_to_cancel(booking):
        if refusals:
            raise refusals.pop()
        cancel(booking)

    async def trip(_, ctx):
        await book_both(ctx, namespace, try_to_cancel, max_attempts=3, repeat=False)
        raise Reject

    assert await ending(await start(mq, way, trip)) == "rejected"
    assert LOGS[namespace] == THERE_AND_BACK


@both_ways
async def test_an_undo_that_the_handler_no_longer_comes_to_is_a_dead_letter(mq, namespace, way):
    async def trip(_, ctx):
        if not LOGS[namespace]:
            await book_both(ctx, namespace, "a lambda")
        raise Reject

    dead = await failure(await start(mq, way, trip))
    assert dead.reason == "undo_failed" and "'hotel' cannot be found" in dead.detail


@both_ways
async def test_a_step_before_a_checkpoint_is_undone(mq, namespace, way):
    async def trip(state, ctx):
        if state == "new":
            await book_both(ctx, namespace)
            await ctx.checkpoint("booked")
        fail_first(ctx)
        raise Reject

    assert await ending(await start(mq, way, trip, "new")) == "rejected"
    assert LOGS[namespace] == THERE_AND_BACK


@both_ways
async def test_a_replay_never_resumes_from_a_checkpoint_whose_steps_were_undone(mq, namespace, way):
    verdicts = [Reject]

    async def trip(state, ctx):
        if state == "new":
            await book_both(ctx, namespace)
            await ctx.checkpoint("booked")
        if verdicts:
            raise Reject

    handoff = await start(mq, way, trip, "new")
    verdicts.clear()
    await replayed(mq, handoff)
    assert (await ending(handoff), LOGS[namespace]) == (None, THERE_AND_BACK + THERE_AND_BACK[:2])


@both_ways
async def test_a_checkpoint_that_would_hide_an_undo_is_refused(mq, namespace, way):
    async def trip(state, ctx):
        await book_both(ctx, namespace, "a lambda")
        await ctx.checkpoint("booked")

    dead = await failure(await start(mq, way, trip))
    assert "ConfigError" in dead.detail and "at the top of one of your modules" in dead.detail
    assert LOGS[namespace] == THERE_AND_BACK


@both_ways
async def test_steps_inside_a_step_are_undone_and_made_again(mq, namespace, way):
    verdicts = [Reject]

    async def package():
        await book_both(current(), namespace)

    async def trip(_, ctx):
        await ctx.step("package", package)
        if verdicts:
            raise Reject

    handoff = await start(mq, way, trip)
    verdicts.clear()
    await replayed(mq, handoff)
    assert (await ending(handoff), LOGS[namespace]) == (None, THERE_AND_BACK + THERE_AND_BACK[:2])


@pytest.mark.parametrize(
    ("undo", "repeat", "problem"),
    [
        ("a text", True, "takes a function"),
        ("a lambda", True, "no replay finds its undo"),
        ("a function", False, "could not be made again"),
    ],
)
async def test_an_undo_that_could_not_be_kept_to_is_refused_at_once(
    mq, namespace, undo, repeat, problem
):
    async def package():
        with pytest.raises(ConfigError, match=problem):
            await book_both(current(), namespace, undo)

    async def trip(_, ctx):
        await ctx.step("package", package, repeat=repeat)

    assert (await ending(await start(mq, "async def", trip)), LOGS[namespace]) == (None, [])


async def test_a_publisher_is_refused_an_undo(mq, namespace):
    @mq.channel("c").publisher(key=lambda: "k")
    async def publish():
        await book_both(current(), namespace)

    with pytest.raises(ConfigError, match="only a handler's steps"):
        await publish()
    assert LOGS[namespace] == []


@both_ways
@by_name_and_by_replay
async def test_a_step_that_is_running_at_a_cancel_finishes_and_is_undone(mq, namespace, way, undo):
    gate = Gate()

    async def book_slowly() -> Booking:
        await gate.wait()
        return book(namespace, "hotel")

    async def trip(_, ctx):
        await ctx.step("flight", book, namespace, "flight", undo=UNDOS[undo])
        await ctx.step("hotel", book_slowly, undo=UNDOS[undo])
        await ctx.step("car", book, namespace, "car", undo=UNDOS[undo])

    channel = consume(mq, way, trip)
    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: gate.is_reached)
        assert await handoff.cancel()
        gate.open()
        assert ((await failure(handoff)).reason, LOGS[namespace]) == ("cancelled", THERE_AND_BACK)


@both_ways
@by_name_and_by_replay
async def test_a_clean_up_runs_once_and_before_the_undos(mq, namespace, way, undo):
    async def trip(_, ctx):
        await book_both(ctx, namespace, undo)
        try:
            await ctx.wait("go")
        finally:
            await ctx.step("tidy", LOGS[namespace].append, "tidy")

    await (handoff := await start(mq, way, trip)).cancel()
    await mq.drain()
    assert await ending(handoff) == "cancelled"
    assert LOGS[namespace] == [*THERE_AND_BACK[:2], "tidy", *THERE_AND_BACK[2:]]


@both_ways
@pytest.mark.parametrize("was", ["suspended", "cancelled and not yet undone"])
async def test_an_erase_runs_no_undo_and_no_clean_up(mq, namespace, way, was):
    async def trip(_, ctx):
        await book_both(ctx, namespace)
        try:
            await ctx.wait("go")
        finally:
            await ctx.step("tidy", LOGS[namespace].append, "tidy")

    handoff = await consume(mq, way, trip).send(0, subject="Ada")
    await mq.drain()
    if was != "suspended":
        await handoff.cancel()
    assert not (await mq.admin.erase("Ada")).unfinished
    await mq.drain()
    assert (await ending(handoff), LOGS[namespace]) == ("cancelled", THERE_AND_BACK[:2])
