"""Handoffs of one order key run one at a time, in the order of their sending."""

import asyncio
import threading
import time

import pytest

from handoff_mq import ConfigError, HandoffFailed, Reject
from handoff_mq.ordering.rules.lines import PAGE, order_line
from handoff_mq.records.rows import Change, Put
from handoff_mq.testing import Sandbox
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status


def chat(mq, name="chat", **options):
    """Its states are (conversation, number)."""
    return mq.channel(name, order_by=lambda state: state[0], **options)


async def why(mq, handoff):
    return (await mq.admin.show(handoff.id))["why"]


async def test_conversations_run_side_by_side_and_each_in_order_through_retries(mq):
    channel, done, busy, most = chat(mq), [], set(), [0]

    @channel.consumer(backoff="5ms")
    async def handle(state, ctx):
        assert state[0] not in busy
        busy.add(state[0])
        most[0] = max(most[0], len(busy))
        await asyncio.sleep(0.01)
        busy.remove(state[0])
        if state[1] % 7 == 0 and ctx.attempt == 1:
            raise ConnectionError
        done.append(state)

    sent = [await channel.send((name, n)) for n in range(3 * PAGE + 2) for name in "abc"]
    async with mq.running():
        await asyncio.gather(*map(result, sent))
    for name in "abc":
        assert [n for of, n in done if of == name] == list(range(3 * PAGE + 2))
    assert most[0] > 1
    assert max([(await one.status()).attempts for one in sent]) == 2
    await mq.drain()
    assert await inside.leftovers(mq) == []


async def test_senders_whose_clocks_disagree_keep_the_order_of_their_commits(make_mq):
    senders = [make_mq() for _ in range(3)]
    channels, done = [chat(one) for one in senders], []
    channels[0].consumer(lambda state: done.append(state[1]))
    for number in range(30):
        await senders[number % 3].admin.migrate()
        senders[number % 3]._engine.clock.shift(-40 * (number % 3))
        await channels[number % 3].send(("a", number))
    await senders[0].drain()
    assert done == list(range(30))


async def test_every_way_of_sending_is_ordered(mq):
    channel, source, done = chat(mq), mq.channel("source"), []
    channel.consumer(lambda state: done.append(state[1]) or state[1])

    @channel.publisher(key=str)
    async def publish(number):
        return "a", number

    @source.consumer
    def relay(_, ctx):
        assert ctx.ask_all("all", channel, [("a", n) for n in range(24, 44)]) == [*range(24, 44)]
        for number in range(44, 64):
            ctx.send_on_complete(channel, ("a", number))

    head = await channel.send(("a", 0), delay="1h")
    await asyncio.to_thread(channel.send_sync, ("a", 1))
    await publish(2), await publish(3)
    await asyncio.gather(*(channel.send(("a", n)) for n in range(4, 24)))
    await source.send(None)
    await mq.drain()
    assert done == []
    await head.cancel()
    await mq.drain()
    assert done == list(range(1, 64))


@pytest.mark.parametrize("head", ["delayed", "retrying", "suspended"])
async def test_a_head_that_waits_holds_its_followers_and_no_one_else(mq, store_url, head):
    channel, done = chat(mq), []

    @channel.consumer(backoff="1h")
    async def handle(state, ctx):
        if state == ("a", 0) and head == "retrying" and ctx.attempt == 1:
            raise ConnectionError
        if state == ("a", 0) and head == "suspended":
            await ctx.sleep("nap", "1h")
        done.append(state)

    with Sandbox(mq, store=store_url) as sandbox:
        sandbox.duplicate_deliveries()
        first = await channel.send(("a", 0), key="first", delay="1h" if head == "delayed" else None)
        second, _ = await channel.send(("a", 1)), await channel.send(("b", 0))
        await sandbox.drain()
        assert done == [("b", 0)]
        assert f"behind 'first' ({first.id}), the head of its order key" in await why(mq, second)
        sandbox.advance("10m")
        status = await mq.admin.status()
        assert (status.channels[0].following, status.channels[0].oldest_wait) == (1, None)
        assert "handoff_outbox_lag_seconds" not in [alert.name for alert in status.alerts]
        await sandbox.drain(through_waits=True)
        assert done == [("b", 0), ("a", 0), ("a", 1)]


@pytest.mark.parametrize("repair", ["replay", "discard"])
async def test_a_dead_head_holds_them_with_an_alert_until_it_is_repaired(mq, repair):
    channel, done, is_broken = chat(mq), [], [True]

    @channel.consumer
    def handle(state):
        if state[1] == 0 and is_broken:
            raise Reject("no")
        done.append(state[1])

    async def held():
        alerts = (await mq.admin.status()).alerts
        return [a.value for a in alerts if a.name == "handoff_held_by_dead_letters"]

    head, *others = [await channel.send(("a", n)) for n in range(4)]
    await mq.drain()
    await others[1].cancel()
    await channel.send(("a", 4)), await channel.send(("a", 5))
    await mq.drain()
    assert (done, await held()) == ([], [4])
    assert (await mq.admin.show(head.id))["held_behind"] == 4
    assert "which is a dead letter (rejected)" in await why(mq, others[0])
    is_broken.clear()
    await getattr(mq.admin, repair)(head.id)
    await mq.drain()
    assert (done, await held()) == ([0] * (repair == "replay") + [1, 3, 4, 5], [])
    assert await inside.leftovers(mq) == []


