"""Follows an application's code into the tasks that it starts, through the loop's task factory.

Three things need this. A `SystemExit` in any task stops the whole event loop, unless it is caught
inside that task. A blocked loop must be traced to the handler whose task blocks it. And replays
and suspensions go by a handler's branches, which `lineage.py` keeps.
"""

import asyncio
import sys
import traceback
from collections.abc import Coroutine, Generator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from handoff_mq.concurrency import timeouts
from handoff_mq.concurrency.lineage import Branch, current_branch


@dataclass(eq=False, slots=True)
class Scope:
    """Marks the tasks that are started on behalf of one `owner`, such as a handler's attempt."""

    owner: object
    contains_exit: bool
    """Whether `sys.exit` fails only its own task. In a publisher, it ends the program as usual."""


_PLUMBING = ("asyncio", "anyio", "contextlib", "uvloop")
_WATCHED = "_handoff_mq_watches_timeouts"

current_scope: ContextVar[Scope | None] = ContextVar("handoff_mq_scope", default=None)


class TaskExited(RuntimeError):
    """A task that a handler started called `sys.exit`, or raised `KeyboardInterrupt`."""


def follow_tasks() -> None:
    """From now on, follow the tasks and the timeouts that the running loop has within a scope."""
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(factory))
        if not hasattr(loop, _WATCHED):
            setattr(loop, _WATCHED, True)
            timeouts.watch(loop)


def owner_of(task: asyncio.Task[Any] | None) -> object:
    """The owner of the scope in which a task was started, or None. Safe from any thread."""
    followed = task and task.get_coro()
    return followed.scope.owner if isinstance(followed, _Followed) else None


def first_package(frames: Iterable[FrameType]) -> str:
    """That of the first frame which does not belong to asyncio or its like."""
    for frame in frames:
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) not in _PLUMBING:
            return package
    return ""


def starter_of(task: asyncio.Task[Any]) -> str:
    """The package whose code started a task, if that is known."""
    followed = task.get_coro()
    return followed.starter if isinstance(followed, _Followed) else ""


class _Factory:
    """Wraps the tasks of a scope, and leaves making them to the application's own factory."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        context, branch = options.get("context"), None
        scope = current_scope.get() if context is None else context.get(current_scope)
        if scope is not None and asyncio.iscoroutine(work):
            work = _Followed(work, scope)
            parent = current_branch.get() if context is None else context.get(current_branch)
            if parent is not None:
                work.starter = first_package(f for f, _ in traceback.walk_stack(sys._getframe(1)))
                branch = (parent.trunk.here() if context is None else parent).fork()
                work.branch, work.is_new = branch, True
        if self._inner is None:
            task = asyncio.Task(work, loop=loop, **options)
        else:
            task = self._inner(loop, work, **options)
        if branch:
            branch.task = task
        return task


class _Followed(Coroutine[Any, Any, Any]):
    """Stands in for a task's coroutine.

    An `async def` wrapper would not do: cancelled before its first turn, it would leave the real
    coroutine unawaited. And anyio and debuggers read the real one's `cr_*` attributes.
    """

    __slots__ = ("_work", "branch", "is_new", "scope", "starter")

    def __init__(self, work: Any, scope: Scope) -> None:
        self._work = work
        self.scope = scope
        self.branch: Branch | None = None
        self.is_new = False
        """Its context still names the branch that started it."""
        self.starter = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        if self.is_new:
            self.is_new = False
            current_branch.set(self.branch)
            if self.branch:  # an eager task runs before the factory has it
                self.branch.task = asyncio.current_task()
        try:
            return self._work.send(value)
        except BaseException as ending:
            self._end(ending)
            raise

    def throw(self, *error: Any) -> Any:
        try:
            return self._work.throw(*error)
        except BaseException as ending:
            self._end(ending)
            raise

    def close(self) -> None:
        self._work.close()

    def _end(self, ending: BaseException) -> None:
        """Also turns a request to exit into an error of this task, if its scope says so."""
        if self.branch:
            self.branch.end(None if isinstance(ending, StopIteration) else ending)
            self.branch = None
        if self.scope.contains_exit and isinstance(ending, SystemExit | KeyboardInterrupt):
            what = "KeyboardInterrupt: a task raised it"
            if isinstance(ending, SystemExit):
                what = f"SystemExit: a task called sys.exit({ending.code!r})"
            raise TaskExited(what) from ending
