"""Work that has been in a crash is kept apart, and holds up nothing else."""

import asyncio

import pytest

from handoff_mq.records.execution import Execution
from handoff_mq.records.records import change
from handoff_mq.worker import isolation
from tests.support import inside
from tests.support.waiting import PATIENCE, failure, result, until, until_status

NEVER = PATIENCE * 10_000


async def crashed(mq, destination, state, lapses):
    """A handoff that waits to run again after this many crashes."""
    handoff = await destination.send(state, key=state)
    delivery = (await inside.records(mq, handoff)).delivery
    if delivery.sink:
        await inside.rewrite(mq, delivery, lapses=lapses)
    else:
        execution = Execution.accepted(delivery.envelope, delivery.due_at).changed(lapses=lapses)
        assert await inside.repository(mq).write(change(None, execution))
    return handoff


class Jobs:
    """A handler whose runs last until the test lets them finish."""

    def __init__(self):
        self.running, self.company, self._finished = set(), {}, set()

    async def __call__(self, name):
        for other in self.running:
            self.company[other].add(name)
        self.company[name] = set(self.running)
        self.running.add(name)
        await until(lambda: name in self._finished or name.startswith("quick"))
        self.running.remove(name)

    def finish(self, *names):
        self._finished.update(names)


def register(mq, kind, name, fn, **limits):
    if kind == "sink":
        return mq.sink(name, idempotent=True, **limits)(fn)
    (channel := mq.channel(name)).consumer(**limits)(fn)
    return channel


@pytest.mark.parametrize("kind", ["channel", "sink"])
@pytest.mark.parametrize("lapses", [2, 3, 4])
async def test_suspects_take_turns_beside_ordinary_work(mq, monkeypatch, kind, lapses):
    monkeypatch.setattr(isolation, "_ALONE_MS", NEVER if lapses == 2 else 0)
    monkeypatch.setattr(isolation, "_CALM_MS", 0)
    jobs = Jobs()
    one, another = (register(mq, kind, name, jobs) for name in ("one", "another"))
    await one.send("long")
    suspects = [await crashed(mq, one, "a", lapses), await crashed(mq, another, "b", lapses)]
    async with mq.running():
        await until(lambda: "long" in jobs.running and jobs.running & {"a", "b"})
        await result(await one.send("quick 1")), await result(await another.send("quick 2"))
        jobs.finish("a", "b")
        await asyncio.gather(*map(result, suspects))
        jobs.finish("long")
    assert "b" not in jobs.company["a"]


async def test_long_jobs_that_were_killed_twice_run_together_after_one_turn(mq, monkeypatch):
    monkeypatch.setattr(isolation, "_ALONE_MS", 100)
    channel = register(mq, "channel", "c", jobs := Jobs(), concurrency=4)
    handoffs = [await crashed(mq, channel, name, 2) for name in "abcde"]
    handoffs.append(await crashed(mq, channel, "thrice", 3))
    async with mq.running():
        await until(lambda: len(jobs.running) == 4)
        jobs.finish(*"abcde", "thrice")
        await asyncio.gather(*map(result, handoffs))
    assert not jobs.company["thrice"]


async def test_many_short_jobs_that_were_killed_twice_do_not_all_take_turns(mq, monkeypatch):
    monkeypatch.setattr(isolation, "_ALONE_MS", 1000)
    channel, running, most = mq.channel("c"), set(), []

    @channel.consumer
    async def short(name):
        running.add(name)
        most.append(len(running))
        await asyncio.sleep(0.3)
        running.remove(name)

    handoffs = [await crashed(mq, channel, f"job {number}", 2) for number in range(12)]
    async with mq.running():
        await asyncio.gather(*map(result, handoffs))
    assert max(most) > 1


async def test_a_last_run_has_only_company_that_never_crashed(mq, monkeypatch):
    monkeypatch.setattr(isolation, "_ALONE_MS", 0)
    channel = register(mq, "channel", "c", jobs := Jobs())
    await crashed(mq, channel, "last", 4)
    async with inside.serving(mq, relay=False):
        await until(lambda: jobs.running)
        once = await crashed(mq, channel, "quick once", 1)
        fresh = await crashed(mq, channel, "quick fresh", 0)
        await result(fresh)
        jobs.finish("last")
        await result(once)
    assert jobs.company["last"] == {"quick fresh"}


