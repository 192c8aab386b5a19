"""Refuses a node that reads a stream of events, or a graph's stream.

A finished call or node would send such a stream nothing when its reader starts again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.graph_nodes import current_node

Method = Callable[..., Any]

_EVENTS = "stream_events", "astream_events"
_invoked: ContextVar[object] = ContextVar("handoff_mq_graph_invoked", default=None)


def refuse_streams() -> None:
    for owner, names, wrapper in (
        (BaseChatModel, _EVENTS, partial(_refused, "stream or astream")),
        (Runnable, (*_EVENTS, "astream_log"), partial(_refused, "stream or astream")),
        (Pregel, (*_EVENTS, "stream", "astream"), partial(_refused, "invoke or ainvoke")),
        (Pregel, ["invoke"], _invoking),
        (Pregel, ["ainvoke"], _ainvoking),
    ):
        for name in names:
            setattr(owner, name, wraps(method := getattr(owner, name))(wrapper(method)))


def _refused(instead: str, method: Method) -> Method:
    def checked(self: Any, *args: Any, **options: Any) -> Any:
        node = None if _invoked.get() is self else current_node()
        if node and node.nodes.run.attempt.steps.current() is node.step:
            raise ConfigError(
                f"a node cannot record {type(self).__name__}.{method.__name__}; use {instead}, or "
                "read it in a step"
            )
        return method(self, *args, **options)

    return checked


def _invoking(method: Method) -> Method:
    """A graph's `invoke` reads that graph's stream, and keeps only the end."""

    def invoke(self: Any, *args: Any, **options: Any) -> Any:
        outer = _invoked.set(self)
        try:
            return method(self, *args, **options)
        finally:
            _invoked.reset(outer)

    return invoke


def _ainvoking(method: Method) -> Method:
    async def ainvoke(self: Any, *args: Any, **options: Any) -> Any:
        outer = _invoked.set(self)
        try:
            return await method(self, *args, **options)
        finally:
            _invoked.reset(outer)

    return ainvoke
