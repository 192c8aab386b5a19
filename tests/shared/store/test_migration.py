"""A store of format 1 becomes one of format 2, and no older process can use it afterwards."""

import signal
import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis

from handoff_mq import ConfigError
from handoff_mq.records import labels
from tests.released import dumps
from tests.released.checks import each_release, open_sample
from tests.released.releases import RELEASES
from tests.released.shop import RETENTION
from tests.support import inside, raw, servers
from tests.support.waiting import failure, result, until

LATEST = next(release for release in RELEASES if release.name == "a617197")

MIGRATE = """
    import importlib, itertools
    from handoff_mq.store import migration
    from handoff_mq.store.migration import format_1

    format_1.BATCH = int(os.environ["BATCH"])
    make, convert, converted = migration._make, format_1.convert, itertools.count(1)

    def dying(step, only_if):
        async def run(*arguments):
            value = await step(*arguments)
            if only_if(value):
                note(step.__name__)
                die()
            return value
        return run

    def make_dying(settings):
        steps = make(settings)
        steps.fence = dying(steps.fence, lambda _: first_time("fenced"))
        steps.move = dying(steps.move, lambda count: count or first_time("moved"))
        steps.finish = dying(steps.finish, lambda _: True)
        return steps

    if os.environ["DIE"] == "after a write":
        migration._make = make_dying
    elif os.environ["DIE"] == "in a write":
        format_1.convert = lambda row: die() if next(converted) == 2 else convert(row)
    asyncio.run(mq.admin.migrate())
"""


async def everything(mq):
    """Each row but for its token, and each part."""
    repository, rows = inside.repository(mq), []
    for queue in (await repository.survey()).heads:
        async for page in repository.pages(queue, 1000, 2**62):
            rows += [row._replace(token=0) for row in page]
    return sorted(rows), await raw.parts(mq)


async def sent_by(old, *sends):
    old.write("c = mq.channel('c')\n" + "\n".join(f"c.send_sync({send})" for send in sends))
    assert await old.exit_code(old.python("app.py")) == 0


async def test_it_may_be_killed_at_each_write_and_run_again(
    app, make_mq, store_url, namespace, tmp_path
):
    for name in (namespace, f"{namespace}whole"):
        open_sample(LATEST, "agency", store_url, name, tmp_path)
    app.write(MIGRATE)
    while "finish" not in app.notes():
        for death in ("in a write", "after a write"):
            process = app.python("app.py", DIE=death, BATCH="60")
            code = await app.exit_code(process)
        assert code == -signal.SIGKILL or app.notes()[-1] == "move", app.output(process)
        if code == 0:  # the last rows were too few to die among
            break
    assert app.notes().count("move") >= 4

    rows, parts = await everything(make_mq())
    assert len(rows) > 200
    assert (rows, parts) == await everything(make_mq(namespace=f"{namespace}whole"))
    assert not [name for name in servers.names_in(store_url, namespace) if "format_1" in str(name)]


async def test_several_processes_may_run_it_at_once(app, make_mq, store_url, namespace, tmp_path):
    for name in (namespace, f"{namespace}whole"):
        open_sample(LATEST, "agency", store_url, name, tmp_path)
    app.write(MIGRATE)
    processes = [app.python("app.py", DIE="never", BATCH="5") for _ in range(3)]
    assert [await app.exit_code(process) for process in processes] == [0, 0, 0]
    assert await everything(make_mq()) == await everything(make_mq(namespace=f"{namespace}whole"))


async def test_the_command_says_how_far_it_is_and_doctor_migrates_nothing(
    app, store_url, namespace, tmp_path
):
    open_sample(LATEST, "plain", store_url, namespace, tmp_path)
    for _ in range(2):
        [check] = [one for one in await app.json("doctor") if not one["ok"]]
        assert "format 1" in check["finding"] and check["fix"] == "run handoff-mq migrate"
    done = await app.command("migrate")
    assert "is being migrated: 5" in done.stderr and "version 2" in done.stdout
    assert (await app.command("migrate")).stderr == ""


@each_release
async def test_an_older_process_that_starts_on_a_migrated_store_is_refused(release, old, mq):
    await sent_by(older := old(release), "1, key='before'")
    await mq.admin.migrate()
    before = await everything(mq)
    older.write("(c := mq.channel('c')).consumer(print)\nif __name__ == '__main__': c.send_sync(2)")
    for process in older.python("app.py"), older.start("worker", "app:mq"), older.start("relay"):
        assert await older.exit_code(process) != 0
        assert "upgrade handoff_mq" in older.output(process)
    assert await everything(mq) == before


