"""A repair applies only to what the operator saw, and is refused if the work would only expire."""

import asyncio
from html.parser import HTMLParser

import httpx
import pytest

from handoff_mq import ConfigError, Reject
from handoff_mq.admin.letters import Filters
from handoff_mq.cli.repairing import Selection
from handoff_mq.remote.rules.receipt import Receipt
from tests.support import inside
from tests.support.time_machine import TimeMachine
from tests.support.waiting import failure, result, until

CHANGED = "the handoff has changed since you saw it, so nothing was done"
HOUR = 3_600_000


def mailer(mq, **options):
    """A sink that sends each email and then loses the provider's answer."""
    sent = []

    @mq.sink("mail", **options)
    async def mail(text):
        sent.append(text)
        raise ConnectionResetError

    return mail, sent


def charger(mq):
    """A channel whose `repeat=False` step charges and then loses the provider's answer."""
    channel, charged = mq.channel("pay"), []

    async def charge(order):
        charged.append(order)
        raise ConnectionResetError

    @channel.consumer(backoff=0)
    async def pay(order, ctx):
        await ctx.step("charge", charge, order, repeat=False)

    return channel, charged


def visitor(mq):
    transport = httpx.ASGITransport(mq.console(), client=("127.0.0.1", 1))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


class Tab(HTMLParser):
    """A page with one form, as it was when it was opened."""

    @classmethod
    async def open(cls, mq, path):
        tab = cls()
        tab.mq, tab.hidden = mq, {}
        tab.feed((await visitor(mq).get(path)).text)
        return tab

    def handle_starttag(self, tag, attributes):
        if (named := dict(attributes)).get("type") == "hidden":
            self.hidden[named["name"]] = named["value"]

    async def press(self, action, **fields):
        """The result page. Another console serves it, as behind a load balancer."""
        form = self.hidden | fields | {"action": action}
        answer = await visitor(self.mq).post("/repair", data=form)
        assert answer.status_code == 303 and len(answer.headers["location"]) < 3100
        return (await visitor(self.mq).get(answer.headers["location"])).text


@pytest.mark.parametrize("action", ["resend", "delivered", "discard"])
async def test_an_old_tab_cannot_settle_a_delivery_that_is_unknown_again(mq, action):
    mail, sent = mailer(mq)
    handoff = await mail.send("hi")
    await mq.drain()
    tab = await Tab.open(mq, f"/handoffs/{handoff.id}")
    assert "Resend: 1 done" in await tab.press("resend")
    assert CHANGED in await tab.press(action)
    await mq.drain()
    assert CHANGED in await tab.press(action)
    await mq.drain()
    assert (sent, (await handoff.status()).delivery) == (["hi", "hi"], "unknown")
    assert "1 done" in await (await Tab.open(mq, f"/handoffs/{handoff.id}")).press(action)


@pytest.mark.parametrize("action", ["replay", "discard"])
async def test_an_old_tab_cannot_repair_a_step_that_is_unknown_again(mq, action):
    channel, charged = charger(mq)
    handoff = await channel.send(7)
    await mq.drain()
    tab = await Tab.open(mq, f"/handoffs/{handoff.id}")
    assert "Replay: 1 done" in await tab.press("replay", rerun_step="charge")
    await mq.drain()
    assert CHANGED in await tab.press(action, rerun_step="charge")
    await mq.drain()
    status = await handoff.status()
    assert (charged, status.execution, status.reason) == ([7, 7], "dead", "step_unknown")


async def test_a_group_action_spares_those_that_came_back_or_came_later(mq):
    mail, sent = mailer(mq)
    again, _ = await mail.send("again"), await mail.send("as seen")
    await mq.drain()
    tab = await Tab.open(mq, "/dead-letters")
    await mq.admin.resolve(again.id, delivered=False)
    await mail.send("later")
    await mq.drain()
    sent.clear()
    assert CHANGED in await tab.press("resend", id=again.id)
    page = await tab.press("resend:all")
    await mq.drain()
    assert "1 done" in page and "1 skipped" in page and sent == ["as seen"]


