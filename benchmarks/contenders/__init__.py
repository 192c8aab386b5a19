"""One module for each system that is measured. Peers run in an environment of their own.

A module has:

- `setup()`, which creates its tables and queues;
- `sender()`, an async context manager that yields `async send(state)`, durable when it returns;
- `DAEMONS`, the names of its functions that each run one process for good, such as `relay` and
  `worker`. The worker's handler calls `arrived(state)` and nothing else.

Any of the functions may be `async`. They all run on uvloop.
"""

import mmap
import os
import time

STORE, BROKER = os.environ.get("BENCH_STORE", ""), os.environ.get("BENCH_BROKER", "")
"""An empty database, and RabbitMQ."""
NAME = os.environ.get("BENCH_NAME", "")
"""For queues, and new for each run."""


def clock_file(path):
    """Two times for each message, shared by all the processes: sent, and arrived."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


times = clock_file(os.environ["BENCH_TIMES"]) if "BENCH_TIMES" in os.environ else None


def arrived(state):
    times[2 * state["number"] + 1] = time.monotonic()
