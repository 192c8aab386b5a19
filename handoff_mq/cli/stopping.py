"""Ends the process within a bounded time of SIGTERM or SIGINT, whatever the application does."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from handoff_mq.concurrency.threads import at_fork, call_soon
from handoff_mq.processes.supervisor import Supervisor

log = logging.getLogger("handoff_mq")

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Counted from the end of the grace period: when our thread hands back the work that is held, when
# it ends the process, and when `faulthandler` does so if our thread cannot run.
_HAND_BACK_AFTER_SECONDS = 1.5
_EXIT_AFTER_SECONDS = 4
ABORT_AFTER_SECONDS = 6
_STANDARD_ERROR = 2


class Stopper:
    """Hears the signals on a thread of its own, and ends a process that does not end by itself.

    The loop's own signal handlers would never run while it is blocked. It is for the commands
    only: a library must not end its application's process.
    """

    def __init__(self, supervisor: Supervisor, grace_seconds: float) -> None:
        self.signalled = asyncio.Event()
        """Set by each signal."""
        self.has_stopped = False
        """Whether the service has stopped by itself, and so holds no work."""
        self._supervisor = supervisor
        self._grace_seconds = grace_seconds
        self._loop = asyncio.get_running_loop()
        self._is_armed = False
        self._hurry = threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._loops_own = -1
        """The event loop's wakeup descriptor, to which other signals are passed on."""

    def install(self) -> None:
        """Take over the signals. They are never given back, as Python's exit can hang too."""
        self._loops_own = signal.set_wakeup_fd(self._writer.fileno())
        for number in _SIGNALS:
            signal.signal(number, self._on_main_thread)
            if hasattr(signal, "siginterrupt"):  # Windows has none
                signal.siginterrupt(number, False)
        at_fork(after_in_child=_leave_signals_to_the_child)
        threading.Thread(target=self._listen, name="handoff_mq-signals", daemon=True).start()

    def _on_main_thread(self, number: int, _frame: object) -> None:
        self._arm()
        # asyncio takes the wakeup descriptor back when the application adds a signal handler.
        if (found := signal.set_wakeup_fd(self._writer.fileno())) != self._writer.fileno():
            self._loops_own = found
            self._writer.send(bytes([number]))

    def _arm(self) -> None:
        """Start the last-resort timer. It needs no GIL, so it works when no thread can run."""
        if not self._is_armed:
            self._is_armed = True
            seconds = self._grace_seconds + ABORT_AFTER_SECONDS
            faulthandler.dump_traceback_later(seconds, file=_STANDARD_ERROR, exit=True)

    def _listen(self) -> None:
        is_first = True
        while heard := self._reader.recv(1):
            if heard[0] not in _SIGNALS:
                with suppress(OSError):  # there may be no loop to pass it on to
                    os.write(self._loops_own, heard)
                continue
            self._arm()
            call_soon(self._loop, self.signalled.set)
            if is_first:
                threading.Thread(target=self._enforce, name="handoff_mq-stop", daemon=True).start()
            else:
                self._hurry.set()
            is_first = False

    def _enforce(self) -> NoReturn:
        """Wait out the grace, hand back the work, and exit, unless the process ends first."""
        self._hurry.wait(self._grace_seconds)
        exit_at = time.monotonic() + _EXIT_AFTER_SECONDS
        time.sleep(_HAND_BACK_AFTER_SECONDS)
        is_clean = self.has_stopped or self._supervisor.abandon(exit_at - time.monotonic())
        watchdog = self._supervisor.worker.watchdog
        if self.has_stopped or not watchdog.is_blocked:
            time.sleep(max(exit_at - time.monotonic(), 0))
        left = "no work is held" if is_clean else "its work must wait for its leases to run out"
        log.error("ending the process by force; %s. It is stuck at:\n%s", left, watchdog.stack())
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # it may be closed, and we must end even so
                stream.flush()
        os._exit(0 if is_clean else 1)


def _leave_signals_to_the_child() -> None:
    """Reset the signals after a fork, or one sent to a handler's child would stop this worker."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
