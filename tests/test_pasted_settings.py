"""Settings and typed values as people paste them."""

import traceback
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

from handoff_mq import ConfigError, HandoffMQ, KeyConflict
from handoff_mq.cli.options import parse_age
from handoff_mq.records.durations import to_ms
from handoff_mq.settings import Settings, redact


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("wrapping", ["{}\n", " {} \r\n", '"{}"', "'{}'\n", "\u201c{}\u201d"])
@pytest.mark.parametrize(
    ("name", "typed", "read"),
    [
        ("store", "PostgreSQL+asyncpg://Me:Pw@db/App", "postgresql://Me:Pw@db/App"),
        ("store", "Redis+SSL://:Pw'@cache", "Redis+SSL://:Pw'@cache"),
        ("store", "SQLITE:////data/App.db", "sqlite:////data/App.db"),
        ("broker", "AMQP://Me@a, AMQPS://Me@b", "amqp://Me@a,amqps://Me@b"),
        ("broker", "Embedded", "embedded"),
        ("transit", "S3://bucket/Copies", "s3://bucket/Copies"),
        ("transit", "valkey://cache", "valkey://cache"),
    ],
)
def test_urls_as_pasted(monkeypatch, wrapping, name, typed, read):
    assert getattr(Settings.resolve(service="s", **{name: wrapping.format(typed)}), name) == read
    monkeypatch.setenv(f"HANDOFF_MQ_{name.upper()}", wrapping.format(typed))
    assert getattr(Settings.resolve(service="s"), name) == read


def test_quotes_leave_every_variable_but_the_signing_keys(monkeypatch):
    monkeypatch.setenv("HANDOFF_MQ_LEASE", '"5s"')
    monkeypatch.setenv("HANDOFF_MQ_SIGNING_KEYS", '"a key of some length"')
    settings = Settings.resolve()
    assert (settings.lease_ms, settings.signing_keys) == (5000, (b'"a key of some length"',))


@pytest.mark.parametrize("name", ["store", "broker", "transit"])
@pytest.mark.parametrize(
    "value",
    [
        "host=db password=hunter2 dbname=app",
        "host=db password='a://hunter2'",
        "jdbc:postgresql://db/app?user=me&password=x@hunter2",
        "jdbc:oracle:thin:me/hunter2@db",
        "cache:6380,password=hunter2,ssl=True",
        "sqlserver://db:1433;password=hunter2",
        "psql 'postgresql://me:hunter2@db/app'",
        "hunter2",
        b"redis://:hunter2@cache",
    ],
)
def test_what_is_no_usable_url_gets_one_line_without_its_password(name, value):
    with pytest.raises(ConfigError, match=f"^{name} must") as raised:
        HandoffMQ(service="s", **{name: value})
    [line] = traceback.format_exception_only(raised.value)
    assert "hunter2" not in line and line.count("\n") == 1


@pytest.mark.parametrize("mark", [*"@/?#:&=;, \n%['", "://", "?a=", "@a/", "@a?b="])
@pytest.mark.parametrize(
    "shape", ["x://me:{}@db:1/a", "x://{}@db", "x://me@db/a?password={}", "x://db:1,password={}"]
)
def test_no_part_of_a_password_survives_redaction(shape, mark):
    assert "hunter" not in redact(shape.format(f"hunter1{mark}hunter2"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:p@ss@a:1,[::1]:2/app?sslmode=require", "postgresql://a:1,[::1]:2/app"),
        ("unix://:pw@/run/redis.sock?db=1", "unix:///run/redis.sock"),
        ("sqlite:////home/me@work/my app.db", "sqlite:////home/me@work/my app.db"),
        ("redis://me:cut-off-password", "redis://me..."),
    ],
)
def test_redaction_keeps_the_address(url, shown):
    assert redact(url) == shown


@asynccontextmanager
async def opened(url):
    mq = HandoffMQ(url)
    try:
        yield mq
    finally:
        await mq.close()


