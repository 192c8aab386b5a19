from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest

from handoff_mq import ConfigError
from handoff_mq.schedules.rules import Cron
from handoff_mq.testing import Sandbox
from tests.support.waiting import until


async def advance_to(sandbox, mq, minute):
    """To that minute of the next hour."""
    now = (await mq.admin.status()).at
    sandbox.advance(now.replace(minute=minute, second=1) + timedelta(hours=1) - now)


@pytest.mark.parametrize(("missed", "count"), [("latest", 1), ("skip", 0), ("all", 4)])
async def test_the_instants_that_passed_with_no_worker(mq, store_url, missed, count):
    channel = mq.channel("c", datetime)
    channel.schedule("@hourly", tz="europe/oslo", missed=missed)(lambda at: at)
    with Sandbox(mq, store=store_url) as sandbox:
        sandbox.advance("3h")
        await advance_to(sandbox, mq, 30)
        await sandbox.drain()
        sent, now = sandbox.sent(channel), (await mq.admin.status()).at
        assert len(sent) == count and (not sent or now - sent[-1] < timedelta(minutes=31))
        await advance_to(sandbox, mq, 0)
        await sandbox.drain(), await sandbox.drain()
        [on_time] = sandbox.sent(channel)[count:]
        assert (on_time.minute, on_time.second, str(on_time.tzinfo)) == (0, 0, "Europe/Oslo")
        [schedule] = (await mq.admin.status()).channels[0].schedules
        assert schedule.next - on_time == timedelta(hours=1) and not schedule.is_overdue


async def test_a_long_absence_loses_no_instant(mq, store_url):
    (channel := mq.channel("c")).schedule("@monthly", missed="all")(lambda at: at.month)
    with Sandbox(mq, store=store_url) as sandbox:
        sandbox.advance("400d")
        await mq.admin.prune()
        await sandbox.drain()
        assert set(sandbox.sent(channel)) == set(range(1, 13))


async def test_a_function_that_fails_is_called_again_for_the_same_instant(mq, store_url, caplog):
    calls, channel = [], mq.channel("c")

    @channel.schedule("0 * * * *")
    async def report(at):
        calls.append(at)
        return 1 // (len(calls) - 1)

    with Sandbox(mq, store=store_url) as sandbox:
        await advance_to(sandbox, mq, 0)
        await sandbox.drain()
        assert "ZeroDivisionError" in caplog.text and not sandbox.sent(channel)
        await sandbox.drain()
        assert calls == [calls[0]] * 2
        sandbox.assert_sent(channel, 1, key=f"report@{calls[0]:%Y-%m-%dT%H}:00:00Z")


async def test_three_workers_make_and_run_each_instant_once(app):
    app.write("""
        ticks = mq.channel("ticks")
        ticks.consumer(lambda at: note(at, "ran"))

        @ticks.schedule("* * * * * *", missed="all")
        def every_second(at):
            note(at.timestamp(), "made")
            return at.timestamp()
    """)
    app.configure(lease="60s")
    for _ in range(3):
        await app.worker()
    before = len(app.notes("ran"))
    await until(lambda: len(app.notes("ran")) >= before + 3)
    ran, made = app.notes("ran"), app.notes("made")
    assert made == [made[0] + n for n in range(len(made))] and len(set(ran)) == len(ran)
    assert "the schedule every_second (* * * * * * in UTC)" in (await app.command("status")).stdout


async def test_a_job_that_sends_its_own_next_run_outlives_max_hops(make_mq, store_url):
    mq = make_mq(max_hops=2)

    @(nightly := mq.channel("nightly")).consumer
    def run(night, ctx):
        if night < 5:
            ctx.send_on_complete(nightly, night + 1, delay="1d", new_chain=True)

    with Sandbox(mq, store=store_url) as sandbox:
        await nightly.send(1)
        await sandbox.drain(through_waits=True)
        assert sandbox.sent(nightly) == [1, 2, 3, 4, 5] and not await mq.admin.dead_letters()


@pytest.mark.parametrize(
    ("cron", "start", "instants"),
    [
        ("30 2 * * *", "2027-03-13 12:00", ["14 03:00-0400", "15 02:30-0400"]),
        ("30 1 * * *", "2027-11-06 12:00", ["07 01:30-0400", "08 01:30-0500"]),
        ("30 1 * * *", "2027-11-07 06:10", ["08 01:30-0500"]),
        ("30 * * * *", "2027-11-07 05:00", ["07 01:30-0400", "07 01:30-0500"]),
    ],
)
def test_the_skipped_and_the_repeated_hour(cron, start, instants):
    times = Cron.parse(cron, "America/New_York")
    after = times.after(int(datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp() * 1000))
    assert [f"{times.local(at):%d %H:%M%z}" for at in islice(after, len(instants))] == instants


async def test_a_bad_schedule_names_its_fault(mq):
    channel = mq.channel("c")
    for arguments, cause in [
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "daily"}, "number of fields"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "time zone"),
        ({"cron": "@daily", "missed": "some"}, "missed must be"),
        ({"cron": "@daily"}, "one argument"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            channel.schedule(**arguments)(lambda: 0)


async def test_one_function_may_have_two_schedules_but_two_may_not_share_a_name(mq):
    channel = mq.channel("c")
    channel.schedule("@daily")(channel.schedule("@weekly")(lambda at: "first"))
    with pytest.raises(ConfigError, match="two schedules called <lambda>"):
        channel.schedule("@hourly")(lambda at: "second")
