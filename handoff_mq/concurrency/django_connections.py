"""Does for an application's function what Django does after a request.

Django keeps a connection for each thread, and replaces a broken one only between requests. A worker
has no requests, and reuses its threads.
"""

import asyncio
import sys
from contextlib import suppress
from contextvars import Context

_closing: asyncio.Task[None] | None = None


def close_old() -> None:
    """For a thread that has finished its work."""
    if db := sys.modules.get("django.db"):
        with suppress(Exception):  # Django is imported, and not set up
            db.close_old_connections()


def close_broken_soon() -> None:
    """For the thread of Django's async queries. Nobody waits, as a long query may be using it."""
    global _closing
    if "django.db" not in sys.modules or (loop := asyncio._get_running_loop()) is None:
        return
    if _closing is None or _closing.done() or _closing.get_loop() is not loop:
        _closing = loop.create_task(_close_broken(), context=Context())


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
