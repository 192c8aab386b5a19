"""Makes an agent of the OpenAI Agents SDK durable: `await run(agent, input)`.

Importing this module hooks the SDK, as `running.py` describes.
"""

import asyncio
import copy
import json
from functools import partial
from typing import Any, TypeVar

from handoff_mq.concurrency import branches
from handoff_mq.integrations.extras import needing
from handoff_mq.integrations.runs import Run
from handoff_mq.limits.limit import Limit, Use
from handoff_mq.records.durations import Duration

with needing("openai-agents"):
    from agents import (
        Agent,
        InputGuardrailTripwireTriggered,
        MCPToolApprovalFunctionResult,
        ModelBehaviorError,
        ModelRefusalError,
        OutputGuardrailTripwireTriggered,
        Runner,
        RunResult,
        RunResultStreaming,
        RunState,
        Tool,
        ToolApprovalItem,
    )

    from handoff_mq.integrations.openai_agents import callbacks, models, sessions, tools
    from handoff_mq.integrations.openai_agents.running import AgentRun, entered

__all__ = ["run", "tool"]

AnyTool = TypeVar("AnyTool", bound=Tool)

for _part in (models, tools, sessions, callbacks):
    _part.install()
branches.FRAMEWORKS.add("agents")  # it keeps a task for each MCP server


async def run(
    agent: Agent[Any],
    input: Any,
    *,
    stream: bool = False,
    uses: Limit | Use | None = None,
    approval_timeout: Duration | None = None,
    **options: Any,
) -> RunResult | RunResultStreaming:
    """Like `Runner.run`, with every model call and tool call recorded, and each approval a wait.

    With `stream`, the models' text goes to the handoff's events. Each model call `uses` the given
    limit. A call that nobody has approved within `approval_timeout` is refused, and the model is
    told so. Outside a handler this is `Runner.run`.
    """
    recorded = await Run.begin(
        agent.name, *_inputs(input, options), uses=uses, approval_timeout=approval_timeout
    )
    if recorded is None:
        return await Runner.run(agent, input, **options)
    agent_run = AgentRun(recorded, agent)
    if handlers := options.get("error_handlers"):
        options["error_handlers"] = {
            kind: handler and partial(_handle_error, agent_run, kind, handler)
            for kind, handler in handlers.items()
        }
    try:
        with entered(agent_run), agent_run.refusing(), recorded.postponing():
            return await _through_approvals(agent_run, agent, input, stream, options)
    except (ModelBehaviorError, ModelRefusalError) as error:
        agent_run.retract_text()
        recorded.ask_again(error)
        raise
    except (InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered):
        agent_run.retract_text()
        raise


def tool(wrapped: AnyTool, *, repeat: bool = True) -> AnyTool:
    """A copy of a tool. With `repeat=False`, a call of it that is cut off is never repeated."""
    marked = copy.copy(wrapped)
    setattr(marked, tools.REPEAT, repeat)
    return marked


def _inputs(input: Any, options: dict[str, Any]) -> list[object]:
    """What tells this run from another: what it is asked, and in which conversation."""
    if isinstance(input, RunState):
        saved = input.to_json(context_serializer=lambda _: {})
        input = saved["original_input"], saved["model_responses"], saved["context"]["approvals"]
    ids = options.get("conversation_id"), options.get("previous_response_id")
    return [input, *filter(None, (sessions.identity(options.get("session")), *ids))]


async def _handle_error(agent_run: AgentRun, kind: str, handler: Any, data: Any) -> Any:
    return await agent_run.step(
        agent_run.in_turn(f"on-{kind}"), partial(handler, data), is_pure=True
    )


async def _through_approvals(
    agent_run: AgentRun, agent: Agent[Any], input: Any, stream: bool, options: dict[str, Any]
) -> RunResult | RunResultStreaming:
    result = await _until_a_pause(agent, input, stream, options)
    options.pop("context", None)  # the state has it, with the approvals
    while result.interruptions:
        state, asked = result.to_state(), result.interruptions
        answers = await asyncio.gather(*(_approval(agent_run.recorded, item) for item in asked))
        for item, answer in zip(asked, answers, strict=True):
            if answer is True:
                state.approve(item)
            else:
                state.reject(item, rejection_message=answer or None)
        agent_run.expected = agent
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


async def _approval(recorded: Run, item: ToolApprovalItem) -> Any:
    """Waits for a person, and returns True, False, or the reason for a refusal."""
    answer = await recorded.approval(
        item.call_id or "", item.name or "", _arguments(item), own=MCPToolApprovalFunctionResult
    )
    return (answer["approve"] or answer.get("reason")) if isinstance(answer, dict) else answer


def _arguments(item: ToolApprovalItem) -> Any:
    """What the person is to approve. A shell's call has an action, and a patch an operation."""
    if item.arguments is None:
        raw = item.raw_item
        fields = raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_none=True)
        return fields.get("action") or fields.get("operation") or fields.get("operations")
    try:
        return json.loads(item.arguments or "null")
    except ValueError:  # a model wrote it, and the person should see it as it is
        return item.arguments
