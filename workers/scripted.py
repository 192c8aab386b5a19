"""Stands in for a model, so that the example needs no API key. It always tries for a refund."""

import asyncio
import json
from collections.abc import AsyncIterator

from pydantic_ai import ModelMessage, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel


async def _reply(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    parts = (part for message in messages for part in message.parts)
    results = {part.tool_name: part.content for part in parts if isinstance(part, ToolReturnPart)}
    call = None
    if "look_up_order" not in results:
        text, call = "Let me find your order.", DeltaToolCall("look_up_order", '{"order": "7"}')
    elif "refund" not in results:
        arguments = json.dumps({"order": "7", "cents": 4000})
        text, call = "I will ask for a refund.", DeltaToolCall("refund", arguments)
    elif results["refund"] == "refunded":
        text = "We are sorry about the teapot. Your refund is on its way."
    else:
        text = "We are sorry, but we cannot refund this order."
    for word in text.split():
        await asyncio.sleep(0.05)
        yield f"{word} "
    if call:
        yield {1: call}


scripted_model = FunctionModel(stream_function=_reply)
