"""A blocked event loop and hung threads: the work moves on, the worker says so, and it can stop."""

import signal
import threading
import time

import httpx
import pytest

from handoff_mq import LeaseLost
from integration.servers.process import free_port
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status

# The first worker to start is the one that blocks. `block` holds its loop until "wake" exists.
BLOCKS = """
        is_first = first_time()

        async def block(after_notes=0):
            pathlib.Path("notes.jsonl").touch()
            while pathlib.Path("notes.jsonl").read_text().count("\\n") < after_notes:
                await asyncio.sleep(0.02)
            note("blocked", "blocks")
            wait_for_file("wake")

        async def linger(entry):
            note(entry)
            if is_first:
                await asyncio.sleep(100)
"""


async def until_blocked(app):
    await until(lambda: app.notes("blocks"))


async def blocked_worker(app):
    """With work waiting for it, it may block before it has said that it is ready."""
    worker = app.start("worker", "app:mq")
    await until_blocked(app)
    return worker


async def probe(port, path="/healthz"):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        return await client.get(f"http://127.0.0.1:{port}{path}")


async def stuck_workers(mq):
    return [w for channel in (await mq.admin.status()).channels for w in channel.stuck_workers]


async def none_is_stuck(mq):
    return not await stuck_workers(mq)


async def spent(mq, handoff):
    execution = (await inside.records(mq, handoff)).consumer
    return execution.failures, execution.lapses


@pytest.mark.parametrize("how", ["await block(4)", "await asyncio.gather(block(4))"])
async def test_past_its_timeout_a_blocker_fails_and_its_neighbours_move(app, mq, how):
    app.write(f"""{BLOCKS}
        @mq.channel("c").consumer(timeout="3s", max_attempts=1)
        async def handle(state, ctx):
            if state == "blocker":
                note(state)
                {how}
            await linger(state)
            return ctx.attempt

        @mq.channel("threads").consumer(max_attempts=1)
        def in_a_thread(state, ctx):
            ctx.step("paid", note, "paid")
            if is_first:
                wait_for_file("wake")
            return ctx.attempt
    """)
    app.configure(lease="30s")
    channel, threads = mq.channel("c"), mq.channel("threads")
    *neighbours, blocker = [await channel.send(state) for state in ("a", "b", "blocker")]
    neighbours.append(await threads.send(0))
    first = await blocked_worker(app)
    second = await app.worker()
    assert "timeout" in str(await failure(blocker))
    assert [await result(handoff) for handoff in neighbours] == [1, 1, 1]
    assert [await spent(mq, handoff) for handoff in neighbours] == [(0, 0)] * 3
    assert app.notes().count("paid") == 1
    assert "in wait_for_file" in app.output(first)

    second.terminate()
    await app.exit_code(second)
    app.touch("wake")
    assert await result(await threads.send(1)) == 1
    assert (await blocker.status()).execution == "dead"
    await until(lambda: none_is_stuck(mq))


async def test_a_blocker_that_returns_too_late_records_nothing_and_is_retried(make_mq):
    mq, elsewhere, refused = make_mq(), make_mq(), []
    channel = mq.channel("c")

    @channel.consumer(timeout="300ms", backoff=0)
    async def handle(state, ctx):
        if ctx.attempt == 1:
            ours, give_up = elsewhere.channel("c").handoff("k"), time.monotonic() + 45
            while ours.status_sync().execution == "running" and time.monotonic() < give_up:
                time.sleep(0.05)
            with pytest.raises(LeaseLost):
                await ctx.checkpoint("late")
            refused.append(True)
        return state, ctx.attempt

    async with mq.running():
        handoff = await channel.send("sent", key="k")
        assert await result(handoff) == ("sent", 2)
    assert (refused, await spent(mq, handoff)) == ([True], (1, 0))


async def test_a_block_within_the_timeout_is_harmless_even_past_the_lease(make_mq):
    mq, calls = make_mq(lease="1s"), []
    channel = mq.channel("c")

    @channel.consumer(timeout="60s")
    async def handle(state):
        calls.append(state)
        await until(lambda: len(calls) >= 2)
        if state == "blocker":
            time.sleep(2.5)
            calls.append("woke")
        await until(lambda: "woke" in calls)

    handoffs = [await channel.send(state) for state in ("neighbour", "blocker")]
    await mq.drain()
    assert sorted(calls) == ["blocker", "neighbour", "woke"]
    assert [(await handoff.status()).execution for handoff in handoffs] == ["completed"] * 2


