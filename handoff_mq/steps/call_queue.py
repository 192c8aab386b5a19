"""A queue in which the calls of one function wait to go on. They may be on any thread or loop."""

import asyncio
import bisect
import itertools
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.lineage import Branch, Trunk, is_handling_a_cancel
from handoff_mq.concurrency.tasks import wait_for
from handoff_mq.concurrency.threads import call_soon, is_own_thread

Tasks = Callable[[], Collection[asyncio.Task[Any]]]
"""Returns all the tasks of a function."""

_numbers = itertools.count()


class Origin(NamedTuple):
    """Where in its function a call is made."""

    branch: Branch
    task: asyncio.Task[Any] | None
    """None for a blocking call."""
    tasks: Tasks | None
    """None where the function's other branches cannot be seen, as in an application's thread."""
    lead_ms: int = 0
    """For how long its branch has been busy since it last received a record."""
    is_cleaning_up: bool = False

    @classmethod
    def here(cls, trunk: Trunk, *, is_blocking: bool = False) -> "Origin":
        """Returns where the calling code is. Call it in the thread that makes the call."""
        branch, loop = trunk.here(), bridge.running_loop()
        tasks: Tasks | None = None
        if loop is None or is_blocking:  # a blocking call holds up the tasks of its thread's loop
            tasks = tuple if is_own_thread() and loop is None else None
        elif trunk.task and loop is trunk.task.get_loop():
            tasks = lambda: trunk.tasks_on(loop)  # noqa: E731
        elif is_own_thread():  # a `def` may run a loop of its own
            tasks = lambda: asyncio.all_tasks(loop)  # noqa: E731
        task = None if is_blocking or loop is None else asyncio.current_task()
        is_cleaning_up = branch.is_cleaning_up or is_handling_a_cancel()
        return cls(branch, task, tasks, int(ticks() - branch.heard_at), is_cleaning_up)


class QueuedCall:
    """One call in a `CallQueue`."""

    def __init__(self, rank: float, origin: Origin) -> None:
        self.order = rank, next(_numbers)
        self.origin = origin
        self.is_waiting = False
        self.may_go_along = self.has_gone_along = False
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def __lt__(self, other: "QueuedCall") -> bool:
        return self.order < other.order

    def wake(self) -> None:
        if bridge.running_loop() is self._loop:
            self._woken.set()
        else:
            call_soon(self._loop, self._woken.set)

    async def rest(self, seconds: float | None = None) -> None:
        """Sleeps until the call has become the first, or for so many seconds."""
        await wait_for(self._woken, seconds)


class CallQueue:
    """Keeps calls in order: the lowest rank first, and of equal ranks the one that joined first."""

    def __init__(self) -> None:
        self.calls: list[QueuedCall] = []
        self._lock = threading.Lock()

    def join(self, rank: float, origin: Origin) -> QueuedCall:
        self.put_back(call := QueuedCall(rank, origin))
        return call

    def put_back(self, call: QueuedCall) -> None:
        with self._lock:
            bisect.insort(self.calls, call)

    def move(self, call: QueuedCall, rank: float) -> None:
        with self._lock:
            if self._remove(call):
                call.order = rank, call.order[1]
                bisect.insort(self.calls, call)
                self.calls[0].wake()

    def leave(self, call: QueuedCall) -> None:
        with self._lock:
            if self._remove(call) and self.calls:
                self.calls[0].wake()

    def let_first_go(self, most: int) -> None:
        """Takes the first calls out and wakes them in order, up to one that may not go along."""
        with self._lock:
            going = list(itertools.takewhile(lambda call: call.may_go_along, self.calls[:most]))
            del self.calls[: len(going)]
            for call in going:
                call.has_gone_along = True
            for call in going + self.calls[:1]:
                call.wake()

    def is_first(self, call: QueuedCall) -> bool:
        return self.calls[:1] == [call]

    def _remove(self, call: QueuedCall) -> bool:
        at = bisect.bisect_left(self.calls, call)
        if is_there := self.calls[at : at + 1] == [call]:
            del self.calls[at]
        return is_there
