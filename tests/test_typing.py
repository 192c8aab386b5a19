"""mypy sees through the decorators. In strict mode, an ignore that is not needed is an error."""

import subprocess
import sys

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


def test_signatures_survive_the_decorators():
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "-c", PROGRAM]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
