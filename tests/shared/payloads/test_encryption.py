import hashlib

import pytest

from handoff_mq import ConfigError, HandoffFailed, KeyConflict, Reject
from handoff_mq.outbox.route import route_of
from handoff_mq.records.rows import Change
from handoff_mq.worker import shim
from tests.support import inside, raw
from tests.support.histories import KEY, KINDS, NEW_KEY, Desk, found_in, history, markers
from tests.support.waiting import failure, result, until_status

STATES = pytest.mark.parametrize("state", ["small", history(3)], ids=["small", "large"])


@pytest.mark.parametrize("keys", [[], [KEY]])
async def test_a_marker_in_every_kind_of_value_is_found_only_without_keys(make_mq, keys):
    mq = make_mq(encryption_keys=keys, signing_keys=["signed" * 16])
    desk = Desk(mq, mq)
    async with mq.running():
        case = await desk.until_waiting("Ada")
        await desk.set_aside(mq, case, "Ada")
        stored = await raw.everything(mq)
        await desk.approve(case, "Ada")
    await mq.drain()
    assert found_in(stored + await raw.everything(mq), "Ada") == (set() if keys else set(KINDS))
    shown = [await mq.admin.show(one.id, state=True) for one in await mq.admin.handoffs()]
    readable = found_in(repr(shown).replace("\\'", "'").encode(), "Ada")
    assert readable == set(KINDS) - {"prompt"}  # its wait is over
    assert markers("Ada")["event"] in [event.value async for event in case.events()]


@STATES
async def test_no_plain_hash_is_stored(make_mq, state):
    mq = make_mq(encryption_keys=[KEY])
    channel = mq.channel("c")
    channel.consumer(lambda state: state)
    await channel.send(state), await mq.drain()
    data = route_of(channel).state.encode(state, 1 << 20).data
    stored = await raw.everything(mq)
    for digest in (hashlib.sha256(data).digest()[:16], hashlib.sha256(data[:256]).digest()[:16]):
        assert digest not in stored and digest.hex().encode() not in stored


@STATES
async def test_rotation_rewrites_no_state_and_keys_stay_keys(make_mq, state):
    def channel_with(*keys):
        mq = make_mq(encryption_keys=keys)
        (channel := mq.channel("c")).consumer(lambda state: state)
        return mq, channel

    await channel_with()[1].send(state, key="plain")
    await channel_with(KEY)[1].send(state, key="old")
    await channel_with(KEY, NEW_KEY)[0].admin.migrate()
    before = await raw.parts(mq := channel_with(NEW_KEY, KEY)[0])
    await mq.admin.migrate()
    mq, channel = channel_with(NEW_KEY)
    for key in ("plain", "old"):
        await channel.send(state, key=key)
        with pytest.raises(KeyConflict):
            await channel.send("another", key=key)
    assert await raw.parts(mq) == before
    await channel.send(state, key="new"), await mq.drain()
    assert [await result(channel.handoff(key)) for key in ("plain", "old", "new")] == [state] * 3
    with pytest.raises(ConfigError, match="not among encryption_keys"):
        await result(channel_with(KEY)[1].handoff("new"))
    with pytest.raises(ConfigError, match="not among encryption_keys"):
        await channel_with(KEY)[1].send(state)


@pytest.mark.parametrize("keys", [[], [NEW_KEY]])
@pytest.mark.parametrize("is_sink", [False, True])
async def test_a_missing_key_is_no_dead_letter(make_mq, monkeypatch, caplog, keys, is_sink):
    def declare(mq):
        if is_sink:
            return mq.sink("c")(seen.append)
        mq.channel("c").consumer(max_attempts=1)(lambda state: seen.append(state))

    seen, right, wrong = [], make_mq(encryption_keys=[KEY]), make_mq(encryption_keys=keys)
    sender = make_mq(encryption_keys=[KEY])
    to = declare(sender) if is_sink else sender.channel("c")
    declare(right), declare(wrong)
    handoff = await to.send("secret")
    monkeypatch.setattr(shim, "MISSING_KEY_PAUSE_MS", 1000)
    with pytest.raises(ConfigError, match="encryption_keys"):
        await wrong.drain()
    assert "must wait: this is encrypted" in caplog.text
    assert "encryption_keys" in (await wrong.admin.show(handoff.id, state=True))["state_error"]
    async with right.running():
        await result(handoff)
    assert (seen, await right.admin.dead_letters()) == (["secret"], [])


