"""A handoff's events as server-sent events: `return EventStream(handoff)`."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from handoff_mq.errors import ConfigError
from handoff_mq.events.rules import CURSORS_PER_BATCH
from handoff_mq.following import Event, parse_cursor
from handoff_mq.handoff import Handoff
from handoff_mq.integrations.extras import needing

with needing("sse"):
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse, Response, StreamingResponse
    from starlette.types import Receive, Scope, Send

__all__ = ["EventStream"]

_KEEP_ALIVE_SECONDS = 15
_STYLE: dict[str, Any] = {"bytes_mode": "base64", "inf_nan_mode": "null", "fallback": str}
_ENDED = ("completed", "dead", "discarded", "cancelled")


class EventStream(StreamingResponse):
    """An ASGI response that goes on from `Last-Event-ID`. It does not check who is asking."""

    def __init__(self, handoff: Handoff[Any]) -> None:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__((), headers=headers, media_type="text/event-stream")
        self._handoff = handoff

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            after = parse_cursor(Headers(scope=scope).get("last-event-id"))
        except ConfigError:
            refusal = PlainTextResponse("Last-Event-ID is not the id of an event.", 400)
            return await refusal(scope, receive, send)
        if await self._has_seen_the_end(after):  # a browser reconnects until it gets a 204
            return await Response(status_code=204)(scope, receive, send)
        self.body_iterator = _frames(self._handoff.events(after))
        return await super().__call__(scope, receive, send)

    async def _has_seen_the_end(self, after: int) -> bool:
        """Whether the reader has had the last event. A dead letter's replay may have added more."""
        if (after + 1) % CURSORS_PER_BATCH:
            return False
        status = await self._handoff.status()
        if (status.execution or status.delivery) not in _ENDED:
            return False
        return (await anext(self._handoff.events(after))).kind == "end"


async def _frames(events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    """Yields the events as frames, and a comment when idle so that no proxy closes the stream."""
    while True:
        coming = asyncio.ensure_future(anext(events))
        try:
            while not (await asyncio.wait([coming], timeout=_KEEP_ALIVE_SECONDS))[0]:
                yield b": waiting\n\n"
        finally:
            coming.cancel()
        event = coming.result()
        data = _json({"value": event.value, "step": event.step})
        yield b"id: %d\nevent: %b\ndata: %b\n\n" % (event.cursor, event.kind.encode(), data)
        if event.kind == "end":
            return


def _json(value: Any) -> bytes:
    """Writes any value as JSON. A failure would stop every reader at the same event.

    What pydantic cannot write whole is written piece by piece.
    Half an emoji has no UTF-8. It becomes an escape, which a browser joins to the other half.
    """
    with suppress(Exception):
        return to_json(value, **_STYLE)
    if isinstance(value, str):
        return json.dumps(value).encode()
    if isinstance(value, dict):
        return b"{%b}" % b",".join(b"%b:%b" % (_json(str(k)), _json(v)) for k, v in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return b"[%b]" % b",".join(map(_json, value))
    with suppress(Exception):
        return _json(to_jsonable_python(value, **_STYLE))
    return _json(f"<{type(value).__name__}>")
