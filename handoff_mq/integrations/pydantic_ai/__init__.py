"""Makes a pydantic-ai agent durable: `Agent(..., capabilities=[Durable()])`."""

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, NamedTuple

from handoff_mq.context.attempt import current_attempt
from handoff_mq.context.context import Context
from handoff_mq.errors import HandoffFailed, LeaseLost, Reject
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.pydantic_ai.version import require_hooks
from handoff_mq.integrations.runs import Run, setting
from handoff_mq.integrations.thread_pools import attempt_here
from handoff_mq.limits.limit import Limit, Use
from handoff_mq.records.durations import Duration

with needing("pydantic-ai"):
    from pydantic import JsonValue
    from pydantic_ai import (
        AgentRunResult,
        AgentStreamEvent,
        ModelRequestContext,
        ModelSettings,
        PartDeltaEvent,
        PartStartEvent,
        RetryFeedbackPart,
        RunContext,
        TextPart,
        TextPartDelta,
        ToolDefinition,
        UnexpectedModelBehavior,
        UserPromptNode,
    )
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import (
        AbstractCapability,
        AgentNode,
        CombinedCapability,
        OutputContext,
        WrapOutputProcessHandler,
        WrapRunHandler,
    )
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
        ToolsetValidateToolArgumentsId,
        conversation_id_from_run_id,
    )
    from pydantic_ai.durable_exec._workspace import WORKSPACE_OPERATION_ID
    from pydantic_ai.models import Model
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_ai.tools import AgentDepsT

    from handoff_mq.integrations.pydantic_ai import callbacks
    from handoff_mq.integrations.pydantic_ai.decisions import ToolDecisions
    from handoff_mq.integrations.pydantic_ai.inputs import inputs_of, run_id_for
    from handoff_mq.integrations.pydantic_ai.running import AgentRun, current_run, step_name
    from handoff_mq.integrations.pydantic_ai.toolsets import may_repeat

require_hooks()

__all__ = ["Durable"]

Options = dict[str, bool]


