"""Tells whether a function's tasks can go on, or only wait for each other.

asyncio has no public way to ask what a task is waiting for. Whatever is not recognised here counts
as busy, which costs only memory or time: the handler is not suspended, or its replay waits longer.
"""

import asyncio
import enum
import gc
import inspect
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

from handoff_mq.concurrency.spawning import first_package, starter_of

Task = asyncio.Task[Any]

_JOINS = (
    "TaskGroup.__aexit__",
    "as_completed.<locals>._wait_for_one",
    "_AsCompletedIterator._wait_for_one",
)
"""The functions of asyncio and anyio that wait for the caller's own tasks."""
FRAMEWORKS = {"pydantic_ai", "pydantic_graph", "langgraph"}
"""These start tasks of their own for one run of an agent."""
_WAITS_FOR_A_TASK = ("Event.wait", "Queue.get", "AsyncQueue.wait")
"""These count as waiting for a task in a framework's code, which uses them for nothing else."""
_MCP_CLIENTS = ("mcp", "fastmcp")
"""Their tasks only serve a connection, so whoever has a request on it counts as the busy one."""
_LOCKS = (*_WAITS_FOR_A_TASK, "Lock.acquire", "Semaphore.acquire", "Condition.wait", "Queue.put")


class Doing(enum.Enum):
    """What a task is doing, apart from waiting for a lock, a queue, an event or another task."""

    WAITING = enum.auto()
    SLEEPING = enum.auto()
    WORKING = enum.auto()


def doings(
    first: Collection[Task], waiting: Collection[Task | None], links: Mapping[Task, Task | None]
) -> set[Doing]:
    """Returns what these tasks are doing, and those that they await.

    `links` says whom a task awaits in ways that cannot be seen here.
    """
    found, unseen, seen = set[Doing](), list[Any](first), set[Any]()
    while unseen:
        if (one := unseen.pop()) is None or one in seen or one.done():
            continue
        seen.add(one)
        if one in waiting:
            found.add(Doing.WAITING)
        elif one in links:
            unseen.append(links[one])
        elif (inner := _awaited_by(one)) is not None:
            unseen += inner
        elif doing := _doing(one):
            found.add(doing)
    return found


def _awaited_by(one: Any) -> Collection[Any] | None:
    """Returns the tasks, or futures of tasks, that it awaits. None if it awaits something else."""
    if not isinstance(one, asyncio.Task):
        return _parts(one)
    if (future := getattr(one, "_fut_waiter", None)) is None:
        return None
    if isinstance(future, asyncio.Task) or _parts(future) is not None:
        return [future]
    for frame in _frames(one):
        if frame.f_code is asyncio.wait.__code__:
            return list(frame.f_locals["fs"])
        if frame.f_code.co_qualname == "TaskGroup.__aexit__":
            return list(getattr(frame.f_locals["self"], "_tasks", ()))
        if frame.f_code is asyncio.wait_for.__code__ and asyncio.isfuture(frame.f_locals["fut"]):
            return [frame.f_locals["fut"]]
    return None


def _doing(one: Any) -> Doing | None:
    if not isinstance(one, asyncio.Task):
        return Doing.WORKING
    if _is_joining(one, ()):
        return None
    frames = list(_frames(one))
    names = [frame.f_code.co_qualname for frame in frames] or [""]
    is_on_a_socket = any(name.startswith("SocketStream.") for name in names)
    if is_on_a_socket or _is_in_mcp(frames):  # anyio waits for these with an event
        return Doing.WORKING
    if names[-1] in _LOCKS:
        return None
    return Doing.SLEEPING if names[-1] == "sleep" else Doing.WORKING


def _is_in_mcp(frames: Collection[FrameType]) -> bool:
    return any(first_package([frame]) in _MCP_CLIENTS for frame in frames)


def first_busy(tasks: Collection[Task], waiting: Collection[Task | None]) -> Task | None:
    """Returns one of the tasks that can go on although those that are `waiting` do not."""
    others = (task for task in tasks if task not in waiting and not task.done())
    return next((task for task in others if not _is_joining(task, tasks)), None)


def _is_joining(task: Task, tasks: Collection[Task]) -> bool:
    """Whether it cannot go on before one of `tasks` does."""
    future: Any = getattr(task, "_fut_waiter", None)
    if not asyncio.isfuture(future) or future.done():
        return False
    if starter_of(task) in _MCP_CLIENTS:
        return True
    frames = list(_frames(task))
    if _is_in_mcp(frames):
        return False
    if _depends_on(future, tasks):
        return True
    for frame in frames:
        if frame.f_code.co_qualname in _JOINS:
            return True
        if frame.f_code is asyncio.wait.__code__:
            return all(_depends_on(one, tasks) for one in frame.f_locals["fs"])
    if frames and frames[-1].f_code.co_qualname in _WAITS_FOR_A_TASK:
        return (first_package(reversed(frames)) or starter_of(task)) in FRAMEWORKS
    # Before Python 3.12, `wait_for` runs what it is given in a task.
    is_in_wait_for = bool(frames) and frames[-1].f_code is asyncio.wait_for.__code__
    return is_in_wait_for and _depends_on(frames[-1].f_locals["fut"], tasks)


def place_of(task: Task) -> str:
    """Returns the file and line that the task's own function has reached."""
    frame = next(_frames(task), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else task.get_name()


def _depends_on(future: Any, tasks: Collection[Task]) -> bool:
    if future is None or future.done() or future in tasks:
        return True
    if isinstance(future, asyncio.Task):  # a shielded one has a shield's callback too
        return False
    return (parts := _parts(future)) is not None and all(_depends_on(one, tasks) for one in parts)


def _parts(future: Any) -> Collection[Any] | None:
    """Returns the futures that a `shield` or a `gather` stands for."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "").startswith("shield.<locals>."):
            return [inspect.getclosurevars(callback).nonlocals.get("inner")]
    return getattr(future, "_children", None)


def _frames(task: Task) -> Iterator[FrameType]:
    """Yields the frames of the coroutines that the task is in, the outermost first."""
    work: Any = task.get_coro()
    while work is not None:
        if frame := getattr(work, "cr_frame", None):
            yield frame
            work = work.cr_await
        elif frame := getattr(work, "ag_frame", None):
            yield frame
            work = work.ag_await
        else:  # what `async for` awaits has no attribute for its generator
            work = next(filter(inspect.isasyncgen, gc.get_referents(work)), None)
