import asyncio
import inspect
import threading

import pytest

from handoff_mq import SerializationError, Stale, Status, current
from tests.support.waiting import result, until, until_status


async def test_a_publisher_runs_once_per_key(mq):
    channel, calls = mq.channel("c", list[int]), []
    channel.consumer(lambda state: state)

    @channel.publisher(key=lambda request: request)
    async def price(request: str, cents: int = 1) -> list[int]:
        """Prices it."""
        calls.append(request)
        return [cents]

    assert [await price("a", 5), await price(cents=5, request="a"), await price("b")] == [
        [5],
        [5],
        [1],
    ]
    assert calls == ["a", "b"]
    assert await channel.handoff("a").status() == Status("completed", "pending", None, None, 0)
    await mq.drain()
    assert await result(channel.handoff("a")) == [5]
    assert (price.__doc__, list(inspect.signature(price).parameters)) == (
        "Prices it.",
        ["request", "cents"],
    )
    assert inspect.iscoroutinefunction(price)


def test_a_def_publisher_runs_on_its_callers_thread(mq):
    channel = mq.channel("c", int)

    @channel.publisher(key=str)
    def price(number):
        return current().step("thread", threading.get_ident)

    assert price(1) == price(1) == threading.get_ident()


async def test_a_call_waits_while_its_key_runs_elsewhere(make_mq):
    calls, release = [], asyncio.Event()

    async def price(name):
        calls.append(name)
        await release.wait()
        return name

    def publisher():
        return (
            make_mq(lease="5s").channel("c").publisher(key=lambda name: "k", keep_first=True)(price)
        )

    tasks = [asyncio.create_task(publisher()(name)) for name in "abc"]
    await until(lambda: calls)
    release.set()
    assert await asyncio.gather(*tasks) == calls * 3


async def test_an_exception_reaches_the_caller_and_the_next_call_keeps_its_steps(mq):
    channel, paid = mq.channel("c"), []

    @channel.publisher(key=lambda outcome: "k", keep_first=True)
    async def price(outcome):
        await current().step("pay", lambda: paid.append(current().attempt))
        return outcome()

    with pytest.raises(ZeroDivisionError):
        await price(lambda: 1 / 0)
    with pytest.raises(SerializationError):
        await price(object)
    assert await channel.handoff("k").status() == Status("waiting", None, None, None, 0)
    assert (await price(lambda: current().attempt), paid) == (3, [1])


async def test_a_cancelled_call_frees_its_key(mq):
    channel, started = mq.channel("c"), asyncio.Event()

    @channel.publisher(key=lambda hang: "k")
    async def price(hang):
        started.set()
        return await asyncio.Future() if hang else "done"

    call = asyncio.create_task(price(True))
    await started.wait()
    call.cancel()
    await asyncio.wait([call])
    assert (await channel.handoff("k").status()).publisher == "waiting"
    assert await price(False) == "done"


async def test_a_recorded_value_goes_stale(mq):
    channel = mq.channel("c", ttl="30ms")

    @channel.publisher(key=lambda: "k")
    async def price():
        return 1

    await price()
    await until_status(channel.handoff("k"), reason="expired")
    with pytest.raises(Stale):
        await price()


async def test_a_killed_call_is_taken_over_with_its_steps(app, mq):
    app.write("""
        @mq.channel("c").publisher(key=lambda: "k")
        def price():
            current().step("costly", note, "paid")
            if first_time():
                die()
            return "quote"
        note(price())
    """)
    assert await app.exit_code(app.python("app.py")) == -9
    assert await app.exit_code(app.python("app.py")) == 0
    assert app.notes() == ["paid", "quote"]
    assert (await mq.channel("c").handoff("k").status()).delivery == "pending"
