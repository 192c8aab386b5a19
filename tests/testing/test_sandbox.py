import asyncio
import importlib
import itertools
import subprocess
import sys
import uuid
from dataclasses import dataclass, make_dataclass

import pytest

from handoff_mq import HandoffMQ, SerializationError, current
from handoff_mq.concurrency.tasks import cancel
from handoff_mq.inbox.inbox import Inbox
from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.steps import open_steps
from handoff_mq.testing import Crash, Sandbox
from tests.support.docs import python_blocks
from tests.support.two_ways import both_ways, consume, ending
from tests.support.waiting import until, until_status


def test_the_documented_tests_pass(tmp_path):
    (tmp_path / "example.py").write_text(python_blocks("docs/sending.md")[1])
    (tmp_path / "test_it.py").write_text(python_blocks("docs/testing.md")[0])
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=auto"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
    assert not list(tmp_path.glob("*.db"))


@pytest.mark.parametrize(
    ("when", "repeat", "calls", "reason"),
    [
        ("before", False, 1, None),
        ("during", True, 2, None),
        ("during", False, 1, "step_unknown"),
        ("after", False, 1, None),
    ],
)
def test_a_crash_at_a_step(mq, when, repeat, calls, reason):
    channel, onward, charged = mq.channel("c"), mq.channel("onward"), []

    @channel.consumer(max_attempts=1)
    def handle(state, ctx):
        ctx.send_on_complete(onward, state, key="k")
        ctx.step("charge", charged.append, state, repeat=repeat)

    with Sandbox(mq) as sandbox:
        sandbox.crash_at("charge", when)
        handoff = channel.send_sync((1, 2))
        sandbox.drain_sync()
        status = handoff.status_sync()
        assert (len(charged), status.reason, status.attempts) == (calls, reason, 2)
        assert sandbox.sent(onward) == ([] if reason else [(1, 2)])


async def test_a_publishers_caller_sees_the_crash(mq):
    channel, calls = mq.channel("c"), []

    @channel.publisher(key=str)
    async def publish(number):
        return await current().step("work", lambda: calls.append(1) or number)

    with Sandbox(mq) as sandbox:
        sandbox.crash_at("work", "after")
        with pytest.raises(Crash):
            await publish(7)
        assert (sandbox.sent(channel), await publish(7), calls) == ([], 7, [1])


