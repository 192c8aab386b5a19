"""Today's code finishes the waits, lines, limits and agent runs that each release left half-way.

`tests/released/agency_scenes.py` says how each handoff came to be as it is.
"""

import asyncio
from datetime import datetime

import pytest

from handoff_mq import HandoffFailed
from tests.frameworks.provider import ANSWER
from tests.released.agency import ENCRYPTION_KEY, STORIES, TALK, Agency, Decision, case, cron_of
from tests.released.agents import FRAMEWORKS, support_desks
from tests.released.checks import each_release_with_waits, open_sample
from tests.released.shop import RETENTION, SIGNING_KEY, Book
from tests.support.waiting import PATIENCE, failure, result, until

# By channel and key: how the publisher, the delivery and the execution stand, and the reason.
DONE = (None, "delivered", "completed", None)
PENDING = (None, "pending", None, None)
WAITING = (None, "delivered", "waiting", None)
RUNNING = (None, "delivered", "running", None)
SUSPENDED = (None, "delivered", "suspended", None)
CANCELLED = (None, "delivered", "cancelled", "cancelled")

GOES_ON = {
    ("chores", "waiting, signalled"): WAITING,
    ("chores", "postponed"): WAITING,
    ("chat", TALK[0]): SUSPENDED,
    **{("chat", key): WAITING for key in TALK[1:]},
    ("chat", "talk/joining"): PENDING,
    ("chat", "blocked/rejected"): (None, "delivered", "dead", "rejected"),
    ("chat", "blocked/next"): WAITING,
    ("chat", "left/next"): WAITING,
    ("chat", "large/waiting"): SUSPENDED,
    ("chat", "large/next"): WAITING,
    ("drafts", "draft/newer"): PENDING,
    ("limited", "seats/stalling"): RUNNING,
    ("limited", "brief/first"): DONE,
    ("limited", "brief/second"): SUSPENDED,
    ("limited", "lifelong/first"): DONE,
    ("paused", "paused"): WAITING,
}
TENANTS = {
    ("jobs", "acme stalling"): RUNNING,
    ("jobs", "acme 2"): WAITING,
    ("jobs", "acme 3"): WAITING,
    ("jobs", "acme 4"): PENDING,
    ("jobs", "bolt 2"): WAITING,
    ("turns", "acme called"): WAITING,
}
ENDS_CANCELLED = {
    ("chores", "waiting, cancelled"): CANCELLED,
    ("chores", "cancelled unsent"): (None, "cancelled", None, "cancelled"),
    ("chores", "stalling, cancelling"): RUNNING,
    ("chores", "waiting, large, erased"): (None, "cancelled", "cancelled", "cancelled"),
    ("errands", "chain"): CANCELLED,
    ("chat", "left/waiting"): CANCELLED,
    ("drafts", "draft/waiting"): SUSPENDED,
    ("jobs", "bolt stalling, cancelled"): CANCELLED,
    ("limited", "lifelong/second"): SUSPENDED,
}
OTHERS = {
    ("chores", "failed"): ("waiting", None, None, None),
    ("chores", "unknown, failed"): ("dead", None, None, "step_unknown"),
    ("chores", "unknown, failed, discarded"): ("discarded", None, None, "step_unknown"),
    ("chores", "erased"): ("cancelled", "cancelled", "cancelled", "cancelled"),
    ("chores", "expired, discarded"): (None, "discarded", None, "expired"),
    ("chores", "waiting, damaged"): (None, "delivered", "dead", "undecodable"),
    ("fragile", "expired"): (None, "dead", None, "expired"),
}

each_scene = pytest.mark.parametrize("scene", ["agency", "sealed_agency"])


def open_agency(release, scene, make_mq, store_url, namespace, folder):
    """An agency on the sample, its stories, and when its schedule is first due.

    Half of the sealed sample was encrypted with a key that this agency does not have.
    """
    sample = open_sample(release, scene, store_url, namespace, folder)
    keys = {"signing_keys": [SIGNING_KEY], "encryption_keys": [ENCRYPTION_KEY]}
    mq = make_mq(retention=RETENTION, **keys if scene == "sealed_agency" else {})
    instant = datetime.fromisoformat(sample["instant"])
    stories = [STORIES[name] for name in sample["stories"]]
    return Agency(mq, folder, cron=cron_of(instant)), stories, instant


