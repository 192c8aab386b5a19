"""Threads and waiting that also work under gevent's monkey patching.

There a `threading.Thread` is a greenlet. asyncio would take its loop to be running in every other
greenlet, and SQLite would block them all. So our threads are the system's own, and a greenlet that
waits for one yields to the hub.
"""

import _thread
import sys
import threading
from _queue import SimpleQueue
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

Put = Callable[[Any], None]
Get = Callable[[], Any]


def _monkey() -> Any:
    """None unless it has patched this process."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_anything_patched() else None


def start_thread(name: str, run: Callable[[], object]) -> None:
    """A daemon thread of the operating system."""

    def named() -> None:
        threading.current_thread().name = name
        run()

    if monkey := _monkey():
        monkey.get_original(_thread.__name__, "start_new_thread")(named, ())
    else:
        threading.Thread(target=run, name=name, daemon=True).start()


@contextmanager
def mailbox(may_yield: bool) -> Iterator[tuple[Put, Get]]:
    """The ends of a queue that any thread fills, and the calling thread or greenlet waits on."""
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
