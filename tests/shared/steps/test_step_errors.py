"""A step that raised: when a later attempt gets its error again, and when it runs again."""

import asyncio
import contextlib

import pytest

from handoff_mq import NotDelivered, Reject, Stale, current
from tests.support import inside
from tests.support.waiting import failure, result, until


class SoldOut(NotDelivered):
    def __init__(self, hotel, *, code):
        super().__init__(f"{hotel} is sold out")
        self.code = code


class Hotels:
    """The hotels named in `full` refuse their first call, and would take any later one."""

    def __init__(self, full="A"):
        self._full, self.calls, self.booked = full, [], []

    def book(self, hotel):
        self.calls.append(hotel)
        if hotel in self._full and self.calls.count(hotel) == 1:
            raise SoldOut(hotel, code=409)
        self.booked.append(hotel)
        return hotel


async def plain(step):
    try:
        return await step("A")
    except SoldOut as error:
        assert (str(error), error.code) == ("A is sold out", 409)  # noqa: PT017
        return await step("B")


async def in_a_new_task(step):
    try:
        return await step("A")
    except SoldOut:
        return (await asyncio.gather(step("B")))[0]


async def wrapped(step):
    try:
        try:
            return await step("A")
        except SoldOut as error:
            raise LookupError from error
    except LookupError:
        return await step("B")


async def grouped(step):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(step("A"))
        hotel = "A"
    except* SoldOut:
        hotel = await step("B")
    return hotel


async def under_one_name(step):
    for hotel in "AB":
        with contextlib.suppress(SoldOut):
            return await step(hotel, name="hotel")


@pytest.mark.parametrize("repeat", [True, False])
@pytest.mark.parametrize("choose", [plain, in_a_new_task, wrapped, grouped, under_one_name])
async def test_a_retry_takes_the_same_fallback(mq, choose, repeat):
    channel, hotels = mq.channel("c"), Hotels()

    @channel.consumer(backoff=0, max_attempts=3, strict_steps=True)
    async def handle(state, ctx):
        hotel = await choose(
            lambda hotel, name=None: ctx.step(name or hotel, hotels.book, hotel, repeat=repeat)
        )
        if ctx.attempt < 3:
            raise ConnectionError("a later call failed")
        return hotel

    async with mq.running():
        assert await result(await channel.send(0)) == "B"
    assert hotels.calls == ["A", "B"]


async def test_a_def_handler_keeps_a_fallback_of_a_fallback(mq):
    channel, hotels = mq.channel("c"), Hotels(full="AB")

    @channel.consumer(backoff=0)
    def handle(state, ctx):
        try:
            hotel = ctx.step("A", hotels.book, "A")
        except SoldOut:
            try:
                hotel = ctx.step("B", hotels.book, "B")
            except SoldOut:
                hotel = ctx.step("C", hotels.book, "C")
        return hotel if ctx.attempt > 1 else 1 / 0

    async with mq.running():
        assert await result(await channel.send(0)) == "C"
    assert hotels.calls == ["A", "B", "C"]


@pytest.mark.parametrize("choose", [plain, in_a_new_task])
async def test_a_publisher_takes_the_same_fallback(mq, choose):
    hotels, calls = Hotels(), []

    @mq.channel("c").publisher(key=lambda: "k")
    async def publish():
        calls.append(await choose(lambda hotel: current().step(hotel, hotels.book, hotel)))
        return 1 / (len(calls) - 1)

    with pytest.raises(ZeroDivisionError):
        await publish()
    await publish()
    assert (calls, hotels.booked) == (["B", "B"], ["B"])


@pytest.mark.parametrize("repeat", [True, False])
async def test_a_retry_takes_the_fallback_of_a_step_that_was_timed_out(mq, repeat):
    channel, calls, release = mq.channel("c"), [], asyncio.Event()

    async def ask(model):
        calls.append(model)
        if model == "slow":
            await release.wait()
        return model

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        try:
            answer = await asyncio.wait_for(ctx.step("slow", ask, "slow", repeat=repeat), 0.3)
        except TimeoutError:
            answer = await ctx.step("quick", ask, "quick")
        release.set()
        return answer if ctx.attempt > 1 else 1 / 0

    async with mq.running():
        assert await result(await channel.send(0)) == "quick"
    assert sorted(calls) == ["quick", "slow"]


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_after_a_failed_attempt_a_step_with_no_fallback_runs_again(mq, is_wrapped):
    channel, hotels = mq.channel("c"), Hotels()

    @channel.consumer(backoff=0, max_attempts=2)
    async def handle(state, ctx):
        try:
            return await ctx.step("A", hotels.book, "A")
        except SoldOut as error:
            if is_wrapped:
                raise LookupError from error
        raise ConnectionError

    async with mq.running():
        assert await result(await channel.send(0)) == "A"


