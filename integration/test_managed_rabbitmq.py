"""RabbitMQ as people are given it: limited users, limited virtual hosts, and providers' URLs."""

import asyncio
import shlex
import traceback
from urllib.parse import quote

import aio_pika
import pytest

from handoff_mq import ConfigError
from handoff_mq.brokers.port import DEAD, EVERYONE, Published
from handoff_mq.brokers.rabbitmq import RabbitTransport
from handoff_mq.errors import BrokerUnavailable
from integration.conftest import require
from integration.servers.managed_rabbit import NAMESPACE, ODD_PASSWORD, PASSWORD, ManagedRabbitMQ
from tests.support.transport_contract import A, B, Harness, message
from tests.support.waiting import result, until

pytestmark = pytest.mark.stores("sqlite")

PATTERNS = r"'^handoff_mq\.' '^(handoff_mq\.|amq\.default$)' '^handoff_mq\.'"
ECHO = """
    @mq.channel("a").consumer
    async def echo(state):
        return state
"""


@pytest.fixture(scope="module")
def managed():
    with require(ManagedRabbitMQ) as server:
        yield server


@pytest.fixture
def broker_url(managed):
    return managed.url_for("full")


@pytest.fixture
def namespace():
    return NAMESPACE


@pytest.fixture
async def harness_for():
    made = []

    def make(url):
        made.append(Harness(url, NAMESPACE))
        return made[-1]

    yield make
    for harness in made:
        await harness.transport.close()


@pytest.fixture
def diagnose(make_mq):
    """What `doctor` finds wrong with a broker."""

    async def diagnose(url):
        checks = await make_mq(broker=url).admin.doctor()
        assert PASSWORD not in repr(checks)
        return " ".join(c.finding for c in checks if c.subject == "broker" and not c.ok)

    return diagnose


async def use(url):
    transport = RabbitTransport(url, NAMESPACE, None)
    try:
        await transport.ready()
        await transport.depth(A)
    finally:
        await transport.close()


async def refusal(url, kind):
    with pytest.raises(kind) as raised:
        await use(url)
    shown = "".join(traceback.format_exception(raised.value))
    assert PASSWORD not in shown and "aiormq" not in shown and "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("vhost", ["fresh", "used"])
async def test_a_namespaced_user_is_told_what_to_grant_and_loses_nothing(app, mq, managed, vhost):
    if vhost == "used":
        await use(managed.url_for("full", vhost))
    app.write(ECHO)
    handoff = await mq.channel("a").send(7)
    worker = app.start("worker", "app:mq", HANDOFF_MQ_BROKER=managed.url_for("namespaced", vhost))
    assert await app.exit_code(worker) != 0
    output = app.output(worker)
    assert output.count(f"set_permissions -p {vhost} namespaced {PATTERNS}\n") == 1
    assert "Traceback" not in output and PASSWORD not in output

    await app.worker(HANDOFF_MQ_BROKER=managed.url_for("documented", vhost))
    assert await result(handoff) == 7


async def test_the_documented_permissions_cover_dead_letters_and_broadcasts(managed, harness_for):
    harness = harness_for(managed.url_for("documented"))
    async with harness.consuming(DEAD), harness.consuming(EVERYONE):
        await harness.transport.publish([message(b"late", B, ttl_ms=1)])
        await harness.transport.broadcast(b"hello")
        await until(lambda: set(harness.received) == {(DEAD, b"late"), (EVERYONE, b"hello")})


async def test_a_permission_that_is_taken_away_is_a_mistake_too(managed, harness_for):
    transport = harness_for(managed.url_for("demoted")).transport
    await transport.ready()
    assert await transport.publish([message(b"before")]) == [Published.CONFIRMED]
    await asyncio.to_thread(managed.control, "set_permissions", "demoted", *["^handoff_mq"] * 3)
    await transport.close()  # The broker remembers a channel's permissions for a while.
    with pytest.raises(ConfigError, match="set_permissions") as raised:
        await transport.publish([message(b"after"), message(b"too")])
    assert shlex.split(str(raised.value))[-3:] == shlex.split(PATTERNS)


async def test_doctor_tries_each_permission_and_leaves_nothing(managed, diagnose):
    for user in ("namespaced", "no-configure", "no-read"):
        assert f"{user} {PATTERNS}" in await diagnose(managed.url_for(user, "looked-at"))
    assert not await diagnose(managed.url_for("documented", "looked-at"))
    listing = ("list_queues", "-p", "looked-at", "--no-table-headers")
    assert not (await asyncio.to_thread(managed.control, *listing)).strip()


async def test_a_worker_waits_for_room_in_a_crowded_vhost(app, mq, managed, diagnose):
    url = managed.url_for("full", "crowded")
    app.write(ECHO)
    handoff = await mq.channel("a").send(7)
    async with await aio_pika.connect(url), await aio_pika.connect(url):
        worker = app.start("worker", "app:mq", HANDOFF_MQ_BROKER=url)
        await until(lambda: "connection limit (2) is reached" in app.output(worker))
        assert "connection limit (2) is reached" in await diagnose(url)
    assert await result(handoff) == 7
    assert "Traceback" not in app.output(worker)


