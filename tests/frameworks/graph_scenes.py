"""What the comparisons of graphs share: a world, a bare run, and a crash after each log record."""

import asyncio
import json
from collections import Counter
from functools import partial

import httpx2
from langchain_core.messages import BaseMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from handoff_mq.concurrency import bridge
from handoff_mq.integrations import langgraph
from handoff_mq.integrations.langgraph.callbacks import following
from handoff_mq.integrations.langgraph.log import EntryKind, Log
from tests.frameworks.comparison import Scene
from tests.frameworks.provider import World

THREAD = {"configurable": {"thread_id": "ann"}}
GO = {"messages": [("user", "Go.")]}


class Shop(World):
    """A model's script may be a function of how often it has been asked."""

    def __init__(self, **scripts):
        super().__init__(scripts)
        self._plans, self._asked = dict(scripts), Counter()

    def model(self, name="boss"):
        blocking = httpx2.Client(transport=httpx2.MockTransport(self._respond_at_once))
        clients = {"http_client": blocking, "http_async_client": self.http_client()}
        return ChatOpenAI(model=name, api_key="test", max_retries=0, **clients)

    def reply(self, state):
        return {"messages": [self.model().invoke(state["messages"])]}

    def tool(self, name, *, fails=0):
        def act(cents: int = 0) -> str:
            self.calls.append(f"{name} {cents}")
            if self.calls.count(f"{name} {cents}") <= fails:
                raise ConnectionError("reset")
            return "done"

        return tool(name, description="Acts.")(act)

    def _respond_at_once(self, request):
        async def whole():
            response = await self._respond(request)
            content = await response.aread()
            return httpx2.Response(response.status_code, headers=response.headers, content=content)

        return bridge.on_own_loop(whole)

    async def _respond(self, request):
        name = json.loads(request.content)["model"]
        if callable(plan := self._plans[name]):
            self._asked[name] += 1
            if isinstance(said := plan(self._asked[name]), httpx2.Response):
                self.requests.append(json.loads(request.content))
                self.calls.append(f"{name} fails")
                return said
            self.scripts[name] = [said] * 9
        return await super()._respond(request)


def outage():
    return httpx2.Response(500, json={"error": {"message": "Down."}})


def plain(value):
    """Without the ids that are fresh in each run."""
    if isinstance(value, BaseMessage):
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        text = value.text.partition(" with id ")[0]
        return value.type, text, calls, getattr(value, "usage_metadata", None)
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items() if not key.endswith("_at")}
    return [plain(one) for one in value] if type(value) is list else value


def scene(shop, is_durable, graph, *inputs, answer=None, signal=None, stream=False, **options):
    """Runs the graph on each input. `signal` is what a person sends in place of `answer`."""
    has_thread, shown = graph.checkpointer is not None, []
    config = options.pop("config", THREAD if has_thread else None)

    async def bare(input, start=config):
        paused = (
            graph if has_thread or not answer else graph.copy({"checkpointer": InMemorySaver()})
        )
        while True:
            output = await paused.ainvoke(input, start or THREAD, **options)
            if not (isinstance(output, dict) and (asked := output.get("__interrupt__"))):
                return output
            input, start = Command(resume={one.id: answer(one.value) for one in asked}), None

    async def play():
        if is_durable:
            run = partial(langgraph.run, graph, config=config, stream=stream, **options)
            return [plain(await run(input)) for input in inputs or [GO]]
        shown.extend(outputs := [await bare(input) for input in inputs or [GO]])
        return plain(outputs)

    async def observe():
        history = [one async for one in graph.aget_state_history(THREAD)] if has_thread else []
        return sorted(shop.calls), [(plain(one.values), one.next) for one in history]

    def streamed():
        return "".join(one.text for one in shown[-1]["messages"] if one.type == "ai")

    return Scene(play, observe, signal or answer, streamed if stream else None)


def crash_after_every_log_record(monkeypatch):
    """But not while another call is between its effect and its record. Returns the crashes."""
    append, crashes = Log.append, set()

    def crashing(log, what, record, *more):
        written, nodes, attempt = (
            append(log, what, record, *more),
            following.get(),
            log._run.attempt,
        )
        key = log._run.name, record._replace(task="") if record.kind == EntryKind.MARK else record

        async def then_crash():
            await asyncio.wrap_future(written)
            calls = list(nodes.under_way) if nodes else []
            others = [call for call in calls if " ".join(call) != record.task or not record.data]
            if key not in crashes and all(task[-12:] in record.namespace for task, _ in others):
                crashes.add(key)
                await attempt.progress.observer.at_step(attempt.lease, what, "after")

        return bridge.submit(then_crash())

    monkeypatch.setattr(Log, "append", crashing)
    return crashes
