"""Tells LangChain's counters of usage about the replies that a replay does not ask for again."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

import cbor2
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_callback_manager_for_config, merge_configs

from handoff_mq.integrations.graph_thread import Thread
from handoff_mq.model import cbor

_TOPIC = "usage"


class Usage(BaseCallbackHandler):
    """A counter around the run hears of them all at once, and one in a node call by call."""

    run_inline = raise_error = True

    def __init__(self, thread: Thread, *configs: RunnableConfig | None) -> None:
        self._thread = thread
        self._around = _counters(merge_configs(*configs))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if self._around and (spent := spent_on(response)):
            self._thread.log.note(_TOPIC, run_id.hex, cbor2.dumps(spent), (self._thread.id, ""))

    def restore(self) -> None:
        for note in self._thread.log.notes(_TOPIC).values():
            _tell(self._around, cbor.loads(note))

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
