"""Which errors stand, which are tried again, and when the count of failures starts anew."""

from contextlib import suppress

import pytest

from handoff_mq import NotDelivered, Reject, RetryAfter, current
from handoff_mq.records import endings
from tests.support.two_ways import answer, both_ways, consume, ending, fail_first, start
from tests.support.waiting import failure, until


def flaky(*errors):
    """A function that raises each of these in turn and then succeeds, and a list of its calls."""
    calls = []

    def call(what="done"):
        calls.append(what)
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return what

    return call, calls


@both_ways
async def test_a_loop_over_providers_books_only_one(mq, way):
    book, calls = flaky(NotDelivered("full"))

    async def trip(_, ctx):
        for hotel in ("Grand", "Station"):
            with suppress(NotDelivered):
                await ctx.step(hotel, book, hotel, repeat=False)
                break
        fail_first(ctx)
        return hotel

    assert (await ending(await start(mq, way, trip)), calls) == ("Station", ["Grand", "Station"])


@both_ways
@pytest.mark.parametrize("to", ["a send", "a staged send", "a wait", "a checkpoint"])
async def test_an_error_stands_once_the_handler_goes_on(mq, way, to):
    (refund, calls), cheques = flaky(NotDelivered("closed")), []
    (manual := mq.channel("manual")).consumer(cheques.append)

    async def handle(_, ctx):
        try:
            by = await ctx.step("card", refund, "card", repeat=False)
        except NotDelivered:
            by = "cheque"
            if to == "a send" and way == "def":
                manual.send_sync(by, key="k")
            elif to == "a send":
                await manual.send(by, key="k")
            elif to == "a staged send":
                ctx.send_on_complete(manual, by)
            else:
                await (ctx.wait("go") if to == "a wait" else ctx.checkpoint(1))
        fail_first(ctx)
        return by

    handoff = await start(mq, way, handle)
    if to == "a wait":
        await answer(mq, handoff)
    assert (await ending(handoff), calls) == ("cheque", ["card"])
    assert cheques == ["cheque"] * to.endswith("send")


@both_ways
async def test_a_retry_never_charges_for_a_seat_that_the_handler_has_released(mq, way):
    (charge, charges), seats = flaky(NotDelivered("busy")), []

    async def sell(_, ctx):
        await ctx.step("reserve", seats.append, "12A")
        try:
            await ctx.step("charge", charge, repeat=False)
        except Exception:
            await ctx.step("release", seats.remove, "12A")
            raise

    handoff = await start(mq, way, sell)
    assert (await ending(handoff), (await handoff.status()).attempts) == ("handler_failed", 1)
    assert (len(charges), seats) == (1, [])
    [letter] = await mq.admin.dead_letters()
    for part in ("'charge'", "went on to the step 'release'", "max_attempts=", "undo="):
        assert part in letter.detail


@both_ways
@pytest.mark.parametrize("error", [NotDelivered("refused"), RetryAfter(0)], ids=repr)
async def test_an_inner_steps_refusal_does_not_repeat_the_payment_around_it(mq, way, error):
    (mail, _), paid = flaky(error), []

    async def pay_and_tell():
        paid.append("paid")
        await current().step("receipt", mail, repeat=False)

    async def handle(_, ctx):
        await ctx.step("refund", pay_and_tell, repeat=False)

    dead = await failure(await start(mq, way, handle))
    assert (dead.reason, paid) == ("step_unknown", ["paid"]) and "'refund'" in dead.detail