@pytest.mark.parametrize("ending", ["raise", "raise from", "from None", "quoted"])
async def test_an_error_that_stands_and_ends_the_attempt_is_not_tried_again(mq, ending):
    channel, hotels = mq.channel("c"), Hotels()

    @channel.consumer(backoff=0, max_attempts=2)
    async def handle(state, ctx):
        try:
            return await ctx.step("A", hotels.book, "A")
        except SoldOut as error:
            await ctx.step("apologise", int)
            if ending == "from None":
                raise LookupError from None
            if ending == "quoted":
                raise LookupError(f"no room: {error}")  # noqa: B904
            raise error if ending == "raise" else LookupError from error

    handoff = await channel.send(0)
    await mq.drain()
    assert ((await failure(handoff)).reason, hotels.calls) == ("handler_failed", ["A"])
    # A new error in the `except` block may be one that passes, so that alone gets its retries.
    assert (await handoff.status()).attempts == 1 + (ending == "quoted")
    await mq.admin.replay(handoff.id, rerun_steps=["A"])
    await mq.drain()
    assert await result(handoff) == "A"


async def test_a_later_error_inside_the_except_block_keeps_the_fallback(mq):
    channel, hotels = mq.channel("c"), Hotels()

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        try:
            return await ctx.step("A", hotels.book, "A")
        except SoldOut:
            hotel = await ctx.step("B", hotels.book, "B")
            if ctx.attempt < 3:
                raise ConnectionError("the confirmation failed")  # noqa: B904
            return hotel

    async with mq.running():
        assert (await result(await channel.send(0)), hotels.booked) == ("B", ["B"])


@pytest.mark.parametrize("cleans_up", ["nowhere", "each branch", "around them"])
async def test_parallel_steps_all_run_again_at_once_unless_they_were_cleaned_up(mq, cleans_up):
    channel, hotels = mq.channel("c"), Hotels(full="ABCDEF")

    async def book_together(hotel):
        try:
            return hotels.book(hotel)
        finally:
            await until(lambda: len(hotels.calls) >= 6)

    async def book(ctx, hotel):
        try:
            return await ctx.step(hotel, book_together, hotel)
        finally:
            if cleans_up == "each branch":
                await ctx.step(f"close {hotel}", str, hotel)

    @channel.consumer(backoff=0, max_attempts=2)
    async def handle(state, ctx):
        try:
            return await asyncio.gather(*(book(ctx, hotel) for hotel in "ABCDEF"))
        except SoldOut:
            if cleans_up == "around them":
                await ctx.step("undo", int)
            raise

    handoff = await channel.send(0)
    await mq.drain()
    if cleans_up == "nowhere":
        assert await result(handoff) == [*"ABCDEF"]
    else:
        status = await handoff.status()
        assert (status.reason, status.attempts, hotels.booked) == ("handler_failed", 1, [])


@pytest.mark.parametrize("shape", ["gather", "group", "timeout"])
@pytest.mark.parametrize("kind", ["handler", "publisher"])
async def test_a_fallback_stands_in_for_all_the_steps_that_were_gathered(mq, shape, kind):
    channel, calls = mq.channel("c"), []

    async def book(what):
        calls.append(what)
        if shape == "timeout":
            await asyncio.Future()
        await asyncio.sleep(0.1 if what == "hotel" else 0)
        raise SoldOut(what, code=409)

    async def plan(state):
        ctx, repeat = current(), shape == "timeout"
        steps = [ctx.step(what, book, what, repeat=repeat) for what in ("flight", "hotel")]
        try:
            if shape == "group":
                async with asyncio.TaskGroup() as group:
                    [group.create_task(step) for step in steps]
            else:
                await asyncio.wait_for(asyncio.gather(*steps), 0.3 if repeat else None)
        except Exception:
            await ctx.step("package", calls.append, "package", repeat=False)
        return 1 / (ctx.attempt - 1)

    if kind == "handler":
        channel.consumer(backoff=0)(plan)
        async with mq.running():
            await result(await channel.send(0))
    else:
        publish = channel.publisher(key=str)(plan)
        with pytest.raises(ZeroDivisionError):
            await publish(0)
        await publish(0)
    assert sorted(calls) == ["flight", "hotel", "package"]


async def test_a_fallback_in_one_branch_does_not_stand_in_for_the_other_branches(mq):
    channel, hotels = mq.channel("c"), Hotels(full="AXY")

    @channel.consumer(backoff=0, max_attempts=2)
    async def handle(state, ctx):
        def step(hotel):
            return ctx.step(hotel, hotels.book, hotel)

        branch = plain(lambda hotel: asyncio.create_task(step(hotel)))
        found = await asyncio.gather(branch, step("X"), step("Y"), return_exceptions=True)
        return "".join(found)

    async with mq.running():
        assert await result(await channel.send(0)) == "BXY"


