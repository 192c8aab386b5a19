"""A record answers only the call that made it, and nothing passes a decision that is recorded."""

import asyncio
import re
import threading
import uuid
from dataclasses import dataclass, make_dataclass

import pytest

from handoff_mq.events import rules as events
from handoff_mq.steps import replay
from tests.support.two_ways import (
    answer,
    both_ways,
    consume,
    ending,
    fail_first,
    replayed,
    start,
    written_as,
)
from tests.support.waiting import failure, until

BALANCES = {"ann": 10, "bob": 9000}


class Account:
    def __init__(self, owner):
        self.owner = owner

    def balance(self):
        return BALANCES[self.owner]


@dataclass
class Cart:
    cents: int
    notes: list


async def mismatch(handoff):
    dead = await failure(handoff)
    assert dead.reason == "step_mismatch"
    return dead.detail


@both_ways
async def test_an_approval_approves_only_the_prompt_that_was_shown(mq, way):
    invoice, paid = {"cents": 40}, []

    async def settle(_, ctx):
        cents = invoice["cents"]
        if await ctx.wait("approval", bool, prompt=cents):
            await ctx.step("pay", paid.append, cents, repeat=False)

    handoff = await start(mq, way, settle)
    invoice["cents"] = 400_000
    await answer(mq, handoff, "approval", True)
    assert "the wait 'approval'" in (detail := await mismatch(handoff)) and "`prompt`" in detail
    await replayed(mq, handoff, rerun_steps=["approval"])
    assert ([wait.prompt for wait in await handoff.waits()], paid) == ([400_000], [])
    await answer(mq, handoff, "approval", True)
    assert (await ending(handoff), paid) == (None, [400_000])


@both_ways
async def test_an_ask_of_another_channel_does_not_get_the_first_ones_answer(mq, way):
    cheap, dear, asked = mq.channel("cheap"), mq.channel("dear"), []
    cheap.consumer(lambda _: asked.append("cheap"))
    dear.consumer(lambda _: asked.append("dear"))

    async def handle(_, ctx):
        await ctx.ask("quote", cheap if ctx.attempt == 1 else dear, 0)
        fail_first(ctx)

    assert "the ask 'quote'" in await mismatch(await start(mq, way, handle))
    assert asked == ["cheap"]


@both_ways
@pytest.mark.parametrize(
    ("call", "differs"),
    [
        (lambda who: (BALANCES.get, who), "`#1`"),
        (lambda who: (Account(who).balance,), "`self.owner`"),
        (lambda who: (Account.balance, Account(who)), "`self.owner`"),
        (lambda who: (lambda: BALANCES[who],), "`who`"),
    ],
    ids=["an argument", "a method", "a plain object", "a lambda"],
)
async def test_a_list_in_another_order_gives_no_item_anothers_value(mq, way, call, differs):
    async def statements(_, ctx):
        owners = sorted(BALANCES, reverse=ctx.attempt > 1)
        found = {who: await ctx.step(f"balance {n}", *call(who)) for n, who in enumerate(owners)}
        fail_first(ctx)
        return found

    detail = await mismatch(await start(mq, way, statements))
    assert "the step 'balance 0'" in detail and differs in detail


@both_ways
async def test_a_mismatch_names_what_differs_and_the_ways_out_and_shows_no_value(mq, way, caplog):
    def charge(card, cents, note): ...

    async def handle(_, ctx):
        await ctx.step("the charge", charge, f"secret {ctx.attempt}", 40, note=uuid.uuid4())
        fail_first(ctx)

    detail = await mismatch(handoff := await start(mq, way, handle))
    [letter] = await mq.admin.dead_letters()
    assert "the step 'the charge'" in detail and "`card`, `note`" in detail
    assert "cents" not in detail and "secret" not in letter.detail + caplog.text
    command = f"handoff-mq dlq replay {handoff.id}"
    ways_out = [f"`{command} --accept-changes`", f"`{command} --rerun-step 'the charge'`"]
    for advice in (*ways_out, "ctx.now()", "ctx.uuid(", "ctx.patched("):
        assert advice in letter.detail


@both_ways
async def test_a_step_with_another_function_is_a_mismatch_that_names_both(mq, way):
    async def handle(_, ctx):
        await ctx.step("convert", int if ctx.attempt == 1 else float, "1")
        fail_first(ctx)

    assert "a call of int, and is now float" in await mismatch(await start(mq, way, handle))


