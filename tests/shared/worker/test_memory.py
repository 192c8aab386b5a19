"""A worker holds no more bytes of states than `max_worker_bytes`, however many slots are free."""

import asyncio
import gc
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, HandoffMQ
from handoff_mq.context.attempt import current_attempt
from handoff_mq.worker import memory
from tests.support import inside
from tests.support.waiting import PATIENCE, failure, result, until, until_status

UNIT = 100_000
ROOM_FOR_THREE = 3 * UNIT + 1000


def state(name, units=1):
    return {"name": name, "padding": "x" * int(units * UNIT)}


class Work:
    """Notes which states are held, and keeps each until the test lets it go."""

    def __init__(self):
        self.held, self.started, self.most = set(), [], 0
        self._gates, self._is_open = defaultdict(threading.Event), False
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, job):
        with self._lock:
            self.started.append(job["name"])
            self.held.add(job["name"])
            self.most = max(self.most, len(self.held))
            gate = self._gates[job["name"]]
            if self._is_open or not job["padding"]:
                gate.set()
        try:
            yield gate
        finally:
            self.held.remove(job["name"])

    def blocking(self, job):
        with self.holding(job) as gate:
            assert gate.wait(PATIENCE)

    async def awaiting(self, job):
        with self.holding(job) as gate:
            await until(gate.is_set)

    def finish(self, name):
        self._gates[name].set()

    def finish_all(self):
        with self._lock:
            self._is_open = True
            for gate in self._gates.values():
                gate.set()


def serve(mq, fn, kind="channel", name="jobs", **options):
    options = {"concurrency": 50} | options
    if kind == "sink":
        return mq.sink(name, **options)(fn)
    channel = mq.channel(name)
    channel.consumer(**options)(fn)
    return channel


async def pass_small_work(destination):
    """Once this is through, the worker has had its chance to start all that was sent before."""
    await result(await destination.send(state("small", 0)))


@pytest.mark.parametrize("kind", ["channel", "sink"])
@pytest.mark.parametrize("style", ["blocking", "awaiting"])
async def test_a_backlog_is_held_three_at_a_time_and_small_work_passes_it(make_mq, kind, style):
    mq, work = make_mq(max_worker_bytes=ROOM_FOR_THREE), Work()
    jobs = serve(mq, getattr(work, style), kind, max_attempts=1)
    sent = [await jobs.send(state(n)) for n in range(12)]
    async with mq.running():
        await until(lambda: len(work.held) >= 3)
        await pass_small_work(jobs)
        assert len(work.held) == 3
        work.most = 0
        work.finish_all()
        for handoff in sent:
            await result(handoff)
    assert work.most <= 3
    assert [(await handoff.status()).attempts for handoff in sent] == [1] * 12


async def test_channels_and_sinks_share_the_bound_as_work_arrives(make_mq):
    mq, work = make_mq(max_worker_bytes=ROOM_FOR_THREE), Work()
    both = [serve(mq, work.awaiting), serve(mq, work.awaiting, "sink", "out")]
    async with mq.running():
        sent = [await both[n % 2].send(state(n)) for n in range(8)]
        for destination in both:
            await pass_small_work(destination)
        await until(lambda: len(work.held) == 3)
        assert len(set(work.started) - {"small"}) == 3
        work.finish_all()
        for handoff in sent:
            await result(handoff)


@pytest.mark.parametrize("other_channel", [False, True])
async def test_a_state_past_the_bound_runs_alone_and_is_not_starved(make_mq, other_channel):
    mq, work = make_mq(max_worker_bytes=ROOM_FOR_THREE), Work()
    jobs = serve(mq, work.awaiting)
    others = serve(mq, work.awaiting, name="others") if other_channel else jobs
    async with mq.running():
        await others.send(state("first"))
        await until(lambda: work.held)
        await jobs.send(state("huge", 5))
        await pass_small_work(jobs)
        later = await others.send(state("later"))
        await pass_small_work(others)
        assert work.held == {"first"}
        work.finish("first")
        await until(lambda: "huge" in work.held)
        await pass_small_work(others)
        assert work.held == {"huge"}
        work.finish_all()
        await result(later)


