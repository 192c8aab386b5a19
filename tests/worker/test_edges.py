"""Less usual ways to write handlers and states. None depends on the kind of store."""

import asyncio
import functools
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass, make_dataclass

import pytest
from pydantic import BaseModel, Field, constr

from handoff_mq import ConfigError, ReceiverNotReady, Reject, SerializationError, current
from tests.support.waiting import failure, result, until, until_status


@dataclass
class Message:
    text: str


class Human(Message):
    pass


@dataclass
class Note:
    text: str


def logged(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


async def test_an_async_def_under_a_plain_decorator(mq):
    channel = mq.channel("c")

    @channel.publisher(key=str)
    @logged
    async def publish(number):
        return number

    @channel.consumer
    @logged
    async def handle(state, ctx):
        return await ctx.step("double", lambda: state * 2)

    await publish(2)
    await mq.drain()
    assert await result(channel.handoff(2)) == 4


async def test_a_reject_inside_a_task_group(mq):
    async def refuse():
        raise Reject

    @(channel := mq.channel("c")).consumer
    async def handle(state):
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    handoff = await channel.send(0)
    await mq.drain()
    assert (await failure(handoff)).reason == "rejected"


async def test_a_steps_thread_keeps_its_slot_after_a_timeout(mq):
    release, calls = threading.Event(), []

    @(channel := mq.channel("c")).consumer(concurrency=1, timeout="300ms", backoff=0)
    async def handle(state, ctx):
        await ctx.step("slow", lambda: calls.append(1) or release.wait(60))

    async with mq.running():
        handoff = await channel.send(0)
        await until(lambda: calls)
        await until_status(handoff, execution="waiting")
        await asyncio.sleep(0.3)
        assert calls == [1]
        release.set()
        await result(handoff)


@pytest.mark.parametrize(
    ("hint", "migrate", "is_kept"),
    [
        (Message, lambda old: old | {"text": "new"}, True),
        (Message, lambda old: old.copy() | {"text": "new"}, True),
        (Message, lambda old: {**old, "text": "new"}, False),
        (Note | Human, lambda old: {**old, "text": "new"}, False),
    ],
)
async def test_a_migration_never_guesses_a_class(make_mq, hint, migrate, is_kept):
    handoff = await make_mq().channel("c", hint).send(Human("old"))
    channel = (mq := make_mq()).channel("c", hint, version=2)
    channel.migration(from_version=1)(migrate)
    channel.consumer(lambda state: repr(state))
    await mq.drain()
    if is_kept:
        assert await result(handoff) == "Human(text='new')"
    else:
        assert "could be a" in (await failure(handoff)).detail


async def test_a_step_that_returned_the_channels_class_is_migrated(make_mq):
    old, new, Renamed = make_mq(), make_mq(), make_dataclass("Note", [("body", str)])
    before, after = old.channel("c", Note), new.channel("c", Renamed, version=2)
    after.migration(from_version=1)(lambda fields: {"body": fields["text"]})

    @before.consumer
    def charge(state, ctx):
        ctx.step("charge", lambda: Note("paid"), repeat=False)
        raise Reject

    after.consumer(lambda state, ctx: ctx.step("charge", lambda: 1 / 0, repeat=False).body)
    handoff = await before.send(Note("due"))
    await old.drain()
    await new.admin.replay(handoff.id)
    await new.drain()
    assert await result(handoff) == "paid"


async def test_what_pydantic_accepts_is_sent_and_what_would_be_dropped_is_not(mq):
    class Model(BaseModel):
        __slots__ = ("hidden",)
        share: float = Field(multiple_of=0.1)
        code: constr(pattern="^a", to_upper=True)

    channel, model = mq.channel("c", Model), Model(share=0.3, code="ab")
    await channel.send(model)
    object.__setattr__(model, "hidden", 1)
    with pytest.raises(SerializationError, match=r"state\.hidden"):
        await channel.send(model)
    with pytest.raises(ConfigError, match="class or an annotation"):
        mq.channel("d", "Model")


async def test_a_replay_that_would_expire_at_once_is_refused(mq):
    (channel := mq.channel("c", margin="1h")).consumer(print)
    handoff = await channel.send(0, ttl="10m")
    await mq.drain()
    assert "--extend" in (await mq.admin.replay(handoff.id)).detail


async def test_a_limit_keeps_the_oldest_dead_letters(mq):
    for name in "ba":
        await failure(await mq.channel(name).send(0, ttl=0))
        await asyncio.sleep(0.002)
    assert [letter.channel for letter in await mq.admin.dead_letters(limit=1)] == ["b"]


def test_first_use_inside_an_unusual_sqlite_transaction(mq, store_url):
    channel = mq.channel("c")

    @channel.publisher(key=lambda: "k")
    def publish():
        with connection:
            with pytest.raises(ConfigError, match="the value to hand off"):
                current().complete(tx=connection)
            current().complete("committed", tx=connection)

    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as connection:
        connection.text_factory = bytes
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            with pytest.raises(ReceiverNotReady):
                channel.send_sync(1, tx=connection, require_ready=True)
            channel.send_sync(1, tx=connection)
        assert (publish(), publish(), connection.text_factory) == ("committed", "committed", bytes)
