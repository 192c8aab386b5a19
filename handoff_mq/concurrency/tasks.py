"""Small helpers for running, waiting for and cancelling coroutines."""

import asyncio
from collections.abc import Awaitable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from handoff_mq.concurrency.clock import POLL

T = TypeVar("T")

WIND_DOWN_SECONDS = 3


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work`, and give it a moment to finish if the caller is cancelled.

    This is for work that holds or is taking leases, which would otherwise be left to run out.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=WIND_DOWN_SECONDS)
        await cancel([task])
        raise


async def race(*works: Awaitable[object]) -> None:
    """Run until the first ends or raises, and cancel the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(tasks)
    for task in done:
        task.result()


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set or the time is up, and clear the event for the next wait."""
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
    event.clear()


async def next_beat(seconds: float) -> None:
    """Sleep until the loop's time is a multiple of `seconds`, so that all callers wake together."""
    await asyncio.sleep(seconds - asyncio.get_running_loop().time() % seconds)


def poll_pauses(longest: float = POLL) -> Iterator[float]:
    """Yields growing pauses, in seconds, for looks at something that will probably happen soon."""
    pause = 0.002
    while True:
        yield pause
        pause = min(pause * 1.5, longest)


@contextmanager
def cancellable() -> Iterator[None]:
    """Raise `CancelledError` if the task was cancelled in the block and the block hid it.

    Before Python 3.12, `wait_for` returns normally if it is cancelled just as its work ends.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    except Exception as error:
        if task and task.cancelling() > before:
            raise asyncio.CancelledError from error
        raise
    if task and task.cancelling() > before:
        raise asyncio.CancelledError
