"""Follows a node into the jobs that it gives to a thread pool.

A plain pool passes on no context variables, so a job gets ours. And a `def` tool is a job, which
goes on when its node stops waiting for it, so the job is told of that.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any

from langchain_core.tracers.context import register_configure_hook

from handoff_mq.concurrency import bridge

if TYPE_CHECKING:
    from handoff_mq.integrations.langgraph.nodes import Node
    from handoff_mq.integrations.langgraph.notes import Call

_here = threading.local()
_limiter: ContextVar[Any] = ContextVar("handoff_mq_graph_limiter", default=None)
register_configure_hook(_limiter, inheritable=True)


class Job:
    """A job that async code awaits."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self.calls: list[Call] = []
        """Those that it is making."""

    def follow(self, future: Future[Any]) -> None:
        def cancel(cancel_it: Callable[[], bool] = future.cancel) -> bool:
            for call in self.calls.copy():
                call.leave(next(call.node.clock))
            self.abandoned.set()
            return cancel_it()

        future.cancel = cancel  # type: ignore[method-assign]


def current_job() -> Job | None:
    return getattr(_here, "job", None)


def is_abandoned() -> bool:
    return bool((job := current_job()) and job.abandoned.is_set())


@contextmanager
def in_its_job(call: "Call") -> Iterator[None]:
    calls = job.calls if (job := current_job()) else []
    calls.append(call)
    try:
        yield
    finally:
        calls.remove(call)


def submit_from_a_node(
    node: "Node", submit: Callable[[Callable[[], Any]], Future[Any]], function: Callable[[], Any]
) -> Future[Any]:
    """LangChain's variables stay behind, or a graph in the job would become a subgraph."""
    job, context = Job() if bridge.running_loop() else None, Context()
    for variable, value in copy_context().items():
        if variable.name.startswith("handoff_mq_"):
            context.run(variable.set, value)
    context.run(_limiter.set, node.nodes.models)

    def run() -> Any:
        _here.job = job
        try:
            return context.run(function)
        finally:
            _here.job = None

    future = submit(run)
    if job:
        job.follow(future)
    return future