class Durable(BaseDurabilityCapability[AgentDepsT]):
    """Records each model call and tool call as a step, and makes a wait of each approval.

    A tool with `metadata={"repeat": False}` is never repeated. The text of a streamed run goes to
    the handoff's events, and `stream` streams every run. `models` registers the `Model` instances
    that a run may name besides the agent's own. Each model call `uses` the given limit. A call that
    nobody has approved after `approval_timeout` is refused. Outside a handler this does nothing.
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
        approval_timeout: Duration | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=_emit_text)
        self._streams = stream
        self._uses = None if uses is None else Use.of(uses)
        self._approval_timeout = approval_timeout

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        """Binds a copy to the agent. The framework wants a name, so an unnamed agent gets one."""
        named = copy.copy(self)
        named.name = agent.name or "agent"
        callbacks.record_instructions(agent)
        return CombinedCapability([ToolDecisions(), super(Durable, named).for_agent(agent)])

    @property
    def in_durable_context(self) -> bool:
        return current_attempt.get() is not None

    def get_durable_operation_backend(self) -> "_Steps":
        config = RoleBasedOperationConfig[Options](
            model={}, event={}, capability={}, tool={}, resolve_tool=_options_of
        )
        return _Steps(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def _get_default_run_id_for_inputs(self, get_inputs: Callable[[], Any]) -> str | None:
        if (attempt := current_attempt.get()) is None:
            return None
        given = map(get_inputs().get, ("prompt", "messages", "deps"))
        return run_id_for(attempt, inputs_of(attempt.digester, *given))

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if (attempt := attempt_here()) is None:
            return await handler()
        inputs = inputs_of(attempt.digester, ctx.prompt, ctx.messages, ctx.deps)
        run = await AgentRun.begin(
            self.name, *inputs, uses=self._uses, approval_timeout=self._approval_timeout
        )
        assert run is not None
        run.enter(ctx)
        (ctx.root_capability or self).apply(callbacks.record_capability)
        with setting(current_run, run):
            return await super().wrap_run(ctx, handler=handler)

    async def before_node_run(
        self, ctx: RunContext[AgentDepsT], *, node: "AgentNode[AgentDepsT]"
    ) -> "AgentNode[AgentDepsT]":
        if isinstance(node, UserPromptNode) and (run := AgentRun.of(ctx)):
            callbacks.record_system_prompts(node)
            if node.deferred_tool_results:  # an input too, which `wrap_run` is not shown
                await AgentRun.begin(f"{run.name}/resumed", node.deferred_tool_results)
        return await super().before_node_run(ctx, node=node)

    async def prepare_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Prepares each try at a model call. A fallback or a retry retracts the earlier text."""
        request_context = await super().prepare_model_request(ctx, request_context)
        if run := AgentRun.of(ctx):
            for tool in request_context.model_request_parameters.function_tools:
                if tool.durable is False and not may_repeat(tool):
                    raise Reject(
                        f"the tool {tool.name!r} must not repeat, but has durable=False, so every "
                        "replay would call it; remove one of the two"
                    )
            feedback = ctx.messages[-1].parts if ctx.messages else ()
            is_refused = any(isinstance(part, RetryFeedbackPart) for part in feedback)
            if is_refused or run.reply_turn == ctx.run_step:
                run.retract(*run.replies)
            run.replies, run.reply_turn = [], ctx.run_step
            run.stamp(ctx.messages)
            if self._uses and not isinstance(request_context.model, _TimedFromItsPermit):
                request_context.model = _TimedFromItsPermit(request_context.model)
        return request_context

    async def prepare_output_tools(
        self, ctx: RunContext[AgentDepsT], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """Makes each output tool run alone, so that its record has no other call's usage."""
        return [replace(t, sequential=True) for t in tool_defs] if AgentRun.of(ctx) else tool_defs

    async def wrap_output_process(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        """Records an output function and the output validators together, as one step."""
        has_functions = output_context.has_function or getattr(
            ctx.agent, "_output_validators", None
        )
        if (run := AgentRun.of(ctx)) and not ctx.partial_output:
            await run.keep_defaults(ctx, output)
        if not (has_functions and run):
            return await handler(output)

        async def process() -> list[Any]:
            result = await handler(output)
            return [] if result is output else [result]

        [result] = await run.record(
            ctx,
            "partial-output" if ctx.partial_output else "output",
            process,
            watching={"output": output},
            repeat=ctx.partial_output or may_repeat(output_context.tool_def),
            is_pure=ctx.partial_output or not output_context.has_function,
            is_transparent=ctx.partial_output,  # how many there are depends on the reader
        ) or [output]
        return result

    async def after_run(
        self, ctx: RunContext[AgentDepsT], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        if run := AgentRun.of(ctx):
            run.stamp(result.all_messages())
        return result

    async def on_run_error(
        self, ctx: RunContext[AgentDepsT], *, error: BaseException
    ) -> AgentRunResult[Any]:
        if (run := AgentRun.of(ctx)) is None:
            raise error
        if isinstance(error, UnexpectedModelBehavior) and error is not run.delegates_error:
            run.ask_again(error)
        with run.postponing():
            raise error

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Whether a run is streamed although its caller has not asked for that."""
        return self._streams and self.in_durable_context

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Passes events on, where the base would record each. Text is emitted inside its step."""
        async for event in stream:
            yield event

    async def durable_sleep(self, seconds: float) -> None:
        await current_run.get().sleep(seconds)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _Waiter()


class _Steps(JournalCallableOperationBackend[Options]):
    """Makes a step of each operation of the framework's kit."""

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
        run, what = current_run.get(None), name.partition("__")[2]
        if run is None or operation_id == WORKSPACE_OPERATION_ID:
            return await _step_apart(what, body, ctx, cache_key)
        if ctx is None:
            return await run.step(what, body)
        if isinstance(operation_id, ModelRequestId):
            return await run.ask_model(ctx, body, _Request(ctx))
        if isinstance(operation_id, ToolsetCallToolId):
            tool, repeat = str(cache_key[0]), config["repeat"]
            return await run.record(ctx, tool, body, has_own_ctx=True, repeat=repeat)
        if isinstance(operation_id, ToolsetValidateToolArgumentsId):
            await run.keep_defaults(ctx, arguments := cache_key[1])
            own = {"arguments": arguments}
            return await run.record(ctx, what, body, has_own_ctx=True, watching=own, is_pure=True)
        return await run.step(step_name(ctx, what), body, watching=run.memory(ctx))


async def _step_apart(
    what: str,
    body: Callable[[], Awaitable[object]],
    ctx: RunContext[Any] | None,
    inputs: tuple[object, ...],
) -> object:
    """Records an operation that may come before or after its run, as a run of its own."""
    if ctx and (attempt := current_attempt.get()):
        inputs = inputs_of(attempt.digester, ctx.prompt, ctx.messages, ctx.deps)
    run = await Run.begin(what, *inputs)
    assert run is not None
    return await run.step("call", body, watching={"deps": ctx and ctx.deps})


class _TimedFromItsPermit(WrapperModel):
    """Leaves `request_timeout` to the step, which starts it once the call has its permit."""

    def _start_request_deadline(
        self, model_settings: ModelSettings | None, *, stream: bool
    ) -> None:
        start = partial(self.wrapped._start_request_deadline, model_settings, stream=stream)
        current_run.get().deadline = start


class _Request(NamedTuple):
    """Prints as the conversation's content, without its bookkeeping."""

    ctx: RunContext[Any]

    def __str__(self) -> str:
        parts = [part for message in self.ctx.messages for part in message.parts]
        return "".join(str(getattr(p, "content", None) or getattr(p, "args", "")) for p in parts)


class _Waiter(ExternalEventWaiter):
    """A resume token is the handoff's id and the signal's name, with a space between."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        run = current_run.get()
        ctx, signal = Context(run.attempt), run.name_for(name)
        answer: JsonValue = await run.step(f"{name}/ask", lambda: ask(f"{ctx.id} {signal}"))
        try:
            return answer if answer is not None else await run.until_signal(signal, timeout=timeout)
        except TimeoutError as error:
            raise ExternalEventError(str(error)) from None


def _options_of(_operation: DurableOperationId, tool: object | None, _name: str) -> Options:
    return {"repeat": may_repeat(getattr(tool, "tool_def", None))}


async def _emit_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ):
                current_run.get().say(text)
