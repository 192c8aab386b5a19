"""A server process of our own, which a test may stop, kill and start again."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from integration.servers.programs import IS_ROOT

_START_SECONDS = 90
_reservations = []


def free_port():
    """Below the range that clients draw from, so that it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        # Holding its UDP twin keeps parallel test processes from choosing it too.
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.create_server(("127.0.0.1", port)):
                _reservations.append(reservation)
                return port
        except OSError:
            reservation.close()


class Server:
    refuses_root = False
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"handoff-{type(self).__name__.lower()}-"))
        self.environment = dict(os.environ)
        self.user = "nobody" if IS_ROOT and self.refuses_root else None
        self.process = None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Write what the first start needs."""

    def spawn(self, *command):
        with (self.folder / "output.log").open("ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=self.environment,
                user=self.user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def run(self, *command):
        if self.spawn(*command).wait(timeout=_START_SECONDS):
            raise RuntimeError(f"{command} failed:\n{self.output()}")

    def output(self):
        return (self.folder / "output.log").read_text(errors="replace")[-3000:]

    def start(self):
        """Does nothing if it is running."""
        if self.process:
            return
        self.process = self.spawn(*self.command())
        give_up = time.monotonic() + _START_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.output()}")
            time.sleep(0.05)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self._end(self.stop_signal)

    def kill(self):
        self._end(signal.SIGKILL)

    def pid(self):
        return self.process.pid

    def _end(self, how):
        if self.process and self.process.poll() is None:
            os.kill(self.pid(), how)
            try:
                self.process.wait(timeout=30)
            except subprocess.TimeoutExpired:
                os.kill(self.pid(), signal.SIGKILL)
                self.process.wait()
        self.process = None
