"""Removes finished handoffs, abandoned publisher calls and the rows of processes that are gone."""

import asyncio
from collections.abc import AsyncIterator

from handoff_mq.concurrency.clock import GRACE
from handoff_mq.concurrency.retries import ENDLESS, RetryBudget
from handoff_mq.payloads.pool_sweeps import sweep_pools
from handoff_mq.payloads.pools import SWEEPS
from handoff_mq.records import stored
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.queues import Phase
from handoff_mq.records.records import CHILD, RECORD_KINDS, Records, erasure, removal
from handoff_mq.records.rows import ABSENT, Change, PartKey, Row
from handoff_mq.records.status import Kind
from handoff_mq.records.subjects import Holding, member
from handoff_mq.store import chores
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.joins import may_run_again
from handoff_mq.waits.rules.mailbox import MAILBOXES
from handoff_mq.waits.rules.nudges import NUDGES, Nudge

_BATCH = 200
_ANY_TIME = 2**63 - 1
_LONGEST_PAUSE_SECONDS = 60


def is_prunable(records: Records, before: int) -> bool:
    """Only once every record has been at rest since `before`.

    A publisher's call counts as at rest when nobody has resumed it for that long.
    """
    return all(
        record.due_at <= before
        and (
            record.queue.phase == Phase.DONE
            or (record.kind is Kind.PUBLISHER and record.status != "dead")
        )
        for record in records
        if record
    )


def _is_still_admitted(records: Records, now: int) -> bool:
    delivery = records.delivery
    return bool(delivery and delivery.senders and now - delivery.due_at <= delivery.retention)


async def prune(
    repository: Repository, retention_ms: int, budget: RetryBudget, *, overrule: bool = False
) -> AsyncIterator[int]:
    """Works in small batches, and yields how many handoffs each removed.

    A sender's longer retention holds, unless `overrule`.
    """
    now, heads, _ = await repository.survey("", budget)
    for queue, oldest in heads.items():
        before = now - (0 if queue.is_transient else retention_ms)
        at_rest = queue.phase == Phase.DONE or (
            queue.kind is Kind.PUBLISHER and queue.status != "dead"
        )
        if oldest > before or not (at_rest or queue.is_transient) or queue == SWEEPS:
            continue
        async for rows in repository.pages(queue, _BATCH, before, budget):
            if queue.is_transient:
                await repository.erase_unlocked(list(map(removal, rows)), budget)
                continue
            found = await repository.read_all([row.id for row in rows], budget)
            if queue == MAILBOXES:  # any other goes with its handoff
                early = [row for row, its in zip(rows, found, strict=True) if not its.decisive]
                await repository.erase_unlocked(list(map(_erasure_of_mailbox, early)), budget)
                continue
            if overrule:  # but keep the key while another service could still send it again
                found = [r for r in found if not _is_still_admitted(r, now)]
            else:
                longest = max(r.delivery.retention if r.delivery else 0 for r in found)
                before = min(before, now - longest)
            yield await repository.erase_unlocked(
                await _erasures(repository, found, before, budget), budget
            )
            if rows[-1].due_at > before:
                break
    if SWEEPS in heads:
        await sweep_pools(repository, now, retention_ms, budget)
    if overrule and NUDGES in heads:
        await _drop_idle_nudges(repository, budget)


def _erasure_of_mailbox(row: Row) -> Change:
    """It holds signals for a key that nothing was ever sent under."""
    return erasure(row.id, _tokens(Records()) | {row.kind: row.token})


async def _drop_idle_nudges(repository: Repository, budget: RetryBudget) -> None:
    """Those for handoffs that are gone, which a worker would drop only when they are due."""
    async for rows in repository.pages(NUDGES, _BATCH, _ANY_TIME, budget):
        nudges = await chores.read(repository, Nudge, rows, budget)
        found = await repository.read_all([nudge.handoff for nudge in nudges.values()], budget)
        idle = [row for row, records in zip(nudges, found, strict=True) if not records.decisive]
        await repository.erase_unlocked(list(map(removal, idle)), budget)


async def _erasures(
    repository: Repository, found: list[Records], before: int, budget: RetryBudget
) -> list[Change]:
    old = [(r.decisive.envelope, r) for r in found if r.decisive and is_prunable(r, before)]
    # A parent that runs again would send again, and only the child's key stops that.
    ids = list({envelope.parent for envelope, _ in old if envelope.parent})
    parents = zip(ids, await repository.read_all(ids, budget), strict=True)
    unfinished = {parent for parent, records in parents if may_run_again(records)}
    going = [(e, r) for e, r in old if e.parent not in unfinished or e.parent == e.id]
    marks = (
        await repository.load([(e.id, stored.HOLDS_MARK) for e, _ in going], 0, budget)
        if going
        else []
    )
    erasures = []
    for (envelope, records), mark in zip(going, marks, strict=True):
        drops = _links_to(envelope)
        if mark is not None:
            for name in await repository.part_names(envelope.id, stored.HOLDS_PART, budget):
                drops += Holding.under_holder(envelope.id, name).listed()
        # A missing record is guarded too, since a transaction may be about to commit it.
        erasures.append(erasure(envelope.id, _tokens(records))._replace(drops=drops))
    return erasures


def _links_to(child: Envelope) -> list[PartKey]:
    """Its parent may have been pruned before the link was written, or be in another store."""
    links = [(child.parent, CHILD + child.id)] if child.parent and child.parent != child.id else []
    return [*links, *member(child.subject, child.id)]


def _tokens(records: Records) -> dict[str, int]:
    return {kind: r.token if r else ABSENT for kind, r in zip(RECORD_KINDS, records, strict=True)}


async def keep_pruning(repository: Repository, retention_ms: int) -> None:
    pause = min(max(retention_ms / 10_000, GRACE), _LONGEST_PAUSE_SECONDS)
    while True:
        async for _ in prune(repository, retention_ms, ENDLESS):
            await asyncio.sleep(0.01)  # leave the store to live work most of the time
        await asyncio.sleep(pause)
