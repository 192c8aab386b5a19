import asyncio
import logging
from dataclasses import dataclass

import pytest

from handoff_mq import ConfigError, Reject
from handoff_mq.worker.notices import Notifier
from tests.support import inside
from tests.support.waiting import failure, until


@dataclass
class Notice:
    key: str
    reason: str


def refuse(state):
    raise Reject(f"no {state}")


async def test_each_death_sends_one_notice(mq, caplog):
    told, channel = [], mq.channel("c")
    channel.consumer(on_dead=mq.sink("pager")(lambda notice: told.append(notice)))(refuse)
    handoff = await channel.send("secret", key="k")
    await mq.drain()
    [notice] = told
    assert "no secret" in notice.pop("detail")
    assert notice == {"id": handoff.id, "channel": "c", "key": "k", "reason": "rejected"}
    [logged] = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert logged.getMessage() == f"c: {handoff.id} is a dead letter: rejected"
    await mq.admin.replay(handoff.id)
    await mq.drain()
    await mq.admin.discard(handoff.id)
    await mq.drain()
    assert len(told) == 2 and len(await mq.admin.chain(handoff.id)) == 3


async def test_a_death_in_a_process_with_none_of_the_code_is_told_too(mq, make_mq):
    told, notices = [], mq.channel("notices", Notice)
    notices.consumer(lambda notice: told.append(notice))
    mq.channel("c").consumer(on_dead=notices)(refuse)
    await mq.drain()
    sender = make_mq()
    expired = await sender.channel("c").send(0, key="late", ttl=0)
    await failure(expired), await failure(await sender.channel("other").send(0, ttl=0))
    await sender.admin.discard(expired.id)
    async with mq.running():
        await until(lambda: told)
    await mq.drain()
    assert told == [Notice("late", "expired")]
    assert not [q for q in (await inside.repository(mq).survey()).heads if "died-" in q.name]


async def test_a_sink_has_it_too_and_a_notice_that_cannot_be_made_holds_up_no_other(mq, caplog):
    told, notices = [], mq.channel("notices")
    notices.consumer(lambda notice: told.append(notice["key"]))
    notices.invariant(lambda notice: notice["key"] != "odd")
    mail = mq.sink("mail", on_dead=notices)(refuse)
    await mail.send(0, key="odd"), await mail.send(0, key="even")
    await mq.drain()
    assert told == ["even"] and "a notice cannot be made" in caplog.text


async def test_a_target_that_cannot_work_is_refused(mq, make_mq):
    first, second = mq.channel("first"), mq.channel("second")
    first.consumer(on_dead=second)(refuse)
    for number, (target, cause) in enumerate(
        [
            (mq.channel("ints", int), "a dict"),
            ("first", "a channel"),
            (make_mq().channel("x"), "same"),
        ]
    ):
        with pytest.raises(ConfigError, match=cause):
            mq.channel(f"c{number}").consumer(on_dead=target)(refuse)
    with pytest.raises(ConfigError, match="leads back to second"):
        second.consumer(on_dead=first)(refuse)


async def test_a_kill_after_any_write_of_a_schedule_or_a_notice_loses_and_doubles_nothing(
    app, make_mq, namespace
):
    app.write("""
        from handoff_mq.schedules import scheduler
        from handoff_mq.store.repository import Repository

        jobs, notices = mq.channel("jobs"), mq.channel("notices")
        jobs.schedule("@yearly", missed="all")(lambda at: at.year)

        @jobs.consumer(on_dead=notices)
        async def refuse(year):
            raise Reject

        async def write(self, groups, real=Repository._write_batch, seen=[]):
            applied = await real(self, groups)
            queues = {put.row.queue for some in groups for one in some for put in one.puts}
            if any("scheduled" in q or "/process/" not in q for q in queues):
                seen.append(queues)
                if len(seen) == int(sys.argv[1]):
                    die()
            return applied

        async def position(self):  # the schedule began last June
            last = 1000 * int(time.mktime((time.gmtime().tm_year - 1, 6, 1, 0, 0, 0, 0, 0, 0)))
            return await scheduler.read(self._repository, self._at(last))

        Repository._write_batch, scheduler.Scheduler.position = write, position
        mq.drain_sync()
    """)
    for writes in range(1, 30):
        own = {"HANDOFF_MQ_NAMESPACE": f"{namespace}_{writes}", "HANDOFF_MQ_LEASE": "300ms"}
        was_killed = await app.exit_code(app.python("app.py", str(writes), **own)) != 0
        assert await app.exit_code(app.python("app.py", "0", **own)) == 0
        found = await make_mq(namespace=own["HANDOFF_MQ_NAMESPACE"]).admin.handoffs()
        assert sorted(one.channel for one in found) == ["jobs", "notices"]
        if not was_killed:
            break
    assert 7 < writes < 29


async def test_drain_waits_for_a_notice_that_comes_after_one_that_cannot_be_made(
    mq, caplog, monkeypatch
):
    async def slowly(*arguments):
        await asyncio.sleep(0.2)
        return await send(*arguments)

    told, notices, send = [], mq.channel("notices"), Notifier._send
    notices.consumer(lambda notice: told.append(notice["key"]))
    notices.invariant(lambda notice: notice["key"] != "odd")
    monkeypatch.setattr(Notifier, "_send", slowly)

    @mq.sink("mail", on_dead=notices)
    async def mail(is_later):
        await until(lambda: not is_later or "a notice cannot be made" in caplog.text)
        raise Reject

    await mail.send(False, key="odd"), await mail.send(True, key="even")
    await mq.drain()
    assert told == ["even"]
