"""Sees the timeouts that a function sets, so that they can be recorded, put off or fired early.

asyncio has no way to ask for a task's timeouts, so we stand in front of the loop's `call_at` and
`call_later`. Any other timer, such as a sleep or a client's keep-alive, passes through untouched.
"""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import Branch, Trunk, current_branch, moments

_SETTERS = (
    *("asyncio.timeouts", "asyncio.tasks", "anyio._backends._asyncio", "async_timeout"),
    "pydantic_ai._cancel",
)
"""The modules of `timeout`, `wait_for`, `wait`, `as_completed`, `fail_after` and their like."""
_END_OF_A_SLEEP = vars(asyncio.futures)["_set_result_unless_cancelled"]


class Timeout:
    """One timer that would cancel or wake a branch."""

    handle: asyncio.TimerHandle

    def __init__(self, branch: Branch, callback: Callable[..., object], args: Any) -> None:
        self.branch = branch
        self.loop = asyncio.get_running_loop()
        self.is_due = False
        self.born, self.set_at = next(moments), self.loop.time()
        self.heard, self.lead_ms = branch.heard, ticks() - branch.heard_at
        """The last record that its branch had received, and how long before."""
        self.deadline: int | None = None
        """By the store's clock, once it is recorded with a wait."""
        self.anchor: tuple[str, int] | None = None
        """That wait's name, and this timeout's number among those around it."""
        self.calls: dict[str, int] = {}
        """The calls that have been made inside its block, each with its number around that call."""
        self._callback, self._args = callback, args
        self._has_fired = False
        branch.trunk.timeouts = [*pending(branch.trunk), self]

    @property
    def is_pending(self) -> bool:
        return not (self._has_fired or self.handle.cancelled())

    def encloses(self, branch: Branch) -> bool:
        """Whether a branch is this timeout's own, or comes of a task started in its block."""
        started = next((one for one in branch.lineage() if one.parent is self.branch), None)
        return branch is self.branch or (started is not None and started.born > self.born)

    def run_out(self) -> None:
        if self.is_pending and not self.is_due:
            self.is_due = True
            (self.branch.trunk.on_timeout or Timeout.fire)(self)

    def run_out_in(self, seconds: float) -> None:
        """Sets a timer that holds nothing alive, as the handler may be suspended long before."""
        alive = weakref.WeakMethod(self.run_out)
        self.loop.call_later(seconds, lambda: (run := alive()) and run(), context=Context())

    def fire(self) -> None:
        """Does what the timer would have done. Call it on the timeout's loop."""
        if self.is_pending:
            self._has_fired = True
            if hasattr(scope := getattr(self._callback, "__self__", None), "cancel_called"):
                scope.deadline = self.loop.time()  # type: ignore[union-attr]
                return  # anyio's callback would look at the clock, and set its timer again
            self._callback(*self._args)


def pending(trunk: Trunk) -> list[Timeout]:
    return [timeout for timeout in trunk.timeouts if timeout.is_pending]


def around(branch: Branch) -> list[Timeout]:
    """Returns the timeouts of a branch and of those that it descends from, the oldest first."""
    lineage = set(branch.lineage()) if branch.trunk.timeouts else ()
    return [timeout for timeout in pending(branch.trunk) if timeout.branch in lineage]


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Starts to see a loop's timeouts. Call it once for each loop."""
    for name in ("call_at", "call_later"):
        setattr(loop, name, _watching(getattr(loop, name)))
    for handle in getattr(loop, "_scheduled", ()):  # a function may have set one before it met us
        branch = None if handle.cancelled() else handle._context.get(current_branch)
        if branch and _is_timeout(handle._callback):
            timeout = Timeout(branch, handle._callback, handle._args)
            timeout.handle, handle._callback, handle._args = handle, timeout.run_out, ()


def _watching(schedule: Callable[..., asyncio.TimerHandle]) -> Callable[..., asyncio.TimerHandle]:
    def watched(
        when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        branch = current_branch.get()
        if branch and branch.parent and callback is _END_OF_A_SLEEP and _only_sleeps(branch):
            branch = branch.parent
        elif branch is None or not _is_timeout(callback):
            return schedule(when, callback, *args, context=context)
        timeout = Timeout(branch, callback, args)
        timeout.handle = schedule(when, timeout.run_out, context=context)
        return timeout.handle

    return watched


def _only_sleeps(branch: Branch) -> bool:
    """Whether the task is a bare `asyncio.sleep`, which serves as a timeout in a race."""
    work = branch.task and branch.task.get_coro()
    return getattr(work, "cr_code", None) is asyncio.sleep.__code__


def _is_timeout(callback: object) -> bool:
    if isinstance(getattr(callback, "__self__", None), asyncio.Task):  # `task.cancel`
        return True
    return getattr(callback, "__module__", None) in _SETTERS
