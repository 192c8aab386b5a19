"""Takes the calls of LangChain's chat models through a limit, and watches them for a 429."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from handoff_mq.execution.permits import Pass
from handoff_mq.integrations.runs import Run


class ModelCalls(AsyncCallbackHandler):
    """A call waits in memory. Suspending would cut off its node, and lose its paid calls."""

    run_inline = raise_error = True

    def __init__(self, recorded: Run) -> None:
        self._run = recorded
        self._open: dict[UUID, Pass] = {}

    async def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **_: Any
    ) -> None:
        request = [message.content for prompt in messages for message in prompt]
        if gate := self._run.gate(request, may_suspend=False):
            await gate.take(self._run.unrecorded(f"model-{run_id.hex[-8:]}"))
            self._open[run_id] = gate

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if gate := self._open.pop(run_id, None):
            for reply in [one for prompt in response.generations for one in prompt][:1]:
                gate.settle(getattr(reply, "message", None))
            gate.release()
            await gate.released()

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        try:
            await self._run.model_failed(error)
        finally:
            if gate := self._open.pop(run_id, None):
                gate.release()

    def release_all(self) -> None:
        """LangChain does not report the end of every call that is cancelled."""
        while self._open:
            self._open.popitem()[1].release()
