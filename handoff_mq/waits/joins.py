"""Reads the children of an ask. All the looks at one ask together cost a few reads a child."""

from handoff_mq.concurrency.retries import RetryBudget
from handoff_mq.records.records import Records, has_ended
from handoff_mq.store.repository import Repository
from handoff_mq.waits.cancels import cancel_each
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited
from handoff_mq.waits.rules.joins import Join, judge

_FIRST_READ, _LARGEST_READ = 4, 500


async def look(
    repository: Repository, awaited: Awaited, budget: RetryBudget, *, at_all: bool
) -> Join:
    """Returns how the wait stands, and cancels the children that have run out of time.

    It reads only as far as the first child that has not ended. With `at_all` it reads on, if a
    later child's failure would end the wait.
    """
    now = await repository.now(budget)
    size, at_all = _FIRST_READ, at_all and awaited.fails_fast
    while not (at_all or awaited.is_due(now)) and (ids := awaited.child_ids(awaited.ended, size)):
        for child in await repository.read_all(ids, budget):
            if child.decisive and not has_ended(child.decisive):
                return Join(awaited, first_open=child.decisive)
            awaited = awaited._replace(ended=awaited.ended + 1)
        size = min(4 * size, _LARGEST_READ)
    join = judge(awaited, await read_children(repository, awaited, budget), now)
    reason = timeouts.cancel_reason(awaited)
    await cancel_each(repository, join.stragglers, reason, budget, chain=False)
    return join


async def read_children(
    repository: Repository, awaited: Awaited, budget: RetryBudget
) -> list[Records]:
    children = []
    for start in range(0, awaited.children, _LARGEST_READ):
        children += await repository.read_all(awaited.child_ids(start, _LARGEST_READ), budget)
    return children
