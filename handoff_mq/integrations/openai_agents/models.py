"""Makes each try of an OpenAI agent's model call a step, with its timeout and the SDK's retries."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from agents import ModelBehaviorError, ModelTimeoutError, RetryDecision
from agents.models._response_terminal import (
    response_error_event_failure_error,
    response_terminal_failure_error,
)
from agents.run_internal import model_retry, run_loop

from handoff_mq.integrations.openai_agents.running import (
    AgentRun,
    hook_sdk,
    split_extras,
    with_extras,
)


def install() -> None:
    hook_sdk(run_loop, "maybe_filter_model_input", _keep_request)
    hook_sdk(run_loop, "get_response_with_retry", _whole, "get_response", "timeout")
    hook_sdk(run_loop, "stream_response_with_retry", _streamed, "get_stream", "timeout")
    hook_sdk(model_retry, "_evaluate_retry", _retry)


async def _keep_request(run: AgentRun, call: partial[Any]) -> Any:
    request = await call()
    run.request = request.instructions, request.input
    return request


def _whole(run: AgentRun, call: partial[Any]) -> Any:
    ask, timeout = call.keywords["get_response"], call.keywords.get("timeout")
    return call(get_response=partial(_try, run, ask, timeout), timeout=None)


async def _try(run: AgentRun, ask: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
    """Makes one model call as a step.

    The timeout is inside the step, so it is recorded, and a wait for a permit does not count.
    """

    async def in_time() -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await ask()
        except TimeoutError:
            if timeout is None or not limit.expired():
                raise
        raise ModelTimeoutError(timeout)

    what = f"turn-{run.turn + 1}/model"
    run.model_step = run.recorded.next_name(run.prefix + what)
    reply = await run.step(what, in_time, request=run.request, watching={"context": None})
    run.turn += 1
    return reply


async def _retry(run: AgentRun, call: partial[Any]) -> Any:
    """Decides whether to retry. A replay reads that from the error's record, not the policy."""
    records = run.recorded.attempt.steps.progress.records
    if not (went_on_to := next((e.stands for e in records.named(run.model_step) if e.error), "")):
        return await call()
    next_try = run.recorded.next_name(f"{run.prefix}turn-{run.turn + 1}/model")
    return RetryDecision(retry=repr(next_try) in went_on_to, delay=0)


def _streamed(run: AgentRun, call: partial[Any]) -> Any:
    stream, timeout = call.keywords["get_stream"], call.keywords.get("timeout")
    return call(get_stream=partial(_events, run, stream, timeout), timeout=None)


async def _events(
    run: AgentRun, stream: Callable[[], Any], timeout: float | None
) -> AsyncIterator[Any]:
    """Streams one model call, and records only its last event, which has the whole reply.

    The SDK gets the others when the step has ended. It does not retry once a model has spoken.
    """
    earlier: list[Any] = []
    try:
        stored = await _try(run, lambda: _last_event(run, stream(), earlier), timeout)
    except Exception:
        run.retract_text()
        for event in earlier:
            yield event
        raise
    last, extras = split_extras(stored)
    for name, value in extras.items():
        object.__setattr__(last.response, name, value)
    for event in (*earlier, last):
        yield event


async def _last_event(run: AgentRun, events: Any, earlier: list[Any]) -> Any:
    last, items = None, []
    run.retract_text()  # of a try that was cut off
    async with aclosing(events) if hasattr(events, "aclose") else nullcontext():
        async for event in events:
            _raise_any_failure(event)
            if event.type == "response.completed":
                last = event
                continue
            earlier.append(event)
            if event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.output_text.delta" and event.delta and not run.prefix:
                run.recorded.emit(event.delta, run.text)
    if last is None:
        raise ModelBehaviorError("The model's stream ended before a response.completed event.")
    # Some back ends send their output only item by item. The echo of the request is not needed.
    lean = {"output": last.response.output or items, "tools": [], "instructions": None}
    attached = {name: value for name, value in vars(last.response).items() if name[0] == "_"}
    return with_extras(
        last.model_copy(update={"response": last.response.model_copy(update=lean)}), **attached
    )


def _raise_any_failure(event: Any) -> None:
    """Raises what the SDK would for a failed stream, but inside the step, where a 429 is seen."""
    if event.type in ("response.failed", "response.incomplete"):
        raise response_terminal_failure_error(event.type, event.response)
    if event.type in ("error", "response.error"):
        raise response_error_event_failure_error(event.type, event)
