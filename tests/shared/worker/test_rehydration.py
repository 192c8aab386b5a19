"""Resources, growing checkpoints, damaged checkpoints and lazy parts."""

import contextlib
import random
import threading
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, Lazy, Reject
from tests.support import inside
from tests.support.waiting import failure, result


async def test_resources_are_injected_and_closed_when_a_later_one_fails(mq):
    channel, events = mq.channel("c"), []

    @mq.resource
    async def first():
        events.append("open")
        try:
            yield "A"
        finally:
            events.append("close")

    @mq.resource
    @contextlib.contextmanager
    def second():
        if len(events) == 1:
            raise ConnectionError
        yield "B"

    @channel.consumer(backoff=0)
    async def handle(state, first, ctx, second):
        events.append(f"handle {ctx.attempt}")
        return first + second

    handoff = await channel.send(0)
    await mq.drain()
    assert await result(handoff) == "AB"
    assert events == ["open", "close", "open", "handle 2", "close"]


async def test_a_def_handler_shares_a_thread_with_its_resources(mq):
    channel, threads = mq.channel("c"), []

    @mq.resource
    def db():
        threads.append(threading.get_ident())
        yield
        threads.append(threading.get_ident())

    channel.consumer(lambda state, db: threads.append(threading.get_ident()))
    await channel.send(0)
    await mq.drain()
    assert len(threads) == 3 and len(set(threads)) == 1 and threading.get_ident() not in threads


async def test_a_resource_cannot_turn_a_failure_into_a_completion(mq):
    channel = mq.channel("c")

    @mq.resource
    def forgiving():
        return contextlib.suppress(ZeroDivisionError)

    channel.consumer(max_attempts=1)(lambda state, forgiving: 1 / 0)
    handoff = await channel.send(0)
    await mq.drain()
    assert "ZeroDivisionError" in str(await failure(handoff))


async def test_a_parameter_that_nothing_provides_stops_the_worker_from_starting(mq):
    mq.channel("c").consumer(lambda state, database: None)
    with pytest.raises(ConfigError, match="'database'"):
        await mq.drain()


def pages(count, seed=0):
    source = random.Random(seed)
    return [source.randbytes(10_000) for _ in range(count)]


async def test_a_checkpoint_writes_only_new_chunks_and_old_ones_go(mq, monkeypatch):
    channel, written = mq.channel("c", list[bytes]), {}
    store_class = type(inside.repository(mq).store)
    write = store_class.write

    async def counting(self, changes):
        for change in changes:
            for (_, name), data in change.parts.items():
                written[name] = written.get(name, 0) + len(data)
        return await write(self, changes)

    @channel.consumer(backoff=0)
    async def handle(state, ctx):
        if ctx.attempt == 2:
            return state == pages(5, seed=9)
        for count in range(101, 111):
            await ctx.checkpoint(pages(count))
        assert sum(written.values()) < 2 * 1_100_000  # whole snapshots would take eleven times
        for seed in range(6, 10):
            await ctx.checkpoint(pages(5, seed))
        raise RuntimeError

    monkeypatch.setattr(store_class, "write", counting)
    handoff = await channel.send(pages(100))
    await mq.drain()
    assert await result(handoff) is True
    needed = {
        name for saved in (None, 0, 1, 2) for name in await inside.part_names(mq, handoff, saved)
    }
    stored = {name for name in written if await inside.part(mq, handoff, name) is not None}
    assert {name for name in stored if not name.startswith("result")} == needed


async def dead_with_checkpoints(mq, count):
    channel, onward = mq.channel("c", int), mq.channel("next")

    @channel.consumer
    async def handle(state, ctx):
        for number in range(1, count + 1):
            ctx.send_on_complete(onward, number, key=number)
            await ctx.checkpoint(number)
        raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    await mq.admin.replay(handoff.id)
    return handoff


async def test_a_damaged_checkpoint_is_a_dead_letter_by_default(make_mq, metrics):
    mq, worker = make_mq(), make_mq()
    handoff = await dead_with_checkpoints(mq, 2)
    await inside.damage(mq, handoff, saved=-1)
    worker.channel("c", int).consumer(lambda state: state)
    await worker.drain()
    assert (await failure(handoff)).reason == "checksum_mismatch"
    assert (metrics["no_readable_checkpoint_count"], metrics["deserialization_fallback_count"]) == (
        1,
        0,
    )
    assert "--from-checkpoint" in (await mq.admin.replay(handoff.id)).detail
    await mq.admin.replay(handoff.id, from_checkpoint=1)
    await worker.drain()
    assert await result(handoff) == 1


@pytest.mark.parametrize(
    ("written", "damaged", "resumed"), [(5, 1, 4), (5, 2, 3), (1, 1, 0), (5, 3, None)]
)
async def test_last_good_resumes_from_the_previous_sound_checkpoint(
    make_mq, metrics, caplog, written, damaged, resumed
):
    mq, worker = make_mq(), make_mq()
    handoff = await dead_with_checkpoints(mq, written)
    for back in range(damaged):
        await inside.damage(mq, handoff, saved=-1 - back)
    worker.channel("c", int).consumer(on_corrupt="last_good")(lambda state: state)
    await worker.drain()
    if resumed is None:  # starting over from the sent state would hide how much was lost
        assert (await failure(handoff)).reason == "checksum_mismatch"
        return
    assert await result(handoff) == resumed
    assert metrics["deserialization_fallback_count"] == 1 and "older checkpoint" in caplog.text
    onward = worker.channel("next")
    sent = [n for n in range(1, 6) if (await onward.handoff(n).status()).delivery]
    assert sent == list(range(1, resumed + 1))


@dataclass
class Document:
    text: str


async def test_a_lazy_part_passes_through_an_agent_that_lacks_its_class(make_mq):
    first, middle, last = make_mq(), make_mq(), make_mq()
    onward = middle.channel("last")
    middle.channel("middle").consumer(
        lambda state, ctx: ctx.send_on_complete(onward, state, key="k")
    )
    end = last.channel("last", dict[str, Lazy[Document]])
    end.consumer(lambda state: state["doc"].get().text)
    await first.channel("middle", dict[str, Lazy[Document]]).send(
        {"doc": Lazy(Document("x" * 200_000))}
    )
    await middle.drain()
    await last.drain()
    assert await result(end.handoff("k")) == "x" * 200_000
