import pytest

from handoff_mq import ConfigError, Reject, settings
from handoff_mq.records import subjects
from handoff_mq.store import looks
from tests.support import raw
from tests.support.histories import KEY, NEW_KEY
from tests.support.waiting import failure, result


@pytest.mark.parametrize("keys", [[], [NEW_KEY]])
async def test_a_process_without_the_stores_key_writes_nothing(make_mq, keys):
    before, mq, lacking = make_mq(), make_mq(encryption_keys=[KEY]), make_mq(encryption_keys=keys)
    await before.channel("c").send("from before", key="plain")
    await mq.channel("c").send("encrypted", key="k")
    channel = lacking.channel("c")
    channel.consumer(lambda state: "asthma")

    @channel.publisher(key=lambda: "p")
    async def publish():
        return "asthma"

    for write in (
        lambda: channel.send("asthma"),
        publish,
        lambda: channel.handoff("plain").signal("go", "asthma"),
        lambda: channel.handoff("unsent").signal("go", "asthma", early=True),
        lambda: channel.handoff("plain").cancel("asthma"),
        lambda: lacking.admin.erase("Ada"),
        lacking.drain,
    ):
        with pytest.raises(ConfigError, match="encryption_keys"):
            await write()
    assert b"asthma" not in await raw.everything(mq)
    assert len(await lacking.admin.handoffs()) == 2
    assert await channel.handoff("k").cancel()


async def test_a_running_sender_sees_that_encryption_was_switched_on(make_mq, monkeypatch):
    monkeypatch.setattr(looks, "LOOK_AGAIN_MS", -1)
    await (channel := make_mq().channel("c")).send("plain")
    await make_mq(encryption_keys=[KEY]).admin.migrate()
    with pytest.raises(ConfigError, match="this store is encrypted"):
        await channel.send("plain")


@pytest.mark.parametrize("keys", [[], [NEW_KEY]], ids=["off", "after a lost key"])
async def test_encryption_is_switched_off_on_purpose_and_on_again(app, make_mq, keys):
    first = make_mq(encryption_keys=[KEY])
    await first.channel("c").send("old", key="old", subject="Ada")
    assert "may now write" in str(await app.command("stop-encrypting"))
    mq = make_mq(encryption_keys=keys)
    await mq.channel("c").send("new", subject="Ada")
    erased = await mq.admin.erase("Ada")
    assert erased.handoffs == 1 and "only with the key" in erased.unfinished[0]
    if keys:
        assert await mq.admin.stop_encrypting()
    assert (await make_mq(encryption_keys=[KEY]).admin.erase("Ada")).handoffs == 1
    with pytest.raises(ConfigError, match="stop-encrypting"):
        await make_mq().channel("c").send("plain")


async def test_a_short_key_still_reads_behind_a_long_one(make_mq, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(settings, "_SHORTEST_KEY", 1)
        sender = make_mq(encryption_keys=["x"], signing_keys=["y"])
    await sender.channel("c").send("old", key="k")
    mq = make_mq(encryption_keys=[KEY, "x"], signing_keys=[NEW_KEY, "y"])
    (channel := mq.channel("c")).consumer(lambda state: state)
    await mq.drain()
    assert await result(channel.handoff("k")) == "old"


async def test_an_erase_finds_a_subject_under_every_key_and_under_none(make_mq):
    for keys in ([], [KEY], [NEW_KEY, KEY]):
        channel = (mq := make_mq(encryption_keys=keys)).channel("c")
        await channel.send(0, subject="Ada")
    await channel.send(0, subject="Grace")
    assert subjects.hash_of("Grace").encode() not in await raw.everything(mq, with_keys=True)
    erased = await make_mq(encryption_keys=[NEW_KEY]).admin.erase("Ada")
    assert (erased.channels, erased.unfinished) == ({"c": 3}, [])


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_why_work_is_being_undone_is_encrypted_meanwhile(make_mq, is_cancelled):
    mq, stored = make_mq(encryption_keys=[KEY]), []

    async def look(_):
        stored.append(await raw.everything(mq))

    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        await ctx.step("book", int, undo=look)
        await ctx.wait("go")
        raise Reject("in hospital")

    handoff = await channel.send(0)
    await mq.drain()
    await (handoff.cancel("in hospital") if is_cancelled else handoff.signal("go"))
    await look(None), await mq.drain()
    assert len(stored) == 2 and b"in hospital" not in b"".join(stored)
    assert "in hospital" in (await failure(handoff)).detail