async def store_in(file):
    """Make a store that holds one handoff, in a file of exactly this name."""
    async with opened("sqlite:///made.db") as mq:
        await mq.channel("work", int).send(1, key="first")
    file.parent.mkdir(exist_ok=True)
    mq._engine.settings.sqlite_path.rename(file)


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("sqlite:///app.db?timeout=30&check_same_thread=False", "app.db"),
        ("sqlite:///app.db\n", "app.db"),
        ("sqlite+aiosqlite:///./app.db?", "app.db"),
        ("sqlite:///file:my%20app.db?mode=rwc&cache=shared&uri=true", "my app.db"),
        ("sqlite:///100%25#1?.db", "100%25#1?.db"),
    ],
)
async def test_a_sqlite_url_opens_the_file_that_it_names(tmp_path, url, file):
    async with opened(url) as mq:
        await mq.admin.migrate()
    assert [path.name for path in tmp_path.iterdir()] == [file]


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("file:app.db?mode=ro&uri=true", "'mode'"),
        ("app.db?mode=rw", "mode=rw"),
        ("app.db?timeout=1&nolock=1", "'nolock'"),
        ("app.db?immutable", "'immutable'"),
        ("app.db?journal_mode=off", "'journal_mode'"),
        ("app.db?password=hunter2", "'password'"),
        ("file:app?mode=memory&uri=true", "must name a file"),
        ("file::memory:?uri=true", "must name a file"),
        (":memory:?cache=shared", "must name a file"),
    ],
)
def test_a_sqlite_parameter_that_cannot_be_honoured_is_named(location, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        HandoffMQ(f"sqlite:///{location}")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("whole", ["app.db?timeout=30", "app.db\n", "app.db?x", "a?b=c/app.db"])
async def test_data_under_the_whole_name_is_refused_until_it_is_renamed(tmp_path, whole):
    await store_in(tmp_path / whole)
    with pytest.raises(ConfigError, match="rename that file") as raised:
        HandoffMQ(f"sqlite:///{whole}")
    assert repr(str(tmp_path / whole)) in str(raised.value) and not (tmp_path / "app.db").exists()
    (tmp_path / whole).rename("renamed.db")
    async with opened("sqlite:///renamed.db") as mq:
        with pytest.raises(KeyConflict):
            await mq.channel("work", int).send(2, key="first")


async def test_two_stores_that_a_url_could_mean_are_refused(tmp_path):
    await store_in(tmp_path / "app.db?timeout=30")
    await store_in(tmp_path / "app.db")
    with pytest.raises(ConfigError, match=r"app\.db', but '.*app\.db\?timeout=30'"):
        HandoffMQ("sqlite:///app.db?timeout=30")


def test_an_empty_file_of_the_whole_name_is_passed_over(tmp_path):
    (tmp_path / "app.db?timeout=30").touch()
    assert Settings.resolve(store="sqlite:///app.db?timeout=30").sqlite_path.name == "app.db"


@pytest.mark.parametrize(
    ("size", "count"),
    [("64Mi", 64 << 20), ("64M", 64 * 10**6), ("1.5MB", 1_500_000), ("4.1 mb", 4_100_000)],
)
def test_sizes(size, count):
    assert Settings.resolve(max_state_bytes=size).max_state_bytes == count


@pytest.mark.parametrize("size", ["1.5", "1,5MB", "64i", "-1M", "1Gi", "MB"])
def test_what_is_no_size_in_range_is_refused_as_typed(size):
    with pytest.raises(ConfigError, match=f"max_state_bytes .* not '{size}'"):
        Settings.resolve(max_state_bytes=size)


@pytest.mark.parametrize(("text", "ms"), [("PT5M", 300_000), (" p1dt0.5s", 86_400_500)])
def test_iso_durations(text, ms, caplog):
    assert to_ms(text, "ttl") == ms and not caplog.text


@pytest.mark.parametrize("text", ["P", "PT5", "-PT5M", "P999999999999Y"])
def test_what_is_no_iso_duration_is_refused(text):
    with pytest.raises(ConfigError, match="ttl must be a duration"):
        to_ms(text, "ttl")


@pytest.mark.parametrize("text", ["2026-12-01 9:00", "2026-12-1T9:00:00", "2026/12/01,  9:00"])
def test_an_hour_of_one_digit(text):
    assert parse_age(text, "--newer-than") == datetime(2026, 12, 1, 9).astimezone()
    assert parse_age(f"{text} UTC", "--newer-than") == datetime(2026, 12, 1, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    ("retention", "advice"),
    [("1M", "'30d'.*'1m'"), (7, "'7d'.*'7s'"), ("30", "'30d'"), (0.5, "'0.5d'"), (3650, "'3650d'")],
)
def test_a_doubtful_retention_is_refused_with_what_to_write(retention, advice):
    with pytest.raises(ConfigError, match=f"retention is .*write {advice}"):
        HandoffMQ(retention=retention)


@pytest.mark.parametrize(
    ("retention", "seconds"),
    [("1m", 60), ("1H 30M", 5400), ("5MIN", 300), ("P1M", 30 * 86_400), (86_400, 86_400)],
)
def test_a_clear_retention_is_taken(retention, seconds):
    assert Settings.resolve(retention=retention).retention_ms == seconds * 1000


async def test_python_refuses_doubtful_durations_wherever_it_takes_one(mq):
    with pytest.raises(ConfigError, match="older_than is 7, which needs a unit"):
        await mq.admin.prune(older_than=7)
    with pytest.raises(ConfigError, match=r"ttl is '11M'.*'330d'"):
        await mq.channel("work", int).send(1, ttl="11M")
    with pytest.raises(ConfigError, match="such as '500/min'"):
        mq.limit("quota", rate="1000/M")
    assert await mq.admin.handoffs() == []


@pytest.mark.parametrize("command", ["prune", "dlq list"])
@pytest.mark.parametrize(("age", "is_refused"), [("7", True), ("1M", True), ("7s", False)])
async def test_a_command_refuses_a_doubtful_age(app, mq, command, age, is_refused):
    await mq.admin.migrate()
    done = await app.command(*command.split(), "--older-than", age)
    assert done.returncode == 2 * is_refused
    assert done.stderr.count("--older-than is") == done.stderr.count("write '") == is_refused


@pytest.mark.parametrize(
    ("typed", "meaning"),
    [(text, True) for text in ("1", "true", "True", "YES", "y", "on", ' "true"\n')]
    + [(text, False) for text in ("0", "false", "False", "no", "OFF", "")],
)
def test_a_boolean_is_read_as_people_type_it(monkeypatch, typed, meaning):
    monkeypatch.setenv("HANDOFF_MQ_ALLOW_DATA_LOSS", typed)
    assert Settings.resolve().allow_data_loss is meaning
    assert Settings.resolve(allow_data_loss=not meaning).allow_data_loss is not meaning


def test_what_is_no_boolean_is_refused(monkeypatch):
    monkeypatch.setenv("HANDOFF_MQ_ALLOW_DATA_LOSS", "ture")
    with pytest.raises(ConfigError, match="HANDOFF_MQ_ALLOW_DATA_LOSS must be true or false"):
        HandoffMQ()
