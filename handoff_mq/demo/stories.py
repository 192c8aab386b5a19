"""Each story yields what it has measured, and raises if an outcome is wrong."""

import asyncio
import copy
from collections.abc import AsyncIterator
from typing import Any

from handoff_mq.demo.agents import (
    BATCH,
    HANDOFF_ROW,
    ROWS,
    Decision,
    Migration,
    Provider,
    Task,
    new_id,
)
from handoff_mq.demo.stage import PATIENCE_SECONDS, Stage, WrongOutcome, check
from handoff_mq.errors import HandoffFailed
from handoff_mq.handoff import Handoff
from handoff_mq.payloads.packed import Role, head_name
from handoff_mq.records.rows import Change


async def large_state(stage: Stage) -> AsyncIterator[str]:
    """A migration is handed off with more state than a message holds; its receiver is killed."""
    agents, state = stage.agents, Migration()
    stage.start("relay")
    stage.start("worker")
    while state.next_row < HANDOFF_ROW:
        state.migrate_batch()
    errors = copy.deepcopy(state.errors)
    handoff = await agents.migration.send(state, key="customers")
    report = await agents.mq.admin.show(handoff.id) or {}
    size, limit = report["checkpoint"]["size"], 256 << 10
    sent = f"handed off at row {state.next_row:,} with {size:,} bytes of state"
    yield check(size > 280_000, f"{sent}; a message holds {limit:,}")

    await stage.until(lambda: agents.notes("paused"), "the receiver to get part-way")
    stage.kill("worker")
    stage.start("worker")
    done = await handoff.result(timeout=PATIENCE_SECONDS)
    [killed_at], resumed = agents.notes("paused"), agents.notes("resumed")
    finding = f"killed at row {killed_at:,}; the next worker resumed at row {resumed[-1]:,}"
    yield check(resumed == [HANDOFF_ROW, killed_at], finding)
    batches = agents.notes("batches")
    is_whole = done.new_ids == [new_id(row) for row in range(ROWS)]
    redone = len(batches) - len(set(batches))
    finding = f"{len(done.new_ids):,} rows migrated, none missed; {redone} batches redone"
    yield check(is_whole and batches == list(range(HANDOFF_ROW, ROWS, BATCH)), finding)
    finding = f"{len(done.errors)} validation errors intact"
    yield check(done.errors == errors and len(errors) == 212, finding)


async def killed_sender(stage: Stage) -> AsyncIterator[str]:
    """A sender is killed after its work is recorded, and before it is delivered."""
    agents, handoff = stage.agents, stage.agents.research.handoff("tides")
    await stage.stop("relay")
    stage.start("sender", "--linger")
    await stage.until(lambda: agents.notes("sender_got"), "the sender to do its work")
    stage.kill("sender")
    status = await handoff.status()
    finding = f"killed with its work {status.publisher} and its delivery {status.delivery}"
    yield check((status.publisher, status.delivery) == ("completed", "pending"), finding)

    stage.start("relay")
    await stage.run("sender")
    await handoff.result(timeout=PATIENCE_SECONDS)
    got, worked, reviewed = map(agents.notes, ("sender_got", "researched", "reviewed"))
    yield check(
        len(worked) == 1 and got == reviewed * 2,
        f"restarted: {len(got)} calls, {len(worked)} run of the work, "
        f"{len(reviewed)} completion by the receiver",
    )


async def expired_quote(stage: Stage) -> AsyncIterator[str]:
    """A quote expires while it waits in the queue."""
    agents = stage.agents
    await stage.stop("worker")
    reason = await _reason(await agents.checkout.send("old price", ttl="700ms"))
    yield check(reason == "expired", f"with no worker running, the sender is told: {reason}")

    stage.start("worker")
    await (await agents.checkout.send("new price", ttl="5m")).result(timeout=PATIENCE_SECONDS)
    charged = agents.notes("charged")
    yield check(charged == ["new price"], f"the returning worker acts only on {charged}")


async def cyclic_plan(stage: Stage) -> AsyncIterator[str]:
    """A planner tries to checkpoint a plan that depends on itself."""
    agents = stage.agents
    plan = await (await agents.planning.send(Task("release"))).result(timeout=PATIENCE_SECONDS)
    paths = agents.notes("refused")
    yield check(paths == ["state.needs[0].needs[0]"], f"refused at {', '.join(paths)}")
    checkpointed = Task("release", [Task("test")])
    yield check(plan == checkpointed, f"the retry loads the last checkpoint: {plan}")


