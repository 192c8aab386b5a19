"""OpenTelemetry baggage follows a handoff. These processes have no tracing SDK."""

from contextlib import contextmanager

import pytest
from opentelemetry import baggage, context

from handoff_mq import NotDelivered
from tests.support.waiting import result


@contextmanager
def carrying(**entries):
    current = baggage.clear()
    for name, value in entries.items():
        current = baggage.set_baggage(name, value, current)
    token = context.attach(current)
    try:
        yield
    finally:
        context.detach(token)


def read(state):
    return dict(baggage.get_all())


async def read_async(state):
    return read(state)


@pytest.mark.parametrize("handler", [read, read_async])
async def test_each_handler_has_the_baggage_of_its_own_send(mq, handler):
    channel = mq.channel("c")
    channel.consumer(handler)
    with carrying(tenant="Zoë, a=b; c"):
        first = await channel.send(1)
    second = await channel.send(2)
    with carrying(worker="not the sender's"):
        await mq.drain()
    assert [await result(first), await result(second)] == [{"tenant": "Zoë, a=b; c"}, {}]


async def test_baggage_goes_down_the_chain_to_every_attempt_of_a_sink(mq):
    first, seen = mq.channel("first"), {}

    @mq.sink("mail", str, backoff=0)
    def mail(text, delivery):
        seen[text, delivery.attempt] = read(text)
        if delivery.attempt == 1:
            raise NotDelivered("try again")

    @first.consumer
    async def handle(state, ctx):
        ctx.send_on_complete(mail, "kept", key="1")
        with carrying(**baggage.get_all(), stage="two"):
            await mail.send("added", key="2")
        with carrying():
            ctx.send_on_complete(mail, "cleared", key="3")

    @first.publisher(key=lambda: "k")
    async def publish():
        return 0

    with carrying(tenant="a"):
        await publish()
    await mq.drain()
    sent = {"kept": {"tenant": "a"}, "added": {"tenant": "a", "stage": "two"}, "cleared": {}}
    assert seen == {(text, attempt): sent[text] for text in sent for attempt in (1, 2)}


async def test_a_key_sent_again_with_other_baggage_is_no_conflict(mq):
    channel = mq.channel("c")
    channel.consumer(read)
    for request in ("one", "two"):
        with carrying(request=request):
            handoff = await channel.send(0, key="k")
    await mq.drain()
    assert await result(handoff) == {"request": "one"}


async def test_baggage_is_bounded(mq):
    channel = mq.channel("c")
    channel.consumer(read)
    with carrying(**dict.fromkeys("abcd", "x" * 3000)):
        handoff = await channel.send(0)
    await mq.drain()
    assert list(await result(handoff)) == ["a", "b"]


async def test_baggage_is_left_out_where_it_would_make_a_send_too_large(make_mq, caplog):
    mq = make_mq(max_message_bytes=1024)
    channel = mq.channel("c")
    channel.consumer(read)
    with carrying(note="x" * 1000):
        handoff = await channel.send(0)
    await mq.drain()
    assert await result(handoff) == {}
    assert "goes without its baggage" in caplog.text
