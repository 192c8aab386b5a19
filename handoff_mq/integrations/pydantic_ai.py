"""Makes a pydantic-ai agent durable: `Agent(..., capabilities=[Durable()])`."""

import asyncio
import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

from handoff_mq.errors import HandoffFailed, LeaseLost
from handoff_mq.execution.attempt import current_attempt
from handoff_mq.execution.context import Context
from handoff_mq.execution.limits import Limit, Use
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.runs import Run

with needing("pydantic-ai"):
    from pydantic import JsonValue
    from pydantic_ai import (
        AgentRunResult,
        AgentStreamEvent,
        DeferredToolRequests,
        DeferredToolResults,
        PartDeltaEvent,
        PartStartEvent,
        RunContext,
        TextPart,
        TextPartDelta,
    )
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
    from pydantic_ai.durable_exec import (
        BaseDurabilityCapability,
        DurabilityEngineSpec,
        DurableOperationId,
        ExternalEventError,
        ExternalEventWaiter,
        JournalCallableOperationBackend,
        ModelRequestId,
        RoleBasedOperationConfig,
        ToolsetCallToolId,
    )
    from pydantic_ai.models import Model
    from pydantic_ai.tools import AgentDepsT

__all__ = ["Durable"]

_run: ContextVar[Run] = ContextVar("handoff_mq_pydantic_ai_run")

Options = dict[str, bool]


class Durable(BaseDurabilityCapability[AgentDepsT]):
    """Records each model call and tool call as a step, and makes a wait of each approval.

    A tool with `metadata={"repeat": False}` is never repeated. The text of a streamed run goes to
    the handoff's events, and `stream` streams every run. `models` registers the `Model` instances
    that a run may name besides the agent's own. Each model call `uses` the given limit.
    Outside a handler this does nothing.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="handoff_mq",
        durable_unit_noun="step",
        durable_container_noun="handler",
        nondeterminism_error_types=(HandoffFailed, LeaseLost),
        # The framework would not pass their calls through us, so they would run again unnoticed.
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        uses: Limit | Use | None = None,
        *,
        stream: bool = False,
        models: Mapping[str, Model] | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=_emit_text)
        self._streams = stream
        self._uses = None if uses is None else Use.of(uses)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        """The framework wants a name, and we tell runs apart without one."""
        named = copy.copy(self)
        named.name = agent.name or "agent"
        return super(Durable, named).for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return current_attempt.get() is not None

    def get_durable_operation_backend(self) -> "_Steps":
        config = RoleBasedOperationConfig[Options](
            model={}, event={}, capability={}, tool={}, resolve_tool=_options_of
        )
        return _Steps(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = await Run.begin(self.name, ctx.prompt, len(ctx.messages), uses=self._uses)
        if run is None:
            return await handler()
        outer = _run.set(run)
        try:
            return await super().wrap_run(ctx, handler=handler)
        finally:
            _run.reset(outer)

    async def on_run_error(
        self, ctx: RunContext[AgentDepsT], *, error: BaseException
    ) -> AgentRunResult[Any]:
        with _run.get().postponing() if self.in_durable_context else nullcontext():
            return await super().on_run_error(ctx, error=error)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Whether a run is streamed although its caller has not asked for that."""
        return self._streams and self.in_durable_context

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Text is emitted inside its step. The base would record each other event as a step."""
        async for event in stream:
            yield event

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context:
            return None
        run, calls = _run.get(), [*requests.approvals, *requests.calls]
        waits = [
            run.approval(c.tool_call_id, c.tool_name, c.args_as_dict()) for c in requests.approvals
        ]
        for call in requests.calls:
            prompt = {"tool": call.tool_name, "arguments": call.args_as_dict()}
            waits.append(run.wait(f"result-{call.tool_call_id}", None, prompt))
        answers = list(
            zip((c.tool_call_id for c in calls), await asyncio.gather(*waits), strict=True)
        )
        count = len(requests.approvals)
        return requests.build_results(approvals=dict(answers[:count]), calls=dict(answers[count:]))

    async def durable_sleep(self, seconds: float) -> None:
        await _run.get().sleep(seconds)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _Waiter()


class _Steps(JournalCallableOperationBackend[Options]):
    """Names a step by its turn and tool call, so that tools may run and end in any order."""

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: Options,
    ) -> object:
        ctx = next((part for part in cache_key if isinstance(part, RunContext)), None)
        what = name.partition("__")[2]
        if isinstance(operation_id, ModelRequestId):
            what = "model"
        elif isinstance(operation_id, ToolsetCallToolId):
            what = str(cache_key[0])
        if ctx is not None:
            what = f"turn-{ctx.run_step}/{what}{f'-{ctx.tool_call_id}' * bool(ctx.tool_call_id)}"
        request = _Request(ctx) if isinstance(operation_id, ModelRequestId) else None
        return await _run.get().step(what, body, repeat=config.get("repeat", True), request=request)


class _Request(NamedTuple):
    """Prints as the conversation's content, without its bookkeeping."""

    ctx: RunContext[Any] | None

    def __str__(self) -> str:
        parts = (
            [part for message in self.ctx.messages for part in message.parts] if self.ctx else []
        )
        return "".join(str(getattr(p, "content", None) or getattr(p, "args", "")) for p in parts)


class _Waiter(ExternalEventWaiter):
    """A resume token is the handoff's id and the signal's name, with a space between."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        run = _run.get()
        ctx, signal = Context(run.attempt), run.name_for(name)
        answer: JsonValue = await run.step(f"{name}/ask", lambda: ask(f"{ctx.id} {signal}"))
        try:
            return answer if answer is not None else await run.until_signal(signal, timeout=timeout)
        except TimeoutError as error:
            raise ExternalEventError(str(error)) from None


def _options_of(_operation: DurableOperationId, tool: object | None, _name: str) -> Options:
    metadata = getattr(getattr(tool, "tool_def", None), "metadata", None) or {}
    return {"repeat": bool(metadata.get("repeat", True))}


async def _emit_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ) if text:
                _run.get().emit(text)
