"""A write that PostgreSQL's `statement_timeout` cancels ends in an error that names it."""

import asyncio
import random

import pytest

from handoff_mq import HandoffError, StoreUnavailable
from tests.support.servers import sql
from tests.support.waiting import failure, result

pytestmark = pytest.mark.stores("postgres")

HEAVY = random.Random(0).randbytes(5000)
SLOW_DOWN = """
CREATE FUNCTION {0}_slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(10);
    RETURN NEW;
END $$;
CREATE TRIGGER slow BEFORE INSERT ON {0}_parts
    FOR EACH ROW WHEN (length(NEW.data) >= 5000) EXECUTE FUNCTION {0}_slow()
"""


@pytest.fixture
def limited(make_mq, store_url, namespace):
    """Makes a `HandoffMQ` on a store that cannot write `HEAVY` in time."""

    async def make(**settings):
        await make_mq().admin.migrate()
        sql(store_url, SLOW_DOWN.format(namespace))
        return make_mq(store=f"{store_url}?statement_timeout=300", **settings)

    return make


@pytest.mark.embedded
async def test_such_a_send_fails_alone_and_is_no_outage(limited):
    channel = (await limited()).channel("c")
    sends = map(channel.send, [1, HEAVY, 2])
    before, error, after = await asyncio.gather(*sends, return_exceptions=True)
    assert isinstance(error, HandoffError) and not isinstance(error, StoreUnavailable)
    assert "statement_timeout" in str(error)
    assert [(await one.status()).delivery for one in (before, after)] == ["pending"] * 2


@pytest.mark.embedded
@pytest.mark.parametrize("write", ["result", "step", "staged send", "send", "checkpoint"])
async def test_such_a_write_of_a_handler_is_a_dead_letter_that_can_be_replayed(
    limited, store_url, namespace, write
):
    mq, calls = await limited(), []
    channel, onward = mq.channel("c"), mq.channel("onward")

    @channel.consumer(max_attempts=2, backoff=0)
    async def handle(state, ctx):
        calls.append(state)
        match write:
            case "result":
                return HEAVY
            case "step":
                await ctx.step("heavy", lambda: HEAVY)
            case "staged send":
                ctx.send_on_complete(onward, HEAVY)
            case "send":
                await onward.send(HEAVY, key="heavy")
            case "checkpoint":
                await ctx.checkpoint(HEAVY)

    async with mq.running():
        handoff = await channel.send(1)
        assert "statement_timeout" in (await failure(handoff)).detail
        assert len(calls) == (2 if write in ("send", "checkpoint") else 1)
        sql(store_url, f"DROP FUNCTION {namespace}_slow CASCADE")
        await mq.admin.replay(handoff.id)
        assert await result(handoff) == (HEAVY if write == "result" else None)


@pytest.mark.parametrize("heavy", ["state", "result"])
async def test_such_a_write_of_another_services_bytes_fails_at_the_sender(
    limited, make_mq, tmp_path, heavy
):
    shared = {"transit": f"file://{tmp_path}/transit"}
    slow = await limited(service="slow", **shared)
    other = make_mq(store=f"sqlite:///{tmp_path}/other.db", service="other", **shared)
    sender, receiver = (other, slow) if heavy == "state" else (slow, other)
    receiver.channel("c").consumer(lambda state: HEAVY if state == "heavy" else "done")
    channel = sender.channel("c")
    doomed = await channel.send(HEAVY if heavy == "state" else "heavy")
    sound = await channel.send("light")
    async with sender.running(), receiver.running():
        with pytest.raises(HandoffError, match="statement_timeout"):
            await result(doomed)
        assert await result(sound) == "done"
