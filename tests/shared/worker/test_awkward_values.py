"""Awkward text never stops a failure from being recorded, and each limit is refused."""

import pytest

from handoff_mq import ConfigError, Reject, TooLarge
from tests.support.waiting import failure

AWKWARD = "nul \0 surrogate \udc80 " + "long " * 400_000


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [ValueError(AWKWARD), Reject(AWKWARD), Unprintable()], ids=type)
async def test_any_exception_is_recorded_for_handlers_sinks_and_publishers(app, mq, error):
    def fail(*_):
        raise error

    channel, key = mq.channel("c"), "\0\x1b\U0001f600" + "k" * 1000
    channel.consumer(max_attempts=3, backoff=0)(fail)
    sink = mq.sink("s", idempotent=True, max_attempts=1)(fail)
    handoffs = [await to.send(0, key=key, headers={"\0": "\0" * 1000}) for to in (channel, sink)]
    with pytest.raises(type(error)):
        channel.publisher(key=lambda: "published")(fail)()
    await mq.drain()
    for handoff in handoffs:
        assert (await failure(handoff)).reason in ("handler_failed", "rejected")
    assert (await channel.handoff("published").status()).publisher == "waiting"
    assert [letter["key"] for letter in await app.json("dlq", "list")] == [key, key]
    assert len(str(await mq.admin.show(handoffs[0].id))) < 100_000


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"key": "k" * 1025}, ConfigError),
        ({"key": "\udc80"}, ConfigError),
        ({"headers": {"h": "\udc80"}}, ConfigError),
        ({"headers": {"h": "x" * 300_000}}, TooLarge),
        ({"ttl": "101 years"}, ConfigError),
    ],
)
async def test_a_send_past_a_limit_writes_nothing(mq, options, error):
    with pytest.raises(error):
        await mq.channel("c").send(0, **options)
    assert not any(channel.deliveries for channel in (await mq.admin.status()).channels)


async def test_names_past_a_limit(mq):
    for name in ("n" * 129, "\0", "\udc80", "a/b"):
        with pytest.raises(ConfigError, match="1 to 128 ASCII"):
            mq.channel(name)
    (channel := mq.channel("n" * 128)).consumer(max_attempts=1)(
        lambda s, ctx: ctx.step(AWKWARD, int)
    )
    handoff = await channel.send(0)
    await mq.drain()
    assert "step name" in (await failure(handoff)).detail