async def test_an_expired_one_lets_them_go_and_its_replay_joins_at_the_end(mq, store_url):
    channel, done = chat(mq), []

    @channel.consumer
    async def handle(state, ctx):
        if state[1] in (0, 2):
            await ctx.wait("go")
        done.append(state[1])

    with Sandbox(mq, store=store_url) as sandbox:
        sent = [await channel.send(("a", n), ttl="1h" if n < 2 else None) for n in range(4)]
        await sandbox.drain()
        sandbox.advance("2h")
        await sandbox.drain()
        assert "behind an earlier handoff" in (await failure(sent[1])).detail
        for expired in sent[1], sent[0]:
            assert (await mq.admin.replay(expired.id, extend="1h")).outcome == "done"
            await sandbox.drain()
        await sent[0].signal("go")
        await sandbox.drain()
        assert done == []
        await sent[2].signal("go")
        await sandbox.drain()
        assert done == [2, 3, 1, 0]


async def test_a_key_that_was_idle_past_retention_starts_afresh(mq, store_url):
    channel, done = chat(mq), []
    channel.consumer(lambda state: done.append(state[1]))
    with Sandbox(mq, store=store_url) as sandbox:
        for start in (0, 3):
            for number in range(3):
                await channel.send(("a", start + number), key=number)
            await sandbox.drain()
            sandbox.advance("30d")
            await mq.admin.prune()
            assert (await mq.admin.handoffs(), await inside.leftovers(mq)) == ([], [])
    assert done == list(range(6))


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_new_handoff_replaces_the_unfinished_ones_once_they_have_stopped(mq, is_async):
    channel, log, started = chat(mq, when_busy="replace"), [], threading.Event()

    async def handle(state):
        log.append(f"start {state[1]}")
        started.set()
        try:
            await asyncio.sleep(60 * (state[1] == 0))
        finally:
            log.append(f"end {state[1]}")

    def handle_blocking(state):
        log.append(f"start {state[1]}")
        started.set()
        time.sleep(3 * (state[1] == 0))
        log.append(f"end {state[1]}")

    channel.consumer(handle if is_async else handle_blocking)
    async with mq.running():
        old = [await channel.send(("a", 0), key=0)]
        await until(started.is_set)
        *between, last = await asyncio.gather(
            *(channel.send(("a", n), key=n) for n in range(1, 3 * PAGE))
        )
        await result(last)
        await channel.send(("a", 0), key=0)  # a known key is no new handoff
    assert log == ["start 0", "end 0", f"start {last.key}", f"end {last.key}"]
    for one in (*old, *between):
        assert "replaced" in (await failure(one)).detail


async def test_a_replaced_dead_letter_is_kept_and_its_replay_cancels_nothing(mq):
    channel, done = chat(mq, when_busy="replace"), []

    @channel.consumer
    async def handle(state, ctx):
        if state[1] == 0 and ctx.attempt == 1:
            raise Reject
        await ctx.wait("go")
        done.append(state[1])

    dead = await channel.send(("a", 0))
    await mq.drain()
    new = await channel.send(("a", 1))
    await mq.drain()
    await mq.admin.replay(dead.id)
    await dead.signal("go")
    await mq.drain()
    await new.signal("go")
    await mq.drain()
    assert done == [1, 0]


@pytest.mark.parametrize("how", ["ask", "through another", "result"])
async def test_waiting_for_a_key_that_an_ancestor_holds_is_refused_at_once(mq, how):
    channel, helper = chat(mq), mq.channel("helper")

    @helper.consumer
    async def help_out(_, ctx):
        await ctx.ask("back", channel, ("a", 1))

    @channel.consumer
    async def handle(state, ctx):
        if state[1]:
            return "free"
        assert await ctx.ask("other key", channel, ("b", 1)) == "free"
        try:
            if how == "result":
                await (await channel.send(("a", 1), key="own")).result()
            await ctx.ask("own key", channel if how == "ask" else helper, ("a", 1))
        except (ConfigError, HandoffFailed) as error:
            return str(error)

    async with mq.running():
        assert "could never start" in await result(await channel.send(("a", 0)))


async def test_keys_may_be_tuples_or_none_and_a_wrong_one_sends_nothing(mq):
    channel = mq.channel("c", order_by=lambda state: state["key"])
    channel.consumer(lambda state: None)
    for key in [("t", 1), ("t", 2), ("t1", ""), 1, None]:
        await channel.send({"key": key}, delay="1h")
    again = {key: await channel.send({"key": key}) for key in [("t", 1), ("t", 3), None]}
    await mq.drain()
    statuses = [(await one.status()).execution for one in again.values()]
    assert statuses == ["waiting", "completed", "completed"]
    with pytest.raises(ConfigError, match="key of order_by must be a str, an int or a UUID"):
        await channel.send({"key": 1.5}, key="bad")
    with pytest.raises(KeyError):
        await channel.send({}, key="bad")
    assert (await channel.handoff("bad").status()).delivery is None
    with pytest.raises(ConfigError, match="needs order_by"):
        mq.channel("d", when_busy="replace")
    with pytest.raises(ConfigError, match="a plain function"):
        mq.channel("d", order_by="chat_id")


@pytest.mark.parametrize("what", ["row", "page"])
async def test_a_damaged_line_is_built_again(mq, what, caplog):
    channel, done = chat(mq), []

    @channel.consumer
    async def handle(state, ctx):
        if state[1] == 0:
            await ctx.wait("go")
        done.append(state[1])

    sent = []
    for number in range(3 * PAGE):
        sent.append(await channel.send(("a", number)))
        await asyncio.sleep(0.003)
    await mq.drain()
    repository, line_id = inside.repository(mq), order_line(await inside.envelope(mq, sent[0]))
    [row] = await repository.rows([line_id])
    garbled = Change([Put(row._replace(body=b"\xff"), row.token)])
    await repository.write(garbled if what == "row" else Change([], drops=[(line_id, "page:0")]))
    await sent[0].signal("go")
    async with mq.running():
        await until_status(sent[-1], execution="completed")
    assert done == list(range(3 * PAGE))
    assert "is damaged, and is built again" in caplog.text
