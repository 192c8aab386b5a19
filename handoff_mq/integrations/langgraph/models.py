"""Takes the calls of LangChain's chat models through a limit, and keeps count of their usage."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import cbor2
from langchain_core.callbacks import (
    AsyncCallbackHandler,
    BaseCallbackHandler,
    UsageMetadataCallbackHandler,
)
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_callback_manager_for_config, merge_configs

from handoff_mq.context.permits import Pass
from handoff_mq.errors import ConfigError
from handoff_mq.integrations.langgraph.thread import Thread
from handoff_mq.integrations.providers import refusals
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor

_TOPIC = "usage"


class InlineHandler(BaseCallbackHandler):
    """A handler that is called in the code that it hears of, and whose errors are not swallowed."""

    run_inline = raise_error = True

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        """Without this, LangChain would print the whole conversation for `on_llm_start`."""


class UsageReporter(InlineHandler):
    """Tells LangChain's usage counters about the replies that a replay does not ask for again.

    A counter around the run hears of them all at the start, and one in a node call by call.
    """

    def __init__(self, thread: Thread, *configs: RunnableConfig | None) -> None:
        self._thread = thread
        self._around = _counters(merge_configs(*configs))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if self._around and (spent := spent_on(response)):
            self._thread.log.save(_TOPIC, run_id.hex, cbor2.dumps(spent))

    def restore(self) -> None:
        for data in self._thread.log.saved(_TOPIC).values():
            _tell(self._around, cbor.loads(data))

    def recall(self, spent: list[Any], config: RunnableConfig) -> None:
        if spent:
            _tell([one for one in _counters(config) if one not in self._around], spent)


def spent_on(response: LLMResult) -> list[Any]:
    """A model's name and its usage in a list, which is empty if the reply has none."""
    firsts = [getattr(one, "message", None) for each in response.generations[:1] for one in each]
    return [
        [message.response_metadata.get("model_name"), message.usage_metadata]
        for message in firsts[:1]
        if isinstance(message, AIMessage) and message.usage_metadata
    ]


def _counters(config: RunnableConfig) -> list[UsageMetadataCallbackHandler]:
    handlers = get_callback_manager_for_config(config).handlers
    return [one for one in handlers if isinstance(one, UsageMetadataCallbackHandler)]


def _tell(counters: Iterable[UsageMetadataCallbackHandler], spent: list[Any]) -> None:
    for counter in counters:
        for model, usage in spent:
            message = AIMessage("", usage_metadata=usage, response_metadata={"model_name": model})
            counter.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))


class _Call(NamedTuple):
    """A model call that holds a permit."""

    gate: Pass
    node: object
    model: object
    task: object


class ModelCalls(AsyncCallbackHandler):
    """Holds a permit of the run's limit during each model call, and watches for a 429.

    A call waits in memory. Suspending would cut off its node, and lose its paid calls.
    """

    run_inline = raise_error = True

    def __init__(self, recorded: Run) -> None:
        self._run = recorded
        self._open: dict[UUID, _Call] = {}
        self._refused: dict[object, object] = {}
        """For each node whose last call met a 429, the model that gave it."""

    def require_room(self, count: int) -> None:
        """Refuses `count` more calls if they would wait for permits that their own task holds.

        It runs before any callback. An error in one would leave the others' coroutines unawaited.
        """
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
                if refusals(error):
                    self._refused[call.node] = call.model
                call.gate.release()

    def release_all(self) -> None:
        """Gives back the permits of cancelled calls, whose end LangChain does not always report."""
        while self._open:
            self._open.popitem()[1].gate.release()
