"""Encrypted and erased, with a transit and a broker between two stores."""

import asyncio
import subprocess

import pytest

from handoff_mq.brokers.rabbitmq import RabbitTransport
from handoff_mq.remote.transit.objects import FolderTransit
from handoff_mq.waits import steering
from integration.servers.programs import find
from integration.services.helpers import copies, is_published, until_transit_is_empty
from tests.support import raw
from tests.support.histories import KEY, KINDS, Desk, found_in
from tests.support.waiting import PATIENCE, failure, result, until, until_status


@pytest.fixture
def on_the_way(monkeypatch):
    """Every message that is published, and every copy that is put in a folder."""
    seen, publish, put = [], RabbitTransport.publish, FolderTransit.put

    async def publishing(self, messages):
        seen.extend(message.body for message in messages)
        return await publish(self, messages)

    async def putting(self, values):
        seen.extend(values.values())
        return await put(self, values)

    monkeypatch.setattr(RabbitTransport, "publish", publishing)
    monkeypatch.setattr(FolderTransit, "put", putting)
    return seen


async def dump(mq):
    """As a backup has it."""
    settings = mq._engine.settings
    if settings.store_kind != "postgres":
        return await raw.everything(mq)
    program = find("initdb").resolve().with_name("pg_dump")
    command = [program, "--data-only", "--table", f"{settings.namespace}_*", settings.store]
    text = await asyncio.to_thread(subprocess.check_output, command, text=True)
    values = [word[3:] for word in text.split() if word.startswith("\\\\x")]
    return b"\n".join([text.encode(), *map(bytes.fromhex, values), await raw.everything(mq)])


@pytest.mark.parametrize("keys", [[], [KEY]])
async def test_a_marker_is_nowhere_with_keys(service, store_url, on_the_way, monkeypatch, keys):
    monkeypatch.setattr(steering, "ANSWER_SECONDS", PATIENCE)
    front = service("front", encryption_keys=keys)
    back = service("back", store=store_url, encryption_keys=keys)
    desk = Desk(front, back)
    async with front.running(), back.running():
        case = await desk.until_waiting("Ada")
        await desk.set_aside(front, case, "Ada")
        other = await desk.until_waiting("Grace")
        await desk.approve(other, "Grace")
        await back.drain()
        stored, carried = await dump(front) + await dump(back), b"".join(on_the_way)
        found = found_in(stored, "Ada") | found_in(stored, "Grace")
        assert found == (set() if keys else set(KINDS))
        sent = {"state", "large state", "prompt", "death", "unfit signal"}
        assert found_in(carried, "Ada") >= (set() if keys else sent)
        assert not keys or not found_in(carried, "Ada") | found_in(carried, "Grace")

        erased = await front.admin.erase("Ada")
        assert (erased.handoffs, len(erased.elsewhere), erased.unfinished) == (2, 2, [])
        assert (await back.admin.show(case.id))["status"] == "cancelled"
        assert (await back.admin.erase("Ada")).channels["cases"] == 1
        await until_transit_is_empty(front)
    for mq in (front, back):
        assert not found_in(await dump(mq) + await raw.everything(mq, with_keys=True), "Ada")


@pytest.mark.stores("sqlite")
async def test_an_erase_takes_the_copy_so_that_a_queued_message_does_not_run(service, monkeypatch):
    front, back, calls = service("front"), service("back"), []
    back.channel("c").consumer(calls.append)
    async with front.running():
        handoff = await front.channel("c").send("state", subject="Ada")
        await until(lambda: is_published(front, handoff, 1))
    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0)
    assert (await front.admin.erase("Ada")).transit_copies == 1
    await back.drain()
    assert (calls, await copies(front)) == ([], [])


@pytest.mark.stores("sqlite")
async def test_a_sender_hears_of_an_erase_at_its_receiver(service, impatient):
    front, back = service("front"), service("back")

    @back.channel("c").consumer
    async def handle(state, ctx):
        await ctx.wait("never")

    async with front.running():
        handoff = await front.channel("c").send("state", subject="Ada")
        async with back.running():
            await until_status(handoff, execution="suspended")
        await back.admin.erase("Ada")
        async with back.running():
            assert (await failure(handoff)).reason == "cancelled"


@pytest.mark.stores("sqlite")
async def test_a_receiver_without_the_key_makes_no_dead_letter(service, caplog):
    front, lacking = service("front", encryption_keys=[KEY]), service("back")
    back = service("back", encryption_keys=[KEY])
    for mq in (lacking, back):
        mq.channel("c").consumer(lambda state: state)
    async with front.running():
        handoff = await front.channel("c").send("state")
        async with lacking.running():
            await until(lambda: caplog.text.count("cannot be accepted: this is encrypted") > 4)
        assert await back.admin.dead_letters() == []
        async with back.running():
            assert await result(handoff) == "state"


@pytest.mark.parametrize("label", ["tenant", "subject"])
@pytest.mark.stores("sqlite")
async def test_another_owners_send_of_a_known_key_is_refused_at_the_receiver(service, label):
    one, other, back = (service(name, encryption_keys=[KEY]) for name in ("one", "other", "back"))
    back.channel("c").consumer(lambda state: "for a")
    async with one.running(), other.running(), back.running():
        assert await result(await one.channel("c").send(0, key="k", **{label: "a"})) == "for a"
        refused = await failure(await other.channel("c").send(0, key="k", **{label: "b"}))
    assert refused.reason == "key_conflict" and f"different {label}" in refused.detail


@pytest.mark.stores("sqlite")
async def test_a_cancels_reason_is_encrypted_on_its_way(service, on_the_way, monkeypatch):
    monkeypatch.setattr(steering, "ANSWER_SECONDS", PATIENCE)
    front, back = service("front", encryption_keys=[KEY]), service("back", encryption_keys=[KEY])

    @back.channel("c").consumer
    async def handle(state, ctx):
        await ctx.wait("never")

    async with front.running(), back.running():
        handoff = await front.channel("c").send(0)
        await until_status(handoff, execution="suspended")
        assert await handoff.cancel("in hospital")
        assert (await failure(handoff)).detail == "in hospital"
    assert b"in hospital" not in b"".join([*on_the_way, await dump(front), await dump(back)])
