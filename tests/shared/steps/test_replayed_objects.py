"""A replay gives a handler its own objects back as it left them, and the same timeouts."""

import array
import asyncio
import urllib.request
from argparse import Namespace
from collections import ChainMap, UserDict, UserString
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from email.message import EmailMessage
from functools import partial
from itertools import count
from types import MappingProxyType

import anyio
import httpx2
import numpy as np
import pytest

from handoff_mq import Reject
from handoff_mq.testing import Sandbox
from tests.support.two_ways import answer, both_ways, consume, ending, replayed, start
from tests.support.waiting import failure


@dataclass
class Order:
    id: int
    is_paid: bool = False


def mail(number):
    message = EmailMessage()
    message["To"] = f"customer{number}@example.com"
    message.set_content("Hello")
    message.add_attachment(b"x", maintype="text", subtype="csv")
    return message


LIBRARY_DATA = {
    "a mail": mail,
    "a request": lambda n: httpx2.Request("POST", "http://example.com", json=n),
    "urllib's request": lambda n: urllib.request.Request(f"http://example.com/{n}"),
    "a view": lambda n: {n: 1}.keys(),
    "mappings": lambda n: [MappingProxyType({}), ChainMap(UserDict(a=n))],
    "a user's string": UserString,
    "an array": lambda n: array.array("i", [n]),
    "an array of objects": lambda n: np.array([Order(n)]),
    "a namespace": lambda n: Namespace(cents=n),
    "a slice": slice,
    "a partial": lambda n: partial(abs, n),
    "a lambda": lambda n: lambda: n,
}


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("kind", LIBRARY_DATA)
@pytest.mark.parametrize(("later", "expected"), [(1, "done"), (2, "step_mismatch")])
async def test_a_librarys_data_counts_by_its_value(mq, kind, later, expected):
    numbers = [later, 1]

    async def handle(_, ctx):
        await ctx.step("use", lambda data: str(data) and None, LIBRARY_DATA[kind](numbers.pop()))
        return await ctx.wait("go")

    await answer(mq, handoff := await start(mq, "async def", handle), value="done")
    assert await ending(handoff) == expected


def the_last(orders) -> Order:
    return orders[1]


def some(orders) -> list[Order]:
    return [order for order in orders if order.id]


def by_rank(orders) -> dict[str, Order]:
    return {"worst": Order(7), "best": orders[1]}


@both_ways
@pytest.mark.parametrize("pick", [the_last, some, by_rank])
async def test_a_step_that_returns_what_it_was_given_does_so_in_a_replay(mq, way, pick):
    async def handle(_, ctx):
        orders = [Order(0), Order(1)]
        picked = await ctx.step("pick", pick, orders)
        best = picked["best"] if type(picked) is dict else picked
        (best[0] if type(best) is list else best).is_paid = True
        await ctx.wait("go")
        return [order.is_paid for order in orders]

    await answer(mq, handoff := await start(mq, way, handle))
    assert await ending(handoff) == [False, True]


async def test_what_a_step_had_changed_before_its_timeout_is_there_in_a_replay(mq):
    async def stream(words):
        words.append("half")
        await asyncio.Event().wait()

    async def handle(_, ctx):
        words = []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.step("stream", stream, words), 0.2)
        said = await ctx.step("say", " ".join, words)
        await ctx.wait("go")
        return [said, words]

    await answer(mq, handoff := await start(mq, "async def", handle))
    said, words = await ending(handoff)
    assert words == said.split()


@pytest.mark.parametrize("then", ["another step", "nothing"])
async def test_a_timeout_that_fired_between_steps_cuts_off_the_same_code_or_stops(mq, then):
    did, is_replay = [], []

    async def handle(_, ctx):
        try:
            async with asyncio.timeout(1):
                await ctx.step("a", str, "a")
                if not is_replay:
                    await asyncio.Event().wait()
                if then == "another step":
                    await ctx.step("b", did.append, "b")
            outcome = "in time"
        except TimeoutError:
            outcome = "late"
        await ctx.step("tell", did.append, "told")
        await ctx.wait("go")
        return outcome

    handoff = await start(mq, "async def", handle)
    is_replay.append(True)
    await answer(mq, handoff)
    assert did == ["told"]
    if then == "another step":
        assert await ending(handoff) == "late"
    else:
        assert "the timeout around 'a'" in (await failure(handoff)).detail


async def test_a_sleep_that_won_a_race_wins_it_in_a_replay(mq):
    has_slept = asyncio.Event()

    async def handle(_, ctx):
        step = asyncio.create_task(ctx.step("slow", lambda: has_slept.wait()))
        sleep = asyncio.create_task(asyncio.sleep(0.1))
        done, _ = await asyncio.wait([step, sleep], return_when=asyncio.FIRST_COMPLETED)
        has_slept.set()
        await step
        await ctx.wait("go")
        return done == {sleep}

    await answer(mq, handoff := await start(mq, "async def", handle))
    assert await ending(handoff) is True


async def test_a_deadline_of_anyio_around_a_wait_outlasts_a_suspension(mq, store_url):
    async def handle(_, ctx):
        with anyio.move_on_after(3600):
            return await ctx.wait("go")
        return "too late"

    channel = consume(mq, "async def", handle)
    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain(through_waits=True)
        assert await ending(handoff) == "too late"


async def test_a_failure_in_a_fallbacks_task_group_is_tried_again(mq):
    async def handle(_, ctx):
        def flaky():
            if ctx.attempt == 1:
                raise ConnectionError from None

        try:
            await ctx.step("first choice", int, "not a number")
        except ValueError:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("second choice", flaky))
        return ctx.attempt

    assert await ending(await start(mq, "async def", handle)) == 2


