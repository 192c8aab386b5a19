"""A form acts only on what its page showed, and a result says what the store really did."""

import asyncio
import html
import re
from html.parser import HTMLParser

import httpx
import pytest
from pydantic import BaseModel, field_validator

from handoff_mq import ConfigError, NotDelivered, Reject
from handoff_mq.console import pages
from handoff_mq.outbox.access import Direct
from tests.support import inside
from tests.support.waiting import failure, result, until


class Page(HTMLParser):
    """A page as it was when it was opened. Each form posts what a browser would."""

    def __init__(self, mq, answer):
        super().__init__()
        self.mq, self.answer, self.forms, self.boxes = mq, answer, [], []
        self.feed(answer.text)
        main = answer.text.partition("<main>")[2]
        self.text = " ".join(html.unescape(re.sub("<[^>]*>", " ", main)).split())

    def handle_starttag(self, tag, attributes):
        named = dict(attributes)
        if tag == "form":
            self.forms.append((named.get("action"), {}))
        elif named.get("type") == "hidden":
            self.forms[-1][1][named["name"]] = named["value"].replace("\n", "\r\n")
        elif tag == "input":
            self.boxes.append((named["name"], named.get("value")))

    async def submit(self, form=1, **fields):
        """The first form is the search box."""
        path, hidden = self.forms[form]
        return Page(self.mq, await visitor(self.mq).post(path, data=hidden | fields))

    async def reload(self):
        assert self.answer.request.method == "GET"
        return await visit(self.mq, self.answer.url)


def visitor(mq):
    transport = httpx.ASGITransport(mq.console(), client=("127.0.0.1", 1))
    return httpx.AsyncClient(
        transport=transport, base_url="http://localhost", follow_redirects=True
    )


async def visit(mq, path):
    return Page(mq, await visitor(mq).get(path))


async def waiting_for(mq, hint, name="approval"):
    channel = mq.channel("c")
    channel.consumer(lambda _, ctx: repr(ctx.wait(name, hint)))
    handoff = await channel.send(0)
    await mq.drain()
    return handoff


async def refund(mq):
    """It waits for an approval of 40, and its payment is rejected while the bank is shut."""
    channel, world, paid = mq.channel("refunds"), {"cents": 40, "is_shut": False}, []

    @channel.consumer
    async def handle(_, ctx):
        cents = world["cents"]
        if await ctx.wait("approval", bool, prompt=f"Refund {cents}?"):
            if world["is_shut"]:
                raise Reject
            await ctx.step("pay", paid.append, cents, repeat=False)

    handoff = await channel.send(0)
    await mq.drain()
    return handoff, world, paid


@pytest.mark.parametrize("has_asked_again", [False, True])
async def test_yes_in_an_old_tab_does_not_answer_a_newer_wait(mq, has_asked_again):
    handoff, world, paid = await refund(mq)
    old_tab = await visit(mq, "/waits")
    world["cents"] = 5555
    await handoff.signal("approval", True)
    await mq.drain()
    await mq.admin.replay(handoff.id, rerun_steps=["approval"])
    assert await handoff.waits() == []
    if has_asked_again:
        await mq.drain()
    assert "Refund 40?" in old_tab.text
    assert "changed since you saw it" in (await old_tab.submit(value="true")).text
    await mq.drain()
    new_tab = await visit(mq, "/waits")
    assert ("Refund 5555?" in new_tab.text, paid) == (True, [])
    assert "1 done" in (await new_tab.submit(value="true")).text
    await mq.drain()
    assert paid == [5555]


async def test_an_answer_that_is_overtaken_on_its_way_to_the_store_is_set_aside(mq, monkeypatch):

    channel, amounts, paid = mq.channel("c"), [40], []

    @channel.consumer
    async def handle(_, ctx):
        if await ctx.wait("approval", bool, prompt=(cents := amounts[-1])):
            paid.append(cents)

    handoff, amend = await channel.send(0), Direct.amend
    await mq.drain()
    [wait] = (await mq.admin.show(handoff.id))["waits"]
    asleep = (await inside.records(mq, handoff)).consumer
    await inside.rewrite(mq, asleep, status=type(asleep.status).WAITING, due_at=0)

    async def amend_late(access, change):
        monkeypatch.setattr(Direct, "amend", amend)
        amounts.append(5555)
        await mq.drain()
        await mq.admin.replay(handoff.id, rerun_steps=["approval"])
        await mq.drain()
        return await amend(access, change)

    monkeypatch.setattr(Direct, "amend", amend_late)
    repair = await mq.admin.signal(handoff.id, "approval", "true", seen=wait["stamp"])
    await mq.drain()
    assert (paid, [one.prompt for one in await handoff.waits()]) == ([], [5555]), repair


