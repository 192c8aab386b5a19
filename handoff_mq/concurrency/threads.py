"""Runs blocking work off the event loop, on reused daemon threads.

The standard executors refuse work once the main thread has ended, and hold up the exit for a
handler that never returns. A worker can afford neither.

Under gevent's monkey patching, a `threading.Thread` is a greenlet. asyncio would take its loop to
be running in every other greenlet, and SQLite would block them all. So our threads are the system's
own, and a greenlet that waits for one yields to the hub.

Django keeps a connection for each thread, and replaces a broken one only between requests. A worker
has no requests and reuses its threads, so we do that after each function.
"""

import _thread
import asyncio
import contextvars
import os
import sys
import threading
from _queue import Empty, SimpleQueue  # gevent replaces those of `queue`
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

Put = Callable[[Any], None]
Get = Callable[[], Any]
Job = Callable[[], None]

_IDLE_SECONDS = 30
_THREAD_NAME = "handoff_mq"
_idle: list[SimpleQueue[Job | None]] = []
_closing: asyncio.Task[None] | None = None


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
        """Runs a job that nobody waits for, so it must handle its own errors."""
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
            _close_old_connections()
            _idle.append(jobs)
        else:
            job()
        del job  # Otherwise it could keep a whole state in memory while the thread waits.


def _monkey() -> Any:
    """Returns gevent's `monkey` module if it has patched this process, and otherwise None."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_anything_patched() else None


def start_thread(name: str, run: Callable[[], object]) -> None:
    """Starts a daemon thread of the operating system, even under gevent."""

    def named() -> None:
        threading.current_thread().name = name
        run()

    if monkey := _monkey():
        monkey.get_original(_thread.__name__, "start_new_thread")(named, ())
    else:
        threading.Thread(target=run, name=name, daemon=True).start()


@contextmanager
def thread_queue(may_yield: bool) -> Iterator[tuple[Put, Get]]:
    """Gives the ends of a queue that any thread fills, and this thread or greenlet reads."""
    items: SimpleQueue[Any] = SimpleQueue()
    if not (may_yield and _monkey()):
        yield items.put, items.get
        return
    from gevent import get_hub
    from gevent.event import Event

    arrived, hub = Event(), get_hub()

    def put(item: Any) -> None:
        items.put(item)
        hub.loop.run_callback_threadsafe(arrived.set)

    def get() -> Any:
        while items.empty():
            arrived.wait()
            arrived.clear()
        return items.get()

    with closing(hub.loop.async_()) as watcher:
        watcher.start(arrived.set)  # a hub with nothing to watch would take this for a deadlock
        yield put, get


def _close_old_connections() -> None:
    """Does for this thread's connections what Django does after a request."""
    if db := sys.modules.get("django.db"):
        with suppress(Exception):  # Django is imported, and not set up
            db.close_old_connections()


def close_broken_soon() -> None:
    """Starts to close the broken connections of the thread that runs Django's async queries.

    Nobody waits for that, as a long query may be using the thread.
    """
    global _closing
    if "django.db" not in sys.modules or (loop := asyncio._get_running_loop()) is None:
        return
    if _closing is None or _closing.done() or _closing.get_loop() is not loop:
        _closing = loop.create_task(_close_broken(), context=contextvars.Context())


async def _close_broken() -> None:
    def close() -> None:
        """Other functions share the thread, so a sound connection stays open."""
        for one in sys.modules["django.db"].connections.all(initialized_only=True):
            if one.errors_occurred and one.connection and not one.in_atomic_block:
                one.errors_occurred = False
                if not one.is_usable():
                    one.close()

    with suppress(Exception):
        await sys.modules["asgiref.sync"].sync_to_async(close)()
