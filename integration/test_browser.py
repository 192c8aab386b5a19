"""The console in a real browser, on each store."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from handoff_mq import Reject
from handoff_mq.processes.worker import Worker
from integration import servers
from integration.browser import page_in
from integration.conftest import require
from integration.servers.process import free_port
from tests.support import inside
from tests.support.waiting import failure, result, until, until_status

HOSTILE = '<img src=x onerror="alert(1)"><script>alert(2)</script>\u202e'


@pytest.mark.embedded
@pytest.mark.stores("postgres", exhaustive=("sqlite", "redis"))
async def test_an_operator_finds_and_repairs_handoffs(app, mq):
    chromium = require(lambda: servers.find("chromium"))
    plan, act = mq.channel("plan"), mq.channel("act")
    mail = mq.sink("mail")(lambda text: 1 / 0)
    plan.consumer(lambda state, ctx: ctx.send_on_complete(act, state, key=ctx.key + "!"))

    @act.consumer
    def refuse(state):
        raise Reject(state)

    for key in (HOSTILE, "b", "c", "d"):
        await plan.send(HOSTILE, key=key, headers={HOSTILE: HOSTILE})
    unknown = await mail.send("hi")
    await mq.drain()
    console = app.start("console", "--port", port := str(free_port()), "--token", "sesame")
    await until(lambda: "The console is at" in app.output(console))
    async with page_in(chromium) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        await page.goto(home := f"http://127.0.0.1:{port}/")
        await page.get_by_label("Token").fill("sesame")
        await page.get_by_role("button", name="Sign in").click()
        await expect(page.get_by_label("Alerts")).to_contain_text(
            "handoff_dead_letters on act is 4"
        )
        await expect(page.locator("svg")).to_have_count(3)

        await page.get_by_label("Key or id").fill(HOSTILE + "!")
        await page.keyboard.press("Enter")
        await page.get_by_role("link", name="bytes of state").click()
        await expect(page.locator(".chain li")).to_contain_text(["plan", "act"])
        await expect(page.locator("h1")).to_contain_text(r"<script>alert(2)</script>\u202e")
        await expect(page.locator("img, script")).to_have_count(0)
        await page.get_by_role("button", name="Replay").click()
        await expect(page.locator("h1")).to_have_text("Replay: 1 done")

        await page.get_by_role("link", name="Dead letters").click()
        await page.get_by_label(f"Select {act.handoff('b!').id}").check()
        await page.get_by_label("rejected on act").get_by_text("Discard selected…").click()
        await page.get_by_role("button", name="Discard selected for good").click()
        await page.get_by_role("link", name="Dead letters").click()
        await page.get_by_text("Replay all 2…").click()
        await page.get_by_role("button", name="Replay all 2 now").click()
        await page.get_by_role("link", name="Dead letters").click()
        await page.get_by_text("Mark all 1 delivered…").click()
        await page.get_by_role("button", name="Mark all 1 delivered now").click()
        await expect(page.locator("h1")).to_have_text("Delivered: 1 done")
    assert all(url.startswith(home) for url in requested)
    statuses = [(await act.handoff(f"{key}!").status()).execution for key in (HOSTILE, *"bcd")]
    assert statuses == ["waiting", "discarded", "waiting", "waiting"]
    assert (await unknown.status()).delivery == "delivered"


@pytest.mark.embedded
@pytest.mark.stores("sqlite", exhaustive=("postgres", "redis"))
async def test_a_reload_the_back_button_and_an_old_tab_send_nothing(app, mq):
    chromium, sent = require(lambda: servers.find("chromium")), []
    mail = mq.sink("mail")(lambda text: sent.append(text) or 1 / 0)
    handoff = await mail.send("hi", ttl="1h")
    await mq.drain()
    unknown = (await inside.records(mq, handoff)).delivery
    await inside.rewrite(mq, unknown, envelope=unknown.envelope._replace(deadline=1))
    console = app.start("console", "--port", port := str(free_port()))
    await until(lambda: "The console is at" in app.output(console))
    async with page_in(chromium) as page:
        old_tab, posts = await page.context.browser.new_page(), []
        page.on("request", lambda request: request.method == "POST" and posts.append(request))
        await old_tab.goto(f"http://127.0.0.1:{port}/dead-letters")
        await page.goto(f"http://127.0.0.1:{port}/handoffs/{handoff.id}")
        await page.get_by_role("button", name="Resend").click()
        await expect(page.locator("main")).to_contain_text("give it a new deadline")

        await page.go_back()
        await page.get_by_label("New deadline in").fill("1h")
        await page.keyboard.press("Enter")  # which must not mark it delivered
        await page.get_by_role("button", name="Resend").click()
        await expect(page.locator("h1")).to_have_text("Resend: 1 done")
        await mq.drain()
        for move in (page.reload, page.go_back, page.go_forward):
            await move()
        await expect(page.locator("h1")).to_have_text("Resend: 1 done")
        assert len(posts) == 2

        await old_tab.get_by_text("Resend all 1…").click()
        await old_tab.get_by_role("button", name="Resend all 1 now").click()
        await expect(old_tab.locator("main")).to_contain_text(
            "the handoff has changed since you saw it, so nothing was done"
        )
    await mq.drain()
    assert (sent, (await handoff.status()).delivery) == (["hi", "hi"], "unknown")


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.embedded
@pytest.mark.stores("sqlite", "postgres", "redis")
async def test_from_an_alert_to_a_cancel_and_an_approval_at_both_widths(app, mq, monkeypatch):
    chromium, report = require(lambda: servers.find("chromium")), Worker._longest_running
    monkeypatch.setattr(  # as if each had begun six minutes earlier
        Worker,
        "_longest_running",
        lambda w: [r._replace(since=r.since - 360_000) for r in report(w)],
    )
    research, refunds = mq.channel("research"), mq.channel("refunds")

    @research.consumer(concurrency=1)
    async def hang(is_stuck):
        if is_stuck:
            await asyncio.Future()

    refunds.consumer(lambda _, ctx: ctx.wait("approval", bool, prompt="Refund " + "40" * 90))
    await mq.admin.migrate()
    console = app.start("console", "--port", port := str(free_port()), "--token", "sesame")
    await until(lambda: "The console is at" in app.output(console))

    async def has_alert():
        return "handoff_slow_handlers" in str((await mq.admin.status()).alerts)

    async with mq.running(grace=0), page_in(chromium) as page:
        await page.clock.install()
        for width in (1280, 390):
            stuck = await research.send(True, key=f"stuck-{width}-" + "x" * 100)
            await until_status(stuck, execution="running")
            behind, refund = await research.send(False), await refunds.send(0)
            await until(has_alert), await until_status(refund, execution="suspended")
            await page.set_viewport_size({"width": width, "height": 800})
            await page.goto(f"http://127.0.0.1:{port}/workers")
            await page.get_by_label("Token").fill("sesame")
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text("0 of 1 slots free")
            assert await fits(page)

            await page.get_by_role("link", name="Overview").click()
            await page.get_by_label("Key or id").fill("half a k")
            drawn_at = await page.locator("h1").inner_text()
            await asyncio.sleep(1)  # the heading has the time, in seconds
            await page.clock.fast_forward(16_000)
            await expect(page.locator("h1")).not_to_have_text(drawn_at)
            await expect(page.get_by_label("Key or id")).to_have_value("half a k")
            assert await fits(page)
            await page.get_by_role("link", name="handoff_slow_handlers").click()
            await expect(page.locator("tr td.wide")).to_contain_text(["running since"])
            assert await fits(page)
            await page.get_by_role("link", name=f"stuck-{width}").click()
            await expect(page.get_by_label("Time line")).to_contain_text("running")
            assert await fits(page)
            await page.get_by_text("Cancel…").click()
            await page.get_by_role("button", name="Cancel for good").click()
            await expect(page.locator("main")).to_contain_text(f"research / stuck-{width}")
            assert await fits(page) and (await failure(stuck)).reason == "cancelled"
            await result(behind)

            await page.get_by_role("link", name="Waits").click()
            await expect(page.get_by_label("Wait approval")).to_contain_text("Refund 4040")
            assert await fits(page)
            await page.get_by_role("button", name="Yes").click()
            assert await result(refund) is True
            await page.get_by_role("button", name="Sign out").click()
            await expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.embedded
@pytest.mark.stores("sqlite", exhaustive=("postgres", "redis"))
async def test_old_tabs_double_clicks_and_reloads_act_on_what_was_shown(app, mq):
    chromium, amounts, paid = require(lambda: servers.find("chromium")), [40], []
    refunds, notes = mq.channel("refunds"), mq.channel("notes")
    notes.consumer(lambda _, ctx: ctx.wait("note", str | None))

    @refunds.consumer
    async def refund(_, ctx):
        if await ctx.wait("approval", bool, prompt=f"Refund {(cents := amounts[-1])}?"):
            paid.append(cents)

    handoff, note = await refunds.send(0), await notes.send(0, subject="<Ada>")
    mail = await mq.sink("mail")(lambda text: 1 / 0).send("hi")
    await mq.drain()
    console = app.start("console", "--port", port := str(free_port()))
    await until(lambda: "The console is at" in app.output(console))
    async with page_in(chromium) as page:
        home, old_tab = f"http://127.0.0.1:{port}", await page.context.browser.new_page()
        for tab in (page, old_tab):
            await tab.goto(f"{home}/waits")
        await page.get_by_role("button", name="Signal").click()  # with its box empty
        amounts.append(5555)
        await page.get_by_role("button", name="Yes").click()
        await expect(page.locator("h1")).to_have_text("Signal: 1 done")
        await mq.drain()
        await page.goto(f"{home}/handoffs/{handoff.id}")
        await page.get_by_label("Run approval again").check()
        await page.get_by_role("button", name="Replay").click()
        await expect(page.locator("h1")).to_have_text("Replay: 1 done")
        await mq.drain()
        await old_tab.get_by_role("button", name="Yes").click()
        await expect(old_tab.locator("main")).to_contain_text("the wait that you answered is over")
        await mq.drain()
        assert (paid, len(await note.waits())) == ([], 1)

        await page.goto(f"{home}/handoffs/{mail.id}")
        await page.get_by_role("button", name="Resend").dblclick()
        await expect(page.locator("h1")).to_have_text(re.compile("1 (done|already resent)"))

        await page.get_by_role("link", name="Erase").click()
        await page.get_by_label("Subject").fill("<Ada>")
        await page.keyboard.press("Enter")
        await expect(page.locator("h2")).to_have_text("Subject <Ada>")
        await expect(page.locator("main").get_by_role("textbox")).to_have_count(0)
        await page.get_by_text("Erase…").click()
        await page.get_by_role("button", name="Erase for good").click()
        await expect(page.locator("main")).to_contain_text("Erased 1 handoff")
        later = await notes.send(1, subject="<Ada>")
        await page.reload()
    assert (await later.status()).delivery == "pending"