async def test_duplicates_really_arrive_and_waits_can_be_skipped(mq, monkeypatch):
    channel, arrivals, receive = mq.channel("c"), [], Inbox.receive
    monkeypatch.setattr(Inbox, "receive", lambda *call: arrivals.append(1) or receive(*call))
    channel.consumer(backoff="1h")(lambda state, ctx: 1 / (ctx.attempt // 3))
    with Sandbox(mq) as sandbox:
        sandbox.duplicate_deliveries()
        handoff = await channel.send(0, delay="1d")
        await sandbox.drain()
        assert not arrivals
        await sandbox.drain(through_waits=True)
        assert (await handoff.result(timeout=0), len(arrivals)) == (1, 3)


@pytest.mark.parametrize("tenant", [None, "t"])
async def test_a_wait_that_ends_while_the_worker_stops_is_not_missed(mq, monkeypatch, tenant):
    channel, stop = mq.channel("c"), Supervisor.stop

    @channel.consumer
    async def handle(state, ctx):
        await ctx.sleep("nap", "1m")
        return state

    async def stop_after_a_last_deal(supervisor, grace):
        await cancel(supervisor._taking)
        sandbox.advance("2m")
        await supervisor._watcher.poll()
        await supervisor.worker.dispatcher.dealer.deal(supervisor.worker.admission.view.due())
        await stop(supervisor, grace)

    monkeypatch.setattr(Supervisor, "stop", stop_after_a_last_deal)
    with Sandbox(mq) as sandbox:
        handoff = await channel.send("awake", tenant=tenant)
        await sandbox.drain(through_waits=True)
        assert await handoff.result(timeout=0) == "awake"


async def test_skipped_waits_prune_nothing_until_the_test_moves_the_clock(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(days, ctx):
        await ctx.sleep("nap", f"{days}d")
        return days

    with Sandbox(mq) as sandbox:
        early, late = await channel.send(1), await channel.send(30)
        await sandbox.drain(through_waits=True)
        await sandbox.drain()
        assert [await one.result(timeout=0) for one in (early, late)] == [1, 30]
        sandbox.advance("1d")
        async with mq.running():
            await until_status(early, execution=None)
        assert sandbox.sent(channel) == [30]


async def test_its_assertions_can_fail_and_the_real_store_comes_back(mq):
    channel = mq.channel("c")
    real = await channel.send("real")
    with pytest.raises(AssertionError, match="'typo' never happened"), Sandbox(mq) as sandbox:
        sandbox.crash_at("typo")
        await channel.send("twice"), await channel.send("twice", key="k")
        sandbox.assert_sent(channel, "twice", key="k")
        for state in ("real", "twice"):
            with pytest.raises(AssertionError, match="times; it got"):
                sandbox.assert_sent(channel, state)
    assert (await real.status()).delivery == "pending"
    assert (await channel.handoff("k").status()).delivery is None


def test_it_needs_none_of_the_applications_servers():
    mq = HandoffMQ("postgresql://db.invalid/x", "amqp://mq.invalid", service="a", transit="s3://b")
    (channel := mq.channel("c")).consumer(lambda state: state)
    mq.on_alert((pages := []).append)
    with Sandbox(mq) as sandbox:
        handoff = channel.send_sync(1)
        sandbox.drain_sync()
        assert (handoff.result_sync(timeout=0), pages) == (1, [])


@pytest.mark.parametrize("repeat", [True, False])
@pytest.mark.parametrize("kind", ["handler", "publisher"])
async def test_a_crash_stops_the_parallel_steps_and_the_code_around_them(mq, kind, repeat):
    channel, started, effects = mq.channel("c"), [], []

    async def slow(name):
        started.append(name)
        if current().attempt == 1:
            await asyncio.sleep(30)
        effects.append((name, current().attempt))

    async def work(state):
        ctx = current()
        await asyncio.gather(
            ctx.step("quick", until, lambda: len(started) > 1, repeat=repeat),
            ctx.step("slow", slow, "step"),
            slow("no step"),
        )
        return state

    with Sandbox(mq) as sandbox:
        sandbox.crash_at("quick", "after")
        if kind == "handler":
            channel.consumer(max_attempts=1)(work)
            await channel.send(0)
            await sandbox.drain()
        else:
            publish = channel.publisher(key=str)(work)
            with pytest.raises(Crash):
                await publish(0)
            assert not asyncio.current_task().cancelling()
            await publish(0)
    assert sorted(effects) == [("no step", 2), ("step", 2)]
    assert not [task for task in asyncio.all_tasks() if "slow" in repr(task)]


def fails_in_a_task_group(state):
    raise ExceptionGroup("tools", [AssertionError("the total is wrong")])


@pytest.mark.parametrize("kind", ["handler", "sink"])
@pytest.mark.parametrize(
    "function", [fails_in_a_task_group, lambda state: pytest.fail("the total is wrong")]
)
def test_an_assertion_that_fails_in_a_handler_fails_the_test(mq, kind, function):
    target = mq.sink("s")(function) if kind == "sink" else mq.channel("c")
    if kind == "handler":
        target.consumer(function)
    with Sandbox(mq) as sandbox:
        target.send_sync(0)
        with pytest.raises((AssertionError, pytest.fail.Exception), match="total is wrong"):
            sandbox.drain_sync()


async def test_an_assertion_is_not_hidden_by_the_timeout_that_it_causes(mq):
    channel = mq.channel("c")

    @channel.consumer(backoff="1h")
    async def handle(state):
        assert state == "expected"

    with pytest.raises(AssertionError, match="expected"), Sandbox(mq):
        async with mq.running():
            handoff = await channel.send("other")
            await until_status(handoff, execution="waiting", attempts=1)
            await handoff.result(timeout=0)


async def test_an_assertion_in_a_step_is_not_hidden_by_a_siblings_error(mq, monkeypatch):
    # So that the attempt ends at the first moment that it can.
    monkeypatch.setattr(open_steps, "poll_pauses", lambda longest: itertools.repeat(0))
    channel = mq.channel("c")

    async def check(attempt):
        await asyncio.sleep(0.05)
        assert attempt == 2, "the first attempt"

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        flaky = ctx.step("flaky", lambda: 1 / (ctx.attempt - 1))
        await asyncio.gather(flaky, ctx.step("check", check, ctx.attempt))

    with Sandbox(mq) as sandbox, pytest.raises(AssertionError, match="the first attempt"):
        await channel.send(0)
        await sandbox.drain()


@dataclass
class Reply:
    text: str


def test_a_class_that_a_fresh_worker_would_lack_is_refused(mq, tmp_path, monkeypatch):
    (tmp_path / "late_replies.py").write_text(
        f"from {__name__} import Reply\nclass Late(Reply): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    channel = mq.channel("c", Reply)

    class Early(Reply): ...

    with Sandbox(mq):
        channel.send_sync(Early("fine"))
        with pytest.raises(SerializationError, match="made by a function"):
            channel.send_sync(make_dataclass("Made", [], bases=(Reply,))("no"))
    for _ in range(2):
        with Sandbox(mq), pytest.raises(SerializationError, match="first imported inside"):
            channel.send_sync(importlib.import_module("late_replies").Late("no"))
    channel.send_sync(sys.modules.pop("late_replies").Late("as the first release allowed"))


@pytest.mark.parametrize("replay", [True, False])
@both_ways
async def test_with_replay_a_sound_handler_is_called_twice_and_acts_once(mq, way, replay):
    calls, paid, onward = [], [], mq.channel("onward")

    async def handle(state, ctx):
        calls.append(ctx.attempt)
        await ctx.step("pay", paid.append, (ctx.uuid("pay"), ctx.now()), repeat=False)
        ctx.send_on_complete(onward, state)
        return state

    channel = consume(mq, way, handle, max_attempts=1)
    with Sandbox(mq, replay=replay) as sandbox:
        handoffs = [await channel.send(number) for number in range(2)]
        await sandbox.drain()
        assert [await ending(one) for one in handoffs] == sorted(sandbox.sent(onward)) == [0, 1]
    assert (len(calls), len(paid)) == (4 if replay else 2, 2)


@pytest.mark.parametrize("replay", [True, False])
@both_ways
async def test_only_with_replay_is_a_fresh_id_in_a_steps_arguments_found(mq, way, replay):
    async def handle(state, ctx):
        await ctx.step("pay", str, uuid.uuid4())

    channel = consume(mq, way, handle)
    with Sandbox(mq, replay=replay) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain()
        assert await ending(handoff) == ("step_mismatch" if replay else None)


@both_ways
async def test_the_tries_of_a_step_cost_no_time(mq, way):
    tries = itertools.count()

    async def handle(state, ctx):
        return await ctx.step("call", lambda: 1 / next(tries), max_attempts=2)

    channel = consume(mq, way, handle, backoff="1h")
    with Sandbox(mq) as sandbox:
        handoff = await channel.send(0)
        await sandbox.drain()
        assert await ending(handoff) == 1
