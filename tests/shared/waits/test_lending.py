"""A handler or sink that waits for a result lends its slot, and takes one again to go on."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handoff_mq.waits import lending
from handoff_mq.worker import slots
from tests.support import inside
from tests.support.waiting import PATIENCE, failure, result, until, until_status


class Gates(dict):
    def __missing__(self, name):
        return self.setdefault(name, asyncio.Event())


async def until_free(channel, count):
    async def is_reported():
        readiness = await channel.readiness()
        return readiness.workers and readiness.free_slots == count

    await until(is_reported)


async def in_turn(children):
    return [await child.result() for child in children]


async def gathered(children):
    return await asyncio.gather(*(child.result() for child in children))


async def in_a_task_group(children):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(child.result()) for child in children]
    return [task.result() for task in tasks]


async def in_threads(children):
    return await asyncio.gather(*(asyncio.to_thread(c.result_sync, PATIENCE) for c in children))


@pytest.mark.parametrize("join", [in_turn, gathered, in_a_task_group, in_threads])
async def test_a_tree_grows_through_one_slot_with_one_handler_working(mq, join):
    tree, working, seen = mq.channel("tree"), set(), set()
    # On a small machine asyncio's own pool has fewer threads than the tree has waits.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))

    async def work(name):
        working.add(name)
        await asyncio.sleep(0.005)
        seen.add(len(working))
        working.remove(name)

    @tree.consumer(concurrency=1)
    async def grow(name):
        await work(name)
        if len(name) == 4:
            return 1
        leaves = await join([await tree.send(name + side, key=name + side) for side in "lr"])
        await work(name)
        return sum(leaves)

    async with mq.running():
        assert await result(await tree.send("t")) == 8
        await until_free(tree, 1)
    assert seen == {1}


@pytest.mark.parametrize("place", ["handler", "step", "publisher", "own pool"])
async def test_a_def_handler_lends_from_wherever_it_waits(mq, place):
    chain = mq.channel("chain")

    def wait(child):
        return child.result_sync(PATIENCE)

    publish = mq.channel("found").publisher(key=lambda child: child.id)(wait)

    @chain.consumer(concurrency=1)
    def descend(depth, ctx):
        if not depth:
            return 0
        child = chain.send_sync(depth - 1, key=depth)
        if place == "step":
            return 1 + ctx.step("wait", wait, child)
        if place == "own pool":
            with ThreadPoolExecutor() as pool:
                return 1 + pool.submit(wait, child).result()
        return 1 + (publish if place == "publisher" else wait)(child)

    handoff = await chain.send(3)
    async with asyncio.timeout(PATIENCE):
        await mq.drain()
    assert await handoff.result(timeout=0) == 3


@pytest.mark.parametrize("style", ["def", "async def"])
async def test_a_sink_lends_its_slot(mq, style):
    done = []

    def blocking(depth):
        if depth:
            sink.send_sync(depth - 1, key=depth).result_sync(PATIENCE)
        done.append(depth)

    async def awaiting(depth):
        if depth:
            await (await sink.send(depth - 1, key=depth)).result()
        done.append(depth)

    sink = mq.sink("nested", concurrency=1)(blocking if style == "def" else awaiting)
    async with mq.running():
        await result(await sink.send(2))
    assert done == [0, 1, 2]


async def test_a_handler_goes_on_once_a_slot_is_free_and_ahead_of_new_work(mq):
    channel, elsewhere, gates, events = mq.channel("c"), mq.channel("elsewhere"), Gates(), []

    @elsewhere.consumer
    async def child(_):
        await gates["child"].wait()

    @channel.consumer(concurrency=1)
    async def handle(name):
        if name == "parent":
            await (await elsewhere.send(0, key="child")).result()
        events.append(name)
        if name == "borrower":
            await gates[name].wait()

    async with inside.serving(mq) as supervisor:
        await channel.send("parent")
        await until_status(elsewhere.handoff("child"), execution="running")
        await channel.send("borrower")
        await until(lambda: events)
        new = await channel.send("new")
        await until_status(new, execution="waiting")
        gates["child"].set()
        await until(lambda: supervisor.worker.admission.slots._returning)
        assert events == ["borrower"]
        gates["borrower"].set()
        await result(new)
    assert events == ["borrower", "parent", "new"]


async def test_a_handler_lends_while_its_publishers_key_runs_in_another(mq):
    channel, callers = mq.channel("c"), []

    @mq.channel("found").publisher(key=lambda: "shared")
    async def find():
        return await channel.handoff("child").result()

    @channel.consumer(concurrency=1)
    async def handle(name):
        callers.append(name)
        return name if name == "child" else await find()

    async with mq.running(grace=0):
        parents = [await channel.send(name) for name in "ab"]
        await until(lambda: len(callers) == 2)
        await channel.send("child", key="child")
        assert await asyncio.gather(*map(result, parents)) == ["child"] * 2


async def test_a_result_that_is_already_there_lends_nothing(mq):
    channel, go, events = mq.channel("c"), asyncio.Event(), []

    @channel.consumer(concurrency=1)
    async def handle(name):
        if name == "reader":
            await go.wait()
            for _ in range(20):
                await channel.handoff("earlier").result()
        events.append(name)

    async with mq.running():
        await result(await channel.send("earlier", key="earlier"))
        await until_status(await channel.send("reader"), execution="running")
        await until_status(later := await channel.send("later"), execution="waiting")
        go.set()
        await result(later)
    assert events == ["earlier", "reader", "later"]


def timed_out(handoff):
    return handoff.result(timeout=0.3)


def cancelled(handoff):
    return asyncio.wait_for(handoff.result(), 0.3)


@pytest.mark.parametrize("give_up", [timed_out, cancelled])
@pytest.mark.parametrize("child_ends", [True, False])
async def test_a_wait_that_is_given_up_waits_for_a_slot_but_not_for_ever(
    mq, monkeypatch, give_up, child_ends
):
    monkeypatch.setattr(lending, "_OVERTIME_SECONDS", PATIENCE if child_ends else 0.05)
    channel, release, events = mq.channel("c"), asyncio.Event(), []

    @channel.consumer(concurrency=1)
    async def handle(name):
        if name == "child":
            events.append("child began")
            await release.wait()
        else:
            child = await channel.send("child", key="child")
            while not events:
                with pytest.raises(TimeoutError):
                    await give_up(child)
        events.append(name)

    async with inside.serving(mq) as supervisor:
        parent = await channel.send("parent")
        if child_ends:
            await until(lambda: events and supervisor.worker.admission.slots._returning)
        else:
            await result(parent)
        release.set()
        await result(parent), await result(channel.handoff("child"))
        await until_free(channel, 1)
    assert events[1:] == (["child", "parent"] if child_ends else ["parent", "child"])


async def test_a_task_that_outlives_its_handler_neither_holds_nor_lends_a_slot(mq):
    channel, gates, tasks, started = mq.channel("c"), Gates(), [], []

    async def wait_later():
        await gates["later"].wait()
        return await channel.handoff("last").result()

    @channel.consumer(concurrency=1)
    async def handle(name):
        started.append(name)
        if name == "parent":
            tasks.append(asyncio.create_task(channel.handoff("last").result()))
            tasks.append(asyncio.create_task(wait_later()))
        if name != "last":
            await gates[name].wait()
        return name

    async with mq.running():
        parent = await channel.send("parent")
        await until(lambda: started)
        await channel.send("borrower")
        await until(lambda: "borrower" in started)
        gates["parent"].set()
        await result(parent)
        gates["later"].set()
        await until_status(await channel.send("last", key="last"), execution="waiting")
        await until_free(channel, 0)
        assert started == ["parent", "borrower"]
        gates["borrower"].set()
        assert await asyncio.gather(*tasks) == ["last", "last"]
        await until_free(channel, 1)


async def test_a_handler_that_times_out_while_its_slot_is_lent_fails_and_loses_no_slot(mq):
    channel = mq.channel("c")

    @channel.consumer(concurrency=2, timeout=0.2, max_attempts=1)
    async def handle(_, ctx):
        working = ctx.step("keeps the timeout running", asyncio.sleep, 1000)
        await asyncio.gather(working, channel.handoff("never sent").result())

    async with mq.running():
        for handoff in [await channel.send(number) for number in range(5)]:
            assert "timeout" in (await failure(handoff)).detail
        await until_free(channel, 2)


async def test_a_stop_hands_waiting_parents_back_and_leaves_no_thread_stuck(mq, make_mq):
    channel, elsewhere, returned = mq.channel("c"), mq.channel("elsewhere"), threading.Event()

    @channel.consumer(concurrency=1)
    def handle(key):
        elsewhere.send_sync(0, key=key).result_sync()
        returned.set()

    async with mq.running(grace=0):
        parents = [await channel.send(key) for key in "ab"]
        for key in "ab":
            await until_status(elsewhere.handoff(key), execution="waiting")
    for parent in parents:
        await until_status(parent, execution="waiting", attempts=0)
    other = make_mq()
    other.channel("elsewhere").consumer(lambda _: None)
    await other.drain()
    await until(returned.is_set)


async def test_a_blocking_wait_on_the_workers_own_loop_still_ends(mq, app):
    app.write('mq.channel("elsewhere").consumer(lambda number: number + 1)')
    await app.worker()
    channel, elsewhere = mq.channel("c"), mq.channel("elsewhere")

    @channel.consumer(concurrency=1)
    async def handle(number):
        return elsewhere.send_sync(number, key=number).result_sync()

    async with mq.running():
        assert await result(await channel.send(1)) == 2
        await until_free(channel, 1)


async def backlog(mq, channel, count):
    handoffs = [await channel.send(number) for number in range(count)]
    await inside.deliver(mq, *[await inside.envelope(mq, handoff) for handoff in handoffs])
    return handoffs


async def test_children_overtake_a_backlog_of_parents(mq, monkeypatch):
    monkeypatch.setattr(slots, "_CROWD", 4)
    monkeypatch.setattr(slots, "_STANDSTILL_MS", PATIENCE * 1000)
    channel, waiting, crowds = mq.channel("c"), set(), []

    @channel.consumer(concurrency=1)
    async def handle(state):
        if state != "child":
            waiting.add(state)
            crowds.append(len(waiting))
            await (await channel.send("child", key=state)).result()
            waiting.remove(state)

    parents = await backlog(mq, channel, 30)
    async with mq.running():
        await asyncio.gather(*map(result, parents))
    assert max(crowds) <= 4


async def test_parents_that_need_what_is_behind_their_backlog_get_to_it(mq, monkeypatch):
    monkeypatch.setattr(slots, "_CROWD", 4)
    monkeypatch.setattr(slots, "_STANDSTILL_MS", 50)
    channel, answers = mq.channel("c"), mq.channel("answers")
    answers.consumer(lambda answer: answer)

    @channel.consumer(concurrency=1)
    async def handle(number):
        if number == 14:
            await answers.send("yes", key="all")
        return await answers.handoff("all").result()

    parents = await backlog(mq, channel, 15)
    async with mq.running():
        assert await asyncio.gather(*map(result, parents)) == ["yes"] * 15


async def test_parents_that_hold_a_pooled_connection_while_they_wait_all_finish(mq, monkeypatch):
    monkeypatch.setattr(slots, "_OVERBOOK_SECONDS", 0.1)
    parents, children, pool = mq.channel("parents"), mq.channel("children"), asyncio.Semaphore(2)
    children.consumer(lambda state: state)

    @mq.resource
    def connection():
        return pool

    @parents.consumer(concurrency=2)
    async def parent(state, connection):
        return await (await children.send(state, key=state, delay=0.2)).result()

    handoffs = [await parents.send(number) for number in range(6)]
    async with mq.running():
        assert [await result(handoff) for handoff in handoffs] == list(range(6))
