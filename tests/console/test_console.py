"""Who may use the console. `integration/test_browser.py` uses its pages."""

import re
import time
from dataclasses import dataclass
from html import unescape
from uuid import uuid4

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from handoff_mq import Reject
from handoff_mq.admin.alerts import RULES
from handoff_mq.console.views import advice_of
from handoff_mq.testing import Sandbox
from tests.support import inside
from tests.support.waiting import failure


@dataclass
class Decision:
    cents: int


def client(site, address="127.0.0.1", host="localhost"):
    transport = httpx.ASGITransport(site, client=(address, 1))
    return httpx.AsyncClient(transport=transport, base_url=f"http://{host}")


@pytest.mark.parametrize(
    ("who", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}, 200),
        ({}, {"Origin": "http://elsewhere.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({}, {"Sec-Fetch-Site": "same-site"}, 403),
        ({"host": "rebound.example"}, {}, 403),
        ({"address": "192.0.2.1"}, {}, 403),
    ],
)
async def test_only_its_own_pages_on_this_machine_can_act(mq, who, headers, status):
    await failure(handoff := await mq.channel("c").send(0, ttl=0))
    form = {"action": "discard", "id": handoff.id}
    answer = await client(mq.console(), **who).post("/repair", data=form, headers=headers)
    assert (answer.status_code, len(await mq.admin.dead_letters())) == (status, status != 200)


async def test_mounted_elsewhere_it_needs_its_token(mq):
    site = Starlette(routes=[Mount("/ops", mq.console(token="sesame", hosts=["ops.example"]))])
    visitor, program = (client(site, "192.0.2.1", "ops.example") for _ in range(2))
    assert (await visitor.get("/ops/")).status_code == 401
    assert (await visitor.post("/ops/sign-in", data={"token": "guéss"})).status_code == 401
    page = await visitor.post("/ops/sign-in", data={"token": "sesame"}, follow_redirects=True)
    assert page.status_code == 200 and 'href="/ops/dead-letters"' in page.text
    for token, status in (("sesame", 200), ("guess", 401)):
        answer = await program.get("/ops/", headers={"Authorization": f"Bearer {token}"})
        assert answer.status_code == status


async def test_bad_input_gets_an_explanation(mq):
    visitor = client(mq.console())
    for answer, status, cause in [
        (await visitor.get("/handoffs/order-7"), 400, "not a handoff id"),
        (await visitor.get("/handoffs/" + "a" * 32), 404, "no such handoff"),
        (await visitor.get("/search?key=%00"), 200, "No handoff has"),
        (await visitor.post("/repair", data={"action": "replay"}), 400, "Nothing was selected"),
    ]:
        assert (answer.status_code, cause in answer.text) == (status, True)


async def test_the_command_will_not_leave_loopback_without_a_token(app):
    done = await app.command("console", "--host", "192.0.2.1")
    assert done.returncode == 2 and "HANDOFF_MQ_CONSOLE_TOKEN" in done.stderr


async def test_an_operator_answers_a_wait_and_cancels(mq):
    channel, site = mq.channel("c"), client(mq.console())
    channel.consumer(lambda _, ctx: ctx.wait("approval", bool, timeout="1h", prompt="<Refund?>"))
    approved, cancelled = await channel.send(0), await channel.send(0)
    await mq.drain()
    assert "2 waiting for the signal &#39;approval&#39;" in (await site.get("/")).text
    page = (await site.get(f"/handoffs/{approved.id}")).text
    assert "&lt;Refund?&gt;" in page and "approval&#39; (bool), since" in page
    form = {"action": "signal", "id": approved.id, "name": "approval"}
    assert (await site.post("/repair", data=form | {"value": "yes"})).status_code == 400
    assert "is no bool" in (await site.post("/repair", data=form | {"value": '"yes"'})).text
    assert "1 done" in (await site.post("/repair", data=form | {"value": " true\r\n"})).text
    await site.post("/repair", data={"action": "cancel", "id": cancelled.id, "reason": "spam"})
    await mq.drain()
    assert await approved.result(timeout=0) is True
    assert (await failure(cancelled)).detail == "spam"
    assert "wait ended" in (await site.get(f"/handoffs/{approved.id}")).text


async def signed_in(site, token, **fields):
    visitor = client(site)
    return visitor, await visitor.post("/sign-in", data={"token": token, **fields})


