import asyncio
import threading

import pytest

from handoff_mq import NotDelivered, Reject, Status
from tests.support.provider import Provider
from tests.support.waiting import failure, result, until, until_status


def scripted(mq, outcomes, **options):
    """A sink whose calls raise each of `outcomes` in turn, and then succeed."""
    calls = []

    @mq.sink("mail", str, backoff=0, **options)
    def mail(text, delivery):
        calls.append((text, delivery.key, delivery.attempt))
        if len(calls) <= len(outcomes):
            raise outcomes[len(calls) - 1]

    return mail, calls


@pytest.mark.parametrize(
    ("outcomes", "options", "delivery", "reason", "count"),
    [
        ([], {}, "delivered", None, 1),
        ([NotDelivered] * 2, {}, "delivered", None, 3),
        ([NotDelivered] * 2, {"max_attempts": 2}, "dead", "handler_failed", 2),
        ([Reject], {}, "dead", "rejected", 1),
        ([TimeoutError], {}, "unknown", None, 1),
        ([TimeoutError], {"idempotent": True}, "delivered", None, 2),
    ],
)
async def test_what_each_outcome_means(mq, outcomes, options, delivery, reason, count):
    mail, calls = scripted(mq, outcomes, **options)
    handoff = await mail.send("hi", key="k")
    await mq.drain()
    await mq.drain()
    assert await handoff.status() == Status(None, delivery, None, reason, count)
    assert calls == [("hi", "k", attempt + 1) for attempt in range(count)]


async def test_a_timeout_leaves_the_outcome_open(mq):
    @mq.sink("mail", timeout="1s")
    async def mail(text):
        await asyncio.Future()

    handoff = await mail.send("hi")
    await mq.drain()
    assert (await handoff.status()).delivery == "unknown"


async def test_an_expired_delivery_is_not_made(mq):
    mail, calls = scripted(mq, [])
    handoff = await mail.send("hi", ttl=0)
    await mq.drain()
    assert ((await failure(handoff)).reason, calls) == ("expired", [])


@pytest.mark.parametrize(("answers", "count"), [([None, ValueError, True], 1), ([False], 2)])
async def test_reconcile_asks_until_the_provider_can_tell(mq, answers, count):
    (mail, calls), left = scripted(mq, [TimeoutError]), list(answers)

    @mail.reconcile
    async def ask(text, delivery):
        if (answer := left.pop(0)) is ValueError:
            raise answer
        return answer

    async with mq.running():
        await result(await mail.send("hi"))
    assert (left, len(calls)) == ([], count)


@pytest.mark.parametrize(("flag", "count"), [("--delivered", 1), ("--resend", 2)])
async def test_resolving_a_delivery_never_reruns_the_execution_that_made_it(app, mq, flag, count):
    (mail, calls), channel, runs = scripted(mq, [TimeoutError]), mq.channel("c"), []
    channel.consumer(lambda state, ctx: runs.append(ctx.send_on_complete(mail, "hi", key="k")))
    await channel.send(0)
    await mq.drain()
    for expected in ("1 resolved", "skipped"):
        assert expected in (await app.command("resolve", mail.handoff("k").id, flag)).stdout
    await mq.drain()
    assert (await result(mail.handoff("k")), len(calls), len(runs)) == (None, count, 1)


async def test_replaying_an_execution_never_resends_what_was_delivered(mq):
    (mail, calls), channel = scripted(mq, []), mq.channel("c")

    @channel.consumer
    async def handle(state, ctx):
        await mail.send("keyed", key=ctx.id)
        await ctx.step("notify", mail.send, "in a step")
        if ctx.attempt == 1:
            raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    await mq.admin.replay(handoff.id, from_checkpoint="start")
    await mq.drain()
    assert (await handoff.status()).execution == "completed"
    assert sorted(text for text, *_ in calls) == ["in a step", "keyed"]


SOURCE = """
    import http.client, urllib.parse

    def request(method, path, **options):
        connection = http.client.HTTPConnection(urllib.parse.urlsplit({url!r}).netloc)
        connection.request(method, path, **options)
        return connection.getresponse().status

    @mq.resource
    def client():
        if {kill!r} == "before" and first_time():
            die()
        yield request

    @mq.sink("hook", str, idempotent={idempotent}, backoff=0)
    def hook(text, delivery, client):
        client("POST", "/", body=text, headers={{"Idempotency-Key": delivery.key}})
        if {kill!r} == "after" and first_time():
            die()

    if {reconcile}:
        hook.reconcile(lambda text, delivery: request("GET", "/" + delivery.key) == 200)
"""


@pytest.mark.parametrize(
    ("kill", "idempotent", "reconcile", "delivery", "requests"),
    [
        ("before", False, False, "delivered", 1),
        ("during", False, False, "unknown", 1),
        ("after", False, False, "unknown", 1),
        ("after", False, True, "delivered", 1),
        ("during", True, False, "delivered", 2),
    ],
)
async def test_a_kill_around_a_real_call(app, mq, kill, idempotent, reconcile, delivery, requests):
    with Provider() as provider:
        app.write(
            SOURCE.format(url=provider.url, kill=kill, idempotent=idempotent, reconcile=reconcile)
        )
        handoff = await mq.sink("hook", str)(lambda text: None).send("hi", key="k")
        if kill == "during":
            provider.may_answer.clear()
        first = app.start("relay", "app:mq")
        if kill == "during":
            await until(lambda: provider.keys)
            first.kill()
            provider.may_answer.set()
        assert await app.exit_code(first) == -9
        await app.worker()
        await until_status(handoff, delivery=delivery)
        assert provider.keys == ["k"] * requests


async def test_a_call_that_is_still_running_is_not_reconciled(mq):
    release, provider, asked = threading.Event(), [], []

    @mq.sink("mail", timeout="300ms", backoff=0)
    def mail(text, delivery):
        release.wait(60)
        provider.append(delivery.key)

    mail.reconcile(lambda text, delivery: asked.append(1) or delivery.key in provider)
    async with mq.running():
        handoff = await mail.send("hi", key="k")
        await until_status(handoff, delivery="unknown")
        await asyncio.sleep(0.3)
        assert not asked
        release.set()
        await result(handoff)
    assert provider == ["k"]


async def test_cannot_tell_uses_no_attempt(mq):
    (mail, calls), answers = scripted(mq, [TimeoutError], max_attempts=2), [None, None, False]
    mail.reconcile(lambda text: answers.pop(0))
    async with mq.running():
        await result(await mail.send("hi"))
    assert len(calls) == 2


async def test_a_sink_that_returned_is_delivered_whatever_its_resources_do(mq):
    @mq.resource
    def client():
        yield
        raise OSError

    handoff = await mq.sink("mail")(lambda text, client: None).send("hi")
    await mq.drain()
    assert (await handoff.status()).delivery == "delivered"


async def test_a_loop_through_a_sink_counts_its_hops(make_mq):
    mq = make_mq(max_hops=3)

    @mq.sink("echo")
    async def echo(number):
        await echo.send(number + 1, key=number + 1)

    await echo.send(0)
    await mq.drain()
    assert (await failure(echo.handoff(4))).reason == "hop_limit"


async def test_a_sink_that_keeps_killing_its_worker_is_stopped(app, mq):
    app.write('mq.sink("mail", idempotent=True)(lambda text: die())')
    app.configure(lease="300ms")
    handoff = await mq.sink("mail")(print).send("hi")
    for _ in range(5):
        assert await app.exit_code(await app.worker()) == -9
    await app.worker()
    assert (await failure(handoff)).reason == "crash_loop"
