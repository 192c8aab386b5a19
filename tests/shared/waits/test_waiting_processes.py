"""Waits and cancels among real processes, which race and are killed."""

import asyncio
import random
from collections import Counter

from handoff_mq import HandoffFailed
from tests.support.waiting import result, until, until_status


async def ending(handoff):
    try:
        return await result(handoff)
    except HandoffFailed as error:
        return error.reason


async def test_an_agent_that_asks_its_own_channel_finishes_on_two_slots_across_a_kill(app, mq):
    app.write("""
        agent = mq.channel("agent", str, result=int)

        @agent.consumer(concurrency=2)
        async def research(topic, ctx):
            await ctx.step("think", note, topic, "began")
            note(topic, "recorded")
            if topic == "t/9/1" and first_time():
                die()
            if topic.count("/") == 2:
                return 1
            parts = [f"{topic}/{n}" for n in range(3 if "/" in topic else 20)]
            return sum(await ctx.ask_all("parts", agent, parts))
    """)
    handoff = await mq.channel("agent", str, result=int).send("t")
    assert await app.exit_code(await app.worker()) == -9
    finished, began = set(app.notes("recorded")), len(app.notes("began"))
    await app.worker()
    assert await result(handoff) == 60
    assert "t/9/1" in finished and finished.isdisjoint(app.notes("began")[began:])
    assert len(set(app.notes("began"))) == len(await mq.admin.chain(handoff.id)) == 81


async def test_an_approval_survives_a_restart_and_is_given_by_the_command(app, mq):
    app.write("""
        import dataclasses

        @dataclasses.dataclass
        class Decision:
            approved: bool

        @mq.channel("refunds").consumer
        def refund(case, ctx):
            ctx.step("research", note, case)
            return ctx.wait("approval", Decision, timeout="3d", prompt="Refund 40?").approved
    """)
    worker, refunds = await app.worker(), mq.channel("refunds")
    handoffs = [await refunds.send(key, key=key) for key in ("a", "b")]
    for handoff in handoffs:
        await until_status(handoff, execution="suspended")
    worker.kill()
    shown = (await app.command("show", "refunds", "a")).stdout
    assert "the signal 'approval' (Decision), since" in shown and "Refund 40?" in shown
    assert "refunds has 2 waiting for the signal 'approval'" in (await app.command("status")).stdout

    wrong = await app.command("signal", "refunds", "a", "approval", '{"approved": "yes"}')
    assert wrong.returncode == 1 and "value.approved" in wrong.stdout
    arguments = "signal", handoffs[0].id, "approval", "-"
    for code in (0, 1):
        assert (await app.command(*arguments, stdin=b'{"approved": true}\r\n')).returncode == code
    for code in (0, 1):
        assert (await app.command("cancel", "refunds", "b", "--reason", "x")).returncode == code
    assert (await app.command("cancel", "refunds", "typo")).returncode == 1
    await app.worker()
    assert [await ending(handoff) for handoff in handoffs] == [True, "cancelled"]
    assert sorted(app.notes()) == ["a", "b"]


async def test_signals_race_each_other_and_the_timeout(app, mq):
    app.write("""
        @mq.channel("c").consumer(concurrency=40)
        async def handle(state, ctx):
            try:
                return await ctx.wait("go", int, timeout="300ms")
            except TimeoutError:
                return "timeout"
    """)
    await asyncio.gather(app.worker(), app.worker())
    channel = mq.channel("c")

    async def signal(handoff, value, after):
        await asyncio.sleep(after)
        return await handoff.signal("go", value)

    async def race(after):
        handoff = await channel.send(0)
        won = await asyncio.gather(signal(handoff, 0, after), signal(handoff, 1, after))
        expected = won.index(True) if any(won) else "timeout"
        assert won.count(True) <= 1 and await result(handoff) == expected
        return expected

    async def too_late():
        await result(handoff := await channel.send(0))
        return await handoff.signal("go", 0)

    assert await too_late() is False
    for _ in range(2):
        await asyncio.gather(*(race(n / 60) for n in range(40)))