async def test_a_young_worker_tries_its_backlog_before_a_last_run(mq, monkeypatch):
    monkeypatch.setattr(isolation, "_CALM_MS", NEVER)
    channel = register(mq, "channel", "c", jobs := Jobs(), concurrency=2)
    last = await crashed(mq, channel, "quick last", 4)
    for number in range(6):
        await crashed(mq, channel, f"quick {number}", 0)
    async with mq.running():
        await result(last)
    assert list(jobs.company)[-1] == "quick last"


@pytest.mark.parametrize("style", ["def", "async def"])
@pytest.mark.parametrize(("parents", "childs"), [(2, 2), (3, 4), (4, 1), (4, 4)])
async def test_a_suspect_may_wait_for_a_child_that_has_crashed_too(mq, style, parents, childs):
    channel, found = mq.channel("c"), []

    def blocking(name):
        if name == "parent":
            return channel.handoff("child").result_sync()
        found.append(channel.handoff("parent").status_sync().execution)
        return name

    async def awaiting(name):
        if name == "parent":
            return await channel.handoff("child").result()
        found.append((await channel.handoff("parent").status()).execution)
        return name

    channel.consumer(concurrency=1, max_attempts=1)(blocking if style == "def" else awaiting)
    parent = await crashed(mq, channel, "parent", parents)
    async with inside.serving(mq, relay=False):
        await until_status(parent, execution="running")
        await crashed(mq, channel, "child", childs)
        assert await result(parent) == "child"
    # Were the child a poison, a parent on its last run would die of it, so that one has left.
    assert found == ["waiting" if parents == 4 else "running"]


async def supervised(app, count, work):
    """Replaces each of `count` workers when it dies, until `work` is done."""
    task = asyncio.ensure_future(work)
    workers = [app.start("worker", "app:mq") for _ in range(count)]

    def replace_the_dead():
        workers[:] = [w if w.poll() is None else app.start("worker", "app:mq") for w in workers]
        return task.done()

    await until(replace_the_dead, PATIENCE * 2)
    return task.result()


@pytest.mark.parametrize("workers", [1, 2])
async def test_several_poisons_are_stopped_and_their_long_neighbours_are_not(app, mq, workers):
    app.write("""
        from handoff_mq.worker import isolation
        isolation._ALONE_MS = isolation._CALM_MS = 200

        @mq.channel("c").consumer(max_attempts=1)
        def handle(name):
            time.sleep(0.1 if "poison" in name else 1)
            if "poison" in name:
                die()
    """)
    app.configure(lease="600ms")
    channel = mq.channel("c")
    handoffs = [await crashed(mq, channel, name, 0) for name in ("a", "b", "poison 1", "poison 2")]
    outcomes = asyncio.gather(*(h.result() for h in handoffs), return_exceptions=True)
    found = await supervised(app, workers, outcomes)
    assert [error and error.reason for error in found] == [None, None, "crash_loop", "crash_loop"]


async def test_a_parent_outlives_its_poisonous_child(app, mq):
    app.write("""
        channel = mq.channel("c")

        @channel.consumer(concurrency=1, max_attempts=1)
        async def handle(name):
            if name == "poison":
                die()
            try:
                await (await channel.send("poison", key="poison")).result()
            except HandoffFailed as error:
                return str(error.reason)
    """)
    app.configure(lease="500ms")
    channel = mq.channel("c")
    assert await supervised(app, 1, result(await channel.send("parent"))) == "crash_loop"
    assert "died 5 times" in (await failure(channel.handoff("poison"))).detail


async def test_after_two_kills_a_worker_resumes_everything_and_takes_new_work(app, mq):
    app.write("""
        mq.channel("chat").consumer(lambda text: text)

        @mq.channel("research").consumer(max_attempts=1)
        def research(number):
            note(os.getpid())
            wait_for_file("finish")
    """)
    research = mq.channel("research")
    jobs = [await research.send(number) for number in range(3)]
    for is_killed in (True, True, False):
        worker = await app.worker()
        await until(lambda pid=worker.pid: app.notes().count(pid) == 3)
        if is_killed:
            worker.kill()
    assert await result(await mq.channel("chat").send("hello")) == "hello"
    app.touch("finish")
    assert await asyncio.gather(*map(result, jobs)) == [None] * 3
