"""Removes the shared chunks that no listing has any more. `payloads/pools.py` has the rules."""

from collections import defaultdict
from collections.abc import Sequence

from handoff_mq.concurrency.retries import RetryBudget
from handoff_mq.payloads import pools
from handoff_mq.payloads.chunks import name_of
from handoff_mq.payloads.pools import SWEEPS, Sweep
from handoff_mq.records import stored
from handoff_mq.records.names import new_token
from handoff_mq.records.records import removal
from handoff_mq.records.rows import Change, PartKey, Put, Row
from handoff_mq.records.status import Refused
from handoff_mq.store import chores
from handoff_mq.store.repository import Repository

_BATCH = 200


async def sweep_pools(repository: Repository, now: int, age_ms: int, budget: RetryBudget) -> None:
    """Drops the unused chunks of each pool whose sweep is `age_ms` old.

    A pool that is still in use is swept again after a tenth of that time.
    """
    before = now - age_ms
    async for page in repository.pages(SWEEPS, _BATCH, before, budget):
        rows: defaultdict[Sweep, list[Row]] = defaultdict(list)
        for row, sweep in (await chores.read(repository, Sweep, page, budget)).items():
            rows[sweep].append(row)
        for sweep, its in rows.items():
            unneeded, is_in_use = await _unneeded(repository, sweep.pool, now, budget)
            first, *others = its
            write = _removal(sweep, first)
            if is_in_use:
                kept = first._replace(due_at=before + age_ms // 10, token=new_token())
                write = Change([Put(kept, first.token)])
            # The others go only if ours stays, or two relays could each remove the other's.
            if await repository.erase_unlocked([write.plus(Change((), drops=unneeded))], budget):
                await repository.erase_unlocked([_removal(sweep, row) for row in others], budget)


def _removal(sweep: Sweep, row: Row) -> Change:
    return removal(row)._replace(drops=list(sweep.indexed(row.id)))


async def _unneeded(
    repository: Repository, pool: str, now: int, budget: RetryBudget
) -> tuple[list[PartKey], bool]:
    """The parts to drop, and whether anything uses the pool.

    A listing that has gone may have passed its chunks on first, so the users are then listed again.
    """
    names = await repository.part_names(pool, "", budget)
    chunks = {name for name in names if name.startswith(stored.POOLED_PART)}
    known: set[str] = set()
    gone: list[str] = []
    while users := [n for n in names if n not in known and not n.startswith(stored.POOLED_PART)]:
        known.update(users)
        gone_before = len(gone)
        for at in range(0, len(users), _BATCH):
            some = users[at : at + _BATCH]
            for user, head in zip(some, await _heads(repository, pool, some, budget), strict=True):
                try:
                    entries = None if pools.has_lapsed(user, now) else pools.entries_in(pool, head)
                except Refused:  # nobody can tell what it needs
                    entries, chunks = [], set()
                gone += [user] if entries is None else []
                chunks.difference_update(map(name_of, entries or ()))
        if len(gone) > gone_before:
            names = await repository.part_names(pool, "", budget)
    return [(pool, name) for name in (*chunks, *gone)], len(known) > len(gone)


async def _heads(
    repository: Repository, pool: str, users: Sequence[str], budget: RetryBudget
) -> list[bytes | None]:
    """Loads the listing of each user of a pool. A link points to one, and a pin holds its own."""
    keys = [pools.head_of(u) if u.startswith(stored.USER_PART) else (pool, u) for u in users]
    return await repository.load(keys, len(keys) << 12, budget)
