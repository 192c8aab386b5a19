"""One background event loop per process, and the bridge to it from blocking code.

The loop serves the blocking versions of our calls, and applications that drive their loop by hand.
It also renews leases, because no handler runs on it and so none can block it.
"""

import asyncio
import concurrent.futures
import contextvars
import threading
import traceback
from _queue import SimpleQueue
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from handoff_mq.concurrency.threads import (
    Caller,
    Put,
    at_fork,
    call_soon,
    post,
    settle,
    start_thread,
    thread_queue,
)
from handoff_mq.errors import ConfigError, StoreUnavailable

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_calls_under_way: set[asyncio.Task[None]] = set()


def background_loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is not None:
        return _loop
    with _starting:
        if _loop is None:
            made: SimpleQueue[asyncio.AbstractEventLoop | Exception] = SimpleQueue()
            start_thread("handoff_mq-loop", lambda: _run_new_loop(made.put))
            if isinstance(loop := made.get(), Exception):
                raise loop
            _loop = loop
        return _loop


def _run_new_loop(tell: Put) -> None:
    """Makes the loop in its own thread, since under gevent its sockets belong to their maker's."""
    try:
        loop = asyncio.new_event_loop()
    except Exception as error:
        return tell(error)
    tell(loop)
    return loop.run_forever()


def started_loop() -> asyncio.AbstractEventLoop | None:
    return _loop


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, background_loop())


def is_under_a_runner() -> bool:
    """Whether `asyncio.run` or a `Runner` drives the running loop, and so will wind it down."""
    run = asyncio.Runner.run.__code__
    return any(frame.f_code is run for frame, _ in traceback.walk_stack(None))


async def across(
    loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[T]], *, shield: bool = False
) -> T:
    """Make a call to the store on another thread's loop, and wait for it on this one.

    Either loop may close meanwhile. Cancelling the caller cancels the call, unless `shield`.
    """
    here = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, Exception | None]] = here.create_future()
    task: asyncio.Task[None] | None = None

    async def call() -> None:
        try:
            call_soon(here, settle, done, await start(), None)
        except Exception as error:
            call_soon(here, settle, done, None, error)
        except asyncio.CancelledError:
            call_soon(here, settle, done, None, StoreUnavailable("the event loop is shutting down"))
            raise

    def begin() -> None:
        nonlocal task
        task = loop.create_task(call())
        _calls_under_way.add(task)
        task.add_done_callback(_calls_under_way.discard)

    call_soon(loop, begin)
    try:
        value, error = await done
    except BaseException:
        if not shield:
            call_soon(loop, lambda: task and task.cancel())
        raise
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


class _WaitingThread:
    """Runs functions on the thread that is waiting in `blocking`.

    The application's own function, and its database connection, must be used on that thread.
    """

    def __init__(self, put: Put) -> None:
        self._put = put

    async def call(self, fn: Callable[[], T]) -> T:
        return await post(self._put, fn)


def blocking(start: Callable[[Caller], Awaitable[T]], *, holds_locks: bool = False) -> T:
    """Run a coroutine on the background loop, and block for its result.

    A greenlet that `holds_locks` in a database does not yield while it waits. Another might wait
    for one of them in a driver that blocks the hub, and then neither could go on.
    """
    if running_loop() is background_loop():
        raise ConfigError("a blocking handoff_mq call cannot be made from inside another")

    async def run(thread: Caller) -> tuple[Any, BaseException | None]:
        try:
            return await start(thread), None
        except BaseException as error:  # A `SystemExit` would otherwise stop the loop.
            return None, error

    with thread_queue(not holds_locks) as (put, get):
        future = submit(run(_WaitingThread(put)))
        future.add_done_callback(lambda _: put(None))
        try:
            while job := get():
                job()
        except BaseException:
            future.cancel()
            raise
    value, error = future.result()
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def on_own_loop(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on a new loop, so that its handlers cannot block the background loop."""
    if running_loop() is None:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(start())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run: Callable[..., T] = contextvars.copy_context().run
        return pool.submit(run, on_own_loop, start).result()


def abandon(inherited: object) -> None:
    """Keep what a forked child inherited from ever being finalised, even at exit.

    Its sockets and its selector are shared with the parent, and closing them would break it.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    global _loop, _starting
    if _loop is not None:
        abandon(_loop)
    _loop, _starting = None, threading.Lock()


at_fork(after_in_child=_after_fork)