async def test_a_sign_in_leads_to_the_link_and_only_to_our_own_pages(mq):
    site = mq.console(token="sesame")
    assert 'value="/handoffs?status=dead"' in (await client(site).get("/handoffs?status=dead")).text
    for wanted, led_to in [("/waits?channel=c",) * 2, ("//a.example", "/"), ("https://a.b", "/")]:
        assert (await signed_in(site, "sesame", next=wanted))[1].headers["location"] == led_to


async def test_a_cookie_ends_in_every_process_at_a_sign_out_and_in_time(mq, make_mq, monkeypatch):
    (leaving, _), (staying, _) = [await signed_in(mq.console(token="s"), "s") for _ in range(2)]
    elsewhere = make_mq().console(token="s")

    async def status(cookies):
        (copy := client(elsewhere)).cookies = cookies
        return (await copy.get("/")).status_code

    copied = httpx.Cookies(leaving.cookies)
    assert await status(copied) == 200
    await leaving.post("/sign-out")
    assert (await status(copied), await status(staying.cookies)) == (401, 200)
    kept, later = dict(staying.cookies), time.time() + 13 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert await status(kept) == 401


async def test_the_read_only_token_only_looks(mq):
    await failure(handoff := await mq.channel("c").send(0, ttl=0))
    reader, _ = await signed_in(site := mq.console(token="a", read_only_token="b"), "b")
    for path in (
        "/",
        "/handoffs",
        "/waits",
        "/workers",
        "/dead-letters",
        f"/handoffs/{handoff.id}",
    ):
        page = await reader.get(path)
        assert page.status_code == 200 and 'name="action" value' not in page.text
    form, bearer = {"action": "discard", "id": handoff.id}, {"Authorization": "Bearer b"}
    assert (await reader.post("/repair", data=form)).status_code == 403
    assert (await client(site).post("/repair", data=form, headers=bearer)).status_code == 403
    assert len(await mq.admin.dead_letters()) == 1


async def test_pages_name_keys_and_their_own_controls(mq):
    @(channel := mq.channel("c")).consumer
    def save(state, ctx):
        ctx.checkpoint("later")
        raise Reject

    handoff, site = await channel.send("first", key="order-7"), client(mq.console())
    await mq.drain()
    assert "There are none on other" in (await site.get("/dead-letters?channel=other")).text
    page = (await site.get(f"/handoffs/{handoff.id}?state")).text
    assert re.search(r"of checkpoint 1.*later.*as it was sent.*first", page, flags=re.S)
    await inside.damage(mq, handoff, saved=-1)
    form = {"action": "replay", "id": handoff.id}
    refused = (await site.post("/repair", data=form)).text
    assert "order-7" in refused and "Start from" in refused and "--" not in refused
    assert "1 done" in (await site.post("/repair", data=form | {"from_checkpoint": "start"})).text
    await mq.drain()
    await mq.admin.discard(handoff.id)
    heading = re.search(r"<h1>.*</h1>", (await site.get(f"/handoffs/{handoff.id}")).text)[0]
    assert "discarded" in heading and "rejected" not in heading
    assert not [r for r in RULES if re.search("--|handoff-mq", advice_of(r))]


async def test_a_rate_is_a_percentage_and_each_link_of_the_overview_opens(mq):
    await failure(await mq.channel("c").send(0, ttl=0))
    site = client(mq.console())
    page = (await site.get("/")).text
    assert re.search(r"stale_task_rejection_rate.* is 100%", page)
    for link in set(re.findall(r'href="(/[^"]*)"', page)):
        assert (await site.get(link.replace("&amp;", "&"))).status_code == 200


async def test_a_refused_answer_keeps_what_was_typed_and_a_taken_one_is_shown(mq):
    channel, site = mq.channel("c"), client(mq.console())
    channel.consumer(lambda _, ctx: ctx.wait("approval", Decision) and None)
    handoff = await channel.send(0)
    await mq.drain()
    assert 'placeholder="{&#34;cents&#34;: 0}"' in (await site.get("/waits")).text
    form = {"action": "signal", "id": handoff.id, "name": "approval", "redirect": "on"}
    for typed in ("{cents: 4000}", "[4000]"):
        page = await site.post("/repair", data=form | {"value": typed})
        assert page.status_code == 400 and f">{typed}</textarea>" in page.text
    assert (await site.post("/repair", data=form | {"value": '{"cents": 987654321}'})).is_redirect
    await mq.drain()
    assert "987654321" in (await site.get(f"/handoffs/{handoff.id}")).text


