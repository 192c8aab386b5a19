"""Copies of states: made, lost, out of reach, and swept."""

import asyncio
import random

import pytest

from handoff_mq import ConfigError, HandoffMQ, Status
from handoff_mq.remote.transit.objects import FolderTransit
from handoff_mq.remote.transit.port import Location
from integration.services.helpers import (
    copies,
    echoing,
    is_published,
    transit_of,
    until_transit_is_empty,
)
from tests.support.waiting import result, until

pytestmark = pytest.mark.stores("sqlite")
LARGE = random.Random(0).randbytes(5_000_000)


@pytest.mark.parametrize(
    ("sending", "receiving", "transit_url"),
    [("postgres", "redis", "s3"), ("redis", "sqlite", "file"), ("sqlite", "postgres", "redis")],
    indirect=["transit_url"],
)
async def test_five_megabytes_cross_and_come_back(request, service, sending, receiving):
    def on(name, store):
        if store == "sqlite":
            return service(name)
        return service(name, store=request.getfixturevalue(f"{store}_server").url)

    sender, receiver = on("a", sending), on("b", receiving)
    calls = echoing(receiver)
    handoff = await sender.channel("c").send(LARGE)
    assert await copies(sender) == []
    await sender.drain()
    assert len(await copies(sender)) == 1
    await receiver.drain()
    await sender.drain()
    assert (await result(handoff) == LARGE, len(calls), await copies(sender)) == (True, 1, [])
    assert await handoff.status() == Status(None, "delivered", "completed", None, 1)


async def test_what_a_killed_writer_left_in_a_folder_goes_with_its_copy(service, tmp_path):
    def files():
        return {path for path in tmp_path.glob("transit/**/*") if path.is_file()}

    sender, receiver = service("a"), service("b")
    echoing(receiver)
    await sender.channel("c").send("confidential")
    await sender.drain()
    [copy] = files()
    unfinished, foreign = copy.with_name(f"{copy.name}#1"), copy.with_name("notes#1")
    unfinished.write_bytes(copy.read_bytes()[:-1])
    foreign.touch()
    await sender.drain()
    assert files() == {copy, unfinished, foreign}  # its writer may still be at work
    await receiver.drain()
    await sender.drain()
    assert files() == {foreign}


async def test_sweeping_goes_on_after_a_sweep_has_waited_out_an_outage(service, monkeypatch):
    waited, names = [], FolderTransit.names

    async def slow_at_first(*arguments):
        found = await names(*arguments)
        if not waited:
            await asyncio.sleep(6)
            waited.append(True)
        return found

    sender, receiver = service("a"), service("b")
    echoing(receiver)
    monkeypatch.setattr(FolderTransit, "names", slow_at_first)
    async with sender.running(), receiver.running():
        await until(lambda: waited)
        await result(await sender.channel("c").send(1))
        await until_transit_is_empty(sender)


@pytest.mark.parametrize("how", ["lost", "damaged"])
async def test_copies_that_do_not_survive_are_made_again(service, impatient, how):
    sender, receiver = service("a"), service("b")
    calls = echoing(receiver)

    async def spoil():
        async with transit_of(sender) as transit:
            names = await transit.names("a")
            await transit.delete("a", names)
            if how == "damaged":
                await transit.put({Location("a", name): b"junk" for name in names})
        return sorted(name.split(".")[1] for name in names)

    handoff = await sender.channel("c").send("state")
    await sender.drain()
    assert await spoil() == ["sent"]
    await receiver.drain()
    async with sender.running():
        await until(lambda: is_published(sender, handoff, times=2))
    await receiver.drain()
    assert await spoil() == ["result", "sent"]
    async with sender.running(), receiver.running():
        assert (await result(handoff), calls) == ("state", ["state"])
        await until_transit_is_empty(sender)
    assert await receiver.admin.dead_letters() == []


@pytest.mark.parametrize("wrong", ["none", "another", "the sender's"])
async def test_a_state_out_of_reach_is_named_and_arrives_after_the_fix(
    service, tmp_path, impatient, wrong
):
    mistakes = {"none": {"transit": ""}, "another": {"transit": f"file://{tmp_path}/elsewhere"}}
    sender = service("a", **{} if wrong in mistakes else {"transit": ""})
    broken, fixed = service("b", **mistakes.get(wrong, {})), service("b")
    echoing(broken), echoing(fixed)
    handoff = await sender.channel("c").send(1)
    async with sender.running(), broken.running():
        [letter] = await until(broken.admin.dead_letters)
        assert "transit" in letter.detail
    async with service("a").running(), fixed.running():
        assert await result(handoff) == 1
    assert len(await fixed.admin.dead_letters()) == (wrong not in mistakes)


@pytest.mark.parametrize("transit_url", ["s3"], indirect=True)
@pytest.mark.parametrize("mistake", [(":secret@", ":hunter2@"), ("@transit", "@no-bucket")])
async def test_a_transit_that_refuses_stops_the_process_by_name(service, transit_url, mistake):
    with pytest.raises(ConfigError, match=r"the transit at s3://.* refused") as raised:
        await service("a", transit=transit_url.replace(*mistake)).run()
    assert "hunter2" not in str(raised.value)


def test_a_transit_needs_a_service():
    with pytest.raises(ConfigError, match="transit needs service"):
        HandoffMQ(transit="file:///copies")
