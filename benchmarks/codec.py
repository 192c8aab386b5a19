"""Encode with read-back, then decode, against a pydantic JSON round trip; and the import."""

import statistics
import subprocess
import sys
import time
import timeit

from pydantic import BaseModel, TypeAdapter
from typing_extensions import TypedDict

from benchmarks.trial import conversation
from handoff_mq import HandoffMQ


class PlainMessage(TypedDict):
    role: str
    content: str


class Message(BaseModel):
    role: str
    content: str


def median_seconds(work, size):
    number = max((1 << 20) // size, 3)
    times = timeit.repeat(work, number=number, repeat=5, timer=time.process_time)
    return statistics.median(times) / number


def compare(kind, hint, size):
    adapter, schema = TypeAdapter(hint), HandoffMQ().channel("c", hint)._route.state
    state = adapter.validate_python(conversation(size))
    ours = median_seconds(lambda: schema.decode(schema.encode(state, 1 << 26).data, 1), size)
    theirs = median_seconds(lambda: adapter.validate_json(adapter.dump_json(state)), size)
    print(f"{kind}, {size >> 10:,} KiB: {ours * 1e6:,.0f} us, {ours / theirs:.1f} times pydantic's")


def import_seconds():
    program = (
        "import time; t = time.perf_counter(); import handoff_mq; print(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


if __name__ == "__main__":
    for kind, hint in (("plain data", list[PlainMessage]), ("models", list[Message])):
        for size in (1 << 10, 1 << 20):
            compare(kind, hint, size)
    print(
        f"import handoff_mq: {statistics.median(import_seconds() for _ in range(5)) * 1000:.0f} ms"
    )
