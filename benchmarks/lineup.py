"""Who is measured, and with how many messages: enough for a few seconds."""

from typing import NamedTuple


class Entry(NamedTuple):
    label: str
    module: str
    count: int
    store: str = "postgres"
    variant: str = ""
    is_embedded: bool = False
    state_bytes: int = 1 << 10


OURS = {
    "postgres": Entry("handoff_mq, PostgreSQL", "ours", 5000),
    "redis": Entry("handoff_mq, Redis", "ours", 5000, "redis"),
    "sqlite": Entry("handoff_mq, embedded SQLite", "ours", 5000, "sqlite", is_embedded=True),
    "tx": Entry("handoff_mq, send(tx=)", "ours", 3000, variant="tx"),
}
EXTRAS = {
    "embedded": Entry("PostgreSQL with no broker", "ours", 5000, "postgres", "one process", True),
    "together": Entry("SQLite, relay in the worker", "ours", 5000, "sqlite", "one process", True),
    "publisher": Entry("the publisher decorator", "ours", 1500, variant="publisher"),
    "complete": Entry("ctx.complete(tx=)", "ours", 1500, variant="complete"),
    "pack": Entry("pack=1", "ours", 1500, variant="pack=1"),
    "large": Entry("1 MiB states", "ours", 24, variant="large", state_bytes=1 << 20),
}
