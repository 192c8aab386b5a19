"""Runs one handler as the `async def` that it is written as, and again as a `def`."""

import asyncio
import threading

import pytest

from tests.support.waiting import PATIENCE, failure, result

both_ways = pytest.mark.parametrize("way", ["async def", "def"])

_AWAITED = ("step", "wait", "sleep", "ask", "ask_all", "checkpoint", "patched")


class _Blocking:
    """A `def`'s context, whose calls can be awaited but never yield."""

    def __init__(self, ctx):
        self._ctx = ctx

    def __getattr__(self, name):
        async def block(*args, **kwargs):
            return found(*args, **kwargs)

        found = getattr(self._ctx, name)
        return block if name in _AWAITED else found


def written_as(way, handler):
    """For a handler that awaits nothing but its context."""

    def as_def(state, ctx):
        try:
            handler(state, _Blocking(ctx)).send(None)
        except StopIteration as end:
            return end.value
        pytest.fail("a def cannot await that")

    return as_def if way == "def" else handler


def consume(mq, way, handler, name="c", **options):
    channel = mq.channel(name)
    channel.consumer(**{"backoff": 0} | options)(written_as(way, handler))
    return channel


async def start(mq, way, handler, state=0, **options):
    """Sends one handoff, and runs it as far as it goes."""
    handoff = await consume(mq, way, handler, **options).send(state, key="k")
    await mq.drain()
    return handoff


async def answer(mq, handoff, name="go", value=None):
    assert await handoff.signal(name, value)
    await mq.drain()


async def replayed(mq, handoff, **options):
    assert (await mq.admin.replay(handoff.id, **options)).outcome == "done"
    await mq.drain()


async def ending(handoff):
    """The result of one that has completed, or else its reason. It must have ended."""
    status = await handoff.status()
    assert status.execution in ("completed", "dead", "cancelled", "discarded"), status
    return await result(handoff) if status.reason is None else (await failure(handoff)).reason


def fail_first(ctx):
    if ctx.attempt == 1:
        raise ConnectionError("a blip")


class Gate:
    """Holds up a step, on whichever loop or thread that runs."""

    def __init__(self):
        self.is_reached, self._open = False, threading.Event()

    def open(self):
        self._open.set()

    async def wait(self):
        self.is_reached = True
        async with asyncio.timeout(PATIENCE):
            while not self._open.is_set():
                await asyncio.sleep(0.005)
