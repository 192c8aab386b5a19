"""Takes the calls of LangChain's chat models through a limit, and watches them for a 429."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from handoff_mq.errors import ConfigError
from handoff_mq.execution.permits import Pass
from handoff_mq.integrations.providers import is_rate_limit
from handoff_mq.integrations.runs import Run


class _Call(NamedTuple):
    """A model call that holds a permit."""

    gate: Pass
    node: object
    model: object
    task: object


class ModelCalls(AsyncCallbackHandler):
    """A call waits in memory. Suspending would cut off its node, and lose its paid calls."""

    run_inline = raise_error = True

    def __init__(self, recorded: Run) -> None:
        self._run = recorded
        self._open: dict[UUID, _Call] = {}
        self._refused: dict[object, object] = {}
        """For each node whose last call met a 429, the model that gave it."""

    def require_room(self, count: int) -> None:
        """Before any callback, as LangChain would leave the others' coroutines unawaited."""
        if not ((gate := self._run.gate("")) and gate.places):
            return
        with suppress(RuntimeError):  # a thread has no task
            count += sum(call.task is asyncio.current_task() for call in self._open.copy().values())
        if count > gate.places:
            raise ConfigError(
                f"this node holds every permit of {gate.exclusive!r}, so its next model call could "
                "wait for ever; close a stream before the next call, and use abatch, not agenerate"
            )

    async def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **more: Any
    ) -> None:
        about = more.get("metadata") or {}
        node, task = about.get("langgraph_checkpoint_ns"), asyncio.current_task()
        model = about.get("ls_provider"), about.get("ls_model_name")
        if self._refused.pop(node, model) != model:
            return  # a fallback goes on the permit of the call that was refused
        request = [message.content for prompt in messages for message in prompt]
        if not (gate := self._run.gate(request)):
            return
        await gate.take_unrecorded(self._run.unrecorded(f"model-{run_id.hex[-8:]}"))
        self._open[run_id] = _Call(gate, node, model, task)

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if call := self._open.pop(run_id, None):
            for reply in [one for prompt in response.generations for one in prompt][:1]:
                call.gate.settle(getattr(reply, "message", None))
            call.gate.release()
            await call.gate.released()

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        try:
            await self._run.model_failed(error)
        finally:
            if call := self._open.pop(run_id, None):
                if is_rate_limit(error):
                    self._refused[call.node] = call.model
                call.gate.release()

    def release_all(self) -> None:
        """LangChain does not report the end of every call that is cancelled."""
        while self._open:
            self._open.popitem()[1].gate.release()
