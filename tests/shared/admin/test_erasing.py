import asyncio
import threading
import uuid

import pytest

from handoff_mq import ConfigError, HandoffFailed, Reject
from handoff_mq.records.names import derive_id
from handoff_mq.records.stored import SIGNING_CELL
from handoff_mq.store.repository import Repository
from handoff_mq.waits import steering
from tests.support import inside, raw
from tests.support.histories import KEY, KINDS, Desk, found_in, history
from tests.support.waiting import PATIENCE, failure, result, until, until_status


@pytest.mark.parametrize("keys", [[], [KEY]])
@pytest.mark.parametrize("is_finished", [False, True])
async def test_nothing_of_the_subject_is_left_and_others_lose_nothing(make_mq, keys, is_finished):
    mq, operator = make_mq(encryption_keys=keys), make_mq(encryption_keys=keys)
    desk = Desk(mq, mq)
    async with mq.running():
        ada, grace = await desk.until_waiting("Ada"), await desk.until_waiting("Grace")
        await desk.set_aside(mq, ada, "Ada")
        if is_finished:
            await desk.approve(ada, "Ada")
    await mq.drain()
    before = await raw.parts(mq)
    assert found_in(await raw.everything(mq, with_keys=True), "Ada") > set(KINDS[:6])

    planned = await operator.admin.erase("Ada", dry_run=True)
    channels = {"cases": 1, "doomed": 1, "experts": 1, "notices": 1} | (
        {"mail": 1} if is_finished else {}
    )
    assert (planned.channels, planned.dead_letters) == (channels, 1)
    assert (planned.cancelled, await raw.parts(mq)) == (not is_finished, before)
    erased = await operator.admin.erase("Ada")
    assert (erased.channels, erased.unfinished) == (channels, [])
    assert not found_in(await raw.everything(mq, with_keys=True), "Ada")
    assert (await failure(ada)).reason == "cancelled"
    assert (await operator.admin.erase("Ada")).handoffs == 0

    async with mq.running():
        await desk.approve(grace, "Grace")
    await mq.admin.erase("Grace"), await mq.drain()
    assert not [name for (_, name), data in (await raw.parts(mq)).items() if data]
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


async def test_a_duplicate_or_a_second_send_does_not_run(mq):
    channel, calls = mq.channel("c"), []
    channel.consumer(calls.append)
    handoff = await channel.send("state", key="ada@example.com", subject=7, headers={"to": "Ada"})
    envelope = await inside.envelope(mq, handoff)
    assert (await mq.admin.erase("7")).cancelled == 1
    await inside.deliver(mq, envelope), await inside.deliver(mq, envelope, to="the dead queue")
    await channel.send("state", key="ada@example.com", subject=7), await mq.drain()
    assert (calls, await mq.admin.dead_letters()) == ([], [])
    stored = await raw.everything(mq)
    assert b"ada@example.com" not in stored and b"cAda" not in stored


async def test_running_work_stops_and_its_line_and_its_parent_go_on(mq, monkeypatch):
    monkeypatch.setattr(steering, "ANSWER_SECONDS", PATIENCE)
    chat, parents = mq.channel("chat", order_by=lambda state: "one key"), mq.channel("parents")
    started = asyncio.Event()

    @chat.consumer(per_tenant=1)
    async def reply(state, ctx):
        if state == "hang":
            started.set()
            await asyncio.Future()
        return state

    @parents.consumer
    async def parent(state, ctx):
        [error] = await ctx.ask_all("ask", chat, ["hang"], subject="Ada", return_exceptions=True)
        return error.reason

    async with mq.running():
        asking = await parents.send(0, tenant="t")
        await started.wait()
        follower = await chat.send("next", subject="Grace", tenant="t")
        erased = await mq.admin.erase("Ada")
        assert (erased.held_by, len(erased.unfinished)) == ([asking.id], 1)
        assert (await result(asking), await result(follower)) == ("cancelled", "next")


async def test_an_erased_dead_head_frees_its_line(mq):
    chat = mq.channel("chat", order_by=lambda state: "one key")

    @chat.consumer
    def reply(state):
        if state == "bad":
            raise Reject

    await chat.send("bad", subject="Ada")
    follower = await chat.send("good")
    await mq.drain(), await mq.admin.erase("Ada"), await mq.drain()
    await until_status(follower, execution="completed")