async def test_run_approval_again_asks_again_whatever_it_died_of(mq):
    handoff, world, paid = await refund(mq)
    world["is_shut"] = True
    await handoff.signal("approval", True)
    await mq.drain()
    assert (await failure(handoff)).reason == "rejected"
    world.update(cents=5555, is_shut=False)
    page = await visit(mq, f"/handoffs/{handoff.id}")
    assert "no step 'aproval'" in (await page.submit(action="replay", rerun_step="aproval")).text
    assert "1 done" in (await page.submit(action="replay", rerun_step="approval")).text
    await mq.drain()
    assert ([wait.prompt for wait in await handoff.waits()], paid) == (["Refund 5555?"], [])


async def test_a_step_that_would_not_run_again_is_neither_offered_nor_taken(mq):
    @(channel := mq.channel("c")).consumer
    async def handle(_, ctx):
        await ctx.step("charge", int)
        raise Reject

    handoff = await channel.send(0)
    await mq.drain()
    assert "Run charge again" not in (await visit(mq, f"/handoffs/{handoff.id}")).text
    repair = await mq.admin.replay(handoff.id, rerun_steps=["charge"])
    assert repair.outcome == "refused" and "'charge' has succeeded" in repair.detail


async def test_a_wait_with_an_unprintable_name_is_answered_under_that_name(mq):
    handoff = await waiting_for(mq, bool, "go\u00a0<on>\nnow")
    await (await visit(mq, "/waits")).submit(value="true")
    await mq.drain()
    assert await result(handoff) == "True"


@pytest.mark.parametrize("typed", ["", " \r\n"])
async def test_an_empty_box_is_no_answer(mq, typed):
    handoff = await waiting_for(mq, int | None)
    page = await (await visit(mq, "/waits")).submit(value=typed)
    assert "Not signalled" in page.text and "empty" in page.text
    with pytest.raises(ConfigError, match="empty"):
        await mq.admin.signal(handoff.id, "approval", typed)
    await page.submit(value="null")
    await mq.drain()
    assert await result(handoff) == "None"


@pytest.mark.parametrize("is_taken", [False, True])
async def test_the_losing_no_is_told_that_yes_stands_and_a_second_yes_that_it_does(mq, is_taken):
    await waiting_for(mq, bool)
    tab = await visit(mq, "/waits")
    await tab.submit(value="true")
    if is_taken:
        await mq.drain()
    lost = await tab.submit(value="false")
    assert "your answer was not taken" in lost.text and "the answer yes (true)" in lost.text
    assert "Signal: 1 already answered so" in (await tab.submit(value="true")).text


