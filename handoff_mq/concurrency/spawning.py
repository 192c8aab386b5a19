"""Follows an application's code into the tasks that it starts, through the loop's task factory.

Four things need this. A `SystemExit` in any task stops the whole event loop, unless it is caught
inside that task. A blocked loop must be traced to the handler whose task blocks it. A fallback
step must know which error it answers, and which steps were gathered with the one that raised it.
And a handler may be suspended only when all of its tasks are waiting.
"""

import asyncio
import sys
import traceback
from collections.abc import Coroutine, Generator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple


@dataclass(eq=False, slots=True)
class Scope:
    """Marks the tasks that are started on behalf of one `owner`, such as a handler's attempt."""

    owner: object
    contains_exit: bool
    """Whether `sys.exit` fails only its own task. In a publisher, it ends the program as usual."""
    tasks: int = 0
    """How many have been started."""
    branches: set[asyncio.Task[Any]] | None = None
    """Those after the first that have not ended, apart from the ones that were started aside."""

    def add_branch(self, task: asyncio.Task[Any]) -> None:
        if self.branches is None:
            self.branches = set()
        self.branches.add(task)
        task.add_done_callback(self.branches.discard)

    def branches_on(self, loop: asyncio.AbstractEventLoop) -> set[asyncio.Task[Any]]:
        """With those that no task factory has seen, such as the eager tasks of LangGraph."""
        found = {task for task in list(self.branches or ()) if task.get_loop() is loop}
        if sys.version_info >= (3, 12):  # before it, a task does not tell its context
            for task in asyncio.all_tasks(loop):
                context = task.get_context()
                is_a_branch = context.get(current_scope) is self and not context.get(is_aside)
                if is_a_branch and not isinstance(task.get_coro(), _Followed):
                    found.add(task)
        return found


_MOST_ANCESTORS = 50
"""Bounds `Origin.batches`, which would grow for ever in a task that starts its own successor."""

FRAMEWORKS = ("pydantic_ai", "pydantic_graph", "langgraph")
"""These start tasks of their own for one run of an agent."""
_PLUMBING = ("asyncio", "anyio", "contextlib", "uvloop")

current_scope: ContextVar[Scope | None] = ContextVar("handoff_mq_scope", default=None)
is_aside: ContextVar[bool] = ContextVar("handoff_mq_aside", default=False)
"""True in a step or a resource. A task that outlives one, such as a client's, is no branch."""


class TaskExited(RuntimeError):
    """A task that a handler started called `sys.exit`, or raised `KeyboardInterrupt`."""


def follow_tasks() -> None:
    """From now on, follow the tasks that the running loop starts within a scope."""
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(factory))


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


def is_in_a_branch() -> bool:
    """Whether the application, and not only a framework, has started a task on the way here."""
    _, followed = _current()
    return followed is not None and followed.is_in_a_branch


class Origin(NamedTuple):
    """Which task some code runs in, and how that task came to be started."""

    task: asyncio.Task[Any] | None
    handling: tuple[BaseException, ...]
    """The errors being handled by the code itself, and by the code that started its task."""
    batches: tuple[object, ...]
    """One token for its task and one for each ancestor. Tasks that were started together, with no
    `await` in between, share a token, as those of one `gather` do."""


def origin() -> Origin:
    task, followed = _current()
    handling, batches = (followed.handling, followed.batches) if followed else ((), ())
    return Origin(task, (error, *handling) if (error := sys.exception()) else handling, batches)


def _current() -> tuple[asyncio.Task[Any] | None, "_Followed | None"]:
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    work = task.get_coro() if task else None
    return task, work if isinstance(work, _Followed) else None


class _Factory:
    """Wraps the tasks of a scope, and leaves making them to the application's own factory."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        context = options.get("context")
        scope = current_scope.get() if context is None else context.get(current_scope)
        is_branch = False
        if scope is not None and asyncio.iscoroutine(work):
            work = _Followed(work, scope)
            scope.tasks += 1
            if work.batches:
                work.note_starter(sys._getframe(1))
            if scope.tasks > 1:
                is_branch = not (is_aside.get() if context is None else context.get(is_aside))
        if self._inner is None:
            task = asyncio.Task(work, loop=loop, **options)
        else:
            task = self._inner(loop, work, **options)
        if is_branch and scope:
            scope.add_branch(task)
        return task


class _Followed(Coroutine[Any, Any, Any]):
    """Stands in for a task's coroutine.

    An `async def` wrapper would not do: cancelled before its first turn, it would leave the real
    coroutine unawaited. And anyio and debuggers read the real one's `cr_*` attributes.
    """

    __slots__ = ("_batch", "_work", "batches", "handling", "is_in_a_branch", "scope", "starter")

    def __init__(self, work: Any, scope: Scope) -> None:
        self._work = work
        self.scope = scope
        self._batch: object = None
        """The token for the tasks that this one starts before its next `await`."""
        self.handling: tuple[BaseException, ...] = ()
        self.batches: tuple[object, ...] = ()
        self.starter, self.is_in_a_branch = "", False
        if scope.tasks or not scope.contains_exit:  # A handler's first task inherits nothing.
            self._inherit()

    def _inherit(self) -> None:
        here = origin()
        _, parent = _current()
        if parent:
            parent._batch = parent._batch or object()
        self.handling = here.handling
        self.batches = (*here.batches[-_MOST_ANCESTORS:], parent._batch if parent else self.scope)

    def note_starter(self, frame: FrameType) -> None:
        self.starter = first_package(caller for caller, _ in traceback.walk_stack(frame))
        self.is_in_a_branch = self.starter not in FRAMEWORKS or is_in_a_branch()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        self._batch = None
        try:
            return self._work.send(value)
        except (SystemExit, KeyboardInterrupt) as request:
            self._contain(request)
            raise

    def throw(self, *error: Any) -> Any:
        self._batch = None
        try:
            return self._work.throw(*error)
        except (SystemExit, KeyboardInterrupt) as request:
            self._contain(request)
            raise

    def close(self) -> None:
        self._work.close()

    def _contain(self, request: BaseException) -> None:
        """Turn a request to exit into an ordinary error of this task, if its scope says so."""
        if self.scope.contains_exit:
            what = "KeyboardInterrupt: a task raised it"
            if isinstance(request, SystemExit):
                what = f"SystemExit: a task called sys.exit({request.code!r})"
            raise TaskExited(what) from request