async def test_a_channel_is_paused_and_resumed_and_a_follower_links_to_its_head(mq):
    channel = mq.channel("c", order_by=lambda state: "one key")
    channel.consumer(lambda state: 1 / 0, max_attempts=1)
    head, follower = await channel.send(0, tenant="acme"), await channel.send(1)
    await mq.drain()
    site = client(mq.console())
    assert (
        f'/handoffs/{head.id}">Go to the head' in (await site.get(f"/handoffs/{follower.id}")).text
    )
    assert "It holds up 1 more" in (await site.get(f"/handoffs/{head.id}")).text
    for action, button in (("pause", "Resume c"), ("resume", "Pause c")):
        form = {"action": action, "channel": "c"}
        page = (await site.post("/pause", data=form, follow_redirects=True)).text
        assert f'aria-label="{button}"' in page
        assert ("has been paused" in page) == (action == "pause")
        assert "has 1 waiting behind an earlier handoff" in page


async def test_an_erase_shows_what_would_go_and_then_asks_once_more(mq):
    handoff, console = await mq.channel("c").send(0, subject="Ada"), client(mq.console())
    assert "See what would go" in (await console.get("/erase")).text
    page = await console.post("/erase", data={"subject": " Ada ", "action": "look"})
    assert "Would erase 1 handoff: 1 on c." in page.text and 'value="Ada"' in page.text
    assert (await handoff.status()).delivery == "pending"
    page = await console.post("/erase", data={"subject": "Ada", "action": "erase"})
    assert "Erased 1 handoff" in page.text and (await failure(handoff)).reason == "cancelled"


async def test_a_mismatch_points_to_the_box_that_accepts_its_changes(mq):
    @(channel := mq.channel("c")).consumer(backoff=0)
    def handle(state, ctx):
        first = ctx.step("the attempt", int, ctx.attempt)
        return first if ctx.attempt > 1 else 1 / 0

    handoff, site = await channel.send(0), client(mq.console())
    await mq.drain()
    page = (await site.get(f"/handoffs/{handoff.id}")).text
    assert 'name="accept_changes"' in page and "--accept-changes" not in page
    assert "tick &#34;Accept the changes&#34;" in page and "> Run the attempt again<" in page
    form = {"action": "replay", "id": handoff.id}
    for ticked, reason in (({}, "step_mismatch"), ({"accept_changes": "on"}, None)):
        assert "1 done" in (await site.post("/repair", data=form | ticked)).text
        await mq.drain()
        assert (await handoff.status()).reason == reason
    assert await handoff.result(timeout=0) == 1


@pytest.mark.parametrize("name", ["pay", "pay Ann's `bill`"])
async def test_the_console_advises_its_own_controls_for_a_mismatch_and_a_standing_error(mq, name):
    @(changed := mq.channel("changed")).consumer
    async def with_a_fresh_argument(state, ctx):
        await ctx.step(name, str, uuid4())

    @(failed := mq.channel("failed")).consumer
    async def with_a_clean_up(state, ctx):
        try:
            await ctx.step(name, int, "x")
        finally:
            await ctx.step("log", int)

    with Sandbox(mq, replay=True) as sandbox:
        handoffs = [await changed.send(0), await failed.send(0)]
        await sandbox.drain()
        site = client(mq.console())
        pages = [(await site.get(f"/handoffs/{handoff.id}")).text for handoff in handoffs]
    mismatch, error = [unescape(re.search("<pre>(.*?)</pre>", page, re.S)[1]) for page in pages]
    assert 'tick "Accept the changes"' in mismatch
    for advice in (mismatch, error):
        assert f'tick "Run {name} again"' in advice and "dlq replay" not in advice


async def test_a_refusal_names_the_flag_in_python_and_the_control_in_the_console(mq):
    await failure(handoff := await mq.channel("c").send(0, ttl=0))
    assert "--extend" in (await mq.admin.replay(handoff.id)).detail
    site, stamp = client(mq.console()), (await mq.admin.show(handoff.id))["stamp"]
    form = {"action": "replay", "id": handoff.id}
    for fields in (form, form | {"seen": f"{handoff.id}:{stamp}"}):
        page = unescape((await site.post("/repair", data=fields, follow_redirects=True)).text)
        assert 'a new deadline with "New deadline in"' in page and "--extend" not in page