class Amount(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def within_the_limit(cls, cents):
        assert cents <= 100, "over the limit"
        return cents


async def test_an_answer_is_not_done_until_a_worker_has_taken_it(mq):
    await waiting_for(mq, Amount)
    refused = await (await visit(mq, "/waits")).submit(value='{"cents": 500}')
    assert "Signal: 1 not checked yet" in refused.text
    await mq.drain()
    assert re.search("1 refused.*over the limit", (await refused.reload()).text)
    taken = await (await visit(mq, "/waits")).submit(value='{"cents": 5}')
    await mq.drain()
    assert "1 done" in (await taken.reload()).text and "1 refused" in (await refused.reload()).text


async def has_worker(mq):
    return (await mq.admin.status()).channels[0].workers


async def test_with_a_worker_running_its_refusal_is_the_result(mq, monkeypatch):
    monkeypatch.setattr("handoff_mq.admin.steering._CHECK_SECONDS", 60)
    handoff = await waiting_for(mq, Amount)
    async with mq.running():
        await until(lambda: has_worker(mq))
        repair = await mq.admin.signal(handoff.id, "approval", '{"cents": 500}')
        assert repair.outcome == "refused" and "over the limit" in repair.detail
        repair = await mq.admin.signal(handoff.id, "approval", '{"cents": 5}')
        assert (repair.outcome, repair.detail) == ("done", "")


@pytest.mark.parametrize(
    ("action", "said"),
    [("resend", "resent"), ("delivered", "marked delivered"), ("discard", "discarded")],
)
async def test_a_double_click_says_that_it_was_done(mq, action, said):
    handoff = await mq.sink("mail")(lambda text: 1 / 0).send("hi")
    await mq.drain()
    tab = await visit(mq, f"/handoffs/{handoff.id}")
    await tab.submit(action=action)
    for _ in range(2):
        assert f": 1 already {said}" in (await tab.submit(action=action)).text
        await mq.drain()


@pytest.mark.parametrize(
    ("unfinished", "outcome", "said"),
    [(0, "skipped", "no descendant was unfinished"), (2, "done", "2 of its descendants")],
)
async def test_a_cancel_counts_only_the_descendants_that_it_stopped(mq, unfinished, outcome, said):
    parent, served, idle = map(mq.channel, ("parent", "served", "idle"))
    served.consumer(lambda _: None)

    @parent.consumer
    def fan_out(_, ctx):
        for number, channel in enumerate([served, *[idle] * unfinished]):
            ctx.send_on_complete(channel, number, key=str(number))

    handoff = await parent.send(0)
    await mq.drain()
    repair = await mq.admin.cancel(handoff.id, chain=True)
    assert repair.outcome == outcome and said in repair.detail
    assert (await mq.admin.cancel(handoff.id, chain=True)).outcome == "skipped"


async def test_cancel_in_an_old_tab_spares_a_later_handoff_of_the_same_key(mq):
    channel = mq.channel("c")
    first = await channel.send("first", key="k")
    tab = await visit(mq, f"/handoffs/{first.id}")
    await first.cancel()
    await until(lambda: mq.admin.prune(older_than="1ms"))
    second = await channel.send("second", key="k")
    assert "changed since you saw it" in (await tab.submit(action="cancel")).text
    tab = await visit(mq, f"/handoffs/{second.id}")
    await mq.drain()
    assert "Cancel: 1 done" in (await tab.submit(action="cancel")).text
    assert "Cancel: 1 already cancelled" in (await tab.submit(action="cancel")).text


async def preview(mq, subject):
    return await (await visit(mq, "/erase")).submit(subject=subject, action="look")


async def is_erased(handoff):
    return (await handoff.status()).reason == "cancelled"


async def test_an_erase_removes_exactly_the_one_person_that_its_page_names(mq):
    channel = mq.channel("c")
    meant, spelled_alike = [await channel.send(0, subject=s) for s in ("<a>\u200b", r"<a>\u200b")]
    page = await preview(mq, "<a>\u200b")
    assert r"Subject <a>\u200b" in page.text and "subject" not in dict(page.boxes)
    await page.submit(action="erase")
    assert (await is_erased(meant), await is_erased(spelled_alike)) == (True, False)


async def test_a_reload_and_an_old_tab_erase_nothing_that_came_later(mq):
    await (channel := mq.channel("c")).send(0, subject="Ada")
    tab = await preview(mq, "Ada")
    done = await tab.submit(action="erase")
    assert "Erased 1 handoff" in done.text and "Ada" not in str(done.answer.url)
    assert "erased or pruned already" in (await tab.submit(action="erase")).text
    later = await channel.send(1, subject="Ada")
    assert (await done.reload()).text == done.text
    anew = await tab.submit(action="erase")
    assert "erased nothing" in anew.text and not await is_erased(later)
    await anew.submit(action="erase")
    assert await is_erased(later)


async def test_what_a_subjects_work_sends_on_does_not_outdate_its_erase(mq):
    first, second = mq.channel("first"), mq.channel("second")
    first.consumer(lambda state, ctx: ctx.send_on_complete(second, state))
    await first.send(0, subject="Ada")
    tab = await preview(mq, "Ada")
    await mq.drain()
    assert "Erased 2 handoffs" in (await tab.submit(action="erase")).text


@pytest.mark.parametrize("error", [ConnectionResetError, Reject])
async def test_one_sinks_letters_do_not_hide_anothers(mq, monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr(pages, "_MOST_LETTERS", 4)
    await asyncio.gather(*map(mq.sink("mail")(fail).send, range(6)))
    await mq.drain()
    await mq.sink("sms")(fail).send(0, key="the-one-text")
    await mq.drain()
    assert "the-one-text" in (await visit(mq, "/dead-letters?channel=sms")).text
    everything = (await visit(mq, "/dead-letters")).text
    assert "the-one-text" in everything
    assert re.search(r"mail has more \w+ \w+ than the oldest 3,", everything)


async def failing(mq):
    alerts = (await mq.admin.status()).alerts
    return [one.channel for one in alerts if one.name == "handoff_attempt_failure_rate"]


async def test_a_handler_sink_or_publisher_that_keeps_failing_is_an_alert(mq):
    def refuse(_):
        raise NotDelivered

    (channel := mq.channel("handler")).consumer(backoff="30s")(lambda _: 1 / 0)
    sink = mq.sink("sink", backoff="30s")(refuse)
    publish = mq.channel("publisher").publisher(key=str)(lambda number: 1 / 0)
    for number in range(3):
        await channel.send(number), await sink.send(number)
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(publish, number)
    await mq.drain()
    assert await failing(mq) == ["handler", "publisher", "sink"]
    page = await visit(mq, "/")
    assert "No alerts" not in page.text
    assert re.search(r'"Publishers">\s*<a [^>]*publisher[^>]*>.*3 waiting', page.answer.text)


async def test_a_failure_that_its_retry_mends_is_no_alert(mq):
    (channel := mq.channel("c")).consumer(backoff=0)(lambda _, ctx: 1 / (ctx.attempt - 1))
    for number in range(4):
        await channel.send(number)
        await mq.drain()
        assert await failing(mq) == []
