"""`python -m benchmarks.migration [--handoffs N]... [STORE]...`: migrating a full store.

The released code fills the store with copies of one finished handoff that has a key.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import stores
from tests.released.releases import Release

FILL = """
import asyncio, hashlib, sys
from handoff_mq import HandoffMQ
from handoff_mq.model.rows import ABSENT, Change, Put

async def main(count):
    mq = HandoffMQ()
    (channel := mq.channel("c")).consumer(lambda state: None)
    model = await channel.send({"order": 1}, key="order 0000000")
    await mq.drain()
    store = mq._engine.repository().store
    rows, [name] = await store.read([model.id]), await store.part_names(model.id, "sent")
    [state] = await store.load([(model.id, name)])

    def copy(number):
        key = b"order %07d" % number
        id_ = hashlib.sha256(b"c\\0" + key).hexdigest()[:32]
        bodies = [row.body.replace(model.id.encode(), id_.encode()) for row in rows]
        bodies = [body.replace(b"order 0000000", key) for body in bodies]
        own = {"id": id_, "due_at": rows[0].due_at - (count - number) // 3}
        puts = [Put(row._replace(body=body, **own), ABSENT) for row, body in zip(rows, bodies)]
        return Change(puts, {(id_, name): state})

    for start in range(1, count, 5000):
        assert all(await store.write([*map(copy, range(start, min(start + 5000, count)))]))
    await mq.close()

asyncio.run(main(int(sys.argv[1])))
"""


def measure(url, handoffs):
    """The command's seconds, and its peak megabytes."""
    environment = os.environ | {"HANDOFF_MQ_STORE": url, "HANDOFF_MQ_BROKER": "embedded"}
    with tempfile.TemporaryDirectory() as folder:
        released = environment | {"PYTHONPATH": Release("a617197").unpack(Path(folder))}
        fill = [sys.executable, "-c", FILL, str(handoffs)]
        subprocess.run(fill, env=released, cwd=folder, check=True)
    began, command = time.perf_counter(), [sys.executable, "-m", "handoff_mq", "migrate"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("stores", nargs="*", default=stores.NAMES)
    parser.add_argument("--handoffs", type=int, action="append")
    options = parser.parse_args()
    for kind in options.stores:
        for count in options.handoffs or (100_000, 1_000_000):
            with stores.store(kind) as (address, _):
                seconds, megabytes = measure(address, count)
            print(f"{kind}: {count:,} handoffs in {seconds:.1f} s and {megabytes:.0f} MB")