async def damaged_checkpoint(stage: Stage) -> AsyncIterator[str]:
    """One bit of a stored state is flipped."""
    agents, invoice = stage.agents, {"seats": 1200, "support": 300}
    await stage.stop("worker")
    handoff = await agents.billing.send(invoice, key="invoice-7")
    await _flip_a_bit(stage, handoff.id)
    stage.start("worker")
    reason, attempts = await _reason(handoff), (await handoff.status()).attempts
    finding = f"dead letter {reason}, after {attempts} calls of the handler"
    yield check((reason, attempts) == ("checksum_mismatch", 0), finding)
    replay = await agents.mq.admin.replay(handoff.id)
    yield check(replay.outcome == "refused", f"replay {replay.outcome}: {replay.detail}")

    await agents.billing.send(invoice, key="invoice-7")
    code = await stage.run("command", "dlq", "replay", handoff.id)
    total = await handoff.result(timeout=PATIENCE_SECONDS)
    yield check((code, total) == (0, 1500), f"sent again and replayed; the total is {total}")


async def killed_sink(stage: Stage) -> AsyncIterator[str]:
    """A worker is killed after the provider accepted an email, and before that is recorded."""
    agents = stage.agents
    with Provider() as provider:
        handoff = await agents.email.send(provider.server_port, key="welcome-ada")
        await stage.until(lambda: agents.notes("accepted"), "the provider to accept the email")
        stage.kill("worker")
        status = (await handoff.status()).delivery
        yield check(status == "sending", f"killed with the email accepted, and still {status}")
        stage.start("worker")
        await handoff.result(timeout=PATIENCE_SECONDS)
    report = await agents.mq.admin.show(handoff.id) or {}
    events = [event["what"] for event in report["delivery"]["history"]]
    emails = len(provider.sent)
    finding = f"{', then '.join(events)} on the provider's word; the customer got {emails}"
    yield check(events == ["unknown", "delivered"] and emails == 1, finding)


async def many_questions(stage: Stage) -> AsyncIterator[str]:
    """An agent asks its own channel 20 questions, each asking 3 more, on 2 slots; it is killed."""
    agents = stage.agents
    handoff = await agents.questions.send("tides")
    await stage.until(lambda: agents.notes("pondering"), "the questions to get part-way")
    stage.kill("worker")
    finished, before = set(agents.notes("thought")), len(agents.notes("thoughts"))
    status = (await handoff.status()).execution
    finding = f"killed with {len(finished)} steps finished, and the first agent {status}"
    yield check(status in ("suspended", "running"), finding)

    stage.start("worker")
    answers = await handoff.result(timeout=PATIENCE_SECONDS)
    repeated = finished.intersection(agents.notes("thoughts")[before:])
    finding = f"all {answers} answers came together; {len(repeated)} finished steps were repeated"
    yield check((answers, repeated) == (60, set()), finding)


async def long_approval(stage: Stage) -> AsyncIterator[str]:
    """A refund waits for a person, and every process is killed meanwhile."""
    agents = stage.agents
    handoff = await agents.refunds.send(4000, key="order-7")
    async with asyncio.timeout(PATIENCE_SECONDS):
        while (await handoff.status()).execution != "suspended":
            await asyncio.sleep(0.01)
    stage.kill("worker")
    stage.kill("relay")
    [wait] = await handoff.waits()
    finding = f"with nothing running, it still waits for {wait.name!r}: {wait.prompt}"
    yield check(wait.prompt == "Refund 40.00?", finding)

    code = await stage.run("command", "signal", handoff.id, "approval", '{"approved": true}')
    has_second_won = await handoff.signal("approval", Decision(approved=False))
    yield check((code, has_second_won) == (0, False), "approved by command; a second answer loses")
    stage.start("relay")
    stage.start("worker")
    outcome = await handoff.result(timeout=PATIENCE_SECONDS)
    reviews, payments = map(len, map(agents.notes, ("reviewed refund", "refunded")))
    finding = f"restarted: {outcome}, after {reviews} review and {payments} payment"
    yield check((outcome, reviews, payments) == ("refunded", 1, 1), finding)


async def _reason(handoff: Handoff[Any]) -> str:
    try:
        await handoff.result(timeout=PATIENCE_SECONDS)
    except HandoffFailed as failure:
        return failure.reason
    raise WrongOutcome(f"{handoff} was acted on")


async def _flip_a_bit(stage: Stage, handoff_id: str) -> None:
    repository = stage.engine.repository()
    delivery = (await repository.read(handoff_id)).delivery
    assert delivery is not None
    key = handoff_id, head_name(Role.SENT, delivery.envelope.checkpoint)
    [data] = await repository.load([key], 0)
    assert data is not None
    # The write has no rows, so no token guards it.
    await repository.write(Change([], {key: data[:-1] + bytes([data[-1] ^ 1])}))


STORIES = (
    large_state,
    killed_sender,
    expired_quote,
    cyclic_plan,
    damaged_checkpoint,
    killed_sink,
    many_questions,
    long_approval,
)
