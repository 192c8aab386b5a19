"""An application in a file of its own, run by real processes that a test can kill."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
from tempfile import TemporaryFile

from tests.support.waiting import until

_PRELUDE = """
import asyncio, json, os, pathlib, signal, sys, time
from handoff_mq import *

def note(entry, book="notes"):
    with open(f"{book}.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\\n")

def wait_for_file(name):
    give_up = time.monotonic() + 100
    while not os.path.exists(name) and time.monotonic() < give_up:
        time.sleep(0.01)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def first_time(name="first"):
    try:
        pathlib.Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

mq = HandoffMQ()
"""


class App:
    def __init__(self, folder, launch=subprocess.Popen, **settings):
        self.folder, self._launch = folder, launch
        self.environment = dict(os.environ)
        self.configure(lease="1s", **settings)
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
            print(f"--- {process.args[1:]}\n{self.output(process)}")

    def configure(self, **settings):
        self.environment |= {f"HANDOFF_MQ_{name.upper()}": str(v) for name, v in settings.items()}

    def write(self, source, name="app"):
        (self.folder / f"{name}.py").write_text(_PRELUDE + textwrap.dedent(source))

    def python(self, *arguments, **environment):
        with open(os.devnull, "rb") as nothing, self._log().open("wb") as output:
            return self._spawn(arguments, environment, nothing, output, output)

    def _log(self):
        return self.folder / f"process-{len(self._processes)}.log"

    def _spawn(self, arguments, environment, stdin, stdout, stderr):
        process = self._launch(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment | environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
        )
        process.log = self._log()
        self._processes.append(process)
        return process

    def start(self, *arguments, **environment):
        return self.python("-m", "handoff_mq", *arguments, **environment)

    async def worker(self, *arguments, name="app", **environment):
        process = self.start("worker", f"{name}:mq", *arguments, **environment)
        await until(lambda: "worker ready" in self.output(process) or process.poll() is not None)
        return process

    async def command(self, *arguments, stdin=b""):
        with TemporaryFile() as given, TemporaryFile() as printed, self._log().open("wb") as log:
            given.write(stdin)
            given.seek(0)
            process = self._spawn(["-m", "handoff_mq", *arguments], {}, given, printed, log)
            code = await self.exit_code(process)
            printed.seek(0)
            stdout = printed.read().decode()
        return subprocess.CompletedProcess(process.args, code, stdout, self.output(process))

    async def json(self, *arguments):
        done = await self.command(*arguments, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    async def exit_code(self, process):
        await until(lambda: process.poll() is not None)
        return process.returncode

    async def freeze(self, process, store_is_free):
        """On SQLite a frozen writer would block everyone, so try until it is caught outside one."""
        while True:
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if await store_is_free():
                return
            process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.03)

    def output(self, process):
        return process.log.read_text(errors="replace")

    def touch(self, name):
        (self.folder / name).touch()

    def notes(self, book="notes"):
        path = self.folder / f"{book}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]
