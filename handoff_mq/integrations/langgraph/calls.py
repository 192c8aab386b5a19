"""Wraps LangChain's models, tools and retrievers, so that the calls of a node are recorded.

A node can reach any model or tool, and a callback cannot answer a call. So we wrap the methods of
the base classes that all calls pass through. Outside a run the wrappers only pass a call on.
"""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple, NoReturn

from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.outputs import ChatGeneration, Generation, LLMResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.integrations.langgraph.callbacks import current_node
from handoff_mq.integrations.langgraph.executors import (
    current_item,
    if_abandoned,
    submit_from_a_node,
)
from handoff_mq.integrations.langgraph.nodes import Node, NodeCall, is_pause
from handoff_mq.integrations.langgraph.requests import without_clock
from handoff_mq.integrations.runs import setting
from handoff_mq.store.leases import outliving

Method = Callable[..., Any]

_EVENTS = "stream_events", "astream_events"
_invoked: ContextVar[object] = ContextVar("handoff_mq_graph_invoked", default=None)
_FOR_TRACING = ("callbacks", "tags", "metadata", "run_name", "run_id", "config")
_END = object()


class _Kind(NamedTuple):
    """How one method's calls are recognised and stored."""

    call: Callable[..., NodeCall]
    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value


def _tool_call(node: Node, tool: Any, tool_input: Any, *_: Any, **options: Any) -> NodeCall:
    call_id, is_dict = options.get("tool_call_id"), isinstance(tool_input, dict)
    arguments = tool._filter_injected_args(tool_input) if is_dict else tool_input
    kind, label = (tool.name, call_id), f"the tool {tool.name}"
    call = NodeCall(node, *kind, arguments, label=label, kind=kind, has_id=bool(call_id))
    call.config, call.is_tool = {"callbacks": options.get("callbacks")}, True
    call.watch(arguments if is_dict else {})
    return call


def _request(node: Node, callee: Any, request: Any, options: dict[str, Any]) -> NodeCall:
    settings = {k: v for k, v in options.items() if k not in _FOR_TRACING}
    identity = dict(getattr(callee, "_identifying_params", {}))
    label, parts = type(callee).__name__, (type(callee), identity, request, settings)
    if isinstance(callee, BaseRetriever):
        call = NodeCall(node, *parts, label=label, kind=label)
    else:
        shape = (*parts[:2], without_clock(request, node.nodes.timeless), settings)
        call = NodeCall(node, *parts, label=label, kind=("model", "chunks" in options), shape=shape)
    call.config = options.get("config") or {"callbacks": options.get("callbacks")}
    return call


def _model_call(node: Node, model: Any, messages: Any, *_: Any, **options: Any) -> NodeCall:
    node.nodes.models.require_room(len(messages))
    prompts = [[(m.type, m.content, vars(m).get("tool_calls", 0)) for m in one] for one in messages]
    return _request(node, model, prompts, options)


def _completion_call(node: Node, model: Any, prompts: Any, *_: Any, **options: Any) -> NodeCall:
    return _request(node, model, prompts, options | {"callbacks": None})


def _search_call(node: Node, retriever: Any, input: Any, *_: Any, **options: Any) -> NodeCall:
    return _request(node, retriever, input, options)


def _stream_call(
    node: Node, model: Any, input: Any, config: Any = None, **options: Any
) -> NodeCall:
    messages = [model._convert_input(input).to_messages()]
    call = _model_call(node, model, messages, **options, config=config, chunks=1)
    call.chunks = []
    return call


def _dump_reply(reply: Any) -> Any:
    choices = [
        [
            (one.message if hasattr(one, "message") else one.text, one.generation_info)
            for one in each
        ]
        for each in reply.generations
    ]
    return choices, reply.llm_output


def _load_reply(stored: Any) -> LLMResult:
    def choice(said: Any, info: Any) -> Generation:
        if isinstance(said, str):
            return Generation(text=said, generation_info=info)
        return ChatGeneration(message=said, generation_info=info)

    choices: Any = [[choice(*one) for one in each] for each in stored[0]]
    return LLMResult(generations=choices, llm_output=stored[1])


