"""What a run of the Agents SDK refuses, and how it goes on after a failure or a deploy."""

import asyncio
from functools import partial

import agents
import httpx2
import pytest
from agents import ModelSettings, RunConfig, RunHooks, Runner, SQLiteSession, function_tool
from agents.run_internal import run_loop
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Memory

from handoff_mq import RetryAfter
from handoff_mq.integrations import openai_agents
from handoff_mq.integrations.openai_agents import models
from handoff_mq.testing import Sandbox
from tests.frameworks.openai_agents_parts import (
    RETRY,
    Verdict,
    native,
    plain,
    whole_and_streamed,
)
from tests.frameworks.openai_agents_world import Stage, call, delta, events, reply, text
from tests.support.waiting import failure, result


async def handled(mq, play, answer=True, between=None):
    """The handoff, once each approval has been answered. `between` comes before each answer."""

    @(channel := mq.channel("c")).consumer(backoff=0, max_attempts=3)
    async def handle(_):
        return str(getattr(await play(), "final_output", None))

    sent = await channel.send(None)
    await mq.drain()
    for wait in await sent.waits():
        await (between() if between else asyncio.sleep(0))
        await sent.signal(wait.name, answer)
        await mq.drain()
    return sent


class Watching(RunHooks):
    async def on_llm_end(self, context, agent, response):
        pass


@whole_and_streamed
@pytest.mark.parametrize(
    "fault", ["malformed", "declined", "no such tool", "500", "500 after retries"]
)
async def test_a_failed_attempt_asks_the_model_again(mq, fault, stream):
    declined = text("") | {"content": [{"type": "refusal", "refusal": "No."}]}
    bad = {"malformed": ["{"], "declined": [declined], "no such tool": [call("steal")]}.get(fault)
    bad = bad or [httpx2.Response(500, json={}) for _ in range(3 if "retries" in fault else 1)]
    stage, session = Stage(boss=[call("refund"), *bad, '{"is_fine": true}']), SQLiteSession("s")
    settings = ModelSettings(retry=RETRY(policy=lambda _: "retries" in fault))
    boss = stage.agent(tools=[plain(stage)], output_type=Verdict, model_settings=settings)
    play = partial(openai_agents.run, boss, "Go.", stream=stream, session=session, hooks=Watching())
    assert await result(await handled(mq, play)) == "is_fine=True"
    assert stage.calls == ["refund"] and len(await session.get_items()) == 4


@pytest.mark.parametrize("change", ["name", "tool", "session"])
async def test_a_deploy_that_a_waiting_run_does_not_fit_repeats_nothing(mq, change):
    stage = Stage(boss=[call("charge"), call("ship"), call("charge"), "Done."])
    boss = stage.agent(tools=[plain(stage, "charge"), plain(stage, "ship", needs_approval=True)])
    session = SQLiteSession("ann")

    async def deploy():
        boss.name = "chief" if change == "name" else boss.name
        boss.tools = boss.tools[change == "tool" :]
        session.session_id = "bob" if change == "session" else session.session_id

    sent = await handled(mq, lambda: openai_agents.run(boss, "Go.", session=session), True, deploy)
    assert (await failure(sent)).reason == (
        "handler_failed" if change == "tool" else "step_mismatch"
    )
    assert stage.calls == ["charge"] and len(stage.requests) == 2


@pytest.mark.parametrize("what", ["Handoff", "ComputerTool", "SandboxAgent", "Memory"])
async def test_what_cannot_be_recorded_is_refused_before_the_first_call(mq, what):
    stage = Stage(boss=["Done."])
    options = {
        "Handoff": {"handoffs": [agents.Handoff("route", "", {}, stage.does("route"), "any")]},
        "ComputerTool": {"tools": [agents.ComputerTool(stage.does("boot"))]},
        "SandboxAgent": {"kind": SandboxAgent, "capabilities": []},
        "Memory": {"kind": SandboxAgent, "capabilities": [Memory()]},
    }[what]
    boss = stage.agent(handoffs=[stage.agent("clerk", **options)])
    config = RunConfig(sandbox=SandboxRunConfig() if what == "SandboxAgent" else None)
    sent = await handled(mq, lambda: openai_agents.run(boss, "Go.", run_config=config))
    assert what in (await failure(sent)).detail and (await sent.status()).attempts == 1
    assert not stage.requests and not stage.calls


