"""Counts what an `mq` asks of its store, so that a test of cost need not time anything."""

from collections import Counter
from dataclasses import dataclass, field

from tests.support import inside

_READS = ("read", "scan", "newest", "load", "tokens", "part_names", "labelled")


@dataclass
class Traffic:
    """The polls for work are left out, since time alone makes those."""

    calls: Counter = field(default_factory=Counter)
    """Round trips, by the name of the store's method."""
    items_read: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def round_trips(self):
        return self.calls.total()

    def reset(self):
        self.calls, self.items_read, self.bytes_read, self.bytes_written = Counter(), 0, 0, 0


def watch(mq, monkeypatch):
    """Counts from now on, for every store of the same kind in this process."""
    traffic, store = Traffic(), type(inside.repository(mq).store)

    def counting(name, method):
        async def call(self, *args, **kwargs):
            traffic.calls[name] += 1
            answer = await method(self, *args, **kwargs)
            if name == "write":
                for change in args[0]:
                    rows = sum(len(put.row.body) for put in change.puts)
                    traffic.bytes_written += change.size + rows
            else:
                traffic.items_read += len(answer)
                bodies = (getattr(one, "body", one) for one in answer)
                traffic.bytes_read += sum(len(one) for one in bodies if isinstance(one, bytes))
            return answer

        return call

    for name in ("write", *_READS):
        monkeypatch.setattr(store, name, counting(name, getattr(store, name)))
    return traffic
