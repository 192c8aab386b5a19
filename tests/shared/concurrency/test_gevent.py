"""A web process under gevent's monkey patching."""

import json

import pytest

WEB = """
import sys
if sys.argv[1] == "preloaded":
    import handoff_mq
from gevent import monkey
monkey.patch_all()
import asyncio, json, os, sqlite3
import gevent
from handoff_mq import HandoffMQ

url, mq = os.environ["HANDOFF_MQ_STORE"], HandoffMQ()
channel = mq.channel("c")

def request(n):
    handoff = channel.send_sync(n)
    assert handoff.signal_sync("go", 1)
    return handoff.result_sync(timeout=40)

def in_transaction(n):
    if url.startswith("redis"):
        import redis
        tx = redis.Redis.from_url(url).pipeline()
    elif url.startswith("sqlite"):
        tx = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        import psycopg
        tx = psycopg.connect(url)
    handoff = channel.send_sync(n, tx=tx)
    assert handoff.signal_sync("go", 1, tx=tx)
    tx.execute() if url.startswith("redis") else tx.commit()
    return handoff.result_sync(timeout=40)

held = channel.send_sync(0)
waiter = gevent.spawn(held.result_sync, 60)
requests = [gevent.spawn(request, n) for n in range(100)]
requests += [gevent.spawn(in_transaction, n) for n in range(100, 110)]
answers = [one.get() for one in requests]
with gevent.Timeout(0.05, False):
    held.result_sync()
assert asyncio._get_running_loop() is None  # or Django would refuse every query
held.signal_sync("go", 7)
with open("answers.json", "w") as file:
    json.dump([answers, waiter.get()], file)
"""


@pytest.mark.new_interpreters
@pytest.mark.parametrize("order", ["patched first", "preloaded"])
async def test_many_greenlets_send_signal_and_wait_side_by_side(mq, app, order):
    pytest.importorskip("gevent")
    mq.channel("c").consumer(lambda n, ctx: n + ctx.wait("go", int))
    (app.folder / "web.py").write_text(WEB)
    async with mq.running():
        web = app.python("web.py", order)
        assert await app.exit_code(web) == 0, app.output(web)
    assert json.loads((app.folder / "answers.json").read_text()) == [list(range(1, 111)), 7]
