"""Blocking work off the event loop, on reused daemon threads.

The standard executors refuse work once the main thread has ended, and hold up the exit for a
handler that never returns. A worker can afford neither.
"""

import asyncio
import contextvars
import os
import threading
from _queue import Empty, SimpleQueue  # gevent replaces those of `queue`
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from handoff_mq.concurrency import django_connections
from handoff_mq.concurrency.greenlets import start_thread

T = TypeVar("T")

Job = Callable[[], None]
_IDLE_SECONDS = 30
_THREAD_NAME = "handoff_mq"
_idle: list[SimpleQueue[Job | None]] = []


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which does not exist where processes cannot fork, as on Windows."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


at_fork(after_in_child=_idle.clear)


class Caller(Protocol):
    """A place to run blocking functions."""

    async def call(self, fn: Callable[[], T]) -> T: ...


class Inline:
    """Runs a function on the event loop's own thread, where async code keeps its objects."""

    async def call(self, fn: Callable[[], T]) -> T:
        return fn()


INLINE: Caller = Inline()


async def post(put: Callable[[Job], None], fn: Callable[[], T]) -> T:
    """Have the thread behind `put` run `fn` with our context variables, and wait for it."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def job() -> None:
        value = error = None
        try:
            value = context.run(fn)
        except BaseException as raised:
            error = raised
        call_soon(loop, settle, done, value, error)

    put(job)
    value, error = await done
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def settle(done: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    """Pass on how a call ended, unless its caller was cancelled and has stopped waiting."""
    if not done.done():
        done.set_result((value, error))


def call_soon(loop: asyncio.AbstractEventLoop, fn: Callable[..., object], *args: object) -> None:
    """Schedule `fn` on a loop from any thread. It is dropped if the loop has closed."""
    try:
        loop.call_soon_threadsafe(fn, *args)
    except RuntimeError:
        if not loop.is_closed():
            raise


class OwnThread:
    """Runs its calls in order on one thread, which it keeps until `release`."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] | None = None

    async def call(self, fn: Callable[[], T]) -> T:
        return await post(self.start, fn)

    def start(self, job: Job) -> None:
        """Nobody waits for this one, so it must handle its own errors."""
        if self._jobs is None:
            self._jobs = _borrow()
        self._jobs.put(job)

    def release(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


async def offload(fn: Callable[[], T]) -> T:
    thread = OwnThread()
    try:
        return await thread.call(fn)
    finally:
        thread.release()


def is_own_thread() -> bool:
    """Whether the calling code runs on a thread of ours, and not in an application's pool."""
    return threading.current_thread().name == _THREAD_NAME


def _borrow() -> SimpleQueue[Job | None]:
    try:
        return _idle.pop()
    except IndexError:
        jobs: SimpleQueue[Job | None] = SimpleQueue()
        start_thread(_THREAD_NAME, lambda: _serve(jobs))
        return jobs


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while True:
        try:
            job = jobs.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                return _idle.remove(jobs)
            except ValueError:
                continue  # An `OwnThread` still holds this thread, and may have more for it.
        if job is None:
            django_connections.close_old()
            _idle.append(jobs)
        else:
            job()
        del job  # Otherwise it could keep a whole state in memory while the thread waits.
