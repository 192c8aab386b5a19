"""Follows a node into the work that it submits to a thread pool.

A plain pool passes on no context variables, so we pass on ours. And a `def` tool runs in a pool,
where it goes on after its node has stopped waiting, so we tell it when that happens.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

from langchain_core.tracers.context import register_configure_hook

from handoff_mq.concurrency import bridge

_here = threading.local()
_limiter: ContextVar[Any] = ContextVar("handoff_mq_graph_limiter", default=None)
register_configure_hook(_limiter, inheritable=True)


class WorkItem:
    """A function that runs in a thread pool while async code awaits it."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self.listeners: list[Callable[[], None]] = []

    def follow(self, future: Future[Any]) -> None:
        def cancel(cancel_it: Callable[[], bool] = future.cancel) -> bool:
            for listener in self.listeners.copy():
                listener()
            self.abandoned.set()
            return cancel_it()

        future.cancel = cancel  # type: ignore[method-assign]


def current_item() -> WorkItem | None:
    return getattr(_here, "item", None)


def is_abandoned() -> bool:
    return bool((item := current_item()) and item.abandoned.is_set())


@contextmanager
def if_abandoned(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` if the node stops waiting for this thread during the block."""
    listeners = item.listeners if (item := current_item()) else []
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def submit_from_a_node(
    limiter: object, submit: Callable[[Callable[[], Any]], Future[Any]], function: Callable[[], Any]
) -> Future[Any]:
    """Submits a function with our context variables, and with `limiter` on its model calls.

    LangChain's variables stay behind, or a graph that the function runs would become a subgraph.
    """
    item, context = WorkItem() if bridge.running_loop() else None, Context()
    for variable, value in copy_context().items():
        if variable.name.startswith("handoff_mq_"):
            context.run(variable.set, value)
    context.run(_limiter.set, limiter)

    def run() -> Any:
        _here.item = item
        try:
            return context.run(function)
        finally:
            _here.item = None

    future = submit(run)
    if item:
        item.follow(future)
    return future