async def test_a_large_group_is_counted_in_full_and_its_refusals_are_listed_first(mq):
    channel = mq.channel("c")

    @channel.consumer
    async def refuse(state):
        raise Reject

    handoffs = await asyncio.gather(*map(channel.send, range(90)))
    await mq.drain()
    await inside.damage(mq, handoffs[-1])
    page = await (await Tab.open(mq, "/dead-letters")).press("replay:all")
    assert "89 done" in page and "1 refused" in page and "send the same key" in page
    assert f"And {90 - page.count('/handoffs/')} more" in page


async def test_a_script_needs_no_stamp_but_half_a_stamp_does_nothing(mq):
    mail, _ = mailer(mq)
    first, second = await mail.send(1), await mail.send(2)
    await mq.drain()
    form = {"action": "resend", "id": [first.id, second.id]}
    good = f"{first.id}:{(await mq.admin.show(first.id))['stamp']}"
    for seen, cause in (("", "no stamp for"), (good, second.id), (f"{good} {second.id}:", "hex")):
        answer = await visitor(mq).post("/repair", data=form | {"seen": seen})
        assert (answer.status_code, cause in answer.text) == (400, True)
    answer = await visitor(mq).post("/repair", data=form)
    assert (answer.status_code, "Resend: 2 done" in answer.text) == (200, True)
    for query in ("", "action=replay", "action=replay&done=x", "action=replay&done=1&done_id=x"):
        assert (await visitor(mq).get(f"/repaired?{query}")).status_code == 400


async def test_an_operator_who_loses_the_race_between_read_and_write_does_nothing(
    make_mq, monkeypatch
):
    mq, slow = make_mq(), make_mq()
    mail, sent = mailer(mq)
    await mail.send("hi")
    await mq.drain()
    [letter] = await slow.admin.unknown_deliveries()
    write = inside.repository(slow).write

    async def write_after_the_other_operator(change):
        assert (await mq.admin.resolve(letter.id, delivered=False, seen=letter)).outcome == "done"
        await mq.drain()
        return await write(change)

    with monkeypatch.context() as patch:
        patch.setattr(inside.repository(slow), "write", write_after_the_other_operator)
        repair = await slow.admin.resolve(letter.id, delivered=False, seen=letter)
    await mq.drain()
    assert (repair.outcome, CHANGED in repair.detail, len(sent)) == ("skipped", True, 2)


async def test_a_reconcile_function_that_cannot_tell_does_not_outdate_what_was_seen(mq):
    (mail, _), asked = mailer(mq, backoff=0), []
    mail.reconcile(lambda text: asked.append(text))
    await mail.send("hi")
    async with mq.running():
        [letter] = await until(mq.admin.unknown_deliveries)
        before = len(asked)
        await until(lambda: len(asked) > before + 1)
        assert (await mq.admin.resolve(letter.id, delivered=True, seen=letter)).outcome == "done"


async def test_an_unknown_delivery_that_is_checked_during_a_listing_shows_once(mq, monkeypatch):
    mail, _ = mailer(mq)
    handoff = await mail.send("hi")
    await mq.drain()
    store, delivery = inside.repository(mq).store, (await inside.records(mq, handoff)).delivery
    scan = store.scan

    async def scan_and_check(*arguments, **options):
        rows = await scan(*arguments, **options)
        await inside.rewrite(mq, delivery, due_at=delivery.due_at + 1000)
        return rows

    monkeypatch.setattr(store, "scan", scan_and_check)
    assert [letter.id for letter in await mq.admin.unknown_deliveries()] == [handoff.id]


async def test_seen_takes_this_handoffs_letter_or_stamp_and_nothing_else(mq):
    channel, _ = charger(mq)
    await channel.send(1)
    await channel.send(2)
    await mq.drain()
    first, second = await mq.admin.dead_letters()
    for wrong in (second, "", "yes", 7):
        with pytest.raises(ConfigError, match="seen"):
            await mq.admin.discard(first.id, seen=wrong)
    stamp = (await mq.admin.show(first.id))["stamp"]
    for seen in (first, stamp):
        assert (await mq.admin.discard(first.id, seen=seen, dry_run=True)).outcome == "possible"


