"""Real workers, really killed."""

import signal

from handoff_mq import Status
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


async def test_a_killed_worker_is_resumed_without_using_an_attempt(app, mq):
    app.write("""
        @mq.channel("c").consumer(max_attempts=1)
        def handle(state, ctx):
            ctx.step("recorded", note, "recorded")
            ctx.checkpoint("checkpointed")
            ctx.step("cut off", lambda: note("cut off") or (first_time() and die()))
            return state
    """)
    handoff = await mq.channel("c").send("sent")
    assert await app.exit_code(await app.worker()) == -9
    await app.worker()
    assert await result(handoff) == "checkpointed"
    assert app.notes() == ["recorded", "cut off", "cut off"]


async def test_a_step_that_must_not_repeat_waits_for_a_person(app, mq):
    app.write("""
        @mq.channel("c").consumer
        def handle(state, ctx):
            ctx.step("reserve", note, "reserve")
            ctx.step("charge", lambda: note("charge") or (first_time() and die()), repeat=False)
    """)
    handoff = await mq.channel("c").send(0)
    await app.exit_code(await app.worker())
    await app.worker()
    assert (await failure(handoff)).reason == "step_unknown"
    refused = await app.command("dlq", "replay", handoff.id, "--rerun-step", "reserve")
    assert refused.returncode == 1 and "'charge'" in refused.stdout
    assert (
        await app.command("dlq", "replay", handoff.id, "--rerun-step", "charge")
    ).returncode == 0
    await result(handoff)
    assert app.notes() == ["reserve", "charge", "charge"]


async def test_a_handoff_that_kills_its_workers_is_stopped_and_spares_its_neighbours(app, mq):
    app.write("""
        running = set()

        @mq.channel("c").consumer(max_attempts=1)
        async def handle(state):
            running.add(state)
            await asyncio.sleep(0.1 if state == "poison" else 0.3)
            if state == "poison":
                note(len(running))
                die()
            running.discard(state)
    """)
    app.configure(lease="500ms")
    channel = mq.channel("c")
    poison, *neighbours = [await channel.send(state) for state in ("poison", "a", "b")]
    for handoff in (poison, *neighbours):
        await inside.deliver(mq, await inside.envelope(mq, handoff))
    for _ in range(5):
        assert await app.exit_code(await app.worker()) == -9
    await app.worker()
    assert (await failure(poison)).reason == "crash_loop"
    assert [await result(handoff) for handoff in neighbours] == [None, None]
    assert (app.notes()[0], app.notes()[2:]) == (3, [1, 1, 1])


async def test_a_frozen_worker_can_record_nothing_once_it_is_replaced(app, mq):
    app.write("""
        onward = mq.channel("next")

        @mq.channel("c").consumer
        def handle(state, ctx):
            ctx.send_on_complete(onward, ctx.attempt, key=ctx.attempt)
            if ctx.attempt == 1:
                note("started")
                wait_for_file("wake")
                try:
                    ctx.checkpoint("late")
                except LeaseLost:
                    note("fenced")
            return ctx.attempt
    """)
    handoff = await mq.channel("c").send(0)
    frozen = await app.worker()
    await until(app.notes)
    await app.freeze(frozen, lambda: inside.store_is_free(mq))
    await app.worker()
    assert await result(handoff) == 2
    app.touch("wake")
    frozen.send_signal(signal.SIGCONT)
    await until(lambda: "fenced" in app.notes())
    frozen.terminate()
    assert await app.exit_code(frozen) == 0
    onward = mq.channel("next")
    assert [bool((await onward.handoff(n).status()).delivery) for n in (1, 2)] == [False, True]
    assert await result(handoff) == 2


async def test_a_lease_that_ran_out_holds_if_nobody_took_it(app, mq):
    app.write("""
        @mq.channel("c").consumer
        def handle(state, ctx):
            note("started")
            wait_for_file("wake")
            return ctx.attempt
    """)
    handoff = await mq.channel("c").send(0)
    worker = await app.worker()
    await until(app.notes)
    await app.freeze(worker, lambda: inside.store_is_free(mq))

    async def has_lapsed():
        return (await inside.records(mq, handoff)).consumer.due_at < await inside.repository(
            mq
        ).now()

    async def is_renewed():
        return not await has_lapsed()

    await until(has_lapsed)
    worker.send_signal(signal.SIGCONT)
    await until(is_renewed)
    app.touch("wake")
    assert (await result(handoff), app.notes()) == (1, ["started"])


async def test_sigterm_lets_work_finish_and_then_hands_the_rest_back(app, mq):
    app.write("""
        @mq.channel("c").consumer(max_attempts=1, concurrency=2)
        def handle(name):
            note(name)
            wait_for_file(name)
    """)
    channel = mq.channel("c")
    quick, slow = await channel.send("quick"), await channel.send("slow")
    worker = await app.worker("--grace", "3s")
    await until(lambda: len(app.notes()) == 2)
    late = await channel.send("late")
    await until_status(late, execution="waiting")
    worker.terminate()
    await until(lambda: "stopping" in app.output(worker))
    app.touch("quick")
    assert await app.exit_code(worker) == 0
    assert (await quick.status()).execution == "completed"
    assert (
        await slow.status() == await late.status() == Status(None, "delivered", "waiting", None, 0)
    )
    assert "late" not in app.notes()


async def test_several_senders_relays_and_workers_complete_everything_once(app, mq):
    app.write("""
        channel = mq.channel("c")
        channel.consumer(lambda number: note(number))
        if __name__ == "__main__":
            for number in range(100):
                channel.send_sync(number, key=number)
    """)
    app.configure(lease="30s")
    app.start("relay"), app.start("relay")
    senders = [app.python("app.py") for _ in range(2)]
    await app.worker("--no-relay"), await app.worker("--no-relay")
    assert [await app.exit_code(sender) for sender in senders] == [0, 0]
    channel = mq.channel("c")
    for number in range(100):
        await result(channel.handoff(number))
    assert sorted(app.notes()) == list(range(100))


async def test_an_mq_survives_a_fork(app, mq):
    app.write("""
        channel = mq.channel("c")
        channel.send_sync(0, key="before")
        children = []
        for number in range(3):
            if not (pid := os.fork()):
                wait_for_file("parent closed")
                channel.send_sync(0, key=f"blocking {number}")
                asyncio.run(channel.send(0, key=f"async {number}"))
                note(channel.send_sync(0).key)
                sys.exit(0)
            children.append(pid)
        channel.send_sync(0, key="between")
        mq.close_sync()
        pathlib.Path("parent closed").touch()
        assert all(os.waitpid(pid, 0)[1] == 0 for pid in children)
        channel.send_sync(0, key="after")
    """)
    assert await app.exit_code(app.python("app.py")) == 0
    keys = [
        "before",
        "between",
        "after",
        *(f"{how} {n}" for how in ("blocking", "async") for n in range(3)),
    ]
    channel = mq.channel("c")
    assert {(await channel.handoff(key).status()).delivery for key in keys} == {"pending"}
    assert len(set(app.notes())) == 3


async def test_ten_processes_start_on_an_empty_store(app, mq):
    app.write("""
        note("waiting")
        wait_for_file("go")
        mq.channel("c").send_sync(0, key=sys.argv[1])
    """)
    senders = [app.python("app.py", str(number)) for number in range(10)]
    await until(lambda: len(app.notes()) == 10)
    app.touch("go")
    assert [await app.exit_code(sender) for sender in senders] == [0] * 10
    channel = mq.channel("c")
    assert {(await channel.handoff(n).status()).delivery for n in range(10)} == {"pending"}
