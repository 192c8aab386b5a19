"""What holds for every framework."""

import asyncio
import contextvars
import importlib
import json
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest

from tests.frameworks import killing
from tests.frameworks.provider import ANSWER, World
from tests.support.docs import ROOT
from tests.support.waiting import failure, result, until

NAMES = ("pydantic_ai", "langgraph", "openai_agents")


@pytest.fixture(params=NAMES)
def framework(request):
    return importlib.import_module(f"tests.frameworks.with_{request.param}")


@pytest.mark.new_interpreters
@pytest.mark.parametrize("name", NAMES)
async def test_a_kill_in_each_call_repeats_only_that_call(app, name):
    process = app.python("-m", "tests.frameworks.killing", name, PYTHONPATH=str(ROOT))
    await until(lambda: process.poll() is not None, 170)
    for fatal, stream in killing.windows():
        folder = app.folder / f"{fatal} {stream}"
        calls = Counter((folder / "calls").read_text().splitlines())
        answer, text = json.loads((folder / "ending").read_text())
        if fatal == "refund":
            assert answer.startswith("step_unknown") and calls == Counter(killing.CALLS[:-1])
            continue
        assert (answer, calls) == (ANSWER, Counter([*killing.CALLS, fatal])), fatal
        assert text.removeprefix("It is fair.") == ANSWER * stream, fatal


async def test_an_approval_suspends_the_handler_and_can_be_refused(mq, framework):
    world, channel = World(), mq.channel("c")
    ask = framework.support(world)
    channel.consumer(max_attempts=1)(lambda question: asyncio.run(ask(question)))
    handoff = await channel.send("Refund me.")
    await asyncio.wait_for(mq.drain(), 45)
    [wait] = await handoff.waits()
    assert (await mq.admin.signal(handoff.id, wait.name, "false")).outcome == "done"
    await mq.drain()
    assert (await result(handoff))[0] == ANSWER
    assert sorted(world.calls) == sorted(set(killing.CALLS) - {"refund"})


async def test_100_turns_store_at_most_three_times_the_conversation(mq, store_url, framework):
    turns = [[("lookup", {"what": str(number)})] for number in range(100)]
    channel = mq.channel("c")
    channel.consumer(max_attempts=1)(framework.support(World({"boss": [*turns, ANSWER]})))
    handoff = await channel.send("Look it all up.")
    await mq.drain()
    _, conversation = await result(handoff)
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as db:
        sizes = "length(id) + length(name) + length(data)"
        [(stored,)] = db.execute(f"SELECT sum({sizes}) FROM {mq._engine.settings.namespace}_parts")
    print(f"{framework.__name__} stores {stored / conversation:.2f} times {conversation:,} bytes")
    assert conversation > 100_000 and stored <= 3 * conversation


async def test_runs_are_recognised_in_any_order(mq, framework):
    async def answer_in_turn(name):
        world.scripts["boss"] = [f"answer {len(world.calls)}"]

    world, channel, seen = World({"boss": ["answer 0"]}, answer_in_turn), mq.channel("c"), []
    ask = framework.support(world)

    async def branch(question, seconds):
        await asyncio.sleep(seconds)
        return await ask(question)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        first = await ask("The first question.")
        pauses = (0, 0.5) if ctx.attempt == 1 else (0.5, 0)
        both = await asyncio.gather(*map(branch, "ab", pauses))
        seen.append([answer for answer, _ in (first, *both)])
        assert ctx.attempt > 1

    await channel.send(0)
    await mq.drain()
    assert seen == [["answer 0", "answer 1", "answer 2"]] * 2 and len(world.calls) == 3


@pytest.mark.parametrize("is_strict", [True, False])
async def test_a_run_with_another_prompt_gets_the_record_only_by_name(mq, framework, is_strict):
    world, channel = World({"boss": ["An answer."]}), mq.channel("c")
    ask = framework.support(world)

    @channel.consumer(backoff=0, strict_steps=is_strict)
    async def handle(state, ctx):
        answer, _ = await ask(f"It is attempt {ctx.attempt}.")
        assert ctx.attempt > 1
        return answer

    handoff = await channel.send(0)
    await mq.drain()
    if is_strict:
        dead = await failure(handoff)
        assert dead.reason == "step_mismatch" and "`input`" in dead.detail
        await mq.admin.replay(handoff.id, accept_changes=True)
        await mq.drain()
    assert (await result(handoff), len(world.calls)) == ("An answer.", 1)


@pytest.mark.parametrize("is_in_a_scope", [True, False])
async def test_a_retry_may_skip_only_a_run_that_has_a_name_of_its_own(mq, framework, is_in_a_scope):
    world, channel = World({"boss": ["An answer."]}), mq.channel("c")
    ask = framework.support(world)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        if ctx.attempt == 1:
            with ctx.scope("order 1") if is_in_a_scope else nullcontext():
                await ask("What of it?")
            raise ConnectionError

    handoff = await channel.send(0)
    await mq.drain()
    assert (await handoff.status()).reason == (None if is_in_a_scope else "step_mismatch")


@pytest.mark.parametrize("how", ["with the context", "in a step", "bare"])
async def test_runs_in_a_thread_pool_are_recorded_or_refused(mq, framework, how):
    world, channel = World({"boss": ["An answer."]}), mq.channel("c")
    ask = framework.support(world)

    def answer(question):
        return asyncio.run(ask(question))[0]

    def answer_both():
        with ThreadPoolExecutor(2) as pool:
            if how != "with the context":
                return list(pool.map(answer, "ab"))
            jobs = [pool.submit(contextvars.copy_context().run, answer, q) for q in "ab"]
        return [job.result() for job in jobs]

    @channel.consumer(backoff=0, max_attempts=2)
    def handle(_, ctx):
        answers = ctx.step("both", answer_both) if how == "in a step" else answer_both()
        assert ctx.attempt > 1
        return answers

    handoff = await channel.send(None)
    await mq.drain()
    if how == "bare":
        assert "copy_context().run" in (await failure(handoff)).detail and not world.calls
    else:
        assert (await result(handoff), len(world.calls)) == (["An answer."] * 2, 2)


async def test_a_loop_that_resumes_from_its_checkpoint_makes_new_runs(mq, framework):
    world, channel = World({"boss": ["An idea."]}), mq.channel("c")
    ask = framework.support(world)

    @channel.consumer(backoff=0)
    async def handle(done, ctx):
        while done < 3:
            await ask("Think of something.")
            assert (done, ctx.attempt) != (1, 1)
            await ctx.checkpoint(done := done + 1)

    handoff = await channel.send(0)
    await mq.drain()
    await result(handoff)
    assert len(world.calls) == 3


async def test_a_run_from_before_the_checkpoint_is_replayed_under_the_same_state(mq, framework):
    world, channel = World({"boss": ["An idea."]}), mq.channel("c")
    ask = framework.support(world)

    @channel.consumer
    async def handle(state, ctx):
        idea, _ = await ask("Think of something.")
        await ctx.step("note", str, idea)
        await ctx.checkpoint(state)
        await ctx.wait("go")
        return idea

    handoff = await channel.send(0)
    await mq.drain()
    await handoff.signal("go")
    await mq.drain()
    assert (await result(handoff), len(world.calls)) == ("An idea.", 1)