async def test_work_overtakes_only_with_bytes_that_the_first_in_line_will_not_need(make_mq):
    mq, work = make_mq(max_worker_bytes=5 * UNIT + 1000), Work()
    jobs = serve(mq, work.awaiting)
    async with mq.running():
        for name, units in [("first", 2), ("large", 4), ("a", 1), ("b", 1)]:
            await jobs.send(state(name, units))
            await pass_small_work(jobs)
        assert work.held == {"first", "a"}
        work.finish("first")
        await until(lambda: work.held == {"large", "a"})
        work.finish_all()


async def test_what_has_no_room_is_left_untouched_for_another_worker(make_mq):
    full, other, here, there = make_mq(max_worker_bytes=UNIT), make_mq(), Work(), Work()
    jobs = serve(full, here.awaiting)
    serve(other, there.awaiting)
    there.finish_all()
    sent = [await jobs.send(state(n)) for n in range(6)]
    async with full.running(grace=0):
        await until(lambda: here.held)
        await pass_small_work(jobs)
        [running] = here.held
        for handoff in sent[:running] + sent[running + 1 :]:
            await until_status(handoff, execution="waiting", attempts=0)
            assert not (await inside.records(full, handoff)).consumer.history
        async with other.running():
            await until(lambda: len(there.started) == 5)
    assert here.started == [running, "small"]


async def test_work_can_expire_while_it_waits_for_room(make_mq):
    mq, work = make_mq(max_worker_bytes=ROOM_FOR_THREE), Work()
    jobs = serve(mq, work.awaiting)
    async with mq.running():
        await jobs.send(state("first"))
        await until(lambda: work.held)
        assert (await failure(await jobs.send(state("late", 3), ttl=1))).reason == "expired"
        await jobs.send(state("next"))
        await until(lambda: work.held == {"first", "next"})
        work.finish_all()
    assert "late" not in work.started


@pytest.mark.parametrize("kind", ["channel", "sink"])
async def test_a_thread_past_its_timeout_still_holds_its_bytes(make_mq, kind):
    mq, work = make_mq(max_worker_bytes=UNIT), Work()
    extra = {"idempotent": True} if kind == "sink" else {}
    slow = serve(mq, work.blocking, kind, "slow", timeout=1, max_attempts=1, **extra)
    jobs = serve(mq, work.awaiting)
    async with mq.running():
        await failure(await slow.send(state("overdue")))
        later = await jobs.send(state("later"))
        await pass_small_work(jobs)
        assert work.held == {"overdue"}
        work.finish_all()
        await result(later)


async def test_a_retry_counts_its_checkpoint_and_not_the_sent_state(make_mq):
    mq, work = make_mq(max_worker_bytes=ROOM_FOR_THREE), Work()

    async def grow(job, ctx):
        if job["name"] != "small" and not job["padding"]:
            await ctx.checkpoint(state(job["name"], 2))
            raise RuntimeError("try again")
        await work.awaiting(job)

    jobs = serve(mq, grow, backoff=0)
    async with mq.running():
        sent = [await jobs.send(state(n, 0)) for n in range(3)]
        for handoff in sent:
            await until(lambda: has_failed_once(mq, handoff))  # noqa: B023
        await until(lambda: work.held)  # a large state loads more slowly than the small work runs
        await pass_small_work(jobs)
        assert len(work.held) == 1
        work.finish_all()
        for handoff in sent:
            await result(handoff)


async def has_failed_once(mq, handoff):
    execution = (await inside.records(mq, handoff)).consumer
    return execution and execution.failures


@pytest.mark.parametrize("concurrency", [1, 50])
async def test_trees_of_large_states_finish_one_branch_at_a_time(make_mq, monkeypatch, concurrency):
    monkeypatch.setattr(memory, "_STANDSTILL_MS", 10**9)
    mq, work = make_mq(max_worker_bytes=2 * UNIT + 1000), Work()

    async def grow(job):
        with work.holding(job):
            if len(job["name"]) == 3:
                return 1
            names = [job["name"] + side for side in "lr"]
            children = [await tree.send(state(name), key=name) for name in names]
            return sum(await asyncio.gather(*(child.result() for child in children)))

    tree = serve(mq, grow, concurrency=concurrency)
    roots = [await tree.send(state(name)) for name in "abcde"]
    async with mq.running():
        assert [await result(root) for root in roots] == [4] * 5
    assert work.most <= 4  # two within the bound, then a child and a grandchild