@both_ways
@pytest.mark.parametrize("progress", ["a checkpoint", "a wait", "the step", "another step"])
@pytest.mark.parametrize("error", [ConnectionError(), RetryAfter(0)], ids=["failure", "429"])
async def test_the_count_starts_again_after_progress(mq, way, progress, error, monkeypatch):
    monkeypatch.setattr(endings, "_MOST_POSTPONEMENTS", 1)
    failed = set()

    def fail_once(turn):
        if turn not in failed:
            failed.add(turn)
            raise error

    async def agent(first, ctx):
        for turn in range(first, 3):
            if progress == "the step":
                await ctx.step(f"model {turn}", fail_once, turn)
                continue
            fail_once(turn)
            if progress == "a checkpoint":
                await ctx.checkpoint(turn + 1)
            elif progress == "a wait":
                await ctx.sleep(f"rest {turn}", 0)
            else:
                await ctx.step(f"other {turn}", int, turn)

    handoff = await start(mq, way, agent, max_attempts=2)
    expected = ("handler_failed", 2) if progress == "another step" else (None, 3)
    assert (await ending(handoff), len(failed)) == expected


@both_ways
async def test_a_checkpoint_that_each_retry_makes_again_does_not_keep_it_alive(mq, way):
    calls = []

    async def handle(_, ctx):
        calls.append(ctx.attempt)
        if len(calls) < 20:
            await ctx.checkpoint("the same")
            raise ConnectionError

    assert await ending(await start(mq, way, handle, max_attempts=3)) == "handler_failed"


@both_ways
async def test_a_step_is_tried_again_in_place_before_the_handler_sees_an_error(mq, way):
    call, calls = flaky(ConnectionError(), TimeoutError())

    async def handle(_, ctx):
        return [await ctx.step("call", call, max_attempts=3), ctx.attempt]

    handoff = await start(mq, way, handle, max_attempts=1)
    assert (await ending(handoff), len(calls)) == (["done", 1], 3)


@both_ways
async def test_the_handler_gets_the_last_error_and_a_replay_makes_no_further_try(mq, way):
    call, calls = flaky(LookupError("first"), LookupError("last"))

    async def handle(_, ctx):
        try:
            return await ctx.step("call", call, max_attempts=2)
        except LookupError as error:
            await ctx.wait("go")
            return str(error)

    await answer(mq, handoff := await start(mq, way, handle))
    assert (await ending(handoff), len(calls)) == ("last", 2)


@both_ways
@pytest.mark.parametrize(
    ("error", "repeat", "expected"),
    [
        (NotDelivered("refused"), False, ("done", 2)),
        (RetryAfter(0), False, ("done", 2)),
        (TimeoutError(), False, ("step_unknown", 1)),
        (Reject(), True, ("rejected", 1)),
    ],
    ids=["not delivered", "429", "uncertain", "a verdict"],
)
async def test_a_step_is_tried_again_only_where_that_is_safe(mq, way, error, repeat, expected):
    charge, calls = flaky(error)

    async def handle(_, ctx):
        assert ctx.attempt == 1 or expected[0] == "step_unknown"
        return await ctx.step("charge", charge, repeat=repeat, max_attempts=3)

    assert (await ending(await start(mq, way, handle)), len(calls)) == expected


@both_ways
async def test_a_try_that_fails_stages_nothing(mq, way):
    (call, calls), got = flaky(ConnectionError()), []
    (onward := mq.channel("onward")).consumer(got.append)

    async def handle(_, ctx):
        def stage_and_call():
            ctx.send_on_complete(onward, len(calls), key=len(calls))
            call()

        await ctx.step("call", stage_and_call, max_attempts=2)

    assert (await ending(await start(mq, way, handle)), got) == (None, [1])


@both_ways
async def test_a_step_pauses_for_the_consumers_backoff_until_a_cancel_ends_that(mq, way):
    call, calls = flaky(ConnectionError())

    async def handle(_, ctx):
        await ctx.step("call", call, max_attempts=2)

    channel = consume(mq, way, handle, backoff="1h")
    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: calls)
        assert await handoff.cancel()
        assert ((await failure(handoff)).reason, len(calls)) == ("cancelled", 1)


@pytest.mark.parametrize("count", [0, 1.5, "many"])
async def test_a_steps_max_attempts_is_a_whole_number_from_one(mq, count):
    async def handle(_, ctx):
        await ctx.step("call", int, max_attempts=count)

    dead = await failure(await start(mq, "async def", handle, max_attempts=1))
    assert "ConfigError: max_attempts" in dead.detail
