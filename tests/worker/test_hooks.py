"""Middleware, with the manual's Sentry and structlog; a delay that is too long; `--reload`."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from datetime import UTC, datetime, timedelta

import pytest
import sentry_sdk
import structlog
from sentry_sdk.integrations.logging import LoggingIntegration

from handoff_mq import ConfigError
from handoff_mq.testing import Sandbox
from tests.support.docs import python_blocks
from tests.support.waiting import failure, result, until


@pytest.mark.parametrize("kind", ["def", "async def", "sink"])
async def test_middleware_surrounds_resources_and_each_attempt_in_order(mq, kind):
    seen, threads = [], set()

    @mq.middleware
    async def outer(ctx):
        seen.append((ctx.channel, ctx.key, ctx.attempt))
        with contextlib.suppress(ConnectionError):  # which does not make it a success
            yield
        seen.append("outer")

    @mq.middleware
    def inner(ctx):
        threads.add(threading.get_ident())
        try:
            yield
        except Exception as error:
            seen.append(type(error))
            raise

    @mq.resource
    def db():
        seen.append("db")
        yield

    def work(state, db):
        threads.add(threading.get_ident()) if len(seen) > 3 else threads.clear()
        if len(seen) < 3:
            raise ConnectionError

    async def awaiting(state, db):
        work(state, db)

    if kind == "sink":
        to = mq.sink("c", idempotent=True, backoff=0)(work)
    else:
        (to := mq.channel("c")).consumer(backoff=0)(work if kind == "def" else awaiting)
    handoff = await to.send(0, key="k")
    await mq.drain()
    await result(handoff)
    assert seen == [("c", "k", 1), "db", ConnectionError, "outer", ("c", "k", 2), "db", "outer"]
    assert len(threads) == 1


async def test_a_middleware_that_raises_first_keeps_a_sink_from_being_called(mq):
    mq.middleware(lambda delivery: 1 / 0)
    handoff = await mq.sink("mail", max_attempts=1)(lambda _: pytest.fail("called")).send(0)
    await mq.drain()
    assert "ZeroDivisionError" in (await failure(handoff)).detail
    with pytest.raises(ConfigError, match="one argument"):
        mq.middleware(lambda: None)


@pytest.mark.parametrize("is_def", [True, False])
async def test_the_manuals_sentry_and_structlog(mq, is_def):
    events, bound = [], []

    class Keep(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    for block in python_blocks("docs/hooks.md")[:2]:
        exec(block, {"mq": mq})

    def fail(state, ctx):
        bound.append((ctx.key, structlog.contextvars.get_contextvars()["key"]))
        raise ConnectionError

    async def awaiting(state, ctx):
        await asyncio.sleep(0.01)
        fail(state, ctx)

    (channel := mq.channel("c")).consumer(max_attempts=1)(fail if is_def else awaiting)
    heard = [LoggingIntegration(event_level=logging.ERROR)]
    client = sentry_sdk.Client(transport=Keep(), default_integrations=False, integrations=heard)
    sentry_sdk.get_global_scope().set_client(client)
    try:
        with Sandbox(mq) as sandbox:
            ids = {(await channel.send(0, key=key)).id for key in "ab"}
            await sandbox.drain()
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    assert sorted(bound) == [("a", "a"), ("b", "b")]
    assert {event["tags"]["handoff"] for event in events if "exception" in event} == ids
    templates = [event["logentry"]["message"] for event in events if "logentry" in event]
    assert templates == ["c: %s is a dead letter: handler_failed"] * 2


async def test_a_delay_that_outlasts_the_ttl_or_the_deadline_is_refused(mq):
    channel = mq.channel("c", ttl="5m", margin="1m")
    await channel.send(0, delay="3m"), await channel.send(0, delay="1h", ttl="2h")
    with pytest.raises(ConfigError, match=r"would expire unhandled: its delay is 4\.5m"):
        await channel.send(0, delay="4.5m")
    with pytest.raises(ConfigError, match="would expire unhandled"):
        await channel.send(0, delay="2h", deadline=datetime.now(UTC) + timedelta(hours=1))
    assert len(await mq.admin.handoffs()) == 2


@pytest.mark.new_interpreters
async def test_a_worker_reloads_through_a_mistake_and_stops_with_its_parent(app, mq):
    source, channel = 'mq.channel("c").consumer(lambda _: [{}, os.getpid()])', mq.channel("c")
    app.write(source.format(1))
    parent = await app.worker("--reload")
    try:
        assert (await result(await channel.send(0)))[0] == 1
        app.write("oops(")
        await until(lambda: "SyntaxError" in app.output(parent))
        app.write(source.format(22))
        version, child = await result(await channel.send(0))
        assert version == 22
    finally:
        parent.send_signal(signal.SIGTERM)
        await app.exit_code(parent)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