async def test_after_a_stop_a_step_raises_again_in_order_and_then_runs(mq):
    channel, calls, seen = mq.channel("c"), [], []

    def poll():
        calls.append(len(calls))
        if len(calls) < 3:
            raise LookupError(calls[-1])
        return "ready"

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        while True:
            try:
                return await ctx.step("poll", poll)
            except LookupError as error:
                seen.append(error.args[0])
            if len(seen) == 2:
                await asyncio.Future()

    async with mq.running(grace=0):
        handoff = await channel.send(0)
        await until(lambda: len(seen) == 2)
    async with mq.running():
        assert await result(handoff) == "ready"
    assert (seen, calls) == ([0, 1, 0, 1], [0, 1, 2])


async def test_after_a_kill_a_new_process_gets_the_error_as_its_class(app, mq):
    app.write("""
        class Declined(Exception):
            def __init__(self, *, code):
                super().__init__("declined")
                self.code = code

        def charge():
            note("charge")
            raise Declined(code=402)

        @mq.channel("c").consumer(max_attempts=1)
        def handle(state, ctx):
            try:
                ctx.step("charge", charge, repeat=False)
            except Declined as error:
                outcome = [str(error), error.code]
            if first_time():
                die()
            ctx.step("tell", note, "tell", repeat=False)
            return outcome
    """)
    handoff = await mq.channel("c").send(0)
    await app.exit_code(await app.worker())
    await app.worker()
    assert (await result(handoff), app.notes()) == (["declined", 402], ["charge", "tell"])


async def test_a_replay_of_a_handlers_own_retry_gets_the_error_and_then_the_value(mq):
    channel, hotels, seen = mq.channel("c"), Hotels(), []

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        try:
            await ctx.step("A", hotels.book, "A")
        except SoldOut:
            seen.append(ctx.attempt)
            await ctx.step("A", hotels.book, "A")
        return 1 / (ctx.attempt - 1)

    async with mq.running():
        await result(await channel.send(0))
    assert (seen, hotels.calls) == ([1, 2], ["A", "A"])


async def test_numbered_tries_of_one_payment_are_not_made_again(mq):
    channel, hotels = mq.channel("c"), Hotels()

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        for number in range(3):
            with contextlib.suppress(SoldOut):
                await ctx.step(f"try {number}", hotels.book, "A", repeat=False)
                break
        return 1 / (ctx.attempt - 1)

    async with mq.running():
        await result(await channel.send(0))
    assert hotels.booked == ["A"]


@pytest.mark.parametrize("left_behind_by", ["a checkpoint", "an outer step"])
async def test_an_uncertain_error_that_was_dealt_with_holds_up_no_later_step(mq, left_behind_by):
    channel, calls = mq.channel("c"), []

    async def try_to_notify():
        with contextlib.suppress(ZeroDivisionError):
            await current().step("notify", lambda: calls.append("notify") or 1 / 0, repeat=False)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        if left_behind_by == "an outer step":
            await ctx.step("outer", try_to_notify)
        elif state == "new":
            await try_to_notify()
            await ctx.checkpoint("notified")
        if ctx.attempt == 1:
            raise ConnectionError
        await ctx.step("pay", calls.append, "pay", repeat=False)

    async with mq.running():
        await result(await channel.send("new"))
    assert calls == ["notify", "pay"]


async def test_a_step_that_finds_the_state_stale_does_not_prevent_its_refresh(mq):
    channel = mq.channel("c", ttl="1h", refreshable=True)
    channel.refresh(lambda state: "fresh")

    def check(state):
        if state == "old":
            raise Stale("the price has moved")
        return state

    channel.consumer(lambda state, ctx: ctx.step("check", check, state))
    async with mq.running():
        assert await result(await channel.send("old")) == "fresh"


async def dead_after_a_fallback(mq, hotels):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        hotel = await plain(lambda hotel: ctx.step(hotel, hotels.book, hotel))
        if ctx.attempt == 1:
            raise Reject
        return hotel

    handoff = await channel.send(0)
    await mq.drain()
    return handoff


@pytest.mark.parametrize(("rerun", "hotel"), [([], "B"), (["A"], "A")])
async def test_an_operator_sees_a_recorded_error_and_may_give_it_up(mq, rerun, hotel):
    handoff = await dead_after_a_fallback(mq, Hotels())
    first, _ = (await mq.admin.show(handoff.id))["execution"]["steps"]
    assert "SoldOut: A is sold out" in first["error"] and first["stands"] == "the step 'B'"
    await mq.admin.replay(handoff.id, rerun_steps=rerun)
    await mq.drain()
    assert await result(handoff) == hotel


@pytest.mark.parametrize(
    ("how", "reason"), [(inside.flip, "checksum_mismatch"), (lambda _: None, "checkpoint_missing")]
)
async def test_a_damaged_error_is_noticed_rather_than_run_again(mq, how, reason):
    handoff = await dead_after_a_fallback(mq, hotels := Hotels())
    await mq.admin.replay(handoff.id)
    await inside.damage(mq, handoff, how, name="consumer-details:1")
    await mq.drain()
    assert ((await failure(handoff)).reason, hotels.booked) == (reason, ["B"])