@each_release_with_waits
@each_scene
async def test_a_released_agency_reads_as_it_was_left(
    release, scene, make_mq, store_url, namespace, tmp_path
):
    agency, stories, _ = open_agency(release, scene, make_mq, store_url, namespace, tmp_path)
    admin, expected, found = agency.mq.admin, GOES_ON | TENANTS | ENDS_CANCELLED | OTHERS, {}
    expected |= {(one.name, one.name): SUSPENDED if one.waits else RUNNING for one in stories}
    for one in expected:
        now = await agency.handoff(*one).status()
        found[one] = now.publisher, now.delivery, now.execution, now.reason
    assert found == expected
    for story in stories:
        waits = await agency.handoff(story.name).waits()
        assert sorted(wait.name for wait in waits) == sorted(story.waits or ()), story.name

    [wait] = await (approval := agency.handoff("approval")).waits()
    assert (wait.kind, wait.prompt) == ("signal", case("approval"))
    assert (wait.until - wait.since).days == 30_000
    misfit = await admin.signal(approval.id, "approval", '{"cents": "many"}')
    assert misfit.outcome != "done", "the wait's type is not known"
    assert not await agency.handoff("timed_out").signal("answer", "too late")
    assert not await agency.handoff("early").signal("approval", Decision(False))
    assert (
        "no longer needed" in (await failure(agency.handoff("chores", "waiting, cancelled"))).detail
    )
    assert "out of stock" in (await failure(agency.handoff("chat", "blocked/rejected"))).detail
    assert (await admin.erase("bob", dry_run=True)).channels == {
        "large": 1,
        "chores": 1,
        "fragile": 1,
    }
    erased = await admin.show(agency.handoff("chores", "waiting, large, erased").id, state=True)
    assert "waiting, large, erased" not in repr(erased) and "subject was erased" in repr(erased)


@each_release_with_waits
@each_scene
async def test_the_work_in_a_released_agency_is_finished_and_nothing_is_paid_twice(
    release, scene, make_mq, store_url, namespace, tmp_path
):
    agency, stories, instant = open_agency(release, scene, make_mq, store_url, namespace, tmp_path)
    admin, book = agency.mq.admin, agency.book
    async with agency.mq.running():
        await asyncio.gather(*(_finish(agency, story) for story in stories))
        await _finish_the_lines(agency)
        await _finish_the_publishers(agency)
        assert await result(await agency.send("chores", "waiting, unsent")) == ["work"]
        for channel, key in TENANTS:
            assert await result(agency.handoff(channel, key)) == ["work", key[:4]]
        yearly = agency.handoff("chores", f"yearly@{instant:%Y-%m-%dT%H:%M:%SZ}")
        assert await result(yearly) == ["work"]
        await until(lambda: book.paid("expired"))
        await result(agency.handoff("limited", "brief/second"))
        for key in ("cancelled unsent", "waiting, large, erased"):
            await agency.send("chores", key)
    await agency.mq.drain()

    # The pause and the used-up limit have held until now.
    assert (await agency.handoff("paused").status()).execution == "waiting"
    assert await admin.resume("paused")
    assert await agency.handoff("limited", "lifelong/second").cancel()
    async with agency.mq.running():
        for one in GOES_ON:
            assert await result(agency.handoff(*one)) == ["work"], one
        for one in ENDS_CANCELLED:
            assert (await failure(agency.handoff(*one))).reason == "cancelled", one
    await agency.mq.drain()

    paid = {story.name: story.paid for story in stories}
    worked = [key for _, key in GOES_ON | TENANTS] + ["waiting, unsent", f"yearly {instant.year}"]
    worked += ["first part", "done part", "stalling part", "large child", "published erased"]
    worked += ["large/pinned", "published failed", "published unknown, failed"]
    paid |= {key: ["work"] for key in worked}
    paid |= {key: ["draft", "work"] for key in ("erased", "failed", "unknown, failed")}
    paid |= {"unknown, failed, discarded": ["draft"], "expired": ["notice of expired"]}
    later_years = {f"yearly {year}" for year in range(instant.year + 1, instant.year + 100)}
    booked = {key for key, what, _ in book.entries() if what != "stall"} - later_years
    assert {key: book.paid(key) for key in booked | paid.keys()} == paid
    await _assert_events(agency.handoff("emitting"))

    assert await admin.handoffs(status="unfinished") == []
    letters = [(letter.channel, letter.reason) for letter in await admin.dead_letters()]
    assert sorted(letters) == [
        ("chores", "rejected"),
        ("chores", "undecodable"),
        ("fragile", "expired"),
    ]
    erasure = await admin.erase("bob")
    assert not erasure.unfinished and erasure.channels["large"] == 1
    assert (await failure(agency.handoff("large"))).reason == "cancelled"


