"""What several peers need to send."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import asyncpg

from benchmarks.contenders import STORE


def pool(size=16):
    """Like our own contender's, it spends no round trip on resetting a connection."""
    return asyncpg.create_pool(
        STORE, min_size=size, max_size=size, reset=lambda _: asyncio.sleep(0)
    )


@contextmanager
def in_threads(send):
    """Makes a blocking `send` awaitable, with a thread for each sender."""
    with ThreadPoolExecutor(16) as threads:
        yield lambda state: asyncio.get_running_loop().run_in_executor(threads, send, state)
