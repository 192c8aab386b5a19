"""Keeps the tree of one function's tasks, and what each has learnt from the tasks before it.

The function itself is the *trunk*, and each task or thread pool's job is a *branch*. A branch has
*news*, which is the errors and timeouts that it has received, and has *heard* of some last record.
It inherits both from its parent when it starts, and from the tasks that it awaits when they end. It
gets nothing from its siblings.
"""

import asyncio
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import thread as pools
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple

from handoff_mq.concurrency import bridge
from handoff_mq.concurrency.clock import ticks

if TYPE_CHECKING:
    from handoff_mq.concurrency.timeouts import Timeout

Task = asyncio.Task[Any]

moments = itertools.count()
"""Numbers branches and timeouts as they are made, to tell which came first."""
_POOL_JOB = pools._WorkItem.run.__code__


class Heard(NamedTuple):
    """The last record that some code has received."""

    at: int = 0
    """When it was written, by the store's clock."""
    name: str = ""


class BranchFailure(NamedTuple):
    """News that one task of a `gather` or the like has raised."""

    callback: object
    """The `gather`'s own callback, by which its other tasks are found."""


class Branch:
    """One task of a function, or one job that it has given to a thread pool."""

    __slots__ = (
        *("children", "heard", "heard_at", "is_cleaning_up", "is_stranger", "news", "parent"),
        *("_trunk", "task", "unclaimed", "was_left", "born"),
    )

    def __init__(self, parent: "Branch | None", task: Task | None = None) -> None:
        self.parent, self.task = parent, task
        self.born = next(moments)
        self._trunk = parent.trunk if parent else None
        self.news: frozenset[Any] = parent.news if parent else frozenset()
        """What it has heard of, and has not acted on yet."""
        self.heard: Heard = parent.heard if parent else Heard()
        self.heard_at: float = parent.heard_at if parent else ticks()
        self.is_cleaning_up: bool = parent is not None and parent.is_cleaning_up
        """It was started in an `except` or `finally` block that a cancellation has reached."""
        self.is_stranger = False
        """We did not see it start, so we cannot tell who awaits it."""
        self.was_left = False
        """The code that started it has gone on without it."""
        self.children: set[Branch] | None = None
        self.unclaimed: list[Branch] | None = None
        """Children that nobody was seen to await: strangers, and tasks that have raised."""

    @property
    def trunk(self) -> "Trunk":
        return self._trunk or self  # type: ignore[return-value]

    def lineage(self) -> Iterator["Branch"]:
        """Yields the branch itself, its parent, and so on."""
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent

    def fork(self) -> "Branch":
        """Makes the branch of a task that this one is starting."""
        self._claim(strangers=False)
        child = Branch(self)
        child.is_cleaning_up |= is_handling_a_cancel()
        if self.children is None:
            self.children = set()
        self.children.add(child)
        self.trunk.branches.add(child)
        return child

    def adopt(self, task: Task | None) -> "Branch":
        """Makes the branch of a task or job that we did not see start."""
        stranger = Branch(self, task)
        stranger.is_stranger = True
        return stranger

    def hear(self, heard: Heard) -> None:
        self.heard, self.heard_at = max(self.heard, heard), ticks()

    def tell(self, item: object) -> None:
        if self.is_stranger and self.parent and not self.news - self.parent.news:
            self.parent._keep(self)
        self.news |= {item}

    def take_news(self) -> list[Any]:
        """Returns and clears the branch's news, since its code is going on.

        It thereby leaves behind the tasks that it has cancelled, and those that it had gathered
        with one that raised.
        """
        self._claim(strangers=True)
        news, self.news = self.news, frozenset()
        joins = [item.callback for item in news if isinstance(item, BranchFailure)]
        for branch in list(self.trunk.branches if joins else self.children or ()):
            if task := branch.task:
                is_cancelled = branch.parent is self and task.cancelling()
                if is_cancelled or (joins and any(fn in joins for fn, _ in _awaiters(task))):
                    branch.was_left = True
        return [item for item in news if not isinstance(item, BranchFailure)]

    def end(self, error: BaseException | None) -> None:
        """Passes the news on to whoever awaits the task. Call it before the task is done."""
        assert self.parent is not None
        self.trunk.branches.discard(self)
        if self.parent.children:
            self.parent.children.discard(self)
        has_raised = error is not None and not isinstance(error, asyncio.CancelledError)
        awaiters = list(_awaiters(self.task)) if self.task else []
        for callback, awaiter in awaiters:
            if awaiter.trunk is self.trunk:
                awaiter._inherit(self)
                awaiter.news |= {BranchFailure(callback)} if has_raised and self.news else set()
        if has_raised and not awaiters:
            self.parent._keep(self)
            return
        self.task = None  # the task's context refers to this branch, which would be a cycle
        if not awaiters:
            self.parent._inherit(self)

    def _keep(self, child: "Branch") -> None:
        self.unclaimed = [*(self.unclaimed or ()), child]

    def _claim(self, *, strangers: bool) -> None:
        """Takes the news of the children whose errors this code has fetched after their end."""
        waiting, self.unclaimed = self.unclaimed, None
        for child in waiting or ():
            if strangers if child.is_stranger else not getattr(child.task, "_log_traceback", 0):
                self._inherit(child)
            else:
                self._keep(child)

    def _inherit(self, other: "Branch") -> None:
        other._claim(strangers=True)
        for item in other.news:
            self.tell(item)
        self.heard, self.heard_at = max(self.heard, other.heard), max(self.heard_at, other.heard_at)


