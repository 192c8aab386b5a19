"""Answers the Responses API from a script, and plays an agent bare or in a handler."""

import asyncio
import json

import httpx2
from agents import Agent, OpenAIResponsesModel, Runner, set_tracing_disabled

from handoff_mq.integrations import openai_agents
from handoff_mq.integrations.runs import NOT_IN_TIME
from tests.frameworks.comparison import Scene
from tests.frameworks.provider import World

set_tracing_disabled(True)

HANGS = "hangs"


def call(name, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def text(said):
    content = [{"type": "output_text", "text": said, "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content}


def events(*each):
    body = "".join(
        f"data: {json.dumps(e | {'sequence_number': n})}\n\n" for n, e in enumerate(each)
    )
    return httpx2.Response(200, text=body, headers={"content-type": "text/event-stream"})


def delta(said):
    place = {"item_id": "m", "output_index": 0, "content_index": 0, "logprobs": []}
    return {"type": "response.output_text.delta", "delta": said, **place}


def reply(id="r", output=(), **more):
    details = {"input_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 0}}
    details |= {"output_tokens_details": {"reasoning_tokens": 2}}
    usage = {"input_tokens": 5, "output_tokens": 7, "total_tokens": 12, **details}
    fixed = {"object": "response", "created_at": 1, "model": "m", "parallel_tool_calls": True}
    return (
        fixed
        | {"id": id, "output": output, "usage": usage, "tools": [], "tool_choice": "auto"}
        | more
    )


class Stage(World):
    """Each request takes the next reply of its model, so one that is made again shows at once.

    A reply is text, an item, a list of items, an HTTP response, or `HANGS`.
    """

    def __init__(self, is_durable=True, **scripts):
        super().__init__({model: list(script) for model, script in scripts.items()})
        self.is_durable, self.conversations, self.shown = is_durable, {}, []
        self.sends_only_items = False

    def agent(self, name="boss", kind=Agent, **options):
        return kind(name, model=OpenAIResponsesModel(name, self.client()), **options)

    def does(self, name, value=None):
        """A callback that is logged, and gives `value`."""

        def callback(*_):
            self.calls.append(name)
            return value

        return callback

    def once(self, name, first, later):
        """A policy that changes its mind."""
        return lambda *_: self.does(name, later if name in self.calls else first)()

    def scene(self, agent, *, answer=True, stream=False, fresh=dict, sees=None, **options):
        """`fresh` makes the options that a handler would make anew, such as a context."""

        async def play():
            try:
                result = await self.run(agent, answer, stream, **options, **fresh())
            except Exception as error:
                if type(error).__module__.partition(".")[0] != "agents":
                    raise
                return type(error).__name__
            wrapper, items = result.context_wrapper, result.to_input_list()
            verdicts = [*result.input_guardrail_results, *result.output_guardrail_results]
            details = items, wrapper.usage, result.last_agent.name, [v.output for v in verdicts]
            return result.final_output, wrapper.context, details

        async def observe():
            seen = sees and await sees()
            return {"calls": sorted(self.calls), "requests": self.requests, "seen": seen}

        return Scene(
            play, observe, lambda _: answer, (lambda: "".join(self.shown)) if stream else None
        )

    async def run(self, agent, answer=True, stream=False, approval_timeout=None, **options):
        input = options.pop("input", "Go.")
        if self.is_durable:
            options |= {"stream": stream, "approval_timeout": approval_timeout}
            return await openai_agents.run(agent, input, **options)
        while (result := await self._bare(agent, input, stream, options)).interruptions:
            input, _ = result.to_state(), options.pop("context", None)
            for item in result.interruptions:
                if answer is True:
                    input.approve(item)
                else:
                    reason = answer["reason"] if isinstance(answer, dict) else answer
                    input.reject(
                        item, rejection_message=NOT_IN_TIME if answer is None else reason or None
                    )
        return result

    async def _bare(self, agent, input, stream, options):
        if not stream:
            return await Runner.run(agent, input, **options)
        result, said = Runner.run_streamed(agent, input, **options), []
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                said.append(event.data.delta)
        self.shown += said
        return result

    async def _respond(self, request):
        asked = json.loads(request.content or "{}")
        if "/conversations" in request.url.path:
            return self._converse(request, asked)
        asked.pop("prompt_cache_key", None)  # it is random
        self.requests.append(asked)
        if request.url.path.endswith("/compact"):
            summary = {"type": "compaction", "id": "c", "encrypted_content": "In short."}
            return httpx2.Response(200, json=reply(output=[summary], object="response.compaction"))
        script = self.scripts[asked["model"]]
        said, id = script.pop(0), f"{asked['model']}{len(script)}"
        if said == HANGS:
            await asyncio.sleep(30)
        if isinstance(said, httpx2.Response):
            return said
        items = (
            [text(said)] if isinstance(said, str) else said if isinstance(said, list) else [said]
        )
        items = [
            {"id": f"{id}_{n}", "status": "completed"}
            | ({"call_id": f"call_{id}_{n}"} if item["type"].endswith("_call") else {})
            | item
            for n, item in enumerate(items)
        ]
        if not asked.get("stream"):
            return httpx2.Response(200, json=reply(id, items))
        return events(
            {"type": "response.created", "response": reply(id)},
            *map(delta, (said[:2], said[2:]) if isinstance(said, str) else ()),
            *({"type": "response.output_item.done", "output_index": 0, "item": i} for i in items),
            {
                "type": "response.completed",
                "response": reply(id, items * (not self.sends_only_items)),
            },
        )

    def _converse(self, request, asked):
        if request.url.path.endswith("/conversations"):
            self.conversations[id := f"conv_{len(self.conversations)}"] = []
            return httpx2.Response(200, json={"id": id, "object": "conversation", "created_at": 1})
        items = self.conversations[request.url.path.split("/")[-2]]
        items += asked.get("items", ())
        data = [item | {"id": f"i{n}"} for n, item in enumerate(items)]
        data = data[::-1] if "desc" in str(request.url) else data
        return httpx2.Response(200, json={"object": "list", "data": data, "has_more": False})