@both_ways
async def test_a_step_that_was_renamed_during_a_wait_is_not_made_again(mq, way):
    names, charged = ["charge"], []

    async def sell(order, ctx):
        await ctx.step(names[-1], charged.append, order)
        await ctx.wait("go")

    handoff = await start(mq, way, sell)
    names.append("charge card")
    await answer(mq, handoff)
    detail = await mismatch(handoff)
    assert "'charge card'" in detail and "'charge'" in detail and "renamed" in detail
    names.pop()
    await replayed(mq, handoff)
    assert (await ending(handoff), charged) == (None, [0])


@both_ways
@pytest.mark.parametrize("change", ["a step in front", "an ask in front", "an early return"])
async def test_nothing_starts_or_completes_in_front_of_a_recorded_wait(mq, way, change):
    did, changes = [], []
    (helper := mq.channel("helper")).consumer(did.append)

    async def handle(_, ctx):
        if "a step in front" in changes:
            await ctx.step("new", did.append, "new")
        if "an ask in front" in changes:
            await ctx.ask("new", helper, "new")
        if "an early return" not in changes:
            await ctx.wait("go")

    handoff = await start(mq, way, handle)
    changes.append(change)
    await answer(mq, handoff)
    detail = await mismatch(handoff)
    assert "without having come to the wait 'go'" in detail and did == []
    assert ("would complete" if change == "an early return" else "'new'") in detail
    await replayed(mq, handoff, accept_changes=True)
    assert (await ending(handoff), did) == (None, ["new"] * (change != "an early return"))


async def test_a_branch_that_stays_busy_does_not_let_a_step_pass_a_wait(mq, monkeypatch):
    monkeypatch.setattr(replay, "PATIENCE_MS", 50)
    did, changes, never = [], [], threading.Event()

    async def handle(_, ctx):
        if changes:
            busy = asyncio.create_task(until(never.is_set))
            try:
                await ctx.step("new", did.append, "new")
            finally:
                busy.cancel()
        await ctx.wait("go")

    handoff = await start(mq, "async def", handle)
    changes.append("deployed")
    await answer(mq, handoff)
    assert (await ending(handoff), did) == ("step_mismatch", [])


@both_ways
async def test_a_step_is_never_answered_by_the_record_of_a_wait(mq, way):
    async def handle(_, ctx):
        await (ctx.wait("go") if ctx.attempt == 1 else ctx.step("go", int))
        fail_first(ctx)

    await answer(mq, handoff := await start(mq, way, handle, strict_steps=False))
    assert "--accept-changes" not in await mismatch(handoff)


@both_ways
async def test_accepting_changes_covers_the_present_records_and_no_later_one(mq, way):
    made, release = [], [1]

    async def handle(_, ctx):
        for name in ("first", "second"):
            await ctx.step(name, made.append, [name, release[0]])
            await ctx.wait(f"after {name}")

    handoff = await start(mq, way, handle)
    release[0] = 2
    await answer(mq, handoff, "after first")
    await replayed(mq, handoff)
    assert "'first'" in await mismatch(handoff)
    await replayed(mq, handoff, accept_changes=True)
    release[0] = 3
    await answer(mq, handoff, "after second")
    assert "'second'" in await mismatch(handoff) and made == [["first", 1], ["second", 2]]


async def test_the_command_in_a_mismatchs_advice_gets_it_going(app, mq):
    async def handle(_, ctx):
        first = await ctx.step("attempt", int, ctx.attempt)
        fail_first(ctx)
        return first

    handoff = await start(mq, "async def", handle)
    [letter] = await mq.admin.dead_letters()
    [command] = re.findall(r"`handoff-mq ([^`]*--accept-changes)`", letter.detail)
    assert (await app.command(*command.split())).returncode == 0
    await mq.drain()
    assert await ending(handoff) == 1


@both_ways
async def test_a_list_that_is_shorter_in_a_retry_is_finished(mq, way):
    open_orders, refunded = [1, 2, 3], []

    def refund(order):
        open_orders.remove(order)
        refunded.append(order)

    async def handle(_, ctx):
        for order in list(open_orders):
            await ctx.step(f"refund {order}", refund, order, repeat=False)
            fail_first(ctx)

    assert (await ending(await start(mq, way, handle)), refunded) == (None, [1, 2, 3])


@both_ways
async def test_a_deploy_may_drop_a_step_and_add_one_after_the_wait(make_mq, way):
    async def old(_, ctx):
        await ctx.step("note", str, 1)
        await ctx.wait("go")

    async def new(_, ctx):
        await ctx.wait("go")
        return await ctx.step("later", str, 2)

    handoff = await start(make_mq(), way, old)
    consume(mq := make_mq(), way, new)
    await answer(mq, handoff)
    assert await ending(handoff) == "2"


