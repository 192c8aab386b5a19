"""Reads the children of an ask. All the looks at one ask together cost a few reads a child."""

from collections.abc import Mapping, Sequence

from handoff_mq.concurrency.retries import RetryBudget
from handoff_mq.records.envelope import NOTHING
from handoff_mq.records.records import Records, has_ended
from handoff_mq.store.repository import Repository
from handoff_mq.waits.cancels import cancel_each
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited
from handoff_mq.waits.rules.joins import Join, judge

_FIRST_READ, _LARGEST_READ = 4, 500


async def look(
    repository: Repository,
    awaited: Awaited,
    budget: RetryBudget,
    *,
    at_all: bool,
    known: Mapping[str, Records] = NOTHING,
) -> Join:
    """Returns how the wait stands, and cancels the children that have run out of time.

    It reads only as far as the first child that has not ended. With `at_all` it reads on, if a
    later child's failure would end the wait. The `known` children need not be read.
    """
    now = await repository.now(budget)
    size, at_all = _FIRST_READ, at_all and awaited.fails_fast
    ended: dict[str, Records] = {}
    while not (at_all or awaited.is_due(now)) and (ids := awaited.child_ids(awaited.ended, size)):
        for child_id, child in zip(
            ids, await read_children(repository, ids, budget, known), strict=True
        ):
            if child.decisive and not has_ended(child.decisive):
                return Join(awaited, first_open=child.decisive)
            awaited, ended[child_id] = awaited._replace(ended=awaited.ended + 1), child
        size = min(4 * size, _LARGEST_READ)
    children = await read_children(repository, awaited.child_ids(), budget, ended or known)
    join = judge(awaited, children, now)
    reason = timeouts.cancel_reason(awaited)
    await cancel_each(repository, join.stragglers, reason, budget, chain=False)
    return join._replace(children=children)


async def read_children(
    repository: Repository,
    ids: Sequence[str],
    budget: RetryBudget,
    known: Mapping[str, Records] = NOTHING,
) -> list[Records]:
    """Reads those that are not `known`."""
    found = {child_id: known.get(child_id) for child_id in ids}
    unread = [child_id for child_id, child in found.items() if child is None]
    for at in range(0, len(unread), _LARGEST_READ):
        some = unread[at : at + _LARGEST_READ]
        found.update(zip(some, await repository.read_all(some, budget), strict=True))
    return [child for child in found.values() if child is not None]