async def _finish(agency, story):
    handoff = agency.handoff(story.name)
    for name, value in story.signals.items():
        assert await handoff.signal(name, value), story.name
    assert await result(handoff) == story.result, story.name


async def _finish_the_lines(agency):
    lines = [[*TALK, "talk/joining"], ["blocked/rejected", "blocked/next"]]
    lines.append(["large/waiting", "large/next", "large/pinned"])
    await result(agency.handoff("chat", "left/next"))
    assert [key for line in lines for key in line if agency.book.paid(key)] == []
    await agency.send("chat", "large/pinned")
    for key in (TALK[0], "large/waiting"):
        assert await agency.handoff("chat", key).signal("go")
    replay = await agency.mq.admin.replay(agency.handoff("chat", "blocked/rejected").id)
    assert replay.outcome == "done"
    for line in lines:
        await result(agency.handoff("chat", line[-1]))
        assert [key for key, _, _ in agency.book.entries() if key in line] == line


async def _finish_the_publishers(agency):
    unknown = agency.handoff("chores", "unknown, failed")
    assert (await agency.mq.admin.replay(unknown.id, rerun_steps=["check"])).outcome == "done"
    for key in ("failed", "unknown, failed"):
        assert await agency.publish(key) == case(f"published {key}")
        assert await result(agency.handoff("chores", key)) == ["work"]
    for key, reason in (("unknown, failed, discarded", "step_unknown"), ("erased", "cancelled")):
        with pytest.raises(HandoffFailed) as refusal:
            await agency.publish(key)
        assert refusal.value.reason == reason


async def _standing_events(handoff):
    """What a reader is left with once it has followed the retractions, and how the stream ended."""
    said = []
    async with asyncio.timeout(PATIENCE):
        async for event in handoff.events():
            if event.kind == "retract":
                said = [one for one in said if one.step != event.step or one.cursor < event.value]
            else:
                said.append(event)
    return said


async def _assert_events(handoff):
    *said, end = await _standing_events(handoff)
    assert [one.value for one in said if not one.step] == ["hello", Decision(True)]
    assert [(one.step, one.value) for one in said if one.step] == [("draft",) * 2, ("final",) * 2]
    assert end.value == "completed"


@each_release_with_waits
@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_released_agent_run_is_approved_and_repeats_no_call(
    release, framework, make_mq, store_url, namespace, tmp_path
):
    open_sample(release, "frameworks", store_url, namespace, tmp_path)
    mq, book = make_mq(retention=RETENTION), Book(tmp_path)
    desks = support_desks(mq, tmp_path, framework)
    async with mq.running():
        for desk in desks:
            before = book.paid(desk.name)
            assert {"lookup order", "lookup precedent", "boss 2"} <= set(before)
            [wait] = await (handoff := desk.handoff("refund")).waits()
            assert wait.prompt == {"tool": "refund", "arguments": {"cents": 40}}
            assert await handoff.signal(wait.name, True)
            assert (await result(handoff))[0] == ANSWER
            assert book.paid(desk.name) == sorted([*before, "refund", "boss 3"])
    *said, _ = await _standing_events(desks[1].handoff("refund"))
    assert "".join(one.value for one in said).removeprefix("It is fair.") == ANSWER
