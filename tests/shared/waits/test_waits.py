"""`ctx.wait` and `ctx.sleep`, signals, and when a handler is suspended."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import attrs
import pydantic
import pytest

from handoff_mq import ConfigError, Context, SerializationError, current
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


@dataclass
class Decision:
    approved: bool
    amount: Decimal = Decimal(0)


class Positive(pydantic.BaseModel):
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def _is_positive(cls, number):
        assert number > 0, "it must be positive"
        return number


@attrs.define
class Vote:
    yes: bool


def suspended(handoff):
    return until_status(handoff, execution="suspended")


async def test_a_wait_holds_nothing_and_uses_no_attempt(mq):
    channel, calls, paid = mq.channel("c"), [], []

    @channel.consumer(concurrency=1, max_attempts=1)
    async def handle(state, ctx):
        calls.append((state, ctx.attempt))
        await ctx.step("quote", paid.append, state)
        decision = await ctx.wait("approval", Decision, timeout="3d", prompt={"for": state})
        return decision.amount

    async with mq.running():
        handoffs = [await channel.send(n) for n in range(12)]
        for handoff in handoffs:
            await suspended(handoff)
        [wait] = await handoffs[3].waits()
        assert (wait.name, wait.kind, wait.prompt) == ("approval", "signal", {"for": 3})
        assert wait.until - wait.since == timedelta(days=3)
        assert not mq._engine.leases._leases
        for n, handoff in enumerate(handoffs):
            assert await handoff.signal("approval", Decision(True, Decimal(n))) is True
        assert [await result(handoff) for handoff in handoffs] == list(range(12))
    assert sorted(calls) == sorted([(n, 1) for n in range(12)] * 2)
    assert sorted(paid) == list(range(12))
    assert (await handoffs[0].status()).attempts == 1
    assert await handoffs[0].waits() == []
    assert await handoffs[0].signal("other") is False


async def test_a_def_handler_is_suspended_too(mq):
    channel, calls = mq.channel("c"), []

    @channel.consumer
    def handle(state, ctx):
        calls.append(state)
        try:
            first = ctx.wait("first", int)
        except Exception:
            return "caught"
        ctx.sleep("pause", "300ms")
        return [first, asyncio.run(on_its_own_loop())]

    async def on_its_own_loop():
        return await current(Context).wait("second")

    async with mq.running():
        await suspended(handoff := await channel.send(0))
        assert await asyncio.to_thread(handoff.signal_sync, "first", 1)
        await until(lambda: len(calls) == 3)
        await suspended(handoff)
        assert [wait.name for wait in await asyncio.to_thread(handoff.waits_sync)] == ["second"]
        assert await handoff.signal("second", ("a", 2))
        assert await result(handoff) == [1, ("a", 2)]


async def test_an_early_signal_is_kept_and_the_first_wins(mq):
    channel, calls = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        calls.append(state)
        return await ctx.wait("go", timeout=0)

    assert await channel.handoff("unsent").signal("go", "before the send", early=True)
    handoffs = [await channel.send(key, key=key) for key in ("unsent", "unaccepted")]
    assert await handoffs[1].signal("go", "before the inbox")
    assert [await handoff.signal("go", "second") for handoff in handoffs] == [False, False]
    await mq.drain()
    assert [await result(handoff) for handoff in handoffs] == [
        "before the send",
        "before the inbox",
    ]
    assert len(calls) == 2


async def test_of_many_signals_at_once_one_wins(make_mq):
    channels = [make_mq().channel("c") for _ in range(3)]
    mq = make_mq()
    mq.channel("c").consumer(lambda state, ctx: ctx.wait("go", int))
    async with mq.running():
        await suspended(handoff := await channels[0].send(0, key="k"))
        signals = (channels[n % 3].handoff("k").signal("go", n) for n in range(12))
        won = await asyncio.gather(*signals)
        assert won.count(True) == 1
        assert await result(handoff) == won.index(True)


async def test_a_timeout_is_final(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        try:
            return await ctx.wait("approval", timeout="300ms")
        except TimeoutError as error:
            return [str(error), await ctx.wait("escalation")]

    async def is_escalated():
        return [wait.name for wait in await handoff.waits()] == ["escalation"]

    async with mq.running():
        handoff = await channel.send(0)
        await until(is_escalated)
        assert await handoff.signal("approval", "late") is False
        await suspended(handoff)
        assert await handoff.signal("escalation", "boss")
        assert await result(handoff) == ["no signal 'approval' within 300ms", "boss"]


async def test_a_signal_is_too_late_even_if_no_worker_has_seen_the_timeout(mq):
    channel = mq.channel("c")
    channel.consumer(max_attempts=1)(lambda state, ctx: ctx.wait("go", timeout="1s"))
    handoff = await channel.send(0)
    await mq.drain()
    for wait in await handoff.waits():
        await until(lambda wait=wait: datetime.now(UTC) > wait.until + timedelta(seconds=0.01))
    assert await handoff.signal("go") is False
    await mq.drain()
    assert "TimeoutError" in (await failure(handoff)).detail

    assert (await mq.admin.replay(handoff.id, rerun_steps=["go"])).outcome == "done"
    async with mq.running():
        await until(handoff.waits)
        assert await handoff.signal("go", "second chance")
        assert await result(handoff) == "second chance"


async def test_a_misfit_that_its_caller_could_not_know_of_is_set_aside(mq):
    channel = mq.channel("c")

    class Local(Positive):
        """No signaller can import it, so only the worker runs its validator."""

    channel.consumer(lambda state, ctx: ctx.wait("approval", Local).number)
    handoff = await channel.send(0)
    assert await handoff.signal("approval", Vote(True))
    await mq.drain()
    assert await handoff.signal("approval", {"number": -1})
    await mq.drain()
    report = await mq.admin.show(handoff.id, state=True)
    assert report["status"] == "suspended"
    assert "must be positive" in report["waits"][0]["problem"]
    assert [signal["outcome"] for signal in report["signals"]] == ["set aside"] * 2
    assert report["signals"][1]["value"] == {"number": -1}
    history = [event["detail"] for event in report["execution"]["history"]]
    assert any("expected Local, found Vote" in detail for detail in history)
    assert await handoff.signal("approval", Local(number=1))
    assert await handoff.signal("approval", Local(number=2)) is False
    await mq.drain()
    assert await result(handoff) == 1


@pytest.mark.parametrize(
    ("hint", "wrong", "right", "value"),
    [
        (
            Decision,
            '{"approved": "yes"}',
            '{"approved": true, "amount": "1.5"}',
            Decision(True, Decimal("1.5")),
        ),
        (Decision, '{"approved": true, "amont": 1}', '{"approved": true}', Decision(True)),
        (Positive, '{"number": -1}', '{"number": 2}', Positive(number=2)),
        (Vote, '{"yes": 3}', '{"yes": true}', Vote(True)),
        (
            list[datetime] | None,
            "3",
            '["2027-01-01T00:00:00Z"]',
            [datetime(2027, 1, 1, tzinfo=UTC)],
        ),
    ],
)
async def test_an_operators_json_becomes_the_waiting_type(make_mq, hint, wrong, right, value):
    mq, operator, got = make_mq(), make_mq().admin, []
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: got.append(ctx.wait("answer", hint)))
    handoff = await channel.send(0)
    await mq.drain()
    first = await operator.signal(handoff.id, "answer", wrong)
    await mq.drain()
    # A validator, and a class that has no JSON schema, can be checked only by the worker.
    assert first.outcome == ("done" if hint in (Positive, Vote) else "refused")
    assert (await handoff.status()).execution == "suspended"
    assert "'answer', not 'answr'" in (await operator.signal(handoff.id, "answr", right)).detail
    assert (await operator.signal(handoff.id, "answer", right)).outcome == "done"
    assert (await operator.signal(handoff.id, "answer", right)).outcome == "skipped"
    await mq.drain()
    assert got == [value]


async def test_a_sleep_is_fixed_when_it_is_first_reached(mq):
    channel, ends = mq.channel("c"), []

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        await ctx.sleep("past", datetime(2001, 1, 1, tzinfo=UTC))
        await ctx.sleep("nap", datetime.now(UTC) + timedelta(seconds=0.7))
        ends.append(datetime.now(UTC))
        if ctx.attempt == 1:
            raise ValueError

    async with mq.running():
        began = datetime.now(UTC)
        await result(handoff := await channel.send(0))
    assert len(ends) == 2 and ends[0] - began >= timedelta(seconds=0.69)
    history = (await mq.admin.show(handoff.id))["execution"]["history"]
    assert [event["what"] for event in history] in (["suspended", "failed"], ["failed"])


@pytest.mark.parametrize("refreshable", [False, True])
async def test_the_deadline_keeps_running(mq, refreshable):
    channel = mq.channel("c", refreshable=refreshable)
    channel.consumer(lambda state, ctx: ctx.wait("go"))
    async with mq.running():
        handoff = await channel.send(0, ttl="1500ms")
        assert (await failure(handoff)).reason == "expired"
        assert await handoff.signal("go") is False
        await mq.admin.replay(handoff.id, extend="1h")
        assert await handoff.signal("go", 1)
        assert await result(handoff) == 1


async def _gathered(*works):
    return await asyncio.gather(*works)


async def _grouped(*works):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
    return [task.result() for task in tasks]


async def _in_anyio(*works):
    import anyio

    found = {}

    async def keep(at):
        found[at] = await works[at]

    async with anyio.create_task_group() as group:
        for at in range(len(works)):
            group.start_soon(keep, at)
    return [found[at] for at in sorted(found)]


async def _as_completed(*works):
    tasks = [asyncio.ensure_future(work) for work in works]
    for next_one in asyncio.as_completed(tasks):
        await next_one
    return [task.result() for task in tasks]


async def _one_by_one(*works):
    tasks = [asyncio.ensure_future(asyncio.wait_for(work, 60)) for work in works]
    return [await task for task in tasks]


async def _in_a_generator(*works):
    async def each():
        yield await _as_completed(*works)

    return [found async for found in each()][0]  # noqa: RUF015


async def _eagerly(*works):
    loop = asyncio.get_running_loop()
    return await asyncio.gather(*(asyncio.eager_task_factory(loop, work) for work in works))


has_eager_tasks = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
JOINS = [_in_a_generator, _gathered, _grouped, _in_anyio, _as_completed, _one_by_one]


@pytest.mark.parametrize("together", [*JOINS, pytest.param(_eagerly, marks=has_eager_tasks)])
async def test_it_suspends_only_once_every_branch_waits(mq, together):
    channel, ran, gate = mq.channel("c"), [], asyncio.Event()

    async def slow():
        await gate.wait()
        ran.append("slow")
        return "slow"

    async def then_notify(ctx):
        await gate.wait()
        if not ran[1:]:
            await asyncio.sleep(0.2)  # in neither a step nor a wait
        await ctx.step("notify", ran.append, "notify")
        return await ctx.wait("b")

    @channel.consumer
    async def handle(state, ctx):
        return await together(ctx.wait("a"), ctx.step("slow", slow), then_notify(ctx))

    async with mq.running():
        handoff = await channel.send(0)
        await until(handoff.waits)
        assert (await handoff.status()).execution == "running"
        gate.set()
        await suspended(handoff)
        assert ran == ["slow", "notify"]
        assert [wait.name for wait in await handoff.waits()] == ["a", "b"]
        await handoff.signal("b", 2)
        await suspended(handoff)
        await handoff.signal("a", 1)
        assert await result(handoff) == [1, "slow", 2]
    assert ran == ["slow", "notify"]


async def test_the_handlers_own_task_is_a_branch_like_any_other(mq):
    channel, mailed = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        approval = asyncio.create_task(ctx.wait("approval"))
        await asyncio.get_running_loop().run_in_executor(None, threading.Event().wait, 0.2)
        await ctx.step("mail", mailed.append, 1)
        return await approval

    async with mq.running():
        await suspended(handoff := await channel.send(0))
        assert mailed == [1]
        await handoff.signal("approval", True)
        assert await result(handoff) is True


@has_eager_tasks
async def test_a_task_that_no_factory_has_seen_is_not_cut_off(mq):
    channel, mailed = mq.channel("c"), []

    async def mail(ctx):
        await asyncio.sleep(0.2)
        await ctx.step("mail", mailed.append, 1)

    @channel.consumer
    async def handle(state, ctx):
        mailing = asyncio.Task(mail(ctx), loop=asyncio.get_running_loop(), eager_start=True)
        await ctx.wait("approval")
        await mailing

    async with mq.running():
        await suspended(await channel.send(0))
        assert mailed == [1]


@pytest.mark.parametrize("start", [asyncio.create_task, asyncio.Task])
async def test_the_task_of_a_resource_or_a_client_keeps_nothing_in_memory(mq, start):
    channel, tasks = mq.channel("c"), []

    async def connect():
        tasks.append(start(asyncio.sleep(100)))

    @mq.resource
    @asynccontextmanager
    async def session():
        await connect()
        yield

    @channel.consumer
    async def handle(state, ctx, session):
        await ctx.step("connect", connect)
        await ctx.wait("go")

    async with mq.running():
        await suspended(await channel.send(0))
    assert [task.cancel() for task in tasks] == [True, True]


async def test_what_cannot_be_suspended_lends_its_slot(mq):
    channel, calls = mq.channel("c"), []

    @channel.consumer(concurrency=1)
    def handle(where, ctx):
        calls.append(where)
        if where == "step":
            return ctx.step("outer", lambda: ctx.wait("go"), repeat=False)
        if where == "pool":
            with ThreadPoolExecutor() as pool:
                return pool.submit(ctx.wait, "go").result()
        return "free"

    async with mq.running():
        handoffs = [await channel.send(where) for where in ("step", "pool")]
        for handoff in handoffs:
            await until(handoff.waits)
        assert await result(await channel.send("other")) == "free"
        for handoff in handoffs:
            assert (await handoff.status()).execution == "running"
            assert await handoff.signal("go", 7)
            assert await result(handoff) == 7
    assert sorted(calls) == ["other", "pool", "step"]


async def test_except_and_finally_around_a_wait(mq):
    channel, seen = mq.channel("c"), []

    @channel.consumer(max_attempts=1)
    async def handle(state, ctx):
        try:
            try:
                return await ctx.wait("go")
            finally:
                seen.append("finally")
                await ctx.step("release", seen.append, "released")
        except Exception:
            seen.append("caught")

    async with mq.running():
        await suspended(handoff := await channel.send(0))
        assert seen == ["finally"]
        await handoff.signal("go", 1)
        assert await result(handoff) == 1
    assert seen == ["finally", "finally", "released"]


async def test_a_handler_that_swallows_its_suspension_does_not_complete(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        try:
            return await ctx.wait("go")
        except BaseException:
            return "swallowed"

    async with mq.running():
        await suspended(handoff := await channel.send(0))
        await handoff.signal("go", "signalled")
        assert await result(handoff) == "signalled"


async def test_a_handled_error_is_raised_again_after_a_wait(mq):
    channel, tries = mq.channel("c"), []

    def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise LookupError
        return "automatic"

    @channel.consumer
    async def handle(state, ctx):
        try:
            return await ctx.step("decide", flaky)
        except LookupError:
            pass
        return await ctx.wait("manual")

    async with mq.running():
        await suspended(handoff := await channel.send(0))
        await handoff.signal("manual", "by hand")
        assert await result(handoff) == "by hand"
    assert tries == [1]


async def test_a_failure_beside_a_wait_does_not_wait_for_it(mq):
    channel = mq.channel("c")

    async def fail(ctx):
        await until(channel.handoff("k").waits)
        raise ValueError("broken")

    @channel.consumer(max_attempts=2, backoff=0)
    async def handle(state, ctx):
        await asyncio.gather(ctx.wait("go"), fail(ctx))

    async with mq.running():
        assert "broken" in (await failure(await channel.send(0, key="k"))).detail


async def test_the_winner_of_a_race_wins_again_after_later_waits(mq):
    channel, winners = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        racing = {asyncio.create_task(ctx.sleep("remind", "1500ms")): "remind"}
        racing |= {asyncio.create_task(ctx.wait(name)): name for name in ("no", "yes")}
        done, pending = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        winners.append([racing[task] for task in done])
        await ctx.sleep("later", "1600ms")

    handoff = await channel.send(0)
    await handoff.signal("yes")
    async with mq.running():
        await until(lambda: winners)
        await handoff.signal("no")
        await result(handoff)
    assert winners == [["yes"], ["yes"]]


async def test_it_wakes_from_its_checkpoint_on_a_newer_version(make_mq):
    old, new = make_mq(), make_mq()

    @old.channel("c").consumer
    async def before(state, ctx):
        await ctx.checkpoint({"name": "saved"})
        await ctx.wait("go")

    channel = new.channel("c", version=2)
    channel.migration(from_version=1)(lambda state: {"title": state["name"]})
    channel.consumer(lambda state, ctx: [state, ctx.wait("go")])
    await make_mq().channel("c").send({"name": "sent"}, key="k")
    await old.drain()
    await channel.handoff("k").signal("go", 1)
    await new.drain()
    assert await result(channel.handoff("k")) == [{"title": "saved"}, 1]


async def test_a_suspended_handoff_is_not_backlog(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.wait("approval", timeout=state))
    for timeout in ("1h", "2h", None):
        await channel.send(timeout)
    await mq.drain()
    [found] = (await mq.admin.status()).channels
    assert (found.executions, found.oldest_wait) == ({"suspended": 3}, None)
    assert found.signals["handoff_inbox_depth"] == 0
    [group] = found.waits
    assert (group.name, group.kind, group.count) == ("approval", "signal", 3)
    assert timedelta(hours=1) <= group.until - group.since < timedelta(hours=2)


async def test_signals_go_with_their_handoff(mq):
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.wait("go"))
    await channel.handoff("never sent").signal("go", early=True)
    done, waiting = await channel.send(0, key="done"), await channel.send(0, key="waiting")
    await done.signal("go", "old")
    await waiting.signal("later", "kept")
    await mq.drain()
    await asyncio.sleep(0.01)
    assert await mq.admin.prune(older_than=0) == 1
    assert await inside.repository(mq).rows([done.id, channel.handoff("never sent").id]) == []
    assert await waiting.signal("later") is False
    await channel.send(0, key="done")
    await mq.drain()
    assert (await done.status()).execution == "suspended"


async def test_an_unsigned_or_damaged_signal_is_not_acted_on(make_mq):
    mq = make_mq(signing_keys=["secret" * 16])
    channel = mq.channel("c")
    channel.consumer(lambda state, ctx: ctx.wait("go"))
    forged, damaged = await channel.send(0, key="forged"), await channel.send(0, key="damaged")
    await mq.admin.stop_signing()  # as anyone who can write to the store could
    await make_mq().channel("c").handoff("forged").signal("go", "forged")
    await damaged.signal("go", "fine")
    [name] = await inside.repository(mq).part_names(damaged.id, "signal:")
    await inside.damage(mq, damaged, name=name)
    await mq.drain()
    assert (await failure(damaged)).reason == "checksum_mismatch"
    assert "not signed" in (await mq.admin.show(forged.id))["waits"][0]["problem"]
    assert "signing_keys" in (await make_mq().admin.signal(forged.id, "go")).detail
    assert await forged.signal("go", "genuine")
    await mq.drain()
    assert await result(forged) == "genuine"


async def test_a_publisher_waits_in_memory(mq):
    channel, doubling = mq.channel("c"), mq.channel("doubling")
    doubling.consumer(lambda number: 2 * number)

    @channel.publisher(key=lambda: "k")
    async def publish():
        await current().sleep("nap", 0.01)
        return await current().ask("double", doubling, await current().wait("number"))

    async with mq.running():
        call = asyncio.create_task(publish())
        await until(channel.handoff("k").waits)
        assert await channel.handoff("k").signal("number", 21)
        assert await call == 42


async def test_mistakes_are_named(mq):
    channel, errors = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        await ctx.sleep("used", 0)
        for mistake in (
            lambda: ctx.sleep("used", 0),
            lambda: ctx.sleep("naive", datetime(2030, 1, 1)),
            lambda: ctx.wait("typed", "Decision"),
            lambda: ctx.wait("timed", timeout="soon"),
            lambda: ctx.ask("asked", "c", 0),
            lambda: ctx.ask_all("all", channel, "text"),
        ):
            with pytest.raises(ConfigError) as raised:
                await mistake()
            errors.append(str(raised.value))

    handoff = await channel.send(0)
    with pytest.raises(SerializationError):
        await handoff.signal("go", object())
    with pytest.raises(ConfigError, match="must be JSON"):
        await mq.admin.signal(handoff.id, "go", "{'approved': True}")
    await mq.drain()
    await result(handoff)
    causes = ("used twice", "time zone", "a class", "a duration", "a channel", "a list of states")
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))


async def test_a_name_that_was_another_kind_of_step_is_a_mismatch(mq):
    channel = mq.channel("c")

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        if ctx.attempt == 1:
            await ctx.step("approval", bool)
            raise ValueError
        await ctx.wait("approval")

    handoff = await channel.send(0)
    await mq.drain()
    assert (await failure(handoff)).reason == "step_mismatch"


async def test_a_race_between_waits_that_are_all_over_has_the_same_winner_each_time(mq):
    channel, kids, winners = mq.channel("c"), mq.channel("kids"), []
    kids.consumer(lambda state: state)

    @channel.consumer
    async def handle(state, ctx):
        racers = ctx.ask("ask", kids, 1), ctx.sleep("sleep", "1s"), ctx.wait("wait")
        racing = [asyncio.create_task(racer) for racer in racers]
        done, pending = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        winners.append(sorted(map(racing.index, done)))
        await ctx.sleep("later", "300ms")

    handoff = await channel.send(0)
    await handoff.signal("wait")
    async with mq.running():
        await result(handoff)
    assert len(winners[0]) == 1 and winners == [winners[0]] * 2


async def test_a_race_is_won_by_what_ended_first_however_late_the_handler_wakes(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        racing = [asyncio.create_task(one) for one in (ctx.sleep("timer", 1.5), ctx.wait("answer"))]
        done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        return [task.result() for task in done]

    early, late = await channel.send(0), await channel.send(0)
    await mq.drain()
    assert await early.signal("answer", "in time")
    await asyncio.sleep(1.5)
    await late.signal("answer", "too late")
    await mq.drain()
    assert [await result(early), await result(late)] == [["in time"], [None]]


@pytest.mark.parametrize("how", ["timeout", "race", "thread"])
async def test_a_step_that_was_cancelled_before_a_wait_does_not_start_again(mq, how):
    channel, calls = mq.channel("c"), []

    async def slow_at_first():
        calls.append(1)
        await asyncio.sleep(60 if len(calls) == 1 else 0)
        return "automatic"

    def blocking():
        calls.append(1)
        threading.Event().wait(0.5)
        return "automatic"

    @channel.consumer
    async def handle(state, ctx):
        step = asyncio.create_task(
            ctx.step("model", blocking if how == "thread" else slow_at_first)
        )
        if how == "race":
            stop = asyncio.create_task(ctx.sleep("stop", 0.1))
            await asyncio.wait([step, stop], return_when=asyncio.FIRST_COMPLETED)
            assert step.cancel()
        else:
            with suppress(TimeoutError):
                return await asyncio.wait_for(step, 0.1)
        await ctx.sleep("pause", "300ms")
        return await ctx.wait("human")

    handoff = await channel.send(0)
    await handoff.signal("human", "by hand")
    async with mq.running():
        assert await result(handoff) == "by hand"
    assert calls == [1]


async def test_a_branch_that_waits_for_a_semaphore_keeps_the_handler_in_memory(mq):
    channel, other, calls = mq.channel("c"), mq.channel("other"), []
    other.consumer(lambda _, ctx: ctx.wait("never"))

    @channel.consumer
    async def handle(state, ctx):
        one_at_a_time = asyncio.Semaphore(1)
        calls.append(state)

        async def approve(name):
            async with one_at_a_time:
                return await ctx.wait(name)

        return await asyncio.gather(approve("a"), approve("b"))

    async with mq.running():
        handoff = await channel.send(0)
        assert [wait.name for wait in await until(handoff.waits)] == ["a"]
        await suspended(await other.send(0))  # as the first would be by now, if it were idle
        assert (await handoff.status()).execution == "running"
        await handoff.signal("a", "a")
        await suspended(handoff)
        assert ([wait.name for wait in await handoff.waits()], calls) == (["b"], [0])
        await handoff.signal("b", "b")
        assert await result(handoff) == ["a", "b"]


async def test_one_approval_never_serves_two_turns(mq):
    channel = mq.channel("c")

    @channel.consumer(backoff=0)
    async def handle(turn, ctx):
        while turn < 3:
            await ctx.wait("approval")
            await ctx.checkpoint(turn := turn + 1)

    handoff = await channel.send(0)
    await handoff.signal("approval")
    await mq.drain()
    assert "used twice" in (await failure(handoff)).detail


async def test_a_prompt_keeps_its_class(make_mq):
    mq = make_mq()
    mq.channel("c").consumer(lambda state, ctx: ctx.wait("go", prompt=Decision(True)))
    handoff = await make_mq().channel("c").send(0)
    await mq.drain()
    assert (await handoff.waits())[0].prompt == Decision(True)
