"""One contender's turn: end to end, draining a backlog, and latency at 50 a second."""

import json
import os
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

from benchmarks import prose
from benchmarks.contenders import clock_file
from tests.support import servers
from tests.support.docs import ROOT

WARM_UP, PACED, GAP = 200, 150, 0.02
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"


def busy_seconds():
    """Of the whole machine, so servers and the kernel count too."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return own + sum(map(peak_megabytes, children))


@cache
def conversation(size):
    text = " ".join(prose.paragraphs(size))
    return prose.conversation(text[at : at + 225] for at in range(0, size * 7 // 8, 225))


@contextmanager
def empty_store(kind, url, name, folder):
    if kind == "postgres":
        servers.sql(url, f"CREATE DATABASE {name}")
        yield f"{url.rpartition('/')[0]}/{name}"
        servers.sql(url, f"DROP DATABASE {name} WITH (FORCE)")
    elif kind == "redis":
        yield url
        servers.redis(url, "FLUSHDB", "ASYNC")
    else:
        yield f"sqlite:///{folder}/store.db"


class Trial(ExitStack):
    def __init__(self, entry, urls, capacity=None):
        super().__init__()
        self.entry, self._next, self.name = entry, 0, f"b{uuid.uuid4().hex[:10]}"
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "times").write_bytes(bytes(16 * (capacity or 2 * entry.count + WARM_UP + PACED)))
        (folder / "state").write_text(json.dumps(conversation(entry.state_bytes)))
        self._times = clock_file(folder / "times")
        self.store = self.enter_context(
            empty_store(entry.store, urls.get(entry.store), self.name, folder)
        )
        self._environment = os.environ | {
            "BENCH_STORE": self.store,
            "BENCH_BROKER": "embedded" if entry.is_embedded else urls["broker"],
            "BENCH_NAME": self.name,
            "BENCH_VARIANT": entry.variant,
            "BENCH_TIMES": str(folder / "times"),
            "BENCH_STATE": str(folder / "state"),
        }

    def _spawn(self, role, **options):
        python = sys.executable if self.entry.module.endswith("ours") else PEERS_PYTHON
        command = [python, "-m", "benchmarks.contenders", self.entry.module, role]
        process = subprocess.Popen(command, cwd=ROOT, env=self._environment, text=True, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start(self, workers=1):
        assert self._spawn("setup").wait() == 0
        roles = self._spawn("daemons", stdout=subprocess.PIPE).communicate()[0].split()
        self.daemons = {role: self._spawn(role) for role in roles}
        self.daemons |= {n: self._spawn("worker") for n in range(1, workers)}
        self.producer = self._spawn("producer", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._arrivals(self._send(min(WARM_UP, self.entry.count)))

    def _send(self, count, gap=0):
        numbers, self._next = range(self._next, self._next + count), self._next + count
        print(json.dumps([numbers[0], count, gap]), file=self.producer.stdin, flush=True)
        assert self.producer.stdout.readline() == "sent\n"
        return numbers

    def _arrivals(self, numbers):
        give_up = time.monotonic() + 120
        for number in reversed(numbers):
            while not self._times[2 * number + 1]:
                assert time.monotonic() < give_up, f"{self.entry.label} lost a message"
                time.sleep(0.01)
        return [self._times[2 * number + 1] for number in numbers]

    def end_to_end(self):
        before = busy_seconds()
        numbers = self._send(count := self.entry.count)
        seconds = max(self._arrivals(numbers)) - self._times[2 * numbers[0]]
        return {"rate": count / seconds, "cpu": (busy_seconds() - before) / count * 1000}

    def _freeze(self):
        """Under SQLite's write lock, since a daemon that froze with it would stop the producer."""
        with ExitStack() as stack:
            if self.entry.store == "sqlite":
                path = self.store.removeprefix("sqlite:///")
                stack.enter_context(closing(sqlite3.connect(path))).execute("BEGIN IMMEDIATE")
            for daemon in self.daemons.values():
                daemon.send_signal(signal.SIGSTOP)
                os.waitpid(daemon.pid, os.WUNTRACED)

    def drain(self, count=None):
        """The daemons are frozen while the backlog builds, so their start-up is not timed."""
        time.sleep(0.5)
        self._freeze()
        numbers = self._send(count or self.entry.count)
        began = time.monotonic()
        for daemon in self.daemons.values():
            daemon.send_signal(signal.SIGCONT)
        return {"drain": len(numbers) / (max(self._arrivals(numbers)) - began)}

    def latency(self):
        time.sleep(0.3)
        numbers = self._send(PACED, GAP)
        arrivals = zip(numbers, self._arrivals(numbers), strict=True)
        cuts = statistics.quantiles([(at - self._times[2 * n]) * 1000 for n, at in arrivals], n=100)
        return {"p50": cuts[49], "p99": cuts[98]}

    def step_alone(self):
        """Milliseconds that a chain's step takes, with nothing else under way."""
        time.sleep(0.05)
        self._arrivals(self._send(1))
        return self._times[-1] * 1000

    def memory(self):
        return {"memory": max(peak_megabytes(daemon.pid) for daemon in self.daemons.values())}


def measure(entry, urls):
    with Trial(entry, urls) as trial:
        trial.start()
        paced = {} if entry.variant == "large" else trial.latency()
        return paced | trial.end_to_end() | trial.drain() | trial.memory()