@pytest.mark.parametrize(
    ("blocks", "failures"),
    [("await block(2)", 0), ("threading.Thread(target=from_outside).start()", 1)],
    ids=["a handler with no timeout", "the application"],
)
async def test_a_neighbours_own_timeout_holds_whoever_blocks(app, mq, blocks, failures):
    app.write(f"""{BLOCKS}
        import threading

        @mq.channel("untimed").consumer
        async def untimed(state):
            loop = asyncio.get_running_loop()
            from_outside = lambda: asyncio.run_coroutine_threadsafe(block(2), loop)
            note(state)
            {blocks}
            await asyncio.sleep(100)

        mq.channel("timed").consumer(timeout="3s", backoff=0)(linger)
    """)
    untimed, timed = await mq.channel("untimed").send(0), await mq.channel("timed").send(1)
    await blocked_worker(app)
    await app.worker()
    await result(timed)
    assert await spent(mq, timed) == (failures, 0)
    assert ((await untimed.status()).execution, app.notes().count(0)) == ("running", 1)


async def test_a_blocked_worker_says_so_everywhere_and_recovers(app, mq):
    app.write(f"""{BLOCKS}
        mq.channel("c").consumer(lambda state: block())
        mq.on_alert(lambda alert: note(alert.name, "pages"))
    """)
    worker = await app.worker("--metrics-port", port := str(free_port()))
    handoff = await mq.channel("c").send(0)
    await until_blocked(app)
    [stuck] = await until(lambda: stuck_workers(mq))
    assert stuck.pid == worker.pid and "blocked" in stuck.cause and "work on c" in stuck.cause
    for path in ("/healthz", "/readyz"):
        answer = await probe(port, path)
        assert answer.status_code == 503 and "blocked" in answer.text
    await until(lambda: "handoff_stuck_workers" in app.notes("pages"))
    lines = (await probe(port, "/metrics")).text.splitlines()
    assert [x.split()[-1] for x in lines if x.startswith("handoff_stuck_workers{")] == ["1.0"]
    checked = await app.command("status", "--check")
    assert checked.returncode == 1 and f"process {worker.pid}" in checked.stdout
    [shown] = (await app.json("status"))["channels"]
    assert (shown["free_slots"], shown["stuck_workers"][0]["pid"]) == (0, worker.pid)
    transport = httpx.ASGITransport(mq.console(), client=("127.0.0.1", 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as console:
        assert f"process {worker.pid}" in (await console.get("/")).text

    app.touch("wake")
    await result(handoff)
    assert (await probe(port)).status_code == 200
    await until(lambda: none_is_stuck(mq))


@pytest.mark.parametrize("kind", ["handler", "sink"])
async def test_a_worker_is_stuck_only_while_hung_threads_hold_every_slot(mq, kind):
    def hang(state):
        started.append(state)
        releases[state].wait(60)

    started, releases = [], [threading.Event(), threading.Event()]
    limits = {"timeout": "1s", "max_attempts": 1, "concurrency": 2}
    if kind == "sink":
        target = mq.sink("c", idempotent=True, **limits)(hang)
    else:
        (target := mq.channel("c")).consumer(**limits)(hang)
    (busy := mq.channel("busy")).consumer(concurrency=1, timeout="1h")(hang)
    async with inside.serving(mq) as service:
        await busy.send(1)
        await until(lambda: started)
        await failure(await target.send(0))
        assert service.worker.why_stuck() is None
        await failure(await target.send(1))
        [stuck] = await until(lambda: stuck_workers(mq))
        assert stuck.cause == service.worker.why_stuck() and "every slot of c" in stuck.cause
        alerts = (await mq.admin.status()).alerts
        assert [a.channel for a in alerts if a.name == "handoff_stuck_workers"] == ["c"]
        releases[0].set()
        await until(lambda: none_is_stuck(mq))
        assert service.worker.why_stuck() is None
        releases[1].set()


async def test_sink_calls_that_a_block_cuts_off_are_repeated_only_if_that_is_safe(app, mq):
    app.write(f"""{BLOCKS}
        @mq.sink("blocker", timeout="2s", backoff=0)
        async def blocker(value):
            note(value)
            await block(3)

        @blocker.reconcile
        def did_it_arrive(value):
            note("asked")
            return True

        mq.sink("once")(linger), mq.sink("again", idempotent=True)(linger)
    """)
    names = ("blocker", "once", "again")
    blocker, once, again = [await mq.sink(name)(lambda value: None).send(name) for name in names]
    await blocked_worker(app)
    await app.worker()
    await until_status(again, delivery="delivered")
    await until_status(once, delivery="unknown")
    await until_status(blocker, delivery="unknown")
    first_due = (await inside.records(mq, blocker)).delivery.due_at

    async def is_held():
        return (await inside.records(mq, blocker)).delivery.due_at > first_due + 1000

    await until(is_held)
    assert sorted(app.notes()) == ["again", "again", "blocker", "once"]
    app.touch("wake")
    await until_status(blocker, delivery="delivered")
    assert app.notes()[4:] == ["asked"]


@pytest.mark.parametrize("ends", [True, False])
async def test_a_neighbour_gets_time_to_record_a_step_that_must_not_repeat(app, mq, ends):
    app.write(f"""{BLOCKS}
        @mq.channel("c").consumer(timeout="1s", max_attempts=1)
        async def handle(state):
            await block()

        @mq.channel("pay").consumer
        def pay(state, ctx):
            ctx.step("charge", lambda: note("charge") or wait_for_file("paid"), repeat=False)
    """)
    app.configure(lease="30s" if ends else "1s")
    paying = await mq.channel("pay").send(0)
    await app.worker()
    await until(app.notes)
    await failure(await mq.channel("c").send(0))
    await app.worker()
    if ends:
        app.touch("paid")
        await result(paying)
    else:
        assert (await failure(paying)).reason == "step_unknown"
    assert app.notes() == ["charge"]


HOLD_UPS = {
    "a blocked loop": "time.sleep(1000)",
    "a C call that no signal interrupts": "[libc.pthread_mutex_lock(mutex) for _ in range(2)]",
    "an executor's thread": "await asyncio.to_thread(time.sleep, 1000)",
    "ignored cancellation": "await ignore_cancellation()",
    "a handler of its own": "loop.add_signal_handler(signal.SIGHUP, print); time.sleep(1000)",
}


@pytest.mark.parametrize("hold_up", HOLD_UPS)
async def test_a_stop_ends_the_process_and_hands_the_work_back(app, mq, hold_up):
    app.write(f"""
        import contextlib, ctypes, threading
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_init(mutex, None)

        async def ignore_cancellation():
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(1000)

        @mq.channel("c").consumer
        async def handle(state):
            loop = asyncio.get_running_loop()
            threading.Timer(0.2, note, [state]).start()
            {HOLD_UPS[hold_up]}
    """)
    app.configure(lease="30s")
    worker = await app.worker("--grace", "200ms")
    handoff = await mq.channel("c").send(0)
    await until(app.notes)
    worker.terminate()
    assert await app.exit_code(worker) == 0
    status = await handoff.status()
    assert (status.execution, status.attempts) == ("waiting", 0)
    assert "by force" in app.output(worker)
    assert (await mq.admin.status()).channels[0].workers == 0


async def test_a_second_signal_ends_the_grace_period_of_a_blocked_worker(app, mq):
    app.write(f"""{BLOCKS}
        mq.channel("c").consumer(lambda state: block())
    """)
    worker = await app.worker("--grace", "1h")
    handoff = await mq.channel("c").send(0)
    await until_blocked(app)
    worker.terminate(), worker.send_signal(signal.SIGINT)
    assert await app.exit_code(worker) == 0
    assert (await handoff.status()).execution == "waiting"


async def test_a_stop_ends_a_process_in_which_c_code_holds_the_gil(app, mq):
    app.write("""
        import re

        @mq.channel("c").consumer
        async def handle(state):
            note(state)
            re.match("(a+)+$", "a" * 60 + "b")
    """)
    worker = await app.worker("--grace", "200ms")
    await mq.channel("c").send(0)
    await until(app.notes)
    worker.terminate()
    await app.exit_code(worker)
    assert "in handle" in app.output(worker)


async def test_other_signals_and_those_to_a_forked_child_do_not_stop_the_worker(app, mq):
    app.write("""
        import multiprocessing

        @mq.channel("c").consumer
        async def handle(state):
            heard, forking = asyncio.Event(), multiprocessing.get_context("fork")
            is_up = forking.Event()
            child = forking.Process(target=lambda: is_up.set() or time.sleep(30))
            child.start(), is_up.wait(30), child.terminate(), child.join()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
            os.kill(os.getpid(), signal.SIGUSR1)
            await heard.wait()
            return child.exitcode
    """)
    worker, channel = await app.worker(), mq.channel("c")
    assert [await result(await channel.send(0)) for _ in range(2)] == [-signal.SIGTERM] * 2
    assert "stopping" not in app.output(worker)


async def test_a_short_block_past_its_timeout_costs_the_neighbours_nothing(mq):
    blocker, neighbour, calls = mq.channel("blocker"), mq.channel("neighbour"), []

    def pay():
        calls.append("pay")
        time.sleep(0.5)

    @neighbour.consumer(max_attempts=1)
    async def handle(state, ctx):
        await ctx.step("pay", pay, repeat=False)

    @blocker.consumer(max_attempts=1, timeout=0.5)
    async def block(state):
        await until(lambda: calls)
        time.sleep(2)

    await blocker.send(0)
    handoff = await neighbour.send(0)
    async with mq.running():
        await result(handoff)
    assert (calls, (await handoff.status()).attempts) == (["pay"], 1)
