from contextlib import suppress

import pytest

from handoff_mq.store.repository import Repository
from handoff_mq.waits import joins
from tests.support import raw
from tests.support.histories import KEY, NEW_KEY, history
from tests.support.waiting import failure, result

KEYS = pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "with keys"])


@KEYS
@pytest.mark.parametrize("where", ["in a step", "before a checkpoint", "in the handler"])
async def test_a_staged_send_never_leaves_and_its_handler_goes_on(make_mq, keys, where):
    mq, mails = make_mq(encryption_keys=keys, signing_keys=keys), []
    jobs, mail = mq.channel("jobs"), mq.sink("mail")(mails.append)

    @jobs.consumer
    async def campaign(state, ctx):
        def write():
            for who in ("Ada", "Grace"):
                ctx.send_on_complete(mail, f"Dear {who}", subject=who)

        if where == "in a step":
            await ctx.step("write", write)
        elif state == "new":
            write()
        if where == "before a checkpoint":
            await ctx.checkpoint("written")
        return await ctx.wait("go")

    handoff = await jobs.send("new")
    await mq.drain()
    before = await raw.parts(mq)
    assert "Would stop 1 staged send." in (await mq.admin.erase("Ada", dry_run=True)).sentences()
    assert await raw.parts(mq) == before
    erased = await mq.admin.erase("Ada")
    assert (erased.staged_sends, erased.held_by) == (1, [handoff.id])
    decrypt = mq._engine.payloads.cipher.decrypt
    assert b"Dear Ada" not in b"".join(decrypt(*part) for part in (await raw.parts(mq)).items())
    await mq.admin.prune(older_than=0), await handoff.signal("go", "done"), await mq.drain()
    assert (await result(handoff), mails) == ("done", ["Dear Grace"])
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []


@KEYS
@pytest.mark.parametrize(
    "answer", [None, "Ada has asthma", history(3)], ids=["none", "small", "large"]
)
async def test_a_parent_keeps_its_answer_and_is_named_until_it_is_pruned(make_mq, keys, answer):
    mq, seen = make_mq(encryption_keys=keys, signing_keys=keys), []
    jobs, profiles = mq.channel("jobs"), mq.channel("profiles")
    profiles.consumer(lambda _: answer)

    @jobs.consumer
    async def digest(_, ctx):
        seen.append(await ctx.ask("profile", profiles, 0, subject="Ada"))
        await ctx.wait("review")

    handoff = await jobs.send(0, subject="Grace")
    await mq.drain()
    [child] = await mq.admin.handoffs(channel="profiles")
    operator = make_mq(encryption_keys=keys)
    for handoffs in (1, 0):
        erased = await operator.admin.erase("Ada")
        assert (erased.handoffs, erased.held_by) == (handoffs, [handoff.id])
        assert handoff.id in erased.unfinished[0]
    assert (await failure(profiles.handoff(child.key))).reason == "cancelled"
    await handoff.signal("review"), await mq.drain(), await result(handoff)
    assert len(seen) > 1 and all(one == answer for one in seen)
    assert (await operator.admin.erase("Ada")).held_by == [handoff.id]
    assert not await raw.parts(mq, "answer:")
    await mq.admin.prune(older_than=0)
    assert await raw.leftovers(mq) == []
    assert (await operator.admin.erase("Ada")).unfinished == []


async def test_erasing_the_holder_too_leaves_nothing_to_name(mq):
    jobs, profiles = mq.channel("jobs"), mq.channel("profiles")
    profiles.consumer(lambda _: "Ada has asthma")

    @jobs.consumer
    async def digest(_, ctx):
        await ctx.wait("review", prompt=await ctx.ask("profile", profiles, 0, subject="Ada"))

    await jobs.send(0, subject="Grace"), await mq.drain()
    await mq.admin.erase("Ada"), await mq.admin.erase("Grace")
    assert (await mq.admin.erase("Ada")).unfinished == []
    assert b"asthma" not in await raw.everything(mq)


async def test_an_erase_that_cannot_sign_leaves_a_signed_journal_sound(make_mq):
    mq, mails = make_mq(signing_keys=[NEW_KEY]), []
    jobs, mail = mq.channel("jobs"), mq.sink("mail")(mails.append)

    @jobs.consumer
    async def campaign(_, ctx):
        await ctx.step("write", lambda: ctx.send_on_complete(mail, "Dear Ada", subject="Ada"))
        return await ctx.wait("go")

    handoff = await jobs.send(0)
    await mq.drain()
    assert (await make_mq().admin.erase("Ada")).held_by == [handoff.id]
    await handoff.signal("go", "done"), await mq.drain()
    assert (await result(handoff), mails) == ("done", [])


@pytest.mark.parametrize("writes", range(1, 8))
async def test_an_erase_that_is_cut_off_after_any_write_breaks_no_holder(mq, monkeypatch, writes):
    jobs, profiles, mails = mq.channel("jobs"), mq.channel("profiles"), []
    mail = mq.sink("mail")(mails.append)
    profiles.consumer(lambda _: "answer")

    @jobs.consumer
    async def digest(_, ctx):
        answer = await ctx.ask("profile", profiles, 0, subject="Ada")
        await ctx.step("write", lambda: ctx.send_on_complete(mail, "Dear Ada", subject="Ada"))
        await ctx.wait("go")
        return answer

    handoff = await jobs.send(0)
    await mq.drain()
    write_all, left = Repository.write_all, iter(range(writes - 1))

    async def cut_off(self, changes, budget):
        applied = await write_all(self, changes, budget)
        if changes and next(left, None) is None:
            raise ConnectionAbortedError
        return applied

    with monkeypatch.context() as patch, suppress(ConnectionAbortedError):
        patch.setattr(Repository, "write_all", cut_off)
        await mq.admin.erase("Ada")
    assert (await mq.admin.erase("Ada")).held_by == [handoff.id]
    assert b"Dear Ada" not in b"".join((await raw.parts(mq)).values())
    await handoff.signal("go"), await mq.drain()
    assert (await result(handoff), mails) == ("answer", [])


async def test_an_erase_between_a_replays_two_reads_changes_no_answer(mq, monkeypatch):
    jobs, profiles = mq.channel("jobs"), mq.channel("profiles")
    profiles.consumer(lambda _: "answer")

    @jobs.consumer(max_attempts=1)
    async def digest(_, ctx):
        answer = await ctx.ask("profile", profiles, 0, subject="Ada")
        await ctx.wait("go")
        return answer

    handoff, read_children = await jobs.send(0), joins.read_children
    await mq.drain()

    async def then_erase(*arguments):
        children = await read_children(*arguments)
        await mq.admin.erase("Ada")
        return children

    monkeypatch.setattr(joins, "read_children", then_erase)
    await handoff.signal("go"), await mq.drain()
    assert await result(handoff) == "answer"