@both_ways
async def test_a_wait_before_the_last_checkpoint_need_not_be_reached(mq, way):
    async def handle(state, ctx):
        if state == "new":
            await ctx.wait("go")
            await ctx.checkpoint("approved")
        fail_first(ctx)
        return await ctx.step("finish", str, state)

    await answer(mq, handoff := await start(mq, way, handle, "new"))
    assert await ending(handoff) == "approved"


@both_ways
@pytest.mark.parametrize("change", ["a new field", "a migration"])
async def test_a_step_that_is_given_the_state_outlives_a_change_of_its_class(make_mq, way, change):
    reviews = []

    def review(order):
        reviews.append(vars(order))

    async def handle(order, ctx):
        await ctx.step("review", review, order)
        await ctx.wait("go")
        return vars(order)

    def release(fields, version=1):
        cls = make_dataclass("Order", fields)
        cls.__module__ = __name__
        channel = (mq := make_mq()).channel("c", cls, version=version)
        channel.consumer(written_as(way, handle))
        return mq, channel, cls

    mq, channel, cls = release([("euros", int)])
    await channel.send(cls(2), key="k")
    await mq.drain()
    if change == "a new field":
        (mq, channel, _), now = (
            release([("euros", int), ("note", str, "")]),
            {"euros": 2, "note": ""},
        )
    else:
        (mq, channel, _), now = release([("cents", int)], version=2), {"cents": 200}
        channel.migration(from_version=1)(lambda old: {"cents": 100 * old["euros"]})
    await answer(mq, handoff := channel.handoff("k"))
    assert (await ending(handoff), reviews) == (now, [{"euros": 2}])


@both_ways
async def test_a_name_that_is_used_again_after_a_checkpoint_never_gets_the_old_page(mq, way):
    pages = ["a", "b", "c"]

    async def collect(found, ctx):
        while len(found) < 3:
            found.append(await ctx.step("next page", lambda: pages.pop(0)))
            await ctx.checkpoint(found)
        return found

    dead = await failure(handoff := await start(mq, way, collect, []))
    assert "'next page' is used twice" in dead.detail and pages == ["b", "c"]
    assert (await handoff.status()).attempts == 1


@both_ways
@pytest.mark.parametrize("kind", ["the state", "a dataclass", "a plain object"])
async def test_what_a_step_changed_in_its_argument_is_changed_again_in_place(mq, way, kind):
    calls = []

    def discount(cart):
        calls.append(kind)
        fields = cart if isinstance(cart, dict) else vars(cart)
        fields["cents"] -= 300
        fields["notes"].append("discounted")

    async def checkout(state, ctx):
        cart = {"the state": state, "a dataclass": Cart(**state)}.get(kind, Account("ann"))
        fields = cart if isinstance(cart, dict) else vars(cart)
        fields |= state
        notes = fields["notes"]
        await ctx.step("discount", discount, cart)
        await ctx.wait("go")
        return [fields["cents"], notes]

    await answer(mq, handoff := await start(mq, way, checkout, {"cents": 1000, "notes": []}))
    assert (await ending(handoff), calls) == ([700, ["discounted"]], [kind])


@both_ways
async def test_a_change_that_cannot_be_stored_is_refused_at_the_first_call(mq, way):
    def connect(cart):
        cart["lock"] = threading.Lock()

    async def handle(_, ctx):
        await ctx.step("connect", connect, {})
        await ctx.wait("go")

    handoff = await start(mq, way, handle)
    assert (await ending(handoff), (await handoff.status()).attempts) == ("handler_failed", 1)
    assert "the step 'connect' has changed `cart`" in (await failure(handoff)).detail


@both_ways
async def test_a_replay_neither_retracts_nor_stores_what_it_says_unchanged(mq, way, monkeypatch):
    monkeypatch.setattr(events, "MOST_EVENTS", 15)

    async def talk(_, ctx):
        for turn in range(4):
            for word in await ctx.step(f"reply {turn}", list, f"{turn}ab"):
                ctx.emit(word)
            await ctx.wait(f"message {turn}")

    handoff = await start(mq, way, talk)
    for turn in range(4):
        await answer(mq, handoff, f"message {turn}")
    assert [event.value async for event in handoff.events()] == [*"0ab1ab2ab3ab", "completed"]


@both_ways
@pytest.mark.parametrize("later", [["same", "other", "last"], ["same"]])
async def test_a_replay_retracts_from_where_it_says_something_else(mq, way, later):
    async def talk(_, ctx):
        for word in ["same", "first", "last"] if ctx.attempt == 1 else later:
            ctx.emit(word)
        fail_first(ctx)

    handoff = await start(mq, way, talk)
    same, first, _, retraction, *rest, _ = [event async for event in handoff.events()]
    assert retraction.kind == "retract" and same.cursor < retraction.value <= first.cursor
    assert [event.value for event in rest] == later[1:]