@pytest.mark.parametrize("chosen_by", ["ids", "all", "ids and filter"])
async def test_the_command_skips_a_letter_that_died_again_while_it_walked_its_list(mq, chosen_by):
    channel, charged = charger(mq)
    ids = [(await channel.send(order)).id for order in range(20)]
    await mq.drain()
    filters = Filters(channel="pay" if "filter" in chosen_by else None)
    selection = Selection(None if chosen_by == "all" else ids, chosen_by == "all", filters, None)

    async def another_operator():
        for handoff_id in ids:
            await mq.admin.replay(handoff_id, rerun_steps="charge")
        await mq.drain()

    interference = []

    async def act(handoff_id, stamp):
        if not interference:
            interference.append(asyncio.create_task(another_operator()))
        await interference[0]
        return await mq.admin.replay(handoff_id, rerun_steps="charge", seen=stamp)

    repairs = await selection.apply(mq, act)
    await mq.drain()
    assert ([repair.outcome for repair in repairs], len(charged)) == (["skipped"] * 20, 40)


async def test_the_commands_take_a_stamp_and_a_new_deadline(app, mq):
    (mail, sent), (channel, _) = mailer(mq), charger(mq)
    email, payment = await mail.send("hi", ttl="1h"), await channel.send(7)
    await mq.drain()
    unknown = (await inside.records(mq, email)).delivery
    await inside.rewrite(mq, unknown, envelope=unknown.envelope._replace(deadline=1))
    late = await app.command("resolve", email.id, "--resend")
    assert late.returncode == 1 and "--extend DURATION" in late.stdout
    [listed] = await app.json("unknown")
    resend = ("resolve", email.id, "--resend", "--extend", "1h", "--seen", listed["stamp"])
    for outcome in ("done", "skipped"):
        assert [repair["outcome"] for repair in await app.json(*resend)] == [outcome]
        await mq.drain()
    assert sent == ["hi", "hi"]

    stamp = (await mq.admin.show(payment.id))["stamp"]
    assert stamp in (await app.command("dlq", "show", payment.id)).stdout
    await mq.admin.replay(payment.id, rerun_steps="charge")
    await mq.drain()
    for verb in ("replay", "discard"):
        assert CHANGED in (await app.command("dlq", verb, payment.id, "--seen", stamp)).stdout
    for usage in (
        ("dlq", "replay", "--all", "--seen", stamp),
        ("resolve", email.id, "--delivered", "--extend", "1h"),
    ):
        assert (await app.command(*usage)).returncode == 2


async def test_a_resend_past_the_deadline_needs_a_new_one(make_mq):
    mq = make_mq(signing_keys=["k" * 32])
    clock, (mail, sent) = TimeMachine(mq), mailer(mq, ttl="1h")
    handoff = await mail.send("hi")
    await mq.drain()
    keyless = make_mq().admin
    assert (
        "signing_keys" in (await keyless.resolve(handoff.id, delivered=False, extend="2h")).detail
    )
    assert (await keyless.resolve(handoff.id, delivered=False)).outcome == "done"
    await mq.drain()
    await clock.advance(2 * HOUR, [handoff.id])

    tab = await Tab.open(mq, f"/handoffs/{handoff.id}")
    page = await tab.press("resend", extend="")
    assert "1 refused" in page and "the deadline passed" in page and "New deadline in" in page
    with pytest.raises(ConfigError, match="delivered=True"):
        await mq.admin.resolve(handoff.id, delivered=True, extend="1h")
    assert "1 done" in await tab.press("resend", extend="10m")
    await mq.drain()
    assert len(sent) == 3
    await clock.advance(HOUR, [handoff.id])
    tab = await Tab.open(mq, "/dead-letters")
    assert "1 done" in await tab.press("delivered:all", extend="10m")


