"""Makes an agent of the OpenAI Agents SDK durable: `await run(agent, input)`.

The SDK has no hook around a call. So each agent and model that a run meets has its methods wrapped,
once, on the instance. Outside a run of ours the wrappers only pass the call on.
"""

import asyncio
import copy
import dataclasses
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from handoff_mq.execution.limits import Limit, Use
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.runs import Run

with needing("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        GuardrailFunctionOutput,
        Handoff,
        InputGuardrail,
        Model,
        ModelProvider,
        ModelSettings,
        RunConfig,
        Runner,
        RunResult,
        RunResultStreaming,
        ToolApprovalItem,
        ToolOriginType,
    )
    from agents.tool import get_function_tool_origin
    from agents.tool_context import ToolContext

__all__ = ["run", "tool"]

T = TypeVar("T")

_WRAPPED, _REPEAT = "_handoff_mq_wrapped", "_handoff_mq_repeat"
_MARK = "_handoff_mq_run"
_MARKED = ModelSettings(extra_args={_MARK: True})
"""Tells a run's own calls from those of a guardrail that runs an agent on the same model."""


class _Scope:
    """A run, or the part of one that is inside a tool call."""

    def __init__(self, recorded: Run, prefix: str = "") -> None:
        self.run = recorded
        self.prefix = prefix
        self.turn = 0
        self.has_agent = False
        self.inner: dict[str, _Scope] = {}


_scope: ContextVar[_Scope | None] = ContextVar("handoff_mq_agents_scope", default=None)


async def run(
    agent: Agent[Any],
    input: Any,
    *,
    stream: bool = False,
    uses: Limit | Use | None = None,
    **options: Any,
) -> RunResult | RunResultStreaming:
    """Like `Runner.run`, with every model call and tool call recorded, and each approval a wait.

    With `stream`, the models' text goes to the handoff's events. Each model call `uses` the given
    limit. Outside a handler this is `Runner.run`.
    """
    if (recorded := await Run.begin(agent.name, input, uses=uses)) is None:
        return await Runner.run(agent, input, **options)
    given = options.get("run_config") or {}
    config = given if isinstance(given, RunConfig) else RunConfig(**given)
    options["run_config"] = dataclasses.replace(
        config,
        model_provider=_Provider(config.model_provider),
        model_settings=(config.model_settings or ModelSettings()).resolve(_MARKED),
    )
    if session := options.get("session"):
        options["session"] = _Session(session, recorded)
    _wrap_model(config.model)
    outer = _scope.set(_Scope(recorded))
    try:
        with recorded.postponing():
            return await _through_approvals(recorded, _wrap_agent(agent), input, stream, options)
    finally:
        _scope.reset(outer)


def tool(wrapped: FunctionTool, *, repeat: bool = True) -> FunctionTool:
    """A copy of a tool. With `repeat=False`, a call of it that is cut off is never repeated."""
    marked = copy.copy(wrapped)
    setattr(marked, _REPEAT, repeat)
    return marked


async def _through_approvals(
    recorded: Run, agent: Agent[Any], input: Any, stream: bool, options: dict[str, Any]
) -> RunResult | RunResultStreaming:
    result = await _until_a_pause(agent, input, stream, options)
    options.pop("context", None)  # the state has it, with the approvals
    while result.interruptions:
        state, asked = result.to_state(), result.interruptions
        answers = await asyncio.gather(*(_approval(recorded, item) for item in asked))
        for item, is_approved in zip(asked, answers, strict=True):
            (state.approve if is_approved else state.reject)(item)
        result = await _until_a_pause(agent, state, stream, options)
    return result


async def _until_a_pause(
    agent: Agent[Any], input: Any, stream: bool, options: dict[str, Any]
) -> RunResult | RunResultStreaming:
    if not stream:
        return await Runner.run(agent, input, **options)
    result = Runner.run_streamed(agent, input, **options)
    async for _ in result.stream_events():
        pass
    return result


