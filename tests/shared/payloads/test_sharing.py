"""A history is stored once, however many hops, steps or turns it passes through."""

import asyncio

import pytest

from handoff_mq import Reject
from handoff_mq.payloads import pools
from handoff_mq.records.rows import Change
from handoff_mq.store.repository import Repository
from handoff_mq.testing import Sandbox
from tests.support import inside, raw
from tests.support.histories import KEY, history, turn
from tests.support.waiting import failure, result

TURNS = 30


def sizes_written(monkeypatch):
    sizes, write = [], Repository._write_batch

    async def counting(self, groups):
        sizes.extend(change.size for group in groups for change in group)
        return await write(self, groups)

    monkeypatch.setattr(Repository, "_write_batch", counting)
    return sizes


async def through_a_chain(mq):
    agents, ends = mq.channel("agents"), []

    @agents.consumer
    def agent(said, ctx):
        ctx.checkpoint(said := [*said, turn(len(said))])
        (ends.append if len(said) == TURNS else lambda _: ctx.send_on_complete(agents, said))(said)

    await agents.send([])
    await mq.drain()
    return ends[0]


async def through_steps(mq):
    agents = mq.channel("agents")

    @agents.consumer(backoff=0)
    async def agent(said, ctx):
        for number in range(TURNS):
            said = await ctx.step(f"turn {number}", lambda said: [*said, turn(len(said))], said)
            if number == TURNS // 2 and ctx.attempt == 1:
                raise LookupError
        return said

    handoff = await agents.send([])
    await mq.drain()
    return await result(handoff)


async def through_sends(mq):
    agents, ends = mq.channel("agents"), []

    @agents.consumer
    async def agent(said, ctx):
        if len(said := [*said, turn(len(said))]) == TURNS:
            return ends.append(said)
        await agents.send(said, key=len(said))

    await agents.send([])
    await mq.drain()
    return ends[0]


async def through_asks(mq):
    agents, experts = mq.channel("agents"), mq.channel("experts")
    experts.consumer(lambda said: turn(len(said)))

    @agents.consumer
    async def agent(said, ctx):
        for number in range(TURNS):
            said = [*said, await ctx.ask(f"turn {number}", experts, said)]
            if number == TURNS // 2:
                await ctx.sleep("suspend", "400ms")
        return said == history(TURNS)

    async with mq.running():
        return await result(await agents.send([])) and history(TURNS)


async def through_nested_asks(mq):
    agents = mq.channel("agents")

    @agents.consumer
    async def agent(said, ctx):
        if len(said := [*said, turn(len(said))]) == TURNS:
            return said
        return await ctx.ask("next", agents, said)

    async with mq.running():
        return await result(await agents.send([]))


async def through_an_order_key(mq):
    chat = mq.channel("chat", order_by=lambda said: "one key")
    chat.consumer(lambda said: said)
    sent = [await chat.send(history(turns + 1)) for turns in range(TURNS)]
    await mq.drain()
    return await result(sent[-1])


@pytest.mark.parametrize(
    ("way", "keys"),
    [
        *[(way, []) for way in (through_a_chain, through_steps, through_sends, through_asks)],
        (through_nested_asks, []),
        *[(through_an_order_key, []), (through_an_order_key, [KEY]), (through_steps, [KEY])],
    ],
)
async def test_a_history_is_stored_and_sent_about_once(make_mq, monkeypatch, way, keys):
    mq, written = make_mq(encryption_keys=keys), sizes_written(monkeypatch)
    assert await way(mq) == history(TURNS)
    final = TURNS * 20_000
    assert await raw.size(mq) < 2 * final and sum(written) < 2.5 * final
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


async def test_a_state_like_no_other_stays_out_of_pools(mq):
    first, second = mq.channel("first"), mq.channel("second")
    first.consumer(lambda _, ctx: ctx.send_on_complete(second, [turn(8), turn(9)]))
    await first.send(history(2))
    await mq.drain()
    assert await raw.parts(mq, "chunk:") and not await raw.parts(mq, "shared:")


@pytest.mark.parametrize("ending", ["dead", "suspended"])
async def test_a_descendant_keeps_its_chunks_and_no_others(mq, ending):
    agents, is_mended = mq.channel("agents"), False

    @agents.consumer
    async def agent(state, ctx):
        hop, *said = state
        if hop < 8:
            return ctx.send_on_complete(agents, [hop + 1, *said[1:], turn(hop + 4)], key=hop + 1)
        if ending == "dead" and not is_mended:
            raise Reject
        await ctx.wait("go")
        return said

    await agents.send([0, *history(4)])
    await mq.drain()
    before, last = len(await raw.parts(mq, "shared:")), agents.handoff(8)
    assert await mq.admin.prune(older_than=0) == 8
    kept = {name for _, name in await raw.parts(mq, "shared:")}
    assert kept == set((await inside.part_names(mq, last))[1:]) and len(kept) < before / 2
    is_mended = True
    await mq.admin.replay(last.id), await last.signal("go"), await mq.drain()
    assert await result(last) == history(12)[8:]
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