@pytest.mark.parametrize(
    ("user", "vhost", "cause"),
    [
        ("capped", "", "user connection limit (0) is reached"),
        ("narrow", "", "number of channels opened"),
        ("full", "one-queue", "queue limit"),
        ("full", "down", "is down"),
    ],
)
async def test_other_limits_are_named_outages(managed, diagnose, user, vhost, cause):
    assert cause in await refusal(managed.url_for(user, vhost), BrokerUnavailable)
    assert cause in await diagnose(managed.url_for(user, vhost))


async def test_a_worker_at_its_channel_limit_says_so(app, managed):
    app.write(ECHO)
    worker = app.start("worker", "app:mq", HANDOFF_MQ_BROKER=managed.url_for("narrow"))
    await until(lambda: "waiting: " in app.output(worker))
    assert "number of channels opened" in app.output(worker)
    assert worker.poll() is None and "Traceback" not in app.output(worker)


async def test_a_queue_with_no_room_holds_up_no_other(managed, harness_for, caplog):
    harness = harness_for(managed.url_for("full", "two-queues"))
    async with harness.consuming(A):
        with pytest.raises(BrokerUnavailable, match="queue limit"):
            await harness.transport.consume(B, lambda: None)
        outcomes = await harness.transport.publish([message(b"b", B), message(b"a", A)])
        assert outcomes == [Published.FAILED, Published.CONFIRMED] and "queue limit" in caplog.text
        await until(lambda: harness.received == [(A, b"a")])


def filled(template, managed):
    return template.format(
        login=f"full:{PASSWORD}",
        password=PASSWORD,
        odd=quote(ODD_PASSWORD, safe=""),
        plain=f"127.0.0.1:{managed.port}",
        tls=f"127.0.0.1:{managed.tls_port}",
        certificate=managed.certificate,
    )


@pytest.mark.parametrize(
    "template",
    [
        "amqp://{login}@{plain}",
        "amqp://{login}@{plain}//",
        "amqp://{login}@{plain}/%2F?heartbeat=30",
        "amqp://{login}@{plain}/%2f\n",
        "pyamqp://{login}@{plain}//",
        "amqp://{login}@{plain}/down;AMQP://{login}@{plain}//",
        "amqp://odd:{odd}@{plain}/",
        "amqps://{login}@{tls}?cafile={certificate}",
        "amqps://{login}@{tls}?no_verify_ssl=1",
    ],
)
async def test_urls_that_connect(managed, template):
    await use(filled(template, managed))


async def test_a_parameter_that_only_tunes_another_client_is_ignored(broker_url):
    await use(f"{broker_url}?connection_attempts=3&socket_timeout=5")


async def test_an_unknown_parameter_is_refused_by_name(broker_url):
    with pytest.raises(ConfigError, match="cannot be honoured: password;") as raised:
        await use(f"{broker_url}?connection_attempts=3&password={PASSWORD}")
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("amqp://{login}@{plain}/nowhere", "no such virtual host as 'nowhere'"),
        ("amqp://{login}@{plain}/closed", "no access to the virtual host 'closed'"),
        ("amqp://{login}x@{plain}/", "user or password is wrong"),
        ("amqp://{login}@{plain}/?heartbeat=often", "heartbeat="),
        ("amqp://{login}@{plain}/?ssl=true", "use amqps://"),
        ("amqp://{login}@{plain}/?auth=external", "?auth="),
        ("amqps://{login}@{tls}/", "certificate failed the check"),
        ("amqps://{login}@{tls}/?cafile=missing.pem", "cannot load cafile"),
        ("amqps://{login}@{plain}/", "needs its TLS port"),
        ("amqp://{login}@127.0..1/", "check its host"),
        ("amqp://{login}#x@{plain}/", "percent-encode"),
        ("amqp://{login}?x@{plain}/", "percent-encode"),
        ("amqp://full:1/{password}@{plain}/", "percent-encode"),
    ],
)
async def test_mistakes_are_named(managed, template, cause):
    assert cause in await refusal(filled(template, managed), ConfigError)


async def test_doctor_finds_an_alarm_and_publishing_goes_on_after_it(
    managed, broker_url, diagnose, harness_for
):
    transport = harness_for(broker_url).transport
    await asyncio.to_thread(managed.control, "set_vm_memory_high_watermark", "0.00001")
    try:
        with pytest.raises(BrokerUnavailable, match="alarm"):
            await transport.ready()
        assert "alarm" in await diagnose(broker_url)
    finally:
        await asyncio.to_thread(managed.control, "set_vm_memory_high_watermark", "0.6")

    async def publishes():
        return await transport.publish([message(b"after")]) == [Published.CONFIRMED]

    await until(publishes)
    await transport.ready()