@pytest.mark.parametrize("kind", ["shell", "local shell", "custom", "patch", "computer", "agent"])
async def test_a_tool_of_any_kind_that_must_not_repeat_is_not_after_a_crash(mq, kind):
    stage = Stage(clerk=[call("refund")])
    clerk = stage.agent("clerk", tools=[plain(stage)]).as_tool("clerk", "")
    tool, item = (clerk, call("clerk", input="Pay.")) if kind == "agent" else native(stage, kind)
    tool.needs_approval, stage.scripts["boss"] = False, [item]
    boss = stage.agent(tools=[openai_agents.tool(tool, repeat=False)])
    step = f"{tool.name}-{'create_file' if kind == 'patch' else 'call_boss0_0'}"
    with Sandbox(mq) as sandbox:
        inner = "/turn-1/refund-call_clerk0_0" * (kind == "agent")
        sandbox.crash_at(f"boss#1/turn-1/{step}{inner}", when="during")
        sent = await handled(mq, lambda: openai_agents.run(boss, "Go."))
        await sandbox.drain(through_waits=True)
        assert (await failure(sent)).reason == "step_unknown"


@pytest.mark.parametrize("kind", ["error", "response.failed"])
async def test_a_refusal_inside_a_stream_is_a_retry_after(mq, kind):
    account = {"code": "rate_limit_exceeded", "message": "Try again in 37s."}
    event = account if kind == "error" else {"response": reply(error=account)}
    stage, asked = Stage(boss=[events(delta("Hel"), {"type": kind, **event})]), []

    async def play():
        try:
            await openai_agents.run(stage.agent(), "Go.", stream=True)
        except RetryAfter as later:
            asked.append(later.seconds)

    await result(await handled(mq, play))
    assert asked == [37]


async def test_on_stream_does_not_hear_a_recorded_reply_again(mq):
    stage = Stage(boss=[call("clerk", input="Pay."), call("refund"), "Done."], clerk=["Paid."])
    heard = []

    def listen(told):
        event = told["event"]
        heard.append(getattr(getattr(event, "data", None), "delta", getattr(event, "name", None)))

    clerk = stage.agent("clerk").as_tool("clerk", "", on_stream=listen)
    boss = stage.agent(tools=[clerk, plain(stage, needs_approval=True)])
    assert await result(await handled(mq, lambda: openai_agents.run(boss, "Go."))) == "Done."
    assert list(filter(None, heard)) == ["Pa", "id.", "message_output_created"]


async def test_compaction_after_a_wait_keeps_what_another_run_added_meanwhile(mq):
    stage, stored = Stage(boss=[call("refund"), "Done."]), SQLiteSession("s")
    boss = stage.agent(tools=[plain(stage, needs_approval=True)])
    other = {"role": "user", "content": "Meanwhile."}

    def play():
        session = agents.OpenAIResponsesCompactionSession(
            "s", stored, client=stage.client(), should_trigger_compaction=lambda _: True
        )
        return openai_agents.run(boss, "Go.", session=session)

    await result(await handled(mq, play, True, lambda: stored.add_items([other])))
    assert other in await stored.get_items()


async def test_a_run_goes_on_from_a_state_that_was_saved_outside(mq):
    stage = Stage(boss=[call("charge"), call("ship"), "Done."])
    boss = stage.agent(tools=[plain(stage, one, needs_approval=True) for one in ("charge", "ship")])
    saved = (await Runner.run(boss, "Go.")).to_state().to_json()

    async def play():
        state = await agents.RunState.from_json(boss, saved)
        state.approve(state.get_interruptions()[0])
        return await openai_agents.run(boss, state)

    assert await result(await handled(mq, play)) == "Done."
    assert stage.calls == ["charge", "ship"]


async def test_a_tool_that_leaves_what_cannot_be_stored_in_the_context_is_a_dead_letter(mq):
    stage = Stage(boss=[call("lock"), "Done."])

    @function_tool
    async def lock(context: agents.RunContextWrapper) -> None:
        context.context["lock"] = asyncio.Lock()

    boss = stage.agent(tools=[lock])
    sent = await handled(mq, lambda: openai_agents.run(boss, "Go.", context={}))
    assert "has changed `context`" in (await failure(sent)).detail
    assert (await sent.status()).attempts == 1


def test_an_sdk_that_lacks_a_hook_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(run_loop, "get_response_with_retry", lambda get_response: None)
    with pytest.raises(ImportError, match=r"get_response_with_retry\(get_response, timeout\)"):
        models.install()