async def _approval(recorded: Run, item: ToolApprovalItem) -> bool:
    try:
        arguments = json.loads(item.arguments or "null")
    except ValueError:  # a model wrote it, and the person should see it as it is
        arguments = item.arguments
    return await recorded.approval(item.call_id or "", item.name or "", arguments)


def _is_new(wrapped: object) -> bool:
    """By its id, since a copy has the mark too, and methods that are bound to the original."""
    is_new = getattr(wrapped, _WRAPPED, None) != id(wrapped)
    vars(wrapped)[_WRAPPED] = id(wrapped)
    return is_new


def _wrap_agent(agent: Agent[Any]) -> Agent[Any]:
    waiting, seen = [agent], set()
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        _wrap_model(one.model)
        if _is_new(one):
            vars(one)["get_all_tools"] = _recorded_tools(one)
        for target in one.handoffs:
            if isinstance(target, Handoff):
                _wrap_handoff(target)
            else:
                waiting.append(target)
    return agent


def _wrap_handoff(handoff: Handoff[Any, Any]) -> None:
    invoke = handoff.on_invoke_handoff

    async def on_invoke_handoff(*arguments: Any) -> Agent[Any]:
        agent: Agent[Any] = await invoke(*arguments)
        return _wrap_agent(agent) if _scope.get() else agent

    if _is_new(handoff):
        handoff.on_invoke_handoff = on_invoke_handoff


