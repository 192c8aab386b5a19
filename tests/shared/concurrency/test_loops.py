"""Event loops that are made for one call, as Celery, Flask and Django code makes them."""

import json

import pytest

from tests.support.servers import redis, sql
from tests.support.waiting import until

_PROGRAM = """
import gc, threading, uvloop, warnings, weakref

warnings.simplefilter("always", ResourceWarning)
jobs = mq.channel("jobs")
jobs.consumer(lambda state: state)
loops = weakref.WeakSet()

@mq.channel("reports").publisher(key=lambda n: n)
async def report(n):
    return await current().step("write", lambda: n)

async def call(n):
    loops.add(asyncio.get_running_loop())
    assert (await (await jobs.send(n)).status()).delivery
    assert await report(n) == n
    await jobs.readiness()
    try:  # the loop ends while this write is under way
        await asyncio.wait_for(jobs.send(n), 0.0005)
    except TimeoutError:
        pass

async def work(n):
    loops.add(asyncio.get_running_loop())
    handoff = await jobs.send(n)
    await mq.drain()
    assert await handoff.result(timeout=45) == n

async def in_a_transaction(n):
    import psycopg, redis, sqlite3

    url = os.environ["HANDOFF_MQ_STORE"]
    if url.startswith("redis"):
        with redis.from_url(url) as client, client.pipeline() as tx:
            handoff = await jobs.send(n, tx=tx)
            tx.execute()
    else:
        await mq.admin.migrate()
        path = url.removeprefix("sqlite:///")
        tx = psycopg.connect(url) if path == url else sqlite3.connect(path, timeout=30)
        handoff = await jobs.send(n, tx=tx)
        tx.commit(), tx.close()
    assert (await handoff.status()).delivery

def closed(n, new_loop=asyncio.new_event_loop, what=call):
    loop = new_loop()
    loop.run_until_complete(what(n))
    loop.close()

def dropped(n):
    warnings.filterwarnings("ignore", "unclosed event loop")  # which is asyncio's own complaint
    warnings.filterwarnings("ignore", "unclosed <socket.socket.*AF_UNIX|unclosed <socket.*family=1")
    asyncio.new_event_loop().run_until_complete(call(n))

def in_threads(run):
    def start(n):
        threads = [threading.Thread(target=run, args=(n * 10 + i,)) for i in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    return start

run = {
    "closed": closed,
    "dropped": dropped,
    "uvloop": lambda n: closed(n, uvloop.new_event_loop),
    "threads": in_threads(closed),
    "threads with asyncio.run": in_threads(lambda n: asyncio.run(call(n))),
    "transactions": lambda n: closed(n, what=in_a_transaction),
    "workers": lambda n: closed(n, what=work),
}[sys.argv[1]]

for n in range(LOOPS):
    run(n)
gc.collect()
files = len(os.listdir("/dev/fd"))
note({"threads": threading.active_count(), "files": files, "loops": len(loops)})
wait_for_file("counted")
"""
LOOPS = 30


def connections(url):
    if url.startswith("redis"):
        return redis(url, "INFO", "clients")["connected_clients"]
    clients = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
    return sql(url, clients)[0][0] if url.startswith("postgres") else 0


@pytest.mark.parametrize(
    "style",
    [
        "closed",
        "dropped",
        "uvloop",
        "threads",
        "threads with asyncio.run",
        "transactions",
        "workers",
    ],
)
async def test_short_lived_loops_leave_nothing_behind(app, store_url, style):
    app.write(f"LOOPS = {LOOPS}\n{_PROGRAM}")
    app.configure(lease="30s")
    before = connections(store_url)
    process = app.python("app.py", style)
    await until(lambda: app.notes() or process.poll() is not None, 150)
    opened = connections(store_url) - before
    app.touch("counted")
    assert (await app.exit_code(process), app.output(process)) == (0, "")
    [left] = app.notes()
    print(json.dumps(left), opened)
    # One pool, and a few threads that wait to be used again, whatever the number of loops.
    assert left["threads"] <= 14 and left["files"] < LOOPS and opened <= 10
    assert left["loops"] <= 2
