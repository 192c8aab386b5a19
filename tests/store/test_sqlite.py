import asyncio
import os
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from handoff_mq import ConfigError, HandoffMQ
from tests.support import inside, raw


async def test_commits_are_durable_and_in_wal_mode(mq):
    await mq.channel("c").send(1)
    database = inside.repository(mq).store._writer
    found = await database.read(
        lambda db: [
            db.execute(f"PRAGMA {n}").fetchone()[0] for n in ("journal_mode", "synchronous")
        ]
    )
    assert found == ["wal", 2]


async def backlog(mq, count):
    channel, seen = mq.channel("c"), []

    @channel.consumer(concurrency=100)
    async def handle(number):
        seen.append(number)

    await asyncio.gather(*map(channel.send, range(count)))
    return seen


async def test_a_worker_copies_the_log_into_the_file_between_its_commits(mq, store_url):
    file = Path(store_url.removeprefix("sqlite:///"))
    await backlog(mq, 1000)
    await inside.repository(mq).store._writer.read(
        lambda db: db.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
    )
    before = file.stat().st_size
    await mq.drain()
    assert file.stat().st_size > before + 1000 * 100


async def test_a_checkpoint_that_fails_is_logged_and_loses_nothing(mq, caplog):
    def refuse(action, name, *_):
        return sqlite3.SQLITE_DENY if name == "wal_checkpoint" else sqlite3.SQLITE_OK

    seen = await backlog(mq, 1000)
    await inside.repository(mq).store._writer.read(lambda db: db.connection.set_authorizer(refuse))
    await mq.drain()
    assert sorted(seen) == list(range(1000))
    assert "cannot copy SQLite's log into its file: not authorized" in caplog.text


@contextmanager
def open_reader(store_url):
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM sqlite_master").fetchall()
        yield


async def test_a_log_that_a_reader_has_made_large_shrinks_again(mq, store_url):
    channel, log = mq.channel("c"), Path(store_url.removeprefix("sqlite:///") + "-wal")
    await channel.send(0)
    with open_reader(store_url):
        for _ in range(5):
            await channel.send(os.urandom(8_000_000))
    assert log.stat().st_size > 40_000_000
    for number in range(200):  # the process's own reads can put it off for a commit or two
        await channel.send(number)
    assert log.stat().st_size <= 32_000_000


async def test_an_erase_that_a_reader_holds_up_reports_what_it_did_and_what_is_left(mq, store_url):
    await mq.channel("c").send("the secret", subject="Ada")
    with open_reader(store_url):
        erased = await mq.admin.erase("Ada")
    assert erased.channels == {"c": 1}
    assert erased.unfinished == [
        "an open transaction keeps deleted data in SQLite's files; erase again once it has ended"
    ]
    assert b"the secret" in await raw.everything(mq)
    assert (await mq.admin.erase("Ada")).unfinished == []
    assert b"the secret" not in await raw.everything(mq)


async def test_a_file_that_cannot_be_the_store_is_named_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    for name in ("notes.txt", "no/folder.db"):
        with pytest.raises(ConfigError, match=f"cannot use .*{name}"):
            await HandoffMQ(f"sqlite:///{tmp_path}/{name}").channel("c").send(1)
    assert (tmp_path / "notes.txt").read_text() == "not a database " * 100


async def test_the_printed_schema_is_all_that_a_store_needs(app, mq, store_url):
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as db:
        db.executescript((await app.command("migrate", "--sql")).stdout)
        before = db.execute("SELECT sql FROM sqlite_master").fetchall()
        assert (await (await mq.channel("c").send(1)).status()).delivery == "pending"
        assert db.execute("SELECT sql FROM sqlite_master").fetchall() == before != []
