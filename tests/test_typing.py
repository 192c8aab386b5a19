"""mypy sees through the decorators. In strict mode, an ignore that is not needed is an error."""

import subprocess
import sys

import pytest

from tests.support.docs import ROOT

PROGRAM = """
from typing import assert_type
from handoff_mq import Context, Handoff, HandoffMQ, SyncContext

mq = HandoffMQ()
words = mq.channel("words", str, result=int)

@words.publisher(key=lambda topic, size: topic)
async def write(topic: str, size: int = 1) -> str:
    return topic * size

@words.publisher(key=str)
def write_blocking(number: int) -> str:
    return str(number)

@words.consumer(concurrency=2)
async def count(text: str, ctx: Context) -> int:
    assert_type(await ctx.step("async", write, "a"), str)
    assert_type(await ctx.step("def", write_blocking, 1), str)
    ctx.send_on_complete(words, 1)  # type: ignore[misc]
    assert_type(await ctx.ask("one", words, "a"), int)
    assert_type(await ctx.ask_all("all", words, ["a"]), list[int])
    found = await ctx.ask_all("any", words, ["a"], return_exceptions=True)
    assert_type(found, list[int | Exception])
    assert_type(await ctx.wait("approval", bool), bool)
    await ctx.ask("wrong", words, 1)  # type: ignore[misc]
    return len(text)

@words.consumer
def count_blocking(text: str, ctx: SyncContext) -> int:
    return len(ctx.step("def", write_blocking, 1))

@mq.sink("typed", list[int])
def typed(numbers: list[int]) -> None: ...

@mq.sink("untyped")
def untyped(anything: object) -> None: ...

async def main(ctx: Context) -> None:
    assert_type(await write("a", size=2), str)
    assert_type(await count("a", ctx), int)
    assert_type(await words.send("a"), Handoff[int])
    assert_type(words.send_sync("a").result_sync(), int)
    await untyped.send(await typed.send([1]))
    await typed.send("a")  # type: ignore[arg-type]
    await write(1)  # type: ignore[arg-type]
    await words.send(1)  # type: ignore[arg-type]
    write_blocking()  # type: ignore[call-arg]
    count_blocking("a", ctx)  # type: ignore[arg-type]
"""