class Trunk(Branch):
    """The function itself: a handler, a publisher or a step's function."""

    __slots__ = ("_jobs", "branches", "caller", "has_ended", "on_timeout", "timeouts")

    def __init__(self, task: Task | None) -> None:
        super().__init__(None, task)
        self.caller = current_branch.get()
        self.has_ended = False
        self.branches: set[Branch] = set()
        """The tasks that it has started, directly or not, and that have not ended."""
        self.timeouts: list[Timeout] = []
        self.on_timeout: Callable[[Timeout], None] | None = None
        """Takes over a timeout that has run out. With none, it fires at once."""
        self._jobs: dict[int, tuple[object, Branch]] | None = None

    @property
    def has_timeouts(self) -> bool:
        return any(timeout.is_pending for timeout in self.timeouts)

    def here(self) -> Branch:
        """Returns the branch of this function that the calling code is in."""
        loop = bridge.running_loop()
        task = asyncio.current_task(loop) if loop and loop is not bridge.started_loop() else None
        branch = innermost = current_branch.get()
        while branch and branch.trunk is not self:
            branch = branch.trunk.caller
        if branch is None:
            return self if task and task is self.task else self._job(task)
        if task is None or task is branch.task or branch is not innermost:
            return branch
        current_branch.set(stranger := branch.adopt(task))
        return stranger

    def _job(self, task: Task | None) -> Branch:
        """Returns the branch of a thread pool's job, or of a task that has none of our context.

        A pool gives its threads no context, and runs unrelated jobs on each. So a job is known by
        the frame in which the pool runs it.
        """
        frame: Any = None if task else sys._getframe()
        while frame and frame.f_back and frame.f_code is not _POOL_JOB:
            frame = frame.f_back
        job = task or frame
        if self._jobs is None:
            self._jobs = {}
        if id(job) not in self._jobs:
            self._jobs[id(job)] = job, self.adopt(task)
        return self._jobs[id(job)][1]

    def tasks_on(self, loop: asyncio.AbstractEventLoop) -> set[Task]:
        """Returns the function's tasks on a loop, even eager ones that no task factory has seen."""
        known = [
            None if self.has_ended else self.task,
            *(branch.task for branch in list(self.branches)),
        ]
        found = {task for task in known if task and task.get_loop() is loop}
        if sys.version_info >= (3, 12):  # before it, a task does not tell its context
            for task in asyncio.all_tasks(loop):
                branch = task.get_context().get(current_branch)
                if branch and branch.trunk is self and (task is not branch.task or branch.parent):
                    found.add(task)
        return found


current_branch: ContextVar[Branch | None] = ContextVar("handoff_mq_branch", default=None)


def aside() -> Context:
    """Returns the context for a task of our own, which is no branch of the application's."""
    context = copy_context()
    context.run(current_branch.set, None)
    return context


def is_handling_a_cancel() -> bool:
    """Whether the calling code is in an `except` or `finally` block that a cancellation reached."""
    error, seen = sys.exception(), set()
    while error is not None and id(error) not in seen:
        if isinstance(error, asyncio.CancelledError | GeneratorExit):  # as `aclosing` passes it on
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def _awaiters(task: Task) -> Iterator[tuple[object, Branch]]:
    """Yields the branches that await a task, each with its callback.

    An application's own callback, such as one that keeps a set of tasks, does not count as
    awaiting.
    """
    for callback, context in list(getattr(task, "_callbacks", None) or ()):
        module = getattr(getattr(callback, "func", callback), "__module__", None) or ""
        is_a_wake_up = isinstance(getattr(callback, "__self__", None), asyncio.Task)
        is_a_join = is_a_wake_up or module.partition(".")[0] in ("asyncio", "anyio")
        if is_a_join and (branch := context.get(current_branch)):
            yield callback, branch
