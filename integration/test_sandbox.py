"""An application whose sends join a PostgreSQL transaction, tested in a `Sandbox`."""

import psycopg
import pytest

from handoff_mq import TransactionError
from handoff_mq.testing import Sandbox, sandbox

pytestmark = [pytest.mark.embedded, pytest.mark.stores("postgres")]


def test_transactions_commit_and_roll_back_on_the_moved_clock(make_mq, store_url):
    mq = make_mq(store="postgresql://production.invalid/app")
    channel = mq.channel("c", ttl="5m")

    @channel.consumer
    def handle(state, ctx):
        with psycopg.connect(store_url) as own:
            ctx.complete(state, tx=own)

    with Sandbox(mq, store=store_url) as box, psycopg.connect(store_url) as db:
        box.advance("1d")
        channel.send_sync("dropped", tx=db), db.rollback()
        handoff = channel.send_sync("kept", tx=db)
        db.commit()
        box.drain_sync()
        assert box.sent(channel) == ["kept"] and handoff.result_sync(timeout=0) == "kept"
    with psycopg.connect(store_url) as db:
        ours = "SELECT relname FROM pg_class WHERE relname LIKE %(n)s"
        ours += " UNION SELECT proname FROM pg_proc WHERE proname LIKE %(n)s"
        assert db.execute(ours, {"n": box.namespace + "%"}).fetchall() == []


def test_a_transaction_that_is_left_open_is_named(mq, store_url, monkeypatch):
    monkeypatch.setattr(sandbox, "_REMOVAL_SECONDS", 0.3)
    with (
        psycopg.connect(store_url) as db,
        pytest.raises(TransactionError, match="still open"),
        Sandbox(mq, store=store_url),
    ):
        mq.channel("c").send_sync(0, tx=db)


def test_that_does_not_hide_the_tests_own_failure(mq, store_url, monkeypatch):
    monkeypatch.setattr(sandbox, "_REMOVAL_SECONDS", 0.3)
    with (
        psycopg.connect(store_url) as db,
        pytest.raises(ZeroDivisionError, match="still open"),
        Sandbox(mq, store=store_url),
    ):
        mq.channel("c").send_sync(0, tx=db), 1 / 0
