"""Names every durable effect by wrapping the ports, and dies straight after a chosen one."""

import itertools
import os
import signal
from collections import defaultdict

from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.records.queues import Queue


class Effects:
    def __init__(self, log, fatal=None):
        self._log, self._seen = log, defaultdict(itertools.count)
        # What an object was made from counts in a call of its method, and the next process has no
        # fatal effect. So this is not kept under its parameter's name.
        self._dies_after = fatal

    def happened(self, name):
        number = next(self._seen[name]) + 1  # in one move, since steps in two threads may be here
        with open(self._log, "a") as file:
            file.write(name + "\n")
        if self._dies_after == (name, number):
            os.kill(os.getpid(), signal.SIGKILL)

    def has(self, name):
        """In this process, or in the one that died before it."""
        return name in self._log.read_text().splitlines()

    def after(self, owner, method, names):
        original = getattr(owner, method)

        async def wrapper(this, *arguments):
            value = await original(this, *arguments)
            for name in names(value, *arguments):
                self.happened(name)
            return value

        setattr(owner, method, wrapper)

    def watch(self, stores, transport, transit):
        for store in stores:
            self.after(store, "write", lambda _, changes: filter(None, map(_write, changes)))
            self.after(store, "claim", lambda rows, *_: {f"claim {_row(r)}" for r in rows})
        self.after(transport, "publish", lambda _, batch: {f"publish {m.to.group}" for m in batch})
        # What is received is acknowledged as soon as this returns.
        self.after(
            Supervisor, "_receive", lambda _, to, __: {f"stored {to.group}"} - {"stored presence"}
        )
        if transit:
            self.after(transit, "put", lambda _, c: {f"copy {p.name.split('.')[1]}" for p in c})
            self.after(transit, "delete", lambda *_: ["delete copies"])


def _row(row):
    queue = Queue.named(row.queue)
    if queue.kind in ("chore", "cell"):
        return f"{queue.kind} {queue.stage}"
    return f"{queue.channel} {queue.kind} {'cancelling' if queue.is_cancelling else queue.status}"


def _write(change):
    if not change.puts:
        if kinds := {name.partition(":")[0] for _, name in change.parts} & {"answer", "holder"}:
            return f"keep {min(kinds)}"
        if any(name.startswith("answer:") for _, name in change.drops):
            return "drop answer"
        return "erase pool" if change.erase else "unlist"
    first = change.puts[0].row
    if Queue.named(first.queue).is_transient:
        return None
    if change.erase and first.id == change.erase:
        return "erase chore" if first.kind in ("chore", "cell") else "erase handoff"
    parts = {name.partition(":")[0].rpartition("-")[2] for _, name in change.parts}
    return " + ".join(
        [_row(first), *sorted(parts & {"journal", "saved", "signal", "stop", "pin", "user"})]
    )