async def test_handlers_that_wait_for_one_another_by_key_all_get_room(make_mq, monkeypatch):
    monkeypatch.setattr(memory, "_STANDSTILL_MS", 10**9)
    mq = make_mq(max_worker_bytes=UNIT)

    def follow(job):
        return job["name"] == 4 or jobs.handoff(job["name"] + 1).result_sync(PATIENCE)

    jobs = serve(mq, follow)
    sent = [await jobs.send(state(n), key=n) for n in range(5)]
    async with mq.running():
        assert await result(sent[0]) is True


@pytest.mark.parametrize("is_descendant", [True, False])
async def test_what_a_parent_needs_through_another_worker_gets_room(
    make_mq, monkeypatch, is_descendant
):
    monkeypatch.setattr(memory, "_STANDSTILL_MS", 10**9 if is_descendant else 50)
    mq, other = make_mq(max_worker_bytes=UNIT), make_mq()

    async def parent(job):
        if job["name"] == "leaf":
            return "done"
        return await (await to_middle.send(None, key="middle")).result()

    async def middle(_):
        if is_descendant:
            await to_jobs.send(state("leaf"), key="leaf")
        return await to_jobs.handoff("leaf").result()

    jobs, to_middle, to_jobs = serve(mq, parent), mq.channel("middle"), other.channel("jobs")
    serve(other, middle, name="middle")
    async with mq.running(), other.running():
        root = await jobs.send(state("root"))
        if not is_descendant:
            await until_status(to_middle.handoff("middle"), execution="running")
            await jobs.send(state("leaf"), key="leaf")
        assert await result(root) == "done"


async def test_a_delivery_that_is_being_reconciled_counts_too(make_mq):
    mq, work = make_mq(max_worker_bytes=UNIT), Work()

    async def call(job):
        if job["padding"]:
            raise TimeoutError

    out = serve(mq, call, "sink", backoff=0)

    @out.reconcile
    async def ask(job):
        with work.holding(job):
            await asyncio.sleep(0.05)
        return True

    sent = [await out.send(state(n)) for n in range(4)]
    async with mq.running():
        for handoff in sent:
            await result(handoff)
    assert (work.most, sorted(work.started)) == (1, [0, 1, 2, 3])


@dataclass
class Document:
    text: str


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_finished_work_leaves_no_states_behind(make_mq, monkeypatch, fails, in_a_thread):
    monkeypatch.setattr(memory, "_MOST_GARBAGE_BYTES", UNIT)
    mq, documents, alive = make_mq(max_worker_bytes=UNIT), [], []
    jobs = mq.channel("jobs", Document, result=Document)

    def work(document):
        documents.append(weakref.ref(document))
        alive.append(sum(earlier() is not None for earlier in documents))
        if fails:
            raise RuntimeError("no")
        return document

    async def on_the_loop(document):
        return work(document)

    jobs.consumer(max_attempts=1)(work if in_a_thread else on_the_loop)
    for _ in range(8):
        await jobs.send(Document("x" * UNIT))
    gc.disable()
    try:
        await mq.drain()
    finally:
        gc.enable()
    assert len(alive) == 8 and max(alive) <= 3


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_an_attempt_that_completes_leaves_nothing_for_the_collector(mq, in_a_thread):
    jobs, attempts = mq.channel("jobs"), []

    def work(number, ctx):
        attempts.append(weakref.ref(current_attempt.get()))
        return ctx.step("negate", lambda: -number)

    async def on_the_loop(number, ctx):
        return await work(number, ctx)

    jobs.consumer(work if in_a_thread else on_the_loop)
    sent = [await jobs.send(number) for number in range(20)]
    gc.disable()
    try:
        await mq.drain()
        await until(lambda: not any(attempt() for attempt in attempts))
    finally:
        gc.enable()
    assert [await result(one) for one in sent] == [-number for number in range(20)]


def test_the_bound_comes_from_the_environment_as_a_size(monkeypatch):
    assert HandoffMQ()._engine.settings.max_worker_bytes == 256 << 20
    monkeypatch.setenv("HANDOFF_MQ_MAX_WORKER_BYTES", "4 GiB")
    assert HandoffMQ()._engine.settings.max_worker_bytes == 4 << 30
    with pytest.raises(ConfigError, match="max_worker_bytes must be"):
        HandoffMQ(max_worker_bytes=0)