@pytest.mark.parametrize("asks", ["the channel", "the handler"])
async def test_a_new_deadline_must_clear_the_margin_that_the_work_died_of(make_mq, asks):
    mq, operator = make_mq(), make_mq()
    channel = mq.channel("c", margin="1h" if asks == "the channel" else 0)
    channel.consumer(lambda state, ctx: ctx.require_fresh("1h" if asks == "the handler" else 0))
    handoff = await channel.send(0, ttl="10m")
    await mq.drain()
    for extend in ("1m", "30m", "1h"):
        repair = await operator.admin.replay(handoff.id, extend=extend)
        assert (repair.outcome, "margin of 1h" in repair.detail) == ("refused", True)
    await operator.admin.replay(handoff.id, extend="2h")
    await mq.drain()
    assert await result(handoff) is None


async def test_a_letter_that_has_come_within_the_margin_since_it_died_is_refused(mq):
    clock, channel = TimeMachine(mq), mq.channel("c", margin="1h")
    channel.consumer(max_attempts=1)(lambda state: 1 / 0)
    handoff = await channel.send(0, ttl="90m")
    await mq.drain()
    await clock.advance(HOUR, [handoff.id])
    assert "margin of 1h" in (await mq.admin.replay(handoff.id)).detail


@pytest.mark.parametrize(
    ("repeat", "options", "outcome"),
    [
        (True, {}, "refused"),
        (True, {"from_checkpoint": "start"}, "done"),
        (False, {"from_checkpoint": "start"}, "refused"),
    ],
)
async def test_a_replay_counts_on_a_refresh_only_if_it_keeps_no_step(mq, repeat, options, outcome):
    clock, channel = TimeMachine(mq), mq.channel("c", ttl="1h", refreshable=True)
    channel.refresh(lambda state: "fresh")

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("paid", str, repeat=repeat)
        raise Reject(state)

    handoff = await channel.send("old")
    await mq.drain()
    await clock.advance(2 * HOUR, [handoff.id])
    assert (await mq.admin.replay(handoff.id, **options)).outcome == outcome
    await mq.drain()
    assert (await failure(handoff)).detail.endswith("fresh" if outcome == "done" else "old")


async def test_a_replay_does_not_count_on_a_refresh_function_that_is_missing(mq):
    channel = mq.channel("c", ttl="1h", refreshable=True)
    channel.consumer(lambda state: state)
    handoff = await channel.send(0, ttl=0)
    await mq.drain()
    assert "--extend" in (await mq.admin.replay(handoff.id)).detail


async def test_a_mirror_learns_from_its_receipt_that_the_receiver_cannot_refresh(make_mq):
    mq = make_mq()
    channel = mq.channel("c", ttl="1h", refreshable=True)
    channel.refresh(lambda state: state)

    @channel.consumer
    async def handle(state, ctx):
        await ctx.step("paid", str)
        ctx.require_fresh("2h")

    handoff = await channel.send(0)
    await mq.drain()
    dead = (await inside.records(mq, handoff)).consumer
    told = Receipt.from_wire(Receipt.of(dead).to_map())
    await inside.rewrite(mq, dead, remote=True, entries=0, has_remote_progress=told.has_progress)
    assert "--extend" in (await make_mq().admin.replay(handoff.id)).detail


async def test_every_view_of_a_dead_letter_names_the_errors_in_a_group(app, mq, caplog):
    channel = mq.channel("c")

    async def fail(error):
        raise error

    @channel.consumer(max_attempts=1)
    async def handle(state):
        async with asyncio.TaskGroup() as tools:
            for error in (TimeoutError("slow " * 99), KeyError("secret"), KeyError("secret")):
                tools.create_task(fail(error))

    handoff = await channel.send(0)
    await mq.drain()
    for view in (
        (await failure(handoff)).detail,
        " ".join((await app.command("dlq", "list")).stdout.split()),
        (await visitor(mq).get("/dead-letters")).text,
        caplog.text,
    ):
        assert "ExceptionGroup: TimeoutError" in view and "2 x KeyError" in view
    assert "secret" not in caplog.text
