"""What the scenarios for pydantic-ai are made of."""

import json
from collections import Counter

from pydantic_ai import Agent, DeferredToolResults, PartDeltaEvent, PartStartEvent, TextPart
from pydantic_ai import ToolDenied as Denied
from pydantic_ai.capabilities import HandleDeferredToolCalls

from handoff_mq.integrations.pydantic_ai import Durable
from tests.frameworks.comparison import Scene
from tests.frameworks.provider import World
from tests.frameworks.with_pydantic_ai import model

SCENARIOS = {}
REFUND = [("refund", {"cents": 40})]


class Desk(World):
    """A world for one scenario. Its `calls` are the effects, and each function that was asked."""

    def __init__(self, is_durable, scripts, answer):
        super().__init__(scripts)
        self.is_durable, self.answer, self.shown = is_durable, answer, ""
        self.hidden = Counter()

    def first(self, what):
        """True only the first time, like a setting that is changed before every replay."""
        self.calls.append(what)
        return self.calls.count(what) == 1

    def first_unseen(self, what):
        """For a hook, which a replay may ask again."""
        self.hidden[what] += 1
        return self.hidden[what] == 1

    def agent(self, name="boss", *capabilities, durable=None, **options):
        """The bare agent has no `Durable`, and its person answers on the spot."""
        last = Durable(**durable or {}) if self.is_durable else HandleDeferredToolCalls(self._ask)
        chosen = model(self, name) if isinstance(name, str) else name
        return Agent(chosen, capabilities=[*capabilities, last], **options)

    def _ask(self, ctx, requests):
        said = Denied(self.answer) if isinstance(self.answer, str) else self.answer
        approvals = {call.tool_call_id: said for call in requests.approvals}
        calls = {call.tool_call_id: self.answer for call in requests.calls}
        return DeferredToolResults(approvals=approvals, calls=calls)

    async def show(self, ctx, events):
        """A bare reader, who keeps the text of the last reply."""
        async for event in events:
            if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                self.shown = event.part.content
            elif isinstance(event, PartDeltaEvent):
                self.shown += getattr(event.delta, "content_delta", "")

    async def observe(self):
        asked = [
            [r["model"], r.get("tools"), [(m["role"], m.get("content")) for m in r["messages"]]]
            for r in self.requests
        ]
        return Counter(self.calls), sorted(map(json.dumps, asked))


def scenario(*script, answer=True, has=(), lacks=(), streams=False, **scripts):
    """Registers a function from a `Desk` to a function that runs its agent.

    The effects, requests and output must hold each text that it `has`, and none that it `lacks`.
    """

    def register(build):
        def scene(is_durable):
            desk = Desk(is_durable, {"boss": script, **scripts}, answer)
            run = build(desk)

            async def play():
                result = await run()
                if not hasattr(result, "all_messages"):
                    return result
                parts = [part for message in result.all_messages() for part in message.parts]
                said = [(part.part_kind, getattr(part, "content", None)) for part in parts]
                return result.output, result.usage, said

            shown = (lambda: desk.shown) if streams else None
            return Scene(play, desk.observe, lambda _: answer, shown)

        SCENARIOS[build.__name__] = scene, has, lacks
        return build

    return register