def _wrap_model(model: object) -> None:
    is_copy = hasattr(model, _WRAPPED)
    if not (isinstance(model, Model) and _is_new(model)):
        return
    for name in ("get_response", "stream_response") if is_copy else ():
        vars(model).pop(name, None)
    whole, in_events = model.get_response, model.stream_response

    async def get_response(*arguments: Any, **options: Any) -> Any:
        call, is_ours = _unmarked(whole, arguments, options)
        return await (_turn(call, _request(arguments, options)) if is_ours else call())

    def stream_response(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        call, is_ours = _unmarked(in_events, arguments, options)
        is_recorded = is_ours and _scope.get()
        return _recorded_stream(call(), _request(arguments, options)) if is_recorded else call()

    vars(model).update(get_response=get_response, stream_response=stream_response)


def _unmarked(
    method: Callable[..., T], arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Callable[[], T], bool]:
    """The call as the model is to see it, and whether it had our mark."""

    def is_marked(value: Any) -> bool:
        return isinstance(value, ModelSettings) and _MARK in (value.extra_args or {})

    def clean(value: Any) -> Any:
        if not is_marked(value):
            return value
        others = {name: one for name, one in value.extra_args.items() if name != _MARK}
        return dataclasses.replace(value, extra_args=others or None)

    call = partial(method, *map(clean, arguments), **{k: clean(v) for k, v in options.items()})
    return call, any(map(is_marked, (*arguments, *options.values())))


def _request(arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
    """A model call's instructions and input."""
    return *arguments[:2], options.get("system_instructions"), options.get("input")


async def _turn(call: Callable[[], Awaitable[Any]], request: object) -> Any:
    if (scope := _scope.get()) is None:
        return await call()

    async def outside_the_scope() -> Any:
        outer = _scope.set(None)  # a model may pass the call on to another
        try:
            return await call()
        finally:
            _scope.reset(outer)

    name = f"{scope.prefix}turn-{scope.turn + 1}/model"
    response = await scope.run.step(name, outside_the_scope, request=request)
    scope.turn += 1
    return response


async def _recorded_stream(events: AsyncIterator[Any], request: object) -> AsyncIterator[Any]:
    """The last event has the whole reply. We leave out its echo of tools and instructions."""
    scope = _scope.get()

    async def last_event() -> Any:
        last = None
        async for event in events:
            if scope and event.type == "response.output_text.delta" and event.delta:
                scope.run.emit(event.delta)
            last = event if hasattr(event, "response") else last
        if last is None:
            raise ConnectionError("the model's stream ended before its reply")
        lean = last.response.model_copy(update={"tools": [], "instructions": None})
        return last.model_copy(update={"response": lean})

    yield await _turn(last_event, request)


class _Provider(ModelProvider):
    """Wraps the models that agents name by a string."""

    def __init__(self, inner: ModelProvider) -> None:
        self._inner = inner

    def get_model(self, model_name: str | None) -> Model:
        _wrap_model(model := self._inner.get_model(model_name))
        return model

    async def aclose(self) -> None:
        await self._inner.aclose()


def _recorded_tools(agent: Agent[Any]) -> Callable[..., Awaitable[list[Any]]]:
    async def get_all_tools(*arguments: Any) -> list[Any]:
        tools = await type(agent).get_all_tools(agent, *arguments)
        scope = _scope.get()
        return [_recorded(scope, t) if scope and isinstance(t, FunctionTool) else t for t in tools]

    return get_all_tools


class _RanAnAgent(BaseException):
    """Carries a tool's output out of its step, unrecorded.

    The agent's own calls are recorded. Running it again costs nothing, and brings up its approvals.
    """


def _recorded(scope: _Scope, original: FunctionTool) -> FunctionTool:
    recorded, repeat = copy.copy(original), getattr(original, _REPEAT, True)
    invoke, origin = recorded.on_invoke_tool, get_function_tool_origin(original)
    is_only_an_agent = origin is not None and origin.type is ToolOriginType.AGENT_AS_TOOL

    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        name = f"{scope.prefix}turn-{scope.turn}/{original.name}-{context.tool_call_id}"
        inner = scope.inner.setdefault(name, _Scope(scope.run, f"{name}/"))
        context.run_config = context.run_config and _finding_agents(context.run_config)

        async def call() -> Any:
            outer = _scope.set(inner)
            try:
                output = await invoke(context, arguments)
            finally:
                _scope.reset(outer)
            if is_only_an_agent and inner.has_agent and repeat:
                raise _RanAnAgent(output)
            return output

        try:
            return await scope.run.step(
                name, call, repeat=repeat, is_transparent=is_only_an_agent and repeat
            )
        except _RanAnAgent as ran:
            return ran.args[0]

    recorded.on_invoke_tool = on_invoke_tool
    if callable(policy := original.needs_approval):
        recorded.needs_approval = _with_check_of_arguments(policy, invoke, original.name)
    return recorded


def _with_check_of_arguments(policy: Any, invoke: object, name: str) -> Callable[..., Any]:
    """The SDK asks a person if validation changes what a policy saw, but only of its own tools."""

    async def needs_approval(context: Any, arguments: dict[str, Any], call_id: str) -> bool:
        prepare = getattr(invoke, "prepare_arguments", None)
        if (
            prepared := prepare and prepare(json.dumps(arguments), name)
        ) and not prepared.unchanged:
            return True
        verdict = policy(context, arguments, call_id)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    return needs_approval


def _finding_agents(config: RunConfig) -> RunConfig:
    """An agent that is used as a tool inherits this, and its guardrails are the first to see it."""
    if _FINDER in (guardrails := config.input_guardrails or []):
        return config
    return dataclasses.replace(config, input_guardrails=[_FINDER, *guardrails])


def _found(_context: object, agent: Agent[Any], _input: object) -> GuardrailFunctionOutput:
    if scope := _scope.get():
        scope.has_agent = True
        _wrap_agent(agent)
    return GuardrailFunctionOutput(output_info=None, tripwire_triggered=False)


_FINDER: InputGuardrail[Any] = InputGuardrail(_found, "handoff_mq", run_in_parallel=False)


class _Session:
    """Reads a session as the first attempt found it, and adds each item to it only once."""

    def __init__(self, inner: Any, recorded: Run) -> None:
        self._inner = inner
        self._run = recorded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def get_items(self, *arguments: Any, **options: Any) -> Any:
        read = self._inner.get_items
        return await self._run.step("session/read", lambda: read(*arguments, **options))

    async def add_items(self, items: list[Any]) -> None:
        await self._run.step("session/add", lambda: self._inner.add_items(items))

    async def pop_item(self) -> Any:
        return await self._run.step("session/pop", self._inner.pop_item)
