"""A signal or cancel that would reach nothing, or cannot end its wait, raises at the caller."""

import asyncio
import sqlite3
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import attrs
import pydantic
import pytest
import redis

from handoff_mq import ConfigError, SchemaError, UnknownHandoff
from tests.support.waiting import failure, result


@dataclass
class Ruling:
    approved: bool
    cents: int = 0


@dataclass
class Lookalike:
    approved: bool


class Refund(pydantic.BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def _is_positive(cls, cents):
        assert cents > 0, "it must be positive"
        return cents


@attrs.define
class Ballot:
    yes: bool


def waiting_for(mq, hint):
    channel = mq.channel("c")
    channel.consumer(lambda _, ctx: repr(ctx.wait("go", hint)))
    return channel


async def test_a_key_that_was_never_sent_raises_and_nothing_is_kept(mq):
    channel = waiting_for(mq, int)
    typo = channel.handoff("order_7")
    for call in (
        lambda: typo.signal("go", 1),
        lambda: typo.cancel(chain=True),
        lambda: asyncio.to_thread(typo.signal_sync, "go", 1),
        lambda: asyncio.to_thread(typo.cancel_sync),
    ):
        with pytest.raises(UnknownHandoff, match=r"'order_7'.*early=True"):
            await call()
    assert (await mq.admin.signal(typo.id, "go", "1")).outcome == "refused"
    assert (await mq.admin.cancel(typo.id)).outcome == "refused"
    await channel.send(0, key="order_7")
    await mq.drain()
    assert [wait.name for wait in await typo.waits()] == ["go"]


async def test_an_operator_may_signal_before_the_send(mq):
    channel = waiting_for(mq, int)
    assert (await mq.admin.signal(channel.handoff("k").id, "go", "5", early=True)).outcome == "done"
    handoff = await channel.send(0, key="k")
    await mq.drain()
    assert await result(handoff) == "5"


async def test_a_handler_may_steer_what_it_has_staged(mq):
    first, second = mq.channel("first"), waiting_for(mq, int)

    @first.consumer
    def stage(_, ctx):
        for key in ("signalled", "cancelled"):
            ctx.send_on_complete(second, 0, key=key)
        with pytest.raises(UnknownHandoff):
            second.handoff("other").cancel_sync()
        assert second.handoff("signalled").signal_sync("go", 3)
        assert second.handoff("cancelled").cancel_sync()

    handoff = await first.send(0)
    await mq.drain()
    await result(handoff)
    assert await result(second.handoff("signalled")) == "3"
    assert (await failure(second.handoff("cancelled"))).reason == "cancelled"


async def test_a_send_in_the_same_transaction_counts(mq, store_url):
    channel = waiting_for(mq, int)
    await mq.drain()
    if store_url.startswith("redis"):
        tx = redis.Redis.from_url(store_url).pipeline()
    elif store_url.startswith("sqlite"):
        tx = sqlite3.connect(store_url.removeprefix("sqlite:///"))
    else:
        tx = pytest.importorskip("psycopg").connect(store_url)
    handoff = channel.send_sync(0, tx=tx)
    with pytest.raises(UnknownHandoff):
        channel.handoff("other").signal_sync("go", 1, tx=tx)
    with pytest.raises(UnknownHandoff):
        channel.handoff("other").cancel_sync(tx=tx)
    assert handoff.signal_sync("go", 4, tx=tx)
    tx.execute() if store_url.startswith("redis") else tx.commit()
    tx.close()
    await mq.drain()
    assert await result(handoff) == "4"


CASES = [
    (bool, ["no", 1, None, {}], False, False),
    (
        Ruling,
        [{"approved": "yes"}, {"approved": True, "cent": 5}, Lookalike(True), True],
        {"approved": True},
        Ruling(True),
    ),
    (Refund, [{"cents": -1}, {}], {"cents": 4}, Refund(cents=4)),
    (list[Ruling] | None, [[Lookalike(True)], [1]], [{"approved": False}], [Ruling(False)]),
    (Ballot, [{"yes": 3}, Ruling(True)], {"yes": True}, Ballot(True)),
    (date, ["soon", 7], "2027-01-04", date(2027, 1, 4)),
    (Literal["a"] | Ruling, ["b", Lookalike(True)], Ruling(True), Ruling(True)),
    (Annotated[int, pydantic.Field(gt=0)], [0, "1"], 1, 1),
]


@pytest.mark.parametrize(("hint", "misfits", "given", "received"), CASES)
async def test_only_a_value_that_fits_an_open_wait_is_stored(
    mq, make_mq, hint, misfits, given, received
):
    await waiting_for(mq, hint).send(0, key="k")
    await mq.drain()
    handoff = make_mq().channel("c").handoff("k")
    for misfit in misfits:
        with pytest.raises(SchemaError, match="the wait 'go' takes"):
            await handoff.signal("go", misfit)
    assert (await mq.admin.show(handoff.id))["signals"] == []
    assert await handoff.signal("go", given)
    await mq.drain()
    assert await result(handoff) == repr(received)


async def test_json_that_comes_before_its_wait_is_read_by_the_same_rule(mq):
    channel = waiting_for(mq, Ruling)
    fits, misfit = await channel.send(0), await channel.send(0)
    assert await fits.signal("go", {"approved": True})
    assert await misfit.signal("go", {"approved": "no"})
    await mq.drain()
    assert await result(fits) == repr(Ruling(True))
    assert [wait.name for wait in await misfit.waits()] == ["go"]


async def test_an_empty_dict_does_not_answer_an_approval(mq):
    handoff = await mq.channel("c").send(0)
    with pytest.raises(ConfigError, match="no answer"):
        await handoff.signal("agent#1/approval-call_7", {})


async def test_the_command_takes_an_unsent_key_only_with_early(mq, app):
    channel = waiting_for(mq, int)
    await mq.drain()
    for words in (["signal", "c", "told", "go", "5"], ["cancel", "c", "stopped"]):
        refused = await app.command(*words)
        assert refused.returncode == 1 and "no such handoff" in refused.stdout
        assert (await app.command(*words, "--early")).returncode == 0
    told, stopped = [await channel.send(0, key=key) for key in ("told", "stopped")]
    await mq.drain()
    assert await result(told) == "5"
    assert (await failure(stopped)).reason == "cancelled"
