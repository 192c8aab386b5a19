"""Real processes that skip their imports: each is forked from one that has done them.

Importing the library and its drivers costs more than most tests do. A fork has its own id, files
and connections, takes signals, and exits as any program does. It cannot show a fault in the
imports themselves, so tests that are about those are marked `new_interpreters`.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, pid):
        self.args, self.pid, self.returncode = args, pid, None

    def poll(self):
        return self._reap(os.WNOHANG)

    def wait(self):
        return self._reap(0)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _reap(self, options):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


@contextmanager
def launcher():
    """Gives a stand-in for `subprocess.Popen`, for Python programs with files as streams."""
    if sys.platform != "linux":  # only Linux can make another process's fork our child
        yield subprocess.Popen
        return
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def launch(args, *, cwd, env, stdin, stdout, stderr):
        request = json.dumps([args[1:], str(cwd), env]).encode()
        with _adopting_orphans():
            socket.send_fds(ours, [request], [file.fileno() for file in (stdin, stdout, stderr)])
            return Fork(args, int(ours.recv(20)))

    command = [sys.executable, "-P", Path(__file__).with_name("parent.py")]
    with theirs:
        parent = subprocess.Popen(command, stdin=theirs)
    with parent, ours:
        yield launch


@contextmanager
def _adopting_orphans():
    def adopt(wanted):
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(wanted)):
            raise OSError(ctypes.get_errno(), "cannot adopt orphans")

    adopt(True)
    try:
        yield
    finally:
        adopt(False)