async def test_code_that_does_not_stop_is_reported_and_records_nothing(mq, monkeypatch):
    channel, started, release = mq.channel("c"), threading.Event(), threading.Event()

    @channel.consumer
    def handle(state, ctx):
        ctx.step(
            "pay",
            lambda: started.set() or (release.wait(45) and "Ada's secret step."),
            repeat=False,
        )

    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0.2)
    async with mq.running():
        handoff = await channel.send(0, subject="Ada")
        await until(started.is_set)
        erased = await mq.admin.erase("Ada")
        release.set()
    assert erased.unfinished == [f"{handoff.id} has not stopped, or its service has not answered"]
    assert not found_in(await raw.everything(mq), "Ada")


async def test_a_thread_that_outlives_the_erase_cannot_send(mq):
    channel, onward, refusals = mq.channel("c"), mq.channel("onward"), []
    started, release = threading.Event(), threading.Event()
    publish = onward.publisher(key=lambda: "published")(lambda: "Ada's secret state.")

    @channel.consumer
    def handle(state):
        started.set(), release.wait(45)
        for send in (lambda: onward.send_sync("Ada's secret state.", key="late"), publish):
            try:
                send()
            except HandoffFailed as refusal:
                refusals.append(refusal.detail)

    async with mq.running():
        await channel.send(0, subject="Ada")
        await until(started.is_set)
        await mq.admin.erase("Ada")
        release.set()
        await until(lambda: len(refusals) == 2)
    assert set(refusals) == {"its subject was erased"}
    assert not found_in(await raw.everything(mq), "Ada")


async def test_subjects_share_no_chunks(mq):
    chat, onward = mq.channel("chat", order_by=lambda said: "one key"), mq.channel("onward")
    chat.consumer(lambda said, ctx: ctx.send_on_complete(onward, said, key=ctx.key, subject="Joan"))
    for who in ("Ada", "Grace"):
        await chat.send(history(4), key=who, subject=who)
    await mq.drain(), await mq.admin.erase("Ada")
    kept = chat.handoff("Grace"), onward.handoff("Ada"), onward.handoff("Grace")
    assert [(await mq.admin.show(one.id, state=True))["state"] for one in kept] == [history(4)] * 3


async def test_a_conflicting_state_and_a_notice_that_is_not_yet_sent_go_too(make_mq):
    mq, bare = make_mq(), make_mq()
    channel, onward = mq.channel("c"), mq.channel("onward")

    @channel.consumer(on_dead=mq.sink("notices")(lambda notice: None))
    def handle(state, ctx):
        ctx.send_on_complete(onward, "Ada's secret state.", key="taken")

    await onward.send("another's", key="taken"), await channel.send(0, subject="Ada")
    await mq.drain()
    await bare.channel("c").send(0, key="Ada's secret death.", ttl=0, subject="Ada")
    await bare.drain()
    assert (await mq.admin.erase("Ada")).dead_letters == 2
    await mq.drain()
    assert not found_in(await raw.everything(mq), "Ada")
    assert (await onward.handoff("taken").status()).delivery != "cancelled"


async def test_its_cost_does_not_depend_on_other_subjects(mq, monkeypatch):
    channel, touched, subject = mq.channel("c"), [], uuid.uuid4()
    await asyncio.gather(*(channel.send(0, subject=n) for n in range(300)))
    ours = await channel.send(0, subject=subject)
    read = Repository.rows

    async def reading(self, ids, *arguments):
        touched.extend(ids)
        return await read(self, ids, *arguments)

    monkeypatch.setattr(Repository, "rows", reading)
    for scan in ("survey", "oldest", "newest"):
        monkeypatch.setattr(Repository, scan, None)
    assert (await mq.admin.erase(str(subject))).handoffs == 1
    monkeypatch.undo()
    assert set(touched) == {ours.id, derive_id("", "keys"), derive_id("", SIGNING_CELL)}


@pytest.mark.parametrize("subject", ["", 1.5, True, ["Ada"]])
async def test_a_wrong_subject_is_refused(mq, subject):
    with pytest.raises(ConfigError, match="subject"):
        await mq.channel("c").send(0, subject=subject)
    with pytest.raises(ConfigError, match="subject"):
        await mq.admin.erase(subject)


async def test_the_command(app, mq):
    handoff = await mq.channel("c").send(0, subject="ada@example.com")
    assert (await app.json("erase", "ada@example.com", "--dry-run"))["channels"] == {"c": 1}
    assert (await handoff.status()).delivery == "pending"
    assert (await app.json("erase", "ada@example.com"))["cancelled"] == 1
    assert (await failure(handoff)).detail == "its subject was erased"
