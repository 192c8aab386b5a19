"""Private, durable stores."""

import tempfile
from contextlib import contextmanager

from integration import servers

NAMES = ("sqlite", "redis", "postgres")


@contextmanager
def store(name):
    """Yields its URL, and its server if it has one."""
    if name == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/store.db", None
    else:
        with {"redis": servers.Redis, "postgres": servers.Postgres}[name]() as server:
            yield server.url, server