MISMATCHES = """
import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Optional, TypedDict, assert_type
import anthropic
from handoff_mq import Context, HandoffMQ, SinkDelivery, SyncContext

@dataclass
class Order:
    cents: int

mq = HandoffMQ()
orders = mq.channel("orders", Order, result=int, refreshable=True)
anything = mq.channel("anything")
graph = mq.channel("graph", Order, partial=True)

@orders.consumer  # type: ignore
async def wrong_state(order: str) -> int: return 1

@orders.consumer(concurrency=2)  # type: ignore
def wrong_result(order: Order) -> str: return ""

@orders.consumer  # type: ignore
async def wrong_awaited_result(order: Order, ctx: Context) -> str: return ""

@orders.publisher(key=str)  # type: ignore
async def wrong_publisher(cents: int) -> int: return cents

@orders.refresh  # type: ignore
def wrong_refresh(order: Order) -> int: return 1

@mq.sink("wrong", Order)  # type: ignore
def wrong_sink(order: str, delivery: SinkDelivery) -> None: ...

@mq.sink("wider", list[int])
async def wider(numbers: Sequence[int], delivery: SinkDelivery, *, smtp: object) -> str: return ""

@wider.reconcile  # type: ignore
def wrong_answer(numbers: list[int]) -> str: return ""

@orders.consumer
async def completes_itself(order: object, ctx: Context, *, db: Any) -> None:
    await ctx.complete(1, tx=db)

@orders.consumer
async def named(order: Order) -> bool: return True

@anything.consumer
def untyped(number: int) -> str: return ""

@anything.publisher(key=str)
def untyped_publisher(number: int) -> str: return ""

@graph.consumer
def some_keys(state: dict[str, int]) -> None: ...

@orders.consumer(concurrency=2)
async def by_position(order: Order, /, ctx: Context) -> int: return 1

@orders.refresh
def refresh_by_position(order: Order, /) -> Order: return order

@orders.consumer  # type: ignore
def wrong_by_position(order: str, /) -> int: return 1

@mq.sink("optional", Optional[Order])
def optional(order: Order | None) -> None: ...

seen: list[Order] = []
orders.consumer(seen.append)
mq.sink("lambda", Order)(lambda order, delivery: print(order.cents))

class Agent:
    async def __call__(self, order: Order) -> int: return 1

orders.consumer(Agent())
orders.consumer(lambda order: order.cents)
assert_type(asyncio.run(named(order=Order(1))), bool)
assert_type(untyped_publisher(1), str)

async def pay(order: Order, note: str = "") -> int: return 1
async def refund(payment: int) -> None: ...
class Line(TypedDict):
    cents: int

async def post(url: str, body: dict[str, object]) -> int: return 1
def bill(lines: list[Line], rates: list[float], tags: set[object]) -> int: return 1
def call(then: Callable[[Order], int], note: str | None) -> int: return 1
def notify(kind: Literal["sms", "mail"], later: asyncio.Queue[float], *, to: str) -> int: return 1
def label(order: Order, copies: int) -> str: return ""

async def steps(ctx: Context, blocking: SyncContext, client: anthropic.AsyncAnthropic) -> None:
    order = Order(1)
    await ctx.step("a", pay, 1)  # type: ignore
    await ctx.step("a", pay, 1, repeat=False)  # type: ignore
    await ctx.step("a", pay)  # type: ignore
    await ctx.step("a", pay, order, note=1)  # type: ignore
    await ctx.step("a", label, order, "two", repeat=False)  # type: ignore
    blocking.step("a", label, order, "two")  # type: ignore
    blocking.step("a", label, order, 2, 3)  # type: ignore
    assert_type(await ctx.step("a", pay, order, note="", repeat=False), int)
    assert_type(await ctx.step("a", label, order=order, copies=2, repeat=False), str)
    await ctx.step(name="a", fn=lambda: pay(order))  # type: ignore
    assert_type(await asyncio.create_task(ctx.step("a", max, [1.5])), float)
    assert_type(blocking.step("a", label, order, copies=2), str)
    assert_type(await ctx.step("a", post, "u", {"k": "v"}, repeat=False), int)
    assert_type(await ctx.step("a", post, "u", {"k": "v"}), int)
    assert_type(await ctx.step("a", bill, [{"cents": 1}], [1], {1}, repeat=False), int)
    assert_type(blocking.step("a", bill, [{"cents": 1}], [1], {1}, repeat=False), int)
    assert_type(blocking.step("a", bill, [], rates=[1], tags={1}, repeat=False), int)
    assert_type(blocking.step("a", call, lambda order: order.cents, None, repeat=False), int)
    assert_type(await ctx.step("a", notify, "sms", asyncio.Queue(), to="", repeat=False), int)
    await ctx.step("a", post, "u", [], repeat=False)  # type: ignore
    assert_type(await ctx.step("a", pay, order, max_attempts=3), int)
    assert_type(await ctx.step("a", pay, order, note="", undo=refund), int)
    assert_type(await ctx.step("a", pay, order, undo=refund, max_attempts=3, repeat=False), int)
    assert_type(await ctx.step("a", pay, order, undo=print, uses=mq.limit("bank")), int)
    assert_type(await ctx.step("a", label, order, 2, undo=lambda text: text.upper()), str)
    assert_type(await ctx.step("a", label, order, 2, max_attempts=3, uses=mq.limit("ink")), str)
    assert_type(await ctx.step("a", lambda: pay(order), undo=refund), int)
    assert_type(blocking.step("a", label, order, copies=2, max_attempts=3), str)
    assert_type(blocking.step("a", label, order, 2, undo=print), str)
    assert_type(blocking.step("a", label, order, 2, undo=print, repeat=False), str)
    await ctx.step("a", label, order, 2, undo=refund)  # type: ignore
    await ctx.step("a", pay, order, max_attempts="3")  # type: ignore
    for copies in range(2):
        assert_type(await ctx.step("a", lambda copies=copies: label(order, copies)), str)
        assert_type(blocking.step("a", lambda copies=copies: label(order, copies)), str)
    reply = await ctx.step(
        "a", client.messages.create, model="m", max_tokens=9,
        messages=[{"role": "user", "content": "Hello"}],
    )
    assert_type(reply, anthropic.types.Message)
"""


@pytest.mark.parametrize("program", [PROGRAM, MISMATCHES], ids=["signatures", "mismatches"])
def test_mypy_flags_the_mistakes_and_nothing_else(program):
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
