"""The scenes of the agency and of the agent frameworks. `scenes.py` records them with its own."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import httpx

from handoff_mq import HandoffFailed, HandoffMQ
from tests.released import accidents, dumps
from tests.released.agency import (
    ENCRYPTION_KEY,
    RETIRED_KEY,
    STORIES,
    TALK,
    WORKER,
    Agency,
    Decision,
    cron_of,
)
from tests.released.agents import FRAMEWORKS, support_desks
from tests.released.shop import RETENTION, SIGNING_KEY, SOON
from tests.support.apps import App
from tests.support.waiting import failure, result, until, until_status

_HIDE = "from tests.released import accidents, anonymity\nanonymity.hide()\n"
_COMMON = {"namespace": dumps.NAMESPACE, "retention": RETENTION}
_TIMED = ("sleeping", "timing_out")
"""These begin last, since their time must not come before the dump."""


@asynccontextmanager
async def _agency(folder, serves=None, **settings):
    mq = HandoffMQ(**_COMMON, **settings)
    yield Agency(mq, folder, serves=serves, troubled=True)
    await mq.close()


async def agency(store, rabbit, folder, *, before=None, after=None):
    """`before` and `after` are the settings for its first and its second half."""
    async with _agency(folder, store=store, **before or {}) as here:
        await _leave_suspended(here)
        await _leave_in_lines(here)
        await _leave_ended(here)
    settings = {"store": store, **(after or {})}
    async with _agency(folder, **settings) as here:
        with App(folder, **_COMMON, **settings) as app:
            app.configure(lease="4s")
            app.write(_HIDE + WORKER)
            app.write(f"{_HIDE}accidents.die_after_a_tenants_turn()\n{WORKER}", "dying")
            await here.send("turns", "acme called", tenant="acme")
            await app.exit_code(app.start("worker", "dying:mq", AGENCY_SERVES="turns"))
            instant = await _leave_running(here, app)
        await _leave_unseen(here)
    assert datetime.now(UTC) < instant, "the scene took so long that what is due soon has come"
    return {"store": dumps.dump(store), "stories": [*STORIES], "instant": instant.isoformat()}


async def sealed_agency(store, rabbit, folder):
    """Signed and encrypted, with the key rotated half-way."""
    before = {"signing_keys": SIGNING_KEY, "encryption_keys": RETIRED_KEY}
    after = before | {"encryption_keys": f"{ENCRYPTION_KEY},{RETIRED_KEY}"}
    return await agency(store, rabbit, folder, before=before, after=after)


async def _until_suspended(handoff, *names):
    async def is_suspended():
        waits = sorted(wait.name for wait in await handoff.waits())
        return (await handoff.status()).execution == "suspended" and waits == sorted(names)

    await until(is_suspended)


async def _leave_suspended(here):
    names = [name for name, story in STORIES.items() if story.waits]
    names = [name for name in names if name not in (*_TIMED, "joining")]
    for name in names:
        await here.send(name, subject="bob" if name == "large" else None)
    await here.mq.drain()
    for channel, name, value in (
        ("set_aside", "approval", "not a decision"),
        ("set_aside", "approval", {"approved": "nor this"}),
        ("early", "approval", Decision(True, 5)),
        ("raced_waits", "no", None),
        ("raced_waits", "yes", None),
        ("emitting", "first", None),
    ):
        with patch("handoff_mq.handoff.require_fit"):  # as if it had come before its wait
            assert await here.handoff(channel).signal(name, value)
        await here.mq.drain()
    async with here.mq.running():
        for name in names:
            await _until_suspended(here.handoff(name), *STORIES[name].waits)
        await _until_suspended(await here.send("chores", "waiting, signalled"), "go")
        await _until_suspended(await here.send("errands", "chain"), "ask")
        await result(await here.send("limited", "lifelong/first"))
        await until_status(await here.send("limited", "lifelong/second"), execution="suspended")
    await here.mq.drain()


async def _leave_in_lines(here):
    for key in (*TALK, "blocked/rejected", "blocked/next", "left/waiting", "left/next"):
        await here.send("chat", key)
    for key in ("large/waiting", "large/next"):
        await here.send("chat", key)
    await here.send("drafts", "draft/waiting")
    await here.mq.admin.pause("paused")
    await here.send("paused")
    await here.mq.drain()
    await accidents.die_after_pinning(here.send("chat", "large/pinned"))


async def _leave_ended(here):
    admin = here.mq.admin
    await here.send("chores", "waiting, large, erased", subject="ada")
    await here.publish("erased")
    for key in ("failed", "unknown, failed", "unknown, failed, discarded"):
        for _ in range(2 if "unknown" in key else 1):
            with suppress(ConnectionError, HandoffFailed):
                await here.publish(key)
    await admin.discard(here.handoff("chores", "unknown, failed, discarded").id)
    await failure(expired := await here.send("chores", "expired, discarded", ttl=0))
    await admin.discard(expired.id)
    cancelled = await here.send("chores", "waiting, cancelled")
    damaged = await here.send("chores", "waiting, damaged")
    await here.mq.drain()
    assert await cancelled.cancel("no longer needed")
    assert await here.handoff("chores", "cancelled unsent").cancel(early=True)
    assert not (await admin.erase("ada")).unfinished
    await accidents.damage(here.mq, damaged)
    await here.mq.drain()
    await failure(damaged)
    await _sign_out(here.mq)


async def _sign_out(mq):
    transport = httpx.ASGITransport(mq.console(token="sesame"))
    headers = {"origin": "http://localhost"}
    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost", headers=headers
    ) as client:
        await client.post("/sign-in", data={"token": "sesame"})
        await client.post("/sign-out")


async def _leave_running(here, app):
    """Kills a worker in the middle of its work. Returns when its schedule is first due."""
    instant = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=int(SOON[:-1]))
    serves = " ".join(here.channels.keys() - {"turns"})
    worker = await app.worker(AGENCY_SERVES=serves, AGENCY_CRON=cron_of(instant))
    killed = [name for name, story in STORIES.items() if story.waits is None]
    for name in (*killed, *_TIMED, "joining"):
        await here.send(name)
    cancelling = await here.send("chores", "stalling, cancelling")
    await here.send("limited", "seats/stalling")
    await here.send("jobs", "acme stalling", tenant="acme")
    await here.send("jobs", "bolt stalling, cancelled", tenant="bolt")
    stalling = [*killed, "stalling part", "stalling, cancelling", "seats/stalling"]
    stalling += ["acme stalling", "bolt stalling, cancelled"]
    await until(lambda: all(here.book.stalls()[key] for key in stalling))
    for key in ("acme 2", "acme 3", "bolt 2"):
        await until_status(await here.send("jobs", key, tenant=key[:4]), execution="waiting")
    await result(await here.send("limited", "brief/first"))
    await until_status(await here.send("limited", "brief/second"), execution="suspended")
    await until_status(await here.send("chores", "postponed"), execution="waiting")
    for name in (*_TIMED, "joining"):
        await _until_suspended(here.handoff(name), *STORIES[name].waits)

    async def only_the_stalled_run():
        unfinished = await here.mq.admin.handoffs(status="unfinished", limit=1000)
        busy = [one for one in unfinished if one.status in ("running", "pending", "sent")]
        has_paid = here.book.paid("cut_off_send") == ["work"] * 2 and here.book.paid("done part")
        return has_paid and len(busy) == len(stalling)

    await until(only_the_stalled_run)
    worker.kill()
    worker.wait()
    assert await cancelling.cancel()  # while its lease lasts
    await asyncio.sleep(4)
    assert await here.handoff("jobs", "bolt stalling, cancelled").cancel()  # and after
    return instant


async def _leave_unseen(here):
    """News that no worker or relay has looked at."""
    assert await here.handoff("chores", "waiting, signalled").signal("go")
    assert await here.handoff("chores", "waiting, unsent").signal("go", early=True)
    assert await here.handoff("errands", "chain").cancel(chain=True)
    assert await here.handoff("chat", "left/waiting").cancel()
    await here.send("chat", "talk/joining")
    await here.send("drafts", "draft/newer")
    await here.send("jobs", "acme 4", tenant="acme")
    with accidents.lasting_obituaries():
        await failure(await here.send("fragile", "expired", ttl=0, subject="bob"))
    await here.mq.admin.status()  # which writes this process's counts


async def agency_services(store, rabbit, folder):
    """A sender that has a signal, a cancel and an ordered send for a receiver that has stopped."""
    other, transit = dumps.another_store(store), dumps.transit_beside(store, folder)
    shared = {"broker": rabbit.url, "transit": transit, "signing_keys": SIGNING_KEY}
    shared["encryption_keys"] = ENCRYPTION_KEY
    async with (
        _agency(folder, (), store=store, service="sender", **shared) as sender,
        _agency(folder, store=other, service="receiver", **shared) as receiver,
    ):
        async with receiver.mq.running(), sender.mq.running():
            await _until_suspended(approval := await sender.send("approval"), "approval")
            await _until_suspended(await sender.send("approval", "unanswered"), "approval")
            await _until_suspended(cancelled := await sender.send("chores", "waiting"), "go")
            await _until_suspended(await sender.send("chat", TALK[0]), "go")
            await sender.send("chat", TALK[1])
            await sender.mq.drain()
        signal = approval.signal("approval", STORIES["approval"].signals["approval"])
        assert await asyncio.gather(signal, cancelled.cancel()) == [True, True]
    stores = {"store": store, "receiver's store": other, "transit": transit}
    dumped = {name: dumps.dump(url) for name, url in stores.items()}
    return dumped | {"queues": await dumps.take_queues(rabbit)}


async def frameworks(store, rabbit, folder):
    """Each framework's run has made its tool calls up to the refund, which awaits approval."""
    mq = HandoffMQ(store, **_COMMON)
    for framework in FRAMEWORKS:
        for channel in support_desks(mq, folder, framework):
            handoff = await channel.send("Refund me.", key="refund")
            await mq.drain()
            await until_status(handoff, execution="suspended")
    await mq.close()
    return {"store": dumps.dump(store)}


SCENES = (agency, sealed_agency, agency_services, frameworks)
