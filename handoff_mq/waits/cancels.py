"""Cancels a handoff, and then the children that must follow it."""

import asyncio
from collections.abc import Collection, Sequence

from handoff_mq.concurrency.retries import ENDLESS, RetryBudget
from handoff_mq.errors import UnknownHandoff
from handoff_mq.outbox.access import Access, Direct
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.records import CHILD
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules import cancelling
from handoff_mq.waits.rules.cancelling import Cancelling
from handoff_mq.waits.rules.mailbox import stop_key
from handoff_mq.waits.signals import read_standing

_BATCH = 200
_AT_ONCE = 16


async def cancel(
    access: Access, address: Envelope, reason: str, *, chain: bool, early: bool = True
) -> Cancelling:
    """Cancels one handoff. Unless `early`, it must have been sent.

    `address` needs only its id, channel and key.
    """
    while True:
        [(records, mailbox)] = await read_standing(access, [address.id])
        if not (early or records.decisive):
            raise UnknownHandoff(address.channel, address.key)
        now = await access.now()
        placeholder = address._replace(sent_at=now)
        plan = cancelling.cancel(placeholder, records, mailbox, now, reason, chain=chain)
        if plan.write is None or await access.amend(plan.write):
            return plan


async def cancel_each(
    repository: Repository, ids: Sequence[str], reason: str, budget: RetryBudget, *, chain: bool
) -> list[str]:
    """Cancels these children or, without `chain`, only those that were asked.

    Returns the ids of those that it has cancelled or found to have ended.
    """
    access, found = Direct(repository, budget), []
    for at in range(0, len(ids), _BATCH):
        left = ids[at : at + _BATCH]
        while left:
            writes, now = {}, await access.now()
            for records, mailbox in await read_standing(access, left):
                envelope = records.decisive and records.decisive.envelope
                if not envelope or not (chain or envelope.is_asked):
                    continue
                found.append(envelope.id)
                plan = cancelling.cancel(envelope, records, mailbox, now, reason, chain=chain)
                if plan.write and not (chain and mailbox.stops_chain):
                    writes[envelope.id] = plan.write
            applied = await repository.write_all(list(writes.values()), budget)
            left = [child for child, done in zip(writes, applied, strict=True) if not done]
    return found


async def cancel_children(
    repository: Repository, parent: str, budget: RetryBudget, *, chain: bool
) -> list[str]:
    """Cancels one generation. Each child's write leaves a nudge for the next, in case we crash."""
    children = [name.removeprefix(CHILD) for name in await repository.part_names(parent, CHILD)]
    reason = f"its parent {parent} was cancelled{' with its chain' if chain else ''}"
    return await cancel_each(repository, children, reason, budget, chain=chain)


async def cancel_descendants(
    repository: Repository, root: str, budget: RetryBudget, *, chain: bool
) -> None:
    """Does at once what the nudges would, so that it is done when `cancel` returns."""
    seen, generation = {root}, [root]
    while generation:
        some, generation = generation[:_AT_ONCE], generation[_AT_ONCE:]
        cancels = (cancel_children(repository, one, budget, chain=chain) for one in some)
        found = set().union(*await asyncio.gather(*cancels)) - seen
        seen |= found
        generation += found


async def stopped(repository: Repository, parents: Collection[str]) -> set[str]:
    """Returns those of the parents that were cancelled with their chains.

    Ask before a child starts, or leaves the store. A child that is sent during a cancel may be
    missing from the list of children that the cancel reads. But the cancel marked the parent before
    it read that list, so this finds the mark.
    """
    keys = list(map(stop_key, parents))
    marks = await repository.load(keys, 0, ENDLESS) if keys else []
    return {parent for (parent, _), mark in zip(keys, marks, strict=True) if mark is not None}