@pytest.mark.parametrize("how", ["wait", "shield"])
async def test_a_loop_of_reminders_is_suspended_between_them(mq, store_url, how):
    reminded = []

    async def handle(_, ctx):
        approval = asyncio.create_task(ctx.wait("go", timeout="210m"))
        for number in range(10):
            if how == "wait":
                await asyncio.wait([approval], timeout=3600)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(approval), 3600)
            if approval.done():
                return type(approval.exception()).__name__
            await ctx.step(f"remind {number}", reminded.append, number)

    channel = consume(mq, "async def", handle)
    with Sandbox(mq, store=store_url) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain(through_waits=True)
        assert (await ending(handoff), reminded) == ("TimeoutError", [0, 1, 2])


async def test_a_generator_that_a_cancel_closes_cleans_up(mq):
    did = []

    async def handle(_, ctx):
        async def pages():
            try:
                yield await ctx.step("open", did.append, "open")
            finally:
                await ctx.step("close", did.append, "close")

        async with aclosing(pages()) as opened:
            async for _ in opened:
                await ctx.wait("go")

    await (handoff := await start(mq, "async def", handle)).cancel()
    await mq.drain()
    assert (await ending(handoff), did) == ("cancelled", ["open", "close"])


@both_ways
async def test_what_a_handler_sends_at_a_cancel_is_not_sent_at_a_suspension(mq, way):
    notices = mq.channel("notices")
    notices.consumer((told := []).append)

    async def handle(_, ctx):
        try:
            await ctx.wait("go")
        except asyncio.CancelledError:
            sent = (notices.send_sync if way == "def" else notices.send)("cancelled", key="k")
            await sent if way == "async def" else None
            raise

    handoff = await start(mq, way, handle)
    assert told == []
    await handoff.cancel()
    await mq.drain()
    assert told == ["cancelled"]


@both_ways
async def test_an_errors_message_is_the_same_in_the_first_call_and_in_a_replay(mq, way):
    def fetch():
        request = httpx2.Request("GET", "http://example.com/a?key=secret")
        httpx2.Response(500, request=request).raise_for_status()

    async def handle(_, ctx):
        try:
            await ctx.step("fetch", fetch)
        except httpx2.HTTPStatusError as error:
            said = await ctx.step("tell", str, str(error))
        await ctx.wait("go")
        return said

    await answer(mq, handoff := await start(mq, way, handle))
    assert "http://example.com/a" in await ending(handoff)


async def test_a_uuid_that_would_miss_its_scope_in_a_pool_is_refused(mq):
    async def handle(_, ctx):
        with ThreadPoolExecutor(1) as pool, ctx.scope("ann"):
            pool.submit(ctx.uuid, "charge").result()

    assert "open the scope inside the job" in (await failure(await start(mq, "def", handle))).detail


@both_ways
@pytest.mark.parametrize("how", ["given", "captured"])
async def test_a_step_that_stood_on_an_undone_one_says_so(mq, way, how):
    numbers, verdicts = count(), [Reject]

    async def handle(_, ctx):
        booking = await ctx.step("book", lambda: [next(numbers)], undo=lambda _: None)
        await ctx.step("confirm", *([str, booking] if how == "given" else [lambda: str(booking)]))
        if verdicts:
            raise Reject

    handoff = await start(mq, way, handle)
    verdicts.clear()
    await replayed(mq, handoff)
    detail = (await failure(handoff)).detail
    assert "have been undone since" in detail and "--accept-changes" not in detail


async def test_wait_for_cuts_off_the_same_steps_of_a_coroutine_in_a_replay(mq):
    did, is_replay = [], []

    async def handle(_, ctx):
        async def both():
            await ctx.step("a", str, "a")
            if not is_replay:
                await asyncio.Event().wait()
            await ctx.step("b", did.append, "b")

        with suppress(TimeoutError):
            await asyncio.wait_for(both(), 1)
        return await ctx.wait("go")

    handoff = await start(mq, "async def", handle)
    is_replay.append(True)
    await answer(mq, handoff, value="done")
    assert (await ending(handoff), did) == ("done", [])


@both_ways
async def test_a_step_is_not_tried_once_more_in_front_of_its_recorded_fallback(mq, way):
    tries, limit = [], [1]

    def fail():
        tries.append(None)
        raise ConnectionError

    async def handle(_, ctx):
        for _ in range(limit[0]):  # as when it goes by a clock
            with suppress(ConnectionError):
                return await ctx.step("first choice", fail)
        await ctx.step("fallback", str, "b")
        await ctx.sleep("a while", 0)
        limit[0] = 2
        raise ConnectionError

    detail = (await failure(await start(mq, way, handle))).detail
    assert (len(tries), "without having come to the step 'fallback'" in detail) == (1, True)


@both_ways
async def test_a_step_before_a_checkpoint_may_be_given_the_time(mq, way):
    async def handle(state, ctx):
        await ctx.step("set up", str, ctx.now())
        if not state:
            await ctx.checkpoint(1)
        return await ctx.wait("go")

    await answer(mq, handoff := await start(mq, way, handle), value="done")
    assert await ending(handoff) == "done"


async def test_what_a_step_emits_from_a_pool_is_that_steps_event(mq):
    async def handle(_, ctx):
        def speak():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(ctx.emit, "hello").result()

        await ctx.step("speak", speak)
        await ctx.wait("go")

    await answer(mq, handoff := await start(mq, "def", handle))
    events = [(event.kind, event.step) async for event in handoff.events()]
    assert events == [("data", "speak"), ("end", None)]