async def test_an_older_process_that_is_running_fails_at_each_call(old, mq):
    (older := old(LATEST)).write("""
        c = mq.channel("c")

        @c.publisher(key=lambda: "published")
        async def publish():
            note("ready")
            await asyncio.to_thread(wait_for_file, "migrated")
            return 4

        async def main():
            before = await c.send(1, key="before")
            for call in (
                publish, lambda: c.send(2, key="after"), lambda: c.send(2, key="after"),
                lambda: c.send(3, key="before"), before.cancel, lambda: before.signal("s", 1),
                mq.admin.status, lambda: mq.admin.prune(older_than=0), before.status,
                before.result, before.waits, lambda: anext(aiter(before.events())),
            ):
                try:
                    note(repr(await asyncio.wait_for(call(), 30)))
                except Exception as error:
                    note("failed" if type(error) is not TimeoutError else "hung")

        asyncio.run(main())
    """)
    process = older.python("app.py", HANDOFF_MQ_LEASE="1h")
    await until(older.notes)
    await mq.admin.migrate()
    before = await everything(mq)
    older.touch("migrated")
    await older.exit_code(process)
    assert older.notes() == ["ready", *["failed"] * 12]
    assert await everything(mq) == before


async def test_it_waits_for_the_older_workers_to_stop(old, make_mq):
    await sent_by(older := old(LATEST), "1, key='before', delay='1h'")
    older.write("mq.channel('c').consumer(lambda state: state + 1)")
    worker = await older.worker()
    with pytest.raises(ConfigError, match=f"older worker .*{worker.pid}.*run handoff-mq migrate"):
        await make_mq().channel("c").send(2)
    older.write("note(mq.channel('c').send_sync(2).result_sync(30))", "sender")
    assert await older.exit_code(older.python("sender.py")) == 0 and older.notes() == [3]
    worker.terminate()
    await older.exit_code(worker)
    assert (await make_mq().channel("c").handoff("before").status()).delivery == "pending"


async def test_a_send_in_a_transaction_may_be_the_first_use(old, mq, store_url):
    await sent_by(old(LATEST), "1, key='before'")
    channel = mq.channel("c")
    if store_url.startswith("redis"):
        with redis.from_url(store_url) as client, client.pipeline() as tx:
            await channel.send(2, key="after", tx=tx)
            tx.execute()
    else:
        is_sqlite = store_url.startswith("sqlite")
        tx = sqlite3.connect(store_url[10:], check_same_thread=False) if is_sqlite else None
        with closing(tx := tx or psycopg.connect(store_url)):
            await channel.send(2, key="after", tx=tx)
            tx.commit()
    channel.consumer(lambda state: state * 10)
    await mq.drain()
    assert [await result(channel.handoff(key)) for key in ("before", "after")] == [10, 20]


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize(
    ("kind", "definition"),
    [
        ("VIEW", "AS SELECT id FROM {0}_RECORDS"),
        ("INDEX", "ON {0}_records (token)"),
        ("TABLE", '(id text, kind text, FOREIGN KEY (id, kind) REFERENCES "{0}_records")'),
    ],
)
async def test_what_a_user_attached_to_the_rows_is_named_before_any_write(
    old, make_mq, store_url, namespace, kind, definition
):
    await sent_by(older := old(LATEST), "1, key='before'")
    servers.sql(store_url, f"CREATE TABLE my{namespace}_records (id text)")
    servers.sql(store_url, f"CREATE {kind} {namespace}report {definition.format(namespace)}")
    with pytest.raises(ConfigError, match=f"table: [^,]*{namespace}report; drop these"):
        await make_mq().admin.migrate()
    await sent_by(older, "2, key='still usable'")
    servers.sql(store_url, f"DROP {kind} {namespace}report")
    assert await make_mq().admin.migrate() == 2


async def test_a_damaged_row_is_kept_and_holds_up_no_other(old, mq, store_url, namespace):
    await sent_by(old(LATEST), "1, key='damaged'", "2, key='sound'")
    damaged = (channel := mq.channel("c")).handoff("damaged")
    if store_url.startswith("redis"):
        key = f"{{{namespace}}}:record:{damaged.id}:delivery"
        servers.redis(store_url, "HSET", key, "body", "garbage")
    else:
        update = f"UPDATE {namespace}_records SET body = 'garbage' WHERE id = '{damaged.id}'"
        servers.sql(store_url, update)
    channel.consumer(lambda state: state)
    await mq.drain()
    assert await result(channel.handoff("sound")) == 2
    assert (await failure(damaged)).reason == "undecodable"
    assert await inside.part(mq, damaged, "damaged:delivery") == b"garbage"


async def test_migrated_handoffs_have_the_labels_of_new_ones(make_mq, store_url, namespace):
    dumps.load(store_url, LATEST.scenes(dumps.kind_of(store_url))["agency"]["store"], namespace)
    mq = make_mq(retention=RETENTION)
    found = await inside.repository(mq).labelled("label:", 10_000)
    fields = {label.name.split(":")[1] for label in found}
    assert fields == {"key", "tenant", "subject", "root", "suspended"}
    for one in await mq.admin.handoffs(status="unfinished", limit=1000):
        delivery = (await inside.records(mq, one)).delivery
        own = {(id_, name) for name, id_ in found if id_ == one.id}
        own = {key for key in own if not key[1].startswith(labels.suspended_on(one.channel))}
        assert own == (labels.parts(delivery.envelope).keys() if delivery else set())