@cache
def intercept() -> None:
    chats, completions = (
        _Kind(c, _dump_reply, _load_reply) for c in (_model_call, _completion_call)
    )
    streams = _Kind(_stream_call)
    for cls, name, wrappers, kind in (
        (BaseTool, "run", _CALLS, _Kind(_tool_call)),
        (BaseRetriever, "invoke", _CALLS, _Kind(_search_call)),
        (BaseChatModel, "generate", _CALLS, chats),
        (BaseChatModel, "stream", _STREAMS, streams),
        (BaseLLM, "generate", _CALLS, completions),
        (BaseLLM, "stream", _STREAMS, streams),
    ):
        for prefix, wrap in zip(("", "a"), wrappers, strict=True):
            method = getattr(cls, prefix + name)
            setattr(cls, prefix + name, wraps(method)(wrap(method, kind)))
    ThreadPoolExecutor.submit = _submitting(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
    _refuse_streams()


def _refuse_streams() -> None:
    """Refuses a node that reads a stream of events, or a graph's stream.

    A finished call or node would send such a stream nothing when its reader starts again.
    """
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
    """Lets a graph's `invoke` read that graph's stream, since it keeps only the end."""

    def invoke(self: Any, *args: Any, **options: Any) -> Any:
        with setting(_invoked, self):
            return method(self, *args, **options)

    return invoke


def _ainvoking(method: Method) -> Method:
    async def ainvoke(self: Any, *args: Any, **options: Any) -> Any:
        with setting(_invoked, self):
            return await method(self, *args, **options)

    return ainvoke


def _submitting(method: Method) -> Method:
    def submit(pool: ThreadPoolExecutor, fn: Method, /, *args: Any, **options: Any) -> Any:
        if (node := current_node()) is None:
            return method(pool, fn, *args, **options)
        return submit_from_a_node(
            node.nodes.models, partial(method, pool), partial(fn, *args, **options)
        )

    return submit


@contextmanager
def under_way(node: Node, key: str) -> Iterator[Future[None] | None]:
    """Marks a call as under way. Yields the end of the same call of an earlier try, if any."""
    calls, ending = node.nodes.under_way, Future[None]()
    earlier, calls[node.name, key] = calls.get((node.name, key)), ending

    def end(_: object = None) -> None:
        if calls.get((node.name, key)) is ending:
            del calls[node.name, key]
        ending.set_result(None)

    try:
        yield earlier
    finally:
        earlier.add_done_callback(end) if earlier else end()


@contextmanager
def _making(call: NodeCall) -> Iterator[None]:
    context = call.node.nodes.context
    if call.is_tool:
        context.tools_at_work.add(call)
    try:
        with call.entered():
            yield
    except (Exception, asyncio.CancelledError) as error:
        with suppress(HandoffError):  # if the attempt is over, its own error is the one to raise
            if not is_pause(error):
                call.node.unsay(call)  # it may be tried again, or another model may answer
            if isinstance(error, Exception):
                call.record(error=error)
            else:
                call.leave()
        raise
    finally:
        if call.is_tool:
            context.expect()
            context.tools_at_work.discard(call)


def _awaited(method: Method, kind: _Kind) -> Method:
    async def recorded(*args: Any, **options: Any) -> Any:
        if (node := current_node()) is None:
            return await method(*args, **options)
        call = kind.call(node, *args, **options)
        with under_way(node, call.key) as earlier:
            if earlier and call.is_recorded:
                await outliving(earlier)
            for pause in call.pauses():
                await asyncio.sleep(pause)
            if found := call.recall():
                if call.is_left:
                    await asyncio.Future()  # until the node cancels it again
                return kind.load(found[0])
            with _making(call):
                value = await method(*args, **options)
            if written := call.record(kind.dump(value)):
                await outliving(written)
            return value

    return recorded


def _until_abandoned(call: NodeCall) -> NoReturn:
    if item := current_item():
        item.abandoned.wait()
        raise CancelledError
    call.node.nodes.run.mismatch(f"a node waits for {call.label}, which it had cancelled before")


def _blocking(method: Method, kind: _Kind) -> Method:
    def recorded(*args: Any, **options: Any) -> Any:
        if (node := current_node()) is None:
            return method(*args, **options)
        call = kind.call(node, *args, **options)
        with under_way(node, call.key) as earlier:
            if earlier and call.is_recorded:
                earlier.result()
            for pause in call.pauses():
                time.sleep(pause)
            if found := call.recall():
                if call.is_left:
                    _until_abandoned(call)
                return kind.load(found[0])
            with if_abandoned(call.leave), _making(call):
                value = method(*args, **options)
            if written := call.record(kind.dump(value)):
                written.result()
            return value

    return recorded


@contextmanager
def _giving(call: NodeCall, chunk: Any) -> Iterator[None]:
    """Keeps a copy of a chunk, which the node may change, and notices if it reads no further."""
    assert call.chunks is not None
    call.chunks.append(copy.copy(chunk))
    given = next(call.node.clock)  # a generator may be closed long after its last use
    try:
        yield
    except GeneratorExit:
        call.leave(given)
        raise


def _awaited_stream(method: Method, kind: _Kind) -> Method:
    async def recorded(*args: Any, **options: Any) -> AsyncIterator[Any]:
        if (node := current_node()) is None:
            async with aclosing(method(*args, **options)) as stream:
                async for chunk in stream:
                    yield chunk
            return
        call = kind.call(node, *args, **options)
        for pause in call.pauses():
            await asyncio.sleep(pause)
        if found := call.recall():
            for chunk in found[0]:
                yield chunk
            if call.error:
                raise call.error
            if call.is_left:
                await asyncio.Future()  # until the node cancels it again
            return
        async with aclosing(method(*args, **options)) as stream:
            while True:
                with _making(call):
                    chunk = await anext(stream, _END)
                if chunk is _END:
                    break
                with _giving(call, chunk):
                    yield chunk
        if written := call.record():
            await outliving(written)

    return recorded


def _blocking_stream(method: Method, kind: _Kind) -> Method:
    def recorded(*args: Any, **options: Any) -> Iterator[Any]:
        if (node := current_node()) is None:
            yield from method(*args, **options)
            return
        call = kind.call(node, *args, **options)
        for pause in call.pauses():
            time.sleep(pause)
        if found := call.recall():
            yield from found[0]
            if call.error:
                raise call.error
            if call.is_left:
                why = f"a node reads further in a stream of {call.label} than it did before"
                node.nodes.run.mismatch(why)
            return
        with closing(method(*args, **options)) as stream:
            while True:
                with _making(call):
                    chunk = next(stream, _END)
                if chunk is _END:
                    break
                with _giving(call, chunk):
                    yield chunk
        if written := call.record():
            written.result()

    return recorded


_CALLS, _STREAMS = (_blocking, _awaited), (_blocking_stream, _awaited_stream)