async def test_a_conversation_that_never_ends_does_not_grow(mq, store_url):
    chat, sizes = mq.channel("chat", order_by=lambda said: "one key"), []
    chat.consumer(len)
    with Sandbox(mq, store=None if store_url.startswith("sqlite") else store_url) as sandbox:
        for day in range(24):
            handoff = await chat.send([turn(day + at) for at in range(4)])
            await sandbox.drain()
            assert await result(handoff) == 4
            sandbox.advance("2d")
            await mq.admin.prune()
            sizes.append((await raw.size(mq), len(await raw.leftovers(mq))))
    assert all(late < early * 1.3 for early, late in zip(sizes[8], sizes[-1], strict=True))


@pytest.mark.parametrize("call", range(6))
async def test_a_prune_before_any_call_of_a_send_loses_nothing(make_mq, monkeypatch, call):
    mq, other = make_mq(), make_mq()
    chat = mq.channel("chat", order_by=lambda said: "one key")
    chat.consumer(lambda said: said)
    await chat.send(history(4)), await mq.drain()
    repository, calls = inside.repository(mq), []

    def pruning_first(method):
        async def wrapped(*arguments):
            if len(calls) == call:
                assert await other.admin.prune(older_than=0) == 1
            calls.append(method)
            return await method(*arguments)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("part_names", "load", "write"):
            patch.setattr(repository, name, pruning_first(getattr(repository, name)))
        handoff = await chat.send(history(5))
    assert len(calls) > call
    await other.admin.prune(older_than=0), await mq.drain()
    assert await result(handoff) == history(5)
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


@pytest.mark.parametrize("call", range(3))
async def test_a_send_and_a_prune_inside_a_sweep_lose_nothing(make_mq, monkeypatch, call):
    """The sweep has listed a user, which passes its chunks on and is gone before it is read."""
    mq, sweeper = make_mq(), make_mq()
    chat = mq.channel("chat", order_by=lambda said: said[0])
    chat.consumer(lambda said: said)
    first = await chat.send(["k", *history(4)], delay="1h")
    repository, calls, sent = inside.repository(sweeper), [], []

    def after_a_turn(method):
        async def wrapped(*arguments):
            if len(calls) == call:
                sent.append(await chat.send(["k", *history(5)]))
                assert await inside.repository(mq).write(Change([], erase=first.id))
            calls.append(method)
            return await method(*arguments)

        return wrapped

    for name in ("part_names", "load", "erase_unlocked"):
        monkeypatch.setattr(repository, name, after_a_turn(getattr(repository, name)))
    await asyncio.sleep(0.01)
    await sweeper.admin.prune(older_than=0)
    assert (await mq.admin.show(sent[0].id, state=True))["state"] == ["k", *history(5)]


async def test_a_pin_that_its_sender_has_left_lapses(mq, monkeypatch):
    chat = mq.channel("chat", order_by=lambda said: "one key")
    chat.consumer(len)
    await chat.send(history(4)), await mq.drain()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(mq._engine.outbox, "send", None)
        await chat.send(history(5))
    await mq.admin.prune(older_than=0)
    assert await raw.parts(mq, "pin:") and await raw.parts(mq, "shared:")
    monkeypatch.setattr(pools, "PIN_MS", -1000)
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


@pytest.mark.parametrize("keys", [[], [KEY]])
@pytest.mark.parametrize("how", [inside.flip, lambda data: None])
@pytest.mark.parametrize("key", ["2", "a new one"])
async def test_sending_a_state_again_mends_all_that_share_a_chunk(make_mq, keys, how, key):
    mq = make_mq(encryption_keys=keys)
    chat = mq.channel("chat", order_by=lambda said: "one key")
    chat.consumer(len)
    sent = [await chat.send(history(4 + n), key=str(n)) for n in range(3)]
    name = (await inside.part_names(mq, sent[0]))[4]
    [(place, data)] = (await raw.parts(mq, name)).items()
    damage = Change([], {place: how(data)}) if how(data) else Change([], drops=[place])
    await inside.repository(mq).write(damage), await mq.drain()
    assert (await failure(sent[0])).reason in ("checksum_mismatch", "checkpoint_missing")
    assert (await mq.admin.replay(sent[0].id)).outcome == "refused"
    await chat.send(history(6), key=key)
    assert (await mq.admin.replay(sent[0].id)).outcome == "done"
    await mq.drain()
    assert [await result(one) for one in sent] == [4, 5, 6]
    assert not await raw.parts(mq, "pin:")


async def test_a_damaged_step_is_a_dead_letter_and_does_not_run_again(mq):
    channel, runs = mq.channel("c"), []

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("large", lambda: runs.append(1) or history(3))
        await ctx.wait("go")

    handoff = await channel.send(0)
    await mq.drain()
    await inside.repository(mq).write(Change([], drops=list(await raw.parts(mq, "shared:"))[:1]))
    await handoff.signal("go"), await mq.drain()
    assert ((await failure(handoff)).reason, runs) == ("checkpoint_missing", [1])


async def test_a_saved_send_outlasts_the_step_that_it_builds_on(mq):
    channel, onward, runs = mq.channel("c"), mq.channel("onward"), []
    onward.consumer(lambda said: said)

    @channel.consumer
    async def handle(state, ctx):
        said = await ctx.step("large", lambda: [] if runs else history(4))
        await ctx.step("send", lambda: ctx.send_on_complete(onward, said, key="k"), repeat=False)
        if not runs:
            runs.append(1)
            raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    await mq.admin.replay(handoff.id, from_checkpoint="start")
    await mq.admin.prune(older_than=0), await mq.drain()
    assert await result(onward.handoff("k")) == history(4)
