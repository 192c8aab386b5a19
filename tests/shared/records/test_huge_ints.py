"""An `int` too long for Python to print is refused by the name of its argument."""

import json

import pytest

from handoff_mq import ConfigError, HandoffMQ, Reject
from handoff_mq.outbox import outgoing
from tests.support.waiting import failure, result

HUGE = [10**4300, -(10**5000), 1 << 800_000, -(1 << 800_000)]
AN_ID = "0" * 32


def refused(name):
    return pytest.raises(ConfigError, match=rf"(?=.*{name}).*an int of more than 4,300 digits")


def each(names):
    return [(name, number) for name in names.split() for number in HUGE]


async def test_a_huge_key_is_refused_wherever_a_key_is_taken(mq):
    jobs = mq.channel("jobs")

    @jobs.publisher(key=lambda number: number)
    async def publish(number):
        raise AssertionError("it must not run")

    for number in HUGE:
        with refused("key"):
            await jobs.send(1, key=number)
        with refused("key"):
            await publish(number)
        with refused("key"):
            jobs.handoff(number)
        with refused("key"):
            await mq.admin.find(number)


async def test_the_options_of_a_send_and_of_a_repair_are_refused(mq):
    jobs = mq.channel("jobs")
    for name, number in each("ttl delay deadline require_ready"):
        with refused(name):
            await jobs.send(1, **{name: number})
    for name, number in each("extend from_checkpoint seen"):
        with refused(name):
            await mq.admin.replay(AN_ID, **{name: number})
    for number in HUGE:
        with refused("header 'count'"):
            await jobs.send(1, headers={"count": number})
        with refused("timeout"):
            await jobs.handoff(1).result(timeout=number)
        with refused("handoff id"):
            await mq.admin.show(number)
        with refused("older_than"):
            await mq.admin.dead_letters(older_than=number)


def test_settings_and_declarations_are_refused(mq):
    sizes = "max_state_bytes max_worker_bytes max_message_bytes"
    for name, number in each(f"lease retention pack max_hops namespace service {sizes}"):
        with refused(name):
            HandoffMQ(**{name: number})
    for name, number in each("name ttl margin version min_consumers"):
        with refused(name):
            mq.channel(**{"name": "jobs", name: number})
    jobs = mq.channel("jobs")
    for name, number in each("concurrency max_attempts backoff timeout"):
        with refused(name):
            jobs.consumer(**{name: number})
        with refused(name):
            mq.sink("out", **{name: number})
    with refused("from_version"):
        jobs.migration(from_version=HUGE[0])


@pytest.mark.parametrize("name", ["PACK", "MAX_STATE_BYTES", "LEASE"])
def test_a_variable_with_thousands_of_digits_is_refused(monkeypatch, name):
    monkeypatch.setenv(f"HANDOFF_MQ_{name}", "9" * 5000)
    with pytest.raises(ConfigError, match=f"HANDOFF_MQ_{name} must be"):
        HandoffMQ()


async def test_a_handler_is_refused_too(mq):
    jobs = mq.channel("jobs")

    @jobs.consumer(max_attempts=1)
    async def work(_, ctx):
        for number in HUGE:
            with refused("step name"):
                await ctx.step(number, list)
            with refused("key"):
                ctx.send_on_complete(jobs, 1, key=number)
            with refused("header"):
                ctx.send_on_complete(jobs, 1, headers={"count": number})
            with refused("every"):
                await ctx.checkpoint(1, every=number)
        return "all refused"

    async with mq.running():
        assert await result(await jobs.send(1)) == "all refused"


async def test_the_longest_key_and_header_are_carried_and_shown(mq):
    jobs, key, header = mq.channel("jobs"), 10**1024 - 1, 1 - 10**4300

    @jobs.consumer
    async def work(_, ctx):
        return ctx.key == str(key) and ctx.headers["count"] == header

    async with mq.running():
        handoff = await jobs.send(1, key=key, headers={"count": header})
        assert await result(handoff) is True
    assert str(header) in json.dumps(await mq.admin.show(handoff.id), default=str)


async def test_a_huge_header_from_an_older_sender_arrives_and_is_shown_in_hex(mq, monkeypatch):
    jobs, seen = mq.channel("jobs"), []

    @jobs.consumer
    async def work(_, ctx):
        seen.append(ctx.headers["count"])
        raise Reject("no")

    monkeypatch.setattr(outgoing, "_checked", dict)
    async with mq.running():
        handoff = await jobs.send(1, headers={"count": HUGE[1]})
        assert (await failure(handoff)).reason == "rejected"
    assert seen == [HUGE[1]]
    assert hex(HUGE[1]) in json.dumps(await mq.admin.show(handoff.id), default=str)
