"""A mistake on the command line gets one clear line."""

from datetime import UTC, datetime

import pytest

from handoff_mq.cli.options import parse_age
from handoff_mq.demo import run_demo, stories
from handoff_mq.demo.stage import check


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("worker nowhere:mq", 2, "no module 'nowhere'"),
        ("worker app:queue", 2, "no attribute 'queue'"),
        ("worker app:mq", 2, "no consumers or sinks"),
        ("worker app:mq --grace soon", 2, "--grace must be a duration"),
        ("dlq list --store mongo://me:hunter2@db", 2, "store must start with"),
        ("dlq list --reason tired", 2, "is not a reason"),
        ("dlq list --newer-than 01/02/2026", 2, "year first"),
        ("dlq replay", 2, "either some ids, or --all"),
        ("dlq replay order-7", 2, "not a handoff id"),
        ("dlq show " + "a" * 32, 1, "there is no handoff"),
        ("resolve " + "a" * 32, 2, "--delivered and --resend"),
    ],
)
async def test_a_mistake_gets_one_line(app, mq, arguments, code, cause):
    app.write("")
    await mq.admin.migrate()
    done = await app.command(*arguments.split())
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line, "hunter2" in line) == (code, True, False), line


@pytest.mark.parametrize(
    "text", ["2026-01-31T14:00Z", "2026/1/31 14:00 UTC", '"2026-01-31 15:00:00 +01:00"']
)
def test_dates_as_people_paste_them(text):
    assert parse_age(text, "--newer-than") == datetime(2026, 1, 31, 14, tzinfo=UTC)


def test_the_demo_fails_on_a_wrong_outcome(monkeypatch, capsys):
    async def wrong(stage):
        yield check(stage.agents.notes("charged"), "someone was charged")

    monkeypatch.setattr("handoff_mq.demo.STORIES", (wrong, *stories.STORIES))
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    assert not run_demo(None, None)
    assert "FAILED: this does not hold: someone was charged" in capsys.readouterr().out
