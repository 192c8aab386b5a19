"""Takes the model and tool calls that the nodes of a run make to their records.

A node can reach any model or tool, and a callback cannot answer a call. So we wrap the methods of
the two base classes that all calls pass through. Outside a run the wrappers only pass a call on.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, closing, contextmanager, nullcontext, suppress
from functools import cache, wraps
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tools import BaseTool

from handoff_mq.errors import HandoffError
from handoff_mq.integrations.graph_nodes import Node, current_node
from handoff_mq.integrations.graph_notes import Call, is_pause
from handoff_mq.storage.leases import outliving

Method = Callable[..., Any]

_FOR_TRACING = ("callbacks", "tags", "metadata", "run_name", "run_id", "config")
_END = object()


class _Kind(NamedTuple):
    """How one method's calls are recognised and stored."""

    call: Callable[..., Call]
    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value


def _tool_call(node: Node, tool: Any, tool_input: Any, *_: Any, **options: Any) -> Call:
    call_id, is_dict = options.get("tool_call_id"), isinstance(tool_input, dict)
    arguments = tool._filter_injected_args(tool_input) if is_dict else tool_input
    return Call(node, tool.name, call_id, arguments, has_id=bool(call_id))


def _model_call(node: Node, model: Any, messages: Any, *_: Any, **options: Any) -> Call:
    prompts = [[(m.type, m.content, getattr(m, "tool_calls", 0)) for m in one] for one in messages]
    settings = {k: v for k, v in options.items() if k not in _FOR_TRACING}
    return Call(node, type(model), dict(model._identifying_params), prompts, settings)


def _stream_call(node: Node, model: Any, input: Any, *_: Any, **options: Any) -> Call:
    return _model_call(
        node, model, [model._convert_input(input).to_messages()], **options, chunks=1
    )


def _dump_reply(reply: Any) -> Any:
    choices = [[(one.message, one.generation_info) for one in each] for each in reply.generations]
    return choices, reply.llm_output


def _load_reply(stored: Any) -> LLMResult:
    choices: Any = [
        [ChatGeneration(message=message, generation_info=info) for message, info in each]
        for each in stored[0]
    ]
    return LLMResult(generations=choices, llm_output=stored[1])


@cache
def intercept() -> None:
    tools, models = _Kind(_tool_call), _Kind(_model_call, _dump_reply, _load_reply)
    for cls, name, wrap, kind in (
        (BaseTool, "arun", _awaited, tools),
        (BaseTool, "run", _blocking, tools),
        (BaseChatModel, "agenerate", _awaited, models),
        (BaseChatModel, "generate", _blocking, models),
        (BaseChatModel, "astream", _awaited_stream, _Kind(_stream_call)),
        (BaseChatModel, "stream", _blocking_stream, _Kind(_stream_call)),
    ):
        method = getattr(cls, name)
        setattr(cls, name, wraps(method)(wrap(method, kind)))


@contextmanager
def under_way(node: Node, key: str) -> Iterator[Future[None] | None]:
    """Gives the end of the same call, if an earlier try at the node is still making it."""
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
def _making(call: Call) -> Iterator[None]:
    try:
        with call.entered():
            yield
    except (Exception, asyncio.CancelledError) as error:
        with suppress(HandoffError):  # if the attempt is over, its own error is the one to raise
            if not is_pause(error):
                call.node.unsay(call)  # it may be tried again, or another model may answer
            if isinstance(error, Exception):
                call.record(error=error)
        raise


def _awaited(method: Method, kind: _Kind) -> Method:
    async def recorded(*args: Any, **options: Any) -> Any:
        if (node := current_node()) is None:
            return await method(*args, **options)
        call = kind.call(node, *args, **options)
        with under_way(node, call.key) as earlier:
            if earlier and call.is_recorded:
                await outliving(earlier)
            if found := call.recall():
                return kind.load(found[0])
            with _making(call):
                value = await method(*args, **options)
            if written := call.record(kind.dump(value)):
                await outliving(written)
            return value

    return recorded


def _blocking(method: Method, kind: _Kind) -> Method:
    def recorded(*args: Any, **options: Any) -> Any:
        if (node := current_node()) is None:
            return method(*args, **options)
        call = kind.call(node, *args, **options)
        with under_way(node, call.key) as earlier:
            if earlier and call.is_recorded:
                earlier.result()
            if found := call.recall():
                return kind.load(found[0])
            with _making(call):
                value = method(*args, **options)
            if written := call.record(kind.dump(value)):
                written.result()
            return value

    return recorded


def _awaited_stream(method: Method, kind: _Kind) -> Method:
    async def recorded(*args: Any, **options: Any) -> AsyncIterator[Any]:
        node, chunks = current_node(), []
        call = kind.call(node, *args, **options) if node else None
        if call and (found := call.recall()):
            for chunk in found[0]:
                yield chunk
            return
        async with aclosing(method(*args, **options)) as stream:
            while True:
                with _making(call) if call else nullcontext():
                    chunk = await anext(stream, _END)
                if chunk is _END:
                    break
                chunks.append(chunk)
                yield chunk
        if call and (written := call.record(chunks)):
            await outliving(written)

    return recorded


def _blocking_stream(method: Method, kind: _Kind) -> Method:
    def recorded(*args: Any, **options: Any) -> Iterator[Any]:
        node, chunks = current_node(), []
        if node is None:
            yield from method(*args, **options)
            return
        call = kind.call(node, *args, **options)
        if found := call.recall():
            yield from found[0]
            return
        with closing(method(*args, **options)) as stream:
            while True:
                with _making(call):
                    chunk = next(stream, _END)
                if chunk is _END:
                    break
                chunks.append(chunk)
                yield chunk
        if written := call.record(chunks):
            written.result()

    return recorded