async def test_children_end_together_and_while_their_parent_suspends(app, mq):
    app.write("""
        from handoff_mq.waits import waking
        waking.FIRST_CHECK_MS = 3_600_000  # so that only a nudge can wake a parent
        workers = mq.channel("workers")

        @workers.consumer(concurrency=8)
        async def work(at):
            await asyncio.sleep(max(at - time.time(), 0))
            return 1

        @mq.channel("parents").consumer
        async def join(seconds, ctx):
            note(ctx.id)
            at = await ctx.step("when", lambda: time.time() + seconds)
            return sum(await ctx.ask_all("both", workers, [at, at]))
    """)
    await asyncio.gather(app.worker(), app.worker())
    parents = mq.channel("parents")
    for start in range(6):
        handoffs = [await parents.send(0.2 + (start + 6 * n) / 300) for n in range(7)]
        assert [await result(handoff) for handoff in handoffs] == [2] * 7
    assert max(Counter(app.notes()).values()) <= 2


async def test_a_cancel_races_the_completion(app, mq):
    app.write("""
        onward = mq.channel("onward")

        @mq.channel("c").consumer(concurrency=40)
        async def handle(state, ctx):
            await ctx.step("work", asyncio.sleep, 0.05)
            ctx.send_on_complete(onward, state)
            return "done"
    """)
    await asyncio.gather(app.worker(), app.worker())
    channel = mq.channel("c")

    async def race(after):
        handoff = await channel.send(0)
        await asyncio.sleep(after)
        has_won = await handoff.cancel()
        assert await ending(handoff) == ("cancelled" if has_won else "done")
        assert len(await mq.admin.chain(handoff.id)) == (1 if has_won else 2)

    for _ in range(3):
        await asyncio.gather(*(race(n / 100) for n in range(25)))


async def test_a_chain_stops_while_it_is_growing(app, mq):
    app.write("""
        channel = mq.channel("c")

        @channel.consumer
        def grow(name, ctx):
            note(name)
            if len(name) < 60:
                channel.send_sync(name + "a", key=name + "a", delay=0.02)
                if len(name) < 3:
                    ctx.send_on_complete(channel, name + "b")
    """)
    await asyncio.gather(app.worker(), app.worker())
    root = await mq.channel("c").send("r")
    await until(lambda: len(app.notes()) > random.randint(5, 20))
    await root.cancel(chain=True)

    async def has_stopped():
        [found] = (await mq.admin.status()).channels
        is_quiet = {*found.executions, *found.deliveries} <= {"completed", "delivered", "cancelled"}
        return is_quiet and found.executions

    assert (await until(has_stopped))["cancelled"] >= 1
    assert max(map(len, app.notes())) < 60


async def test_a_cancel_outlives_its_worker_and_hides_no_payment_of_unknown_outcome(app, mq):
    app.write("""
        def charge(repeat):
            note(["began", repeat])
            wait_for_file("never")

        @mq.channel("c").consumer
        def handle(repeat, ctx):
            ctx.step("open", int)  # a handler with no record is not called again after a cancel
            try:
                ctx.step("charge", charge, repeat, repeat=repeat)
            finally:
                ctx.step("close", note, ["closed", repeat])
    """)
    worker, channel = await app.worker(), mq.channel("c")
    harmless, payment = await channel.send(True), await channel.send(False)
    await until(lambda: len(app.notes()) == 2)
    assert all(await asyncio.gather(harmless.cancel(), payment.cancel()))
    worker.kill()
    await app.worker()
    assert (await ending(harmless), await ending(payment)) == ("cancelled", "step_unknown")
    assert [letter.id for letter in await mq.admin.dead_letters()] == [payment.id]
    assert sorted(app.notes()) == [[w, r] for w in ("began", "closed") for r in (False, True)]
