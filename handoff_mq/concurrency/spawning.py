"""Follows an application's code into the tasks that it starts, through the loop's task factory.

Four things need this. A `SystemExit` in any task stops the whole event loop, unless it is caught
inside that task. A blocked loop must be traced to the handler whose task blocks it. Replays
and suspensions go by a handler's branches, which `lineage.py` keeps. And our own tasks must not
start before `create_task` returns, as an eager factory would have them do.
"""

import asyncio
import os
import sys
import traceback
from collections.abc import Coroutine, Generator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CoroutineType, FrameType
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
_OWN_CODE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_EAGER = getattr(getattr(asyncio, "eager_task_factory", None), "__code__", object())

current_scope: ContextVar[Scope | None] = ContextVar("handoff_mq_scope", default=None)


class TaskExited(RuntimeError):
    """A task that a handler started called `sys.exit`, or raised `KeyboardInterrupt`."""


def follow_tasks() -> None:
    """From now on, follow the tasks and the timeouts that the running loop has within a scope."""
    loop = asyncio.get_running_loop()
    _install(loop)
    if not hasattr(loop, _WATCHED):
        setattr(loop, _WATCHED, True)
        timeouts.watch(loop)


def start_own_tasks_lazily(loop: asyncio.AbstractEventLoop) -> None:
    """Keeps an eager task factory from starting our tasks. A loop with no factory is left alone."""
    if loop.get_task_factory():
        _install(loop)


def _install(loop: asyncio.AbstractEventLoop) -> None:
    factory: Any = loop.get_task_factory()
    is_eager = getattr(factory, "__code__", None) is _EAGER
    constructor = factory.__closure__[0].cell_contents if is_eager else factory
    if isinstance(getattr(constructor, "__self__", constructor), _Factory):
        return
    if sys.version_info >= (3, 12) and is_eager:
        # anyio knows an eager factory by its code, and calls its constructor to get a lazy task.
        ours = _Factory(lambda loop, work, **options: constructor(work, loop=loop, **options))
        loop.set_task_factory(asyncio.create_eager_task_factory(ours.construct))
    else:
        loop.set_task_factory(_Factory(factory))


def owner_of(task: asyncio.Task[Any] | None) -> object:
    """Returns the owner of the scope in which a task was started, or None. It is thread-safe."""
    followed = task and task.get_coro()
    return followed.scope.owner if isinstance(followed, _Followed) and followed.scope else None


def first_package(frames: Iterable[FrameType]) -> str:
    """Returns the package of the first frame that does not belong to asyncio or its like."""
    for frame in frames:
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) not in _PLUMBING:
            return package
    return ""


def starter_of(task: asyncio.Task[Any]) -> str:
    """Returns the package whose code started a task, if that is known."""
    followed = task.get_coro()
    return followed.starter if isinstance(followed, _Followed) else ""


class _Factory:
    """Wraps the tasks of a scope, and leaves making them to the application's own factory."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        context, branch = options.get("context"), None
        scope = current_scope.get() if context is None else context.get(current_scope)
        is_held = self._inner is not None and _is_own(work)
        if is_held and scope is None:
            work = _Followed(work, None)
        elif scope is not None and asyncio.iscoroutine(work):
            work = _Followed(work, scope)
            parent = current_branch.get() if context is None else context.get(current_branch)
            if parent is not None:
                work.starter = first_package(f for f, _ in traceback.walk_stack(sys._getframe(1)))
                branch = (parent.trunk.here() if context is None else parent).fork()
                work.branch, work.is_new = branch, True
        if self._inner is None:
            task = asyncio.Task(work, loop=loop, **options)
        elif is_held:
            work.is_held = True
            task = self._inner(loop, work, **options)
            work.is_held = False
        else:
            task = self._inner(loop, work, **options)
        if branch and not task.done():
            branch.task = task
        return task

    def construct(self, work: Any, *, loop: Any, **options: Any) -> Any:
        return self(loop, work, **options)


def _is_own(work: Any) -> bool:
    return isinstance(work, CoroutineType) and work.cr_code.co_filename.startswith(_OWN_CODE)


class _Followed(Coroutine[Any, Any, Any]):
    """Stands in for a task's coroutine.

    An `async def` wrapper would not do: cancelled before it has begun, it would leave the real
    coroutine unawaited. And anyio and debuggers read the real one's `cr_*` attributes.
    """

    __slots__ = ("_work", "branch", "is_held", "is_new", "scope", "starter")

    def __init__(self, work: Any, scope: Scope | None) -> None:
        self._work = work
        self.scope = scope
        self.branch: Branch | None = None
        self.is_held = False
        """Its task is being made. If it is started now, it only yields to the loop."""
        self.is_new = False
        """Its context still names the branch that started it."""
        self.starter = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def __await__(self) -> Generator[Any, None, Any]:
        if self.is_held:
            yield
        return (yield from self._work.__await__())

    def send(self, value: Any) -> Any:
        if self.is_held:
            return None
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
        """Ends the task's branch. If its scope says so, a request to exit becomes an error."""
        if self.branch:
            self.branch.end(None if isinstance(ending, StopIteration) else ending)
            self.branch = None
        if (
            self.scope
            and self.scope.contains_exit
            and isinstance(ending, SystemExit | KeyboardInterrupt)
        ):
            what = "KeyboardInterrupt: a task raised it"
            if isinstance(ending, SystemExit):
                what = f"SystemExit: a task called sys.exit({ending.code!r})"
            raise TaskExited(what) from ending