async def test_a_relay_and_an_operator_need_no_key(make_mq):
    mq, bare = make_mq(encryption_keys=[KEY]), make_mq()
    desk = Desk(mq, mq)
    async with inside.serving(bare, consumers=False), inside.serving(mq, relay=False):
        case = await desk.until_waiting("Ada")
        [letter] = await bare.admin.dead_letters()
        shown = [await bare.admin.show(one, state=True) for one in (case.id, letter.id)]
        assert "secret " not in repr([shown, letter]) and "encryption_keys" in letter.detail
        with pytest.raises(ConfigError, match="encryption_keys"):
            await bare.admin.signal(case.id, "approval", '{"note": "yes"}')
        assert "encryption_keys" in (await bare.admin.replay(letter.id)).detail
        assert (await bare.admin.discard(letter.id)).outcome == "done"
        await desk.approve(case, "Ada")
    assert markers("Ada")["death"] in (await mq.admin.show(letter.id))["detail"]
    assert await bare.admin.prune(older_than=0) >= 3


@pytest.mark.parametrize("how", ["plain", "moved", "flipped", "another key id"])
@pytest.mark.parametrize("prefix", ["sent:", "chunk:", "consumer-journal:", "shared:", "saved:"])
async def test_other_bytes_in_the_place_of_encrypted_ones_are_refused(make_mq, how, prefix):
    mq = make_mq(encryption_keys=[KEY])
    channel, cipher = mq.channel("c"), mq._engine.payloads.cipher
    state = history(2) if prefix == "chunk:" else "small"

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("large", history, 3)
        if prefix == "saved:":
            await ctx.checkpoint("saved")
        await ctx.wait("go")

    handoff = await channel.send(state)
    await mq.drain()
    place, data = min((await raw.parts(mq, prefix)).items())
    other = {
        "plain": cipher.decrypt(place, data),
        "moved": cipher.encrypt(("0" * 32, place[1]), cipher.decrypt(place, data)),
        "flipped": inside.flip(data),
        "another key id": inside.flip(data[:5]) + data[5:],
    }
    await inside.repository(mq).write(Change([], {place: other[how]}))
    await handoff.signal("go"), await mq.drain()
    assert (await failure(handoff)).reason == "checksum_mismatch"


async def test_a_plain_signal_event_or_result_is_refused(make_mq):
    mq, bare = make_mq(encryption_keys=[KEY]), make_mq()
    channel, cipher = mq.channel("c"), mq._engine.payloads.cipher

    @channel.consumer
    async def handle(state, ctx):
        ctx.emit("event")
        return await ctx.wait("go", str)

    assert await bare.channel("c").handoff("k").signal("go", "plain, and early", early=True)
    handoff = await channel.send(0, key="k")
    await mq.drain()
    assert "plain or damaged" in (await mq.admin.show(handoff.id))["waits"][0]["problem"]
    await handoff.signal("go", "encrypted"), await mq.drain()
    assert await result(handoff) == "encrypted"
    found = await raw.parts(mq, "result:") | await raw.parts(mq, "events:")
    await inside.repository(mq).write(Change([], {k: cipher.decrypt(k, found[k]) for k in found}))
    assert (await failure(handoff)).reason == "checksum_mismatch"
    with pytest.raises(HandoffFailed, match="plain or damaged"):
        await anext(handoff.events())


async def test_work_that_began_plain_goes_on_encrypted(make_mq):
    runs, sides = [], [make_mq(), make_mq(encryption_keys=[KEY])]

    async def handle(state, ctx):
        await ctx.step("before", lambda: runs.append("before") or history(3))
        await ctx.wait("go")
        raise Reject(await ctx.step("after", lambda: markers("Ada")["step"]))

    for mq in sides:
        (channel := mq.channel("c")).consumer(handle)
        handoff = await channel.send(history(2), key="k")
        await mq.drain()
    await handoff.signal("go")
    async with mq.running():
        await until_status(handoff, execution="dead")
    assert markers("Ada")["step"] in (await failure(handoff)).detail and runs == ["before"]
    assert not found_in(await raw.everything(mq), "Ada")
