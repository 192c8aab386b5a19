"""Who may use the console. `integration/test_browser.py` uses its pages."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.waiting import failure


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
