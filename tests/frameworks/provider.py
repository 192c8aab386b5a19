"""Answers Chat Completions from a script, whole or streamed."""

import asyncio
import json
import random

import httpx2
from openai import AsyncOpenAI

ANSWER = "Your refund is on its way."
SUPPORT = {
    "boss": [
        [("lookup", {"what": "order"}), ("lookup", {"what": "policy"})],
        [("expert", {"input": "Is it fair?"})],
        [("refund", {"cents": 40})],
        ANSWER,
    ],
    "expert": [[("lookup", {"what": "precedent"})], "It is fair."],
}


class World:
    """The provider and the tools' back end. `on_call` hears of each paid call before it ends."""

    def __init__(self, scripts=SUPPORT, on_call=None):
        self.scripts, self.calls, self.requests = scripts, [], []
        self.refusals = {}
        """The response that a model gives, once, at a turn."""
        self._on_call = on_call

    async def call(self, name):
        self.calls.append(name)
        if self._on_call:
            await self._on_call(name)

    async def lookup(self, what):
        if what == "policy":  # so that its neighbour is recorded first
            await asyncio.sleep(0.3)
        await self.call(f"lookup {what}")
        return f"the {what} is fine" + prose(what) * what.isdigit()

    async def refund(self, cents):
        await self.call("refund")
        return f"refunded {cents}"

    def http_client(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._respond))

    def client(self):
        return AsyncOpenAI(api_key="test", http_client=self.http_client(), max_retries=0)

    async def _respond(self, request):
        self.requests.append(asked := json.loads(request.content))
        model = asked["model"]
        turn = sum(message["role"] == "assistant" for message in asked["messages"])
        if refusal := self.refusals.pop((model, turn), None):
            return refusal
        said = self.scripts[model][turn]
        message = {"role": "assistant", "content": said if isinstance(said, str) else None}
        if not isinstance(said, str):
            message["tool_calls"] = [
                {"id": f"call_{random.getrandbits(64):x}", "index": at, "type": "function"}
                | {"function": {"name": name, "arguments": json.dumps(arguments)}}
                for at, (name, arguments) in enumerate(said)
            ]
        head = {"id": f"reply_{random.getrandbits(64):x}", "created": 1, "model": model}
        usage = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
        finish = "stop" if isinstance(said, str) else "tool_calls"
        if not asked.get("stream"):
            await self.call(f"{model} {turn}")
            choice = {"index": 0, "message": message, "finish_reason": finish}
            whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
            return httpx2.Response(200, json=whole)

        def chunk(delta, finish=None, **more):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            fields = head | {"object": "chat.completion.chunk", "choices": [choice], **more}
            return f"data: {json.dumps(fields)}\n\n".encode()

        async def chunks():
            if isinstance(said, str):
                yield chunk({"role": "assistant", "content": said[:5]})
                await asyncio.sleep(0.15)  # so that half a reply is stored before a kill
            await self.call(f"{model} {turn}")
            yield chunk({"content": said[5:]} if isinstance(said, str) else message)
            yield chunk({}, finish, usage=usage) + b"data: [DONE]\n\n"

        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=chunks())


def prose(seed):
    """About 1 KB that is like no other."""
    letters = random.Random(seed).choices("etaoinshrdlu  ", k=1000)
    return "".join(letters)
